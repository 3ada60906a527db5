"""A run: one call of one graph, from its input to its last commit.

Invariants:
- Everything that changes during a call is here or on its tasks. Runs share only their plan.
- `values`, `tasks` and `step` move together at the barrier, and only after the checkpoint is encoded.
- However a run ends, its tasks have ended, finished work is stored, and the claim is released.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Sequence
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from aiograph._engine import claims, events, opening, racing, stopping
from aiograph._engine.launcher import Launcher
from aiograph._engine.options import (
    DEFAULTS,
    POSITION_KEYS,
    RECURSION_LIMIT,
    SERVER_KEY,
    Options,
    merge_configs,
)
from aiograph._engine.perform import perform, perform_here
from aiograph._engine.plan import Node, Plan
from aiograph._engine.policies import with_timeout
from aiograph._engine.schema import Values
from aiograph._engine.step import Waiting, reduce, schedule
from aiograph._engine.task import Task
from aiograph.checkpoint._records import Checkpoint, RunStatus, TaskRecord, new_id
from aiograph.constants import ROOT, START
from aiograph.errors import GraphDrained, GraphRecursionError
from aiograph.types import Durability, Interrupt, RunnableConfig, Send

if TYPE_CHECKING:
    from aiograph._engine.recorder import Recorder
    from aiograph._engine.stream import Stream
    from aiograph._engine.subgraphs import OwnWrites
    from aiograph.runtime import RunControl

_NO_CONFIG: RunnableConfig = {"configurable": {}}
_DIRECT_STEPS = 64
"""Inline nodes skip the event loop, but every so many steps one does not, so that other work gets a turn."""


@dataclass(slots=True, eq=False, repr=False)
class Run:
    plan: Plan
    given: Any
    """The call's config, and once the run is made, that merged with the graph's."""
    options: Options
    caller: Task | None = None
    """The task in whose code this call was made."""
    parent: Task | None = None
    """The caller, if this run is its subgraph and not an independent run on a thread of its own."""
    ordinal: int = 0
    """How many subgraphs the parent ran before this one."""
    races: bool = False
    """Whether its input, and not its turn, tells it from the parent's other subgraphs."""
    session: Any = None
    recorder: Recorder | None = None
    stream: Stream | None = None
    observers: tuple[events.Observer, ...] = ()
    own_writes: OwnWrites | None = None
    context: Any = None
    control: RunControl | None = None
    durability: Durability = "async"
    max_concurrency: int | None = None
    recursion_limit: int = RECURSION_LIMIT

    alone: bool = False
    """Whether a lone sync task may run on this thread, which belongs to a sync call."""
    blocked: int = 0
    """How many sync tasks under this root are running with their loop set aside."""
    protect: bool = False
    """Whether somebody keeps earlier states, so that reducers must not change them in place."""
    answering: bool = False
    """Whether the call only brings answers, so that tasks which got none need not run."""
    replay: dict[str, str] | None = None
    """For each namespace on the way to a subgraph's snapshot, outermost first, the checkpoint to run from."""
    fresh: bool = False
    """Whether the step's tasks have never run, so that their subgraphs have nothing stored."""
    eventful: bool = False
    """Whether a task of the step did anything but finish in the ordinary way."""
    failures: tuple[Task, ...] = ()
    interrupts: Sequence[Interrupt[Any]] = ()
    status: RunStatus = "running"
    refused_input: bool = False
    touched: bool = False
    """Whether anything has been stored under this root."""
    in_use: dict[str, Run] | None = None
    """The namespaces of `checkpointer=True` subgraphs that are running under this root."""
    _root: Run | None = None
    _config: RunnableConfig | None = None
    _run_id: str | None = None
    _ns: str | None = None
    _records: dict[str, TaskRecord] | None = None

    values: Values = field(default_factory=dict)
    tasks: list[Task] = field(default_factory=list)
    waiting: Waiting = field(default_factory=Waiting)
    step: int = 0
    """The number of the step that `tasks` belong to."""
    last_step: int = 0
    store: Any = None
    cache: Any = None
    user: str = ""
    """The caller that a server has named. The run has only that caller's part of any store or cache."""
    pause_before: frozenset[str] = frozenset()
    pause_after: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        plan, config, options, caller = self.plan, self.given, self.options, self.caller
        self.store, self.cache = plan.store, plan.cache
        self.pause_before, self.pause_after = plan.pause_before, plan.pause_after
        self.given = (
            _NO_CONFIG if config is None and plan.config is None else merge_configs(plan.config, config)
        )
        if caller is not None:
            self._nest_in(caller, config)
        elif events.everywhere:
            self.observers = tuple(make() for make in events.everywhere)
        if self.given is not _NO_CONFIG:
            self.recursion_limit = self.given.get("recursion_limit", self.recursion_limit)
            self.max_concurrency = self.given.get("max_concurrency", self.max_concurrency)
            if (server := self.given["configurable"].get(SERVER_KEY)) is not None:
                self.user = self.user or server.user or ""
        if self.user and plan.store is not None:
            self.use_store(plan.store)
        if options is not DEFAULTS or plan.debug:
            self._apply(options)

    def use_store(self, store: Any) -> None:
        from aiograph.store._private import store_for

        self.store = store_for(self.user, store)

    def _nest_in(self, caller: Task, config: Any) -> None:
        outer = caller.run
        self.observers, self.stream, self.user = outer.observers, outer.stream, outer.user
        self.context, self.control, self.protect = outer.context, outer.control, outer.protect
        self.recursion_limit, self.max_concurrency = outer.recursion_limit, outer.max_concurrency
        self.store = outer.store if self.store is None else self.store
        self.cache = outer.cache if self.cache is None else self.cache
        if not claims.has_own_thread(self.plan, config, outer):
            self.parent, self._root, self.durability = caller, outer.root, outer.durability
            self.session = None if self.plan.checkpointer is False else outer.session
            if caller.subgraphs is None:
                caller.subgraphs = []
            self.ordinal, self.races = len(caller.subgraphs), racing.is_racing(caller)
            caller.subgraphs.append(self.plan.nodes)

    def _apply(self, options: Options) -> None:
        if options.context is not None:
            self.context = options.context
        if options.interrupt_before is not None:
            self.pause_before = options.interrupt_before
        if options.interrupt_after is not None:
            self.pause_after = options.interrupt_after
        if self.parent is None:
            self.durability = options.durability or self.durability
        self.control = options.control or self.control
        self.protect = self.protect or self.durability == "exit"
        self.observers += options.observers
        if options.print_mode or options.debug or self.plan.debug:
            from aiograph._engine.trace import attach_displays

            attach_displays(self)
        if options.progress:
            from aiograph._engine.progress import RunBoard

            self.observers += (RunBoard(self),)

    @property
    def root(self) -> Run:
        """The run that holds the thread."""
        return self._root or self

    @property
    def config(self) -> RunnableConfig:
        """The config that its tasks inherit."""
        if self._config is None:
            self._config = merge_configs(self.caller.config if self.caller else None, self.given)
            self._config["recursion_limit"] = self.recursion_limit
            for key in POSITION_KEYS:
                self._config["configurable"].pop(key, None)
        return self._config

    @property
    def run_id(self) -> str:
        root = self.root
        if root._run_id is None:
            root._run_id = str(root.given.get("run_id") or new_id())
        return root._run_id

    @property
    def ns(self) -> str:
        if self._ns is None:
            self._ns = "" if self.parent is None else opening.namespace_under(self.parent, self)
        return self._ns

    @property
    def checkpoint_id(self) -> str:
        checkpoint = self.recorder.checkpoint if self.recorder else None
        return self.origin if checkpoint is None else checkpoint.id

    @property
    def origin(self) -> str:
        """What the ids of the step's tasks derive from."""
        if self.recorder is not None and (checkpoint := self.recorder.checkpoint) is not None:
            return checkpoint.origin or checkpoint.id
        seed = self.run_id if self.parent is None else f"{self.parent.id}.{self.ordinal}"
        return f"{seed}.{self.step}"

    @property
    def remaining(self) -> int:
        return self.last_step - self.step

    @property
    def records(self) -> dict[str, TaskRecord]:
        """What is known of the calls that the step's tasks have made."""
        if self._records is None:
            self._records = {}
        return self._records

    def checkpoint_map(self) -> dict[str, str]:
        outer = {} if self.parent is None else self.parent.run.checkpoint_map()
        return {**outer, self.ns: self.checkpoint_id}

    def output(self, keys: str | tuple[str, ...] | None = None) -> Any:
        """The state as a caller sees it."""
        return select(self.values, self.options.output_keys or keys or self.plan.output_keys)

    async def execute(self, input: Any) -> None:
        """Run to the end or to a pause. A subgraph pauses by raising `GraphInterrupt`."""
        if self.races and self.parent is not None:
            self.ordinal = racing.number_of(self.parent, ([*self.plan.nodes], input), self.ordinal)
        langchain = None
        if "langchain_core.runnables.config" in sys.modules or (
            self.stream is not None and "messages" in self.stream.modes and "langchain_core" in sys.modules
        ):
            from aiograph import _langchain

            langchain = _langchain.attach(self)
        error = None
        try:
            if langchain is not None and langchain.trace is not None:
                await langchain.trace.start(input)
            for observer in self.observers:
                observer.run_started(self, input)
            if self.session is None and (self.parent is not None or not self.plan.checkpointer):
                opening.start_unsaved(self, input)
            else:
                await opening.start(self, input)
            launcher = None
            while self.tasks and self.status == "running":
                if self.control is not None or self.caller is not None or self.step > self.last_step:
                    self._check_may_go_on()
                if (stream := self.stream) is not None and stream.must_wait(self):
                    await stream.channel
                    self._check_may_go_on()
                for observer in self.observers:
                    observer.step_started(self)
                tasks = self.tasks if self.fresh else [t for t in self.tasks if t.status == "pending"]
                try:
                    if len(tasks) == 1 and self._runs_here(tasks[0]):
                        copy_context().run(perform_here, tasks[0])
                    elif tasks:
                        launcher = launcher or Launcher(
                            asyncio.get_running_loop(), perform, self.max_concurrency
                        )
                        await launcher.launch(tasks)
                except GeneratorExit:  # Its loop is gone, so nothing can be awaited.
                    raise
                except BaseException:
                    await stopping.after_cancel(self, launcher)
                    raise
                if self.eventful and await stopping.after_trouble(self, launcher):
                    break
                node = self.tasks[0].node
                self.pass_barrier()
                if (session := self.session) is not None and self.status == "running":
                    if self._waits_for_commit(node):
                        await session.flush()
                    elif session.behind:
                        await session.catch_up()
            if self.status == "running":
                self.status = "done"
            elif self.status == "paused":
                stopping.announce_pause(self)
            elif self.step > self.last_step:
                raise self._out_of_steps()
        except BaseException as raised:
            error = raised
            raise
        finally:
            try:
                if self.session is not None:
                    await claims.release(self, error)
            except BaseException as raised:
                error = raised
                raise
            finally:
                for observer in self.observers:
                    observer.run_finished(self, error)
                self.tasks = []
                if self.recorder is not None:
                    self.recorder.end()
                if langchain is not None:
                    langchain.detach()
                    if langchain.trace is not None and not isinstance(error, GeneratorExit):
                        await langchain.trace.finish(error)

    def _waits_for_commit(self, node: Node) -> bool:
        """Whether a step that began with `node` must be on disk before the next begins."""
        return self.durability == "sync" or (
            node is self.plan.entry and self.parent is None and self.durability != "exit"
        )

    def _runs_here(self, task: Task) -> bool:
        node = task.node
        if self.alone and node.timeout is None and self.root.allows_blocking(node):
            task.alone = True
            return node.plain is not None and task.writes is None
        return node.on_loop and task.writes is None and self.step % _DIRECT_STEPS != _DIRECT_STEPS - 1

    def allows_blocking(self, node: Node) -> bool:
        """Whether `node` can hold the caller's thread without keeping chunks from a consumer."""
        return self.stream is None or not (
            self.stream.is_live or (node is self.plan.entry and node.name != START)
        )

    def _check_may_go_on(self) -> None:
        if self.step > self.last_step:
            raise self._out_of_steps()
        if self.control is not None and self.control.drain_requested and self.tasks[0].node.name != START:
            raise GraphDrained(self.control.drain_reason or "shutdown")
        if (self.parent is not None and self.parent.ended and self.parent.stopping) or (
            self.stream is not None and self.stream.stops(self)
        ):
            raise asyncio.CancelledError  # It runs on a thread that its caller has abandoned.

    def _out_of_steps(self) -> GraphRecursionError:
        due = ", ".join(dict.fromkeys(repr(task.node.name) for task in self.tasks))
        return GraphRecursionError(
            f"Recursion limit of {self.recursion_limit} reached"
            + (
                f" with {due} still due. Check that a router leads to END, or"
                if due
                else ". To allow this run,"
            )
            + " raise the limit with config={'recursion_limit': ...}."
        )

    def make_tasks(self, due: Sequence[Node], sends: Sequence[Send], values: Values, step: int) -> list[Task]:
        remaining = self.last_step - step
        tasks = []
        for node in due:
            tasks.append(Task(self, node, node.read(values, remaining)))
        for index, send in enumerate(sends) if sends else ():
            node = self.plan.find(send.node)
            tasks.append(
                Task(self, node if send.timeout is None else _retimed(node, send), send.arg, send, index)
            )
        return tasks

    def pass_barrier(self) -> None:
        """Reduce the step's writes, find the next tasks, and hand the checkpoint to the saver."""
        plan, finished = self.plan, self.tasks
        first = finished[0]
        try:
            values, written = first.reduced or reduce(
                plan.schema, self.values, finished, protect=self.protect or first.node is plan.entry
            )
            first.reduced = None  # It refers back to the task, and would keep this state until a collection.
            due, sends = schedule(plan, self.waiting, finished)
            tasks = self.make_tasks(due, sends, values, self.step + 1)
            status: RunStatus = "running" if tasks else "done"
            if (self.pause_after or self.pause_before) and self.is_breakpoint(finished, tasks):
                status = "paused"
            if self.own_writes is not None:
                self.own_writes.add(finished)
            if self.recorder is not None:
                checkpoint = self._save(values, written if status == "running" else None, finished, tasks)
        except Exception as error:
            stopping.after_rejection(self, error)
            raise
        self.values, self.tasks, self.status = values, tasks, status
        self.step += 1
        self.fresh, self.eventful, self._records = True, False, None
        for observer in self.observers:
            observer.step_finished(self, finished, written)
            if self.recorder is not None:
                observer.checkpointed(self, checkpoint)

    def is_breakpoint(self, finished: Sequence[Task], tasks: Sequence[Task]) -> bool:
        return any(task.node.name in self.pause_after for task in finished) or any(
            task.node.name in self.pause_before for task in tasks
        )

    def _save(
        self, values: Values, written: Values | None, finished: list[Task], tasks: list[Task]
    ) -> Checkpoint:
        assert self.recorder is not None
        checkpoint = self.recorder.describe("loop", self.step, values, tasks)
        first = finished[0]
        if len(finished) > 1:
            checkpoint.nodes = [*dict.fromkeys(task.name for task in finished)]
        else:
            checkpoint.nodes = [first.name]
            if first.node.routers:
                checkpoint.routed = routed_by(first)
        if self.parent is None and (written is None or self._waits_for_commit(first.node)):
            self.session.cork()  # A flush or the release follows at once, and can share this commit.
        self.recorder.save(checkpoint, written, finished)
        return checkpoint


def routed_by(task: Task) -> tuple[list[str], int]:
    """The nodes that only a task's routers lead to, and the number of their `Send`s."""
    names = [target for target in task.routes if isinstance(target, str)]
    sends = len(task.routes) - len(names)
    if task.goto or task.node.successors or task.node.joins:
        others = [*task.goto, *(node.name for node in task.node.successors)]
        names = [name for name in names if name not in others]
    return names, sends


def select(values: Values, keys: str | tuple[str, ...]) -> Any:
    if isinstance(keys, str):
        value = values.get(keys)
        return value.copy() if keys == ROOT and type(value) is dict else value
    return {key: values[key] for key in keys if key in values}


def _retimed(node: Node, send: Send) -> Node:
    if not node.is_async:
        raise ValueError(f"{send!r:.200} has a timeout, but a sync node cannot be stopped. Make it async.")
    return node if node.has_policies else replace(node, call=with_timeout(node.call, None))
