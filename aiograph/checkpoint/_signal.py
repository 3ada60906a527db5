"""A one-time event that belongs to no loop."""

from __future__ import annotations

import asyncio
import threading


class Signal:
    __slots__ = ("_lock", "_waiters", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._lock = threading.Lock()
        self._waiters: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}

    async def wait(self) -> None:
        """Cancelling this affects no other waiter."""
        with self._lock:
            if self.is_set:
                return
            loop = asyncio.get_running_loop()
            future = loop.create_future()
            self._waiters.setdefault(loop, []).append(future)
        await future

    def set(self) -> None:
        """Wake every waiter, with one message to each loop."""
        with self._lock:
            self.is_set = True
            waiters, self._waiters = self._waiters, {}
        for loop, futures in waiters.items():
            try:  # noqa: SIM105
                loop.call_soon_threadsafe(_resolve, futures)
            except RuntimeError:  # The loop has closed, so nobody waits.
                pass


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


DONE = Signal()
DONE.set()
