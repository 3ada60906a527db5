"""The observer that turns a run's events into the chunks of its stream modes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, get_args

from aiograph._core.schema import builder_of
from aiograph._engine import payloads
from aiograph._engine.channel import READY, Channel, Writer
from aiograph._engine.run import Observer, Run, Task
from aiograph._suggest import suggest
from aiograph._waits import Loop, running_loop, turns_with
from aiograph.checkpoint._records import Checkpoint
from aiograph.constants import INTERRUPT, START
from aiograph.types import GraphOutput, Interrupt, StreamMode, Wait

RETRY = "__retry__"
_MODES = get_args(StreamMode)
_AFTER_THE_FACT = frozenset(("values", "updates", "checkpoints"))
_WITH_STATES = frozenset(("values", "checkpoints", "debug", "tasks"))


@dataclass(slots=True)
class _Streamed:
    """What one attempt of a node with retries has streamed."""

    chunks: int = 0
    messages: dict[str, None] = field(default_factory=dict)


def modes_of(stream_mode: Any) -> frozenset[str]:
    modes = [stream_mode] if isinstance(stream_mode, str) else [*stream_mode]
    for mode in modes:
        if mode not in _MODES:
            raise ValueError(f"There is no stream mode {mode!r}. {suggest(mode, _MODES)}")
    return frozenset(modes)


def check_version(version: str) -> None:
    if version not in ("v1", "v2"):
        raise ValueError(f"version is 'v1' or 'v2', not {version!r}.")


class Stream(Observer):
    def __init__(
        self,
        run: Run,
        stream_mode: Any,
        *,
        subgraphs: bool = False,
        version: str = "v1",
        channel: Channel | None = None,
    ) -> None:
        check_version(version)
        self.run = run
        self.modes = modes_of(stream_mode)
        self.follows_input = "checkpoints" in self.modes or "debug" in self.modes
        self.subgraphs = subgraphs
        self.channel: Channel = channel or Channel()
        self.outer = run.stream
        """The stream of an enclosing run, which gets this run's chunks too."""
        self.is_live: bool = (
            subgraphs or not self.modes <= _AFTER_THE_FACT or bool(self.outer and self.outer.is_live)
        )
        """Whether chunks can come while a node runs."""
        self.keeps_states: bool = not self.modes.isdisjoint(_WITH_STATES) or bool(
            self.outer and self.outer.keeps_states
        )
        """Whether its chunks hold states, which a later step's reducers must then leave alone."""
        self.finishing = False
        """Its consumer has taken over, but the step that asked a question may end first."""
        self._v2 = version == "v2"
        self._with_mode = not isinstance(stream_mode, str)
        self._is_bare = not (self._v2 or subgraphs or self._with_mode)
        self._held: list[Any] | None = None
        self._streamed: dict[Task, _Streamed] = {}
        self._asked: set[tuple[str, str]] = set()
        """The questions that it has carried, each with the id of a task that paused on it."""
        self.message_ids: set[Any] = set()
        """The messages that it has carried, whole or as tokens, and those that nodes were given."""
        run.stream = self
        run.observers += (self,)

    def hears(self, mode: str, run: Run) -> bool:
        """Whether this stream itself carries `mode` for `run`."""
        return mode in self.modes and (self.subgraphs or run is self.run)

    def wants(self, mode: str, run: Run) -> bool:
        """Whether this stream or an enclosing one carries `mode` for `run`."""
        return self.hears(mode, run) or (self.outer is not None and self.outer.wants(mode, run))

    def _shape(self, run: Run, mode: str, data: Any) -> Any:
        if self._v2:
            return {"type": mode, "ns": self._ns(run), "data": data}
        if self.subgraphs:
            return (self._ns(run), mode, data) if self._with_mode else (self._ns(run), data)
        return (mode, data) if self._with_mode else data

    def _ns(self, run: Run) -> tuple[str, ...]:
        if run is self.run or run.caller is None:
            return ()
        if run.parent is not None and run.root is self.run:
            return tuple(run.parent.shown(run.ns).split("|"))
        return (*self._ns(run.caller.run), run.caller.ns.rpartition("|")[2])

    def put(self, run: Run, mode: str, data: Any) -> None:
        self._put_shaped(self._shape(run, mode, data))

    def relay(self, ns: tuple[str, ...], mode: str, data: Any) -> None:
        """A chunk of a subgraph that runs on a server."""
        shaped = (ns, mode, data) if self._with_mode else (ns, data)
        self.channel.put({"type": mode, "ns": ns, "data": data} if self._v2 else shaped)

    def _put_shaped(self, chunk: Any) -> None:
        if self._held is None:
            self.channel.put(chunk)
        else:
            self._held.append(chunk)

    def let_go(self) -> None:
        """Pass on the chunks of a step's end, now that its checkpoint is written."""
        held, self._held = self._held, None
        for chunk in held or ():
            self.channel.put(chunk)

    def must_wait(self, run: Run) -> bool:
        """Whether the next step of `run` has to wait for the consumer."""
        if run is self.run:
            self.let_go()
        elif run.caller is not None and self._holds_up_consumer(run.caller, running_loop()):
            return False
        return self.channel.abandoned or not self.channel.wants_more

    def _holds_up_consumer(self, inner: Task, loop: Loop | None) -> bool:
        """Whether code that `inner` runs on `loop` may be inside a sync call that blocks the consumer.

        An async node can make such a call. Waiting for the consumer would then never end.
        """
        tasks = [*takewhile(lambda task: task is not self.run.caller, inner.enclosing())]
        home = tasks[-1].loop
        for task in reversed(tasks):
            if not turns_with(task.loop, home):
                return True
            may_be_sync = task.node.hidden or not task.node.body.action.is_async
            if may_be_sync and isinstance(task.strand, int) and task.strand != self.channel.os_thread:
                return False  # Its code is on a worker thread, which is all that it can block.
        return not turns_with(loop, home)

    def _write_for(self, task: Task) -> Writer:
        return self.channel.put if self._holds_up_consumer(task, task.loop) else self.channel.write

    def stops(self, run: Run) -> bool:
        return self.channel.abandoned and (run is self.run or not self.finishing)

    def writer_for(self, task: Task) -> Writer | None:
        run = task.run
        outer = None if self.outer is None else self.outer.writer_for(task)
        if not self.hears("custom", run):
            return outer
        attempts, put = [*self._attempts(task)], self._write_for(task)
        if outer is None and not attempts and self._is_bare:
            return put

        def write(chunk: Any) -> Awaitable[None]:
            for attempt in attempts:
                attempt.chunks += 1
            if outer is not None:
                outer(chunk)
            return put(self._shape(run, "custom", chunk))

        return write

    def speaker_for(self, task: Task, metadata: Mapping[str, Any] | None) -> Writer | None:
        """How the messages of one reply reach this stream and the enclosing ones. They share `metadata`."""
        run = task.run
        outer = None if self.outer is None else self.outer.speaker_for(task, metadata)
        if not self.hears("messages", run):
            return outer
        attempts, merged = [*self._attempts(task)], {**task.config["metadata"], **(metadata or {})}
        write, note = self._write_for(task), self.message_ids.add

        def speak(message: Any) -> Awaitable[None]:
            note(id := message.get("id") if isinstance(message, dict) else getattr(message, "id", None))
            for attempt in attempts:
                attempt.messages[id or ""] = None
            if outer is not None:
                outer(message)
            return write(
                (message, merged) if self._is_bare else self._shape(run, "messages", (message, merged))
            )

        return speak

    def send(self, task: Task, mode: str, data: Any) -> Awaitable[None]:
        """One chunk from inside a task, with the same backpressure as its writer."""
        waiting = READY if self.outer is None else self.outer.send(task, mode, data)
        return (
            self._write_for(task)(self._shape(task.run, mode, data))
            if self.hears(mode, task.run)
            else waiting
        )

    def _attempts(self, inner: Task) -> Iterator[_Streamed]:
        for task in inner.enclosing():
            if task.node.body.retries and not task.ended:
                yield self._streamed.setdefault(task, _Streamed())

    def task_retried(self, task: Task, error: Exception) -> None:
        if (streamed := self._streamed.pop(task, None)) is None:
            return
        notice = {"node": task.node.name, "task_id": task.id, "attempt": task.attempt.number}
        if streamed.chunks:
            self.put(task.run, "custom", {RETRY: {**notice, "discard": streamed.chunks}})
        for id in streamed.messages:
            from aiograph.graph import message

            metadata = {**task.config["metadata"], RETRY: notice}
            self.put(task.run, "messages", (message.RemoveMessage(id=id), metadata))

    def run_resumed(self, run: Run) -> None:
        self._values(run)

    def step_started(self, run: Run) -> None:
        if run.position.outcomes and self.hears("updates", run) and run.shared.woken != "in_call":
            for task in run.tasks:
                if task.status == "done" and task.outcome.writes and not task.ended:
                    self._update(task, cached=True)

    def task_started(self, task: Task) -> None:
        if self.is_live and not task.node.hidden and task.node.name != START:
            self._detail(task.run, "tasks", "task", lambda: payloads.task_start(task))

    def task_finished(self, task: Task) -> None:
        run = task.run
        if self._streamed:
            self._streamed.pop(task, None)
        if task.last and run is self.run and self._held is None and self.channel.consumer is not None:
            self._held = []
        if task.node.hidden or task.node.name == START or task.status == "pending":
            return
        is_held = run.early is not None and task.is_early and task.owner is None  # Until its step.
        if self.hears("updates", run) and not _waits(task) and not is_held:
            self._update(task, cached=task.attempt.cached)
        if self.is_live:
            self._detail(run, "tasks", "task_result", lambda: payloads.task_result(task))

    def _update(self, task: Task, *, cached: bool) -> None:
        if task.status == "done" and "parent" not in task.outcome.notes:
            update = {task.name: payloads.update_of(task)}
            self.put(task.run, "updates", {**update, "__metadata__": {"cached": True}} if cached else update)
        elif task.status == "interrupted" and task.owner is None and (asked := task.unanswered):
            shown = {(task.id, question.id) for question in asked}
            if task.run.shared.woken != "in_call" or not shown <= self._asked:
                self._asked |= shown
                self.put(task.run, "updates", {INTERRUPT: tuple(asked)})

    def step_finished(self, run: Run, finished: Sequence[Task], written: Collection[str]) -> None:
        if written:
            self._values(run)
        if run.early is not None and self.hears("updates", run):
            for task in run.tasks:
                if task.ended and not _waits(task):
                    self._update(task, cached=task.attempt.cached)

    def _values(self, run: Run, interrupts: Sequence[Interrupt[Any]] = ()) -> None:
        if not self.hears("values", run):
            return
        data = run.output(run.plan.stream_keys)
        if self._v2:
            part = self._shape(run, "values", typed(run, run.plan.schema.classes[0], data))
            self._put_shaped({**part, "interrupts": tuple(interrupts)})
        else:
            self.put(run, "values", with_interrupts(data, tuple(interrupts)))

    def checkpointed(self, run: Run, checkpoint: Checkpoint) -> None:
        self._detail(
            run, "checkpoints", "checkpoint", lambda: payloads.checkpoint(run, checkpoint), checkpoint.step
        )

    def paused(self, run: Run, interrupts: Sequence[Interrupt[Any]]) -> None:
        has_writes = any(task.ended and task.status == "done" and task.outcome.writes for task in run.tasks)
        if interrupts:
            if self.hears("updates", run):
                for task in run.tasks:
                    # One that has not ended got no answer, and so did not run.
                    if task.status == "interrupted" and (not task.ended or _waits(task)):
                        self._update(task, cached=True)
                if not run.tasks:  # The stored result of a repeated request.
                    self.put(run, "updates", {INTERRUPT: tuple(interrupts)})
            if has_writes:
                self._values(run)  # For a consumer that skips the chunk with the questions.
            self._values(run, interrupts)
            return
        if has_writes:
            self._values(run)
        if run is self.run and "updates" in self.modes:
            self.put(run, "updates", {INTERRUPT: ()})

    def _detail(
        self, run: Run, mode: str, kind: str, make: Callable[[], Any], step: int | None = None
    ) -> None:
        if self.hears(mode, run):
            self.put(run, mode, make())
        if self.hears("debug", run):
            self.put(run, "debug", payloads.debug(run.position.step if step is None else step, kind, make()))


def _waits(task: Task) -> bool:
    """If so, the run may go on at once, and its questions are shown only when it does pause."""
    return task.status == "interrupted" and any(isinstance(q, Wait) for q in task.outcome.questions)


def with_interrupts(output: Any, interrupts: Sequence[Interrupt[Any]]) -> Any:
    if not interrupts:
        return output
    return {**output, INTERRUPT: interrupts} if isinstance(output, dict) else {INTERRUPT: interrupts}


def typed(run: Run, schema: Any, output: Any) -> Any:
    """An output as an instance of its schema, as `version="v2"` gives it."""
    has_keys = run.options.output_keys is None and run.plan.entry.name == START
    build = builder_of(schema) if has_keys and isinstance(output, dict) else None
    return output if build is None else build(output)


def call_result(run: Run, version: str) -> Any:
    """What `invoke` returns for a run that has paused or finished."""
    if version == "v1":
        return with_interrupts(run.output(), [*run.interrupts])
    return GraphOutput(typed(run, run.plan.output_schema, run.output()), tuple(run.interrupts))
