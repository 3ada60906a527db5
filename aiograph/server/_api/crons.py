"""The routes of crons, and the run that each starts when its time has come."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Annotated, Literal

import msgspec
from starlette.exceptions import HTTPException

from aiograph import _clock
from aiograph._due import Item
from aiograph._facade import timestamp
from aiograph.checkpoint._records import new_id
from aiograph.server._access import Caller, User
from aiograph.server._api import starting
from aiograph.server._api.parsing import Fields, Limit, Object, Offset, checked
from aiograph.server._api.routing import ApiCall, Routes
from aiograph.server._api.starting import RunCreate, RunSettings
from aiograph.server._api.views import selected
from aiograph.server._crons import Cron, crons_among, crons_with, next_time, put_cron, remove_cron
from aiograph.server._problems import Problem, check_id, logger
from aiograph.server._service import Service
from aiograph.server._threads import contains

routes = Routes()


class CronCreate(RunSettings, kw_only=True):
    schedule: Annotated[str, msgspec.Meta(max_length=500)]
    timezone: Annotated[str, msgspec.Meta(max_length=100)] | None = None
    end_time: datetime | None = None
    enabled: bool = True
    on_run_completed: Literal["delete", "keep"] = "delete"
    """What becomes of the thread of each run, if the cron has none."""

    def run(self, thread_id: str | None) -> RunCreate:
        settings = {name: getattr(self, name) for name in RunSettings.__struct_fields__}
        return RunCreate(**settings, on_completion=None if thread_id else self.on_run_completed)

    def next_time(self) -> float | None:
        at, end = next_time(self.schedule, self.timezone, _clock.now()), self.end_time
        is_over = (
            at is not None and end is not None and at > end.replace(tzinfo=end.tzinfo or UTC).timestamp()
        )
        return at if self.enabled and not is_over else None


async def fire(service: Service, item: Item) -> Item:
    """Times that passed while no server ran make one run. Its key keeps two replicas from making two."""
    cron = Cron.of(item)
    wanted: CronCreate = checked(cron.request, CronCreate, "cron")
    user = None if cron.claims is None else User(cron.claims)
    caller = Caller(cron.owner, user, service.rules if user else None)
    try:
        key = f"cron-{cron.cron_id}-{cron.next_at}"
        await starting.start(
            service, caller, cron.thread_id, wanted.run(cron.thread_id), key=key, background=True
        )
    except HTTPException as refused:
        if refused.status_code == 503:
            return item._replace(at=_clock.now() + 1)
        logger.warning("Cron %s started no run: %s", cron.cron_id, refused.detail)
    cron.next_at = wanted.next_time()
    return cron.item()


def _view(cron: Cron) -> Object:
    request = cron.request
    return {
        "cron_id": cron.cron_id,
        "assistant_id": cron.assistant_id,
        "thread_id": cron.thread_id,
        "user_id": cron.owner or None,
        **{name: request[name] for name in ("schedule", "timezone", "end_time", "enabled")},
        "on_run_completed": None if cron.thread_id else request["on_run_completed"],
        "payload": {
            name: request[name] for name in RunSettings.__struct_fields__ if request[name] is not None
        },
        "metadata": cron.metadata,
        "next_run_date": None if cron.next_at is None else timestamp(cron.next_at),
        "created_at": timestamp(cron.created_at),
        "updated_at": timestamp(cron.updated_at),
        "now": timestamp(_clock.now()),
    }


async def _save(call: ApiCall, cron: Cron, wanted: CronCreate) -> Object:
    """A run that would be refused is refused now. Its runs are those of whoever saved it last."""
    service, caller = call.service, call.caller
    cron.next_at, cron.request = wanted.next_time(), msgspec.to_builtins(wanted)
    assistant, order, terms = await starting.prepare(
        service, caller, cron.thread_id, wanted.run(cron.thread_id)
    )
    thread = None if cron.thread_id is None else await service.threads.lookup(cron.thread_id)
    await service.runs.permit(assistant, order, terms, thread)
    if assistant.graph is not None:
        order.fit(assistant.graph)
    cron.assistant_id = (
        assistant.id if service.site.assistants.get(wanted.assistant_id) else wanted.assistant_id
    )
    cron.owner, cron.claims = caller.name, None if caller.user is None else caller.user.claims
    await put_cron(service.due, cron)
    return _view(cron)


@routes.add("POST", "/runs/crons")
@routes.add("POST", "/threads/{thread_id}/runs/crons")
async def create_cron(call: ApiCall, body: CronCreate, thread_id: str | None = None) -> Object:
    """Start a run at each time of a schedule."""
    now, cron_id, payload = _clock.now(), new_id(), msgspec.to_builtins(body)
    metadata = payload["metadata"] = body.metadata or {}
    value = {"cron_id": cron_id, "thread_id": thread_id, "user_id": call.caller.name, "payload": payload}
    value.update(schedule=body.schedule, end_time=body.end_time, metadata=metadata)
    await call.caller.scope("crons", "create", value)
    wanted = checked({**value["payload"], "metadata": value["metadata"]}, CronCreate, "body")
    thread_id = thread_id and check_id("thread_id", thread_id)
    return await _save(call, Cron(cron_id, "", None, thread_id, "", {}, now, now), wanted)


class CronFilter(Fields):
    assistant_id: str | None = None
    thread_id: str | None = None
    enabled: bool | None = None
    metadata: Object = msgspec.field(default_factory=dict)


class CronSearch(CronFilter):
    limit: Limit = 10
    offset: Offset = 0
    sort_by: Literal[
        "cron_id", "assistant_id", "thread_id", "created_at", "updated_at", "next_run_date", "end_time"
    ] = "created_at"
    sort_order: Literal["asc", "desc"] = "desc"
    select: list[str] | None = None


async def _matching(call: ApiCall, wanted: CronFilter) -> list[Object]:
    own = wanted.assistant_id and call.service.site.assistants.get(wanted.assistant_id)
    assistant_id = own.id if own else wanted.assistant_id
    asked = {"assistant_id": assistant_id, "thread_id": wanted.thread_id, "enabled": wanted.enabled}
    value = {**msgspec.structs.asdict(wanted), **asked}
    scope = await call.caller.scope("crons", "search", value)
    found = await crons_among(call.service.due, scope.owner, wanted.thread_id, assistant_id)
    views = (_view(cron) for cron in found if scope.admits(cron.owner, cron.metadata.copy))
    asked = {name: each for name, each in asked.items() if each is not None}
    return [view for view in views if contains(view, {**asked, "metadata": value["metadata"]})]


@routes.add("POST", "/runs/crons/search")
async def search_crons(call: ApiCall, body: CronSearch) -> list[Object]:
    """The caller's crons that match."""
    found = await _matching(call, body)
    found.sort(key=lambda view: view[body.sort_by] or "", reverse=body.sort_order == "desc")
    return [selected(view, body.select) for view in found[body.offset :][: body.limit]]


@routes.add("POST", "/runs/crons/count")
async def count_crons(call: ApiCall, body: CronFilter) -> int:
    """How many of the caller's crons match."""
    return len(await _matching(call, body))


async def _get(call: ApiCall, cron_id: str, action: str, value: Object) -> Cron:
    value["cron_id"] = cron_id
    scope = await call.caller.scope("crons", action, value)
    for cron in await crons_with(call.service.due, "cron_id", cron_id):
        if scope.admits(cron.owner, cron.metadata.copy):
            return cron
    raise Problem(404, f"There is no cron {cron_id!r}.")


@routes.add("GET", "/runs/crons/{cron_id}")
async def get_cron(call: ApiCall, cron_id: str) -> Object:
    """A cron, and the time of its next run."""
    return _view(await _get(call, cron_id, "read", {}))


@routes.add("PATCH", "/runs/crons/{cron_id}")
async def update_cron(call: ApiCall, cron_id: str, body: Object) -> Object:
    """Change the fields that are given. Metadata is merged, and an `end_time` of null is removed."""
    value: Object = {
        "payload": body,
        "schedule": body.get("schedule"),
        "metadata": body.get("metadata") or {},
    }
    if not isinstance(value["metadata"], dict):
        raise Problem(422, "metadata must be an object.")
    cron = await _get(call, cron_id, "update", value)
    changed = {**cron.request, **value["payload"], "metadata": {**cron.metadata, **value["metadata"]}}
    cron.updated_at = _clock.now()
    return await _save(call, cron, checked(changed, CronCreate, "body"))


@routes.add("DELETE", "/runs/crons/{cron_id}", returns=None)
async def delete_cron(call: ApiCall, cron_id: str) -> None:
    """Remove a cron. Its runs stay."""
    await remove_cron(call.service.due, await _get(call, cron_id, "delete", {}))
