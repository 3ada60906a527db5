"""Reading a stream. The run is a task of its own, which starts a step only when a chunk is asked for."""

from __future__ import annotations

import asyncio
import atexit
import os
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from aiograph._engine import claims
from aiograph._engine.runner import execute
from aiograph._engine.stream import Stream
from aiograph._sync_loop import SyncLoop, asyncio_task
from aiograph._waits import Loop, Signal, all_ended, in_thread, running_loop, sleep
from aiograph.constants import START

GRACE_SECONDS = 0.5
"""A task that the consumer started takes over the thread once the consumer has stood still this long."""

_latest: ContextVar[object] = ContextVar("aiograph_consumer", default=None)


class _Consumer:
    """Who reads a stream, and how to stop the run behind it."""

    def __init__(self, stream: Stream, loop: Loop, input: Any, lock: threading.Lock | None = None) -> None:
        self.stream, self.loop = stream, loop
        self.error: BaseException | None = None
        self.pulls = 0
        self.task: object = None
        """The asyncio task that last asked for a chunk."""
        self.lock = lock
        """A sync stream's loop runs only while somebody holds this."""
        self._token = object()
        self._cancelled = False
        stream.channel.consumer = self
        self.handle = loop.create_task(self._drive(input))
        _latest.set(self._token)  # A generator runs in its consumer's context, so this marks the consumer.

    async def _drive(self, input: Any) -> None:
        stream = self.stream
        try:
            await execute(stream.run, input)
        except BaseException as error:
            if not (self._cancelled and isinstance(error, asyncio.CancelledError)):
                self.error = error
        else:  # Without these cycles, its state is freed at once and not by the garbage collector.
            stream.run.stream, stream.run.observers, stream.channel.consumer = None, (), None
        finally:
            stream.let_go()
            stream.channel.finish()

    def _cancel(self) -> None:
        self.stream.channel.abandon()
        if not self._cancelled:
            self._cancelled = True
            if not self.stream.finishing:
                self.handle.cancel()

    async def stop(self) -> None:
        """Cancel the run, on its own loop, and wait until it has cleaned up."""
        self._cancel()
        try:
            await all_ended([self.handle])
        finally:
            self.stream.channel.finish()

    def stop_sync(self) -> None:
        assert self.lock is not None and isinstance(self.loop, SyncLoop)
        with self.lock:
            if not self.handle.done():
                self.loop.run(self.stop())

    def is_caller(self) -> bool:
        return _latest.get() is self._token or self._is_running_here()

    def _is_running_here(self) -> bool:
        if self.stream.channel.os_thread != threading.get_ident():
            return False
        if self.lock is not None:
            return True
        if self.loop is running_loop():
            return asyncio_task() is self.task
        return _latest.get() is self._token  # A sync call, which blocks the consumer's loop.

    async def take_over(self) -> bool:
        channel, run = self.stream.channel, self.stream.run
        if channel.is_pulled or not self.is_caller():
            return False
        if not self._is_running_here():
            pulls = self.pulls
            await sleep(GRACE_SECONDS)
            if pulls != self.pulls or channel.is_pulled or channel.finished:
                return False
        self.stream.finishing = any(task.status == "interrupted" for task in run.tasks)
        if self.lock is not None:
            await in_thread(self.stop_sync)
        elif self.loop is running_loop():
            await self.stop()
        elif channel.os_thread != threading.get_ident():
            stopped = Signal()
            self.loop.call_soon_threadsafe(self._stop_then, stopped)
            await stopped.wait()
        else:
            # Its loop cannot run until this call returns. Take the thread now; the rest stops afterwards.
            self.stream.finishing = False
            self._cancel()
            await claims.close(run, asyncio.CancelledError(), has_worked=False)
        return True

    def _stop_then(self, stopped: Signal) -> None:
        self.loop.create_task(self.stop()).add_done_callback(lambda _: stopped.set())


async def read(open_stream: Callable[[], Stream], input: Any) -> AsyncGenerator[Any, None]:
    stream = open_stream()
    channel, chunks = stream.channel, stream.channel.chunks
    consumer = _Consumer(stream, running_loop(), input)
    try:
        while not channel.finished or chunks:
            loop = running_loop()
            consumer.task = asyncio_task() if isinstance(loop, SyncLoop) else asyncio.current_task(loop)
            consumer.pulls += 1
            await channel.pull(loop)
            while chunks:
                yield chunks.popleft()
    finally:
        await consumer.stop()
    if consumer.error is not None:
        raise consumer.error


def read_sync(open_stream: Callable[[], Stream], input: Any) -> Generator[Any, None, None]:
    stream, loop, lock = open_stream(), SyncLoop(), threading.Lock()
    channel, chunks, run = stream.channel, stream.channel.chunks, stream.run
    # A node must leave this thread free if chunks can come while it runs, as an entrypoint's tasks' do.
    run.alone = not stream.is_live and run.plan.entry.name == START
    consumer = _Consumer(stream, loop, input, lock)
    _open_sync()[consumer] = os.getpid()
    try:
        while not channel.finished or chunks:
            consumer.pulls += 1
            with lock:
                loop.run(channel.pull(loop))
            while chunks:
                yield chunks.popleft()
    finally:
        if not sys.is_finalizing() and _open_sync().pop(consumer, None) == os.getpid():
            with suppress(RuntimeError):  # No thread can start while the interpreter exits.
                consumer.stop_sync()
    if consumer.error is not None:
        raise consumer.error


@cache
def _open_sync() -> dict[_Consumer, int]:
    """Sync streams and their process ids. Those left open stop at exit, while savers still work."""
    consumers: dict[_Consumer, int] = {}

    @atexit.register
    def stop_all() -> None:
        for consumer, pid in [*consumers.items()]:
            if pid == os.getpid() and not consumer.loop.is_running():
                with suppress(RuntimeError):
                    consumer.stop_sync()

    return consumers
