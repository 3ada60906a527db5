"""A task: one execution of a node or of a call inside one, and all that its code can ask of the engine."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from aiograph._engine.channel import READY, Writer
from aiograph._engine.options import SERVER_KEY, TASK_KEY
from aiograph._engine.plan import Node
from aiograph._engine.questions import ask
from aiograph._engine.updates import Target, Write
from aiograph._ids import task_id
from aiograph._suggest import suggest
from aiograph.checkpoint._records import TaskRecord, TaskStatus
from aiograph.errors import InvalidUpdateError
from aiograph.runtime import ExecutionInfo, Runtime
from aiograph.types import Interrupt, RunnableConfig, Send

if TYPE_CHECKING:
    from aiograph._engine.calls import Calls
    from aiograph._engine.run import Run
    from aiograph._engine.schema import Values

PREVIOUS = "__previous__"
"""The key under which an entrypoint saves a value for its next run."""


class Task:
    """Every step reads the fields in slots. The rest, which most tasks never use, start on the class."""

    __slots__ = (
        *("__dict__", "calls", "ended", "goto", "input", "last", "loop", "node", "notes", "owner"),
        *("pushed", "reduced", "routes", "run", "send", "status", "writes"),
        *("finished_at", "index", "recorded", "started_at"),
    )

    label: str | None = None
    """The name under which it was stored, if its node has been renamed since."""
    hidden = False
    """A call that the engine made for a node, which streams do not show."""
    result: Any = None
    error: BaseException | None = None
    errors: Sequence[str] = ()
    interrupts: Sequence[Interrupt[Any]] = ()
    answers: dict[str, Any] | None = None
    asked_at: Mapping[str, float] | None = None
    cached = False
    was_paused = False
    alone = False
    """Whether its sync code runs on the caller's thread."""
    shielded = stopping = False
    attempt = 1
    asked = 0
    raced: Counter[int] | None = None
    subgraphs: list[Any] | None = None
    usage: dict[str, int | float] | None = None
    on_progress: Callable[[], None] | None = None
    on_heartbeat: Callable[[], None] | None = None
    _id: str | None = None
    _key: str | None = None
    _config: RunnableConfig | None = None

    def __init__(self, run: Run, node: Node, input: Any, send: Send | None = None, index: int = 0) -> None:
        self.run = run
        self.node = node
        self.input = input
        self.send = send
        self.index = index
        """The position of `send` among the step's."""
        self.owner: Task | None = None
        """For a call: the task that made it."""
        self.calls: Calls | None = None
        self.status: TaskStatus = "pending"
        self.writes: Sequence[Write] | None = None
        self.pushed: Sequence[Write] = ()
        """Writes that its code made before returning, with `push_message`."""
        self.goto: Sequence[Target] = ()
        self.routes: Sequence[Target] = ()
        self.reduced: tuple[Values, Values] | None = None
        """A lone task's writes, reduced for its routers and kept for the barrier."""
        self.notes: dict[str, Any] | None = None
        """Stored with it: a `handler` ran for it, `parent` commands, its `subgraph`, it was `edited`."""
        self.loop: asyncio.AbstractEventLoop | None = None
        """The loop that runs it, unless that loop is set aside while it runs."""
        self.started_at = self.finished_at = 0.0
        self.recorded = False
        """Whether its outcome has been handed to the saver."""
        self.ended = self.last = False
        """`last` of its step to end."""

    @property
    def key(self) -> str:
        """Its name among the tasks of its step."""
        if self._key is not None:
            return self._key
        name = self.label or self.node.name
        return name if self.send is None else f"{name}:{self.index}"

    @property
    def id(self) -> str:
        if self._id is None:
            self._id = task_id(self.run.origin, self.key)
        return self._id

    @property
    def name(self) -> str:
        """The name that streams show: its node's, or that of the error handler which replaced it."""
        return self.node.name if self.notes is None else self.notes.get("handler", self.node.name)

    @property
    def ns(self) -> str:
        """The namespace of a subgraph that runs inside it."""
        outer = self.run.ns if self.owner is None else self.owner.ns
        part = f"{self.label or self.node.name}:{self.id}"
        return f"{outer}|{part}" if outer else part

    @property
    def path(self) -> tuple[Any, ...]:
        if self.owner is not None:
            return ("__pregel_push", self.owner.path, self.index, True)
        return task_path(self.node.name, self.index if self.is_sent else None)

    @property
    def is_sent(self) -> bool:
        return self.send is not None and self.node is not self.run.plan.entry

    @property
    def triggers(self) -> tuple[str, ...]:
        if self.is_sent or self.owner is not None:
            return ("__pregel_push",)
        return ("__start__",) if self.send is not None else (f"branch:to:{self.node.name}",)

    @property
    def top(self) -> Task:
        """The task of the root graph that it runs under, which holds the answers for every depth."""
        outer = self.owner or self.run.parent
        return self if outer is None else outer.top

    @property
    def config(self) -> RunnableConfig:
        if self._config is None:
            self._config = self._make_config()
        return self._config

    def _make_config(self) -> RunnableConfig:
        if self.hidden and self.owner is not None:
            outer = self.owner.config
            return {**outer, "configurable": {**outer["configurable"], TASK_KEY: self}}
        run, ns = self.run, self.ns
        config = {key: value for key, value in run.config.items() if key not in ("run_id", "run_name")}
        configurable = config["configurable"]
        config["configurable"] = {
            **configurable,
            "checkpoint_ns": ns,
            "checkpoint_id": None,
            "checkpoint_map": run.checkpoint_map(),
            TASK_KEY: self,
        }
        config["metadata"] = {
            **({"thread_id": configurable["thread_id"]} if "thread_id" in configurable else {}),
            **config.get("metadata", {}),
            **(self.node.metadata or {}),
            "langgraph_step": run.step,
            "langgraph_node": self.node.name,
            "langgraph_triggers": self.triggers,
            "langgraph_path": self.path,
            "langgraph_checkpoint_ns": ns,
        }
        return config

    @property
    def runtime(self) -> Runtime[Any]:
        run = self.run
        configurable = run.config["configurable"]
        thread_id = configurable.get("thread_id")
        self.started_at = self.started_at or time.time()
        return Runtime(
            context=run.context,
            store=run.store,
            stream_writer=self.writer,
            heartbeat=self.heartbeat,
            previous=run.values.get(PREVIOUS),
            control=run.control,
            server_info=configurable.get(SERVER_KEY),
            execution_info=ExecutionInfo(
                checkpoint_id=run.checkpoint_id,
                checkpoint_ns=self.ns,
                task_id=self.id,
                thread_id=None if thread_id is None else str(thread_id),
                run_id=run.run_id,
                node_attempt=self.attempt,
                node_first_attempt_time=self.started_at,
            ),
        )

    @property
    def writer(self) -> Writer:
        stream = self.run.stream
        return self._showing_progress(None if stream is None else stream.writer_for(self))

    def speaker(self, metadata: Mapping[str, Any] | None = None) -> Writer:
        stream = self.run.stream
        return self._showing_progress(None if stream is None else stream.speaker_for(self, metadata))

    def _showing_progress(self, writer: Writer | None) -> Writer:
        write = writer or _drop
        if (on_progress := self.on_progress) is None:
            return write

        def write_and_refresh(chunk: Any) -> Awaitable[None]:
            on_progress()
            return write(chunk)

        return write_and_refresh

    def push(self, key: str, value: Any) -> None:
        if self.owner is not None:
            self.owner.push(key, value)
        elif key not in (keys := self.run.plan.schema.writable):
            raise InvalidUpdateError(f"The state has no key {key!r} to push to. {suggest(key, keys)}")
        else:
            self.pushed = [*self.pushed, (key, value)]

    def heartbeat(self) -> None:
        if self.on_heartbeat is not None:
            self.on_heartbeat()

    def ask(self, value: Any, response_schema: Any) -> Any:
        return ask(self, value, response_schema)

    def add_usage(self, usage: Mapping[str, int | float]) -> None:
        task: Task | None = self
        while task is not None:
            if (totals := task.usage) is not None:  # Only a task under a limit counts.
                for name, count in usage.items():
                    totals[name] = totals.get(name, 0) + count
            task = task.owner or task.run.caller
        if (session := self.run.root.session) is not None:
            session.add_usage(usage)
            self.run.root.touched = True
        for observer in self.run.observers:
            observer.used(self, usage)

    def read_state(self) -> Any:
        schema = self.run.plan.schema
        return schema.reader(schema.classes[0])(self.run.values, self.run.remaining)

    def note(self, name: str, value: Any) -> None:
        self.notes = {**(self.notes or {}), name: value}

    def fail(self, error: BaseException) -> None:
        self.status, self.error, self.recorded = "failed", error, False
        self.errors = [*self.errors, repr(error)]

    def reject(self, error: BaseException) -> None:
        """Its writes cannot be applied or stored. Forget them, so that a resume runs the node again."""
        self.writes = self.result = self.notes = None
        self.goto = self.routes = ()
        self.fail(error)

    def to_record(self) -> TaskRecord:
        writes, unstored = self.writes, self.run.plan.schema.unstored
        return TaskRecord(
            self.key,
            self.status,
            [write for write in writes if write[0] not in unstored] if unstored and writes else writes,
            [*self.goto, *self.routes] if self.routes else self.goto,
            self.notes if self.owner is None else self.result,
            self.interrupts,
            self.answers,
            self.asked_at,
            self.errors,
            self.started_at,
            self.finished_at,
        )

    def restore(self, record: TaskRecord) -> None:
        """Continue from where an earlier run left this task."""
        renamed = self.run.plan.schema.renamed
        self.status = "done" if record.status == "done" else "pending"
        self.was_paused = record.status == "interrupted"
        self.recorded = record.status == "done"
        if record.writes is not None:
            known = self.run.plan.schema.writable
            self.writes = [(new, v) for key, v in record.writes if (new := renamed.get(key, key)) in known]
        self.goto = record.goto
        if self.owner is None:
            self.notes = record.result
        else:
            self.result = record.result
        self.interrupts, self.asked_at, self.errors = record.interrupts, record.asked_at, record.errors
        self.answers = None if record.answers is None else dict(record.answers)
        if self.recorded:
            self.started_at, self.finished_at = record.started_at, record.finished_at


def task_path(name: str, send_index: int | None) -> tuple[Any, ...]:
    return ("__pregel_pull", name) if send_index is None else ("__pregel_push", send_index, False)


def _drop(_chunk: Any) -> Awaitable[None]:
    return READY
