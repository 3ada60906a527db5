"""Calls: child tasks that a node starts in mid-step, such as tool calls and `@task` functions.

Each has its own id, questions and stored result, so one that finished is not made again when its owner
is retried or resumed. The owner ends only after its calls have.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import sys
import threading
from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import lru_cache
from typing import Any, TypeVar

from aiograph._context import current
from aiograph._core.copies import afresh
from aiograph._core.wiring import Action, Body, Due, Node
from aiograph._engine.attempt import shift_for
from aiograph._engine.launcher import Launcher
from aiograph._engine.perform import perform, save
from aiograph._engine.policies import finishing, recall, remember
from aiograph._engine.run import Run, Task
from aiograph._record import Record
from aiograph._sync_loop import SyncLoop, background_loop
from aiograph._waits import Loop, Signal, all_ended, despite_cancel, loop_here, running_loop
from aiograph.errors import (
    HALTS,
    GraphBubbleUp,
    GraphInterrupt,
    ParentCommand,
    is_invalid_resume,
)
from aiograph.types import Command

_T = TypeVar("_T")
_creating = threading.Lock()


class _ThreadFuture(concurrent.futures.Future[_T]):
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


class _LoopFuture(asyncio.Future[_T]):
    """The future of a call made from async code."""

    seen = False

    def result(self) -> _T:
        self.seen = True
        return super().result()

    def exception(self) -> BaseException | None:
        self.seen = True
        return super().exception()

    def __await__(self) -> Generator[Any, None, _T]:
        self.seen = True
        return super().__await__()


Future = _LoopFuture[Any] | _ThreadFuture[Any]


def lets_others_finish(error: BaseException | None) -> bool:
    """A question, a refused answer or a command waits for the work beside it. A failure cancels that work."""
    return error is None or isinstance(error, GraphBubbleUp) or is_invalid_resume(error)


def _error_of(task: Task) -> BaseException | None:
    """What an ended call raises in its caller."""
    if task.status == "done":
        return None
    if task.error is None and task.status == "interrupted":
        return GraphInterrupt(task.outcome.questions)
    return task.error or asyncio.CancelledError()


class Calls:
    """The calls of one attempt of a task. Every method works from any thread and loop."""

    def __init__(self, owner: Task) -> None:
        self._owner = owner
        self._lock = threading.Lock()
        self._launchers: dict[Loop, Launcher] = {}
        self._open: dict[Task, Callable[[Task], None]] = {}
        self._subgraphs: set[Run] = set()
        self._subgraphs_stopped: Signal | None = None
        self._changed = Signal()
        self._stopped = False
        self._unfinished: list[Task] = []
        self._futures: dict[Task, Future] = {}
        self._failed: dict[Task, Exception] = {}
        """The `@task`s that have failed, until `keep_failures` has stored their errors."""
        self._asked: list[Any] = []
        self._at_end: list[Callable[[], None]] = []

    @staticmethod
    def of(owner: Task) -> Calls:
        with _creating:
            if not isinstance(calls := owner.calls, Calls):
                calls = owner.calls = Calls(owner)
            return calls

    def spawn(self, node: Node, input: Any, content: Any) -> Future:
        """Start a call of a `@task`."""
        owner, here = self._owner, loop_here()
        future: Future = (
            _LoopFuture(loop=here) if isinstance(here, asyncio.AbstractEventLoop) else _ThreadFuture()
        )
        number, former = owner.number(node.name, content, races := owner.races)
        name = f"{node.name}:{number}:0" if races else f"{node.name}:{number}"
        if former is not None and not self._is_known(name) and self._is_known(f"{node.name}:{former}"):
            name = f"{node.name}:{former}"
        task = self.new_task(node, name, 0 if races else number, input)
        self._futures[task] = future
        if redone := self._node_task().outcome.notes.get("redone", {}).get(task.due.key):
            owner.attempt.shift += shift_for(redone)
        self.start(task, owner.loop or background_loop(), self._resolve)
        return future

    def _node_task(self) -> Task:
        return next(task for task in self._owner.enclosing() if task.owner is None)

    def _failed_attempts(self) -> int:
        return sum(len(task.outcome.errors) for task in self._owner.enclosing())

    def keep_failures(self) -> None:
        """The owner goes on after errors that it has caught. When it runs again, they must come again.

        Otherwise it would take another path, and get the results and answers of this one. That holds until
        the owner itself fails: then its calls get a new chance.
        """
        for task in [task for task in [*self._failed] if self._futures[task].seen]:
            if (error := self._failed.pop(task, None)) is not None:
                result = [remember(error, partly=True), self._failed_attempts()]
                task.outcome = task.outcome._replace(result=result)
                save(task)

    def _is_known(self, name: str) -> bool:
        return f"{self._owner.due.key}|{name}" in self._owner.position.outcomes

    def new_task(self, node: Node, name: str, number: int, input: Any) -> Task:
        owner, run = self._owner, self._owner.run
        due = Due(node, f"{owner.due.key}|{name}", None, number)
        task = Task(run, owner.position, due, node, input, owner)
        outcome = run.call_outcomes.get((owner.position.step, due.key)) or owner.position.outcomes.get(
            due.key
        )
        if outcome is not None:
            task.resume(outcome._replace(result=afresh(outcome.result)) if self._may_repeat() else outcome)
            if outcome.status == "failed" and outcome.result:
                code, failed_attempts = outcome.result
                task.error = recall(code) if failed_attempts == self._failed_attempts() else None
                task.outcome = outcome if task.error else task.outcome._replace(result=None)
        if owner.attempt.on_heartbeat is not None:
            task.attempt.on_progress, task.attempt.on_heartbeat = (
                owner.attempt.on_progress,
                owner.attempt.on_heartbeat,
            )
        return task

    def _may_repeat(self) -> bool:
        """Whether a retry may ask for a result again, after its caller has changed it in place."""
        run = self._owner.run
        return any(task.run is run and task.node.body.retries for task in self._owner.enclosing())

    def start(self, task: Task, loop: Loop, on_end: Callable[[Task], None]) -> None:
        with self._lock:
            self._open[task] = on_end
            runs = task.status == "pending" and not self._stopped and not self._owner.ended
            if runs and (launcher := self._launchers.get(loop)) is None:
                limit = task.run.settings.max_concurrency
                launcher = self._launchers[loop] = Launcher(loop, perform, limit, self._ended)
        if not runs or launcher is None:
            self._ended(task)
        elif type(loop) is not SyncLoop and loop is loop_here():
            launcher.admit(task, copy_context())
        else:
            loop.call_soon_threadsafe(launcher.admit, task, copy_context())

    def _ended(self, task: Task) -> None:
        for key, value in task.outcome.writes or ():  # What it pushed is stored with it, for a resume.
            self._owner.push(key, value)
        if task.status != "done":
            self._unfinished.append(task)
            self._owner.attempt.starved |= isinstance(task.error, HALTS)
        elif task.ended and self._may_repeat():
            kept = task.outcome._replace(result=afresh(task.outcome.result))
            task.run.call_outcomes[task.position.step, task.due.key] = kept
        self._open[task](task)
        with self._lock:
            del self._open[task]
            at_end: Sequence[Callable[[], None]] = ()
            if not self._open:
                self._launchers = {}  # They refer back to this object.
                at_end, self._at_end = self._at_end, []
        for fn in at_end:
            fn()
        self._changed.set()

    def once_ended(self, fn: Callable[[], None]) -> None:
        """Call `fn` as soon as no call is open."""
        with self._lock:
            if self._open:
                self._at_end.append(fn)
                return
        fn()

    def _resolve(self, task: Task) -> None:
        future, error = self._futures[task], _error_of(task)
        if error is None:
            del self._futures[task]
        elif isinstance(error, Exception) and task.status == "failed" and task.run.recorder is not None:
            self._failed[task] = error

        def resolve() -> None:
            if future.done():
                return
            if error is None:
                future.set_result(task.outcome.result)
            elif isinstance(error, asyncio.CancelledError):
                future.cancel()
            else:
                future.set_exception(error)
                if isinstance(future, _LoopFuture):
                    asyncio.Future.exception(future)  # If nobody looks at it, `join` raises it.

        if isinstance(future, _ThreadFuture) or future.get_loop() is loop_here():
            resolve()
        else:
            with suppress(RuntimeError):  # The caller's loop has closed.
                future.get_loop().call_soon_threadsafe(resolve)

    def subgraph_began(self, run: Run) -> None:
        """A racing coroutine runs a subgraph. If another asks a question, the owner waits for it."""
        self._subgraphs.add(run)

    def subgraph_ended(self, run: Run) -> None:
        self._asked += run.interrupts
        self._leave(run)
        self._changed.set()

    def _leave(self, run: Run | None) -> None:
        with self._lock:
            self._subgraphs.discard(run)
            if not self._subgraphs and (stopped := self._subgraphs_stopped) is not None:
                self._subgraphs_stopped = None
                stopped.set()

    async def let_subgraphs_stop(self, halted: Run | None) -> None:
        """A halt is on its way to the owner's code, from the subgraph `halted` or from a call.

        A `TaskGroup` there would cancel the other subgraphs in mid-node. They are about to stop as well.
        """
        with self._lock:
            stopped = self._subgraphs_stopped = self._subgraphs_stopped or Signal()
        self._leave(halted)
        await stopped.future()

    async def _wait(self, subgraphs: bool = False) -> None:
        while True:
            changed = self._changed = Signal()
            if not self._open and not (subgraphs and self._subgraphs):
                return
            await changed.future()

    def cancel_on(self, loop: Loop) -> None:
        if (launcher := self._launchers.get(loop)) is not None:
            launcher.cancel()

    async def join(self) -> None:
        """Wait for the calls of an owner that has returned, and raise what it did not look at."""
        if self._open:
            await self._wait()
        for task in self._unfinished:
            future, error = self._futures.get(task), _error_of(task)
            unseen = future is not None and not future.seen and not future.cancelled()
            if error is not None and (task.status == "interrupted" or (unseen and task.error is not None)):
                raise error

    async def wind_up(self, error: BaseException) -> BaseException:
        """End the calls of an owner that raised `error`, and return what the owner ends with.

        After a question the other calls finish, and their questions join it. A failure cancels them.
        """
        try:
            if lets_others_finish(error):
                await self._wait(subgraphs=True)
        except asyncio.CancelledError as cancelled:
            error = cancelled
        with self._lock:
            self._stopped = True
        for loop, launcher in self._launchers.items():
            if loop is running_loop():
                launcher.cancel()
            else:
                with suppress(RuntimeError):  # A loop that has closed has no tasks.
                    loop.call_soon_threadsafe(launcher.cancel)
        try:
            await despite_cancel(self._wait)
        except asyncio.CancelledError as cancelled:
            error = cancelled
        if not isinstance(error, GraphInterrupt):
            return error
        paused = sorted(
            (t for t in self._unfinished if t.status == "interrupted"), key=lambda t: t.due.number
        )
        for task in paused:
            if task.error is not None:
                return task.error  # An answer was refused.
        asked = (
            *error.args[0],
            *(question for task in paused for question in task.outcome.questions),
            *self._asked,
        )
        return GraphInterrupt([*{question.id: question for question in asked}.values()])


class Call(Record, frozen=True):
    """Work that `gather_calls` runs as a task of its own. `key` tells it from others of the same name."""

    key: str
    name: str
    fn: Callable[[], Awaitable[Any]]
    content: Any = None
    """What it works on. That tells it from others if its caller races."""
    finish_on_cancel: bool = False
    is_whole_task: bool = False
    """Whether its caller is a node that then ends at once."""


def _invoke(fn: Callable[[], Awaitable[Any]], _task: Task) -> Awaitable[Any]:
    return fn()


@lru_cache(maxsize=1024)
def _node_for(name: str, finish_on_cancel: bool, is_whole_task: bool) -> Node:
    body = Body(Action(_invoke, is_async=True), finishing(_invoke) if finish_on_cancel else _invoke)
    name = name.replace("|", "_").replace(":", "_")
    return Node(name, body, gives_result=True, hidden=True, is_whole_task=is_whole_task)


async def gather_calls(
    calls: Sequence[Call], as_commands: Callable[[Any], Sequence[Command[Any]]] = lambda _result: ()
) -> list[Any]:
    """Run `calls` concurrently and return their results in order.

    A failure is raised at once. Questions and commands to the parent graph wait for the other calls.
    Such commands end the caller, so they are raised with what `as_commands` makes of the others' results.
    """
    owner = current.get()
    if not isinstance(owner, Task) or (owner.ended and not owner.abandoned):
        return await _gather_outside(calls)
    children, loop, tasks = Calls.of(owner), running_loop(), []
    races = owner.races and not owner.is_format_1
    for call in calls:
        node = _node_for(call.name, call.finish_on_cancel, call.is_whole_task)
        name = f"{node.name}:{call.key}" if call.key else node.name
        number, _ = owner.number(name, (name, call.content), races)
        tasks.append(task := children.new_task(node, f"{name}:{number}", 0 if races else number, call.fn))
        task.alone = owner.alone and len(calls) == 1 and not races and type(loop) is SyncLoop
    over, drained, left, failures = Signal(not tasks), Signal(), {*tasks}, []

    def on_end(task: Task) -> None:
        left.discard(task)
        if not lets_others_finish(error := _error_of(task)):
            failures.append(error)
        if failures or not left:
            over.set()
        if not left:
            drained.set()

    # If every call will finish, so does their owner: then its writes survive even a new input.
    shielded, owner.shielded = owner.shielded, owner.shielded or all(call.finish_on_cancel for call in calls)
    try:
        for task in tasks:
            children.start(task, loop, on_end)
        await over.future()
    finally:
        owner.shielded = shielded
        # The loop of a nested sync call stops turning once this returns, so its calls must end first.
        if left and loop is not owner.loop and not isinstance(sys.exception(), GeneratorExit):
            children.cancel_on(loop)
            await despite_cancel(drained.future)
    if not (raised := [error for error in failures or map(_error_of, tasks) if error is not None]):
        return [task.outcome.result for task in tasks]
    if all(isinstance(error, ParentCommand) for error in raised):
        each = (as_commands(task.outcome.result) if task.error is None else task.error.args for task in tasks)
        raised[0].args = tuple(command for commands in each for command in commands)
    raise min(raised, key=lambda error: (not is_invalid_resume(error), not isinstance(error, GraphInterrupt)))


async def _gather_outside(calls: Sequence[Call]) -> list[Any]:
    over, failures = Signal(not calls), []

    async def one(number: int) -> None:
        try:
            results[number] = await calls[number].fn()
        except BaseException as error:
            failures.append(error)
        if failures or len(results) == len(calls):
            over.set()

    results: dict[int, Any] = {}
    handles = [running_loop().create_task(one(number)) for number in range(len(calls))]
    try:
        await over.future()
        if failures:
            raise failures[0]
        return [results[number] for number in range(len(calls))]
    finally:
        for call, handle in zip(calls, handles, strict=True):
            if not call.finish_on_cancel:
                handle.cancel()
        await all_ended(handles)
