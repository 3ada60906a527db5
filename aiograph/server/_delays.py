"""Runs that start later. Each is in the ledger from the first, so clients can list, join and cancel it."""

from __future__ import annotations

from aiograph import _clock
from aiograph._due import Due, Item
from aiograph.server._ledger.runs import ACCEPTING_SECONDS, ServedRun
from aiograph.server._runs import Runs

KIND = "run"
_AGAIN_SECONDS = 1.0


class Delays:
    def __init__(self, runs: Runs, due: Due) -> None:
        self._runs, self._due = runs, due
        due.handlers[KIND] = self._see_to

    async def add(self, row: ServedRun, seconds: float) -> None:
        now = _clock.now()
        await self._due.put(
            Item(row.thread_id, f"{KIND}:{row.run_id}", KIND, now + seconds, repr(now).encode())
        )

    async def _see_to(self, item: Item) -> Item | None:
        released, now = await self._runs.release(item.key.partition(":")[2]), _clock.now()
        if released or (released is None and now > float(item.payload) + ACCEPTING_SECONDS):
            return None
        return item._replace(at=now + _AGAIN_SECONDS)
