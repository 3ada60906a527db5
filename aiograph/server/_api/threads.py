"""The routes of threads."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Annotated, Any, Literal

import msgspec

from aiograph._facade import timestamp
from aiograph._json import encode
from aiograph.checkpoint._records import new_id
from aiograph.server._access import Scope
from aiograph.server._api import views
from aiograph.server._api.inputs import CommandFields
from aiograph.server._api.parsing import Fields, Limit, Object, Offset
from aiograph.server._api.routing import ApiCall, Routes
from aiograph.server._api.states import edit
from aiograph.server._expiry import Ttl
from aiograph.server._ledger.threads import Selection, ServedThread
from aiograph.server._problems import Problem, check_id
from aiograph.server._threads import Wanted
from aiograph.types import StateUpdate

routes = Routes()
_PATH = r"^[a-z_]+(\.[^.\[\]]+|\[-?[0-9]{1,9}\])*$"
_STEP = re.compile(r"\[(-?[0-9]+)\]|([^.\[\]]+)")


async def _view(
    call: ApiCall, row: ServedThread, *, with_state: bool = True, more: Collection[str] = ()
) -> Object:
    """The fields that cost another read are there only if `more` names them."""
    service = call.service
    view: Object = {
        "thread_id": row.thread_id,
        "created_at": timestamp(row.created_at),
        "updated_at": timestamp(row.updated_at),
        "state_updated_at": timestamp(row.state_updated_at or row.created_at),
        "metadata": service.threads.metadata(row),
        "status": row.status or "idle",
        "values": None,
        "interrupts": {},
    }
    if with_state and service.threads.assistant(row) is not None:
        state = await service.threads.state(row, {})
        view["values"] = None if state.created_at is None else state.values
        view["interrupts"] = {task.id: task.interrupts for task in state.tasks if task.interrupts}
    if "config" in more or "context" in more:
        given = views.arguments(await service.threads.last_order(row.thread_id))
        view.update(config=given.get("config", {}), context=given.get("context", {}))
    if "ttl" in more:
        ttl = await service.expiry.of(row)
        view["ttl"] = ttl and {
            "strategy": ttl.strategy,
            "ttl_minutes": ttl.ttl,
            "expires_at": timestamp(service.expiry.deadline(row, ttl)),
        }
    return view


class Update(Fields):
    values: Any = None
    as_node: str | None = None
    command: CommandFields | None = None

    def update(self) -> StateUpdate:
        return StateUpdate(self.values if self.command is None else self.command.command(), self.as_node)


class Superstep(Fields):
    updates: Annotated[list[Update], msgspec.Meta(min_length=1)]


class ThreadCreate(Fields):
    thread_id: str | None = None
    metadata: Object = msgspec.field(default_factory=dict)
    if_exists: Literal["raise", "do_nothing"] = "raise"
    supersteps: list[Superstep] | None = None
    ttl: Ttl | None = None


@routes.add("POST", "/threads")
async def create_thread(call: ApiCall, body: ThreadCreate) -> Object:
    """Create a thread, and with `supersteps` give it a history."""
    service = call.service
    thread_id = new_id() if body.thread_id is None else body.thread_id
    value: Object = {"thread_id": thread_id, "metadata": body.metadata, "if_exists": body.if_exists}
    scope = await call.caller.scope("threads", "create", value)
    named = body.metadata.get("graph_id")
    graph_id = "" if named is None else service.site.assistants.find(str(named)).name
    row = service.threads.new(call.caller.name, thread_id, value["metadata"], graph_id)
    if body.supersteps:
        service.threads.require_assistant(row)
    if (body.thread_id and await service.threads.lookup(row.thread_id)) or not await service.threads.add(row):
        existing = await service.threads.lookup(row.thread_id)
        if body.if_exists == "raise" or existing is None or not await _may_read(call, scope, existing):
            raise Problem(409, f"The thread_id {row.thread_id!r} is taken. Choose another, or leave it out.")
        return await _view(call, existing)
    if body.ttl is not None:
        await service.expiry.set(row.thread_id, body.ttl)
    if not body.supersteps:
        return await _view(call, row, with_state=False)
    steps = [[each.update() for each in step.updates] for step in body.supersteps]
    try:
        await edit(call, row, {}, steps, "supersteps")
    except Problem:
        await service.delete_thread(row.thread_id)
        raise
    return await _view(call, await service.threads.lookup(row.thread_id) or row)


async def _may_read(call: ApiCall, scope: Scope, row: ServedThread) -> bool:
    reading = await call.caller.scope("threads", "read", {"thread_id": row.thread_id})
    return call.service.threads.is_in(scope, row) and call.service.threads.is_in(reading, row)


class ThreadFilter(Fields):
    metadata: Object | None = None
    values: Object | None = None
    status: Literal["idle", "busy", "interrupted", "error"] | None = None


class ThreadSearch(ThreadFilter):
    ids: Annotated[list[str], msgspec.Meta(max_length=1000)] | None = None
    limit: Limit = 10
    offset: Offset = 0
    sort_by: Literal["thread_id", "status", "created_at", "updated_at", "state_updated_at"] = "created_at"
    sort_order: Literal["asc", "desc"] = "desc"
    select: list[str] | None = None
    extract: Annotated[
        dict[str, Annotated[str, msgspec.Meta(pattern=_PATH)]], msgspec.Meta(max_length=10)
    ] = msgspec.field(default_factory=dict)
    """Names for paths such as `values.messages[-1].content`."""


async def _wanted(call: ApiCall, body: ThreadFilter) -> Wanted:
    value = {**msgspec.structs.asdict(body), "metadata": body.metadata or {}, "values": body.values or {}}
    scope = await call.caller.scope("threads", "search", value)
    return Wanted(scope, value["metadata"], value["values"])


@routes.add("POST", "/threads/search")
async def search_threads(call: ApiCall, body: ThreadSearch) -> list[Object]:
    """The caller's threads that match."""
    ids, wanted = [check_id("ids", id) for id in body.ids or ()], await _wanted(call, body)
    selection = Selection(wanted.scope.owner, body.status, ids, body.sort_by, body.sort_order == "desc")
    asked = {
        _STEP.findall(path)[0][1]
        for path in [*(body.select or ()), *body.extract.values()]
        if path[:1].isalpha()
    }
    with_state, found = not body.select or not asked.isdisjoint(("values", "interrupts")), []
    for row in await call.service.threads.search(selection, wanted, body.limit, body.offset):
        view = await _view(call, row, with_state=with_state, more=asked)
        found.append(views.selected(view, body.select))
        if body.extract:
            plain = msgspec.json.decode(encode(view))
            found[-1]["extracted"] = {name: _at(plain, path) for name, path in body.extract.items()}
    return found


def _at(value: Any, path: str) -> Any:
    try:
        for index, key in _STEP.findall(path):
            value = value[key or int(index)] if not isinstance(value, str) else None
    except (LookupError, TypeError):
        return None
    return value


@routes.add("POST", "/threads/count")
async def count_threads(call: ApiCall, body: ThreadFilter) -> int:
    """How many of the caller's threads match."""
    wanted = await _wanted(call, body)
    return sum(
        [1 async for _ in call.service.threads.matching(Selection(wanted.scope.owner, body.status), wanted)]
    )


class Prune(Fields):
    thread_ids: Annotated[list[str], msgspec.Meta(max_length=1000)]
    strategy: Literal["delete", "keep_latest"] = "delete"


@routes.add("POST", "/threads/prune")
async def prune_threads(call: ApiCall, body: Prune) -> Object:
    """Delete threads, or all their checkpoints but the latest. Ids that name no thread are skipped."""
    rows = []
    for thread_id in dict.fromkeys(body.thread_ids):
        try:
            rows.append(await call.service.threads.get(call.caller, thread_id, "delete"))
        except Problem as problem:
            if problem.status_code != 404:
                raise
    for row in rows:
        if body.strategy == "delete":
            await delete_thread(call, row.thread_id)
        else:
            await call.service.site.saver.aprune([row.thread_id], keep_last=1)
    return {"pruned_count": len(rows)}


class ThreadQuery(Fields):
    include: list[Literal["ttl"]] = msgspec.field(default_factory=list)


@routes.add("GET", "/threads/{thread_id}")
async def get_thread(call: ApiCall, thread_id: str, query: ThreadQuery) -> Object:
    """A thread, with its state and its pending questions."""
    return await _view(call, await call.service.threads.get(call.caller, thread_id), more=query.include)


class ThreadPatch(Fields):
    metadata: Object = msgspec.field(default_factory=dict)
    ttl: Ttl | None = None


@routes.add("PATCH", "/threads/{thread_id}/state")
@routes.add("PATCH", "/threads/{thread_id}")
async def update_thread(call: ApiCall, thread_id: str, body: ThreadPatch) -> Object | None:
    """Merge `metadata` into the thread's."""
    value = {"metadata": body.metadata}
    row = await call.service.threads.get(call.caller, thread_id, "update", value)
    row = await call.service.threads.update(row, value["metadata"])
    if body.ttl is not None:
        await call.service.expiry.set(thread_id, body.ttl)
    return None if "return=minimal" in call.request.headers.get("prefer", "") else await _view(call, row)


@routes.add("DELETE", "/threads/{thread_id}", returns=None)
async def delete_thread(call: ApiCall, thread_id: str) -> None:
    """Cancel a thread's runs, and remove it with its history."""
    while True:  # Again, if a run has slipped in.
        await call.service.threads.get(call.caller, thread_id, "delete")
        if await call.service.delete_thread(thread_id):
            return


@routes.add("POST", "/threads/{thread_id}/copy")
async def copy_thread(call: ApiCall, thread_id: str) -> Object:
    """Copy a thread with its history to a new id."""
    service, saver = call.service, call.service.site.saver
    source, copy_id = await service.threads.get(call.caller, thread_id), new_id()
    value: Object = {"thread_id": copy_id, "metadata": service.threads.metadata(source), "if_exists": "raise"}
    await call.caller.scope("threads", "create", value)
    row = service.threads.new(call.caller.name, copy_id, value["metadata"], source.graph_id)
    await service.threads.add(row)  # First, so that the copy is never without its owner.
    if await saver.aget_thread(thread_id) is not None:
        await service.threads.last_runs.copy(thread_id, copy_id, call.caller)  # Before it can come due.
        await saver.acopy_thread(thread_id, copy_id)
    return await _view(call, await service.threads.lookup(copy_id) or row)
