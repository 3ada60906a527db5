"""The routes of runs."""

from __future__ import annotations

import re
import time
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeAlias
from urllib.parse import quote

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from aiograph._facade import timestamp
from aiograph._json import encode
from aiograph.errors import CheckpointNotFoundError
from aiograph.server._api import starting, views
from aiograph.server._api.parsing import Fields, Limit, Object, Offset, checked
from aiograph.server._api.routing import ApiCall, Routes
from aiograph.server._api.starting import RunCreate
from aiograph.server._chunks import Mode
from aiograph.server._ledger import runs
from aiograph.server._ledger.runs import ServedRun
from aiograph.server._problems import Problem, check_id
from aiograph.server._responses import Json
from aiograph.server._runs import RunHandle
from aiograph.server._service import Service

routes = Routes()
_EVENTS = "text/event-stream"
_Action: TypeAlias = Literal["interrupt", "rollback"]


async def _start(
    call: ApiCall, thread_id: str | None, body: RunCreate, *, streamed: bool = False, background: bool = False
) -> RunHandle:
    key = call.request.headers.get("idempotency-key")
    return await starting.start(
        call.service, call.caller, thread_id, body, key=key, streamed=streamed, background=background
    )


def _links(row: ServedRun, rejoin: str | None = None) -> dict[str, str]:
    """Clients put their base URL before these, so they do not include where the app is mounted."""
    path = f"/threads/{quote(row.thread_id, safe='')}/runs/{row.run_id}"
    return {"Content-Location": path, **({} if rejoin is None else {"Location": f"{path}/{rejoin}"})}


class Namespaces(Fields):
    namespace: list[str] = msgspec.field(default_factory=list)
    """It has no effect: the client gets every namespace, and skips the others."""


@routes.add("POST", "/runs/stream", returns=_EVENTS)
@routes.add("POST", "/threads/{thread_id}/runs/stream", returns=_EVENTS)
async def stream_run(
    call: ApiCall, body: RunCreate, query: Namespaces, thread_id: str | None = None
) -> Response:
    """Start a run and stream its events."""
    handle = await _start(call, thread_id, body, streamed=True)
    return call.service.stream(
        handle,
        _links(handle.row, "stream"),
        cancel_on_disconnect=body.on_disconnect == "cancel",
        last_event_id=call.request.headers.get("last-event-id") if handle.row.request_key else None,
    )


@routes.add("POST", "/runs/wait")
@routes.add("POST", "/threads/{thread_id}/runs/wait")
async def wait_for_run(call: ApiCall, body: RunCreate, thread_id: str | None = None) -> Response:
    """Start a run and return its result."""
    handle = await _start(call, thread_id, body)
    cancel = body.on_disconnect == "cancel"
    return call.service.result(handle, _links(handle.row, "join"), cancel_on_disconnect=cancel)


@routes.add("POST", "/runs")
@routes.add("POST", "/threads/{thread_id}/runs")
async def create_run(call: ApiCall, body: RunCreate, thread_id: str | None = None) -> Response:
    """Start a run in the background."""
    handle = await _start(call, thread_id, body, background=True)
    return Json(views.run(handle.row, call.service.site), headers=_links(handle.row))


async def report_end(service: Service, row: ServedRun) -> bytes:
    """What a webhook gets: the run, with its result or its error."""
    view, handle = views.run(row, service.site), service.runs.handle(row)
    error, values = (await service.following.end(handle)).error, None
    if row.status == "success":
        with suppress(CheckpointNotFoundError):  # It has been pruned.
            [values] = [msgspec.Raw(part) async for part in service.following.result(handle)]
    return encode({**view, "values": values, "error": error, "webhook_sent_at": timestamp(time.time())})


class RunInBatch(RunCreate):
    thread_id: str | None = None


_Batch: TypeAlias = Annotated[tuple[Any, ...], msgspec.Meta(max_length=1000)]


@routes.add("POST", "/runs/batch")
async def create_runs(call: ApiCall, body: _Batch) -> list[Object]:
    """Start several runs in the background, in order. If one is refused, those before it go on."""
    wanted = [checked(_snake_case(each), RunInBatch, f"run {at}") for at, each in enumerate(body)]
    started: list[Object] = []
    for each in wanted:
        try:
            handle = await starting.start(call.service, call.caller, each.thread_id, each, background=True)
        except HTTPException as error:
            ids = ", ".join(run["run_id"] for run in started) or "none"
            error.detail = f"Run {len(started)} of the batch: {error.detail} Started before it: {ids}."
            raise
        started.append(views.run(handle.row, call.service.site))
    return started


def _snake_case(run: Any) -> Any:
    """In a batch, the JavaScript client leaves the fields as its caller named them."""
    if not isinstance(run, dict):
        return run
    named = {re.sub("[A-Z]", lambda found: f"_{found[0].lower()}", key): value for key, value in run.items()}
    return {key: value for key, value in named.items() if key != "signal"}


class RunsQuery(Fields):
    limit: Limit = 10
    offset: Offset = 0
    status: Literal["pending", "running", "success", "error", "interrupted", "timeout"] | None = None
    select: list[str] = msgspec.field(default_factory=list)


@routes.add("GET", "/threads/{thread_id}/runs")
async def list_runs(call: ApiCall, thread_id: str, query: RunsQuery) -> list[Object]:
    """A thread's runs, newest first."""
    site = call.service.site
    await call.service.threads.get(call.caller, thread_id, "search", {"metadata": {}})
    rows = await site.ledger.aread(runs.page, thread_id, query.status, query.limit, query.offset)
    return [views.selected(views.run(row, site), query.select) for row in rows]


@routes.add("GET", "/threads/{thread_id}/runs/{run_id}")
async def get_run(call: ApiCall, thread_id: str, run_id: str) -> Object:
    """A run and its status."""
    return views.run(await call.service.runs.get(call.caller, thread_id, run_id), call.service.site)


@routes.add("DELETE", "/threads/{thread_id}/runs/{run_id}", returns=None)
async def delete_run(call: ApiCall, thread_id: str, run_id: str) -> None:
    """Forget a finished run. Its checkpoints stay."""
    if (await call.service.runs.get(call.caller, thread_id, run_id, "delete")).place:
        raise Problem(409, f"Run {run_id} has not finished. Cancel it first.")
    await call.service.threads.last_runs.keep(thread_id)
    await call.service.site.ledger.awrite(runs.forget, [run_id])


class JoinQuery(Fields):
    cancel_on_disconnect: bool = False


class JoinStreamQuery(JoinQuery):
    stream_mode: list[Mode] = msgspec.field(default_factory=list)
    checkpoint_id: str | None = None
    """It has no effect: the client gets the whole run, and skips what it has."""
    namespace: list[str] = msgspec.field(default_factory=list)
    """It has no effect: the client gets every namespace, and skips the others."""


async def _joined(call: ApiCall, thread_id: str, run_id: str, query: JoinQuery) -> ServedRun:
    if query.cancel_on_disconnect:
        await call.service.runs.get(call.caller, thread_id, run_id, "update", {"action": "interrupt"})
    return await call.service.runs.get(call.caller, thread_id, run_id)


@routes.add("GET", "/threads/{thread_id}/runs/{run_id}/join")
async def join_run(call: ApiCall, thread_id: str, run_id: str, query: JoinQuery) -> Response:
    """Wait for a run, and return its result."""
    row = await _joined(call, thread_id, run_id, query)
    handle = call.service.runs.handle(row)
    return call.service.result(handle, _links(row, "join"), cancel_on_disconnect=query.cancel_on_disconnect)


@routes.add("GET", "/runs/{run_id}/stream", returns=_EVENTS)
@routes.add("GET", "/threads/{thread_id}/runs/{run_id}/stream", returns=_EVENTS)
async def join_stream(
    call: ApiCall, run_id: str, query: JoinStreamQuery, thread_id: str | None = None
) -> Response:
    """A run's events after `Last-Event-ID`, or all of them."""
    if thread_id is not None:
        row = await _joined(call, thread_id, run_id, query)
    else:
        found = await call.service.site.ledger.aread(runs.get, check_id("run_id", run_id))
        try:
            row = await _joined(call, run_id if found is None else found.thread_id, run_id, query)
        except Problem as problem:  # Without the id of a thread that may be another caller's.
            raise (
                Problem(404, f"There is no run {run_id!r}.") if problem.status_code == 404 else problem
            ) from None
    rejoin = "stream?stream_mode=" + ",".join(query.stream_mode) if query.stream_mode else "stream"
    return call.service.stream(
        call.service.runs.handle(row),
        _links(row, rejoin),
        cancel_on_disconnect=query.cancel_on_disconnect,
        last_event_id=call.request.headers.get("last-event-id"),
        modes=query.stream_mode,
    )


class CancelQuery(Fields):
    action: _Action = "interrupt"
    wait: bool = False
    reason: str | None = None
    """It has no effect."""


@routes.add("POST", "/threads/{thread_id}/runs/{run_id}/cancel", returns=None)
async def cancel_run(call: ApiCall, thread_id: str, run_id: str, query: CancelQuery) -> None:
    """Stop a run, and with `rollback` remove all that it stored. A finished run is left as it is."""
    row = await call.service.runs.get(call.caller, thread_id, run_id, "update", {"action": query.action})
    await _cancel(call, [row], query)


class CancelMany(Fields):
    thread_id: str | None = None
    run_ids: Annotated[list[str], msgspec.Meta(max_length=1000)] | None = None
    status: Literal["pending", "running", "all"] | None = None


@routes.add("POST", "/runs/cancel", returns=None)
async def cancel_runs(call: ApiCall, body: CancelMany, query: CancelQuery) -> None:
    """Stop the caller's unfinished runs that match all that is given."""
    if body.status is None and not body.run_ids:
        raise Problem(422, "Say which runs to cancel, with run_ids or status.")
    service, caller = call.service, call.caller
    if body.thread_id is not None:
        await service.threads.get(caller, body.thread_id, "update", {"action": query.action})
    rows = await service.site.ledger.aread(
        runs.unfinished, None if caller.rules else caller.name, body.thread_id, delayed=True
    )
    rows = [row for row in rows if body.status in (None, "all", row.status)]
    rows = [row for row in rows if not body.run_ids or row.run_id in body.run_ids]
    if caller.rules is not None and body.thread_id is None:
        allowed = set()
        for thread_id in {row.thread_id for row in rows}:
            with suppress(HTTPException):
                await service.threads.get(caller, thread_id, "update", {"action": query.action})
                allowed.add(thread_id)
        rows = [row for row in rows if row.thread_id in allowed]
    await _cancel(call, rows, query)


async def _cancel(call: ApiCall, rows: list[ServedRun], query: CancelQuery) -> None:
    await (call.service.cancel_and_wait if query.wait else call.service.runs.cancel)(rows, query.action)
