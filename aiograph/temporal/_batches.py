"""Nodes with a task queue: sending a run's tasks there in batches, and a worker of the queue executing one.

Each batch is a workflow of its own, so no fan-out comes near Temporal's limits on one workflow. A task
waits here for its report, and then goes on as if its node had run in place.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from aiograph._facade import Departing, Item, Node, Plan, Report, Surroundings, plan_of, plans_in, run_items
from aiograph._suggest import suggest
from aiograph._waits import all_ended
from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.errors import UnstorableValueError
from aiograph.temporal._calls import Graph, types_of
from aiograph.temporal._errors import Failure
from aiograph.temporal._jobs import Jobs, unwrap


class Entry(NamedTuple):
    path: str
    queue: str
    plan: Plan
    node: Node


class Catalog:
    """The queued nodes of a graph and its subgraphs, under names that every process agrees on."""

    def __init__(self, plan: Plan) -> None:
        self.by_node: dict[Node, Entry] = {}
        self._walk(plan, "", set())
        self.by_path = {entry.path: entry for entry in self.by_node.values()}
        self.queues = [*dict.fromkeys(entry.queue for entry in self.by_node.values())]

    def _walk(self, plan: Plan, prefix: str, seen: set[Node]) -> None:
        for node in (plan.entry, *plan.nodes.values()):
            if node in seen:
                continue
            seen.add(node)
            if node.body.queue is not None:
                self.by_node[node] = Entry(prefix + node.name, node.body.queue[0], plan, node)
            for number, inner in enumerate(plans_in(node.body.source)):
                self._walk(inner, f"{prefix}{node.name}{f':{number}' if number else ''}|", seen)


@dataclass(slots=True)
class Batch(Surroundings):
    path: str
    items: list[bytes]


async def execute_batch(graph: Graph, catalog: Catalog, batch: Batch) -> list[bytes]:
    """Each task's report, with a `Failure` as the result of one that raised."""
    if (entry := catalog.by_path.get(batch.path)) is None:
        raise LookupError(
            f"The worker that got the tasks of {batch.path!r} has no such node with a task_queue. Give all "
            f"workers the same code. {suggest(batch.path, catalog.by_path)}"
        )
    items: list[Item] = [loads(code, types_of(entry.plan)) for code in batch.items]
    reports = await run_items(plan_of(graph), entry.plan, entry.node, batch, items)
    return [_encode(report, entry.node.name) for report in reports]


def _encode(report: Report, node: str) -> bytes:
    if report.error is not None:
        report = replace(report, result=Failure.of(report.error), error=None)
    try:
        return dumps(report, f"What node {node!r} gave")
    except UnstorableValueError as refusal:
        return dumps(Report(Failure.of(refusal), usage=report.usage))


MAX_TASKS = 64
_MAX_BYTES = 4 << 20
_SPREAD = 32
"""A step is cut into at least this many batches, if it has the tasks, so that many workers get some."""
_GATHER_SECONDS = 0.002


@dataclass(eq=False)
class _Group:
    codes: list[bytes] = field(default_factory=list)
    size: int = 0
    waiting: int = 0
    full: asyncio.Event = field(default_factory=asyncio.Event)


class Dispatcher:
    """One for each run on a worker."""

    def __init__(self, jobs: Jobs, catalog: Catalog, run_id: str) -> None:
        self._jobs = jobs
        self._catalog = catalog
        self._run_id = run_id
        self._open: dict[object, tuple[_Group, asyncio.Task[list[bytes]]]] = {}

    async def __call__(self, task: Departing) -> Any:
        key, node = task.group, task.node
        if (entry := self._catalog.by_node.get(node)) is None:
            raise LookupError(
                f"The node {node.name!r} has a task_queue, but workers cannot find its graph from "
                f"{self._jobs.graph!r}. Add that graph as a node, or call it by a module-level name."
            )
        code = dumps(task.item, f"The task for {node.name!r}")
        if key not in self._open or self._open[key][0].full.is_set():
            group = _Group()
            self._open[key] = group, asyncio.ensure_future(self._send(task, entry, group))
        group, sending = self._open[key]
        index = len(group.codes)
        group.codes.append(code)
        group.size += len(code)
        if len(group.codes) >= min(MAX_TASKS, task.width / _SPREAD) or group.size >= _MAX_BYTES:
            group.full.set()
        group.waiting += 1
        try:
            reports = await asyncio.shield(sending)
        finally:
            group.waiting -= 1
            if not group.waiting:
                if self._open.get(key) == (group, sending):
                    del self._open[key]
                if sending.cancel():
                    await all_ended([sending])
        report: Report = loads(reports[index], types_of(task.plan))
        return unwrap(await task.take(report))

    async def _send(self, task: Departing, entry: Entry, group: _Group) -> list[bytes]:
        if not group.full.is_set():
            await asyncio.sleep(_GATHER_SECONDS)
            group.full.set()
        around = task.surroundings()
        shared = {each.name: getattr(around, each.name) for each in fields(around)}
        body = dumps(Batch(**shared, path=entry.path, items=group.codes), f"The run of {entry.node.name!r}")
        async with self._jobs.started("batch", entry.queue, body, parent=self._run_id) as id:
            outcome = await self._jobs.outcome(id, await self._jobs.ended(id), ())
        reports: list[bytes] = unwrap(outcome)
        return reports
