"""A server's parts, put together, started and stopped."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from aiograph.server._following import Following, ShuttingDownError
from aiograph.server._ledger.runs import RunRow
from aiograph.server._limits import Limits
from aiograph.server._problems import Problem
from aiograph.server._responses import EventStream, LateJson
from aiograph.server._runs import Runs, Ticket
from aiograph.server._signals import on_shutdown_signal
from aiograph.server._site import Site
from aiograph.server._storage import Graph, Storage
from aiograph.server._threads import Threads
from aiograph.server._worker import Worker


class Service:
    """It starts once and stops once, on one loop."""

    def __init__(
        self,
        graphs: Mapping[str, Graph],
        storage: Storage,
        limits: Limits,
        expose_errors: bool,
        worker: Callable[[Site], Worker] = Worker,
    ) -> None:
        self.storage = storage
        self.site = Site.of(graphs, storage, limits, expose_errors)
        self._worker = worker(self.site)
        self.threads = Threads(self.site)
        self.runs = Runs(self.site, self.threads, self._worker)
        self.following = Following(self.site, self._worker)
        self._starting: asyncio.Future[None] | None = None
        self._draining: asyncio.Future[None] | None = None
        self._signals = ExitStack()

    @property
    def is_draining(self) -> bool:
        return self._draining is not None

    def outlived_its_loop(self) -> bool:
        """As it does under a test client that has a loop for each request. It then lets go of the signals."""
        if self._starting is None or not self._starting.get_loop().is_closed():
            return False
        self._signals.close()
        return True

    async def start(self) -> None:
        starting = self._starting
        if starting is None or (starting.done() and starting.exception() is not None):
            starting = self._starting = asyncio.ensure_future(self._start())
        elif starting.get_loop() is not asyncio.get_running_loop():
            raise RuntimeError("This Server runs on another event loop. Make one for each loop.")
        if not starting.done():
            await asyncio.shield(starting)

    async def _start(self) -> None:
        await self.site.saver.asetup()
        await self._worker.start()
        self._signals.enter_context(on_shutdown_signal(self._begin_drain))

    def _begin_drain(self) -> asyncio.Future[None]:
        if self._draining is None:
            self._draining = asyncio.ensure_future(self._drain())
        return self._draining

    async def _drain(self) -> None:
        self.following.closing = True
        await self._worker.drain()

    async def stop(self) -> None:
        try:
            await self._begin_drain()
        finally:
            self._signals.close()
            await self.storage.close()

    async def cancel_and_wait(self, rows: Sequence[RunRow], action: str) -> None:
        await self.runs.cancel(rows, action)
        try:
            for row in rows:
                await self.following.end(self.runs.ticket(row))
        except ShuttingDownError:
            raise Problem(503, "The run will be cancelled, but this server is shutting down.") from None

    def stream(
        self,
        ticket: Ticket,
        headers: Mapping[str, str],
        *,
        cancel_on_disconnect: bool,
        last_event_id: str | None = None,
        modes: Collection[str] = (),
        mark_end: bool = False,
    ) -> EventStream:
        events = self.following.events(ticket, last_event_id, modes, mark_end=mark_end)
        cancel = partial(self.runs.cancel_soon, ticket.row) if cancel_on_disconnect else None
        return EventStream(events, headers, self.site.limits.keepalive_seconds, cancel)

    def result(self, ticket: Ticket, headers: Mapping[str, str], *, cancel_on_disconnect: bool) -> LateJson:
        cancel = partial(self.runs.cancel_soon, ticket.row) if cancel_on_disconnect else None
        return LateJson(self.following.result(ticket), headers, self.site.limits.keepalive_seconds, cancel)
