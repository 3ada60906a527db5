"""Running a task in another process: what travels there, what comes back, and running it in between.

The other process has no saver, so a subgraph under such a task stores nothing.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from aiograph._core.position import Outcome, Position
from aiograph._core.questions import withdrawn
from aiograph._core.wiring import Due, Node
from aiograph._engine.channel import Channel
from aiograph._engine.options import Options
from aiograph._engine.perform import NodeCall, call_async, perform_outside_step
from aiograph._engine.plan import Plan
from aiograph._engine.run import Observer, Run, Task
from aiograph._engine.stream import Stream
from aiograph._foreign import adopt
from aiograph.errors import GraphInterrupt
from aiograph.types import Send, TimeoutPolicy

WINDOW = 2048
"""How many tasks of a node with a task queue are out at once."""


@dataclass(slots=True)
class Item:
    """One task."""

    input: Any
    id: str
    index: int | None
    """Its place among the step's `Send`s, if it is one."""
    timeout: TimeoutPolicy | None
    answers: dict[str, Any] | None
    idempotency_key: str | None = None
    is_format_1: bool = True


@dataclass(slots=True)
class Surroundings:
    """What the tasks of one node in one step have in common."""

    config: dict[str, Any]
    context: Any
    run_id: str
    ns: str
    checkpoints: dict[str, str]
    step: int
    modes: list[str]
    values: dict[str, Any] | None
    """The whole state, only for a `ToolNode`, whose tools may ask for it."""


@dataclass(slots=True)
class Report:
    """All that a task's code did to its task."""

    result: Any = None
    error: BaseException | None = None
    asked: int = 0
    refused: list[str] = field(default_factory=list)
    """The answers that failed their `response_schema`."""
    pushed: list[Any] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    usage: list[dict[str, int | float]] = field(default_factory=list)
    chunks: list[tuple[str, Any]] = field(default_factory=list)


class Departing:
    """A task whose node has a task queue, as the process that holds its thread sends it away."""

    def __init__(self, task: Task, input: Any) -> None:
        self._task = task
        self.node, self.plan = task.node, task.run.plan
        self.group = id(task.run), task.node, task.position.step
        """The same for the tasks that may travel together."""
        self.width = len(task.position.due)
        """How many tasks its step has."""
        send = task.due.send
        self.item = Item(
            input,
            task.id,
            None if send is None else task.due.number,
            None if send is None else send.timeout,
            {**task.top.outcome.answers},
            task.idempotency_key,
            task.is_format_1,
        )

    def surroundings(self) -> Surroundings:
        run, position, stream = self._task.run, self._task.position, self._task.run.stream
        return Surroundings(
            {key: value for key, value in run.config.items() if key != "callbacks"},
            run.settings.context,
            run.shared.run_id,
            run.ns,
            run.checkpoint_map(),
            position.step,
            [mode for mode in ("custom", "messages", "tools") if stream and stream.wants(mode, run)],
            position.values if hasattr(self.node.body.source, "tools_by_name") else None,
        )

    async def take(self, report: Report) -> Any:
        """Go on as if the node had run here: return its result, or raise its error."""
        task, attempt = self._task, self._task.attempt
        attempt.asked, attempt.pushed = bool(report.asked), report.pushed
        for _ in range(report.asked):
            attempt.count((0, "?"))
        task.outcome = task.outcome._replace(errors=[*task.outcome.errors, *report.errors])
        for id in report.refused:
            task.top.outcome = withdrawn(task.top.outcome, id)
        for usage in report.usage:
            task.add_usage(usage)
        for mode, data in report.chunks:
            if mode == "messages":
                await task.speaker(data[1])(data[0])
            else:
                await (task.writer(data) if mode == "custom" else task.send(mode, data))
        if report.error is not None:
            raise report.error
        return report.result


dispatcher: ContextVar[Callable[[Departing], Awaitable[Any]] | None] = ContextVar(
    "aiograph_dispatcher", default=None
)
"""What sends tasks to other processes. A Temporal worker sets it around a run."""


def dispatching(call: NodeCall) -> NodeCall:
    """Without a dispatcher, a node with a task queue runs in place."""

    def start(input: Any, task: Task) -> Awaitable[Any]:
        send = dispatcher.get()
        return call(input, task) if send is None else call_async(task, lambda: send(Departing(task, input)))

    return start


class _Listener(Observer, Channel):
    """Keeps a task's usage and every chunk, and holds nobody up."""

    wants_more = True

    def __init__(self) -> None:
        super().__init__()
        self.usage: list[dict[str, int | float]] = []

    def used(self, task: Task, usage: Mapping[str, int | float]) -> None:
        self.usage.append(dict(usage))

    def write(self, chunk: Any) -> Awaitable[None]:
        return self.put(chunk)


class _DistantRun(Run):
    around: Surroundings

    @property
    def checkpoint_id(self) -> str:
        return self.around.checkpoints[self.around.ns]

    def checkpoint_map(self) -> dict[str, str]:
        return dict(self.around.checkpoints)


class _DistantTask(Task, kw_only=True):
    item: Item

    @property
    def id(self) -> str:
        return self.item.id

    @property
    def idempotency_key(self) -> str:
        return self.position.origin

    @property
    def is_format_1(self) -> bool:
        return self.item.is_format_1

    def take_events(self, name: str) -> NoReturn:
        raise RuntimeError(
            f"The node {self.node.name!r} has a task_queue, so it runs where the thread's events are not. "
            "Take them in a node before it."
        )

    def read_state(self) -> Any:
        if isinstance(self.run, _DistantRun) and self.run.around.values is None:
            raise RuntimeError(
                f"The node {self.node.name!r} has a task_queue, so it gets only its input, not the whole "
                "state. Send it the state, or add the ToolNode itself as the node."
            )
        return super().read_state()


async def run_items(
    root: Plan, plan: Plan, node: Node, around: Surroundings, items: Sequence[Item]
) -> list[Report]:
    """Run tasks of `node`, which is in `plan`, at once and within the node's own limits."""
    assert node.body.queue is not None
    node = replace(
        node, body=replace(node.body, call=node.body.queue[1], window=None), gives_result=True, routers=()
    )
    store, cache = (
        root.store if plan.store is None else plan.store,
        root.cache if plan.cache is None else plan.cache,
    )
    plan = replace(plan, store=store, cache=cache, checkpointer=None)
    tasks, listeners = [], [_Listener() for _ in items]
    for item, listener in zip(items, listeners, strict=True):
        run = _DistantRun(plan, around.config, Options(context=around.context))
        run.around, run.shared.run_id = around, around.run_id
        run.move_to(around.ns)
        run.observers += (listener,)
        if around.modes:
            Stream(run, around.modes, channel=listener)
        due = node.due
        if item.index is not None:
            due = Due(
                node,
                f"{node.name}:{item.index}",
                Send(node.name, item.input, timeout=item.timeout),
                item.index,
            )
        run.position = Position(
            around.values or {}, around.step, [due], origin=item.idempotency_key or item.id
        )
        outcome = Outcome(answers=item.answers or {})
        tasks.append(_DistantTask(run, run.position, due, due.node, item.input, outcome=outcome, item=item))
    await perform_outside_step(tasks)
    return [*map(_report, tasks, listeners)]


def _report(task: _DistantTask, listener: _Listener) -> Report:
    outcome, attempt = task.outcome, task.attempt
    return Report(
        [*map(adopt, outcome.result)] if type(outcome.result) is list else adopt(outcome.result),
        None if outcome.status == "done" else task.error or GraphInterrupt(outcome.questions),
        max(attempt.count((0, "?")), attempt.asked),
        [id for id in task.item.answers or () if id not in outcome.answers],
        [*attempt.pushed],
        [*outcome.errors[: -1 if outcome.status == "failed" else None]],
        listener.usage,
        [*listener.chunks],
    )
