"""Background runs on Temporal: a replica hands a run over, and a worker executes it as a replica would.

The ledger stays the one record of a run, so every replica follows and cancels it in the usual way. Temporal
carries the run's id, and chooses its worker and, if that one is lost, the next.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict, replace
from functools import partial

from aiograph._waits import all_ended
from aiograph.checkpoint._owners import new_owner
from aiograph.checkpoint.base import threads_of
from aiograph.checkpoint.postgres._backend import PostgresBackend
from aiograph.server._execution import Execution
from aiograph.server._ledger import workers
from aiograph.server._ledger.runs import RunRow
from aiograph.server._limits import Limits
from aiograph.server._orders import Order
from aiograph.server._problems import logger
from aiograph.server._site import Site
from aiograph.server._storage import Graph, Storage
from aiograph.server._worker import Worker
from aiograph.temporal import _workflow
from aiograph.temporal._connection import Connection
from aiograph.temporal._turns import try_again

_QUEUED_SECONDS = 0.5
"""How often a run asks whether the runs before it on its thread have ended. It holds no worker meanwhile."""


class Forwarder(Worker):
    """A replica's worker. It keeps the runs whose request waits for them, and hands over the rest."""

    def __init__(self, site: Site, connection: Connection) -> None:
        if not isinstance(threads_of(site.saver).backend, PostgresBackend):
            raise ValueError(
                "Temporal's workers share runs through PostgreSQL. Give a postgresql:// URL as db."
            )
        super().__init__(site)
        self._connection = connection
        self._handing: set[str] = set()

    def take(self, row: RunRow, order: Order | None, *, background: bool = False) -> Execution | None:
        if row.cancel or not row.body or not (background or order is None):
            return super().take(row, order)
        if row.run_id not in self._handing:
            self._handing.add(row.run_id)
            self._background.soon(partial(self._hand_over, row))
        return None

    def _in_hand(self) -> set[str]:
        return super()._in_hand() | self._handing

    async def _hand_over(self, row: RunRow) -> None:
        """The run is this process's until Temporal has it, so if the process dies, another does this."""
        site = self._site
        settings = {"limits": asdict(site.limits), "expose_errors": site.expose_errors}
        ticket = _workflow.Ticket("server", row.run_id, row.graph_id, threads_of(site.saver).lease, settings)
        try:
            while not await self._start_workflow(ticket):
                await asyncio.sleep(1)
                if await site.ledger.aread(workers.is_cancelled, row.run_id):
                    break
            await site.ledger.write_with_others(workers.hand_over, (row.run_id, self.name))
        finally:
            self._handing.discard(row.run_id)  # If it is still this process's, it is found as a stray.

    async def _start_workflow(self, ticket: _workflow.Ticket) -> bool:
        try:
            await _workflow.start(await self._connection.client(), ticket, ticket.graph)
        except ConnectionError as error:
            logger.error("Run %s cannot be handed to Temporal yet: %s", ticket.id, error)
            return False
        return True


class _Station(Worker):
    """The worker on a Temporal worker. It adopts nothing: Temporal brings it its runs."""

    def _new_name(self) -> str:
        return f"{workers.TEMPORAL}/{new_owner()}"

    async def _adopt(self) -> None:
        return None

    async def execute(self, run_id: str, prepare: Callable[[], Awaitable[None]]) -> None:
        ledger = self._site.ledger
        if (before := await ledger.aread(workers.ahead_of, run_id)) is None:
            return
        if before:
            raise try_again("It waits for the run before it on its thread.", _QUEUED_SECONDS)
        if (stale := self.find(run_id)) is not None:  # This process stalled, and has got the run again.
            stale.hand_back()
            await stale.ended.wait()
        if (row := await ledger.awrite(workers.seize, self.name, run_id)) is None:
            return
        await prepare()
        execution = self.take(row, None)
        assert execution is not None
        try:
            await execution.ended.wait()
        except asyncio.CancelledError:
            execution.hand_back()
            await all_ended([asyncio.ensure_future(execution.ended.wait())])
            raise
        if execution.outcome is None:
            raise try_again("Its worker gave the run back.")


class Stations:
    """A worker's executors: one for each graph and each set of limits that servers send with their runs."""

    def __init__(self, graphs: Mapping[str, Graph], drain_seconds: float) -> None:
        self._graphs = graphs
        self._drain_seconds = drain_seconds
        self._stations: dict[tuple[str, Limits, bool], _Station] = {}
        self._storages: dict[str, Storage] = {}
        self._starting = asyncio.Lock()

    async def execute(self, ticket: _workflow.Ticket, prepare: Callable[[], Awaitable[None]]) -> None:
        name, expose_errors = ticket.graph, ticket.settings["expose_errors"]
        known = {key: value for key, value in ticket.settings["limits"].items() if hasattr(Limits(), key)}
        limits = replace(Limits(**known), drain_seconds=max(self._drain_seconds, 0.001))
        async with self._starting:
            if (station := self._stations.get((name, limits, expose_errors))) is None:
                graphs = {name: self._graphs[name]}
                if name not in self._storages:
                    self._storages[name] = Storage(None, graphs)
                station = _Station(Site.of(graphs, self._storages[name], limits, expose_errors))
                await station.start()
                self._stations[name, limits, expose_errors] = station
        await station.execute(ticket.id, prepare)

    async def drain(self) -> None:
        async with self._starting:
            await asyncio.gather(*(station.drain() for station in self._stations.values()))

    async def close(self) -> None:
        for storage in self._storages.values():
            await storage.close()
