"""Many runs at once, a bounded number at a time, from inputs that may be lazy or endless."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator, Iterable
from typing import Any, TypeVar

from aiograph._bridge import Bridge
from aiograph._cleanup import all_ended

_T = TypeVar("_T")

LAZY_CONCURRENCY = 1000
"""How many runs are live at once when the inputs have no length and nothing sets a limit."""


async def _each(items: Iterable[_T] | AsyncIterable[_T]) -> AsyncGenerator[_T, None]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item


async def as_completed(
    inputs: Iterable[Any] | AsyncIterable[Any],
    start: Callable[[int, Any], Awaitable[Any]],
    limit: int,
    return_exceptions: bool,
) -> AsyncGenerator[tuple[int, Any], None]:
    """Yield each input's index and result. An input is read only when there is room for its run."""
    loop = asyncio.get_running_loop()
    room = asyncio.Semaphore(limit)
    results: asyncio.Queue[tuple[int, Any, BaseException | None] | None] = asyncio.Queue()
    live: set[asyncio.Task[None]] = set()
    started = 0

    async def work(index: int, input: Any) -> None:
        try:
            results.put_nowait((index, await start(index, input), None))
        except BaseException as error:
            results.put_nowait((index, None, error))

    async def feed() -> None:
        nonlocal started
        try:
            await room.acquire()
            async for input in _each(inputs):
                handle = loop.create_task(work(started, input))
                started += 1
                live.add(handle)
                handle.add_done_callback(live.discard)
                await room.acquire()
        finally:
            results.put_nowait(None)

    feeder = loop.create_task(feed())
    try:
        feeding, yielded = True, 0
        while feeding or yielded < started:
            if (outcome := await results.get()) is None:
                feeding = False
                continue
            index, result, error = outcome
            if error is not None and not (return_exceptions and isinstance(error, Exception)):
                error.add_note(f"In item {index} of the batch")
                raise error
            yielded += 1
            yield index, result if error is None else error
            room.release()
        feeder.result()  # An error in reading the inputs comes after the results of those before it.
    finally:
        if handles := [handle for handle in (feeder, *live) if handle.cancel()]:
            await all_ended(handles)


def iterate(items: AsyncGenerator[_T, None]) -> Generator[_T, None, None]:
    """Consume an async generator from sync code."""
    bridge = Bridge.borrow()

    async def advance() -> tuple[_T] | None:
        try:
            return (await anext(items),)
        except StopAsyncIteration:
            return None

    async def close() -> None:
        await items.aclose()

    try:
        while (item := bridge.run(advance())) is not None:
            yield item[0]
    finally:
        bridge.run(close())
        bridge.give_back()
