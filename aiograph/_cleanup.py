"""Waiting that a cancellation cannot cut short."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

_T = TypeVar("_T")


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
    """Wait for `handles` despite any cancellation, which is raised afterwards."""

    async def wait() -> None:
        # asyncio.wait suspends even for tasks that are done, so a cancel in every turn would starve it.
        if running := [handle for handle in handles if not handle.done()]:
            await asyncio.wait(running)

    await despite_cancel(wait)


def _anyio_shield() -> AbstractContextManager[Any]:
    anyio = sys.modules.get("anyio")  # A program that has not imported it has no scopes.
    return nullcontext() if anyio is None else anyio.CancelScope(shield=True)
