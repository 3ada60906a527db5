"""Consuming a stream. The run is a task of its own, which starts a step only when a chunk is asked for."""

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

from aiograph._bridge import Bridge
from aiograph._cleanup import all_ended
from aiograph._engine import claims
from aiograph._engine.loop import execute
from aiograph._engine.stream import Stream
from aiograph._threads import in_thread

GRACE_SECONDS = 0.5
"""A task that the consumer started takes over the thread once the consumer has stood still this long."""

_latest: ContextVar[object] = ContextVar("aiograph_reading", default=None)


class Reading:
    """Who reads a stream, and how to stop the run behind it."""

    def __init__(
        self, stream: Stream, loop: asyncio.AbstractEventLoop, input: Any, bridge: Bridge | None
    ) -> None:
        self.stream = stream
        self.error: BaseException | None = None
        self.pulls = 0
        self.task: asyncio.Task[Any] | None = None
        self.os_thread = threading.get_ident()
        self._bridge = bridge
        self._token = object()
        self._closing = threading.Lock()
        self._cancelled = False
        stream.reading = self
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
            stream.run.stream, stream.run.observers, stream.reading = None, (), None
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
            if not self.handle.done():
                await all_ended([self.handle])
        finally:
            self.stream.channel.finish()

    def stop_sync(self) -> None:
        assert self._bridge is not None
        with self._closing:
            if not self.handle.done():
                self._bridge.run(self.stop())

    def is_mine(self) -> bool:
        """Whether the calling code is the consumer, or was started by it."""
        return _latest.get() is self._token or self._is_consumer()

    def _is_consumer(self) -> bool:
        if self.os_thread != threading.get_ident():
            return False
        if self._bridge is not None:
            return True
        if self.handle.get_loop() is asyncio.get_running_loop():
            return asyncio.current_task() is self.task
        return _latest.get() is self._token  # A sync call, made while the consumer's loop is set aside.

    async def yield_to_consumer(self) -> bool:
        """If the caller is the consumer, which cannot read on while it waits, end the run for it."""
        channel, run = self.stream.channel, self.stream.run
        if channel.is_pulled or not self.is_mine():
            return False
        if not self._is_consumer():
            pulls = self.pulls
            await asyncio.sleep(GRACE_SECONDS)
            if pulls != self.pulls or channel.is_pulled or channel.finished:
                return False
        self.stream.finishing = any(task.status == "interrupted" for task in run.tasks)
        loop = self.handle.get_loop()
        if self._bridge is not None:
            await in_thread(self.stop_sync)
        elif loop is asyncio.get_running_loop():
            await self.stop()
        elif self.os_thread != threading.get_ident():
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.stop(), loop))
        else:
            # Its loop cannot run until this call returns. Take the thread now; the rest stops afterwards.
            self.stream.finishing = False
            self._cancel()
            if run.recorder is not None:
                run.recorder.release()
            await claims.close(run, asyncio.CancelledError())
        return True


async def read(open_stream: Callable[[], Stream], input: Any) -> AsyncGenerator[Any, None]:
    stream = open_stream()
    reading = Reading(stream, asyncio.get_running_loop(), input, None)
    channel = stream.channel
    chunks = channel.chunks
    try:
        while not channel.finished or chunks:
            reading.task = asyncio.current_task()
            reading.pulls += 1
            await channel.pull()
            while chunks:
                yield chunks.popleft()
    finally:
        await reading.stop()
    if reading.error is not None:
        raise reading.error


def read_sync(open_stream: Callable[[], Stream], input: Any) -> Generator[Any, None, None]:
    stream = open_stream()
    stream.run.alone = True
    bridge = Bridge.borrow()
    reading = Reading(stream, bridge.loop, input, bridge)
    channel = stream.channel
    chunks = channel.chunks
    _open_sync()[reading] = os.getpid()
    try:
        while not channel.finished or chunks:
            reading.os_thread = threading.get_ident()
            reading.pulls += 1
            bridge.run(channel.pull())
            while chunks:
                yield chunks.popleft()
    finally:
        if not sys.is_finalizing() and _open_sync().pop(reading, None) == os.getpid():
            with suppress(RuntimeError):  # No thread can start while the interpreter exits.
                reading.stop_sync()
            bridge.give_back()
    if reading.error is not None:
        raise reading.error


@cache
def _open_sync() -> dict[Reading, int]:
    """Sync streams and their process ids. Those left open stop at exit, while savers still work."""
    readings: dict[Reading, int] = {}

    @atexit.register
    def stop_all() -> None:
        for reading, pid in [*readings.items()]:
            if pid == os.getpid() and not reading.handle.get_loop().is_running():
                with suppress(RuntimeError):
                    reading.stop_sync()

    return readings
