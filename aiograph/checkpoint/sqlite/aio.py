"""The name that async LangGraph programs use for the SQLite saver."""

from __future__ import annotations

from aiograph.checkpoint.sqlite import SqliteSaver

__all__ = ["AsyncSqliteSaver"]


class AsyncSqliteSaver(SqliteSaver):
    """A `SqliteSaver` whose `setup` is awaited.

    Args:
        conn: A path, `":memory:"`, or a connection, which stays yours to close. A read-only connection makes
            a read-only saver.
        synchronous: With `"NORMAL"` commits are quicker, and a power cut (but not a killed process) can undo
            the last ones.
        cipher: Encrypts all that is stored except ids, names, statuses and a thread's times.
        listed_keys: The keys of a call's `configurable` to store as metadata.
        busy_timeout: The most seconds that a call waits for a thread that another run holds.
        lease: A process that stalls for this many seconds can lose its threads to another.
        read_only: Only read. Any change raises `StorageError`.
        in_place: `"store"` looks for values that were changed in place, and stores them. `"never"` promises
            that there are none, which saves looking. `"check"` raises where that promise would be broken.

    Example:
        async with AsyncSqliteSaver("threads.db") as saver:
            graph = builder.compile(saver)
    """

    setup = SqliteSaver.asetup  # type: ignore[assignment]
