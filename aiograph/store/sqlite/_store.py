"""The SQLite store, under its sync and its async name."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from aiograph._threads import in_thread
from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.checkpoint.sqlite._connect import file_of
from aiograph.store._database import Database
from aiograph.store._ops import IndexConfig, TTLConfig
from aiograph.store._rows import RowStore
from aiograph.store.sqlite._table import MIGRATIONS, Table


def _path_of(conn: Any) -> str | os.PathLike[str]:
    """A connection only says which file is meant: its thread and its transactions are its own."""
    if isinstance(conn, str | os.PathLike):
        return conn
    if not hasattr(conn, "executescript"):
        raise TypeError(f"A SQLite store takes a path, or a sqlite3 or aiosqlite connection, not {conn!r}.")
    return file_of(conn)


class _SqliteStore(RowStore):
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

    async def aclose(self) -> None:
        """The async twin of `close`."""
        await in_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _prepare(self) -> None:
        with self._database.transaction(False):
            pass

    @contextmanager
    def _open(self, write: bool) -> Iterator[Table]:
        with self._database.transaction(write) as connection:
            yield Table(connection)

    def _dump(self, value: Any) -> bytes:
        return dumps(value, "value")

    def _load(self, data: bytes) -> Any:
        return loads(data)


class SqliteStore(_SqliteStore):
    """A store in a SQLite file, which a saver and other processes may use too.

    `conn` is a path, or a connection to the file. A search without a query gives the newest items first.
    """

    def setup(self) -> None:
        """Create the tables now, rather than on first use."""
        self._prepare()


class AsyncSqliteStore(_SqliteStore):
    """The same as `SqliteStore`, except that `setup` and `sweep_ttl` are awaited."""

    async def setup(self) -> None:
        """Create the tables now, rather than on first use."""
        await in_thread(self._prepare)

    async def sweep_ttl(self) -> int:  # type: ignore[override]
        """Delete the items that have expired, and return how many there were."""
        return await self.asweep_ttl()
