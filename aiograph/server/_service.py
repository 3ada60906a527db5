"""A server's parts, put together, started and stopped."""

from __future__ import annotations

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from aiograph._due import Due
from aiograph.checkpoint._upkeep import delete_thread
from aiograph.checkpoint.base import threads_of
from aiograph.server._access import Rules
from aiograph.server._catalog import Catalog
from aiograph.server._delays import Delays
from aiograph.server._expiry import Default, Expiry
from aiograph.server._following import Following, ShuttingDownError, in_modes
from aiograph.server._ledger import runs, threads
from aiograph.server._ledger.runs import ServedRun
from aiograph.server._problems import Problem, logger
from aiograph.server._responses import EventStream, LateJson
from aiograph.server._runs import RunHandle, Runs
from aiograph.server._site import Site
from aiograph.server._threads import Threads
from aiograph.server._waking import Waker
from aiograph.server._webhooks import AllowedHosts, Webhooks
from aiograph.server._worker import Worker


class Policy(NamedTuple):
    """What the operator has chosen."""

    rules: Rules | None
    webhook_hosts: AllowedHosts
    thread_ttl: Default | None


class Service:
    """It starts once and stops once, on one loop."""

    def __init__(
        self,
        site: Site,
        worker: Callable[[Site], Worker],
        policy: Policy,
        report: Callable[[Service, ServedRun], Awaitable[bytes]],
    ) -> None:
        """`report` makes what a webhook gets."""
        self.site, self.rules = site, policy.rules
        self.catalog = Catalog(site)
        self._worker = worker(self.site)
        self.threads = Threads(self.site)
        self.runs = Runs(self.site, self.threads, self._worker)
        self.following = Following(self.site, self.threads, self._worker)
        names = {each.name if each.graph is None else each.graph.name for each in site.assistants}
        names.add("")  # For an event that was sent before its thread had a graph.
        self.due = Due(threads_of(site.saver), names, Waker(site, self.threads, self.runs), logger)
        self.delays = Delays(self.runs, self.due)
        self.webhooks = Webhooks(site, self.due, policy.webhook_hosts, partial(report, self))
        self._worker.on_end = lambda ended: self.webhooks.hurry(ended.row.run_id, ended.webhook or "")
        self.runs.on_dropped = self.webhooks.hurry
        self.expiry = Expiry(site, self.threads, self.due, policy.thread_ttl, self.delete_thread)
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
        await self.site.open()
        await self._worker.start()
        await self.expiry.start()
        self.due.start()
        self._signals.enter_context(_on_shutdown_signal(self._begin_drain))

    def _begin_drain(self) -> asyncio.Future[None]:
        if self._draining is None:
            self._draining = asyncio.ensure_future(self._drain())
        return self._draining

    async def _drain(self) -> None:
        self.following.close()
        await self.due.stop()
        await self._worker.drain()

    async def stop(self) -> None:
        try:
            await self._begin_drain()
        finally:
            self._signals.close()
            await self.site.close()

    async def cancel_and_wait(self, rows: Sequence[ServedRun], action: str) -> None:
        await self.runs.cancel(rows, action)
        try:
            for row in rows:
                await self.following.end(self.runs.handle(row))
        except ShuttingDownError:
            raise Problem(503, "The run will be cancelled, but this server is shutting down.") from None

    async def delete_thread(self, thread_id: str) -> bool:
        """Cancel its runs, and remove it with its history. It returns False if a new run has slipped in."""
        ledger = self.site.ledger
        await self.cancel_and_wait(await ledger.aread(runs.unfinished, None, thread_id), "interrupt")
        await delete_thread(threads_of(self.site.saver), thread_id)
        return await ledger.awrite(threads.remove, thread_id)

    def stream(
        self,
        handle: RunHandle,
        headers: Mapping[str, str],
        *,
        cancel_on_disconnect: bool,
        last_event_id: str | None = None,
        modes: Collection[str] = (),
        mark_end: bool = False,
    ) -> EventStream:
        events = self.following.events(handle, last_event_id, partial(in_modes, modes), mark_end=mark_end)
        cancel = partial(self.runs.cancel_soon, handle.row) if cancel_on_disconnect else None
        return EventStream(events, headers, self.site.limits.keepalive_seconds, cancel)

    def result(
        self, handle: RunHandle, headers: Mapping[str, str], *, cancel_on_disconnect: bool
    ) -> LateJson:
        cancel = partial(self.runs.cancel_soon, handle.row) if cancel_on_disconnect else None
        return LateJson(self.following.result(handle), headers, self.site.limits.keepalive_seconds, cancel)


@contextmanager
def _on_shutdown_signal(callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback` on this loop at SIGTERM or SIGINT, as well as the handler that is there now.

    An ASGI server ends the lifespan only after the last response, and a stream lasts as long as its run. So
    a drain has to begin at the signal.
    """
    loop = asyncio.get_running_loop()
    earlier: dict[int, Any] = {}

    def handle(number: int, frame: FrameType | None) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(callback)
        earlier[number](number, frame)

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            if callable(handler := signal.getsignal(number)):
                earlier[number] = handler
                signal.signal(number, handle)
    try:
        yield
    finally:
        for taken, handler in earlier.items():
            if signal.getsignal(taken) is handle and threading.current_thread() is threading.main_thread():
                signal.signal(taken, handler)
