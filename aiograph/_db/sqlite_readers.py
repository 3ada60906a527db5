"""The async calls' SQLite reads, on aiosqlite's threads.

A read is a whole transaction of several statements. Sent one by one, each would cost a hop to a thread and
back. So an aiosqlite connection here wraps a `_Session`, to which a whole read is one statement.
"""

from __future__ import annotations

import asyncio
import atexit
import os
import sqlite3
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from aiograph._db.lane import Lane, outcome_of
from aiograph._waits import despite_cancel

if TYPE_CHECKING:
    import aiosqlite

_T = TypeVar("_T")
_idle: list[aiosqlite.Connection] = []
_inherited: list[aiosqlite.Connection] = []


class _Session:
    """As much of a sqlite3 connection and cursor as aiosqlite needs."""

    def execute(self, _statement: str, box: list[Any]) -> _Session:
        # The outcome goes back in the box, since aiosqlite's idle thread keeps what it last returned.
        if box:
            box.append(outcome_of(box.pop()))
        return self

    def fetchall(self) -> list[Any]:
        return []

    def close(self) -> None:
        pass


class AsyncReaders:
    """Lets each event loop make `most` reads of one database at once."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._local = threading.local()

    async def call(self, read: Callable[[], _T]) -> _T:
        if getattr(self._local, "loop", None) is not (loop := asyncio.get_running_loop()):
            self._local.loop, self._local.places = loop, asyncio.Semaphore(self._most)
        async with self._local.places:
            try:
                connection = _idle.pop()
            except IndexError:
                connection = await (await Lane(1).call(_new_connection))
            box: list[Any] = [read]
            try:
                await connection.execute_fetchall("read", box)
            except asyncio.CancelledError:
                # aiosqlite's thread dies if it answers a loop that has closed, so let the read end first.
                await despite_cancel(lambda: connection.execute_fetchall("wait", []))
                _idle.append(connection)
                raise
            _idle.append(connection)
        if isinstance(box[0], BaseException):
            raise box.pop()
        return cast(_T, box.pop())


def _new_connection() -> aiosqlite.Connection:
    """Call this on a daemon thread. Its own thread is then one too, and does not hold up exit."""
    import aiosqlite

    return aiosqlite.Connection(lambda: cast(sqlite3.Connection, _Session()), iter_chunk_size=1)


@atexit.register
def _close_all() -> None:
    async def close() -> None:
        while _idle:
            await _idle.pop().close()

    if _idle:
        asyncio.run(close())


def _after_fork() -> None:
    _inherited.extend(_idle)  # Their threads are the parent's.
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
