"""Moving in: the threads that LangGraph stored, as this engine would have stored them.

LangGraph keeps what is due in channels of the state (`branch:to:node`, `join:a+b:c`, `__pregel_tasks`).
Here they become a checkpoint's own fields. Task ids differ, so subgraph namespaces and question ids, which
derive from them, are given anew.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from datetime import datetime
from importlib import import_module
from typing import Any

from aiograph._ids import question_id, task_id
from aiograph._waits import in_thread, run_blocking
from aiograph.checkpoint._langgraph_file import DELTA_COUNTS, LangGraphFile, Point
from aiograph.checkpoint._langgraph_saver import LangGraphSaver, is_langgraph_saver
from aiograph.checkpoint._records import (
    UNREDUCED,
    Checkpoint,
    CheckpointEntry,
    RunStatus,
    TaskEntry,
    TaskRecord,
    new_id,
)
from aiograph.checkpoint._stored import StoredThreads
from aiograph.constants import INTERRUPT, START
from aiograph.errors import FormatVersionError
from aiograph.types import Interrupt, Overwrite, Send

_BRANCH = "branch:to:"
_SENDS = "__pregel_tasks"
_OWN_METADATA = (
    "source",
    "step",
    "parents",
    "writes",
    "run_id",
    "thread_id",
    "checkpoint_id",
    "checkpoint_ns",
    DELTA_COUNTS,
)


async def import_threads(
    threads: StoredThreads, source: object, thread_ids: Sequence[object] | None
) -> list[str]:
    if isinstance(thread_ids, str):
        raise TypeError(f"thread_ids takes a list, such as [{thread_ids!r}].")
    saver = LangGraphSaver(source) if is_langgraph_saver(source) else None

    async def import_all() -> list[str]:
        with ExitStack() as stack:
            file = saver or _open(source, stack)
            wanted = file.thread_ids() if thread_ids is None else [str(id) for id in thread_ids]
            if missing := [id for id in wanted if file.last_metadata(id) is None]:
                raise ValueError(f"There is no thread {min(missing)!r} in {file.name}.")
            return [id for id in wanted if await _import_thread(threads, file, id)]

    return await in_thread(lambda: run_blocking(import_all()))


def _open(source: object, stack: ExitStack) -> LangGraphFile | LangGraphSaver:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"Import from a path, a postgresql:// URL or a saver of LangGraph's, not {source!r:.80}."
        )
    if not os.fspath(source).startswith(("postgresql://", "postgres://")):
        return stack.enter_context(closing(LangGraphFile(source)))
    try:
        theirs = import_module("langgraph.checkpoint.postgres").PostgresSaver
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Importing needs its saver. Run: pip install langgraph-checkpoint-postgres"
        ) from error
    if not is_langgraph_saver(saver := stack.enter_context(theirs.from_conn_string(source))):
        raise RuntimeError("Import in a program that does not call aiograph.compat.install().")
    return LangGraphSaver(saver)


async def _import_thread(
    threads: StoredThreads, file: LangGraphFile | LangGraphSaver, thread_id: str
) -> bool:
    metadata = {k: v for k, v in (file.last_metadata(thread_id) or {}).items() if k not in _OWN_METADATA}
    log = await threads.claim(thread_id, run_id=new_id(), metadata=metadata)
    try:
        if log.is_new:
            thread = Converter(lambda ns, own, entry: log.journal(ns, None, own).append(entry, wake=False))
            for point in file.points(thread_id):
                thread.add(point)
            status, error, questions = thread.finish()
            await log.close(status, error=error, interrupts=questions)
        return log.is_new
    except BaseException as failure:
        failure.add_note(f"While importing thread {thread_id!r} from {file.name}. Nothing of it was stored.")
        log.discard(failure)
        raise
    finally:
        await log.close(None)


def _is_entrypoint(point: Point) -> bool:
    """In a graph the input is read by the node `START`, and in an entrypoint by the function itself."""
    ran = any(id.strip("0-") for id in point.writes)  # The id of zeros is the caller's.
    if not ran or point.metadata.get("source") != "input":
        return False
    names = {name for writes in point.writes.values() for name, _ in writes}
    return point.derive_id(START, None) not in point.writes and not any(n.startswith(_BRANCH) for n in names)


def _writes_through(point: Point, key: str, earlier: list[Any]) -> list[Any]:
    """All that makes up the value of `key`, once the step after `point` has run."""
    values = point.checkpoint["channel_values"]
    later = [value for writes in point.writes.values() for name, value in writes if name == key]
    return [*([Overwrite(values[key])] if values.get(key) is not None else earlier), *later]


@dataclass
class _Task:
    ns: str
    checkpoint_id: str
    id: str
    record: TaskRecord
    caller: _Task | None
    asked: list[Interrupt[Any]]
    """With LangGraph's ids."""
    answered: int
    inner: list[_Task] = field(default_factory=list)


class Converter:
    """Takes a thread's points, oldest first, and gives `store` each entry with its namespace and metadata."""

    def __init__(
        self, store: Callable[[str, dict[str, Any] | None, CheckpointEntry | TaskEntry], None]
    ) -> None:
        self._store = store
        self._tasks: dict[str, _Task] = {}
        """By LangGraph's id."""
        self._heads: dict[str, Checkpoint] = {}
        self._keys: dict[str, list[str]] = {}
        self._new_ids: dict[str, str] = {}
        self._last: dict[str, Point] = {}
        """By LangGraph's namespace."""
        self._deltas: dict[str, dict[str, list[Any]]] = {}
        """For each checkpoint, the writes that make up each `DeltaChannel` of its children."""

    def add(self, point: Point) -> None:
        ns, caller = self._place(point)
        checkpoint = self._checkpoint(point)
        if writes := self._unreduced(point):
            checkpoint.values[UNREDUCED] = writes
        metadata = {key: value for key, value in point.metadata.items() if key not in _OWN_METADATA}
        if ns:
            metadata["parents"] = {
                self._rename(at): id for at, id in point.metadata.get("parents", {}).items()
            }
            if caller is not None and ":" not in ns:
                metadata["caller"] = f"{caller.id}.0"
        created_at = datetime.fromisoformat(point.checkpoint["ts"]).timestamp()
        self._store(ns, metadata, CheckpointEntry(checkpoint, created_at=created_at))
        self._heads[ns] = checkpoint
        keys = [*checkpoint.due, *(f"{send.node}:{index}" for index, send in enumerate(checkpoint.sends))]
        self._keys[point.id] = keys
        for key, theirs in point.task_ids(checkpoint.due, checkpoint.sends).items():
            self._add_task(ns, point, key, theirs, caller)

    def _unreduced(self, point: Point) -> dict[str, list[Any]]:
        """The writes that make up its `DeltaChannel`s. Only the graph has the reducers for them."""
        known, last = self._deltas.get(point.parent_id or "", {}), self._last.get(point.ns)
        writes: dict[str, list[Any]] = {}
        for key in point.delta_keys:
            if key in known or point.parent_id is None:
                writes[key] = known.get(key, [])
            elif last is not None and last.id == point.parent_id:
                writes[key] = _writes_through(last, key, [])
            else:
                raise FormatVersionError(
                    f"The earlier writes to the DeltaChannel {key!r} cannot be found. Leave the thread out "
                    "with thread_ids=, and pass its state to update_state instead."
                )
        self._deltas[point.id] = {
            key: _writes_through(point, key, writes.get(key, [])) for key in {*known, *writes}
        }
        self._last[point.ns] = point
        return {key: some for key, some in writes.items() if some}

    def _checkpoint(self, point: Point) -> Checkpoint:
        if _is_entrypoint(point):
            raise FormatVersionError(
                "The thread belongs to an @entrypoint, and the file does not say which task gave which "
                "result. Finish it in LangGraph, and leave it out with thread_ids=."
            )
        source = point.metadata.get("source", "loop")
        checkpoint = Checkpoint(point.id, point.parent_id, point.metadata.get("step", 0), source, {})
        due: list[str] = []
        deferred: list[str] = []
        joins, sends = [], list(point.checkpoint.get("pending_sends") or ())
        for name, value in point.checkpoint["channel_values"].items():
            if name == START:
                sends.insert(0, Send(START, value))
            elif name == _SENDS:
                sends += value
            elif name.startswith(_BRANCH):  # A deferred node's holds whether it is released yet.
                waits = isinstance(value, list | tuple) and not value[-1]
                (deferred if waits else due).append(name.removeprefix(_BRANCH))
            elif name.startswith("join:"):
                sources, _, target = name.removeprefix("join:").rpartition(":")
                arrived, released = value if isinstance(value, list | tuple) else (value, True)
                if set(arrived) == set(sources.split("+")):
                    (due if released else deferred).append(target)
                elif arrived:
                    joins.append((target, sorted(sources.split("+")), sorted(arrived)))
            else:
                checkpoint.values[name] = value
        checkpoint.due, checkpoint.deferred = sorted(set(due)), sorted(set(deferred))
        checkpoint.joins, checkpoint.sends = joins, sends
        if source == "loop":
            ran = self._keys.get(point.parent_id or "", ())
            checkpoint.nodes = [*dict.fromkeys(key.partition(":")[0] for key in ran)]
        return checkpoint

    def _add_task(self, ns: str, point: Point, key: str, theirs: str, caller: _Task | None) -> None:
        record = TaskRecord(key, "pending")
        task = self._tasks[theirs] = _Task(ns, point.id, task_id(point.id, key), record, caller, [], 0)
        if caller is not None:
            caller.inner.append(task)
        writes: list[tuple[str, Any]] = []
        goto: list[str | Send] = []
        for name, value in point.writes.get(theirs, ()):
            if name == INTERRUPT:
                task.asked = list(value) if isinstance(value, list | tuple) else [value]
            elif name == "__error__":
                record.errors = [value if isinstance(value, str) else repr(value)]
            elif name == "__resume__":
                task.answered = len(value)
                answers = {question_id(task.id, index): answer for index, answer in enumerate(value)}
                self._keep_answers(task, answers)
            elif name != "__error_source_node__":
                record.status = "done"
                if name == _SENDS or name.startswith(_BRANCH):
                    goto.append(value if name == _SENDS else name.removeprefix(_BRANCH))
                elif not name.startswith("join:") and name != "__no_writes__":
                    writes.append((name, value))
        if record.status == "done":  # Stored now, so that a long thread's writes are not all kept in memory.
            self._store(ns, None, TaskEntry(point.id, TaskRecord(key, "done", writes, goto)))
        elif task.asked or record.errors:
            record.status = "failed" if record.errors else "interrupted"

    def _keep_answers(self, task: _Task, answers: dict[str, Any]) -> None:
        top = task
        while top.caller is not None:
            top = top.caller
        top.record.answers = {**(top.record.answers or {}), **answers}

    def _place(self, point: Point) -> tuple[str, _Task | None]:
        """The namespace here, and the task that called the graph."""
        if not point.ns:
            return "", None
        parts = point.ns.split("|")
        ids = [part.partition(":")[2] for part in parts if ":" in part]
        caller = self._tasks.get(ids[-1]) if ids else None
        if not ids:  # A subgraph with a memory of its own: its caller is the task of its name at its parent.
            parents = point.metadata.get("parents", {})
            at = parents[max(parents, key=len)] if parents else None
            node = next(part for part in reversed(parts) if not part.isdigit())
            tasks = reversed(self._tasks.values())
            caller = next(
                (t for t in tasks if t.checkpoint_id == at and t.record.key.split(":")[0] == node), None
            )
        ns = self._rename(point.ns)
        if caller is not None and caller.record.result is None:
            caller.record.result = {"subgraph": ns}
        return ns, caller

    def _rename(self, ns: str) -> str:
        parts = [part.partition(":") for part in ns.split("|")]
        return "|".join(
            f"{name}:{self._tasks[id].id}" if id in self._tasks else name + colon + id
            for name, colon, id in parts
        )

    def finish(self) -> tuple[RunStatus, str | None, list[Interrupt[Any]]]:
        """Store the tasks that had not finished, the innermost first: that is where a question is asked."""
        for task in reversed(self._tasks.values()):
            if task.record.status == "done":
                continue
            for index, question in enumerate(task.asked):
                if not any(question.id == q.id for inner in task.inner for q in inner.asked):
                    self._new_ids[question.id] = question_id(task.id, task.answered + index)
            task.record.interrupts = [
                Interrupt(q.value, self._new_ids.get(q.id, q.id), response_schema=q.response_schema)
                for q in task.asked
            ]
            if task.record.status == "pending" and task.inner:  # It stands at a breakpoint inside.
                task.record.status = "interrupted"
            if task.record.status != "pending" or task.record.answers:
                self._store(task.ns, None, TaskEntry(task.checkpoint_id, task.record))
        head = self._heads[""]
        records = [task.record for task in self._tasks.values() if task.checkpoint_id == head.id]
        if failed := [record for record in records if record.status == "failed"]:
            return "failed", failed[0].errors[-1], []
        return "paused" if records else "done", None, [q for record in records for q in record.interrupts]
