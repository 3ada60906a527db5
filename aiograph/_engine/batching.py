"""Many runs at once, a bounded number at a time, from inputs that may be lazy or endless."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

from aiograph._marks import add_note
from aiograph._waits import Signal, all_ended, running_loop
from aiograph.errors import HALTS

_T = TypeVar("_T")

LAZY_CONCURRENCY = 1000
"""How many runs are live at once when the inputs have no length and nothing sets a limit."""
item: ContextVar[tuple[object, int] | None] = ContextVar("aiograph_item", default=None)
"""The batch that the calling code works for, and the index of its input."""


async def _each(items: Iterable[_T] | AsyncIterable[_T]) -> AsyncGenerator[_T, None]:
    if isinstance(items, AsyncIterable):
        async for each in items:
            yield each
    else:
        for each in items:
            yield each


async def as_completed(
    inputs: Iterable[Any] | AsyncIterable[Any],
    start: Callable[[int, Any], Awaitable[Any]],
    limit: int,
    return_exceptions: bool,
    *,
    returns_halts: bool = False,
) -> AsyncGenerator[tuple[int, Any], None]:
    """Yield each input's index and result. An input is read only when there is room for its run.

    After a halt no more inputs are read, and it is raised once the live runs have ended. With
    `returns_halts`, it is instead the result of each input that it stops.
    """
    loop, batch, halt = running_loop(), object(), None
    results: deque[tuple[int, Any, BaseException | None]] = deque()
    live: set[asyncio.Future[None]] = set()
    started = yielded = 0
    news, room = Signal(), Signal()

    async def work(index: int, input: Any) -> None:
        item.set((batch, index))
        try:
            result = await start(index, input)
        except BaseException as error:
            results.append((index, None, error))
        else:
            results.append((index, result, None))
        news.set()

    async def feed() -> None:
        nonlocal started, room
        async for input in _each(inputs):
            live.add(handle := loop.create_task(work(started, input)))
            handle.add_done_callback(live.discard)
            started += 1
            if started - yielded >= limit:
                await (room := Signal()).future()

    feeder = loop.create_task(feed())
    feeder.add_done_callback(lambda _: news.set())
    try:
        while not feeder.done() or yielded < started:
            if not results:
                await (news := Signal()).future()
                continue
            index, result, error = results.popleft()
            if isinstance(error, HALTS) and not returns_halts:
                halt = halt or error
                feeder.cancel()
                yielded += 1
                continue
            if error is not None and not (return_exceptions and isinstance(error, Exception)):
                add_note(error, f"In item {index} of the batch")
                raise error
            yield index, result if error is None else error
            yielded += 1
            room.set()
        if halt is not None:
            raise halt
        feeder.result()  # An error in reading the inputs comes after the results of those before it.
    finally:
        await all_ended([handle for handle in (feeder, *live) if handle.cancel()])
