"""Starts tasks, no more at once than their limits allow, and tells when they have all settled."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context, copy_context
from typing import Any

from aiograph._cleanup import all_ended
from aiograph._engine.plan import Node
from aiograph._engine.task import Task

Body = Callable[[Task, "Launcher"], Coroutine[Any, Any, None]]


class Launcher:
    """Lives on one event loop. A task that has to wait for room is only a record, not an asyncio task."""

    __slots__ = ("_body", "_limit", "_live", "_settled", "halted", "lines", "loop", "unsettled")

    def __init__(self, loop: asyncio.AbstractEventLoop, body: Body, limit: int | None) -> None:
        self.loop = loop
        self.unsettled = 0
        self.halted = False
        self._body = body
        self._limit = limit
        self._live: dict[Task, asyncio.Task[None] | None] = {}
        self.lines: dict[Node | None, _Line] | None = None
        """The tasks that wait for room, once any has come under a limit."""
        self._settled: asyncio.Future[None] | None = None

    def launch(self, tasks: list[Task]) -> asyncio.Future[None]:
        """Start a step. The future is done when all of `tasks` have settled, or on `halt()`."""
        self._settled = settled = self.loop.create_future()
        self.unsettled = len(tasks)
        context = None
        for task in tasks:
            if self._limit is None and task.node.window is None:
                if not self.halted:
                    self._start(task, None)
            else:
                context = context or copy_context()
                self._line_up(task, context)
        return settled

    def admit(self, task: Task, context: Context) -> None:
        """Start one more task, in a copy of `context`."""
        self.unsettled += 1
        self._line_up(task, context)

    def _line_up(self, task: Task, context: Context) -> None:
        if self.lines is None:
            self.lines = {}
        node = None if task.node.window is None else task.node
        if (line := self.lines.get(node)) is None:
            line = self.lines[node] = _Line(task.node.window)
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
        if task in live:  # Under an eager task factory it may have settled already.
            live[task] = handle

    def settle(self, task: Task) -> None:
        """The last thing that a task's body does."""
        del self._live[task]
        self.unsettled -= 1
        if self.lines is not None:
            if (line := self.lines.get(task.node)) is not None and line.room is not None:
                line.room += 1
            if _is_eager(self.loop):
                self.loop.call_soon(self._fill)  # Tasks that end as they start would recurse.
            else:
                self._fill()
        if not self.unsettled and (settled := self._settled) is not None and not settled.done():
            settled.set_result(None)

    def halt(self) -> None:
        """Start nothing more, and wake the run."""
        self.halted = True
        if self._settled is not None and not self._settled.done():
            self._settled.set_result(None)

    async def stop(self) -> None:
        """Cancel every live task, but for those marked to finish, and wait for all, even if cancelled."""
        self.halted = True
        handles = []
        for task, handle in self._live.items():
            if handle is not None:
                handles.append(handle)
                if not task.stopping and not task.shielded:
                    handle.cancel()
                task.stopping = True
        if handles:
            await all_ended(handles)


class _Line:
    __slots__ = ("room", "waiting")

    def __init__(self, room: int | None) -> None:
        self.room = room
        self.waiting: deque[tuple[Task, Context]] = deque()


def _is_eager(loop: asyncio.AbstractEventLoop) -> bool:
    return loop.get_task_factory() is not None
