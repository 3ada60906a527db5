"""The loop of `keep_resuming`. A slow thread holds up no other, and a failure stops nothing."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from aiograph._engine.plan import Plan
from aiograph._engine.waking import Wake, look, ringing
from aiograph._waits import Signal, all_ended, running_loop
from aiograph.checkpoint.backend import DueRow
from aiograph.errors import GraphDrained, StorageError
from aiograph.runtime import RunControl

logger = logging.getLogger("aiograph")
_RETRY_SECONDS = 60.0
"""How long a thread is left alone after a try that failed and changed nothing."""


async def keep_resuming(
    plan: Plan, resume: Callable[[str, Wake], Awaitable[Any]], every: float, limit: int, control: RunControl
) -> None:
    running: dict[str, asyncio.Future[None]] = {}
    failed: dict[tuple[DueRow, ...], float] = {}
    room = Signal()

    async def see_to(thread_id: str, alarms: Sequence[DueRow]) -> None:
        try:
            if (wake := await look(plan.threads, alarms)) is not None:
                await resume(thread_id, wake)
        except GraphDrained:
            pass
        except Exception:
            failed[(*alarms,)] = time.monotonic()
            logger.exception("Thread %r was due, and continuing it failed.", thread_id)
        finally:
            del running[thread_id]
            room.set()

    try:
        while not control.drain_requested:
            failed = {alarms: at for alarms, at in failed.items() if time.monotonic() - at < _RETRY_SECONDS}
            plan.threads.check_open()
            try:
                due = await ringing(plan.threads, [plan.name])
            except StorageError as error:
                logger.error("The threads that are due cannot be read: %s", error)
                due = {}
            for thread_id, alarms in due.items():
                while len(running) >= limit:
                    await (room := Signal()).future()
                if thread_id not in running and (*alarms,) not in failed and not control.drain_requested:
                    running[thread_id] = running_loop().create_task(see_to(thread_id, alarms))
            await Signal().wait(every)
        while running:
            await (room := Signal()).future()
    finally:
        await all_ended([handle for handle in [*running.values()] if handle.cancel()])
