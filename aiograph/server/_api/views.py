"""Runs and snapshots in the shapes that clients expect."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from aiograph._facade import timestamp
from aiograph._suggest import suggest
from aiograph.server._api.parsing import Object
from aiograph.server._ledger.runs import ServedRun
from aiograph.server._orders import Order
from aiograph.server._problems import Problem
from aiograph.server._protocol import PROTOCOL
from aiograph.server._site import Site
from aiograph.types import Command, PregelTask, StateSnapshot


def selected(view: Object, fields: Sequence[str] | None) -> Object:
    """The `fields` of `view`, or all of it. `values.key` is one key of the state."""
    if not fields:
        return view
    chosen: Object = {}
    for field in fields:
        name, dot, key = field.partition(".")
        if name not in view or (dot and name != "values"):
            raise Problem(422, f"select has the unknown field {field!r}. {suggest(field, view)}")
        if not dot:
            chosen[name] = view[name]
        elif name not in fields:
            values = view[name] if isinstance(view[name], dict) else {}
            chosen.setdefault(name, {}).update({key: values[key]} if key in values else {})
    return chosen


def run(row: ServedRun, site: Site) -> Object:
    assistant = site.assistants.get(row.graph_id)
    metadata = msgspec.json.decode(site.envelope.unwrap(row.metadata))
    return {
        "run_id": row.run_id,
        "thread_id": row.thread_id,
        "assistant_id": metadata.get("assistant_id", row.graph_id if assistant is None else assistant.id),
        "created_at": timestamp(row.created_at),
        "updated_at": timestamp(row.updated_at),
        "status": row.status,
        "metadata": metadata,
        "kwargs": arguments(Order.stored(site, row.place, row.graph_id, row.body)),
        "multitask_strategy": row.strategy,
        "cancel_reason": "requested" if row.status == "interrupted" else None,
    }


def arguments(order: Order | None) -> Object:
    """What a run was asked to do. What a handler of the server's own app passed is not for clients."""
    if order is None:
        return {}
    shown: Object = {
        "stream_mode": [mode for mode in order.modes if mode != PROTOCOL],
        "subgraphs": order.subgraphs,
    }
    if order.modes == [PROTOCOL]:
        shown["__protocol_stream_run"] = True  # The older `useStream` then reads the thread's state.
    if order.from_client:
        shown.update(order.options, config=order.config)
        shown["command" if isinstance(order.input, Command) else "input"] = order.input
    return shown


def checkpoint(config: Any) -> Object | None:
    if config is None:
        return None
    where = config["configurable"]
    return {
        "thread_id": where["thread_id"],
        "checkpoint_ns": where.get("checkpoint_ns", ""),
        "checkpoint_id": where.get("checkpoint_id"),
        "checkpoint_map": where.get("checkpoint_map"),
    }


def state(snapshot: StateSnapshot, site: Site) -> Object:
    return {
        "values": snapshot.values,
        "next": snapshot.next,
        "tasks": [_task(task, site) for task in snapshot.tasks],
        "interrupts": snapshot.interrupts,
        "metadata": snapshot.metadata or {},
        "created_at": snapshot.created_at,
        "checkpoint": checkpoint(snapshot.config),
        "parent_checkpoint": checkpoint(snapshot.parent_config),
    }


def _task(task: PregelTask, site: Site) -> Object:
    inner = task.state if isinstance(task.state, StateSnapshot) else None
    error = task.error
    if error is not None and not site.expose_errors:
        name = str(error).partition("(")[0]  # It is stored as a repr.
        error = name if name.isidentifier() else "Exception"
    return {
        "id": task.id,
        "name": task.name,
        "path": task.path,
        "error": error,
        "interrupts": task.interrupts,
        "checkpoint": checkpoint(task.state if inner is None else inner.config),
        "state": None if inner is None else state(inner, site),
        "result": task.result,
    }
