"""Hearing that the process is asked to stop.

An ASGI server ends the lifespan only after the last response, and a stream lasts as long as its run. So a
drain has to begin at the signal.
"""

from __future__ import annotations

import asyncio
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any


@contextmanager
def on_shutdown_signal(callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback` on this loop at SIGTERM or SIGINT, as well as the handler that is there now."""
    loop = asyncio.get_running_loop()
    earlier: dict[int, Any] = {}

    def handle(number: int, frame: FrameType | None) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(callback)
        earlier[number](number, frame)

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            if callable(handler := signal.getsignal(number)):
                earlier[number] = handler
                signal.signal(number, handle)
    try:
        yield
    finally:
        for taken, handler in earlier.items():
            if signal.getsignal(taken) is handle and threading.current_thread() is threading.main_thread():
                signal.signal(taken, handler)
