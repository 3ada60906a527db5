"""The routes that tell about the server itself."""

from __future__ import annotations

from importlib.metadata import version

import anyio
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from aiograph.server._api.parsing import Object
from aiograph.server._api.routing import ApiCall, Routes
from aiograph.server._erasing import erase
from aiograph.server._ledger import runs, workers
from aiograph.server._problems import Problem

routes = Routes()
_HEALTH_SECONDS = 3.0
"""Other calls wait for a database that has gone away. A probe would give up first."""


@routes.add("GET", "/ok", guarded=False)
async def health(call: ApiCall) -> Object:
    """200 while the database takes writes and the server takes runs, and otherwise 503."""
    if call.service.is_draining:
        raise Problem(503, "This server is shutting down.")
    with anyio.move_on_after(_HEALTH_SECONDS):
        await call.service.site.ledger.awrite(workers.retire, "")  # A standby answers reads.
        return {"ok": True}
    raise Problem(503, "The database does not answer.")


@routes.add("GET", "/info")
async def info(call: ApiCall) -> Object:
    """The server's version, and the features that clients ask about."""
    return {
        "version": version("aiograph"),
        "flags": {"assistants": True, "crons": True, "strict_resume": True, "stream_lifecycle": True},
    }


@routes.add("DELETE", "/caller")
async def erase_caller(call: ApiCall) -> dict[str, int]:
    """Remove all that the caller has stored, and say how much of each kind that was."""
    if not call.caller.name:
        raise Problem(409, "This server does not tell callers apart. Give it an auth hook, or delete by id.")
    return await erase(call.service, call.caller.name, call.caller)


@routes.add("GET", "/metrics", returns="text/plain")
async def metrics(call: ApiCall) -> Response:
    """Figures in Prometheus's text format."""
    site = call.service.site
    return Response(site.metrics.render(await site.ledger.aread(runs.counts)), media_type=CONTENT_TYPE_LATEST)
