"""Ways to wait that work under both drivers: asyncio for the async calls, a `SyncLoop` for the sync ones.

A coroutine that awaits only these, and other coroutines like it, serves both kinds of call.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Coroutine, Generator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeAlias, TypeVar

from aiograph import _threads
from aiograph._sync_loop import SyncLoop, active, asyncio_task

_T = TypeVar("_T")
Loop: TypeAlias = asyncio.AbstractEventLoop | SyncLoop


def running_loop() -> Loop:
    """The loop that runs the calling coroutine."""
    own = active.get()
    if own is not None and asyncio_task() in (None, own.blocked_task):
        return own
    return asyncio.get_running_loop()


def loop_here() -> Loop | None:
    """`running_loop()`, or `None` on a thread that runs none."""
    try:
        return running_loop()
    except RuntimeError:
        return None


def blocks() -> bool:
    """Whether a sync call runs the calling coroutine, so that asyncio's own functions cannot be used."""
    return active.get() is not None and type(running_loop()) is SyncLoop


def in_sync_call() -> bool:
    """Whether the caller runs on a loop of ours, and so not one that the program's async clients live on."""
    return (own := active.get()) is not None and turns_with(running_loop(), own)


def turns_with(loop: Loop | None, other: Loop | None) -> bool:
    """Whether `loop` is `other`, or the private loop that `other` runs for async code."""
    if isinstance(other, SyncLoop) and other.private is not None and loop is other.private.loop:
        return True
    return loop is other and loop is not None


def run_blocking(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Run a coroutine that waits only through this module, on this thread and in a copy of its context."""
    return SyncLoop().run(coroutine)


def iterate(items: AsyncGenerator[_T, None], *, needs_asyncio: bool = False) -> Generator[_T, None, None]:
    """Consume an async generator from sync code. Tasks that it starts run while it is being read."""
    loop, end = SyncLoop(), object()

    async def call(step: Callable[[], Awaitable[Any]]) -> Any:
        return await (loop.on_asyncio(step) if needs_asyncio else step())

    held = loop.create_task(Signal().wait())  # While the loop has a task, it keeps its private loop.
    try:
        while (item := loop.run(call(lambda: anext(items, end)))) is not end:
            yield item
    finally:
        held.cancel()
        loop.run(call(items.aclose))


def on_asyncio(fn: Callable[[], Awaitable[_T]]) -> Awaitable[_T]:
    """Await `fn()`, which may use asyncio freely, as the program's async functions do."""
    loop = running_loop()
    return loop.on_asyncio(fn) if isinstance(loop, SyncLoop) else fn()


def run_sync(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """`run_blocking` for a coroutine that uses asyncio itself."""
    loop = SyncLoop()
    return loop.run(loop.on_asyncio(lambda: coroutine))


def in_thread(fn: Callable[..., _T], *args: Any) -> Awaitable[_T]:
    """Call `fn` where it holds nothing up: on a worker thread, unless a sync call has nothing else to do."""
    loop = running_loop()
    if isinstance(loop, SyncLoop) and loop.tasks == 1:
        return _call(fn, args)
    return _threads.submit(loop.create_future(), fn, args)


async def _call(fn: Callable[..., _T], args: tuple[Any, ...]) -> _T:
    return fn(*args)


async def sleep(seconds: float) -> None:
    await Signal().wait(seconds)


def wake(future: asyncio.Future[None]) -> None:
    """Resolve `future` from any thread, unless it is done or its loop has closed."""
    loop = future.get_loop()
    try:
        is_here = loop is asyncio.get_running_loop()
    except RuntimeError:
        is_here = False
    if not is_here:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(_resolve, [future])
    elif not future.done():
        future.set_result(None)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


class Signal:
    """A one-time event that belongs to no loop or thread.

    It needs no lock. A waiter signs up and then looks at `is_set`, and `set` does the two in reverse.
    """

    __slots__ = ("_waiters", "is_set")

    def __init__(self, is_set: bool = False) -> None:
        self.is_set = is_set
        self._waiters: dict[Loop, list[asyncio.Future[None]]] = {}

    def future(self) -> asyncio.Future[None]:
        """A future of the running loop that is done once it is set. Cancelling it affects no other."""
        loop = running_loop()
        future: asyncio.Future[None] = loop.create_future()
        if not self.is_set:
            self._waiters.setdefault(loop, []).append(future)
        if self.is_set:
            _resolve([future])
        return future

    async def wait(self, timeout: float | None = None) -> bool:
        """Wait until it is set, or for `timeout` seconds, and return whether it is set."""
        future = self.future()
        timer = None if timeout is None else running_loop().call_later(timeout, _resolve, [future])
        try:
            await future
        finally:
            if timer is not None:
                timer.cancel()
        return self.is_set

    def set(self) -> None:
        """Wake every waiter, with one message to each loop."""
        self.is_set = True
        while self._waiters:
            try:
                loop, futures = self._waiters.popitem()
                loop.call_soon_threadsafe(_resolve, futures)
            except (KeyError, RuntimeError):  # Another thread set it too, or the loop has closed.
                continue


async def despite_cancel(wait: Callable[[], Awaitable[_T]]) -> _T:
    """Await `wait()` until it ends by itself, then raise any cancellation that came meanwhile.

    `wait` is called again after each cancellation, so cancelling what it returns must lose nothing.
    Both guards are needed: `Task.cancel()` pierces an anyio shield, and a cancelled anyio scope cancels
    every await anew, which would make the loop spin.
    """
    try:
        return await wait()
    except asyncio.CancelledError as error:
        cancelled = error
    with _anyio_shield():
        while True:
            try:
                await wait()
            except asyncio.CancelledError:
                continue
            except Exception as error:
                cancelled.add_note(f"While cleaning up: {error!r}")
            break
    raise cancelled


async def all_ended(handles: Collection[asyncio.Future[Any]]) -> None:
    """Wait for tasks of the running loop despite any cancellation, which is raised afterwards."""
    running, ended = {handle for handle in handles if not handle.done()}, Signal()

    def tell(handle: asyncio.Future[Any]) -> None:
        running.discard(handle)
        if not running:
            ended.set()

    if running:
        for handle in running:
            handle.add_done_callback(tell)
        await despite_cancel(ended.future)


def _anyio_shield() -> AbstractContextManager[Any]:
    anyio = sys.modules.get("anyio")  # A program that has not imported it has no scopes.
    return nullcontext() if anyio is None or blocks() else anyio.CancelScope(shield=True)
