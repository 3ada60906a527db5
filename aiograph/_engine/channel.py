"""The buffer between a run and the consumer of its stream.

Producers may be on any thread. There is no lock: each side publishes its own change first and then looks
at the other's, so under any interleaving at least one of them sees both.
"""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterator
from functools import partial
from typing import Any, Protocol

from aiograph._waits import Loop, loop_here, running_loop, wake

Writer = Callable[[Any], Awaitable[None]]
CAPACITY = 1024
"""How many chunks may wait before a writer has to."""


class _Ready:
    """An awaitable that is already done, and that need not be awaited."""

    __slots__ = ()

    def __await__(self) -> Iterator[None]:
        return iter(())


READY: Awaitable[None] = _Ready()  # type: ignore[assignment]


class Consumer(Protocol):
    """The program's code that reads a stream."""

    def is_caller(self) -> bool:
        """Whether the calling code is the consumer, or was started by it."""

    async def take_over(self) -> bool:
        """If the caller is the consumer, which cannot read on while it waits, end the run for it."""


class Channel:
    __slots__ = ("_producers", "_pull", "abandoned", "chunks", "consumer", "finished", "os_thread")

    def __init__(self) -> None:
        self.chunks: deque[Any] = deque()
        self.finished = False
        self.abandoned = False
        self.consumer: Consumer | None = None
        self.os_thread = threading.get_ident()
        """Where the consumer last asked for a chunk."""
        self._pull: asyncio.Future[None] | None = None
        self._producers: deque[Callable[[], None]] = deque()

    def put(self, chunk: Any) -> Awaitable[None]:
        """Add a chunk without ever waiting."""
        if not self.abandoned:
            self.chunks.append(chunk)
            self._answer_pull()
        return READY

    def write(self, chunk: Any) -> Awaitable[None]:
        """Add a chunk. If the buffer is full, block a worker thread or give async code a wait."""
        if self.abandoned:
            return READY
        self.chunks.append(chunk)
        if self._pull is not None:
            self._answer_pull()
        if len(self.chunks) < CAPACITY:
            return READY
        if self.os_thread == threading.get_ident() or isinstance(loop_here(), asyncio.AbstractEventLoop):
            return self
        pulled = threading.Event()
        self._producers.append(pulled.set)
        if not self.wants_more:
            pulled.wait()
        return READY

    @property
    def wants_more(self) -> bool:
        """Whether the consumer has taken everything and asks for more, or will never ask again."""
        return self.abandoned or (self._pull is not None and not self.chunks)

    @property
    def is_pulled(self) -> bool:
        return self._pull is not None

    def __await__(self) -> Generator[Any, None, None]:
        """Wait until the consumer wants more."""
        pulled: asyncio.Future[None] = running_loop().create_future()
        self._producers.append(partial(wake, pulled))
        if not self.wants_more:
            yield from pulled

    async def pull(self, loop: Loop) -> None:
        """Wait for a chunk, or for the end. `loop` is the running one."""
        self.os_thread = threading.get_ident()
        self._pull = arrived = loop.create_future()
        try:
            if not self.chunks and not self.finished:
                self._release_producers()
                await arrived
        finally:
            self._pull = None

    def finish(self) -> None:
        self.finished = True
        self._answer_pull()

    def abandon(self) -> None:
        """Nobody reads on: drop later chunks, and let no producer wait."""
        self.abandoned = True
        self._release_producers()

    def _answer_pull(self) -> None:
        if (pull := self._pull) is not None:
            self._pull = None
            wake(pull)

    def _release_producers(self) -> None:
        while self._producers:
            try:
                release = self._producers.popleft()
            except IndexError:
                return
            release()
