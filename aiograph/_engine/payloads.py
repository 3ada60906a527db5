"""The shapes of the `updates`, `tasks`, `checkpoints` and `debug` chunks."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import fields
from datetime import UTC, datetime
from typing import Any

from aiograph._core.position import Write
from aiograph._engine.discovery import plans_in
from aiograph._engine.options import thread_of
from aiograph._engine.run import Run, Task
from aiograph.checkpoint._records import Checkpoint
from aiograph.types import Interrupt, RunnableConfig


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def position(thread_id: str, ns: str, checkpoint_id: str, parents: Any = None) -> RunnableConfig:
    """The config that names a checkpoint."""
    where: dict[str, Any] = {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}
    if parents:
        where["checkpoint_map"] = {**parents, ns: checkpoint_id}
    return {"configurable": where}


def metadata_of(checkpoint: Checkpoint) -> dict[str, Any]:
    stored = {key: value for key, value in checkpoint.metadata.items() if not str(key).startswith("__")}
    return {
        "parents": {},
        **stored,
        "source": checkpoint.source,
        "step": checkpoint.step,
        "nodes": [*checkpoint.nodes],
    }


def update_of(task: Task) -> Any:
    if task.owner is not None:
        return task.outcome.result
    keys = task.run.options.output_keys or task.run.plan.stream_keys
    writes = task.outcome.writes or ()
    if isinstance(keys, str):
        own = [value for key, value in writes if key == keys]
        return own if len(own) > 1 else next(iter(own), None)
    if task.run.options.output_keys:
        writes = [write for write in writes if write[0] in keys]
    update = dict(writes)
    return (update or None) if len(update) == len(writes) else [{key: value} for key, value in writes]


def result_of(writes: Sequence[Write], keys: str | tuple[str, ...]) -> Any:
    """A task's writes as one dict. A key that it wrote several times holds them under `$writes`."""
    grouped: dict[str, list[Any]] = {}
    for key, value in writes:
        grouped.setdefault(key, []).append(value)
    if isinstance(keys, str):
        return grouped.get(keys, [None])[-1]
    return {key: values[0] if len(values) == 1 else {"$writes": values} for key, values in grouped.items()}


def _question(question: Interrupt[Any]) -> dict[str, Any]:
    return {field.name: getattr(question, field.name) for field in fields(question)}


def task_start(task: Task) -> dict[str, Any]:
    input = task.input.copy() if type(task.input) is dict else task.input
    payload = {"id": task.id, "name": task.node.name, "input": input, "triggers": task.triggers}
    config = task.run.config
    metadata = {**config.get("metadata", {}), **(task.node.metadata or {})}
    metadata = {
        key: v for key, v in metadata.items() if key != "thread_id" and not key.startswith("langgraph_")
    }
    if config.get("tags"):
        metadata["tags"] = config["tags"]
    return {**payload, "metadata": metadata} if metadata else payload


def task_result(task: Task) -> dict[str, Any]:
    writes = task.outcome.writes if task.status == "done" else None
    return {
        "id": task.id,
        "name": task.name,
        "error": task.error if task.status == "failed" else None,
        "result": result_of(writes or (), task.run.plan.stream_keys)
        if task.owner is None
        else task.outcome.result,
        "interrupts": [*map(_question, task.unanswered)],
    }


def checkpoint(run: Run, saved: Checkpoint) -> dict[str, Any]:
    thread_id = thread_of(run.root.given)
    parents = {} if run.parent is None else run.parent.run.checkpoint_map()
    return {
        "config": position(thread_id, run.ns, saved.id, parents),
        "parent_config": saved.parent_id and position(thread_id, run.ns, saved.parent_id, parents),
        "values": run.output(run.plan.stream_keys),
        "metadata": {**run.root.given.get("metadata", {}), **metadata_of(saved), "parents": parents},
        "next": [task.node.name for task in run.tasks],
        "tasks": [
            {
                "id": task.id,
                "name": task.node.name,
                "interrupts": tuple(map(_question, task.outcome.questions)),
                "state": {"configurable": {"thread_id": thread_id, "checkpoint_ns": task.ns}}
                if plans_in(task.node.body.source)
                else None,
            }
            for task in run.tasks
        ],
    }


def debug(step: int, kind: str, payload: Any) -> dict[str, Any]:
    return {"step": step, "timestamp": timestamp(time.time()), "type": kind, "payload": payload}
