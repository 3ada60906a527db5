"""The one public object: an ASGI app, and the calls for handlers of your own."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from aiograph import _foreign
from aiograph._facade import POSITION_KEYS, check_choice, merge_configs, parse_options, plan_of
from aiograph._lazy import import_extra
from aiograph._suggest import suggest
from aiograph.checkpoint.base import BaseCheckpointSaver
from aiograph.graph.state import StateGraph
from aiograph.server._api.app import build_app
from aiograph.server._api.crons import fire
from aiograph.server._api.runs import report_end
from aiograph.server._crons import KIND as CRON
from aiograph.server._erasing import erase
from aiograph.server._expiry import MOST_MINUTES, Default, Ttl
from aiograph.server._factories import Factory, compiled
from aiograph.server._guard import AuthHook, Guard
from aiograph.server._ledger import runs
from aiograph.server._limits import Limits
from aiograph.server._orders import Order
from aiograph.server._problems import Problem
from aiograph.server._runs import Strategy, Terms
from aiograph.server._service import Policy, Service
from aiograph.server._site import Graph, Site, Where
from aiograph.server._webhooks import AllowedHosts
from aiograph.server._worker import Worker
from aiograph.types import StreamMode

if TYPE_CHECKING:
    from langgraph_sdk import Auth

    from aiograph._temporal import Address

_OnDisconnect = Literal["cancel", "continue"]
_OPTIONS = ("context", "interrupt_before", "interrupt_after", "durability", "on_unfinished", "output_keys")


class Server:
    """Runs graphs for HTTP clients. It is an ASGI app with the API of `langgraph-sdk`, and your own
    handlers can call `stream`, `join` and `cancel` whether or not you mount it.

    `graphs` maps names to graphs, or to functions that build one from each run's config. `db` is a path, a
    URL or a saver; without it, a graph's own saver on disk is used, or else `aiograph.db`. With a `token`,
    every request must carry it. `auth` takes a request and returns the caller's name, a dict with that name
    under "identity", or `None` for a 401; callers are kept apart. It may also be a `langgraph_sdk.Auth`,
    whose handlers then decide who may use what.

    Without a token or auth, the API answers only its own machine. `allow_origins` are the web origins that
    may call it, besides its own and local ones. `expose_errors` sends the text of a node's exception to
    clients. With `temporal`, a `host:port` or a `temporalio` client, background runs go to `aiograph worker`
    processes. `webhook_hosts` are the only hosts that webhooks go to. A thread that has not changed for
    `thread_ttl` minutes is deleted.
    """

    def __init__(
        self,
        graphs: Mapping[str, Graph | StateGraph[Any, Any, Any, Any] | Callable[..., Any] | Factory],
        *,
        db: Where = None,
        token: str | None = None,
        auth: AuthHook | Auth | None = None,
        allow_origins: Sequence[str] = (),
        limits: Limits | None = None,
        expose_errors: bool = False,
        temporal: Address = None,
        webhook_hosts: Sequence[str] = (),
        thread_ttl: float | Default | None = None,
    ) -> None:
        if not isinstance(graphs, Mapping) or not graphs:
            raise TypeError("A Server takes its graphs by name, as in Server({'agent': graph}).")
        served = {name: _served(name, graph) for name, graph in graphs.items()}
        self._worker: Callable[[Site], Worker] = Worker
        if temporal is not None:
            import_extra("temporalio", "temporal")
            from aiograph.server._temporal import Forwarder

            self._worker = partial(Forwarder, temporal=temporal)
        self._new_site = partial(Site, db, served, limits or Limits(), expose_errors)
        self._guard = Guard(token, auth, allow_origins)
        if thread_ttl is not None and not isinstance(thread_ttl, Default):
            if not 0 < thread_ttl <= MOST_MINUTES:
                raise ValueError(
                    f"thread_ttl is in minutes, over 0 and up to {MOST_MINUTES:,}, not {thread_ttl!r}."
                )
            thread_ttl = Default(Ttl(thread_ttl))
        self._policy = Policy(self._guard.rules, AllowedHosts(webhook_hosts), thread_ttl)
        self._service = self._new_service(self._new_site())
        self._app = build_app(self._started, self._guard, self.lifespan)

    def _new_service(self, site: Site) -> Service:
        service = Service(site, self._worker, self._policy, report_end)
        service.due.handlers[CRON] = partial(fire, service)
        return service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    async def _started(self) -> Service:
        if self._service.outlived_its_loop():
            self._service = self._new_service(self._service.site)
        await self._service.start()
        return self._service

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Give this to your app as `lifespan=`, or enter it in your own.

        Entering it continues the runs that were left unfinished. Leaving it drains and closes the database.
        """
        service = await self._started()
        try:
            yield
        finally:
            try:
                await service.stop()
            finally:
                self._service = self._new_service(self._new_site())

    @property
    def graphs(self) -> dict[str, Graph]:
        """The graphs, with the server's saver and store, except those of factories.

        Calls made on them are not checked for a caller.
        """
        return {**self._service.site.assistants.graphs}

    @property
    def saver(self) -> BaseCheckpointSaver:
        """Where the threads are kept."""
        return self._service.site.saver

    async def erase(self, caller: str) -> dict[str, int]:
        """Remove all that the caller of this name has stored, and say how much of each kind that was."""
        if not isinstance(caller, str) or not caller:
            raise ValueError(f"erase() takes the name that the auth hook gives a caller, not {caller!r:.80}.")
        return await erase(await self._started(), caller)

    async def stream(
        self,
        request: Request,
        graph: str,
        input: Any,
        *,
        thread_id: str | None = None,
        config: Mapping[str, Any] | None = None,
        stream_mode: StreamMode | Sequence[StreamMode] = "values",
        subgraphs: bool = False,
        on_disconnect: _OnDisconnect = "cancel",
        multitask_strategy: Strategy = "enqueue",
        location: str | None = None,
        **options: Any,
    ) -> Response:
        """Start a run of the graph with this name, and return its events as a response.

        The thread is created if it is new; without `thread_id` the run has none. `location` is the path of
        your handler that calls `join`, with `{thread_id}` and `{run_id}` in it. `options` are those of
        `astream`: `context`, `interrupt_before`, `interrupt_after`, `durability`, `on_unfinished` and
        `output_keys`. A request that is refused raises Starlette's `HTTPException`.
        """
        check_choice("on_disconnect", on_disconnect, _OnDisconnect)
        check_choice("multitask_strategy", multitask_strategy, Strategy)
        modes = [stream_mode] if isinstance(stream_mode, str) else [*stream_mode]
        for mode in modes:
            check_choice("stream_mode", mode, StreamMode)
        for name in options.keys() - _OPTIONS:
            raise TypeError(f"stream() does not take the argument {name!r}. {suggest(name, _OPTIONS)}")
        if not isinstance(graph, str):
            raise TypeError(f"stream() takes the name that the Server has for a graph, not {graph!r:.80}.")
        caller, service = await self._guard.caller(request), await self._started()
        assistant = service.site.assistants.find(graph)
        if assistant.graph is not None:
            parse_options(plan_of(assistant.graph), dict(options))
        given = merge_configs(config)
        where = given["configurable"]
        thread_id = where.pop("thread_id", None) if thread_id is None else thread_id
        order = Order(
            _foreign.adopt(input),
            ["messages-tuple" if mode == "messages" else mode for mode in modes],
            subgraphs,
            given,
            options,
            {key: where.pop(key) for key in POSITION_KEYS if key in where},
            discard=thread_id is None,
        )
        terms = Terms(
            caller=caller,
            thread_id=None if thread_id is None else str(thread_id),
            create_thread=True,
            strategy=multitask_strategy,
            request_key=request.headers.get("idempotency-key"),
            streamed=True,
            must_recover=on_disconnect == "continue",
        )
        handle = await service.runs.start(assistant, order, terms)
        headers = {}
        if location is not None:
            path = location.replace("{run_id}", handle.row.run_id)
            headers["Location"] = path.replace("{thread_id}", quote(handle.row.thread_id, safe=""))
        return service.stream(
            handle,
            headers,
            cancel_on_disconnect=on_disconnect == "cancel",
            last_event_id=request.headers.get("last-event-id") if terms.request_key else None,
            mark_end=True,
        )

    async def join(self, request: Request, thread_id: str, run_id: str | None = None) -> Response:
        """The events of a run after the request's `Last-Event-ID`, or all of them, as a response.

        Without `run_id` it is the thread's latest run. Disconnecting leaves the run alone.
        """
        caller, service = await self._guard.caller(request), await self._started()
        if run_id is not None:
            row = await service.runs.get(caller, thread_id, run_id)
        else:
            await service.threads.get(caller, thread_id)
            if not (latest := await service.site.ledger.aread(runs.page, thread_id, None, 1, 0)):
                raise Problem(404, f"Thread {thread_id!r} has no run to join.")
            row = latest[0]
        return service.stream(
            service.runs.handle(row),
            {},
            cancel_on_disconnect=False,
            last_event_id=request.headers.get("last-event-id"),
            mark_end=True,
        )

    async def cancel(self, request: Request, thread_id: str, run_id: str | None = None) -> None:
        """Stop a run, or all the thread's unfinished runs, and wait for that. Finished steps are kept."""
        caller, service = await self._guard.caller(request), await self._started()
        if run_id is not None:
            rows = [await service.runs.get(caller, thread_id, run_id, "update", {"action": "interrupt"})]
        else:
            thread = await service.threads.get(caller, thread_id, "update", {"action": "interrupt"})
            rows = await service.site.ledger.aread(runs.unfinished, thread.owner, thread_id, delayed=True)
        await service.cancel_and_wait(rows, "interrupt")


def _served(name: object, graph: object) -> Graph | Factory:
    if not isinstance(name, str) or not name or not name.isprintable() or "/" in name:
        raise ValueError(f"A graph's name is printable text without '/', not {name!r}.")
    if inspect.isroutine(graph) or isinstance(graph, partial):
        return Factory(name, graph)
    return graph if isinstance(graph, Factory) else compiled(graph, name)
