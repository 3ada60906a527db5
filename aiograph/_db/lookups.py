"""Lookups by key that share their reads."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Generic, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Lookups(Generic[_Key, _Value]):
    """The keys that are asked for during one read share the next. So an answer is never older than its call.

    `read` takes keys, and returns the values of those that exist.
    """

    def __init__(self, read: Callable[[list[_Key]], Awaitable[Mapping[_Key, _Value]]]) -> None:
        self._read = read
        self._next: dict[object, tuple[list[_Key], asyncio.Task[Mapping[_Key, _Value]]]] = {}
        self._running: dict[object, asyncio.Task[Mapping[_Key, _Value]]] = {}

    async def get(self, keys: Iterable[_Key]) -> Mapping[_Key, _Value]:
        """The result holds other callers' keys too."""
        if (loop := asyncio.get_running_loop()) not in self._next:
            self._next[loop] = [], asyncio.Task(self._run(loop))  # The loop's own factory may be eager.
        wanted, reading = self._next[loop]
        wanted += keys
        return await asyncio.shield(reading)

    async def _run(self, loop: object) -> Mapping[_Key, _Value]:
        try:
            if loop in self._running:
                await asyncio.wait([self._running[loop]])
        finally:
            keys, self._running[loop] = self._next.pop(loop)
        try:
            return await self._read([*dict.fromkeys(keys)])
        finally:
            self._running.pop(loop, None)
