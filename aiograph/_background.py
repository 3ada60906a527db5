"""Background work of a server or a worker, in an anyio task group."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextvars import Context

import anyio

_Job = Callable[[], Awaitable[object]]
_PAUSE_AFTER_FAILURE = 1.0


class Background:
    """The group lives in a task of its own, so one task may start it and another stop it.

    Its work belongs to no request, and sees no request's context variables.
    """

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._jobs: asyncio.Queue[_Job | None] = asyncio.Queue()
        self._host = asyncio.create_task(self._run(), context=Context())

    async def _run(self) -> None:
        async with anyio.create_task_group() as group:
            while (job := await self._jobs.get()) is not None:
                group.start_soon(self.attempt, job)
            group.cancel_scope.cancel()

    async def attempt(self, job: _Job) -> bool:
        """Whether `job` succeeded. A failure is logged, and stops no other work."""
        try:
            await job()
        except Exception:
            self._logger.exception("Work in the background failed.")
            return False
        return True

    def soon(self, job: _Job) -> None:
        """After `stop`, this does nothing."""
        self._jobs.put_nowait(job)

    def every(self, seconds: float, job: _Job) -> None:
        async def repeat() -> None:
            while True:
                await anyio.sleep(seconds)
                if not await self.attempt(job):
                    await anyio.sleep(_PAUSE_AFTER_FAILURE)

        self.soon(repeat)

    async def stop(self) -> None:
        """Cancel all the work, and wait until it has ended."""
        self._jobs.put_nowait(None)
        await asyncio.wait([self._host])
