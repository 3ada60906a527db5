"""The driver of the sync calls: it steps coroutines on the caller's thread, with no asyncio loop running.

The engine and the savers are written once, as coroutines. Under an async call asyncio runs them. Under a
sync call a `SyncLoop` does, so the program's own code sees no running loop, and many greenlets can each have
one. It has the few methods of an asyncio loop that those coroutines use.

The program's async functions need a real loop. They run on a private one, while the `SyncLoop` is idle.
"""

from __future__ import annotations

import asyncio
import heapq
import os
import selectors
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from itertools import count
from typing import Any, TypeVar

_T = TypeVar("_T")
_KEPT_LOOPS = 4

active: ContextVar[SyncLoop | None] = ContextVar("aiograph_sync_loop", default=None)
"""The loop of the innermost sync call that the calling code was started by."""


def asyncio_task() -> asyncio.Task[Any] | None:
    """The asyncio task that is running on this thread, if any."""
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


class SyncLoop:
    """It runs only inside `run`, on whichever thread calls that."""

    def __init__(self) -> None:
        self.tasks = 0
        """How many coroutines it has that have not ended."""
        self.blocked_task: asyncio.Task[Any] | None = None
        """The asyncio task that made the sync call, as a notebook's cell does."""
        self.private: _PrivateLoop | None = None
        self._stood_still = 0.0
        self._stopped_at: float | None = time.monotonic()
        self._ready: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._timers: list[tuple[float, int, _Timer]] = []
        self._serials = count()
        self._wake: Callable[[], object] | None = None

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)  # type: ignore[arg-type]

    def create_task(
        self, coroutine: Coroutine[Any, Any, _T], *, context: Context | None = None
    ) -> asyncio.Future[_T]:
        return _Task(self, coroutine, copy_context() if context is None else context)

    def call_soon(self, fn: Callable[..., object], *args: Any, context: Context | None = None) -> None:
        """Safe from any thread. Only the engine's own callbacks come here, and they need no context."""
        self._ready.append((fn, args))
        if (wake := self._wake) is not None:
            self._wake = None
            with suppress(RuntimeError):  # Another thread has just woken it.
                wake()

    call_soon_threadsafe = call_soon

    def call_later(self, seconds: float, fn: Callable[..., object], *args: Any) -> _Timer:
        timer = _Timer(lambda: fn(*args))
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._serials), timer))
        return timer

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return self._stopped_at is None

    def time_running(self) -> float:
        """A clock that stands still between its runs, as its coroutines do while a stream is not read."""
        return (self._stopped_at or time.monotonic()) - self._stood_still

    def is_closed(self) -> bool:
        return False

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """A future calls this if nobody read its error: that of work which was abandoned."""

    def run(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        """Run `coroutine` to its end. Ctrl-C cancels it, lets it clean up, and is then raised."""
        task, now = self.create_task(coroutine), time.monotonic()
        self._stood_still, self._stopped_at = self._stood_still + now - (self._stopped_at or now), None
        try:
            self._run_until(task)
        except BaseException:
            if task.cancel():
                self._run_until(task)
            raise
        finally:
            self._stopped_at = time.monotonic()
            if not self.tasks and self.private is not None:
                self.private.give_back()
                self.private = None
        return task.result()

    def _run_until(self, task: asyncio.Future[Any]) -> None:
        self.blocked_task = asyncio_task()
        ready, timers = self._ready, self._timers
        while not task.done():
            if timers and timers[0][0] <= time.monotonic():
                heapq.heappop(timers)[2].fire()
            elif ready:
                fn, args = ready.popleft()
                fn(*args)
            else:
                self._idle(max(timers[0][0] - time.monotonic(), 0) if timers else None)

    def _idle(self, seconds: float | None) -> None:
        """Wait for a callback. It says how to wake it first and looks for one second, so none is missed."""
        try:
            if self.private is not None:
                self._wake = self.private.stop
                if not self._ready:
                    self.private.run(seconds)
            else:
                bell = threading.Lock()
                bell.acquire()
                self._wake = bell.release
                if not self._ready:
                    bell.acquire(timeout=-1 if seconds is None else seconds)
        finally:
            self._wake = None

    async def on_asyncio(self, fn: Callable[[], Awaitable[_T]]) -> _T:
        """Await `fn()` on the private loop. A cancel is passed on, and waited for."""

        async def call() -> tuple[Any, BaseException | None]:
            try:
                return await fn(), None
            except BaseException as error:  # Also Ctrl-C, which would otherwise break out of the loop.
                return None, error

        def tell(_: object) -> None:
            self.call_soon(lambda: None if ended.done() else ended.set_result(None))

        self.private = self.private or _PrivateLoop.borrow()
        task, ended = self.private.loop.create_task(call()), self.create_future()
        task.add_done_callback(tell)
        while not task.done():
            try:
                await ended
            except asyncio.CancelledError:
                task.cancel()
                ended = self.create_future()
        result, error = task.result()
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]


class _Timer:
    def __init__(self, fn: Callable[[], object]) -> None:
        self._fn: Callable[[], object] | None = fn

    def cancel(self) -> None:
        self._fn = None

    def fire(self) -> None:
        if self._fn is not None:
            self._fn()


class _Task(asyncio.Future[_T]):
    """A coroutine on a `SyncLoop`. As in asyncio, a cancel is raised where it waits."""

    __slots__ = ("_awaited", "_context", "_coroutine", "_owner", "_to_cancel")

    def __init__(self, loop: SyncLoop, coroutine: Coroutine[Any, Any, _T], context: Context) -> None:
        super().__init__(loop=loop)  # type: ignore[arg-type]
        self._owner, self._coroutine, self._context = loop, coroutine, context
        self._awaited: asyncio.Future[Any] | None = None
        self._to_cancel = False
        if context.get(active) is not loop:
            context.run(active.set, loop)
        loop.tasks += 1
        loop.call_soon(self._step)

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        self._to_cancel = self._awaited is None or not self._awaited.cancel()
        return True

    def _step(self, _: object = None) -> None:
        self._awaited = None
        try:
            if self._to_cancel:
                self._to_cancel = False
                awaited = self._context.run(self._coroutine.throw, asyncio.CancelledError())
            else:
                awaited = self._context.run(self._coroutine.send, None)
        except StopIteration as stop:
            self.set_result(stop.value)
        except BaseException as error:
            self.set_exception(error)
            if isinstance(error, KeyboardInterrupt):  # Nobody may be waiting for this task.
                self._owner.tasks -= 1
                raise
        else:
            self._awaited = awaited
            awaited.add_done_callback(self._step)
            if self._to_cancel:
                self.cancel()
            return
        self._owner.tasks -= 1


class _PrivateLoop:
    """A thread keeps these between its sync calls, because async clients stay bound to the loop they met.

    It is not uvloop, which takes several times as long to start and stop: most of what this one does.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._pid = os.getpid()

    @staticmethod
    def borrow() -> _PrivateLoop:
        while _kept.loops:
            if (private := _kept.loops.pop())._pid == os.getpid():
                return private
            _inherited.append(private)
        gevent = sys.modules.get("gevent.monkey")
        if gevent is not None and gevent.is_module_patched("threading"):
            return _GreenLoop()
        return _PrivateLoop(asyncio.new_event_loop())

    def give_back(self) -> None:
        if len(_kept.loops) < _KEPT_LOOPS:
            _kept.loops.append(self)

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)

    def run(self, seconds: float | None) -> None:
        """Run until `stop` or for `seconds`: on this thread, unless another loop is running here."""
        timer = None if seconds is None else self.loop.call_later(seconds, self.loop.stop)
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            thread = None
        else:
            thread = threading.Thread(target=self.loop.run_forever, name="aiograph-loop", daemon=True)
        try:
            if thread is None:
                self.loop.run_forever()
            else:
                thread.start()
                thread.join()
        finally:
            if thread is not None and thread.is_alive():  # Ctrl-C.
                self.stop()
                thread.join()
            if timer is not None:
                timer.cancel()

    def __del__(self) -> None:
        # Closing in a forked child would unregister the parent's sockets from the poller that they share.
        if self._pid == os.getpid() and not self.loop.is_running():
            with suppress(Exception):
                self.loop.close()


class _GreenLoop(_PrivateLoop):
    """For gevent. Greenlets share a thread, where one asyncio loop can run. So it stops before it waits."""

    def __init__(self) -> None:
        selector = selectors.DefaultSelector()
        self._wait, selector.select = selector.select, self._select  # type: ignore[method-assign]
        self._events: list[Any] = []
        self._patience: float | None = 0
        super().__init__(asyncio.SelectorEventLoop(selector))

    def _select(self, timeout: float | None = None) -> list[Any]:
        events, self._events = self._events, []
        self._patience = 0 if events else timeout
        self.loop.stop()
        return events

    def run(self, seconds: float | None) -> None:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            self.loop.run_forever()
            self._events = self._wait(
                min((s for s in (seconds, self._patience) if s is not None), default=None)
            )
        else:  # An async function in another greenlet is blocking in a sync call.
            time.sleep(0.001)


class _Kept(threading.local):
    def __init__(self) -> None:
        self.loops: list[_PrivateLoop] = []


_kept = _Kept()
_inherited: list[_PrivateLoop] = []
_background: tuple[int, SyncLoop] | None = None
_background_lock = threading.Lock()


def background_loop() -> SyncLoop:
    """A loop on a daemon thread, for the `@task`s of a node that is blocking its own loop."""
    global _background
    with _background_lock:
        if _background is None or _background[0] != os.getpid():
            loop = SyncLoop()

            async def for_ever() -> None:
                await loop.create_future()

            threading.Thread(target=loop.run, args=[for_ever()], name="aiograph-tasks", daemon=True).start()
            _background = os.getpid(), loop
        return _background[1]
