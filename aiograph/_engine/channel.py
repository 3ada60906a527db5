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
from typing import Any

from aiograph._threads import wake

Writer = Callable[[Any], Awaitable[None]]
CAPACITY = 1024
"""How many chunks may wait before a writer has to."""


class _Ready:
    """An awaitable that is already done, and that need not be awaited."""

    __slots__ = ()

    def __await__(self) -> Iterator[None]:
        return iter(())


READY: Awaitable[None] = _Ready()  # type: ignore[assignment]


class Channel:
    __slots__ = ("_consumer", "_producers", "abandoned", "chunks", "finished")

    def __init__(self) -> None:
        self.chunks: deque[Any] = deque()
        self.finished = False
        self.abandoned = False
        self._consumer: asyncio.Future[None] | None = None
        self._producers: deque[Callable[[], None]] = deque()

    def put(self, chunk: Any) -> None:
        """Add a chunk without ever waiting."""
        if not self.abandoned:
            self.chunks.append(chunk)
            self._call_consumer()

    def write(self, chunk: Any) -> Awaitable[None]:
        """Add a chunk. If the buffer is full, block a worker thread or give async code a wait."""
        if self.abandoned:
            return READY
        self.chunks.append(chunk)
        if self._consumer is not None:
            self._call_consumer()
        if len(self.chunks) < CAPACITY:
            return READY
        if asyncio._get_running_loop() is not None:
            return self
        pulled = threading.Event()
        self._producers.append(pulled.set)
        if not self.wants_more:
            pulled.wait()
        return READY

    @property
    def wants_more(self) -> bool:
        """Whether the consumer has taken everything and asks for more, or will never ask again."""
        return self.abandoned or (self._consumer is not None and not self.chunks)

    @property
    def is_pulled(self) -> bool:
        return self._consumer is not None

    def __await__(self) -> Generator[Any, None, None]:
        """Wait until the consumer wants more."""
        pulled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._producers.append(partial(wake, pulled))
        if not self.wants_more:
            yield from pulled

    async def pull(self) -> None:
        """Wait for a chunk, or for the end."""
        self._consumer = arrived = asyncio.get_running_loop().create_future()
        try:
            if not self.chunks and not self.finished:
                self._release_producers()
                await arrived
        finally:
            self._consumer = None

    def finish(self) -> None:
        self.finished = True
        self._call_consumer()

    def abandon(self) -> None:
        """Nobody reads on: drop later chunks, and let no producer wait."""
        self.abandoned = True
        self._release_producers()

    def _call_consumer(self) -> None:
        if (consumer := self._consumer) is not None:
            self._consumer = None
            wake(consumer)

    def _release_producers(self) -> None:
        while self._producers:
            try:
                release = self._producers.popleft()
            except IndexError:
                return
            release()
