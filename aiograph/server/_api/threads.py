"""The routes of threads."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from aiograph._facade import timestamp
from aiograph.checkpoint._records import new_id
from aiograph.server._api import views
from aiograph.server._api.parsing import Fields, Limit, Object, Offset
from aiograph.server._api.routing import ApiCall, Routes
from aiograph.server._api.states import edit
from aiograph.server._ledger import runs, threads
from aiograph.server._ledger.threads import Selection, ServedThread
from aiograph.server._problems import Problem, check_id
from aiograph.types import StateUpdate

routes = Routes()


async def _view(call: ApiCall, row: ServedThread, *, with_state: bool = True) -> Object:
    service = call.service
    view: Object = {
        "thread_id": row.thread_id,
        "created_at": timestamp(row.created_at),
        "updated_at": timestamp(row.updated_at),
        "metadata": service.threads.metadata(row),
        "status": row.status or "idle",
        "values": None,
        "interrupts": {},
    }
    if with_state and service.threads.assistant(row) is not None:
        state = await service.threads.state(row, {})
        view["values"] = None if state.created_at is None else state.values
        view["interrupts"] = {task.id: task.interrupts for task in state.tasks if task.interrupts}
    return view


class Update(Fields):
    values: Any = None
    as_node: str | None = None
    command: None = None


class Superstep(Fields):
    updates: Annotated[list[Update], msgspec.Meta(min_length=1)]


class ThreadCreate(Fields):
    unserved: ClassVar = ("ttl",)

    thread_id: str | None = None
    metadata: Object = msgspec.field(default_factory=dict)
    if_exists: Literal["raise", "do_nothing"] = "raise"
    supersteps: list[Superstep] | None = None


@routes.add("POST", "/threads")
async def create_thread(call: ApiCall, body: ThreadCreate) -> Object:
    """Create a thread, and with `supersteps` give it a history."""
    service = call.service
    named = body.metadata.get("graph_id")
    graph_id = "" if named is None else service.site.assistants.find(str(named)).name
    row = service.threads.new(
        call.owner, new_id() if body.thread_id is None else body.thread_id, body.metadata, graph_id
    )
    if body.supersteps:
        service.threads.require_assistant(row)
    if (body.thread_id and await service.threads.lookup(row.thread_id)) or not await service.threads.add(row):
        existing = await service.threads.lookup(row.thread_id)
        if body.if_exists == "raise" or existing is None or existing.owner != call.owner:
            raise Problem(409, f"The thread_id {row.thread_id!r} is taken. Choose another, or leave it out.")
        return await _view(call, existing)
    if not body.supersteps:
        return await _view(call, row, with_state=False)
    steps = [[StateUpdate(each.values, each.as_node) for each in step.updates] for step in body.supersteps]
    try:
        await edit(call, row, {}, steps, "supersteps")
    except Problem:
        await service.site.ledger.awrite(threads.remove, row.thread_id)
        raise
    return await _view(call, await service.threads.get(call.owner, row.thread_id))


class ThreadFilter(Fields):
    metadata: Object | None = None
    values: Object | None = None
    status: Literal["idle", "busy", "interrupted", "error"] | None = None


class ThreadSearch(ThreadFilter):
    unserved: ClassVar = ("extract",)

    ids: Annotated[list[str], msgspec.Meta(max_length=1000)] | None = None
    limit: Limit = 10
    offset: Offset = 0
    sort_by: Literal["thread_id", "status", "created_at", "updated_at"] = "created_at"
    sort_order: Literal["asc", "desc"] = "desc"
    select: list[str] | None = None


@routes.add("POST", "/threads/search")
async def search_threads(call: ApiCall, body: ThreadSearch) -> list[Object]:
    """The caller's threads that match."""
    ids = [check_id("ids", id) for id in body.ids or ()]
    selection = Selection(call.owner, body.status, ids, body.sort_by, body.sort_order == "desc")
    rows = await call.service.threads.search(selection, body.metadata, body.values, body.limit, body.offset)
    with_state = not body.select or any(name.startswith(("values", "interrupts")) for name in body.select)
    return [views.selected(await _view(call, row, with_state=with_state), body.select) for row in rows]


@routes.add("POST", "/threads/count")
async def count_threads(call: ApiCall, body: ThreadFilter) -> int:
    """How many of the caller's threads match."""
    return await call.service.threads.count(Selection(call.owner, body.status), body.metadata, body.values)


@routes.add("GET", "/threads/{thread_id}")
async def get_thread(call: ApiCall, thread_id: str) -> Object:
    """A thread, with its state and its pending questions."""
    return await _view(call, await call.service.threads.get(call.owner, thread_id))


class ThreadPatch(Fields):
    unserved: ClassVar = ("ttl",)

    metadata: Object = msgspec.field(default_factory=dict)


@routes.add("PATCH", "/threads/{thread_id}")
async def update_thread(call: ApiCall, thread_id: str, body: ThreadPatch) -> Object | None:
    """Merge `metadata` into the thread's."""
    row = await call.service.threads.get(call.owner, thread_id)
    row = await call.service.threads.update(row, body.metadata)
    return None if "return=minimal" in call.request.headers.get("prefer", "") else await _view(call, row)


@routes.add("DELETE", "/threads/{thread_id}", returns=None)
async def delete_thread(call: ApiCall, thread_id: str) -> None:
    """Cancel a thread's runs, and remove it with its history."""
    service, ledger = call.service, call.service.site.ledger
    while True:  # Again, if a run has slipped in.
        await service.threads.get(call.owner, thread_id)
        await service.cancel_and_wait(await ledger.aread(runs.unfinished, call.owner, thread_id), "interrupt")
        await service.site.saver.adelete_thread(thread_id)
        if await ledger.awrite(threads.remove, thread_id):
            return


@routes.add("POST", "/threads/{thread_id}/copy")
async def copy_thread(call: ApiCall, thread_id: str) -> Object:
    """Copy a thread with its history to a new id."""
    service, saver = call.service, call.service.site.saver
    source = await service.threads.get(call.owner, thread_id)
    row = service.threads.new(call.owner, new_id(), service.threads.metadata(source), source.graph_id)
    await service.threads.add(row)  # First, so that the copy is never without its owner.
    if await saver.aget_thread(thread_id) is not None:
        await saver.acopy_thread(thread_id, row.thread_id)
    return await _view(call, await service.threads.get(call.owner, row.thread_id))
