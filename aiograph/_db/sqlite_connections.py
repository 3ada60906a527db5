"""Single SQLite connections: opening one, waiting for its lock, explaining its errors, and using yours."""

from __future__ import annotations

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from aiograph._db.base import Sql
from aiograph._db.errors import MissingTableError, UnavailableError
from aiograph.errors import DamagedDataError, FormatVersionError, StorageError

if TYPE_CHECKING:
    import aiosqlite

_T = TypeVar("_T")
_EFFECTIVE = os.access in os.supports_effective_ids
LOCK_SECONDS = 60.0
FAILURES = sqlite3.Error, UnicodeDecodeError
"""The second is raised when SQLite's message quotes a damaged table definition."""
Source: TypeAlias = "str | os.PathLike[str] | sqlite3.Connection | aiosqlite.Connection"


def connect(target: str, kind: type[sqlite3.Connection] = sqlite3.Connection) -> sqlite3.Connection:
    # SQLite's own wait backs off to 100 ms, which starves a process among busy ones. `patiently` resets it.
    return sqlite3.connect(
        target,
        timeout=0.01,
        isolation_level=None,
        check_same_thread=False,
        factory=kind,
        cached_statements=256,
        uri=target.startswith("file:"),
    )


def read_only_target(path: str) -> str:
    """The URI that leaves the file as it is, and no new file beside it."""
    if path.startswith("file:"):
        return path
    if not os.path.isfile(path):
        raise StorageError(f"There is no file {path} to read.")
    if os.path.exists(path + "-wal"):  # A connection that can write would fold this log into the file.
        return Path(path).as_uri() + "?mode=ro"
    if all(os.access(each, os.W_OK, effective_ids=_EFFECTIVE) for each in (path, os.path.dirname(path))):
        return Path(path).as_uri() + "?mode=rw"  # Only such a connection removes the log that it creates.
    return Path(path).as_uri() + "?immutable=1"


def connect_read_only(path: str) -> sqlite3.Connection:
    connection = connect(read_only_target(path))
    connection.execute("PRAGMA query_only = ON")
    return connection


def patiently(action: Callable[..., _T], *args: object) -> _T:
    """Repeat `action` while another connection has the lock. Some statements ignore SQLite's own timeout."""
    deadline = None
    while True:
        try:
            return action(*args)
        except sqlite3.OperationalError as error:
            deadline = deadline or time.monotonic() + LOCK_SECONDS
            if not is_locked(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.001)


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def is_locked(error: BaseException) -> bool:
    return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)


def locked(name: str) -> UnavailableError:
    return UnavailableError(
        f"Another connection has held the write lock of {name} for {LOCK_SECONDS:g} s. Commit it."
    )


def explain(error: BaseException, name: str) -> StorageError:
    code = _code(error)
    if is_locked(error):
        return locked(name)
    if code == sqlite3.SQLITE_NOTADB:
        return FormatVersionError(f"{name} is not a SQLite database. Check the path, or restore a backup.")
    if code == sqlite3.SQLITE_CORRUPT or "decode" in str(error):
        return DamagedDataError(f"{name} is damaged ({error}). Restore a backup.")
    if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
        return StorageError(
            f"Cannot write to {name}: {error}. The disk may be full. Earlier checkpoints are safe: free some "
            "space, then resume the thread."
        )
    if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM):
        return UnavailableError(
            f"Cannot open {name} for writing: {error}. Its folder must exist, and both must be writable. To "
            "only look at it, pass read_only=True."
        )
    if "same thread" in str(error):
        return StorageError("A saver is used from several threads. Connect with check_same_thread=False.")
    is_missing = str(error).startswith(("no such table", "no such column")) or " columns but " in str(error)
    return (MissingTableError if is_missing else StorageError)(f"SQLite failed on {name}: {error}.")


class SqliteSql(Sql):
    """Statements on one connection, whatever its `row_factory` is."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        self._cursor = connection.cursor()
        self._cursor.row_factory = None
        self._open: list[sqlite3.Cursor] = []

    def all(self, statement: str, *parameters: object) -> list[Any]:
        return self._cursor.execute(statement, parameters).fetchall()

    def each(self, statement: str, *parameters: object) -> Iterator[Any]:
        self._open.append(cursor := self.connection.cursor())
        cursor.row_factory = None
        return cursor.execute(statement, parameters)

    def run(self, statement: str, *parameters: object) -> None:
        self._cursor.execute(statement, parameters)

    def count(self, statement: str, *parameters: object) -> int:
        return self._cursor.execute(statement, parameters).rowcount

    def has(self, name: str) -> bool:
        return bool(self.all("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def end(self, statement: str) -> None:
        """Commit or roll back. A query that is read in part would keep its view of the database."""
        while self._open:
            self._open.pop().close()
        patiently(self.run, statement)


class _AiosqliteSql(SqliteSql):
    """Blocking statements on your aiosqlite connection, through a loop on another thread."""

    def __init__(self, connection: aiosqlite.Connection) -> None:
        self.connection = connection  # type: ignore[assignment]
        self._open = []

    def _execute(self, statement: str, parameters: Sequence[object]) -> tuple[list[Any], int]:
        async def execute(connection: Any) -> tuple[list[Any], int]:
            async with connection.cursor() as cursor:
                cursor.row_factory = None
                await cursor.execute(statement, parameters)
                return await cursor.fetchall(), cursor.rowcount

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, execute(self.connection)).result()

    def all(self, statement: str, *parameters: object) -> list[Any]:
        return self._execute(statement, parameters)[0]

    def each(self, statement: str, *parameters: object) -> Iterator[Any]:
        return iter(self.all(statement, *parameters))

    def run(self, statement: str, *parameters: object) -> None:
        self._execute(statement, parameters)

    def count(self, statement: str, *parameters: object) -> int:
        return self._execute(statement, parameters)[1]


class Place(NamedTuple):
    """Which database a path or a connection means."""

    name: str
    in_memory: bool
    read_only: bool = False
    borrowed: SqliteSql | None = None
    """Your own connection, which is the only way into a database in its memory."""


def place_of(source: Source) -> Place:
    """A connection to a file only says which file is meant: its thread and its transactions stay its own."""
    if isinstance(source, str | os.PathLike):
        return _named(os.fspath(source))
    if isinstance(source, sqlite3.Connection):
        return _behind(SqliteSql(source))
    if not hasattr(source, "execute_fetchall"):
        raise TypeError(f"SQLite takes a path, or a sqlite3 or aiosqlite connection, not {source!r}.")
    with suppress(ValueError):
        return _behind(_AiosqliteSql(source))
    # It was never awaited. Starting it would leave a thread that holds up exit.
    with closing(source._connector()) as probe:
        return _behind(SqliteSql(probe))._replace(borrowed=None)


def _named(path: str) -> Place:
    scheme, is_url, _ = path.partition("://")  # The rest may hold a password.
    if is_url and scheme != "file":
        raise ValueError(
            f"SQLite takes a file's path, not a {scheme}:// URL. aiograph.checkpoint.open_saver takes "
            "either, and aiograph.store.postgres has a store."
        )
    if path.startswith("file:"):
        return Place(path, ":memory:" in path or "mode=memory" in path, "mode=ro" in path)
    if path in ("", ":memory:"):
        return Place(":memory:", True)
    return Place(os.path.abspath(os.path.expanduser(path)), False)


def _behind(sql: SqliteSql) -> Place:
    path = os.fsdecode(sql.all("PRAGMA database_list")[0][2])
    # Only the plan of this statement tells `mode=ro` without taking a lock: it asks for no write access.
    plan = [step[1:4] for step in sql.all("EXPLAIN BEGIN IMMEDIATE")]
    read_only = ("Transaction", 0, 0) in plan or bool(sql.all("PRAGMA query_only")[0][0])
    return Place(path or ":memory:", not path, read_only, None if path else sql)


def is_tied_to_its_thread(source: Source) -> bool:
    """Whether it is a sqlite3 connection that was made without `check_same_thread=False`."""
    if not isinstance(source, sqlite3.Connection):
        return False
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(source.cursor).exception() is not None
