"""The run that left a thread as it is. A run that continues the thread by itself is like that one."""

from __future__ import annotations

from typing import NamedTuple

import msgspec

from aiograph._db.base import Sql
from aiograph.checkpoint._envelope import salt_of
from aiograph.checkpoint.backend import Batch, DueRow
from aiograph.checkpoint.base import threads_of
from aiograph.server._access import Caller
from aiograph.server._ledger import turns
from aiograph.server._orders import Order, Outcome
from aiograph.server._site import Site

KEPT = "order"
"""The key and kind of a thread's row that stands for a run which the ledger lacks."""
ERASED = "erased"
"""Those of a row with the turn of a run whose caller was erased while it was the thread's last."""
_LISTED = 0.0
"""A row without a time could not be listed. Nothing handles these kinds, so they never come due."""


class LastRun(NamedTuple):
    turn: int
    graph_id: str
    order: Order
    """Without its input."""
    has_reached: bool = True
    """Whether it got as far as the thread."""


class LastRuns:
    def __init__(self, site: Site) -> None:
        self._site, self._stored = site, threads_of(site.saver)

    async def of(self, thread_id: str, *, finished: bool = False) -> LastRun | None:
        """A refused run does not count, and one that never reached the thread only if there is no other."""
        site = self._site

        def read(sql: Sql) -> tuple[bool, tuple[int, str, bytes] | None]:
            spare = None
            for turn, place, graph_id, body in turns.last_bodies(sql, thread_id):
                if not body or (place and finished):
                    continue
                if place:
                    return True, (turn, graph_id, site.envelope.unwrap(body))
                if (outcome := Outcome.load(site.envelope.unwrap(body))).refusal is None and outcome.order:
                    if outcome.checkpoint_id is not None:
                        return True, (turn, graph_id, outcome.order)
                    spare = spare or (turn, graph_id, outcome.order)
            return False, spare

        counts, found = await site.ledger.aread(read)
        if (kept := await self._get(thread_id, KEPT)) is not None:
            found, counts = max(found, kept) if found and counts else kept, True
        if found is None:
            return None
        turn, graph_id, code = found
        return LastRun(
            turn, graph_id, Order.load(code, site.assistants.get(graph_id)).without_input(), counts
        )

    async def is_erased(self, thread_id: str, last: LastRun | None) -> bool:
        """Whether the thread's real last run is a later one than `last`, of a caller who has been erased."""
        erased = await self._get(thread_id, ERASED)
        return erased is not None and (last is None or not last.has_reached or last.turn <= erased[0])

    async def kept_threads(self) -> list[str]:
        """The threads with a run that the ledger lacks."""
        return [row.thread_id for row in await self._stored.read(lambda rows: rows.due([KEPT], _LISTED))]

    async def erase(self, thread_id: str, name: str) -> None:
        """Call it before the thread's runs lose the orders that this caller gave."""
        last, kept = await self.of(thread_id, finished=True), await self._get(thread_id, KEPT)
        if last is not None and last.order.identity == name:
            await self._store(thread_id, ERASED, (last.turn, last.graph_id, b""))
        if kept is not None and Order.load(kept[2], self._site.assistants.get(kept[1])).identity == name:
            row = DueRow(thread_id, KEPT, KEPT, None, b"")
            await self._stored.write(lambda rows: rows.remove(Batch(due=[row])))

    async def _get(self, thread_id: str, kind: str) -> tuple[int, str, bytes] | None:
        for row in await self._stored.read(lambda rows: rows.due_of(thread_id, kind)):
            code = self._stored.envelope.unwrap(row.body, salt_of(kind, 0))
            return msgspec.msgpack.decode(code, type=tuple[int, str, bytes])
        return None

    async def keep(self, thread_id: str) -> None:
        """Call it before a run is deleted."""
        if (last := await self.of(thread_id, finished=True)) is not None:
            await self._put(thread_id, last)

    async def copy(self, thread_id: str, copy_id: str, caller: Caller) -> None:
        """The copy goes on as the caller who made it."""
        if (last := await self.of(thread_id)) is not None:
            last.order.claims, last.order.shared = None, False
            await self._put(copy_id, LastRun(0, last.graph_id, last.order.given_by(caller)))

    async def _put(self, thread_id: str, last: LastRun) -> None:
        await self._store(thread_id, KEPT, (last.turn, last.graph_id, last.order.dump()))

    async def _store(self, thread_id: str, kind: str, run: tuple[int, str, bytes]) -> None:
        body = self._stored.envelope.wrap(msgspec.msgpack.encode(run), salt_of(kind, 0))
        row = DueRow(thread_id, kind, kind, _LISTED, body)
        await self._stored.write(lambda rows: rows.save(Batch(due=[row])))
