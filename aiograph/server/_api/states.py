"""The routes of a thread's state and history."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from aiograph._facade import SERVER_KEY
from aiograph._waiting import check_name
from aiograph.checkpoint._due import sending
from aiograph.checkpoint.base import threads_of
from aiograph.server._api import views
from aiograph.server._api.inputs import CheckpointRef, position
from aiograph.server._api.parsing import Fields, Limit, Object, checked
from aiograph.server._api.routing import ApiCall, Routes
from aiograph.server._ledger.threads import ServedThread
from aiograph.server._orders import Order
from aiograph.server._problems import Problem, refusal
from aiograph.types import RunnableConfig, StateUpdate

routes = Routes()


class StateQuery(Fields):
    subgraphs: bool = False
    select: list[str] = msgspec.field(default_factory=list)


class StateAt(StateQuery, kw_only=True):
    checkpoint: CheckpointRef


async def _state(call: ApiCall, thread_id: str, where: Object, asked: StateQuery) -> Object:
    row = await call.service.threads.get(call.caller, thread_id)
    snapshot = await call.service.threads.state(row, where, asked.subgraphs)
    return views.selected(views.state(snapshot, call.service.site), asked.select)


@routes.add("POST", "/threads/{thread_id}/state/checkpoint")
async def get_state_at(call: ApiCall, thread_id: str, body: StateAt) -> Object:
    """The state at a checkpoint, which may be a subgraph's."""
    return await _state(call, thread_id, position(body.checkpoint), body)


@routes.add("GET", "/threads/{thread_id}/state/{checkpoint_id}")
@routes.add("GET", "/threads/{thread_id}/state")
async def get_state(
    call: ApiCall, thread_id: str, query: StateQuery, checkpoint_id: str | None = None
) -> Object:
    """A thread's state."""
    return await _state(call, thread_id, position(None, checkpoint_id), query)


class StateEdit(Fields):
    values: Any = None
    as_node: str | None = None
    checkpoint: CheckpointRef | None = None
    checkpoint_id: str | None = None


@routes.add("POST", "/threads/{thread_id}/state")
async def update_state(call: ApiCall, thread_id: str, body: StateEdit) -> Object:
    """Write `values` through the reducers, as a new checkpoint."""
    row = await call.service.threads.get(call.caller, thread_id, "update", {"metadata": {}})
    where = position(body.checkpoint, body.checkpoint_id)
    config = await edit(call, row, where, [[StateUpdate(body.values, body.as_node)]], "values or as_node")
    made = views.checkpoint(config)
    return {"checkpoint": made, "configurable": made}  # The Python client reads one, JavaScript the other.


async def edit(
    call: ApiCall, row: ServedThread, where: Object, supersteps: Sequence[Sequence[StateUpdate]], field: str
) -> RunnableConfig:
    if row.status == "busy":
        raise Problem(409, f"Thread {row.thread_id!r} has an unfinished run. Wait for it, or cancel it.")
    assistant = call.service.threads.require_assistant(row)
    own = Order(None, []).given_by(call.caller).config_at(assistant, row.owner, row.thread_id)["configurable"]
    where = {**where, "thread_id": row.thread_id, SERVER_KEY: own[SERVER_KEY]}
    try:
        async with call.service.threads.graph(row, "threads.update") as graph:
            config = await graph.abulk_update_state({"configurable": where}, supersteps, on_busy="reject")
    except Exception as error:
        if (problem := refusal(error, field)) is None:
            raise
        raise problem from None
    await call.service.threads.note_edit(row, assistant)
    return config


class Event(Fields):
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=255)]
    value: Any = None
    key: Annotated[str, msgspec.Meta(min_length=1, max_length=255)] | None = None
    """An event with a name and a key that the thread has had counts once."""


@routes.add("POST", "/threads/{thread_id}/events")
async def send_event(call: ApiCall, thread_id: str, body: Event) -> Object:
    """Send an event to a thread. It is kept until a node takes it, and wakes a thread that waits for it."""
    value: Object = {"assistant_id": None, "metadata": {}, "kwargs": {"event": msgspec.structs.asdict(body)}}
    await call.service.threads.get(call.caller, thread_id, "create_run", value)
    stored = threads_of(call.service.site.saver)
    try:
        job = sending(stored.envelope, thread_id, None, check_name(body.name), body.value, body.key)
    except (ValueError, TypeError) as error:
        raise Problem(422, str(error)) from None
    is_new = await stored.write(job)
    call.service.due.nudge()
    return {"is_new": is_new}


class HistoryQuery(Fields):
    limit: Limit = 10
    before: str | None = None


class HistorySearch(Fields):
    limit: Limit = 10
    before: str | Object | None = None
    """A checkpoint's id, a checkpoint, or a config that holds one."""
    metadata: Object | None = None
    checkpoint: CheckpointRef | None = None
    select: list[str] | None = None


@routes.add("POST", "/threads/{thread_id}/history")
async def search_history(call: ApiCall, thread_id: str, body: HistorySearch) -> list[Object]:
    """A thread's states, newest first."""
    service = call.service
    row = await service.threads.get(call.caller, thread_id)
    if not row.graph_id and service.threads.assistant(row) is None:
        return []
    if isinstance(body.before, dict):
        before = position(checked(body.before.get("configurable", body.before), CheckpointRef, "before"))
    else:
        before = position(None, body.before)
    async with service.threads.graph(row) as graph:
        history = graph.aget_state_history(
            {"configurable": {**position(body.checkpoint), "thread_id": thread_id}},
            filter=body.metadata,
            before=before or None,
            limit=body.limit,
        )
        return [views.selected(views.state(state, service.site), body.select) async for state in history]


@routes.add("GET", "/threads/{thread_id}/history")
async def get_history(call: ApiCall, thread_id: str, query: HistoryQuery) -> list[Object]:
    """A thread's states, newest first."""
    return await search_history(call, thread_id, HistorySearch(limit=query.limit, before=query.before))
