"""One SQLite connection that any thread may use, for tables that share their file with others."""

from __future__ import annotations

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from aiograph.checkpoint.sqlite._connect import LOCK_SECONDS, patiently, refuse_url
from aiograph.checkpoint.sqlite._forks import holders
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
        self._new_locks()
        self._connection: sqlite3.Connection | None = None
        holders.add(self)

    def _new_locks(self) -> None:
        self._lock = threading.RLock()

    def _halt(self) -> None:
        self._lock.acquire()
        if ":memory:" not in self._path and "mode=memory" not in self._path:
            self.close()

    def _resume(self) -> None:
        self._lock.release()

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
