"""SQLite as a back end: one connection that writes and a few that read, all opened on first use."""

from __future__ import annotations

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any

from msgspec import Struct

from aiograph.checkpoint.backend import Backend, Rows
from aiograph.checkpoint.sqlite import _schema
from aiograph.checkpoint.sqlite._connect import (
    FAILURES,
    connect,
    connect_read_only,
    explain,
    file_of,
    patiently,
    read_only_target,
    refuse_url,
)
from aiograph.checkpoint.sqlite._forks import holders
from aiograph.checkpoint.sqlite._rows import SqliteRows
from aiograph.errors import FormatVersionError

_READERS = 4
_LOG_BYTES = 4 * 2**20
_SNAPSHOT = "SELECT version FROM aiograph_format"
_OWN = "BEGIN IMMEDIATE", "COMMIT", "ROLLBACK"
_NESTED = "SAVEPOINT aiograph", "RELEASE aiograph", "ROLLBACK TO aiograph"
"""Inside the caller's own transaction, on a database in memory."""


class SqliteBackend(Backend):
    """Given a connection to a file, it opens that file itself, and leaves the caller's transactions alone."""

    def __init__(self, source: Any, synchronous: str = "FULL", read_only: bool = False) -> None:
        if synchronous not in ("FULL", "NORMAL", "OFF", "EXTRA"):
            raise ValueError(f'synchronous is "FULL", "NORMAL", "OFF" or "EXTRA", not {synchronous!r}.')
        if isinstance(source, str | os.PathLike):
            path = os.fspath(source)
        elif isinstance(source, sqlite3.Connection) or hasattr(source, "execute_fetchall"):
            path = file_of(source)
        else:
            raise TypeError(
                f"A SQLite saver takes a path, or a sqlite3 or aiosqlite connection, not {source!r}."
            )
        refuse_url(path)
        is_uri = path.startswith("file:")
        self.in_memory = path in ("", ":memory:") or (
            is_uri and (":memory:" in path or "mode=memory" in path)
        )
        self.name = (
            (path or ":memory:") if self.in_memory or is_uri else os.path.abspath(os.path.expanduser(path))
        )
        self._given = source if self.in_memory and isinstance(source, sqlite3.Connection) else None
        self._synchronous = synchronous
        self._read_only = read_only
        self._rows: SqliteRows | None = None
        """On the connection that writes."""
        self._level = self._target = ""
        self._ready = False
        self._idle: list[sqlite3.Connection] = []
        self._new_locks()
        holders.add(self)

    def _new_locks(self) -> None:
        self._writing = threading.RLock()
        self._reading = threading.Semaphore(_READERS)

    def _open_writer(self) -> SqliteRows:
        if self._rows is None:
            connection = self._given or connect(self.name)
            try:
                patiently(self._prepare, connection)
            except BaseException:
                if connection is not self._given:
                    connection.close()
                raise
            self._rows, self._level, self._ready = SqliteRows(_cursor(connection)), "", True
        return self._rows

    def _prepare(self, connection: sqlite3.Connection) -> None:
        cursor = _cursor(connection)
        # First, so that a file that is refused is not changed.
        version = _schema.version_of(cursor, self.name)
        if not self.in_memory:
            cursor.execute("PRAGMA journal_mode = WAL").fetchall()
            cursor.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}").fetchall()
        if version < len(_schema.MIGRATIONS):
            with _transaction(cursor, "BEGIN IMMEDIATE"):
                _schema.migrate(cursor, self.name)

    def _open_reader(self) -> sqlite3.Connection:
        with suppress(IndexError):
            return self._idle.pop()
        if not self._read_only:
            return connect(self.name)
        connection = connect_read_only(self._target or self.name)
        try:
            version = patiently(_schema.version_of, _cursor(connection), self.name)
            if version < len(_schema.MIGRATIONS):
                what = (
                    "is in an older format. Open it once for writing"
                    if version
                    else "holds no aiograph threads"
                )
                raise FormatVersionError(f"{self.name} {what}.")
        except BaseException:
            connection.close()
            raise
        return connection

    def write(self, durable: bool) -> AbstractContextManager[Rows]:
        # Under WAL, NORMAL skips the sync and still cannot corrupt. The next sync covers this too.
        return _Write(self, self._synchronous if durable or self._synchronous == "OFF" else "NORMAL")

    def _rows_at(self, level: str) -> SqliteRows:
        rows = self._open_writer()
        if not self.in_memory:
            patiently(rows.execute, f"PRAGMA synchronous = {level}")
        self._level = level
        return rows

    def read(self) -> AbstractContextManager[Rows]:
        return self.write(False) if self.in_memory else self._read()

    @contextmanager
    def _read(self) -> Iterator[Rows]:
        # The SELECT takes the snapshot: the one point at which a reader can find the file locked.
        with self._reader() as connection, _transaction(cursor := _cursor(connection), "BEGIN", _SNAPSHOT):
            yield SqliteRows(cursor)

    @contextmanager
    def _reader(self) -> Iterator[sqlite3.Connection]:
        try:
            if not (self._ready or self._read_only):
                with self._writing:
                    self._open_writer()
            if self._read_only and not self._target:
                with self._writing:  # Once, or a second reader would take the first one's log for a writer's.
                    self._target = self._target or read_only_target(self.name)
            with self._reading:
                connection = self._open_reader()
                try:
                    yield connection
                finally:
                    self._idle.append(connection)
        except FAILURES as error:
            raise explain(error, self.name) from error

    def backup(self, path: str | os.PathLike[str]) -> bool:
        if self.in_memory:
            return False
        with closing(sqlite3.connect(path)) as copy, self._reader() as connection:
            connection.backup(copy)
        return True

    def _halt(self) -> None:
        self._writing.acquire()
        for _ in range(_READERS):
            self._reading.acquire()
        while self._idle:
            self._idle.pop().close()
        self._target = ""
        if self._rows is not None and not self.in_memory:
            self._rows.connection.close()
            self._rows = None

    def _resume(self) -> None:
        self._reading.release(_READERS)
        self._writing.release()

    def close(self) -> None:
        self._halt()
        try:
            if self._rows is not None and self._rows.connection is not self._given:
                self._rows.connection.close()
            self._rows = None
        finally:
            self._resume()

    def __del__(self) -> None:
        if hasattr(self, "_reading"):
            self.close()


class _Write(Struct):
    """A transaction on the one connection that writes. It is a class because a generator costs more."""

    backend: SqliteBackend
    level: str
    statements: tuple[str, str, str] = _OWN

    def __enter__(self) -> Rows:
        backend = self.backend
        backend._writing.acquire()
        try:
            rows = backend._rows
            if rows is None or backend._level != self.level:
                rows = backend._rows_at(self.level)
            if rows.connection.in_transaction:
                self.statements = _NESTED
            patiently(rows.execute, self.statements[0])
        except BaseException as error:
            self._give_up(error)
            raise
        return rows

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            self._give_up(error)
            return
        rows = self.backend._rows
        assert rows is not None
        try:
            patiently(rows.execute, self.statements[1])
        except BaseException as raised:
            self._give_up(raised)
            raise
        self.backend._writing.release()

    def _give_up(self, error: BaseException) -> None:
        backend = self.backend
        try:
            if backend._rows is not None:
                with suppress(sqlite3.Error):
                    backend._rows.execute(self.statements[2])
        finally:
            backend._writing.release()
        if isinstance(error, FAILURES):
            raise explain(error, backend.name) from error


@contextmanager
def _transaction(cursor: sqlite3.Cursor, *begin: str) -> Iterator[None]:
    nested = cursor.connection.in_transaction
    _, commit, roll_back = _NESTED if nested else _OWN
    try:
        for statement in _NESTED[:1] if nested else begin:
            patiently(cursor.execute, statement).fetchall()
        yield
        patiently(cursor.execute, commit)
    except BaseException:
        with suppress(sqlite3.Error):
            cursor.execute(roll_back)
        raise


def _cursor(connection: sqlite3.Connection) -> sqlite3.Cursor:
    cursor = connection.cursor()
    cursor.row_factory = None
    return cursor
