"""Threads that go, or lose their history, once they have been left alone for long enough."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Literal

import msgspec

from aiograph import _clock
from aiograph._due import Due, Item
from aiograph.errors import DamagedDataError
from aiograph.server._ledger import runs, threads
from aiograph.server._site import Site
from aiograph.server._threads import Threads

KIND = "expiry"
MOST_MINUTES = 10**8
_SWEEP_SECONDS = 3600.0
_AT_A_TIME = 200


class Ttl(msgspec.Struct, forbid_unknown_fields=True):
    ttl: Annotated[float, msgspec.Meta(gt=0, le=MOST_MINUTES)]
    """The minutes after the thread's last change."""
    strategy: Literal["delete", "keep_latest"] = "delete"


class Expiry:
    """A thread with a time of its own has a row that is due. One more row sweeps the others by `default`."""

    def __init__(
        self,
        site: Site,
        threads: Threads,
        due: Due,
        default: float | None,
        delete: Callable[[str], Awaitable[bool]],
    ) -> None:
        self._site, self._threads, self._due, self._delete = site, threads, due, delete
        self._default = None if default is None else Ttl(default)
        due.handlers[KIND] = self._see_to

    async def start(self) -> None:
        if self._default is not None:
            await self._due.put(Item("", KIND, KIND, _clock.now(), b""))

    async def set(self, thread_id: str, ttl: Ttl) -> None:
        await self._due.put(
            Item(thread_id, KIND, KIND, _clock.now() + ttl.ttl * 60, msgspec.json.encode(ttl))
        )

    async def _own(self, thread_id: str) -> Ttl | None:
        found = await self._due.of_thread(thread_id, KIND)
        return msgspec.json.decode(found[0].payload, type=Ttl) if found else None

    async def of(self, thread_id: str) -> Ttl | None:
        return await self._own(thread_id) or self._default

    @staticmethod
    def deadline(row: threads.ServedThread, ttl: Ttl) -> float:
        return max(row.updated_at, row.state_updated_at) + ttl.ttl * 60

    async def _see_to(self, item: Item) -> Item | None:
        if item.thread_id:
            at = await self._expire(item.thread_id, msgspec.json.decode(item.payload, type=Ttl))
        else:
            at = await self._sweep()
        return None if at is None else item._replace(at=at)

    async def _expire(self, thread_id: str, ttl: Ttl) -> float | None:
        """Returns when to look at it again, if it is still there."""
        if (row := await self._threads.lookup(thread_id)) is None:
            return None
        if (deadline := self.deadline(row, ttl)) > (now := _clock.now()):
            return deadline
        unfinished = await self._site.ledger.aread(runs.unfinished, None, thread_id, delayed=True)
        if unfinished or row.status == "busy":
            return now + ttl.ttl * 60
        if ttl.strategy == "keep_latest":
            await self._site.saver.aprune([thread_id], keep_last=1)
        elif await self._delete(thread_id):
            return None
        return now + ttl.ttl * 60

    async def _sweep(self) -> float | None:
        if (ttl := self._default) is None:
            return None
        after, before = "", _clock.now() - ttl.ttl * 60
        while ids := await self._site.ledger.aread(threads.unchanged_since, before, after, _AT_A_TIME):
            for thread_id in ids:
                if await self._own(thread_id) is None:
                    with suppress(DamagedDataError):  # It is for a person to look at.
                        await self._expire(thread_id, ttl)
            after = ids[-1]
        return _clock.now() + min(ttl.ttl * 6, _SWEEP_SECONDS)
