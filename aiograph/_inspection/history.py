"""Where a thread stands, its checkpoints, and one step in full: its tasks, its state and what is due."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from aiograph._facade import result_of, shown_values, task_keys, timestamp, unanswered_in
from aiograph._ids import split_early_key, task_id
from aiograph.checkpoint._reads import ThreadRows
from aiograph.checkpoint._records import Checkpoint, Saved, TaskRecord
from aiograph.checkpoint.base import BaseCheckpointSaver, ThreadInfo, threads_of


def describe_thread(info: ThreadInfo) -> dict[str, Any]:
    return {
        "thread_id": info.thread_id,
        "status": info.status,
        "graph": info.graph,
        "created_at": timestamp(info.created_at),
        "updated_at": timestamp(info.updated_at),
        "usage": info.usage,
        "error": info.error,
        "metadata": {key: value for key, value in info.metadata.items() if not key.startswith("__")},
    }


def describe_checkpoint(id: str, stored: Checkpoint | Any) -> dict[str, Any]:
    return {
        "checkpoint_id": id,
        "parent_id": stored.parent_id,
        "step": stored.step,
        "source": stored.source,
        "nodes": [*dict.fromkeys(stored.nodes)],
        "created_at": timestamp(stored.created_at),
    }


@dataclass(frozen=True)
class History:
    """The checkpoints of a thread's own graph, or of the subgraph in the namespace `ns`."""

    saver: BaseCheckpointSaver
    thread_id: str
    ns: str = ""

    async def page(
        self, limit: int | None = None, *, before: str | None = None, after: str | None = None
    ) -> list[dict[str, Any]]:
        """Newest first, with all branches. `before` and `after` are checkpoint ids."""

        def job(thread: ThreadRows) -> list[dict[str, Any]]:
            return [*islice(self._scan(thread, before, after), limit)]

        return await threads_of(self.saver).read_thread(self.thread_id, job, [])

    async def find_step(self, step: int) -> str | None:
        """The id of the last checkpoint with this number on the branch that leads to the newest."""

        def job(thread: ThreadRows) -> str | None:
            wanted = None
            for entry in self._scan(thread):
                if wanted in (None, entry["checkpoint_id"]):
                    if entry["step"] == step:
                        return str(entry["checkpoint_id"])
                    if (wanted := entry["parent_id"]) is None:
                        break
            return None

        return await threads_of(self.saver).read_thread(self.thread_id, job, None)

    def _scan(
        self, thread: ThreadRows, before: str | None = None, after: str | None = None
    ) -> Iterator[dict[str, Any]]:
        for found in thread.scan(self.ns, before, after):
            for row in found:
                yield describe_checkpoint(row.id, thread.body(row))

    async def load(self, checkpoint_id: str | None = None) -> Saved | None:
        """The checkpoint with this id, or the newest. Classes that the program lacks are placeholders."""
        return await threads_of(self.saver).load(self.thread_id, self.ns, checkpoint_id, lenient=True)


_SUBGRAPHS = 20
"""How many of a step's unfinished tasks are searched for a subgraph that is under way."""


def values_of(saved: Saved, *, so_far: bool = False) -> Any:
    """With `so_far`, the writes of an unfinished step's finished tasks are in, as for `get_state`."""
    values = saved.view if so_far and saved.view is not None else saved.checkpoint.values
    return shown_values(None, values, saved.checkpoint)


async def parent_of(history: History, saved: Saved) -> Saved | None:
    return None if saved.checkpoint.parent_id is None else await history.load(saved.checkpoint.parent_id)


async def describe_step(history: History, saved: Saved, parent: Saved | None) -> dict[str, Any]:
    checkpoint = saved.checkpoint
    # Under durability="exit" the parent is further back, and its tasks did not make this checkpoint.
    ran = parent is not None and checkpoint.source == "loop" and parent.checkpoint.step + 1 == checkpoint.step
    return {
        **describe_checkpoint(checkpoint.id, checkpoint),
        "checkpoint_ns": history.ns,
        "values": values_of(saved, so_far=saved.is_head),
        "tasks": [*_tasks(parent)] if parent is not None and ran else [],
        "next": await _due(history, saved),
        "joins": [
            {"node": target, "arrived": arrived, "waiting_for": [n for n in sources if n not in arrived]}
            for target, sources, arrived in checkpoint.joins
        ],
        "deferred": checkpoint.deferred,
    }


async def unfinished_paths(history: History, saved: Saved | None) -> list[list[str]]:
    """For each task that has yet to finish, at any depth, the names of the nodes that lead to it."""
    paths: dict[tuple[str, ...], None] = {}
    tasks = [task for task in await _due(history, saved) if task["status"] != "done"] if saved else []
    for task in tasks:
        paths[task["node"],] = None
    for task in islice((task for task in tasks if task["subgraph"]), _SUBGRAPHS):
        inner = replace(history, ns=task["subgraph"])
        for path in await unfinished_paths(inner, await inner.load()):
            paths[task["node"], *path] = None
    return [[*path] for path in paths]


async def _due(history: History, saved: Saved) -> list[dict[str, Any]]:
    tasks = [*_tasks(saved)]
    for task in islice((t for t in tasks if t["status"] == "pending" and not t["subgraph"]), _SUBGRAPHS):
        # A task notes its subgraph only when it ends.
        id = task_id(saved.checkpoint.origin or saved.checkpoint.id, task["key"])
        ns = f"{history.ns}|{task['node']}:{id}".removeprefix("" if history.ns else "|")
        task["subgraph"] = next(iter(await threads_of(history.saver).namespaces(history.thread_id, ns)), None)
    return tasks


def _tasks(saved: Saved) -> Iterator[dict[str, Any]]:
    """The tasks of the step after a checkpoint, and then the `@task`s and tools that they called."""
    nodes = {key: node for key, node, _ in task_keys(saved.checkpoint)}
    for key, node in nodes.items():
        record = saved.tasks.get(key) or TaskRecord(key, "pending")
        wrote = None if record.writes is None else result_of(record.writes, ())
        yield _task(record, node, wrote, record.result or {})
    for key, record in saved.tasks.items():
        if key not in nodes and split_early_key(key) is None:
            call = _task(record, key.rpartition("|")[2].rpartition(":")[0], record.result, {})
            yield {**call, "interrupts": []}  # Its caller asks them.


def _handler_failed(record: TaskRecord, notes: Mapping[str, Any]) -> bool:
    return record.status == "failed" and notes.get("failure") is not None


def _task(record: TaskRecord, node: str, result: Any, notes: Mapping[str, Any]) -> dict[str, Any]:
    timed, trace = record.started_at and record.finished_at, notes.get("traceback") or {}
    trace = trace if trace.get("error") == len(record.errors) - 1 else {}
    return {
        "key": record.key,
        "node": node,
        "status": record.status,
        "started_at": timestamp(record.started_at) if timed else None,
        "seconds": round(record.finished_at - record.started_at, 6) if timed else None,
        "result": result,
        "errors": record.errors,
        "traceback": trace.get("text"),
        "router_failed": trace.get("router", False),
        "handler": "ran" if "handler" in notes else "failed" if _handler_failed(record, notes) else None,
        "interrupts": unanswered_in(record),
        "subgraph": notes.get("subgraph"),
        "early": "early" in notes,
        "waited_for": notes.get("waited_for"),
        "limit_wait": round(notes.get("limit_wait", 0.0), 6),
    }
