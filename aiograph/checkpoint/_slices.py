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
from queue import SimpleQueue

_SECONDS = 0.005
Pause = Callable[[], bool]
"""Lets the loop run if the slice is over, and says whether it did."""


class _Abandoned(BaseException):
    pass


async def in_slices(work: Callable[[Pause], None], lock: threading.Lock) -> None:
    """Call `work`, which holds `lock` during each slice. What it raises is dropped."""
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

    threading.Thread(target=run, name="aiograph-encoder", daemon=True).start()
    try:
        go_on.put(True)
        while has_more.get():
            await asyncio.sleep(0)
            go_on.put(True)
    finally:
        go_on.put(False)
