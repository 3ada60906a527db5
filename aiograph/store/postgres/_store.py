"""The PostgreSQL store, under its sync and its async name."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypedDict, TypeVar

from aiograph.checkpoint.postgres._address import refuse_pipeline
from aiograph.checkpoint.postgres._database import Database, begin_write
from aiograph.store._durable import AsyncSetup, DurableStore, SyncSetup
from aiograph.store._ops import IndexConfig, TTLConfig
from aiograph.store._rows import Table
from aiograph.store.postgres._table import SCHEMA, PostgresTable

_T = TypeVar("_T")
_BEGIN = begin_write()


class PoolConfig(TypedDict, total=False):
    """`max_size` is the most connections that a store opens. They open on demand, whatever `min_size` is."""

    min_size: int
    max_size: int | None


class _PostgresStore(DurableStore):
    def __init__(
        self,
        conn: Any,
        *,
        pipe: None = None,
        pool_config: PoolConfig | None = None,
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
    ) -> None:
        refuse_pipeline(pipe)
        pool = pool_config or {}
        if unknown := pool.keys() - PoolConfig.__annotations__.keys():
            raise ValueError(
                f"pool_config has no setting {min(unknown)!r}. Put connection settings in the URL."
            )
        super().__init__(index, ttl)
        self._database = Database(conn, SCHEMA, pool.get("max_size") or 4)

    @classmethod
    def from_conn_string(
        cls,
        conn_string: str,
        *,
        pipeline: bool = False,
        pool_config: PoolConfig | None = None,
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
    ) -> Self:
        """The store at a URL. Use it in `with` or `async with` to close it. `pipeline` changes nothing."""
        return cls(conn_string, pool_config=pool_config, index=index, ttl=ttl)

    def close(self) -> None:
        """Close the store's own connections. Every write was committed when its call returned."""
        self._database.close()

    @contextmanager
    def _open(self, write: bool) -> Iterator[Table]:
        with self._database.transaction(_BEGIN) as transaction:
            yield PostgresTable(transaction)

    def _transact(self, write: bool, job: Callable[[Table], _T]) -> _T:
        once = super()._transact
        return self._database.attempt(lambda: once(write, job))


class PostgresStore(_PostgresStore, SyncSetup):
    """A store in PostgreSQL, which a saver and other processes may use too.

    `conn` is a URL, or a psycopg connection or pool, which only says where to connect. A search without a
    query gives the newest items first.
    """


class AsyncPostgresStore(_PostgresStore, AsyncSetup):
    """The same as `PostgresStore`, except that `setup` and `sweep_ttl` are awaited."""
