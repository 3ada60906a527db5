"""A store in a SQLite file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, Self

from aiograph._db.base import Schema
from aiograph._db.sqlite import SqliteDatabase
from aiograph._db.sqlite_connections import Source
from aiograph.store._langgraph import refuse_langgraph
from aiograph.store._ops import IndexConfig, TTLConfig
from aiograph.store._sql import COLUMNS, AsyncSetup, SqlStore, SqlTable, SyncSetup

__all__ = ["AsyncSqliteStore", "SqliteStore"]

_MIGRATIONS = [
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
_SCHEMA = Schema("aiograph_store_version", _MIGRATIONS, refuse_langgraph)


class _Table(SqlTable):
    upsert = f"REPLACE INTO aiograph_store ({COLUMNS}, dims, vectors) VALUES (?,?,?,?,?,?,?,?,?)"

    def newest_first(self, columns: str, condition: str, *parameters: object) -> Iterator[Any]:
        # The order comes from the index alone, so a search reads only the rows that it gets to.
        order = f"SELECT rowid FROM aiograph_store WHERE {condition} ORDER BY updated_at DESC, rowid DESC"
        for (rowid,) in self.sql.each(order, *parameters):
            yield from self.sql.all(f"SELECT {columns} FROM aiograph_store WHERE rowid = ?", rowid)


class _SqliteStore(SqlStore):
    def __init__(
        self, conn: Source, *, index: IndexConfig | None = None, ttl: TTLConfig | None = None
    ) -> None:
        super().__init__(SqliteDatabase(conn, _SCHEMA, any_thread=True), _Table, index, ttl)

    @classmethod
    def from_conn_string(
        cls,
        conn_string: str | os.PathLike[str],
        *,
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
    ) -> Self:
        """The store in the file `conn_string`. Use it in `with` or `async with` to close it."""
        return cls(conn_string, index=index, ttl=ttl)


class SqliteStore(_SqliteStore, SyncSetup):
    """A store in a SQLite file, which a saver and other processes may use too.

    `conn` is a path, or a connection. A search without a query gives the newest items first.
    """


class AsyncSqliteStore(_SqliteStore, AsyncSetup):
    """The same as `SqliteStore`, except that `setup` and `sweep_ttl` are awaited."""
