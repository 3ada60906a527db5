"""A `Run` is one call of one graph, and a `Task` is one execution of a node in it, or of a call in a node.

They refer to each other, because a task can run a subgraph. Both mostly answer questions about themselves:
`runner` moves a run, and `perform` runs a task.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from msgspec import Struct

from aiograph import _clock
from aiograph._context import NO_DEFAULT, Terms
from aiograph._core.access import visible
from aiograph._core.copies import afresh
from aiograph._core.position import NOT_STARTED, Outcome, Position, TaskStatus
from aiograph._core.questions import still_waits, unanswered, withdrawn
from aiograph._core.schema import Values
from aiograph._core.step import Reduced
from aiograph._core.wiring import Due, Node
from aiograph._engine.attempt import (
    GRAPH,
    HANDLER,
    NODE,
    QUESTION,
    ROUTERS,
    Attempt,
    begun,
    is_collected,
    strand,
)
from aiograph._engine.channel import READY, Channel, Writer
from aiograph._engine.options import (
    NO_CONFIG,
    POSITION_KEYS,
    SERVER_KEY,
    TASK_KEY,
    Options,
    Settings,
    merge_configs,
    settings_of,
)
from aiograph._engine.plan import Plan
from aiograph._engine.recorder import Recorder
from aiograph._ids import question_id, task_id, without_ids
from aiograph._suggest import suggest
from aiograph._waits import Loop
from aiograph.checkpoint._records import Checkpoint, RunStatus, WakeEntry, new_id
from aiograph.constants import ROOT
from aiograph.errors import GraphInterrupt, InvalidUpdateError, WaitTimeoutError
from aiograph.runtime import ExecutionInfo, Runtime
from aiograph.types import Interrupt, RunnableConfig, Wait

if TYPE_CHECKING:
    from aiograph.checkpoint._log import ThreadLog

PREVIOUS = "__previous__"
"""The key under which an entrypoint saves a value for its next run."""
_NOWHERE = Position({}, 0)


class Observer:
    """Hears a run and its subgraphs. Events come from whichever thread runs that part, and must not block."""

    __slots__ = ()

    follows_input = True
    """If not, `step_finished` may be the first that it hears of the step that takes a run's input."""

    def run_started(self, run: Run, input: Any) -> None:
        """A graph or subgraph begins, in its caller's context."""

    def run_resumed(self, run: Run) -> None:
        """It continues from a stored checkpoint, whose state is `run.values`."""

    def step_started(self, run: Run) -> None:
        """`run.tasks` are about to be launched. One that an earlier run settled is not started again."""

    def task_started(self, task: Task) -> None:
        """Called in the task's own context, so a context variable set here reaches the node."""

    def task_retried(self, task: Task, error: Exception) -> None:
        """`task.attempt` failed, and another will follow."""

    def task_finished(self, task: Task) -> None:
        """Called in the task's own context. `task.status` is "pending" if it was cancelled."""

    def used(self, task: Task, usage: Mapping[str, int | float]) -> None:
        """The task reported token usage."""

    def step_finished(self, run: Run, finished: Sequence[Task], written: Collection[str]) -> None:
        """The barrier has passed: `run.values` is the new state, and `run.tasks` are due next."""

    def checkpointed(self, run: Run, checkpoint: Checkpoint) -> None:
        """`run` now stands at `checkpoint`. Only a run with a saver has any."""

    def paused(self, run: Run, interrupts: Sequence[Interrupt[Any]]) -> None:
        """It stops for questions or, with none, at a breakpoint."""

    def run_finished(self, run: Run, error: BaseException | None) -> None:
        """It has ended, paused or failed, and a root run's last commit is done."""


everywhere: list[Callable[[], Observer]] = []
"""Factories of observers that every root run gets, such as tracing once it is switched on."""


@dataclass(slots=True)
class Dialect:
    """What `aiograph.compat.install()` changes, for packages that look into a task's config."""

    config_keys: Callable[[Task], Mapping[str, Any]] = lambda _task: {}
    shows_tool_calls: bool = True
    """Whether streams and metadata show a node's only tool call as a part of the namespace."""


dialect = Dialect()


class Outlet(Protocol):
    """A run's stream, as the run and its tasks use it. See `stream.Stream`."""

    run: Run
    modes: frozenset[str]
    channel: Channel
    is_live: bool
    keeps_states: bool

    def wants(self, mode: str, run: Run) -> bool: ...
    def writer_for(self, task: Task) -> Writer | None: ...
    def speaker_for(self, task: Task, metadata: Mapping[str, Any] | None) -> Writer | None: ...
    def send(self, task: Task, mode: str, data: Any) -> Awaitable[None]: ...
    def must_wait(self, run: Run) -> bool: ...
    def stops(self, run: Run) -> bool: ...
    def let_go(self) -> None: ...


class Tracer(Protocol):
    """LangChain's callbacks for a run. Unlike an observer, they are awaited."""

    async def start(self, input: Any) -> None: ...
    async def call(self, task: Task) -> Any: ...
    async def finish(self, error: BaseException | None) -> None: ...


class Children(Protocol):
    """The calls that a task has started. See `calls.Calls`."""

    def keep_failures(self) -> None: ...
    def once_ended(self, fn: Callable[[], None]) -> None: ...
    async def let_subgraphs_stop(self, halted: Run | None) -> None: ...
    async def join(self) -> None: ...
    async def wind_up(self, error: BaseException) -> BaseException: ...


class Early(Protocol):
    """The tasks that began before their step. See `overlap.Overlap`."""

    def adopt(self, position: Position) -> tuple[Position, list[Task], Mapping[str, Outcome]]: ...
    def records_of(self, task: Task) -> Mapping[str, Outcome]: ...
    def postpone(self, task: Task) -> None: ...


class Place(NamedTuple):
    """Where a graph was called."""

    caller: Task | None = None
    """The task in whose code the call was made."""
    number: int | None = None
    """Its number among the caller's subgraphs. `None` if it is no subgraph, but has a thread of its own."""
    former_number: int | None = None
    """For one that races in a step that format 1 began: the number that it may be stored under."""


OUTSIDE = Place()


@dataclass(slots=True)
class Shared:
    """What a root run and all of its subgraphs have in common."""

    run_id: str
    log: ThreadLog | None = None
    answering: bool = False
    """True if the call only brings answers, so that tasks which got none need not run."""
    woken: Literal["by_call", "in_call"] | None = None
    """Set once a deadline or an event has continued the thread. With "in_call", the step had begun earlier
    in this same call."""
    passes_breakpoints: bool = True
    """False if an answer, a deadline, an event or a takeover continues the thread: none is meant for one."""
    rewind: Mapping[str, str] = field(default_factory=dict)
    """For each namespace on the way to a subgraph's snapshot, outermost first, the checkpoint to run from."""
    in_use: dict[str, Run] = field(default_factory=dict)
    """The `checkpointer=True` subgraphs that are running, by namespace."""


class Stop(NamedTuple):
    """How a run ended without an error."""

    status: RunStatus
    values: Values
    """At a pause, this has the writes of the step's finished tasks."""
    interrupts: Sequence[Interrupt[Any]] = ()


class Run:
    __slots__ = (
        *("_config", "_ns", "alone", "call_outcomes", "given", "last_step", "loaded_origin", "observers"),
        *("options", "place", "plan", "position", "recorder", "settings", "shared", "stop", "stream"),
        *("early", "tasks", "tracer"),
    )

    def __init__(self, plan: Plan, config: Any, options: Options, place: Place = OUTSIDE) -> None:
        if options.interrupt_before is not None:
            plan = replace(plan, pause_before=options.interrupt_before)
        if options.interrupt_after is not None:
            plan = replace(plan, pause_after=options.interrupt_after)
        self.plan, self.options, self.place = plan, options, place
        given = NO_CONFIG if config is None and plan.config is None else merge_configs(plan.config, config)
        self.given: RunnableConfig = given
        """The call's config, merged with the graph's."""
        outer = None if place.caller is None else place.caller.run
        is_subgraph = place.number is not None
        self.settings: Settings = settings_of(
            plan, given, options, outer.settings if outer else None, is_subgraph
        )
        self.shared: Shared = (
            outer.shared if outer and is_subgraph else Shared(str(given.get("run_id") or new_id()))
        )
        self.stream: Outlet | None = outer.stream if outer else None
        inherited = outer.observers if outer else [make() for make in everywhere] if everywhere else ()
        self.observers: tuple[Observer, ...] = tuple(inherited)
        self.tracer: Tracer | None = None
        self.alone = False
        """True if a sync call runs it, and a lone sync task may hold that call's thread."""
        self.recorder: Recorder | None = None
        self.position = _NOWHERE
        self.tasks: Sequence[Task] = ()
        """One for each of `position.due`."""
        self.early: Early | None = None
        self.call_outcomes: dict[tuple[int, str], Outcome] = {}
        """By step and key, the calls that have finished, for a task that is retried."""
        self.last_step = self.settings.recursion_limit
        self.loaded_origin: str | None = None
        """The `origin` of the step that it resumed. Only that step's subgraphs can be stored already."""
        self.stop: Stop | None = None
        self._config: RunnableConfig | None = None
        self._ns: str | None = None

    def start_over(self) -> None:
        """Forget its first step, which nobody has heard of."""
        self.position, self.tasks, self.recorder, self.stop = _NOWHERE, (), None, None
        self.last_step = self.settings.recursion_limit

    @property
    def caller(self) -> Task | None:
        return self.place.caller

    @property
    def parent(self) -> Task | None:
        """The caller, if this run is its subgraph."""
        return None if self.place.number is None else self.place.caller

    @property
    def root(self) -> Run:
        """The run that holds the thread."""
        return self if (parent := self.parent) is None else parent.run.root

    @property
    def log(self) -> ThreadLog | None:
        """Where it is stored. A subgraph with `checkpointer=False` is not, and nor is any below it."""
        if self.plan.checkpointer is False:
            return None
        return self.shared.log if (parent := self.parent) is None else parent.run.log

    @property
    def status(self) -> RunStatus:
        return "running" if self.stop is None else self.stop.status

    @property
    def values(self) -> Values:
        return self.position.values if self.stop is None else self.stop.values

    @property
    def interrupts(self) -> Sequence[Interrupt[Any]]:
        return () if self.stop is None else self.stop.interrupts

    @property
    def config(self) -> RunnableConfig:
        """The config that its tasks inherit."""
        if self._config is None:
            config = merge_configs(self.caller.config if self.caller else None, self.given)
            config["recursion_limit"] = self.settings.recursion_limit
            given = config["configurable"].items()
            config["configurable"] = {
                k: v for k, v in given if k not in POSITION_KEYS and str(k)[:9] != "__pregel_"
            }
            self._config = config
        return self._config

    @property
    def ns(self) -> str:
        if self._ns is None:
            self._ns = "" if (parent := self.parent) is None else self._ns_under(parent)
        return self._ns

    def _ns_under(self, parent: Task) -> str:
        ns, number = parent.ns, self.place.number
        if self.plan.checkpointer is True:  # The same on every turn, and for every call of the same graph.
            ns, number = without_ids(ns), [*map(id, parent.attempt.graphs)].index(id(self.plan.nodes))
        return f"{ns}|{number}" if number else ns

    def move_to(self, ns: str | None, place: Place | None = None) -> None:
        """Take another namespace, before anything is stored. With `None`, it follows from the place."""
        self._ns, self.place = ns, place or self.place

    @property
    def checkpoint_id(self) -> str:
        checkpoint = self.recorder.checkpoint if self.recorder else None
        return self.position.origin if checkpoint is None else checkpoint.id

    def checkpoint_map(self) -> dict[str, str]:
        """A new dict: where it and each graph around it stand, by namespace."""
        ids = {} if (parent := self.parent) is None else parent.run.checkpoint_map()
        ids[self.ns] = self.checkpoint_id
        return ids

    def output(self, keys: str | tuple[str, ...] | None = None) -> Any:
        """The state as a caller sees it."""
        return select(self.values, self.options.output_keys or keys or self.plan.output_keys)

    def tasks_for(self, position: Position) -> list[Task]:
        """A task for each that is due. It raises if the state does not fit the schema of one."""
        tasks, remaining = [], self.last_step - position.step
        for due in position.due:
            tasks.append(task := Task(self, position, due, due.node, None))
            if position.outcomes:
                task.resume(position.outcome_of(due))
            if due.send is not None:
                task.input = due.send.arg
            elif task.outcome.status != "done":
                task.input = due.node.read(position.values, remaining)
        return tasks


def select(values: Values, keys: str | tuple[str, ...]) -> Any:
    if isinstance(keys, str):
        value = values.get(keys)
        return value.copy() if keys == ROOT and type(value) is dict else value
    return {key: values[key] for key in keys if key in values}


class Task(Struct, eq=False):
    """It is also all that a node's code can ask of the engine: see `aiograph._context.Scope`."""

    run: Run
    position: Position
    due: Due
    node: Node
    """That of `due`."""
    input: Any
    owner: Task | None = None
    """For a `@task` or a tool call: the task that made it."""
    outcome: Outcome = NOT_STARTED
    error: BaseException | None = None
    calls: Children | None = None
    reduced: Reduced | None = None
    """A lone task's writes, reduced for its routers and kept for the barrier."""
    loop: Loop | None = None
    """The loop that runs it, unless its sync code is holding that loop's thread."""
    strand: object = None
    """The asyncio task or the thread that runs its own code. Code anywhere else races."""
    alone: bool = False
    """True if its sync code runs on the thread of the sync call."""
    shielded: bool = False
    stopping: bool = False
    ended: bool = False
    last: bool = False
    """True if it was the last of its step to end."""
    built_attempt: Attempt | None = None
    """Its `attempt`, once anything has needed one."""
    _id: str | None = None
    built_config: RunnableConfig | None = None
    """Its `config`, once anything has needed it."""

    def __repr__(self) -> str:
        """It is part of a node's config, which programs print."""
        return f"<task of {self.node.name!r}>"

    def resume(self, outcome: Outcome) -> None:
        """Take up an earlier outcome. It runs again unless it is done, or this call answers only others."""
        self.outcome = outcome
        waits = self.run.shared.answering and still_waits(outcome, self.top.outcome.answers)
        if outcome.status not in ("done", "pending") and not waits:
            self.outcome = outcome._replace(status="pending", started_at=0.0, finished_at=0.0)

    # Who it is.

    @property
    def id(self) -> str:
        if self._id is None:
            self._id = task_id(self.position.origin, self.due.key)
        return self._id

    @property
    def idempotency_key(self) -> str:
        log, shift = self.run.shared.log, self.attempt.shift
        id = task_id(self.id, str(shift)) if shift else self.id
        return id if log is None else log.idempotency_key(id)

    @property
    def status(self) -> TaskStatus:
        return self.outcome.status

    @property
    def name(self) -> str:
        """The name that streams show: its node's, or that of the error handler which replaced it."""
        name: str = self.outcome.notes.get("handler", self.node.name)
        return name

    @property
    def ns(self) -> str:
        """The namespace of a subgraph that runs inside it."""
        if self.owner is not None:
            return f"{self.owner.ns}|{self.node.name}:{self.id}"
        part = f"{self.due.key if self.due.send is None else self.due.send.node}:{self.id}"
        return f"{self.run.ns}|{part}" if self.run.ns else part

    def shown(self, ns: str) -> str:
        """A namespace at or under this task, as streams and metadata show it."""
        for task in () if dialect.shows_tool_calls else self.enclosing():
            if task.node.hidden and task.owner is not None and task.owner.attempt.counted == 1:
                ns = ns.replace(f"|{task.node.name}:{task.id}", "")
        return ns

    @property
    def is_early(self) -> bool:
        """Whether the run has yet to reach its step."""
        return self.position.step > self.run.position.step

    @property
    def is_sent(self) -> bool:
        return self.due.send is not None and self.node is not self.run.plan.entry

    @property
    def path(self) -> tuple[Any, ...]:
        if self.owner is not None:
            return ("__pregel_push", self.owner.path, self.due.number, True)
        return task_path(self.node.name, self.due.number if self.is_sent else None)

    @property
    def triggers(self) -> tuple[str, ...]:
        if self.is_sent or self.owner is not None:
            return ("__pregel_push",)
        return ("__start__",) if self.due.send is not None else (f"branch:to:{self.node.name}",)

    @property
    def top(self) -> Task:
        """The task of the root graph that it runs under, which holds the answers for every depth."""
        outer = self.owner or self.run.parent
        return self if outer is None else outer.top

    def enclosing(self) -> Iterator[Task]:
        """Itself, and each task whose code it runs inside."""
        task: Task | None = self
        while task is not None:
            yield task
            task = task.owner or task.run.caller

    @property
    def unanswered(self) -> list[Interrupt[Any]]:
        return unanswered(self.outcome, self.top.outcome.answers)

    @property
    def abandoned(self) -> bool:
        """Whether it has ended unfinished. Code that it left running must start nothing in its name."""
        return self.ended and self.outcome.status != "done"

    # Numbering its questions, calls and subgraphs.

    @property
    def attempt(self) -> Attempt:
        if self.built_attempt is None:
            self.built_attempt = Attempt()
        return self.built_attempt

    @attempt.setter
    def attempt(self, attempt: Attempt) -> None:
        self.built_attempt = attempt

    @property
    def pushed(self) -> Sequence[tuple[str, Any]]:
        return () if self.built_attempt is None else self.built_attempt.pushed

    @property
    def is_format_1(self) -> bool:
        """Whether format 1 began its step. That counted every call, and only some racing ones by content."""
        return "." not in self.position.origin

    @property
    def races(self) -> bool:
        """Whether the calling code is a coroutine or a thread that its own code has started."""
        here = strand()
        return here != self.strand and not self.attempt.is_in_runnable(here)

    def number(self, kind: str, content: Any, races: bool) -> tuple[int, int | None]:
        """The number of its next question, call or subgraph, and the one that format 1 may have given it."""
        if self.abandoned or ((earlier := begun.get()) is not None and earlier.over):
            raise asyncio.CancelledError
        attempt, outcome, start = self.attempt, self.outcome, NODE
        if not self.is_format_1:
            start = ROUTERS if outcome.writes is not None else HANDLER if "failure" in outcome.notes else NODE
        if self.calls is not None:
            self.calls.keep_failures()
        if not races:
            return start + attempt.shift + attempt.count((start, kind)), None
        was_counted = self.is_format_1 and (kind in (QUESTION, GRAPH) or not is_collected())
        former = attempt.count((start, kind)) if was_counted else None
        return start + attempt.number_by_content(content), former

    # What its code can ask.

    def _next_id(self, series: str, content: Any = None) -> str:
        """The id of its next wait in a series that is counted apart from its questions."""
        return question_id(f"{self.id}/{series}", self.number(f"?{series}", (series, content), self.races)[0])

    def _question_id(self, value: Any) -> str:
        top = self.top
        number, former = self.number(QUESTION, value, self.races)
        id = question_id(self.id, number)
        if former is not None and any(
            (question.id, question.value) == (question_id(self.id, former), value)
            for question in top.outcome.questions
        ):
            id = question_id(self.id, former)
        if self.is_format_1 and self.node.hidden and id not in top.outcome.answers:
            id = self._as_imported(number, value) or id
        return id

    def ask(self, value: Any, response_schema: Any, terms: Terms | None = None) -> Any:
        top = self.top
        self.attempt.asked = True
        if terms is None or terms.kind == "question":
            id = self._question_id(value)
        else:
            id = self._next_id(f"{terms.kind} {terms.series}", terms.content)
        adapter = None
        if response_schema is not None and not isinstance(response_schema, dict):
            from pydantic import TypeAdapter

            adapter = TypeAdapter(response_schema)
        if id not in top.outcome.answers:
            schema = response_schema if adapter is None else adapter.json_schema()
            if terms is None:
                self.attempt.pauses = True
                raise GraphInterrupt((Interrupt(value, id, response_schema=schema),))
            wait = Wait(value, id, response_schema=schema, kind=terms.kind, deadline=terms.deadline)
            if terms.kind == "pause" and wait.is_over(_clock.now()):
                return None
            self.attempt.pauses = True
            self.attempt.begin(wait)
            raise GraphInterrupt((wait,))
        answer = afresh(top.outcome.answers[id])
        if isinstance(answer, Wait) and answer.id == id:
            if terms is not None and terms.default is not NO_DEFAULT:
                return terms.default
            what = f"event {value!r}" if answer.kind == "event" else f"answer to {value!r:.100}"
            raise WaitTimeoutError(f"No {what} came by {answer.deadline}. Give default= to go on without.")
        try:
            return answer if adapter is None else adapter.validate_python(answer)
        except ValueError as error:
            top.outcome = withdrawn(top.outcome, id)
            vars(error)["_aiograph_invalid_resume"] = True
            raise

    def take_events(self, name: str) -> Callable[[], Coroutine[Any, Any, list[Any]]]:
        if (top := self.top) is not self and self.run.shared.log is None:
            return top.take_events(name)
        self.attempt.asked = True
        return partial(self._take_events, name, self._next_id(f"take {name}"))

    async def _take_events(self, name: str, id: str) -> list[Any]:
        """They are stored as an answer, with the nearest task that has a record."""
        keeper = next((t for t in self.enclosing() if t.owner is None and t.run.recorder is not None), None)
        if (log := self.run.shared.log) is None or keeper is None or keeper.run.recorder is None:
            return []
        if keeper.run.early is not None and keeper.is_early:  # Its step may never come.
            keeper.run.early.postpone(self)
            raise asyncio.CancelledError
        if id not in keeper.outcome.answers:
            rows, takers = await log.inbox.read(name), self._takers()
            with log.inbox.lock:
                if self.abandoned or keeper.ended:
                    raise asyncio.CancelledError
                taken = [log.inbox.open(row, takers) for row in log.inbox.still_there(rows)]
                answers = {**keeper.outcome.answers, id: [event.value for event in taken]}
                keeper.outcome = outcome = keeper.outcome._replace(answers=answers)
                keeper.run.recorder.save_outcomes({keeper.due.key: outcome}, WakeEntry(taken))
                log.inbox.moved(taken)
            if taken and self.run.settings.durability != "exit":
                await log.flush()
        values: list[Any] = afresh(keeper.outcome.answers[id])
        return values

    def _takers(self) -> list[str]:
        """Its work is lost if any of the tasks with these ids is replaced."""
        outer = self.owner or (None if self.run.plan.checkpointer is True else self.run.parent)
        return [self.id] if outer is None else [self.id, *outer._takers()]

    def _as_imported(self, number: int, value: Any) -> str | None:
        """The id of a tool's question that was answered as its node's, which is how LangGraph stores it."""
        owner, outcome = self.owner, self.top.outcome
        assert owner is not None
        if owner.attempt.asked:
            return None
        if owner.attempt.counted == 1:
            id = question_id(owner.id, number)
            return id if id in outcome.answers else None
        ids = {question_id(owner.id, n) for n in range(len(outcome.answers))} & outcome.answers.keys()
        return next((q.id for q in outcome.questions if q.id in ids and q.value == value), None)

    @property
    def config(self) -> RunnableConfig:
        if self.built_config is None:
            self.built_config = self._make_config()
        return self.built_config

    def _make_config(self) -> RunnableConfig:
        if self.node.hidden and self.owner is not None:
            outer = self.owner.config
            return {
                **outer,
                "configurable": {**outer["configurable"], **dialect.config_keys(self), TASK_KEY: self},
            }
        run, ns = self.run, self.shown(self.ns)
        config = {key: value for key, value in run.config.items() if key not in ("run_id", "run_name")}
        configurable = config["configurable"]
        config["configurable"] = {
            **configurable,
            "checkpoint_ns": ns,
            "checkpoint_id": None,
            "checkpoint_map": run.checkpoint_map(),
            **dialect.config_keys(self),
            TASK_KEY: self,
        }
        config["metadata"] = {
            **({"thread_id": configurable["thread_id"]} if "thread_id" in configurable else {}),
            **config.get("metadata", {}),
            **(self.node.metadata or {}),
            "langgraph_step": self.position.step,
            "langgraph_node": self.node.name,
            "langgraph_triggers": self.triggers,
            "langgraph_path": self.path,
            "langgraph_checkpoint_ns": ns,
        }
        return config

    @property
    def runtime(self) -> Runtime[Any]:
        run, settings = self.run, self.run.settings
        configurable = run.config["configurable"]
        thread_id = configurable.get("thread_id")
        return Runtime(
            context=settings.context,
            store=settings.store,
            stream_writer=self.writer,
            heartbeat=self.heartbeat,
            previous=self.position.values.get(PREVIOUS),
            control=settings.control,
            server_info=configurable.get(SERVER_KEY),
            execution_info=ExecutionInfo(
                checkpoint_id=run.checkpoint_id,
                checkpoint_ns=self.ns,
                task_id=self.id,
                thread_id=None if thread_id is None else str(thread_id),
                run_id=run.shared.run_id,
                node_attempt=self.attempt.number,
                node_first_attempt_time=self.first_attempt_time(),
            ),
        )

    def first_attempt_time(self) -> float:
        """A task that is not stored reads the clock only when it is asked."""
        if not self.outcome.started_at:
            self.outcome = self.outcome._replace(started_at=time.time())
        return self.outcome.started_at

    @property
    def writer(self) -> Writer:
        stream = self.run.stream
        return self._showing_progress(None if stream is None else stream.writer_for(self))

    def speaker(self, metadata: Mapping[str, Any] | None = None) -> Writer:
        stream = self.run.stream
        return self._showing_progress(None if stream is None else stream.speaker_for(self, metadata))

    def send(self, mode: str, data: Any) -> Awaitable[None]:
        return READY if self.run.stream is None else self.run.stream.send(self, mode, data)

    def _showing_progress(self, writer: Writer | None) -> Writer:
        write = writer or _drop
        if (on_progress := self.attempt.on_progress) is None:
            return write

        def write_and_refresh(chunk: Any) -> Awaitable[None]:
            on_progress()
            return write(chunk)

        return write_and_refresh

    def push(self, key: str, value: Any) -> None:
        if key not in (keys := self.run.plan.schema.writable):
            raise InvalidUpdateError(f"The state has no key {key!r} to push to. {suggest(key, keys)}")
        self.attempt.push((key, value))

    def heartbeat(self) -> None:
        if self.attempt.on_heartbeat is not None:
            self.attempt.on_heartbeat()

    def add_usage(self, usage: Mapping[str, int | float]) -> None:
        for task in self.enclosing():
            if (totals := task.attempt.usage) is not None:
                for name, count in usage.items():
                    totals[name] = totals.get(name, 0) + count
        if (log := self.run.shared.log) is not None:
            log.add_usage(usage)
        for budget in self.run.settings.budgets:
            budget.spend(usage)
        for observer in self.run.observers:
            observer.used(self, usage)

    def read_state(self) -> Any:
        schema, position = self.run.plan.schema, self.position
        access = next(task for task in self.enclosing() if task.owner is None).node.access
        values = position.values if access is None else visible(access, position.values)
        return schema.reader(schema.classes[0])(values, self.run.last_step - position.step)


def task_path(name: str, send_number: int | None) -> tuple[Any, ...]:
    return ("__pregel_pull", name) if send_number is None else ("__pregel_push", send_number, False)


def _drop(_chunk: Any) -> Awaitable[None]:
    return READY
