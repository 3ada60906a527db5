"""Threads that only a database uses, so that its calls never wait behind sync nodes."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

_T = TypeVar("_T")
_IDLE_SECONDS = 2.0
Reply: TypeAlias = "tuple[asyncio.Future[Any], object]"
"""A future with its result, or with its exception."""


class Lane:
    """Makes calls in order, on at most `threads` daemon threads. They start on demand and end when idle."""

    def __init__(self, threads: int) -> None:
        self._most = threads
        self._calls: deque[Callable[[], object]] = deque()
        self._arrival = threading.Condition()
        self._threads = self._idle = 0

    def start(self, call: Callable[[], object]) -> None:
        """`call` must not raise."""
        with self._arrival:
            if len(self._calls) >= self._idle and self._threads < self._most:
                threading.Thread(target=self._work, name="aiograph-database", daemon=True).start()
                self._threads += 1
            self._calls.append(call)
            self._arrival.notify()

    def call(self, fn: Callable[[], _T]) -> asyncio.Future[_T]:
        """Cancelling the future skips the call, or abandons it if it has begun."""
        future: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self.start(lambda: None if future.cancelled() else reply([(future, outcome_of(fn))]))
        return future

    def _work(self) -> None:
        while True:
            with self._arrival:
                self._idle += 1
                self._arrival.wait_for(self._calls.__len__, _IDLE_SECONDS)
                self._idle -= 1
                if not self._calls:
                    self._threads -= 1
                    return
                call = self._calls.popleft()
            call()
            del call


def outcome_of(fn: Callable[[], _T]) -> _T | BaseException:
    try:
        return fn()
    except BaseException as error:
        return error


def reply(replies: Iterable[Reply]) -> None:
    """Resolve futures from any thread, with one message to each loop."""
    by_loop: dict[asyncio.AbstractEventLoop, list[Reply]] = {}
    for each in replies:
        by_loop.setdefault(each[0].get_loop(), []).append(each)
    for loop, some in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed, so nobody waits.
            loop.call_soon_threadsafe(_resolve, some)


def _resolve(replies: list[Reply]) -> None:
    for future, outcome in replies:
        if future.cancelled():
            continue
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
