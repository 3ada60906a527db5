"""Threads that go, or lose their history, once they have been left alone for long enough."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Literal, NamedTuple

import msgspec

from aiograph import _clock
from aiograph._due import Due, Item
from aiograph.errors import DamagedDataError
from aiograph.server._ledger import runs, threads
from aiograph.server._site import Site
from aiograph.server._threads import Threads

KIND = "expiry"
SINCE = "expiry:since"
"""The key and kind of a row that holds when a `Default` for only new threads was first used."""
_SWEEP = "expiry:sweep"
"""A kind of its own, so that a server without a default leaves that row to those that have one."""
MOST_MINUTES = 10**8
_SWEEP_SECONDS = 3600.0
_AT_A_TIME = 200


class Ttl(msgspec.Struct, forbid_unknown_fields=True):
    ttl: Annotated[float, msgspec.Meta(gt=0, le=MOST_MINUTES)]
    """The minutes after the thread's last change."""
    strategy: Literal["delete", "keep_latest"] = "delete"


class Default(NamedTuple):
    """For the threads that have no `Ttl` of their own."""

    ttl: Ttl
    only_new: bool = False
    """Whether to spare the threads from before the first server that had such a default."""


class Expiry:
    """A thread with a time of its own has a row that is due. One more row sweeps the others by `default`."""

    def __init__(
        self,
        site: Site,
        threads: Threads,
        due: Due,
        default: Default | None,
        delete: Callable[[str], Awaitable[bool]],
    ) -> None:
        self._site, self._threads, self._due, self._delete = site, threads, due, delete
        self._default, self._since = default, 0.0
        due.handlers[KIND] = self._see_to
        if default is not None:
            due.handlers[_SWEEP] = partial(self._sweep, default.ttl)

    async def start(self) -> None:
        if self._default is None:
            return
        if self._default.only_new:
            await self._due.add(Item("", SINCE, SINCE, None, repr(time.time()).encode()))
            self._since = float((await self._due.of_thread("", SINCE))[0].payload)
        await self._due.put(Item("", KIND, _SWEEP, _clock.now(), b""))

    async def set(self, thread_id: str, ttl: Ttl) -> None:
        await self._due.put(
            Item(thread_id, KIND, KIND, _clock.now() + ttl.ttl * 60, msgspec.json.encode(ttl))
        )

    async def _own(self, thread_id: str) -> Ttl | None:
        found = await self._due.of_thread(thread_id, KIND)
        return msgspec.json.decode(found[0].payload, type=Ttl) if found else None

    async def of(self, row: threads.ServedThread) -> Ttl | None:
        usual = None if self._default is None or row.created_at < self._since else self._default.ttl
        return await self._own(row.thread_id) or usual

    @staticmethod
    def deadline(row: threads.ServedThread, ttl: Ttl) -> float:
        return max(row.updated_at, row.state_updated_at) + ttl.ttl * 60

    async def _see_to(self, item: Item) -> Item | None:
        if not item.thread_id:  # A sweep's row that has not got its own kind.
            return None
        at = await self._expire(item.thread_id, msgspec.json.decode(item.payload, type=Ttl))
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

    async def _sweep(self, ttl: Ttl, item: Item) -> Item:
        after, before = "", _clock.now() - ttl.ttl * 60
        while ids := await self._site.ledger.aread(
            threads.unchanged_since, before, self._since, after, _AT_A_TIME
        ):
            for thread_id in ids:
                if await self._own(thread_id) is None:
                    with suppress(DamagedDataError):  # It is for a person to look at.
                        await self._expire(thread_id, ttl)
            after = ids[-1]
        return item._replace(at=_clock.now() + min(ttl.ttl * 6, _SWEEP_SECONDS))
