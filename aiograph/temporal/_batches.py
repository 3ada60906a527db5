"""A batch of one node's tasks: what travels, and a worker of the node's queue executing it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from aiograph._facade import Item, Report, Surroundings, plan_of, run_items
from aiograph._suggest import suggest
from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.errors import UnstorableValueError
from aiograph.temporal._calls import Graph, types_of
from aiograph.temporal._catalog import Catalog
from aiograph.temporal._errors import Failure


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
