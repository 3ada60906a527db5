"""The sync calls: run a coroutine on a private event loop, on the caller's own thread.

A thread keeps its idle loops, because making one costs more than a short run. If the thread is already
running a loop, as in a notebook, that loop is set aside for the call, as it would be by any blocking call.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

_T = TypeVar("_T")
_KEPT_LOOPS = 4


def outside_loop(fn: Callable[..., _T], *args: Any) -> _T:
    """Call `fn` as if this thread ran no event loop, so that it may run one of its own."""
    loop = asyncio._get_running_loop()
    if loop is None:
        return fn(*args)
    task = asyncio.current_task(loop)
    if task is not None:
        asyncio._leave_task(loop, task)
    asyncio._set_running_loop(None)
    try:
        return fn(*args)
    finally:
        asyncio._set_running_loop(loop)
        if task is not None:
            asyncio._enter_task(loop, task)


class _PrivateLoop(asyncio.SelectorEventLoop):
    """Not uvloop, which takes several times as long to start and stop: most of what this one does."""


def in_sync_call() -> bool:
    """Whether the running loop is a sync call's, and so not one that the program's async clients live on."""
    return isinstance(asyncio._get_running_loop(), _PrivateLoop)


class Bridge:
    """A private loop, lent to one sync call or one sync stream at a time."""

    def __init__(self) -> None:
        self.loop = _PrivateLoop()
        self._pid = os.getpid()

    @staticmethod
    def borrow() -> Bridge:
        idle = _local.idle
        while idle:
            bridge = idle.pop()
            if bridge._pid == os.getpid():
                return bridge
            _inherited.append(bridge)
        return Bridge()

    def give_back(self) -> None:
        if len(_local.idle) < _KEPT_LOOPS:
            _local.idle.append(self)

    def run(self, coroutine: Coroutine[Any, Any, _T], context: Context | None = None) -> _T:
        """Run `coroutine` to its end. Ctrl-C cancels it, lets it clean up, and is then raised."""
        task = self.loop.create_task(coroutine, context=context)
        try:
            outside_loop(self.loop.run_until_complete, task)
        except BaseException:
            if not task.done():
                task.cancel()
                with suppress(asyncio.CancelledError, Exception):
                    outside_loop(self.loop.run_until_complete, task)
            raise
        return task.result()

    def __del__(self) -> None:
        # Closing in a forked child would unregister the parent's sockets from the poller that they share.
        if self._pid == os.getpid() and not self.loop.is_running():
            with suppress(Exception):
                self.loop.close()


class _Local(threading.local):
    def __init__(self) -> None:
        self.idle: list[Bridge] = []


_local = _Local()
_inherited: list[Bridge] = []


def run_sync(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Block until `coroutine` has run, in a copy of the current context."""
    bridge = Bridge.borrow()
    try:
        return bridge.run(coroutine)
    finally:
        bridge.give_back()


_background: tuple[int, asyncio.AbstractEventLoop] | None = None
_background_lock = threading.Lock()


def background_loop() -> asyncio.AbstractEventLoop:
    """A loop on a daemon thread, for work that starts while the run's own loop is set aside."""
    global _background
    with _background_lock:
        if _background is None or _background[0] != os.getpid():
            _background = os.getpid(), _PrivateLoop()
            threading.Thread(target=_background[1].run_forever, name="aiograph-loop", daemon=True).start()
        return _background[1]
