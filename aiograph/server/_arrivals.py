"""Waiting for a thread's next run, in any process."""

from __future__ import annotations

import asyncio

from aiograph._db.base import Database
from aiograph.server._ledger import turns

NO_THREAD = -1


class Arrivals:
    """All who wait share one read of the ledger."""

    def __init__(self, ledger: Database) -> None:
        self._ledger = ledger
        self._waiting: dict[str, dict[asyncio.Event, int]] = {}

    async def wait(self, thread_id: str, latest: int) -> None:
        """Until the number of the thread's latest turn may be another than `latest`."""
        self._waiting.setdefault(thread_id, {})[changed := asyncio.Event()] = latest
        try:
            await changed.wait()
        finally:
            del self._waiting[thread_id][changed]
            if not self._waiting[thread_id]:
                del self._waiting[thread_id]

    def note(self, thread_id: str) -> None:
        for changed in self._waiting.get(thread_id, ()):
            changed.set()

    def wake_all(self) -> None:
        for thread_id in self._waiting:
            self.note(thread_id)

    async def poll(self) -> None:
        if not (asked := [*self._waiting]):
            return
        found = await self._ledger.aread(turns.latest, asked)
        for thread_id in asked:
            for changed, latest in self._waiting.get(thread_id, {}).items():
                if found.get(thread_id, NO_THREAD) != latest:
                    changed.set()
