"""Sending a run's tasks to their node's task queue, in batches.

Each batch is a workflow of its own, so no fan-out comes near Temporal's limits on one workflow. A task
waits here for its report, and then goes on as if its node had run in place.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field, fields
from typing import Any

from aiograph._facade import Departing, Report
from aiograph._waits import all_ended
from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.temporal._batches import Batch
from aiograph.temporal._calls import types_of
from aiograph.temporal._catalog import Catalog, Entry
from aiograph.temporal._jobs import Jobs, unwrap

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
