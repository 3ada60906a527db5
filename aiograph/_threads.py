"""Worker threads for sync code.

The threads are daemons, so an abandoned node never holds up exit. They start on demand, one at a time:
a burst of quick jobs is drained by a few threads, while jobs that block get one each.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from typing import Any, TypeVar

from aiograph._sync_loop import active

_T = TypeVar("_T")

MAX_THREADS = 1000
_IDLE_SECONDS = 10.0

_Job = tuple["asyncio.Future[Any]", Context, Callable[..., Any], tuple[Any, ...]]
_in_worker: ContextVar[bool] = ContextVar("aiograph_in_worker", default=False)


class Hold:
    """Keeps something until its maker, and each worker thread that began under it, have let go."""

    def __init__(self, release: Callable[[], None]) -> None:
        self._release, self._holders, self._lock = release, 1, threading.Lock()

    def join(self) -> bool:
        """False if it has been released already."""
        with self._lock:
            self._holders += self._holders > 0
            return self._holders > 0

    def let_go(self) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders:
                return
        self._release()


holds: ContextVar[tuple[Hold, ...]] = ContextVar("aiograph_holds", default=())
"""What a job keeps for as long as it runs, even if it is abandoned."""


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._jobs: deque[_Job] = deque()
        self._idle: list[threading.Lock] = []
        self._threads = 0
        self._waking = False  # A thread is on its way to the queue, and will call the next one.

    def is_busy(self) -> bool:
        return self._threads > len(self._idle)

    def submit(self, job: _Job) -> None:
        with self._lock:
            full = self._threads >= MAX_THREADS and not self._idle
            if not (job[1].get(_in_worker) and (full or self._jobs)):
                self._jobs.append(job)
                self._wake_one()
                return
        # A worker waits for this job. Behind a queue that fills the pool, both would wait for ever.
        threading.Thread(target=_do, args=job, name="aiograph-worker", daemon=True).start()

    def _wake_one(self) -> None:
        if self._waking:
            return
        if self._idle:
            self._idle.pop().release()
        elif self._threads < MAX_THREADS:
            try:
                threading.Thread(target=self._work, name="aiograph-worker", daemon=True).start()
            except RuntimeError:  # The system has no more threads: the ones we have will get to it.
                if self._threads:
                    return
                self._jobs.pop()
                raise
            self._threads += 1
        else:
            return
        self._waking = True

    def _work(self) -> None:
        bell = threading.Lock()
        bell.acquire()
        woken = True
        while True:
            with self._lock:
                if woken:
                    self._waking = woken = False
                job = self._jobs.popleft() if self._jobs else None
                if job is None:
                    self._idle.append(bell)
                elif self._jobs:
                    self._wake_one()
            if job is not None:
                _do(*job)
                del job
                continue
            if not bell.acquire(timeout=_IDLE_SECONDS):
                with self._lock:
                    if bell in self._idle:
                        self._idle.remove(bell)
                        self._threads -= 1
                        return
                bell.acquire()  # It was rung just as the wait ended.
            woken = True


def _do(future: asyncio.Future[Any], context: Context, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
    if held := context.get(holds):  # Before the look at the future: it is cancelled before its maker lets go.
        held = tuple(hold for hold in held if hold.join())
    result = error = None
    try:
        if future.cancelled():
            return
        result = context.run(_call, fn, args)
    except StopIteration as stop:  # A future refuses this one.
        error = RuntimeError("A sync function raised StopIteration.")
        error.__cause__ = stop
    except BaseException as raised:
        error = raised  # type: ignore[assignment]
    finally:
        for hold in held or ():
            hold.let_go()
    with suppress(RuntimeError):  # The loop has closed, so nobody waits.
        future.get_loop().call_soon_threadsafe(_report, future, result, error)


def _call(fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    _in_worker.set(True)
    if active.get() is not None:
        active.set(None)  # That loop runs on another thread.
    return fn(*args)


def _report(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)


def submit(future: asyncio.Future[_T], fn: Callable[..., _T], args: tuple[Any, ...]) -> asyncio.Future[_T]:
    """Call `fn` on a worker thread, in a copy of the current context. Cancelling `future` abandons it."""
    _pool.submit((future, copy_context(), fn, args))
    return future


def are_busy() -> bool:
    """Whether a worker thread may be running the program's code."""
    return _pool.is_busy()
