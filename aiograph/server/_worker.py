"""Executing runs in the process that accepted them, and taking over from dead processes.

The rest of the server only puts runs in the ledger and hands them to the `Worker`. It follows, joins and
cancels a run through the ledger, and takes a short cut where that run is in this process.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from aiograph._background import Background
from aiograph.checkpoint._owners import new_owner
from aiograph.runtime import RunControl
from aiograph.server._arrivals import Arrivals
from aiograph.server._execution import Execution
from aiograph.server._ledger import runs, workers
from aiograph.server._ledger.runs import ServedRun
from aiograph.server._log import Pacer
from aiograph.server._orders import Order
from aiograph.server._problems import Problem, logger
from aiograph.server._site import Site

POLL_SECONDS = 0.05
"""How soon one process notices what another has put in the ledger."""
_ARRIVAL_SECONDS = 0.25
_UPKEEP_SECONDS = 1.0
_RENEW_SECONDS = workers.LEASE_SECONDS / 6
_UNWIND_SECONDS = 3.0


class Worker:
    _background: Background

    def __init__(self, site: Site) -> None:
        self.name = ""
        """What the ledger records as the `worker` of this process's runs."""
        self.arrivals = Arrivals(site.ledger)
        self.on_end: Callable[[Execution], Awaitable[None]] | None = None
        """Called when a run with a webhook has ended here."""
        self._site = site
        self._control, self._pacer = RunControl(), Pacer()
        self._executions: dict[str, Execution] = {}
        self._queued: dict[str, Execution] = {}
        self._strays: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._nudged = asyncio.Event()

    async def start(self) -> None:
        self.name = self._new_name()
        await self._renew()
        self._background = background = Background(logger)
        await background.attempt(self._adopt)
        background.every(0, self._listen)
        background.every(_ARRIVAL_SECONDS, self.arrivals.poll)
        background.every(_UPKEEP_SECONDS, self._store_events)
        background.every(_UPKEEP_SECONDS, self._adopt)
        background.every(_RENEW_SECONDS, self._renew)
        background.every(_RENEW_SECONDS, self._disown_strays)
        expire = partial(self._site.ledger.awrite, runs.expire)
        background.every(min(self._site.limits.keep_seconds, _RENEW_SECONDS), expire)

    def _new_name(self) -> str:
        return new_owner()

    def check_room(self) -> None:
        if self._control.drain_requested:
            raise Problem(503, "This server is shutting down. Send the request again.")
        if len(self._executions) >= (limit := self._site.limits.active_runs):
            raise Problem(
                429, f"This server has {limit} unfinished runs, which is its limit. Try again soon."
            )

    def take(self, row: ServedRun, order: Order | None, *, background: bool = False) -> Execution | None:
        """See to a run that the ledger has accepted. Returns its execution, if that is here."""
        execution = self._executions[row.run_id] = Execution(
            self._site, row, order, self._control, self._pacer
        )
        if self._control.drain_requested:
            execution.hand_back()
        if row.status == "pending":
            self._queued[row.run_id] = execution
            self.nudge()
        self._tasks.add(task := asyncio.create_task(self._perform(execution)))
        task.add_done_callback(self._tasks.discard)
        return execution

    async def _perform(self, execution: Execution) -> None:
        row = execution.row
        try:
            await execution.perform()
        except Exception:
            logger.exception("Run %s on thread %r did not end cleanly.", row.run_id, row.thread_id)
        finally:
            if self._executions.get(row.run_id) is execution:
                del self._executions[row.run_id]
                self._queued.pop(row.run_id, None)
        if execution.status:
            self._site.metrics.run_ended(row.graph_id, execution.status, time.time() - row.created_at)
            if execution.webhook and self.on_end is not None:
                self._background.soon(partial(self.on_end, execution))
        if self._queued:
            self.nudge()

    def find(self, run_id: str) -> Execution | None:
        return self._executions.get(run_id)

    def nudge(self) -> None:
        """This process has changed the ledger in a way that concerns a run."""
        self._nudged.set()

    async def _listen(self) -> None:
        """Act on cancellations, on followers elsewhere, and on queues that have moved."""
        with anyio.move_on_after(POLL_SECONDS):
            await self._nudged.wait()
        self._nudged.clear()
        if not self._executions:
            return
        thread_ids = [*{execution.row.thread_id for execution in self._queued.values()}]
        news = await self._site.ledger.aread(workers.news, self.name, thread_ids)
        for run_id, cancel, watched in news.asked:
            if (execution := self._executions.get(run_id)) is not None:
                execution.watched = bool(watched)
                if cancel:
                    execution.stop(cancel)
        for run_id in news.first & self._queued.keys():
            self._queued.pop(run_id).turn.set()
        if any(watched for _, _, watched in news.asked):
            await self._store_events(only_watched=True)

    async def _store_events(self, *, only_watched: bool = False) -> None:
        ledger = self._site.ledger
        due = [
            (execution.log, block)
            for run_id, execution in self._executions.items()
            if (execution.watched or not only_watched)
            and not execution.is_ending
            and (block := execution.log.unstored(run_id, self._site.envelope))
        ]
        if due:
            await ledger.awrite(runs.append_events, [block for _, block in due])
            for log, block in due:
                log.stored_id = max(log.stored_id, block.last_id)

    async def _renew(self) -> None:
        await self._site.ledger.awrite(workers.renew, self.name)

    async def _disown_strays(self) -> None:
        """A commit can apply and still report a failure. A run that is missing here twice is such a one."""
        earlier = self._strays
        self._strays = await self._site.ledger.aread(workers.held_by, self.name) - self._in_hand()
        if lost := earlier & self._strays:
            await self._site.ledger.awrite(workers.disown, self.name, [*lost])

    def _in_hand(self) -> set[str]:
        return {*self._executions}

    async def _adopt(self) -> None:
        ledger, names = self._site.ledger, self._site.assistants.by_name
        orphans = await ledger.aread(workers.orphans, self.name, names)
        if orphans and not self._control.drain_requested:
            for row in await ledger.awrite(workers.adopt, self.name, names):
                logger.info("Continuing run %s on thread %r.", row.run_id, row.thread_id)
                self.take(row, None)

    async def drain(self) -> None:
        """Take no more, and leave the unfinished runs so that another process continues them."""
        self._control.request_drain()
        for execution in [*self._queued.values()]:
            execution.hand_back()
        await self._wait(self._site.limits.drain_seconds)
        for execution in [*self._executions.values()]:
            execution.hand_back()
        await self._wait(_UNWIND_SECONDS)
        await self._background.stop()
        await self._background.attempt(partial(self._site.ledger.awrite, workers.retire, self.name))
        await self._wait(_UNWIND_SECONDS)  # For a run whose acceptance shared that commit.

    async def _wait(self, seconds: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)
