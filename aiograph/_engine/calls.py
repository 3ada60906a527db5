"""Calls: child tasks that a node starts mid-step, such as tool calls and `@task` functions.

Each has its own id, questions and stored result, so one that finished is not made again when its owner
is retried or resumed. The owner ends only after its calls have.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Generator, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

from aiograph._bridge import background_loop
from aiograph._cleanup import all_ended, despite_cancel
from aiograph._context import current
from aiograph._engine.launcher import Launcher
from aiograph._engine.perform import begin, end
from aiograph._engine.plan import Node
from aiograph._engine.policies import finishing
from aiograph._engine.questions import still_waits
from aiograph._engine.task import Task
from aiograph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand

_T = TypeVar("_T")


class ThreadFuture(concurrent.futures.Future[_T]):
    """The future of a call made from sync code."""

    seen = False

    def result(self, timeout: float | None = None) -> _T:
        self.seen = True
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.seen = True
        return super().exception(timeout)

    def __await__(self) -> Generator[Any, None, _T]:
        return asyncio.wrap_future(self).__await__()


_Future = asyncio.Future[Any] | ThreadFuture[Any]
_creating = threading.Lock()


class Calls:
    """The calls of one task. `spawn` works from any thread; the rest happens on the launcher's loop."""

    def __init__(self, owner: Task) -> None:
        self._owner = owner
        self._launcher = Launcher(owner.loop or background_loop(), self._perform, owner.run.max_concurrency)
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._open: dict[Task, _Future] = {}
        self._unfinished: list[tuple[Task, _Future]] = []
        self._idle: asyncio.Future[None] | None = None

    @staticmethod
    def of(owner: Task) -> Calls:
        with _creating:
            if owner.calls is None:
                owner.calls = Calls(owner)
            return owner.calls

    def spawn(self, node: Node, input: Any, *, key: str = "", hidden: bool = False) -> _Future:
        owner, loop = self._owner, self._launcher.loop
        task = Task(owner.run, node, input)
        with self._lock:
            name = f"{node.name}:{key}" if key else node.name
            task.index = self._counts[name]
            self._counts[name] += 1
        task._key = f"{owner.key}|{name}:{task.index}"
        task.owner, task.hidden = owner, hidden
        task.on_progress, task.on_heartbeat = owner.on_progress, owner.on_heartbeat
        if loop is asyncio._get_running_loop():
            future: _Future = loop.create_future()
            self._admit(task, future, copy_context())
        else:
            future = ThreadFuture()
            loop.call_soon_threadsafe(self._admit, task, future, copy_context())
        return future

    def _admit(self, task: Task, future: _Future, context: Context) -> None:
        if self._launcher.halted or self._owner.ended:
            future.cancel()
            return
        if (record := task.run.records.get(task.key)) is not None:
            task.restore(record)
            if still_waits(task):
                task.status, task.error = "interrupted", GraphInterrupt(task.interrupts)
        if task.status == "pending":
            self._open[task] = future
            self._launcher.admit(task, context)
        else:
            self._resolve(task, future)

    async def _perform(self, task: Task, launcher: Launcher) -> None:
        error = None
        try:
            begin(task)
            result = await task.node.call(task.input, task)
            if task.calls is not None:
                await task.calls.join()
            task.result = result
        except BaseException as raised:
            error = raised if task.calls is None else await task.calls.wind_up(raised)
        try:
            end(task, error, last=False)
            if task.status == "done":
                task.run.records[task.key] = task.to_record()
            elif task.status == "interrupted":
                task.error = GraphInterrupt(task.interrupts)
        finally:
            self._resolve(task, self._open.pop(task))
            launcher.settle(task)
            if not self._open and self._idle is not None and not self._idle.done():
                self._idle.set_result(None)

    def _resolve(self, task: Task, future: _Future) -> None:
        if task.status != "done":
            self._unfinished.append((task, future))
        if future.done():
            return
        if task.status == "done":
            future.set_result(task.result)
        elif task.error is None or isinstance(task.error, asyncio.CancelledError):
            future.cancel()
        else:
            future.set_exception(task.error)

    async def _at_home(self, work: Callable[[], Awaitable[None]]) -> None:
        loop = self._launcher.loop
        if loop is asyncio.get_running_loop():
            await work()
        else:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work(), loop))  # type: ignore[arg-type]

    async def _wait(self) -> None:
        while self._open:
            self._idle = self._launcher.loop.create_future()
            await self._idle

    async def _stop(self) -> None:
        try:
            await self._launcher.stop()
        finally:
            for future in self._open.values():  # These never started.
                future.cancel()
            self._open.clear()

    async def join(self) -> None:
        """Wait for the calls of an owner that has returned, and raise what it did not look at."""
        await self._at_home(self._wait)
        for task, future in self._unfinished:
            unseen = not future.seen if isinstance(future, ThreadFuture) else future._log_traceback
            if task.error is not None and not future.cancelled() and (unseen or task.status == "interrupted"):
                raise task.error

    async def wind_up(self, error: BaseException) -> BaseException:
        """End the calls of an owner that raised `error`, and return what the owner ends with.

        After a question the other calls finish, and their questions join it. Anything else cancels them.
        """
        try:
            if isinstance(error, GraphBubbleUp):
                await self._at_home(self._wait)
        except asyncio.CancelledError as cancelled:
            error = cancelled
        try:
            await despite_cancel(lambda: self._at_home(self._stop))
        except asyncio.CancelledError as cancelled:
            error = cancelled
        for _, future in self._unfinished:
            if not future.cancelled():
                future.exception()  # Seen: the error is in the task's record.
        if not isinstance(error, GraphInterrupt):
            return error
        calls = sorted((task for task, _ in self._unfinished), key=lambda task: task.index)
        asked = [q for task in calls if task.status == "interrupted" for q in task.interrupts]
        return GraphInterrupt([*{q.id: q for q in (*error.args[0], *asked)}.values()])


@dataclass(frozen=True, slots=True)
class Call:
    """Work that `gather_calls` runs as a task of its own. `key` tells it from others of the same name."""

    key: str
    name: str
    fn: Callable[[], Awaitable[Any]]
    finish_on_cancel: bool = False


def _invoke(fn: Callable[[], Awaitable[Any]], _task: Task) -> Awaitable[Any]:
    return fn()


async def gather_calls(calls: Sequence[Call]) -> list[Any]:
    """Run `calls` concurrently and return their results in order.

    A failure is raised at once. Questions and commands to the parent graph wait for the other calls.
    """
    owner = current.get()
    if not isinstance(owner, Task) or owner.ended:
        return await _gather_outside(calls)
    futures = []
    for call in calls:
        name = call.name.replace("|", "_").replace(":", "_")
        node = Node(name, finishing(_invoke) if call.finish_on_cancel else _invoke, owner.node.read)
        future = Calls.of(owner).spawn(node, call.fn, key=call.key, hidden=True)
        futures.append(asyncio.wrap_future(future) if isinstance(future, ThreadFuture) else future)
    waiting, shielded = set(futures), owner.shielded
    # If every call will finish, so does their owner: then its writes survive even a new input.
    owner.shielded = shielded or all(call.finish_on_cancel for call in calls)
    try:
        while waiting:
            done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_EXCEPTION)
            for future in done:
                if not isinstance(future.exception(), GraphBubbleUp):
                    future.result()
    finally:
        owner.shielded = shielded
    raised = [error for future in futures if (error := future.exception()) is not None]
    if raised and all(isinstance(error, ParentCommand) for error in raised):
        raised[0].args = tuple(command for error in raised for command in error.args)
    if raised:
        raise next((error for error in raised if isinstance(error, GraphInterrupt)), raised[0])
    return [future.result() for future in futures]


async def _gather_outside(calls: Sequence[Call]) -> list[Any]:
    handles = [asyncio.ensure_future(call.fn()) for call in calls]
    try:
        if handles:
            await asyncio.wait(handles, return_when=asyncio.FIRST_EXCEPTION)
        for handle in handles:
            if handle.done():
                handle.result()
        return [handle.result() for handle in handles]
    finally:
        for call, handle in zip(calls, handles, strict=True):
            if not call.finish_on_cancel:
                handle.cancel()
        if not all(handle.done() for handle in handles):
            await all_ended(handles)
