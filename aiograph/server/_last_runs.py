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

_KEPT = "order"
"""The key and kind of a thread's row that stands for a run which the ledger lacks. It is never due."""


class LastRun(NamedTuple):
    turn: int
    graph_id: str
    order: Order
    """Without its input."""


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
        for row in await self._stored.read(lambda rows: rows.due_of(thread_id, _KEPT)):
            code = self._stored.envelope.unwrap(row.body, salt_of(_KEPT, 0))
            kept = msgspec.msgpack.decode(code, type=tuple[int, str, bytes])
            found = max(found, kept) if found and counts else kept
        if found is None:
            return None
        turn, graph_id, code = found
        return LastRun(turn, graph_id, Order.load(code, site.assistants.get(graph_id)).without_input())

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
        code = msgspec.msgpack.encode((last.turn, last.graph_id, last.order.dump()))
        row = DueRow(thread_id, _KEPT, _KEPT, None, self._stored.envelope.wrap(code, salt_of(_KEPT, 0)))
        await self._stored.write(lambda rows: rows.save(Batch(due=[row])))
