"""All that the server, Temporal and the command line use of the engine, beyond the public API.

They never see a run or a task. They make a `GraphCall`, and ask it how the call went.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from aiograph._core.questions import is_by_id, is_for_a_person
from aiograph._core.schema import builder_of
from aiograph._core.wiring import Node
from aiograph._engine import consuming
from aiograph._engine.batching import as_completed
from aiograph._engine.channel import READY, Channel
from aiograph._engine.discovery import mentions, plan_at, plans_in
from aiograph._engine.options import (
    POSITION_KEYS,
    RECURSION_LIMIT,
    SERVER_KEY,
    TASK_KEY,
    check_choice,
    checkpoint_of,
    merge_configs,
    parse_options,
    thread_of,
)
from aiograph._engine.payloads import result_of, timestamp
from aiograph._engine.plan import HasPlan, Plan, plan_of
from aiograph._engine.progress import Board
from aiograph._engine.provenance import key_history
from aiograph._engine.recorder import not_found, unanswered_in
from aiograph._engine.remote import Departing, Item, Report, Surroundings, dispatcher, run_items
from aiograph._engine.run import OUTSIDE, Observer, Run, select
from aiograph._engine.runner import execute, new_run
from aiograph._engine.snapshots import ThreadReader, shown_values, task_keys
from aiograph._engine.stream import RETRY, Stream, call_result, check_version, modes_of, with_interrupts
from aiograph._engine.waking import Wake, look, ringing
from aiograph._hints import Unresolved, fields_of, unwrap
from aiograph.checkpoint._records import Checkpoint, RunStatus
from aiograph.constants import START
from aiograph.errors import GraphBubbleUp, GraphInterrupt
from aiograph.types import Interrupt

# fmt: off
__all__ = [  # noqa: RUF022
    # Making a call, and checking one before it is queued.
    "GraphCall", "Board", "Channel", "READY", "RETRY", "as_completed",
    "check_choice", "check_version", "is_by_id", "is_for_a_person", "modes_of", "parse_options",
    # Configs.
    "POSITION_KEYS", "RECURSION_LIMIT", "SERVER_KEY", "TASK_KEY",
    "checkpoint_of", "merge_configs", "thread_of",
    # What a graph is made of.
    "Node", "Plan", "Unresolved", "builder_of", "fields_of",
    "mentions", "plan_at", "plan_of", "plans_in", "unwrap",
    # Showing what is stored.
    "ThreadReader", "key_history", "not_found", "result_of", "select", "shown_values", "task_keys",
    "timestamp", "unanswered_in", "with_interrupts",
    # Threads that a deadline or an event lets go on.
    "Wake", "look", "ringing",
    # Tasks in other processes.
    "Departing", "Item", "Report", "Surroundings", "dispatcher", "run_items",
]
# fmt: on


class GraphCall(Observer):
    """One call of a graph. Make it, then `invoke` or `stream` it once.

    Args:
        options: The keyword arguments of `ainvoke`.
        seen: For a call that was queued, the ids of the checkpoint and the questions that it met.
        wakes: For a call that only answers waits, the `epoch` of its `Wake`.
        board: The live view of the batch that it belongs to.
        on_step: Called as each step of the graph begins.
    """

    def __init__(
        self,
        graph: HasPlan,
        config: Mapping[str, Any] | None,
        options: Mapping[str, Any],
        *,
        seen: frozenset[str] | None = None,
        wakes: int | None = None,
        board: Board | None = None,
        on_step: Callable[[], None] | None = None,
    ) -> None:
        plan = plan_of(graph)
        checked = replace(parse_options(plan, dict(options)), seen=seen, wakes=wakes)
        self._run = new_run(plan, config, checked, OUTSIDE)
        self._run.observers += (self,) if board is None else (self, board)
        self._on_step, self.follows_input = on_step, on_step is not None
        self.took_input = False
        """True once a step of the graph's own nodes has begun."""

    async def invoke(self, input: Any, version: str = "v1") -> Any:
        await execute(self._run, input)
        return call_result(self._run, version)

    def stream(
        self,
        input: Any,
        modes: Any,
        *,
        subgraphs: bool,
        version: str = "v1",
        channel: Channel | None = None,
        lifecycle: bool = False,
    ) -> AsyncGenerator[Any, None]:
        """With `lifecycle`, a chunk of that mode tells when each subgraph starts and how it ends."""
        if lifecycle:
            self._run.observers += (_Lifecycle(self._run),)
        stream = Stream(self._run, modes, subgraphs=subgraphs, version=version, channel=channel)
        return consuming.read(lambda: stream, input)

    def step_started(self, run: Run) -> None:
        if run is self._run:
            self.took_input = self.took_input or run.tasks[0].node.name != START
            if self._on_step is not None:
                self._on_step()

    def run_finished(self, run: Run, error: BaseException | None) -> None:
        if run is self._run:  # Without these cycles, its state is freed at once.
            run.observers, self._on_step = (), None

    @property
    def plan(self) -> Plan:
        return self._run.plan

    @property
    def status(self) -> RunStatus:
        """It stays "running" if the call raised before it had paused or finished."""
        return self._run.status

    @property
    def interrupts(self) -> Sequence[Interrupt[Any]]:
        return self._run.interrupts

    @property
    def checkpoint_id(self) -> str | None:
        """Where it stands in its thread."""
        recorder = self._run.recorder
        return None if recorder is None or recorder.checkpoint is None else recorder.checkpoint.id

    @property
    def stored_input(self) -> bool:
        """Whether the thread has its input. A failure after that is the program's, not the caller's."""
        log = self._run.shared.log
        return log is not None and log.has_stored

    def output(self) -> Any:
        return self._run.output()


class _Lifecycle(Observer):
    """It comes before the stream among the observers, so that a subgraph's start precedes its chunks."""

    def __init__(self, root: Run) -> None:
        self._root = root
        self._begun: set[Run] = set()

    def _put(self, run: Run, event: str, **details: Any) -> None:
        stream = self._root.stream
        assert isinstance(stream, Stream)
        stream.put(run, "lifecycle", {"event": event, "graph_name": run.plan.name, **details})

    def step_started(self, run: Run) -> None:
        """Not in `run_started`, where a subgraph does not have its namespace yet."""
        if run.caller is not None and run is not self._root and run not in self._begun:
            self._begun.add(run)
            name = run.caller.due.key.rpartition("|")[2]  # A tool call's is its tool, its id and a number.
            call = run.caller.owner and name.partition(":")[2].rpartition(":")[0]
            self._put(run, "started", **({"call": call} if call else {}))

    def run_resumed(self, run: Run) -> None:
        self.step_started(run)

    def checkpointed(self, run: Run, checkpoint: Checkpoint) -> None:
        self.step_started(run)

    def run_finished(self, run: Run, error: BaseException | None) -> None:
        if run not in self._begun:
            return
        self._begun.remove(run)
        if error is None or (isinstance(error, GraphBubbleUp) and not isinstance(error, GraphInterrupt)):
            self._put(run, "interrupted" if run.status == "paused" else "completed")
        elif isinstance(error, GraphInterrupt) or not isinstance(error, Exception):
            self._put(run, "interrupted")
        else:
            self._put(run, "failed", error=error)
