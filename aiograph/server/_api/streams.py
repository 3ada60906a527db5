"""The routes that follow a whole thread, and the commands that go with them."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Literal
from urllib.parse import quote

import msgspec
from starlette.responses import Response

from aiograph.server._api import commands, views
from aiograph.server._api.parsing import Fields, Object
from aiograph.server._api.routing import ApiCall, Routes
from aiograph.server._problems import Problem
from aiograph.server._responses import EventStream
from aiograph.server._thread_streams import Subscription, ThreadStream

routes = Routes()
_EVENTS = "text/event-stream"
_CHANNEL = "^(values|updates|messages|tools|lifecycle|input|checkpoints|tasks|custom(:.*)?)$"


@routes.add("POST", "/threads/{thread_id}/commands")
async def send_command(call: ApiCall, thread_id: str, body: commands.ProtocolCommand) -> Object:
    """A command of the agent streaming protocol, such as `run.start` or `input.respond`."""
    try:
        return await commands.perform(call, thread_id, body)
    except Problem as problem:
        if problem.status_code not in (409, 422):
            raise
        call.service.site.metrics.refused(problem.status_code)
        return commands.failure(body.id, problem)


class Subscribe(msgspec.Struct):
    channels: Annotated[list[Annotated[str, msgspec.Meta(pattern=_CHANNEL)]], msgspec.Meta(min_length=1)]
    namespaces: Annotated[list[list[str]], msgspec.Meta(max_length=1000)] = []
    depth: Annotated[int, msgspec.Meta(ge=0)] | None = None
    since: Annotated[int, msgspec.Meta(ge=0)] | None = None

    def subscription(self) -> Subscription:
        return Subscription(frozenset(self.channels), self.namespaces, self.depth, self.since)


@routes.add("POST", "/threads/{thread_id}/stream/events", returns=_EVENTS)
async def subscribe(call: ApiCall, thread_id: str, body: Subscribe) -> Response:
    """The thread's events in the agent streaming protocol. The thread need not exist yet."""
    stream = ThreadStream(call.service, call.caller, thread_id)
    await stream.open(may_be_new=True)
    return EventStream(
        stream.protocol(body.subscription()), {}, call.service.site.limits.keepalive_seconds, None
    )


_Mode = Literal["run_modes", "lifecycle", "state_update"]


class ThreadStreamQuery(Fields):
    stream_mode: list[_Mode] = msgspec.field(default_factory=list)
    stream_modes: list[_Mode] = msgspec.field(default_factory=list)


@routes.add("GET", "/threads/{thread_id}/stream", returns=_EVENTS)
async def join_thread(call: ApiCall, thread_id: str, query: ThreadStreamQuery) -> Response:
    """The events of the thread's runs after `Last-Event-ID`, or from its current run on."""
    site, stream = call.service.site, ThreadStream(call.service, call.caller, thread_id)
    await stream.open(may_be_new=False)
    last = call.request.headers.get("last-event-id", "")
    since = 0 if last in ("-", "-1") else int(last) if last.isdecimal() and len(last) < 20 else None
    modes = [*query.stream_mode, *query.stream_modes] or ["run_modes"]
    headers = {"Location": f"/threads/{quote(thread_id, safe='')}/stream?stream_mode={','.join(modes)}"}
    events = stream.plain(modes, since, partial(views.state, site=site))
    return EventStream(events, headers, site.limits.keepalive_seconds, None)
