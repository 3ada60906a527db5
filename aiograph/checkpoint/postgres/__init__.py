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
    """A saver on PostgreSQL, for sync and async calls. Processes on any machines can share it.

    Args:
        conn: A URL, or a psycopg connection or pool, which only says where to connect and stays yours to
            close.
        pipe: Must be `None`. Writes are batched without it.
        pool_size: The most connections for reading. One more is opened for writing.
        reconnect_timeout: The seconds that calls wait for a server that has gone away.
        cipher: Encrypts all that is stored except ids, names, statuses and a thread's times.
        listed_keys: The keys of a call's `configurable` to store as metadata.
        busy_timeout: The most seconds that a call waits for a thread that another run holds.
        lease: A process that stalls for this many seconds can lose its threads to another.
        read_only: Only read. Any change raises `StorageError`.
        in_place: `"store"` looks for values that were changed in place, and stores them. `"never"` promises
            that there are none, which saves looking. `"check"` raises where that promise would be broken.

    Example:
        with PostgresSaver(os.environ["DATABASE_URL"]) as saver:
            graph = builder.compile(saver)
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
        """A saver for `with` or `async with`. It works without either too.

        Args:
            conn_string: A `postgresql://` URL.
            pipeline: Has no effect. Writes are always batched.
            pool_size: The most connections for reading. One more is opened for writing.
            reconnect_timeout: The seconds that calls wait for a server that has gone away.
            cipher: Encrypts all that is stored except ids, names, statuses and a thread's times.
            listed_keys: The keys of a call's `configurable` to store as metadata.
            busy_timeout: The most seconds that a call waits for a thread that another run holds.
            lease: A process that stalls for this many seconds can lose its threads to another.
            read_only: Only read. Any change raises `StorageError`.
            in_place: `"store"` looks for values that were changed in place, and stores them. `"never"`
                promises that there are none, which saves looking. `"check"` raises where that promise would
                be broken.

        Returns:
            The saver.

        Example:
            with PostgresSaver.from_conn_string(os.environ["DATABASE_URL"]) as saver:
                graph = builder.compile(saver)
        """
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
