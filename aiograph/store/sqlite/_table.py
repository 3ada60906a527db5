"""A store's rows in SQLite."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator

from aiograph.store._columns import COLUMNS, bounds, joined, split, to_record, to_row
from aiograph.store._rows import Row

MIGRATIONS = [
    [
        """CREATE TABLE aiograph_store (
            namespace TEXT NOT NULL,  -- Each label is followed by a period.
            key TEXT NOT NULL,
            created_at REAL NOT NULL,
            updated_at REAL NOT NULL,
            ttl REAL,
            expires_at REAL,
            dims INTEGER NOT NULL,
            value BLOB NOT NULL,
            vectors BLOB NOT NULL,  -- Little-endian 32-bit floats, dims to a vector.
            PRIMARY KEY (namespace, key)
        )""",
        "CREATE INDEX aiograph_store_newest ON aiograph_store (namespace, updated_at, expires_at)",
        "CREATE INDEX aiograph_store_expiry ON aiograph_store (expires_at) WHERE expires_at IS NOT NULL",
    ]
]

_LIVE = "(expires_at IS NULL OR expires_at > ?)"


class Table:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute

    def get(self, namespace: tuple[str, ...], key: str, now: float) -> Row | None:
        records = self._execute(
            f"SELECT {COLUMNS}, 0, x'' FROM aiograph_store WHERE namespace = ? AND key = ? AND {_LIVE}",
            (joined(namespace), key, now),
        ).fetchall()
        return to_row(records[0]) if records else None

    def scan(self, prefix: tuple[str, ...], now: float, with_vectors: bool) -> Iterator[Row]:
        # The order comes from the index alone, so a search reads only the rows that it gets to.
        between = bounds(prefix) if prefix else ()
        within = "namespace >= ? AND namespace < ? AND" if prefix else ""
        found = self._execute(
            f"SELECT rowid FROM aiograph_store WHERE {within} {_LIVE} ORDER BY updated_at DESC, rowid DESC",
            (*between, now),
        ).fetchall()
        vectors = "dims, vectors" if with_vectors else "0, x''"
        select = f"SELECT {COLUMNS}, {vectors} FROM aiograph_store WHERE rowid = ? AND {within} {_LIVE}"
        for (rowid,) in found:
            # Another process may have given this rowid to another namespace meanwhile.
            yield from map(to_row, self._execute(select, (rowid, *between, now)).fetchall())

    def namespaces(self, now: float) -> list[tuple[str, ...]]:
        records = self._execute(f"SELECT DISTINCT namespace FROM aiograph_store WHERE {_LIVE}", (now,))
        return [split(text) for (text,) in records]

    def put(self, row: Row) -> None:
        self._execute(
            f"INSERT OR REPLACE INTO aiograph_store ({COLUMNS}, dims, vectors) VALUES (?,?,?,?,?,?,?,?,?)",
            to_record(row),
        )

    def extend_life(self, row: Row, expires_at: float) -> None:
        self._execute(  # Unless another process has put the item again since it was read.
            "UPDATE aiograph_store SET expires_at = ? WHERE namespace = ? AND key = ? AND updated_at = ?",
            (expires_at, joined(row.namespace), row.key, row.updated_at),
        )

    def delete(self, namespace: tuple[str, ...], key: str) -> None:
        self._execute("DELETE FROM aiograph_store WHERE namespace = ? AND key = ?", (joined(namespace), key))

    def sweep(self, now: float) -> int:
        return self._execute("DELETE FROM aiograph_store WHERE expires_at <= ?", (now,)).rowcount
