"""A run: all that changes during one call of one graph. Runs share only their plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from aiograph._engine import claims, events, opening, racing
from aiograph._engine.options import (
    DEFAULTS,
    POSITION_KEYS,
    RECURSION_LIMIT,
    SERVER_KEY,
    Options,
    merge_configs,
)
from aiograph._engine.plan import Node, Plan
from aiograph._engine.policies import with_timeout
from aiograph._engine.schema import Values
from aiograph._engine.step import Waiting
from aiograph._engine.task import Task
from aiograph.checkpoint._records import RunStatus, TaskRecord, new_id
from aiograph.constants import ROOT
from aiograph.types import Durability, Interrupt, RunnableConfig, Send

if TYPE_CHECKING:
    from aiograph._engine.recorder import Recorder
    from aiograph._engine.stream import Stream
    from aiograph._engine.subgraphs import OwnWrites
    from aiograph.runtime import RunControl

_NO_CONFIG: RunnableConfig = {"configurable": {}}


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

    def is_breakpoint(self, finished: Sequence[Task], tasks: Sequence[Task]) -> bool:
        return any(task.node.name in self.pause_after for task in finished) or any(
            task.node.name in self.pause_before for task in tasks
        )


def select(values: Values, keys: str | tuple[str, ...]) -> Any:
    if isinstance(keys, str):
        value = values.get(keys)
        return value.copy() if keys == ROOT and type(value) is dict else value
    return {key: values[key] for key in keys if key in values}


def _retimed(node: Node, send: Send) -> Node:
    if not node.is_async:
        raise ValueError(f"{send!r:.200} has a timeout, but a sync node cannot be stopped. Make it async.")
    return node if node.has_policies else replace(node, call=with_timeout(node.call, None))
