"""Long work on the program's values that neither holds up the event loop nor races with the code on it.

The work runs on a thread, so that it can stop anywhere and go on. But it takes turns with the loop: the loop
waits during each slice, so no coroutine changes a value while it is being read.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from queue import SimpleQueue

_SECONDS = 0.005
_here = threading.local()
Pause = Callable[[], bool]
"""Lets the loop run if the slice is over, and says whether it did."""


class _Abandoned(BaseException):
    pass


async def in_slices(work: Callable[[Pause], None], lock: threading.Lock) -> None:
    """Call `work`, which holds `lock` during each slice. What it raises is dropped.

    A loop has one such work at a time. Without a thread to spare, it is left undone.
    """
    if getattr(_here, "loop", None) is not (loop := asyncio.get_running_loop()):
        _here.loop, _here.turn = loop, asyncio.Lock()
    async with _here.turn:
        await _run(work, lock)


async def _run(work: Callable[[Pause], None], lock: threading.Lock) -> None:
    go_on: SimpleQueue[bool] = SimpleQueue()
    has_more: SimpleQueue[bool] = SimpleQueue()
    ends_at = 0.0

    def begin_slice() -> None:
        nonlocal ends_at
        is_wanted = go_on.get()
        lock.acquire()
        if not is_wanted:
            raise _Abandoned
        ends_at = time.monotonic() + _SECONDS

    def pause() -> bool:
        if time.monotonic() < ends_at:
            return False
        lock.release()
        has_more.put(True)
        begin_slice()
        return True

    def run() -> None:
        try:
            with suppress(Exception, _Abandoned):
                begin_slice()
                work(pause)
        finally:
            lock.release()
            has_more.put(False)

    try:
        threading.Thread(target=copy_context().run, args=[run], name="aiograph-encoder", daemon=True).start()
    except RuntimeError:
        return
    try:
        go_on.put(True)
        while has_more.get():
            await asyncio.sleep(0)
            go_on.put(True)
    finally:
        go_on.put(False)
