"""A batch of one node's tasks: what travels, and a worker of the node's queue executing it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field
from typing import Any

from aiograph import _foreign
from aiograph._cleanup import all_ended
from aiograph._context import current
from aiograph._engine.channel import READY, Channel
from aiograph._engine.events import Observer
from aiograph._engine.options import Options
from aiograph._engine.run import Run
from aiograph._engine.stream import Stream
from aiograph._engine.task import Task
from aiograph._suggest import suggest
from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.errors import NodeCancelledError, UnstorableValueError
from aiograph.temporal._calls import Graph, types_of
from aiograph.temporal._catalog import Catalog, Entry
from aiograph.temporal._errors import Failure
from aiograph.types import Send, TimeoutPolicy


@dataclass(slots=True)
class Item:
    input: Any
    id: str
    index: int | None
    """Its place among the step's `Send`s, if it is one."""
    timeout: TimeoutPolicy | None
    answers: dict[str, Any] | None

    @staticmethod
    def of(task: Task, input: Any) -> Item:
        if task.send is None:
            return Item(input, task.id, None, None, task.top.answers)
        return Item(input, task.id, task.index, task.send.timeout, task.top.answers)


@dataclass(slots=True)
class Batch:
    path: str
    items: list[bytes]
    config: dict[str, Any]
    context: Any
    run_id: str
    ns: str
    checkpoints: dict[str, str]
    step: int
    modes: list[str]
    values: dict[str, Any] | None
    """The whole state, only for a `ToolNode`, whose tools may ask for it."""

    @staticmethod
    def of(run: Run, entry: Entry, items: list[bytes]) -> Batch:
        stream = run.stream
        return Batch(
            entry.path,
            items,
            {key: value for key, value in run.config.items() if key != "callbacks"},
            run.context,
            run.run_id,
            run.ns,
            run.checkpoint_map(),
            run.step,
            [mode for mode in ("custom", "messages", "tools") if stream and stream.wants(mode, run)],
            run.values if hasattr(entry.node.source, "tools_by_name") else None,
        )


@dataclass(slots=True)
class Report:
    """All that a task's code did to its task."""

    result: Any = None
    asked: int = 0
    refused: list[str] = field(default_factory=list)
    """The answers that failed their `response_schema`."""
    pushed: list[Any] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    usage: list[dict[str, int | float]] = field(default_factory=list)
    chunks: list[tuple[str, Any]] = field(default_factory=list)

    async def apply(self, task: Task) -> None:
        task.asked, task.pushed, task.errors = self.asked, self.pushed, [*task.errors, *self.errors]
        for id in self.refused:
            (task.top.answers or {}).pop(id, None)
        for usage in self.usage:
            task.add_usage(usage)
        if (stream := task.run.stream) is not None:
            for mode, data in self.chunks:
                if mode == "messages":
                    await task.speaker(data[1])(data[0])
                else:
                    await (task.writer(data) if mode == "custom" else stream.send(task, mode, data))


class _Listener(Observer):
    def __init__(self, report: Report) -> None:
        self._report = report

    def used(self, task: Task, usage: Mapping[str, int | float]) -> None:
        self._report.usage.append(dict(usage))


class _Collector(Channel):
    """Keeps every chunk, and holds nobody up."""

    wants_more = True

    def write(self, chunk: Any) -> Awaitable[None]:
        self.put(chunk)
        return READY


class _DistantRun(Run):
    """Stands for the run on the other worker. It has no saver, so a subgraph under it stores nothing."""

    def __init__(self, graph: Graph, entry: Entry, batch: Batch) -> None:
        super().__init__(entry.plan, batch.config, Options(context=batch.context), None)
        self.batch = batch
        self._ns, self._run_id, self.step = batch.ns, batch.run_id, batch.step
        self.values, self.last_step = batch.values or {}, self.recursion_limit
        if self.store is None and graph.store is not None:
            self.use_store(graph.store)
        self.cache = graph.cache if self.cache is None else self.cache

    @property
    def checkpoint_id(self) -> str:
        return self.batch.checkpoints[self.batch.ns]

    @property
    def origin(self) -> str:
        return self.tasks[0].id

    def checkpoint_map(self) -> dict[str, str]:
        return dict(self.batch.checkpoints)


class _DistantTask(Task):
    run: _DistantRun

    def read_state(self) -> Any:
        if self.run.batch.values is None:
            raise RuntimeError(
                f"The node {self.node.name!r} has a task_queue, so it gets only its input, not the whole "
                "state. Send it the state, or add the ToolNode itself as the node."
            )
        return super().read_state()


async def execute_batch(graph: Graph, catalog: Catalog, batch: Batch) -> list[bytes]:
    """Each task's report. The tasks run at once, within the node's own limits."""
    if (entry := catalog.by_path.get(batch.path)) is None:
        raise LookupError(
            f"The worker that got the tasks of {batch.path!r} has no such node with a task_queue. Give all "
            f"workers the same code. {suggest(batch.path, catalog.by_path)}"
        )
    tasks, handles = [], []
    for item in [loads(code, types_of(entry.plan)) for code in batch.items]:
        tasks.append(task := _task(_DistantRun(graph, entry, batch), entry, item))
        handles.append(asyncio.create_task(_perform(task, [*(item.answers or ())])))
    try:
        await asyncio.wait(handles)
    finally:
        for task, handle in zip(tasks, handles, strict=True):
            task.stopping = True
            if not task.shielded:
                handle.cancel()
        await all_ended(handles)
    return [handle.result() for handle in handles]


def _task(run: _DistantRun, entry: Entry, item: Item) -> _DistantTask:
    task = _DistantTask(run, entry.node, item.input)
    task._id, task.answers, task.loop = item.id, item.answers, asyncio.get_running_loop()
    if item.index is not None:
        task.send, task.index = Send(entry.node.name, item.input, timeout=item.timeout), item.index
    run.tasks = [task]
    return task


async def _perform(task: _DistantTask, answered: list[str]) -> bytes:
    run, report, collector = task.run, Report(), _Collector()
    assert task.node.queue is not None
    run.observers += (_Listener(report),)
    if run.batch.modes:
        Stream(run, run.batch.modes, channel=collector)
    current.set(task)
    try:
        result = await task.node.queue[1](task.input, task)
        if task.calls is not None:
            await task.calls.join()
        report.result = [*map(_foreign.adopt, result)] if type(result) is list else _foreign.adopt(result)
    except BaseException as raised:
        error = raised if task.calls is None else await task.calls.wind_up(raised)
        if isinstance(error, asyncio.CancelledError):
            if task.stopping:
                raise
            error = NodeCancelledError(task.node.name)
        report.result = Failure.of(error)
    finally:
        task.ended = True
    report.asked, report.pushed, report.errors = task.asked, [*task.pushed], [*task.errors]
    report.refused = [id for id in answered if id not in (task.answers or ())]
    report.chunks = [*collector.chunks]
    try:
        return dumps(report, f"What node {task.node.name!r} gave")
    except UnstorableValueError as refusal:
        return dumps(Report(Failure.of(refusal), usage=report.usage))
