"""A saver on PostgreSQL, which processes on any number of machines can share. Needs the `postgres` extra."""

from __future__ import annotations

from typing import Any, Self, Unpack

from aiograph._db.postgres import PostgresDatabase
from aiograph._db.postgres_connections import Source, refuse_pipeline
from aiograph.checkpoint.base import LEASE, BaseCheckpointSaver, SaverOptions
from aiograph.checkpoint.postgres._backend import PostgresBackend
from aiograph.checkpoint.postgres._schema import SCHEMA

__all__ = ["PostgresSaver"]


class PostgresSaver(BaseCheckpointSaver):
    """Serves the sync and the async calls alike. It takes the options of `BaseCheckpointSaver`.

    `conn` is a URL, or a psycopg connection or pool, which only says where to connect and stays yours to
    close. The saver opens one connection to write and up to `pool_size` to read. When the server goes away,
    calls wait `reconnect_timeout` seconds for it to come back.
    """

    def __init__(
        self,
        conn: Source,
        pipe: None = None,
        *,
        pool_size: int = 4,
        reconnect_timeout: float = 30.0,
        **options: Unpack[SaverOptions],
    ) -> None:
        refuse_pipeline(pipe)
        read_only, lease = options.get("read_only", False), options.get("lease", LEASE)
        database = PostgresDatabase(
            conn, SCHEMA, pool_size, reconnect_timeout, read_only=read_only, own_writer=True, stall=lease
        )
        super().__init__(PostgresBackend(database), **options)
        self._given = None if isinstance(conn, str) else conn

    @classmethod
    def from_conn_string(
        cls,
        conn_string: str,
        *,
        pipeline: bool = False,
        pool_size: int = 4,
        reconnect_timeout: float = 30.0,
        **options: Unpack[SaverOptions],
    ) -> Self:
        """A saver for `with` or `async with`, or neither. Writes are batched whatever `pipeline` is."""
        return cls(conn_string, pool_size=pool_size, reconnect_timeout=reconnect_timeout, **options)

    @property
    def conn(self) -> Any:
        """The connection or pool that the saver was made from."""
        if self._given is None:
            raise AttributeError(
                "A saver opened from a URL has no `conn`. Use list_threads(), delete_thread() and close(), "
                "or open a connection of your own."
            )
        return self._given
