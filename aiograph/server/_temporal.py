"""Background runs on Temporal: a replica hands a run over, and a worker executes it as a replica would.

The ledger stays the one record of a run, so every replica follows and cancels it in the usual way. Temporal
carries the run's id, and chooses its worker and, if that one is lost, the next.
"""

from __future__ import annotations

import asyncio
from dataclasses import asdict
from functools import partial

from aiograph import _temporal
from aiograph.checkpoint.base import threads_of
from aiograph.checkpoint.postgres._backend import PostgresBackend
from aiograph.server._execution import Execution
from aiograph.server._ledger import workers
from aiograph.server._ledger.runs import ServedRun
from aiograph.server._orders import Order
from aiograph.server._problems import logger
from aiograph.server._site import Site
from aiograph.server._worker import Worker


class Forwarder(Worker):
    """A replica's worker. It keeps the runs whose request waits for them, and hands over the rest."""

    def __init__(self, site: Site, temporal: _temporal.Address) -> None:
        if not isinstance(threads_of(site.saver).backend, PostgresBackend):
            raise ValueError(
                "Temporal's workers share runs through PostgreSQL. Give a postgresql:// URL as db."
            )
        super().__init__(site)
        self._connection = _temporal.Connection(temporal)
        self._handing: set[str] = set()

    def take(self, row: ServedRun, order: Order | None, *, background: bool = False) -> Execution | None:
        is_built = self._site.assistants.by_name[row.graph_id].factory is not None  # Workers have none.
        if row.cancel or is_built or not row.body or not (background or order is None):
            return super().take(row, order)
        if row.run_id not in self._handing:
            self._handing.add(row.run_id)
            self._background.soon(partial(self._hand_over, row))
        return None

    def _in_hand(self) -> set[str]:
        return super()._in_hand() | self._handing

    async def _hand_over(self, row: ServedRun) -> None:
        """The run is this process's until Temporal has it, so if the process dies, another does this."""
        site = self._site
        settings = {"limits": asdict(site.limits), "expose_errors": site.expose_errors}
        ticket = _temporal.Ticket("server", row.run_id, row.graph_id, threads_of(site.saver).lease, settings)
        try:
            while not await self._start_workflow(ticket):
                await asyncio.sleep(1)
                if await site.ledger.aread(workers.is_cancelled, row.run_id):
                    break
            await site.ledger.write_with_others(workers.hand_over, (row.run_id, self.name))
        finally:
            self._handing.discard(row.run_id)  # If it is still this process's, it is found as a stray.

    async def _start_workflow(self, ticket: _temporal.Ticket) -> bool:
        try:
            await _temporal.start(await self._connection.client(), ticket, ticket.graph)
        except ConnectionError as error:
            logger.error("Run %s cannot be handed to Temporal yet: %s", ticket.id, error)
            return False
        return True
