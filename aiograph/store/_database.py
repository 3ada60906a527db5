"""One SQLite connection that any thread may use, for tables that share their file with others."""

from __future__ import annotations

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from aiograph.checkpoint.sqlite._connect import LOCK_SECONDS, patiently, refuse_url
from aiograph.errors import FormatVersionError, StorageError


class Database:
    """Opens on first use and starts no thread, so a program that never closes it still exits.

    `tables` is the prefix of the tables' names. `migrations[n]` holds the statements that lead from
    version `n` to the next; released ones never change.
    """

    def __init__(
        self, path: str | os.PathLike[str], tables: str, migrations: Sequence[Sequence[str]]
    ) -> None:
        text = os.fspath(path) or ":memory:"
        refuse_url(text)
        self._path = text if text == ":memory:" or text.startswith("file:") else os.path.abspath(text)
        self._tables = tables
        self._migrations = migrations
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        _databases.add(self)

    @contextmanager
    def transaction(self, write: bool) -> Iterator[sqlite3.Connection]:
        """Block until the connection is free. Without `write`, each statement commits by itself."""
        with self._lock:
            try:
                connection = self._connect()
                if write:
                    connection.execute("BEGIN IMMEDIATE")
                with connection:
                    yield connection
            except sqlite3.Error as error:
                raise StorageError(
                    f"Cannot use the SQLite database {self._path!r}: {error}. Check that its folder exists, "
                    "that it is a database with room to grow, and that no other program holds it locked."
                ) from error

    def close(self) -> None:
        with self._lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def __del__(self) -> None:
        if hasattr(self, "_connection"):
            self.close()

    def _connect(self) -> sqlite3.Connection:
        if self._connection is not None:
            return self._connection
        connection = sqlite3.connect(
            self._path, timeout=LOCK_SECONDS, isolation_level=None, check_same_thread=False, uri=True
        )
        try:
            patiently(connection.execute, "PRAGMA journal_mode=WAL").fetchall()
            self._migrate(connection)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    def _migrate(self, connection: sqlite3.Connection) -> None:
        table = f"{self._tables}_version"
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            connection.execute(f"CREATE TABLE IF NOT EXISTS {table} (version INTEGER PRIMARY KEY)")
            [version] = connection.execute(f"SELECT coalesce(max(version), 0) FROM {table}").fetchone()
            if version > len(self._migrations):
                raise FormatVersionError(
                    f"The {self._tables} tables in {self._path!r} have version {version}, and this aiograph "
                    f"reads up to {len(self._migrations)}. Upgrade aiograph."
                )
            for number, statements in enumerate(self._migrations[version:], version + 1):
                for statement in statements:
                    connection.execute(statement)
                connection.execute(f"INSERT INTO {table} VALUES (?)", (number,))


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_halted: list[Database] = []
_forking = threading.Lock()


def _before_fork() -> None:
    """A child that inherits an open connection takes no locks on that file, through any connection."""
    _forking.acquire()
    for database in list(_databases):
        database._lock.acquire()
        _halted.append(database)
        if ":memory:" not in database._path and "mode=memory" not in database._path:
            database.close()


def _after_fork_in_parent() -> None:
    while _halted:
        _halted.pop()._lock.release()
    _forking.release()


def _after_fork_in_child() -> None:
    while _halted:
        _halted.pop()._lock = threading.RLock()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )
