"""Deciding when the readers of event logs are woken.

A write to a socket costs more than all the rest of an event. With few streams each event goes out at once.
With many, a stream's events go out several to a write, so that sending never crowds out the runs.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Context

_SECONDS_PER_STREAM = 0.0004
_LONGEST_PAUSE = 0.1
_SHORTEST_PAUSE = 0.002


class Pacer:
    def __init__(self) -> None:
        self._due: list[Callable[[], None]] = []
        self._scheduled = False
        self._context = Context()

    def soon(self, wake: Callable[[], None]) -> None:
        self._due.append(wake)
        if not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._wake_all, context=self._context)

    def _wake_all(self) -> None:
        due, self._due = self._due, []
        for wake in due:
            wake()
        pause = min(len(due) * _SECONDS_PER_STREAM, _LONGEST_PAUSE)
        self._scheduled = pause >= _SHORTEST_PAUSE
        if self._scheduled:
            asyncio.get_running_loop().call_later(pause, self._wake_all, context=self._context)
