"""The SQLite store, under its sync and its async name."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from aiograph.checkpoint.sqlite._connect import file_of
from aiograph.store._database import Database
from aiograph.store._durable import AsyncSetup, DurableStore, SyncSetup
from aiograph.store._ops import IndexConfig, TTLConfig
from aiograph.store.sqlite._table import MIGRATIONS, Table


def _path_of(conn: Any) -> str | os.PathLike[str]:
    """A connection only says which file is meant: its thread and its transactions are its own."""
    if isinstance(conn, str | os.PathLike):
        return conn
    if not hasattr(conn, "executescript"):
        raise TypeError(f"A SQLite store takes a path, or a sqlite3 or aiosqlite connection, not {conn!r}.")
    return file_of(conn)


class _SqliteStore(DurableStore):
    def __init__(self, conn: Any, *, index: IndexConfig | None = None, ttl: TTLConfig | None = None) -> None:
        super().__init__(index, ttl)
        self._database = Database(_path_of(conn), "aiograph_store", MIGRATIONS)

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

    def close(self) -> None:
        """Close the file. Every write was committed when its call returned."""
        self._database.close()

    @contextmanager
    def _open(self, write: bool) -> Iterator[Table]:
        with self._database.transaction(write) as connection:
            yield Table(connection)


class SqliteStore(_SqliteStore, SyncSetup):
    """A store in a SQLite file, which a saver and other processes may use too.

    `conn` is a path, or a connection to the file. A search without a query gives the newest items first.
    """


class AsyncSqliteStore(_SqliteStore, AsyncSetup):
    """The same as `SqliteStore`, except that `setup` and `sweep_ttl` are awaited."""
