"""A store's rows in SQLite."""

from __future__ import annotations

import sqlite3
import sys
from array import array
from collections.abc import Iterator
from typing import Any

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

_COLUMNS = "namespace, key, value, created_at, updated_at, ttl, expires_at"
_LIVE = "(expires_at IS NULL OR expires_at > ?)"


def _joined(namespace: tuple[str, ...]) -> str:
    return "".join(f"{label}." for label in namespace)


def _split(text: str) -> tuple[str, ...]:
    return tuple(text.split(".")[:-1])


def _little_endian(data: bytes) -> array[float]:
    numbers = array("f", data)
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers


def _row(record: Any) -> Row:
    namespace, key, data, created_at, updated_at, ttl, expires_at, dims, packed = record
    numbers = _little_endian(packed)
    vectors = [numbers[at : at + dims] for at in range(0, len(numbers), dims or 1)]
    return Row(_split(namespace), key, data, created_at, updated_at, ttl, expires_at, vectors)


class Table:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute

    def get(self, namespace: tuple[str, ...], key: str, now: float) -> Row | None:
        records = self._execute(
            f"SELECT {_COLUMNS}, 0, x'' FROM aiograph_store WHERE namespace = ? AND key = ? AND {_LIVE}",
            (_joined(namespace), key, now),
        ).fetchall()
        return _row(records[0]) if records else None

    def scan(self, prefix: tuple[str, ...], now: float, with_vectors: bool) -> Iterator[Row]:
        # The order comes from the index alone, so a search reads only the rows that it gets to.
        start = _joined(prefix)
        within = "namespace >= ? AND namespace < ? AND" if prefix else ""
        found = self._execute(
            f"SELECT rowid FROM aiograph_store WHERE {within} {_LIVE} ORDER BY updated_at DESC, rowid DESC",
            (start, start[:-1] + "/", now) if prefix else (now,),  # "/" is the character after ".".
        ).fetchall()
        vectors = "dims, vectors" if with_vectors else "0, x''"
        select = f"SELECT {_COLUMNS}, {vectors} FROM aiograph_store WHERE rowid = ? AND {within} {_LIVE}"
        for (rowid,) in found:
            # Another process may have given this rowid to another namespace meanwhile.
            arguments = (rowid, start, start[:-1] + "/", now) if prefix else (rowid, now)
            yield from map(_row, self._execute(select, arguments).fetchall())

    def namespaces(self, now: float) -> list[tuple[str, ...]]:
        records = self._execute(f"SELECT DISTINCT namespace FROM aiograph_store WHERE {_LIVE}", (now,))
        return [_split(text) for (text,) in records]

    def put(self, row: Row) -> None:
        packed = _little_endian(b"".join(vector.tobytes() for vector in row.vectors)).tobytes()
        dims = len(row.vectors[0]) if row.vectors else 0
        times = row.created_at, row.updated_at, row.ttl, row.expires_at
        self._execute(
            f"INSERT OR REPLACE INTO aiograph_store ({_COLUMNS}, dims, vectors) VALUES (?,?,?,?,?,?,?,?,?)",
            (_joined(row.namespace), row.key, row.data, *times, dims, packed),
        )

    def extend_life(self, row: Row, expires_at: float) -> None:
        self._execute(  # Unless another process has put the item again since it was read.
            "UPDATE aiograph_store SET expires_at = ? WHERE namespace = ? AND key = ? AND updated_at = ?",
            (expires_at, _joined(row.namespace), row.key, row.updated_at),
        )

    def delete(self, namespace: tuple[str, ...], key: str) -> None:
        self._execute("DELETE FROM aiograph_store WHERE namespace = ? AND key = ?", (_joined(namespace), key))

    def sweep(self, now: float) -> int:
        return self._execute("DELETE FROM aiograph_store WHERE expires_at <= ?", (now,)).rowcount
