"""For tests: run one node of a graph, or the stretch between two, and move the clock that deadlines go by."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any, Self, Unpack

from typing_extensions import TypedDict

from aiograph import _clock
from aiograph._core.wiring import Action, Router
from aiograph._engine import payloads
from aiograph._engine.options import merge_configs, pause_targets
from aiograph._engine.plan import plan_of
from aiograph._engine.run import Observer, Run, Task
from aiograph._waits import run_blocking
from aiograph.checkpoint.memory import InMemorySaver
from aiograph.constants import START
from aiograph.graph.state import CompiledStateGraph
from aiograph.types import Command, Interrupt, Send

__all__ = ["Clock", "Trial", "arun_between", "arun_node", "run_between", "run_node"]

_Graph = CompiledStateGraph[Any, Any, Any, Any]


class Clock:
    """Moves the time that deadlines and events go by, in this whole process, until its `with` block ends.

    The clock keeps running. `time.time()`, `asyncio.sleep`, leases and node timeouts are not affected.

        with Clock() as clock:
            graph.invoke({}, config)
            clock.advance(timedelta(days=3))
            assert list(graph.resume_due()) == ["1"]
    """

    def __init__(self) -> None:
        self._before: list[float] = []

    def __enter__(self) -> Self:
        self._before.append(_clock.shift)
        return self

    def __exit__(self, *_: object) -> None:
        _clock.shift = self._before.pop()

    def now(self) -> datetime:
        """The time that deadlines are compared with, in UTC."""
        return _clock.after(0, "now")

    def advance(self, duration: float | timedelta) -> None:
        """Move it on by this many seconds, or by a `timedelta`."""
        if not self._before:
            raise RuntimeError("Use it as `with Clock() as clock:`, so that the time is put back afterwards.")
        _clock.after(duration, "advance")
        _clock.shift += duration.total_seconds() if isinstance(duration, timedelta) else duration


@dataclass(kw_only=True)
class Trial:
    """What the nodes did."""

    state: Any = None
    """Every key of the state afterwards."""
    updates: list[tuple[str, Any]] = field(default_factory=list)
    """Each task's node and update, in the order in which they were reduced."""
    custom: list[Any] = field(default_factory=list)
    """The chunks of the `custom` stream."""
    messages: list[Any] = field(default_factory=list)
    """The messages and tokens of the `messages` stream."""
    questions: list[Any] = field(default_factory=list)
    """The value of each `interrupt()`, answered or not."""
    unanswered: list[Any] = field(default_factory=list)
    """The questions on which it stopped, for want of answers."""
    next: tuple[str, ...] = ()
    """The nodes that would run next."""


class _Given(TypedDict, total=False):
    context: Any
    answers: Sequence[Any]
    config: Mapping[str, Any] | None
    send: Any


class _Watcher(Observer):
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.asked: Sequence[Interrupt[Any]] = ()

    def step_finished(self, run: Run, finished: Sequence[Task], written: Collection[str]) -> None:
        if run.caller is None and finished[0].node.name != START:
            keys = run.plan.stream_keys
            self.trial.updates += [
                (t.name, payloads.result_of(t.outcome.writes or (), keys)) for t in finished
            ]

    def run_finished(self, run: Run, error: BaseException | None) -> None:
        if run.caller is None:
            self.asked, self.trial.state = run.interrupts, run.output()
            self.trial.next = tuple(task.node.name for task in run.tasks if task.status != "done")


async def arun_between(graph: _Graph, first: str, last: str, state: Any, **given: Unpack[_Given]) -> Trial:
    """Start at the node `first` and stop after the step in which `last` runs, or when nothing is due.

    `state` is taken like an input, but may hold any key. `answers` go to the questions in the order asked.
    With `send`, `first` receives that argument as from a `Send`. `context` and `config` are as in a call.
    The graph's saver, cache and breakpoints are not used; its store is.
    """
    if unknown := given.keys() - _Given.__annotations__.keys():
        raise TypeError(f"There is no argument {min(unknown)!r}. Give {', '.join(_Given.__annotations__)}.")
    if isinstance(given.get("answers"), str | Mapping):
        raise TypeError(f"answers is a list, one for each question. Write answers=[{given['answers']!r}].")
    if not isinstance(graph, CompiledStateGraph):
        raise TypeError(f"A test runs a compiled graph, not {graph!r:.100}. Call its compile() first.")
    answers = [*given.get("answers", ())]
    target = Send(first, given["send"]) if "send" in given else first
    stretch = _stretch(graph, target, first, last, stores=bool(answers))
    trial = Trial()
    watcher = _Watcher(trial)
    config = merge_configs({"thread_id": "trial"}, given.get("config"))
    options: Any = {"context": given.get("context"), "_observers": (watcher,), "subgraphs": True}
    input = state
    seen: set[str] = set()
    while True:
        async for _, mode, data in stretch.astream(
            input, config, stream_mode=["custom", "messages"], **options
        ):
            trial.custom.append(data) if mode == "custom" else trial.messages.append(data[0])
        trial.questions += [question.value for question in watcher.asked if question.id not in seen]
        seen.update(question.id for question in watcher.asked)
        if not watcher.asked or not answers:
            break
        input = Command(resume={question.id: answers.pop(0) for question in watcher.asked[: len(answers)]})
    if answers:
        raise ValueError(f"No question came for the answers {answers!r}. The questions: {trial.questions!r}.")
    trial.unanswered = [question.value for question in watcher.asked]
    return trial


def _stretch(graph: _Graph, target: str | Send, first: str, last: str, *, stores: bool) -> _Graph:
    plan = plan_of(graph)
    if plan.entry.name != START:
        raise TypeError("An entrypoint has no nodes to choose from. Invoke it.")
    pause_targets("The test", [first, last], plan.nodes)
    router = Router("start", Action(lambda *_: target, is_async=False, inline=True), lambda *_: None, None)
    stretch = replace(
        plan,
        entry=replace(plan.entry, successors=(), joins=(), routers=(router,)),
        input_keys=plan.schema.writable,
        output_keys=plan.stream_keys,
        pause_before=frozenset(),
        pause_after=frozenset([last]),
        checkpointer=InMemorySaver() if stores else False,  # Without answers, the state may hold mocks.
        cache=None,
    )
    return CompiledStateGraph(stretch)


async def arun_node(graph: _Graph, node: str, state: Any, **given: Unpack[_Given]) -> Trial:
    """Run one node, with its policies and routers. The arguments are those of `arun_between`."""
    return await arun_between(graph, node, node, state, **given)


def run_between(graph: _Graph, first: str, last: str, state: Any, **given: Unpack[_Given]) -> Trial:
    """`arun_between` for sync code."""
    return run_blocking(arun_between(graph, first, last, state, **given))


def run_node(graph: _Graph, node: str, state: Any, **given: Unpack[_Given]) -> Trial:
    """`arun_node` for sync code."""
    return run_blocking(arun_node(graph, node, state, **given))
