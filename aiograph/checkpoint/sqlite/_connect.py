"""Opening a SQLite file, waiting for its lock, and saying what went wrong."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from aiograph._bridge import run_sync
from aiograph.checkpoint.backend import UnavailableError
from aiograph.errors import DamagedDataError, FormatVersionError, StorageError

_T = TypeVar("_T")
_EFFECTIVE = os.access in os.supports_effective_ids
LOCK_SECONDS = 60.0
FAILURES = sqlite3.Error, UnicodeDecodeError
"""The second is raised when SQLite's message quotes a damaged table definition."""


def refuse_url(path: str) -> None:
    scheme, found, _ = path.partition("://")  # The rest may hold a password.
    if found and scheme != "file":
        raise ValueError(
            f"SQLite takes a file's path, not a {scheme}:// URL. aiograph.checkpoint.open_saver takes "
            "either, and aiograph.store.postgres has a store."
        )


def connect(target: str) -> sqlite3.Connection:
    # SQLite's own wait backs off to 100 ms, which starves a process among busy ones. `patiently` resets it.
    return sqlite3.connect(
        target,
        timeout=0.01,
        isolation_level=None,
        check_same_thread=False,
        cached_statements=256,
        uri=target.startswith("file:"),
    )


def read_only_target(path: str) -> str:
    """The URI that leaves the file as it is, and no new file beside it."""
    if path.startswith("file:"):
        target = path
    elif not os.path.isfile(path):
        raise StorageError(f"There is no file {path} to read.")
    elif os.path.exists(path + "-wal"):  # A connection that can write would fold this log into the file.
        target = Path(path).as_uri() + "?mode=ro"
    elif all(os.access(each, os.W_OK, effective_ids=_EFFECTIVE) for each in (path, os.path.dirname(path))):
        target = Path(path).as_uri() + "?mode=rw"  # Only such a connection removes the log that it creates.
    else:
        target = Path(path).as_uri() + "?immutable=1"
    return target


def connect_read_only(path: str) -> sqlite3.Connection:
    connection = connect(read_only_target(path))
    connection.execute("PRAGMA query_only = ON")
    return connection


def patiently(action: Callable[..., _T], *args: Any) -> _T:
    """Repeat `action` while another connection has the lock. Some statements ignore SQLite's own timeout."""
    deadline = None
    while True:
        try:
            return action(*args)
        except sqlite3.OperationalError as error:
            deadline = deadline or time.monotonic() + LOCK_SECONDS
            if not _is_locked(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.001)


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_locked(error: Exception) -> bool:
    return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)


def file_of(connection: Any) -> str:
    """The file behind a sqlite3 or aiosqlite connection, or "" if it is in memory."""
    if isinstance(connection, sqlite3.Connection):
        cursor = connection.cursor()
        cursor.row_factory = None
        return os.fsdecode(cursor.execute("PRAGMA database_list").fetchall()[0][2])
    if connection._connection is None:  # Not awaited. Starting it would leave a thread that holds up exit.
        probe = connection._connector()
        try:
            return file_of(probe)
        finally:
            probe.close()

    async def ask() -> str:
        row = (await connection.execute_fetchall("PRAGMA database_list"))[0]
        return os.fsdecode(row["file"] if isinstance(row, dict) else row[2])

    return run_sync(ask())


def explain(error: Exception, name: str) -> StorageError:
    code = _code(error)
    if _is_locked(error):
        return UnavailableError(
            f"Another connection has held the write lock of {name} for {LOCK_SECONDS:g} s. Commit it."
        )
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
    return StorageError(f"SQLite failed on {name}: {error}.")
