"""The one loop over the table of things that are due: waiting threads, crons, webhooks and the like.

A process takes a row by moving its time on by `LEASE_SECONDS`, if nobody else has changed it. Should the
process die, the row comes due again. So a handler runs at least once, and must be safe to repeat.
"""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import anyio

from aiograph import _clock
from aiograph._background import Background
from aiograph._facade import Wake, look
from aiograph.checkpoint._due import is_alarm, wake_kind
from aiograph.checkpoint._envelope import salt_of
from aiograph.checkpoint._sql import SqlRows
from aiograph.checkpoint._stored import StoredThreads
from aiograph.checkpoint.backend import Batch, DueRow, Rows

POLL_SECONDS = 0.5
LEASE_SECONDS = 30.0
TEMPORAL_CALL = "temporal"
"""The key and kind of a row which says that Temporal's workers continue its thread."""
_AT_ONCE = 100


class Item(NamedTuple):
    """A row of a handler's kind, unique by `(thread_id, key)`. Deleting that thread removes it."""

    thread_id: str
    """It is empty for one that belongs to no thread."""
    key: str
    kind: str
    at: float | None
    """When it is due, by `_clock`. With `None` it never is."""
    payload: bytes

    def label(self, name: str, kind: str) -> Item:
        """A row by which `Due.labelled(kind)` finds this one. Its kind must have no handler."""
        return Item(self.thread_id, f"{self.key}/{name}", kind, 0.0, b"")


Handler = Callable[[Item], Awaitable[Item | None]]
"""It returns the item as it shall be from now on, or `None` to remove it. If it raises, it is tried again
after the lease. An item that was replaced or removed meanwhile stays so."""


class Waker(Protocol):
    """Continues threads that a deadline or an event lets go on."""

    async def sees_to(self, thread_id: str, wake: Wake) -> bool:
        """Whether it would now. If not, the thread stays due."""

    async def wake(self, thread_id: str, wake: Wake) -> None:
        """Start the run, in such a way that it outlives this process."""


class Due:
    """`waker` gets the threads that were last run under one of the names in `graphs`."""

    def __init__(
        self, threads: StoredThreads, graphs: Collection[str], waker: Waker, logger: logging.Logger
    ) -> None:
        self.handlers: dict[str, Handler] = {}
        """By kind."""
        self._threads, self._graphs, self._waker, self._logger = threads, graphs, waker, logger
        self._busy: set[tuple[str, str]] = set()
        self._nudged = asyncio.Event()
        self._background: Background | None = None

    def start(self) -> None:
        self._background = Background(self._logger)
        self._background.every(0, partial(self._turn, self._background))

    async def stop(self) -> None:
        if self._background is not None:
            await self._background.stop()

    def nudge(self) -> None:
        """Something may be due now."""
        self._nudged.set()

    async def put(self, *items: Item) -> None:
        """Store each in the place of any with its key, in one commit."""
        batch = Batch(due=[*map(self._row, items)])
        await self._threads.write(lambda rows: rows.save(batch))
        self.nudge()

    async def add(self, item: Item) -> None:
        """Store it unless its key is taken."""
        row = self._row(item)
        await self._threads.write(lambda rows: rows.swap_due(None, row))
        self.nudge()

    async def remove(self, thread_id: str, *keys: str) -> None:
        batch = Batch(due=[DueRow(thread_id, key, "", None, b"") for key in keys])
        await self._threads.write(lambda rows: rows.remove(batch))

    async def of_thread(self, thread_id: str, kind: str) -> list[Item]:
        return [*map(self._item, await self._threads.read(lambda rows: rows.due_of(thread_id, kind)))]

    async def of_kind(self, kind: str) -> list[Item]:
        """All that have a time."""
        return [*map(self._item, await self._threads.read(lambda rows: rows.due([kind], math.inf)))]

    async def labelled(self, kind: str) -> list[Item]:
        """The items that have a label of this kind."""

        def job(rows: Rows) -> list[DueRow]:
            keys: dict[str, set[str]] = {}
            for label in rows.due([kind], math.inf):
                keys.setdefault(label.thread_id, set()).add(label.key.rpartition("/")[0])
            if isinstance(rows, SqlRows):
                return [row for id in keys for row in rows.due_with(id, keys[id])]
            return [row for id in keys for row in rows.due_of(id) if row.key in keys[id]]

        return [*map(self._item, await self._threads.read(job))]

    def _row(self, item: Item) -> DueRow:
        return DueRow(*item[:4], self._threads.envelope.wrap(item.payload, salt_of(item.key, 0)))

    def _item(self, row: DueRow) -> Item:
        return Item(*row[:4], self._threads.envelope.unwrap(row.body, salt_of(row.key, 0)))

    async def _turn(self, background: Background) -> None:
        self._nudged.clear()
        kinds = [*self.handlers, *map(wake_kind, self._graphs)]
        jobs: dict[tuple[str, str], list[DueRow]] = {}
        for row in await self._threads.read(lambda rows: rows.due(kinds, _clock.now())):
            jobs.setdefault((row.thread_id, "" if is_alarm(row) else row.key), []).append(row)
        for name, rows in jobs.items():
            while len(self._busy) >= _AT_ONCE:
                await anyio.sleep(0.01)
            if name not in self._busy:
                self._busy.add(name)
                background.soon(partial(self._see_to, name, rows))
        with anyio.move_on_after(POLL_SECONDS):
            await self._nudged.wait()

    async def _see_to(self, name: tuple[str, str], rows: Sequence[DueRow]) -> None:
        try:
            if is_alarm(rows[0]):
                await self._see_to_thread(rows)
            elif (held := await self._lease(rows[0])) is not None:
                after = await self.handlers[held.kind](self._item(rows[0]))
                await self._threads.write(lambda it: it.swap_due(held, after and self._row(after)))
        finally:
            self._busy.discard(name)

    async def _see_to_thread(self, alarms: Sequence[DueRow]) -> None:
        try:
            wake = await look(self._threads, alarms)
        except Exception:  # Or a thread that cannot be read would be tried at every turn.
            for row in alarms:
                await self._lease(row)
            raise
        thread_id = alarms[0].thread_id
        if wake is None or not await self._waker.sees_to(thread_id, wake):
            return
        if any([await self._lease(row) for row in alarms]):
            await self._waker.wake(thread_id, wake)

    async def _lease(self, row: DueRow) -> DueRow | None:
        held = row._replace(at=_clock.now() + LEASE_SECONDS)
        return (
            held if await self._threads.write(lambda rows: rows.swap_due(row, held), durable=False) else None
        )
