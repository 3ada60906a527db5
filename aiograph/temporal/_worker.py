"""A process that takes work from Temporal's task queues."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Self

from temporalio import activity, worker
from temporalio.client import Client
from temporalio.exceptions import ApplicationError

from aiograph._background import Background
from aiograph._facade import plan_of
from aiograph._lazy import import_extra
from aiograph._suggest import suggest
from aiograph._temporal import NAME, Address, Connection, JobWorkflow, Ticket, logger
from aiograph._waits import all_ended
from aiograph.runtime import RunControl
from aiograph.temporal._batches import Catalog
from aiograph.temporal._calls import Graph, check_graph
from aiograph.temporal._jobs import Jobs
from aiograph.temporal._mailbox import Mailbox
from aiograph.temporal._turns import Turns, try_again
from aiograph.temporal._waking import Waker

if TYPE_CHECKING:
    from aiograph.temporal._served import Stations

_LISTEN_SECONDS = 0.1
_SWEEP_SECONDS = 600.0
_BEATS = 3
"""Heartbeats in one lease. Each is a write for Temporal."""


class Worker:
    """Executes the runs and the queued nodes of `graphs`, inside `async with` or in `run()`.

    The runs of a graph come on the task queue that has its name. `task_queues` picks among those and the
    queues of its nodes; the default is all. On each it works on at most `max_runs` runs, or `max_batches`
    batches of tasks, at once. On leaving, runs get `drain_seconds` to end their step, and pass to other
    workers. `temporal` is as for `TemporalGraph`.
    """

    def __init__(
        self,
        graphs: Mapping[str, Graph],
        *,
        temporal: Address = None,
        task_queues: Sequence[str] | None = None,
        max_runs: int = 100,
        max_batches: int = 4,
        drain_seconds: float = 25.0,
    ) -> None:
        if not isinstance(graphs, Mapping) or not graphs:
            raise TypeError("A Worker takes its graphs by name, as in Worker({'agent': graph}).")
        for option, number in (("max_runs", max_runs), ("max_batches", max_batches)):
            if not isinstance(number, int) or number < 1:
                raise ValueError(f"{option} must be a whole number of at least 1, not {number!r}.")
        if not drain_seconds >= 0:
            raise ValueError(f"drain_seconds must be 0 or more, not {drain_seconds!r}.")
        self._connection = Connection(temporal)
        self._graphs = dict(graphs)
        self._drain_seconds = drain_seconds
        self._control = RunControl()
        self._turns: dict[str, Turns] = {}
        slots = dict.fromkeys(graphs, max_runs)
        for name, graph in graphs.items():
            check_graph(name, graph)
            catalog = Catalog(plan_of(graph))
            for queue in graphs.keys() & catalog.queues:  # Runs could fill it while they wait for tasks.
                raise ValueError(
                    f"The task queue {queue!r} carries that graph's runs. Give the node another."
                )
            slots.update(dict.fromkeys(catalog.queues, max_batches))
            jobs = Jobs(name, Mailbox(graph.checkpointer), self._connection)
            self._turns[name] = Turns(
                graph, jobs, catalog, self._control, Waker(name, graph, jobs.mailbox, self._connection)
            )
        if task_queues is not None and (isinstance(task_queues, str) or not task_queues):
            raise TypeError(f"task_queues takes a list of names, such as {[*slots]}, not {task_queues!r}.")
        for queue in set(task_queues or ()) - slots.keys():
            raise ValueError(f"No graph or node here has the task queue {queue!r}. {suggest(queue, slots)}")
        self._slots = {queue: slots[queue] for queue in task_queues or slots}
        self._stations: Stations | None = None
        self._polling: dict[asyncio.Task[None], worker.Worker] = {}
        self._exits: AsyncExitStack | None = None

    @property
    def task_queues(self) -> list[str]:
        """The queues that it takes work from."""
        return [*self._slots]

    async def run(self, *, on_start: Callable[[], object] | None = None) -> None:
        """Work until cancelled, and then drain. `on_start` is called once it takes work."""
        async with self:
            if on_start is not None:
                on_start()
            done, _ = await asyncio.wait(self._polling, return_when=asyncio.FIRST_COMPLETED)
            error = done.pop().exception()
        raise ConnectionError(
            f"Temporal refuses this worker. Check its namespace and keys: {error}"
        ) from error

    async def __aenter__(self) -> Self:
        if self._exits is not None:
            raise RuntimeError("A Worker starts once. Make a new one.")
        client = await self._connection.client()
        async with AsyncExitStack() as exits:
            for turns in self._turns.values():
                exits.callback(turns.jobs.mailbox.close)
                await turns.jobs.mailbox.wanted([])  # A wrong database fails here, not in every job.
            background = Background(logger)
            exits.push_async_callback(background.stop)
            for turns in self._turns.values():
                background.every(_LISTEN_SECONDS, turns.stop_unwanted)
                background.soon(turns.jobs.sweep)
                background.every(_SWEEP_SECONDS, turns.jobs.sweep)
            exits.push_async_callback(self._drain)
            for name in self._turns.keys() & self._slots.keys():
                self._turns[name].waker.due.start()
                exits.push_async_callback(self._turns[name].waker.due.stop)
            for queue, slots in self._slots.items():
                poller = self._poller(client, queue, slots)
                self._polling[asyncio.create_task(poller.run())] = poller
            self._exits = exits.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._exits is not None
        await all_ended([closing := asyncio.ensure_future(self._exits.aclose())])
        closing.result()

    def _poller(self, client: Client, queue: str, slots: int) -> worker.Worker:
        lease = min(turns.jobs.mailbox.lease for turns in self._turns.values())
        return worker.Worker(
            client,
            task_queue=queue,
            workflows=[JobWorkflow],
            activities=[self._job],
            workflow_runner=worker.UnsandboxedWorkflowRunner(),
            build_id="aiograph",  # The default is a hash of every loaded module.
            max_cached_workflows=0,  # Or a workflow would wait for the dead worker that has it in its cache.
            max_concurrent_activities=slots,
            max_heartbeat_throttle_interval=timedelta(seconds=lease / _BEATS / 2),
            graceful_shutdown_timeout=timedelta(seconds=self._drain_seconds),
        )

    async def _drain(self) -> None:
        self._control.request_drain()
        stops = [poller.shutdown() for polling, poller in self._polling.items() if not polling.done()]
        if self._stations is not None:
            stops.append(self._stations.drain())
        await asyncio.gather(*stops)
        await asyncio.gather(*self._polling, return_exceptions=True)
        if self._stations is not None:
            await self._stations.close()

    @activity.defn(name=NAME)
    async def _job(self, ticket: Ticket) -> None:
        if (turns := self._turns.get(ticket.graph)) is None:
            raise ApplicationError(
                f"A worker of the task queue {activity.info().task_queue!r} has no graph {ticket.graph!r}. "
                "Give it that graph, or give each graph's nodes a queue of their own.",
                non_retryable=True,
            )
        if self._control.drain_requested:
            raise try_again("Its worker is shutting down.")
        beating = asyncio.create_task(_beat(ticket.lease / _BEATS))
        try:
            if ticket.kind == "server":
                prepare = partial(turns.dispatch_for, ticket.id, again=True)
                await self._server_stations().execute(ticket, prepare)
            elif ticket.kind == "timer":
                turns.waker.due.nudge()
            else:
                await turns.take(ticket)
        finally:
            beating.cancel()

    def _server_stations(self) -> Stations:
        if self._stations is None:
            import_extra("starlette", "server")
            from aiograph.temporal._served import Stations

            self._stations = Stations(self._graphs, self._drain_seconds)
        return self._stations


async def _beat(seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        activity.heartbeat()
