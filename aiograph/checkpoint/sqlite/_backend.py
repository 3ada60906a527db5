"""SQLite as a back end: one connection that writes and a few that read, all opened on first use."""

from __future__ import annotations

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any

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
        self._writer: sqlite3.Connection | None = None
        self._level = self._target = ""
        self._ready = False
        self._idle: list[sqlite3.Connection] = []
        self._new_locks()
        holders.add(self)

    def _new_locks(self) -> None:
        self._writing = threading.RLock()
        self._reading = threading.Semaphore(_READERS)

    def _open_writer(self) -> sqlite3.Connection:
        if self._writer is None:
            connection = self._given or connect(self.name)
            try:
                patiently(self._prepare, connection)
            except BaseException:
                if connection is not self._given:
                    connection.close()
                raise
            self._writer, self._level, self._ready = connection, "", True
        return self._writer

    def _prepare(self, connection: sqlite3.Connection) -> None:
        cursor = _cursor(connection)
        version = _schema.version_of(
            cursor, self.name
        )  # First, so that a file that is refused is not changed.
        if not self.in_memory:
            cursor.execute("PRAGMA journal_mode = WAL").fetchall()
            cursor.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}").fetchall()
        if version < len(_schema.MIGRATIONS):
            with _Transaction(connection, "BEGIN IMMEDIATE"):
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

    def _writer_at(self, level: str) -> sqlite3.Connection:
        connection = self._writer or self._open_writer()
        if level != self._level and not self.in_memory:
            patiently(connection.execute, f"PRAGMA synchronous = {level}")
            self._level = level
        return connection

    def read(self) -> AbstractContextManager[Rows]:
        return self.write(False) if self.in_memory else self._read()

    @contextmanager
    def _read(self) -> Iterator[Rows]:
        # The SELECT takes the snapshot: the one point at which a reader can find the file locked.
        with self._reader() as connection, _Transaction(connection, "BEGIN", _SNAPSHOT) as rows:
            yield rows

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
        if self._writer is not None and not self.in_memory:
            self._writer.close()
            self._writer = None

    def _resume(self) -> None:
        self._reading.release(_READERS)
        self._writing.release()

    def close(self) -> None:
        self._halt()
        try:
            if self._writer is not None and self._writer is not self._given:
                self._writer.close()
            self._writer = None
        finally:
            self._resume()

    def __del__(self) -> None:
        if hasattr(self, "_reading"):
            self.close()


class _Transaction:
    """This and `_Write` are classes because generators cost more, on every commit."""

    __slots__ = ("_begin", "_cursor", "_nested")

    def __init__(self, connection: sqlite3.Connection, *begin: str) -> None:
        self._cursor = _cursor(connection)
        self._nested = connection.in_transaction  # The caller's own, on a database in memory.
        self._begin = ("SAVEPOINT aiograph",) if self._nested else begin

    def __enter__(self) -> Rows:
        try:
            for statement in self._begin:
                patiently(self._cursor.execute, statement).fetchall()
        except BaseException:
            self._roll_back()
            raise
        return SqliteRows(self._cursor)

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self._roll_back()
            return
        try:
            patiently(self._cursor.execute, "RELEASE aiograph" if self._nested else "COMMIT")
        except BaseException:
            self._roll_back()
            raise

    def _roll_back(self) -> None:
        with suppress(sqlite3.Error):
            self._cursor.execute("ROLLBACK TO aiograph" if self._nested else "ROLLBACK")


class _Write:
    """A transaction on the one connection that writes, with SQLite's errors explained."""

    __slots__ = ("_backend", "_level", "_transaction")

    def __init__(self, backend: SqliteBackend, level: str) -> None:
        self._backend = backend
        self._level = level

    def __enter__(self) -> Rows:
        backend = self._backend
        backend._writing.acquire()
        try:
            self._transaction = _Transaction(backend._writer_at(self._level), "BEGIN IMMEDIATE")
            return self._transaction.__enter__()
        except BaseException as error:
            backend._writing.release()
            self._explain(error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            self._transaction.__exit__(kind)
        except BaseException as raised:
            self._explain(raised)
            raise
        finally:
            self._backend._writing.release()
        if error is not None:
            self._explain(error)

    def _explain(self, error: BaseException) -> None:
        if isinstance(error, FAILURES):
            raise explain(error, self._backend.name) from error


def _cursor(connection: sqlite3.Connection) -> sqlite3.Cursor:
    cursor = connection.cursor()
    cursor.row_factory = None
    return cursor


_SNAPSHOT = "SELECT version FROM aiograph_format"
