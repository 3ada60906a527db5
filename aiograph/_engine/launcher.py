"""Starts tasks, no more at once than their limits allow, and tells when they have ended."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from aiograph._core.wiring import Node
from aiograph._engine.run import Task
from aiograph._sync_loop import SyncLoop
from aiograph._waits import Loop, all_ended
from aiograph.errors import HALTS

Body = Callable[[Task, "Launcher"], Coroutine[Any, Any, None]]


class Launcher:
    """Lives on one loop. A task that has to wait for room is only a record, not a task of that loop.

    It launches either steps, or with `on_end` the calls of one task.
    """

    __slots__ = (
        "_body",
        "_limit",
        "_live",
        "_on_end",
        "_settled",
        "halted",
        "lines",
        "loop",
        "troubled",
        "unsettled",
    )

    def __init__(
        self, loop: Loop, body: Body, limit: int | None, on_end: Callable[[Task], None] | None = None
    ) -> None:
        self.loop = loop
        self.unsettled = 0
        self.halted = False
        self.troubled: tuple[Task, ...] = ()
        """The tasks of a step that ended with an error, in that order. A question is no error."""
        self._body, self._limit, self._on_end = body, limit, on_end
        self._live: dict[Task, asyncio.Future[None] | None] = {}
        self.lines: dict[Node | None, _Line] | None = None
        """The tasks that wait for room, once any has come under a limit."""
        self._settled: asyncio.Future[None] | None = None

    def launch(self, tasks: Sequence[Task]) -> asyncio.Future[None]:
        """Start a step. The future is done when all of `tasks` have ended, or one has failed."""
        self._settled = settled = self.loop.create_future()
        self.unsettled = len(tasks)
        context = None
        for task in tasks:
            if self._limit is None and task.node.body.window is None:
                if not self.halted:
                    self._start(task, None)
            else:
                context = context or copy_context()
                self._line_up(task, context)
        return settled

    def admit(self, task: Task, context: Context) -> None:
        """Start one more call, in a copy of `context`."""
        self.unsettled += 1
        if self.halted:
            self._never_started(task)
        else:
            self._line_up(task, context)

    def _line_up(self, task: Task, context: Context) -> None:
        if self.lines is None:
            self.lines = {}
        window = task.node.body.window
        node = None if window is None else task.node
        if (line := self.lines.get(node)) is None:
            line = self.lines[node] = _Line(window)
        line.waiting.append((task, context))
        self._fill()

    def _fill(self) -> None:
        for line in [*(self.lines or {}).values()]:
            while line.waiting and line.room != 0 and len(self._live) != self._limit and not self.halted:
                task, context = line.waiting.popleft()
                if line.room is not None:
                    line.room -= 1
                # Never the context of the task that just made room: its variables would leak into this one.
                self._start(task, context.copy())

    def _start(self, task: Task, context: Context | None) -> None:
        live = self._live
        live[task] = None
        task.loop = loop = self.loop
        handle = loop.create_task(self._body(task, self), context=context)
        if task in live:  # Under an eager task factory it may have ended already.
            live[task] = handle
            if type(loop) is not SyncLoop:
                task.strand = task.strand or handle

    def settle(self, task: Task) -> None:
        """The last thing that a task's body does."""
        self._live.pop(task, None)
        self.unsettled -= 1
        if self._on_end is not None:
            self._on_end(task)
        elif task.error is not None and not isinstance(task.error, asyncio.CancelledError):
            self._note_trouble(task)
        if self.lines is not None:
            if (line := self.lines.get(task.node)) is not None and line.room is not None:
                line.room += 1
            if isinstance(self.loop, asyncio.AbstractEventLoop) and self.loop.get_task_factory() is not None:
                self.loop.call_soon(self._fill)  # Tasks that end as they start would recurse.
            else:
                self._fill()
        if (self.halted or not self.unsettled) and (settled := self._settled) and not settled.done():
            settled.set_result(None)

    def _note_trouble(self, task: Task) -> None:
        is_halt = isinstance(task.error, HALTS)
        if not (is_halt and self.troubled):
            self.troubled += (task,)
        self.halted = self.halted or task.outcome.status == "failed"
        for line in (self.lines or {}).values() if is_halt else ():  # Those that run may finish.
            self.unsettled -= len(line.waiting)
            line.waiting.clear()

    def cancel(self) -> list[asyncio.Future[None]]:
        """Start nothing more, and cancel every live task that is not marked to finish. Return them all."""
        self.halted = True
        for line in (self.lines or {}).values():
            while line.waiting:
                self._never_started(line.waiting.popleft()[0])
        handles = []
        for task, handle in self._live.items():
            if handle is not None:
                handles.append(handle)
                if not task.stopping and not task.shielded:
                    handle.cancel()
                    # One that is cancelled before its first line never runs its body.
                    handle.add_done_callback(partial(self._cancelled, task))
                task.stopping = True
        return handles

    def _cancelled(self, task: Task, _handle: object) -> None:
        if not task.ended:
            self._never_started(task)

    def _never_started(self, task: Task) -> None:
        self._live.pop(task, None)
        task.strand = None
        if self._on_end is not None:
            self._on_end(task)

    async def stop(self) -> None:
        """`cancel`, and wait for the live tasks, even if cancelled."""
        await all_ended(self.cancel())


class _Line:
    __slots__ = ("room", "waiting")

    def __init__(self, room: int | None) -> None:
        self.room = room
        self.waiting: deque[tuple[Task, Context]] = deque()
