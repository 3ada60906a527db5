"""A worker's side of the runs that servers hand to Temporal. It executes each as a server would."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace

from aiograph import _temporal
from aiograph._waits import all_ended
from aiograph.checkpoint._owners import new_owner
from aiograph.server._ledger import workers
from aiograph.server._limits import Limits
from aiograph.server._site import Graph, Site
from aiograph.server._worker import Worker
from aiograph.temporal._turns import try_again

_QUEUED_SECONDS = 0.5
"""How often a run asks whether the runs before it on its thread have ended. It holds no worker meanwhile."""


class _Station(Worker):
    """Executes a server's runs on a Temporal worker. It adopts nothing: Temporal brings it its runs."""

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
    """A worker's stations: one for each graph and each set of limits that servers send with their runs."""

    def __init__(self, graphs: Mapping[str, Graph], drain_seconds: float) -> None:
        self._graphs = graphs
        self._drain_seconds = drain_seconds
        self._stations: dict[tuple[str, Limits, bool], _Station] = {}
        self._sites: list[Site] = []
        self._starting = asyncio.Lock()

    async def execute(self, ticket: _temporal.Ticket, prepare: Callable[[], Awaitable[None]]) -> None:
        name, expose_errors = ticket.graph, ticket.settings["expose_errors"]
        known = {key: value for key, value in ticket.settings["limits"].items() if hasattr(Limits(), key)}
        limits = replace(Limits(**known), drain_seconds=max(self._drain_seconds, 0.001))
        async with self._starting:
            if (station := self._stations.get((name, limits, expose_errors))) is None:
                self._sites.append(site := Site(None, {name: self._graphs[name]}, limits, expose_errors))
                station = _Station(site)
                await station.start()
                self._stations[name, limits, expose_errors] = station
        await station.execute(ticket.id, prepare)

    async def drain(self) -> None:
        async with self._starting:
            await asyncio.gather(*(station.drain() for station in self._stations.values()))

    async def close(self) -> None:
        for site in self._sites:
            await site.close()
