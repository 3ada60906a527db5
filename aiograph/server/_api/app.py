"""The Starlette app: every request passes the guard, has its input checked, and has its errors explained."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, TypeAlias

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, Router, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from aiograph.server._access import Caller
from aiograph.server._api import assistants, crons, runs, sockets, states, store, streams, system, threads
from aiograph.server._api.parsing import Fields, Object, parse_body, read_bytes, read_query
from aiograph.server._api.routing import ApiCall, Endpoint, Routes, document
from aiograph.server._guard import LOOPBACK_ORIGINS, Guard
from aiograph.server._inspector import commands
from aiograph.server._inspector.app import inspector_routes
from aiograph.server._inspector.view import CallersView
from aiograph.server._problems import Problem, explained
from aiograph.server._responses import Json
from aiograph.server._service import Service

Started: TypeAlias = Callable[[], Awaitable[Service]]

routes = Routes(
    [
        *runs.routes,
        *crons.routes,
        *threads.routes,
        *states.routes,
        *streams.routes,
        *assistants.routes,
        *store.routes,
        *system.routes,
    ]
)


@routes.add("GET", "/openapi.json")
async def describe(call: ApiCall) -> Object:
    """This document."""
    return document(routes, call.request.scope.get("root_path", ""))


def build_app(
    started: Started, guard: Guard, lifespan: Callable[[Any], AbstractAsyncContextManager[None]]
) -> ASGIApp:
    by_path: dict[str, dict[str, Endpoint]] = {}
    endpoints = sorted((*routes, *commands.routes), key=lambda each: "{run_id}" in each.path)
    for endpoint in endpoints:  # Those with a run's id come last, since "crons" would pass for one.
        by_path.setdefault(endpoint.path, {})[endpoint.method] = endpoint
    paths: list[BaseRoute] = [
        Route(path, _Path(methods, started, guard)) for path, methods in by_path.items()
    ]

    async def view(request: Request) -> CallersView:
        site, caller = (await started()).site, await guard.admit(request)
        thread_id = request.query_params.get("thread")
        if request.path_params["name"] == "threads":
            return CallersView(site, await caller.scope("threads", "search", {"metadata": {}}))
        return CallersView(site, await caller.scope("threads", "read", {"thread_id": thread_id}))

    async def admit(request: Request) -> ApiCall:
        return ApiCall(request, await started(), await guard.admit(request))

    async def converse(socket: WebSocket) -> None:
        await sockets.converse(socket, admit)

    paths.append(WebSocketRoute("/threads/{thread_id}/stream/events", converse))
    paths += inspector_routes(view)
    router = Router(
        [*paths, Route("/{rest:path}", _Path({}, started, guard))], redirect_slashes=False, lifespan=lifespan
    )
    with_cors = CORSMiddleware(
        router,
        allow_origins=guard.origins,
        allow_origin_regex=LOOPBACK_ORIGINS,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_credentials=True,
        expose_headers=["Location", "Content-Location", "X-Pagination-Next", "X-Pagination-Total"],
    )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        from_a_page = scope["type"] == "http" and "origin" in Headers(scope=scope)
        await (with_cors if from_a_page else router)(scope, receive, send)

    return app


async def _replay(data: bytes) -> Object:
    return {"type": "http.request", "body": data}


class _Path:
    def __init__(self, endpoints: Mapping[str, Endpoint], started: Started, guard: Guard) -> None:
        self._endpoints = endpoints
        self._started = started
        self._guard = guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, service = Request(scope, receive), None
        try:
            service = await self._started()
            response = await self._respond(request, service)
        except ClientDisconnect:
            return
        except Exception as error:
            problem = explained(error, request)
            if service is not None:
                service.site.metrics.refused(problem.status_code)
            response = Json({"detail": problem.detail}, problem.status_code, problem.headers)
        await response(scope, receive, send)

    async def _respond(self, request: Request, service: Service) -> Response:
        endpoint = self._endpoints.get("GET" if request.method == "HEAD" else request.method)
        limits, caller, data = service.site.limits, Caller(), None
        if endpoint is None or endpoint.guarded:
            if (rules := self._guard.rules) is not None and not rules.parameters.keys().isdisjoint(
                ("body", "request")
            ):
                data = await read_bytes(request, limits)  # Within the limit, before an `Auth` reads it.
                request = Request(request.scope, partial(_replay, data))
            caller = await self._guard.admit(request)
        if endpoint is None:
            raise Problem(
                404 if not self._endpoints else 405,
                f"This server does not serve {request.method} {request.scope['path']!r:.200}. "
                "/openapi.json lists what it serves.",
            )
        arguments = dict(request.path_params)
        if endpoint.query is not None:
            arguments["query"] = read_query(request, endpoint.query)
        elif request.scope["query_string"] and endpoint.guarded:
            read_query(request, Fields)
        if endpoint.body is not None:
            arguments["body"] = parse_body(
                await read_bytes(request, limits) if data is None else data, endpoint.body, limits
            )
        result = await endpoint.handler(ApiCall(request, service, caller), **arguments)
        if isinstance(result, Response):
            return result
        return Response(status_code=204) if result is None else Json(result)
