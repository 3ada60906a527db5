"""A one-time event that belongs to no loop."""

from __future__ import annotations

import asyncio

from msgspec import Struct


class Signal(Struct, eq=False):
    """It needs no lock. A waiter signs up and then looks at `is_set`, and `set` does the two in reverse."""

    is_set: bool = False
    _waiters: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}

    def wait(self) -> asyncio.Future[None]:
        """Cancelling this affects no other waiter."""
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        if not self.is_set:
            self._waiters.setdefault(loop, []).append(future)
        if self.is_set:
            future.set_result(None)
        return future

    def set(self) -> None:
        """Wake every waiter, with one message to each loop."""
        self.is_set = True
        while self._waiters:
            loop, futures = self._waiters.popitem()
            try:  # noqa: SIM105
                loop.call_soon_threadsafe(_resolve, futures)
            except RuntimeError:  # The loop has closed, so nobody waits.
                pass


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


DONE = Signal(True)
