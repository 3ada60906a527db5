"""The name that async LangGraph programs use for the PostgreSQL saver."""

from __future__ import annotations

from aiograph.checkpoint.postgres import PostgresSaver

__all__ = ["AsyncPostgresSaver"]


class AsyncPostgresSaver(PostgresSaver):
    """A `PostgresSaver` whose `setup` is awaited.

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
        async with AsyncPostgresSaver(os.environ["DATABASE_URL"]) as saver:
            graph = builder.compile(saver)
    """

    setup = PostgresSaver.asetup  # type: ignore[assignment]
