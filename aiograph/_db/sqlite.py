"""SQLite: for each file, a process has one connection that writes and a few that read.

The saver, the store, the cache and the server share them. Before 3.51.3, SQLite could corrupt a file whose
log two connections wrote and reset at the same moment.
"""

from __future__ import annotations

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from typing import TypeVar
from weakref import WeakSet, WeakValueDictionary

from msgspec import Struct

from aiograph._db.base import Database, Schema, Sql
from aiograph._db.errors import BrokenOffError, UnavailableError
from aiograph._db.sqlite_connections import (
    FAILURES,
    LOCK_SECONDS,
    Place,
    Source,
    SqliteSql,
    connect,
    connect_read_only,
    explain,
    is_locked,
    is_tied_to_its_thread,
    locked,
    patiently,
    place_of,
    read_only_target,
)
from aiograph._db.sqlite_readers import AsyncReaders

_T = TypeVar("_T")
_READERS = 4
"""For the sync calls, and as many again for the async ones."""
_READER_PAGES = 32
"""Any write empties a reader's cache, so a large one would mostly cost fresh memory."""
_LOG_BYTES = 4 * 2**20


class SqliteDatabase(Database):
    """`synchronous` is SQLite's setting for durable writes.

    With `any_thread`, a connection to memory that only its own thread may use is not used. All that are
    given this connection then share a new database in memory.
    """

    def __init__(
        self,
        source: Source,
        schema: Schema,
        synchronous: str = "FULL",
        read_only: bool = False,
        any_thread: bool = False,
    ) -> None:
        if synchronous not in ("FULL", "NORMAL", "OFF", "EXTRA"):
            raise ValueError(f'synchronous is "FULL", "NORMAL", "OFF" or "EXTRA", not {synchronous!r}.')
        place = place_of(source)
        if any_thread and place.in_memory and is_tied_to_its_thread(source):
            place = place._replace(borrowed=None)
        self.in_memory = place.in_memory
        self.read_only = read_only or place.read_only
        self._synchronous = synchronous
        self._file = _file_at(place._replace(read_only=self.read_only), source)
        self._prepared_in = -1
        self._async_readers = AsyncReaders(_READERS)
        super().__init__(place.name, schema, _READERS, LOCK_SECONDS)

    def transaction(self, write: bool, durable: bool = True) -> AbstractContextManager[Sql]:
        if write and self.read_only:
            raise UnavailableError(f"{self.name} was opened read-only, so it cannot be changed.")
        if self._prepared_in != self._file.generation:
            self._prepare()
        if not (write or self.in_memory):
            return self._file.read()
        # Under WAL, NORMAL skips the sync and still cannot corrupt. The next sync covers this write too.
        relaxed = not durable and self._synchronous != "OFF"
        return _Write(self._file, "NORMAL" if relaxed else self._synchronous, write)

    def _prepare(self) -> None:
        file, schema = self._file, self.schema
        with file.writing, file.explaining():
            file.enter(self)
            if self.read_only:
                with _Write(file, "", False) if self.in_memory else file.read() as sql:
                    schema.check_readable(sql, self.name)
            else:
                writer = file.writer()
                version = patiently(schema.version, writer, self.name)  # A refused file is not changed.
                if not self.in_memory:
                    patiently(writer.all, "PRAGMA journal_mode = WAL")
                    writer.all(f"PRAGMA journal_size_limit = {_LOG_BYTES}")
                if version < len(schema.migrations):
                    with _Write(file, self._synchronous, True) as sql:
                        schema.migrate(sql, self.name)
                for statement in patiently(schema.missing_indexes, writer):
                    patiently(writer.run, statement)
            self._prepared_in = file.generation

    async def _read_off_loop(self, job: Callable[[Sql], _T]) -> _T:
        if self._prepared_in != self._file.generation:  # Migrating may have to wait long for a lock.
            return await super()._read_off_loop(job)
        return await self._async_readers.call(partial(self.read, job))

    def forget_tables(self) -> None:
        self._prepared_in = -1

    def backup(self, path: str | os.PathLike[str]) -> None:
        with closing(sqlite3.connect(path)) as copy, self.transaction(False) as sql:
            assert isinstance(sql, SqliteSql)
            sql.connection.backup(copy)

    def close(self) -> None:
        self._prepared_in = -1
        self._file.leave(self)


class _File:
    """The connections to one database. They open on demand, and close when its last user does."""

    def __init__(self, place: Place, source: Source) -> None:
        self.place = place
        self.generation = 0
        """Changes when the connections may come to lead to another database."""
        self.level = ""
        """The writer's `synchronous`."""
        self._source = source  # Its id may be this file's key, so it must live as long.
        self._users: WeakSet[Database] = WeakSet()
        self._writer = place.borrowed
        self._inode: int | None = None
        self._target = ""
        self._idle: list[SqliteSql] = []
        self.reset()

    def reset(self) -> None:
        self.writing = threading.RLock()
        self._reading = threading.Semaphore(2 * _READERS)

    def enter(self, user: Database) -> None:
        if self._inode is not None and self._inode != _inode(self.place.name):  # Deleted, or replaced.
            self.close()
        self._users.add(user)

    def leave(self, user: Database) -> None:
        with self.writing:
            self._users.discard(user)
            if not self._users:
                self.close()

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            raise explain(error, self.place.name) from error

    def writer(self) -> SqliteSql:
        if self._writer is None:
            self._writer, self.level = SqliteSql(connect(self.place.name)), ""
            self._writer.run("PRAGMA fullfsync = ON")  # Otherwise macOS leaves a commit in the drive's cache.
            self._inode = None if self.place.in_memory else _inode(self.place.name)
        return self._writer

    @contextmanager
    def read(self) -> Iterator[Sql]:
        name = self.place.name
        with self._reading, self.explaining():
            # Chosen once, or a second reader would take the first one's log for a writer's.
            target = self._target or (read_only_target(name) if self.place.read_only else name)
            if target != name and target.endswith("immutable=1"):
                with (
                    _unchanged(name),
                    closing(connect(target)) as alone,
                    _snapshot(SqliteSql(alone), name) as sql,
                ):
                    yield sql
                return
            self._target = target
            try:
                sql = self._idle.pop()
            except IndexError:
                sql = SqliteSql((connect_read_only if self.place.read_only else connect)(target))
                with suppress(sqlite3.Error):  # The read itself says what is wrong with the file.
                    sql.run(f"PRAGMA cache_size = {_READER_PAGES}")
            try:
                with _snapshot(sql, name):
                    yield sql
            finally:
                self._idle.append(sql)

    def halt(self) -> None:
        """Wait for every transaction to end, keep new ones out, and close the connections to a file."""
        self.writing.acquire()
        for _ in range(2 * _READERS):
            self._reading.acquire()
        while self._idle:
            self._idle.pop().connection.close()
        self._target = ""
        if not self.place.in_memory:
            self._close_writer()

    def resume(self) -> None:
        self._reading.release(2 * _READERS)
        self.writing.release()

    def _close_writer(self) -> None:
        if self._writer is not None and self._writer is not self.place.borrowed:
            self._writer.connection.close()
            self._writer = None

    def close(self) -> None:
        self.halt()
        try:
            self._close_writer()
            self.generation, self._inode = self.generation + 1, None
        finally:
            self.resume()

    def __del__(self) -> None:  # Nobody else has it, and at exit this module's globals may be gone.
        for sql in self._idle:
            sql.connection.close()
        self._close_writer()


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


@contextmanager
def _snapshot(sql: SqliteSql, name: str) -> Iterator[Sql]:
    try:
        sql.run("BEGIN")
        yield sql
    except sqlite3.OperationalError as error:
        if is_locked(error):  # Only the first statement can find it so, as when another recovers the log.
            raise BrokenOffError(f"Another connection keeps {name} locked. End it.") from error
        raise
    finally:
        with suppress(sqlite3.Error):
            sql.end("ROLLBACK")


@contextmanager
def _unchanged(path: str) -> Iterator[None]:
    """Without the right to write, a file that has no log is read without locks. So check it afterwards."""

    def state() -> tuple[object, ...]:
        stat = os.stat(path)
        return stat.st_ino, stat.st_size, stat.st_mtime_ns

    before = state()
    try:
        yield
    finally:
        if os.path.exists(path + "-wal") or state() != before:
            raise BrokenOffError(f"{path} keeps changing while it is read. Read it as a user who may write.")


_OWN = "BEGIN IMMEDIATE", "COMMIT", "ROLLBACK"
_NESTED = "SAVEPOINT aiograph", "RELEASE aiograph", "ROLLBACK TO aiograph"
"""Inside your own transaction, on your connection to a database in memory."""


class _Write(Struct):
    """A transaction on the one connection that writes. It is a class because a generator costs more."""

    file: _File
    level: str
    locks: bool
    sql: SqliteSql | None = None
    statements: tuple[str, str, str] = _OWN

    def __enter__(self) -> Sql:
        file = self.file
        if not file.writing.acquire(timeout=LOCK_SECONDS):
            raise locked(file.place.name)
        try:
            sql = file.writer()
            if file.level != self.level and not file.place.in_memory:
                patiently(sql.run, f"PRAGMA synchronous = {self.level}")
                file.level = self.level
            if sql.connection.in_transaction:
                self.statements = _NESTED
            self.sql = sql
            patiently(sql.run, self.statements[0] if self.locks or self.statements is _NESTED else "BEGIN")
        except BaseException as error:
            self._give_up(error)
            raise
        return sql

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            self._give_up(error)
            return
        assert self.sql is not None
        try:
            self.sql.end(self.statements[1])
        except BaseException as raised:
            self._give_up(raised)
            raise
        self.file.writing.release()

    def _give_up(self, error: BaseException) -> None:
        try:
            if self.sql is not None:
                with suppress(sqlite3.Error):
                    self.sql.end(self.statements[2])
        finally:
            self.file.writing.release()
        if isinstance(error, FAILURES):
            raise explain(error, self.file.place.name) from error


_files: WeakValueDictionary[object, _File] = WeakValueDictionary()
_registry = threading.RLock()
_halted: list[_File] = []


def _file_at(place: Place, source: Source) -> _File:
    key: object = os.path.realpath(place.name)
    if place.name == ":memory:":  # Each is a new database, unless it comes as the same connection.
        key = object() if isinstance(source, str | os.PathLike) else (id(source), place.borrowed is None)
    with _registry:
        if (file := _files.get((key, place.read_only))) is None:
            file = _files[key, place.read_only] = _File(place, source if place.in_memory else place.name)
        return file


# No connection is open at a fork. A child that inherited one would believe that it holds the parent's file
# locks, and even its new connections to that file would go without.


def _before_fork() -> None:
    _registry.acquire()
    for file in [*_files.values()]:
        file.halt()
        _halted.append(file)


def _after_fork_in_parent() -> None:
    while _halted:
        _halted.pop().resume()
    _registry.release()


def _after_fork_in_child() -> None:
    global _registry
    _registry = threading.RLock()
    while _halted:
        _halted.pop().reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )
