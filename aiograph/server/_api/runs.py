"""The routes of runs."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, TypeAlias
from urllib.parse import quote

import msgspec
from starlette.responses import Response

from aiograph._facade import plan_of
from aiograph.constants import START
from aiograph.server._api import inputs, views
from aiograph.server._api.parsing import Fields, Limit, Object, Offset
from aiograph.server._api.routing import ApiCall, Routes
from aiograph.server._chunks import Mode
from aiograph.server._ledger import runs
from aiograph.server._ledger.runs import ServedRun
from aiograph.server._orders import Order
from aiograph.server._problems import Problem
from aiograph.server._responses import Json
from aiograph.server._runs import RunHandle, Strategy, Terms
from aiograph.types import Durability

routes = Routes()
_EVENTS = "text/event-stream"
_Action: TypeAlias = Literal["interrupt", "rollback"]


class RunCreate(Fields):
    unserved: ClassVar = ("webhook", "after_seconds", "feedback_keys", "langsmith_tracer")

    assistant_id: str
    input: Any = None
    command: inputs.CommandFields | None = None
    config: inputs.ConfigFields | None = None
    context: Object | None = None
    metadata: Object | None = None
    checkpoint: inputs.CheckpointRef | None = None
    checkpoint_id: str | None = None
    interrupt_before: Literal["*"] | list[str] | None = None
    interrupt_after: Literal["*"] | list[str] | None = None
    stream_mode: Mode | list[Mode] = "values"
    stream_subgraphs: bool = False
    stream_resumable: bool = True
    """Every stream can be resumed."""
    strict_resume: bool = True
    """Every answer is checked."""
    durability: Durability | None = None
    checkpoint_during: bool | None = None
    multitask_strategy: Strategy = "enqueue"
    if_not_exists: Literal["create", "reject"] = "reject"
    on_disconnect: Literal["cancel", "continue"] = "continue"
    on_completion: Literal["delete", "keep"] | None = None


async def _start(
    call: ApiCall, thread_id: str | None, body: RunCreate, *, streamed: bool = False, background: bool = False
) -> RunHandle:
    assistant = call.service.site.assistants.find(body.assistant_id)
    plan = plan_of(assistant.graph)
    if body.command is not None and body.input is not None:
        raise Problem(422, "Give input or command, not both. A command can carry an update.")
    keyed = plan.entry.name == START and not plan.schema.is_root
    if keyed and not isinstance(body.input, dict | None):
        raise Problem(
            422, f"input must be an object with keys of the state: {', '.join(sorted(plan.input_keys))}."
        )
    if thread_id is not None and body.on_completion == "delete":
        raise Problem(422, "on_completion 'delete' is for a run without a thread. Delete the thread instead.")
    config = inputs.client_config(body.config, body.metadata, assistant.graph, thread_id)
    options = {
        "context": inputs.client_context(body.context, config, assistant.graph),
        "interrupt_before": body.interrupt_before,
        "interrupt_after": body.interrupt_after,
        "durability": body.durability or ("exit" if body.checkpoint_during is False else None),
    }
    order = Order(
        body.input if body.command is None else body.command.command(),
        [body.stream_mode] if isinstance(body.stream_mode, str) else [*body.stream_mode],
        body.stream_subgraphs,
        config,
        {name: value for name, value in options.items() if value is not None},
        inputs.position(body.checkpoint, body.checkpoint_id) if body.checkpoint or body.checkpoint_id else {},
        discard=thread_id is None and body.on_completion != "keep",
    )
    terms = Terms(
        owner=call.owner,
        thread_id=thread_id,
        create_thread=body.if_not_exists == "create",
        strategy=body.multitask_strategy,
        request_key=call.request.headers.get("idempotency-key"),
        streamed=streamed,
        background=background,
    )
    return await call.service.runs.start(assistant, order, terms)


def _links(row: ServedRun, rejoin: str | None = None) -> dict[str, str]:
    """Clients put their base URL before these, so they do not include where the app is mounted."""
    path = f"/threads/{quote(row.thread_id, safe='')}/runs/{row.run_id}"
    return {"Content-Location": path, **({} if rejoin is None else {"Location": f"{path}/{rejoin}"})}


@routes.add("POST", "/runs/stream", returns=_EVENTS)
@routes.add("POST", "/threads/{thread_id}/runs/stream", returns=_EVENTS)
async def stream_run(call: ApiCall, body: RunCreate, thread_id: str | None = None) -> Response:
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


class RunsQuery(Fields):
    limit: Limit = 10
    offset: Offset = 0
    status: Literal["pending", "running", "success", "error", "interrupted", "timeout"] | None = None
    select: list[str] = msgspec.field(default_factory=list)


@routes.add("GET", "/threads/{thread_id}/runs")
async def list_runs(call: ApiCall, thread_id: str, query: RunsQuery) -> list[Object]:
    """A thread's runs, newest first."""
    site = call.service.site
    await call.service.threads.get(call.owner, thread_id)
    rows = await site.ledger.aread(runs.page, thread_id, query.status, query.limit, query.offset)
    return [views.selected(views.run(row, site), query.select) for row in rows]


@routes.add("GET", "/threads/{thread_id}/runs/{run_id}")
async def get_run(call: ApiCall, thread_id: str, run_id: str) -> Object:
    """A run and its status."""
    return views.run(await call.service.runs.get(call.owner, thread_id, run_id), call.service.site)


@routes.add("DELETE", "/threads/{thread_id}/runs/{run_id}", returns=None)
async def delete_run(call: ApiCall, thread_id: str, run_id: str) -> None:
    """Forget a finished run. Its checkpoints stay."""
    if (await call.service.runs.get(call.owner, thread_id, run_id)).place:
        raise Problem(409, f"Run {run_id} has not finished. Cancel it first.")
    await call.service.site.ledger.awrite(runs.forget, [run_id])


class JoinQuery(Fields):
    cancel_on_disconnect: bool = False


class JoinStreamQuery(JoinQuery):
    stream_mode: list[Mode] = msgspec.field(default_factory=list)


@routes.add("GET", "/threads/{thread_id}/runs/{run_id}/join")
async def join_run(call: ApiCall, thread_id: str, run_id: str, query: JoinQuery) -> Response:
    """Wait for a run, and return its result."""
    row = await call.service.runs.get(call.owner, thread_id, run_id)
    handle = call.service.runs.handle(row)
    return call.service.result(handle, _links(row, "join"), cancel_on_disconnect=query.cancel_on_disconnect)


@routes.add("GET", "/threads/{thread_id}/runs/{run_id}/stream", returns=_EVENTS)
async def join_stream(call: ApiCall, thread_id: str, run_id: str, query: JoinStreamQuery) -> Response:
    """A run's events after `Last-Event-ID`, or all of them."""
    row = await call.service.runs.get(call.owner, thread_id, run_id)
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


@routes.add("POST", "/threads/{thread_id}/runs/{run_id}/cancel", returns=None)
async def cancel_run(call: ApiCall, thread_id: str, run_id: str, query: CancelQuery) -> None:
    """Stop a run, and with `rollback` remove all that it stored. A finished run is left as it is."""
    await _cancel(call, [await call.service.runs.get(call.owner, thread_id, run_id)], query)


class CancelMany(Fields):
    thread_id: str | None = None
    run_ids: Annotated[list[str], msgspec.Meta(max_length=1000)] | None = None
    status: Literal["pending", "running", "all"] | None = None


@routes.add("POST", "/runs/cancel", returns=None)
async def cancel_runs(call: ApiCall, body: CancelMany, query: CancelQuery) -> None:
    """Stop the caller's unfinished runs that match all that is given."""
    if body.status is None and not body.run_ids:
        raise Problem(422, "Say which runs to cancel, with run_ids or status.")
    if body.thread_id is not None:
        await call.service.threads.get(call.owner, body.thread_id)
    rows = await call.service.site.ledger.aread(runs.unfinished, call.owner, body.thread_id)
    rows = [row for row in rows if body.status in (None, "all", row.status)]
    await _cancel(call, [row for row in rows if not body.run_ids or row.run_id in body.run_ids], query)


async def _cancel(call: ApiCall, rows: list[ServedRun], query: CancelQuery) -> None:
    await (call.service.cancel_and_wait if query.wait else call.service.runs.cancel)(rows, query.action)
