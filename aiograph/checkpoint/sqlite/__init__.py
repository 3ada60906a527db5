"""A saver on one SQLite file, which any number of processes on one machine can share."""

from __future__ import annotations

import os
import sqlite3
from typing import TYPE_CHECKING, Literal, Self, TypeAlias, Unpack

from aiograph.checkpoint.base import BaseCheckpointSaver, SaverOptions
from aiograph.checkpoint.sqlite._backend import SqliteBackend

if TYPE_CHECKING:
    import aiosqlite

__all__ = ["SqliteSaver"]

_Synchronous: TypeAlias = Literal["FULL", "NORMAL", "OFF", "EXTRA"]


class SqliteSaver(BaseCheckpointSaver):
    """A saver on one SQLite file, for sync and async calls. Processes on one machine can share it.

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
        with SqliteSaver("threads.db") as saver:
            graph = builder.compile(saver)
    """

    def __init__(
        self,
        conn: str | os.PathLike[str] | sqlite3.Connection | aiosqlite.Connection,
        *,
        synchronous: _Synchronous = "FULL",
        **options: Unpack[SaverOptions],
    ) -> None:
        backend = SqliteBackend(conn, synchronous, options.get("read_only", False))
        options["read_only"] = backend.database.read_only
        super().__init__(backend, **options)
        self._given = None if isinstance(conn, str | os.PathLike) else conn

    @classmethod
    def from_conn_string(
        cls,
        conn_string: str | os.PathLike[str],
        *,
        synchronous: _Synchronous = "FULL",
        **options: Unpack[SaverOptions],
    ) -> Self:
        """A saver for `with` or `async with`. It works without either too.

        Args:
            conn_string: A path, or `":memory:"`.
            synchronous: With `"NORMAL"` commits are quicker, and a power cut (but not a killed process) can
                undo the last ones.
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
            with SqliteSaver.from_conn_string("threads.db") as saver:
                graph = builder.compile(saver)
        """
        return cls(conn_string, synchronous=synchronous, **options)

    @property
    def conn(self) -> sqlite3.Connection | aiosqlite.Connection:
        """The connection that the saver was made from."""
        if self._given is None:
            raise AttributeError(
                "A saver opened from a path has no `conn`. Use list_threads(), delete_thread() and close(), "
                "or open a connection of your own to the file."
            )
        return self._given
