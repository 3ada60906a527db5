"""The one way to run a task: its node, the calls that it started, its routers, and then its outcome."""

from __future__ import annotations

import asyncio
import time
import warnings
from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from types import CoroutineType, coroutine
from typing import Any, TypeVar

from msgspec.structs import replace

from aiograph import _foreign, _threads
from aiograph._context import current
from aiograph._core import access
from aiograph._core.copies import Copy, apart, containers_apart
from aiograph._core.position import NOT_STARTED, Outcome, Target
from aiograph._core.questions import asking
from aiograph._core.schema import Values
from aiograph._core.step import Rejected, reduce
from aiograph._core.updates import check_commands_from_below, route, to_update
from aiograph._core.waits import noting_awaited
from aiograph._core.wiring import Action, Router
from aiograph._engine import tracebacks
from aiograph._engine.attempt import NODE, QUESTION, strand
from aiograph._engine.halting import halt_of_task, halt_within, stop_together
from aiograph._engine.launcher import Launcher
from aiograph._engine.run import Task
from aiograph._ids import question_id
from aiograph._sync_loop import SyncLoop
from aiograph._waits import all_ended, in_thread, on_asyncio, running_loop
from aiograph.errors import (
    HALTS,
    GraphBubbleUp,
    GraphInterrupt,
    NodeCancelledError,
    ParentCommand,
    StorageError,
    is_invalid_resume,
)
from aiograph.types import Interrupt

_T = TypeVar("_T")
NodeCall = Callable[[Any, Task], Awaitable[Any]]


async def perform(task: Task, launcher: Launcher) -> None:
    """It never raises: how the task ended is in `task.outcome` and `task.error`."""
    run, node = task.run, task.node
    error: BaseException | None = None
    routes: Sequence[Target] | None = None
    started_at = 0.0 if run.recorder is None else time.time()
    try:
        current.set(task)
        if task.strand is None:
            task.strand = strand()
        for observer in run.observers:
            observer.task_started(task)
        if launcher.lines is not None:
            if (log := run.shared.log) is not None and log.behind:
                await log.catch_up()  # Or a wide step would outrun the disk, and a crash repeat much of it.
            if (halt := halt_of_task(task)) is not None:
                raise halt
        if task.outcome.writes is None:
            try:
                if run.tracer is not None:
                    result = await run.tracer.call(task)
                elif (
                    (body := node.body).is_bare and task.due.send is None and type(task.loop) is not SyncLoop
                ):
                    result = await body.action.invoke(task.input, task)
                elif body.action.is_async or body.has_policies or node.gives_result:
                    result = await body.call(task.input, task)
                else:
                    result, routes = await call_sync(task, _stays_on_loop(task), _node_and_routers, task)
                    if type(result) is CoroutineType:
                        result = await _finish_coroutine(task, result)
            except ParentCommand as raised:
                if node.gives_result:
                    raise
                if len(result := [*raised.args]) > 1:
                    check_commands_from_below(run.plan, node.name, result)
            if task.calls is not None:
                await task.calls.join()
            if routes is None:
                _accept(task, result)
        if routes is None:
            routes = await _ask_routers(task) if node.routers and "handler" not in task.outcome.notes else ()
        if task.calls is not None:
            await task.calls.join()
        if (attempt := task.built_attempt) is not None and (attempt.pauses or attempt.starved):
            _after_swallowing(task)
        if (recorder := run.recorder) is not None and not node.is_whole_task:
            outcome = task.outcome
            if large := recorder.large_of(
                outcome.writes or (), outcome.notes.get("parent", outcome.result), (*outcome.goto, *routes)
            ):
                with suppress(asyncio.CancelledError):  # Its work is done, and counts.
                    await recorder.log.encode_ahead(large)
    except BaseException as raised:
        error = _as_one(raised)
        if isinstance(error, Exception) and not (
            isinstance(error, GraphBubbleUp) or is_invalid_resume(error)
        ):
            error = _give_way(task) or error
        if task.calls is not None:
            error = await task.calls.wind_up(error)
        if task.owner is not None and isinstance(error, HALTS):
            with suppress(asyncio.CancelledError):
                await stop_together(task.owner)
    try:
        last = launcher.unsettled == 1 and task.owner is None and run.early is None
        _end(task, error, routes or (), started_at, last)
        if task.owner is not None and run.settings.durability == "sync" and (log := run.log) is not None:
            await log.flush()  # Its caller acts on the result.
    except BaseException as raised:
        task.outcome, task.error = task.outcome.failing(raised), raised
    finally:
        task.calls = task.strand = task.built_config = None  # Then its state is freed without a collection.
        launcher.settle(task)


def _give_way(task: Task) -> Exception | None:
    """If a halt has reached its code, drop what that code made of it, and return the halt."""
    if (halt := halt_within(task)) is not None:
        task.outcome, task.reduced = task.outcome._replace(writes=None, goto=(), result=None), None
    return halt


def _after_swallowing(task: Task) -> None:
    """Its code has caught what was meant for the run. Only a halt of its own is for it to catch."""
    if (halt := _give_way(task)) is not None:
        raise halt
    if task.attempt.pauses:
        warnings.warn(
            f"{task.node.name!r} caught the GraphInterrupt that interrupt() raises, so the run did not pause "
            "and the question is lost. Put `except GraphBubbleUp: raise` before its `except Exception`, or "
            "move the call out of the try block.",
            RuntimeWarning,
            stacklevel=1,
        )


@coroutine
def perform_here(task: Task, launcher: Launcher) -> Generator[Any, None, None]:
    """`perform`, in a context of its own but with no task of the loop. It is for code that does not wait."""
    context, work = copy_context(), perform(task, launcher)
    task.loop, launcher.unsettled = launcher.loop, 1
    try:
        waited_for = context.run(work.send, None)
        while True:
            try:
                yield waited_for
            except asyncio.CancelledError as cancelled:
                task.stopping = True
                waited_for = context.run(work.throw, cancelled)
            else:
                waited_for = context.run(work.send, None)
    except StopIteration:
        if task.stopping:
            raise asyncio.CancelledError from None


async def perform_outside_step(tasks: Sequence[Task]) -> None:
    """`perform` tasks that belong to no step. One that fails does not stop the others."""
    launchers = [Launcher(running_loop(), perform, None) for _ in tasks]
    try:
        for ended in [launcher.launch([task]) for launcher, task in zip(launchers, tasks, strict=True)]:
            await ended
    finally:
        await all_ended([handle for launcher in launchers for handle in launcher.cancel()])


def _finish_coroutine(task: Task, work: Awaitable[_T]) -> Awaitable[_T]:
    """A sync node has returned a coroutine. That gets a task of the loop, which an inline node lacks."""
    waiting = call_async(task, lambda: work)
    return running_loop().create_task(waiting) if _stays_on_loop(task) else waiting


def _stays_on_loop(task: Task) -> bool:
    node = task.node
    return node.body.action.inline and (not node.routers or all(each.action.inline for each in node.routers))


def _node_and_routers(task: Task) -> tuple[Any, Sequence[Target] | None]:
    """A sync node without policies and its sync routers share one hop to a thread."""
    node = task.node
    result = node.body.action.invoke(task.input, task)
    if type(result) is CoroutineType or task.calls is not None or task.ended:
        return result, None
    for router in node.routers:
        if router.action.is_async:
            return result, None
    _accept(task, result)
    routes: list[Target] = []
    if node.routers:
        state, remaining = _routers_view(task), task.run.last_step - task.position.step
        for router in node.routers:
            routes += _targets(task, router, router.action.invoke(router.read(state, remaining), task))
    return None, routes


def _accept(task: Task, result: Any) -> None:
    node, plan = task.node, task.run.plan
    if node.gives_result:
        task.outcome = replace(task.outcome, result=result, writes=task.pushed or None)
        return
    writes, goto, upward = to_update(plan, node.name, result)
    if task.built_attempt is not None:
        writes[:0] = task.built_attempt.pushed
    if node.access is not None:
        access.check_update(node, writes, goto, upward)
    if stamps := plan.schema.stamps:
        for key, value in writes:
            if key in stamps:
                stamps[key](value)
    if task.outcome is NOT_STARTED and not upward:
        task.outcome = Outcome("pending", writes, goto)
    else:
        outcome = task.outcome._replace(writes=writes, goto=goto, result=None)
        task.outcome = outcome.noting("parent", upward) if upward else outcome


def _routers_view(task: Task) -> Values:
    """What a router sees: the step's starting state plus its own node's writes."""
    schema, position = task.run.plan.schema, task.position
    try:
        if (declared := task.node.access) is not None:
            return access.routers_view(schema, declared, position.values, task.due, task.outcome)
        if len(position.due) > 1:
            return reduce(schema, position.values, [(task.due, task.outcome)], apart)[0]
        copy = copy_for(task) if schema.reducers else None
        task.reduced = reduced = reduce(schema, position.values, [(task.due, task.outcome)], copy)
        return reduced[0]
    except Rejected as rejected:
        task.outcome = task.outcome._replace(writes=None, goto=())
        error = rejected.error
    raise error


def copy_for(task: Task) -> Copy | None:
    """How to keep the state before this task's step from the reducers, if a stream or a saver needs it."""
    stream = task.run.stream
    is_needed = task.node is task.run.plan.entry or (stream is not None and stream.keeps_states)
    return containers_apart if is_needed else None


async def _ask_routers(task: Task) -> list[Target]:
    state = _routers_view(task)
    routes: list[Target] = []
    for router in task.node.routers:
        action, input = router.action, router.read(state, task.run.last_step - task.position.step)
        if type(task.loop) is SyncLoop or not (action.is_async or action.inline):
            answer = await call_action(action, input, task)
        elif type(answer := action.invoke(input, task)) is CoroutineType or action.is_async:
            answer = await answer
        routes += _targets(task, router, answer)
    return routes


def _targets(task: Task, router: Router, answer: Any) -> list[Target]:
    try:
        routes = route(task.run.plan, router, task.node.name, answer)
        if task.node.access is not None:
            access.check_routes(task.node, router, routes)
        return routes
    except Exception:
        if type(answer) is CoroutineType:
            answer.close()
        raise


def _as_one(error: BaseException) -> BaseException:
    """Questions that come out of a `TaskGroup` are a pause, not a failure."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    parts = [*map(_as_one, error.exceptions)]
    if all(isinstance(part, GraphInterrupt) for part in parts):
        return GraphInterrupt([question for part in parts for question in part.args[0]])
    is_control = all(isinstance(part, GraphInterrupt) or is_invalid_resume(part) for part in parts)
    return next(filter(is_invalid_resume, parts)) if is_control else error


def _end(
    task: Task, error: BaseException | None, routes: Sequence[Target], started_at: float, last: bool
) -> None:
    """Settle the task's outcome, store it, and tell the observers.

    The `last` task of a step to finish is stored with the checkpoint that follows at once.
    """
    run, before = task.run, task.outcome
    task.ended = True
    task.last = last
    finished_at = started_at and time.time()
    if error is None:
        started_at = before.started_at or started_at
        task.outcome = replace(
            before, status="done", routes=routes, started_at=started_at, finished_at=finished_at
        )
    else:
        _classify(task, error)
        task.outcome = task.outcome._replace(started_at=started_at, finished_at=finished_at)
    if run.recorder is not None and (not last or error is not None) and not run.recorder.holds_input:
        outcome = task.outcome
        if error is None and _ends_its_node(task):
            run.recorder.keep_back(task.due.key, outcome)
        elif outcome.status != "pending" or outcome.writes is not None or outcome.errors or outcome.answers:
            save(task)
    for observer in run.observers:
        observer.task_finished(task)


def _ends_its_node(task: Task) -> bool:
    """Whether it is a call that ran for the first time, and whose result its node is about to store."""
    return task.node.is_whole_task and not (task.position.outcomes or task.attempt.graphs or task.run.early)


def _classify(task: Task, error: BaseException) -> None:
    outcome = task.outcome
    if (
        outcome.writes is not None
        and task.attempt.asked
        and (task.is_format_1 or isinstance(error, GraphInterrupt))
    ):
        outcome = outcome._replace(writes=None, goto=())  # A router that asks runs again with its node.
    if isinstance(error, GraphInterrupt):
        questions = [  # A `NodeInterrupt` cannot know its task.
            Interrupt(q.value, question_id(task.id, task.attempt.count((NODE, QUESTION))))
            if q.id == "placeholder-id"
            else q
            for q in error.args[0]
        ]
        if waits := task.attempt.waits:
            questions = [*{question.id: question for question in (*questions, *waits)}.values()]
        task.outcome = noting_awaited(asking(outcome, questions, time.time()), task.attempt.kept_below)
        return
    if is_invalid_resume(error):
        outcome = outcome._replace(status="interrupted")
    elif not (isinstance(error, HALTS) or (isinstance(error, asyncio.CancelledError) and task.stopping)):
        if isinstance(error, asyncio.CancelledError):
            cause, error = error, NodeCancelledError(task.node.name)
            error.__cause__ = cause
        elif task.run.caller is None and task.owner is None:
            _foreign.explain(error)
        outcome = tracebacks.noted(task, outcome.failing(error), error)
    task.outcome, task.error = outcome, error


def save(task: Task) -> None:
    """Store how far a task got. If that cannot be stored, the task has failed."""
    recorder, early = task.run.recorder, task.run.early
    assert recorder is not None
    try:
        recorder.save_outcomes({task.due.key: task.outcome} if early is None else early.records_of(task))
    except StorageError as error:
        if task.status != "failed":
            task.error = error
        task.outcome = task.outcome._replace(questions=()).rejected(task.error or error)
        try:
            recorder.save_outcomes({task.due.key: task.outcome} if early is None else early.records_of(task))
        except StorageError:
            return  # The saver itself is failing, and the run is about to raise that.


# Calling the program's code where it belongs. These keep `task.strand` on whatever runs that code.


def call_action(action: Action, input: Any, task: Task) -> Awaitable[Any]:
    if not action.is_async:
        return _call_sync_action(action, input, task)
    if action.needs_asyncio and type(task.loop) is SyncLoop:
        return call_async(task, partial(action.invoke, input, task))
    awaitable: Awaitable[Any] = action.invoke(input, task)
    return awaitable


async def _call_sync_action(action: Action, input: Any, task: Task) -> Any:
    result = await call_sync(task, action.inline, action.invoke, input, task)
    return await call_async(task, lambda: result) if type(result) is CoroutineType else result


async def call_sync(task: Task, inline: bool, fn: Callable[..., _T], *args: Any) -> _T:
    """On the thread of a sync call if the task is alone, on the loop if `inline`, and else on a worker."""
    if task.alone and (loop := task.loop) is running_loop():
        task.loop = None
        try:
            return fn(*args)
        finally:
            task.loop = loop
    if inline:
        return fn(*args)

    def on_worker() -> _T:
        task.strand = strand()
        return fn(*args)

    own = task.strand
    try:
        return await _threads.submit(running_loop().create_future(), on_worker, ())
    finally:
        task.strand = own


async def call_async(task: Task, fn: Callable[[], Awaitable[_T]]) -> _T:
    """On asyncio, which under a sync call is a private loop."""

    def begin() -> Awaitable[_T]:
        task.strand = strand()
        return fn()

    own = task.strand
    try:
        return await on_asyncio(begin)
    finally:
        task.strand = own


def sync_code(fn: Callable[..., _T], *args: Any) -> Awaitable[_T]:
    """`call_sync` for a building block, which may also be called outside a task or from racing code."""
    task = current.get()
    is_own = isinstance(task, Task) and not task.ended and not task.races
    if not isinstance(task, Task) or not is_own:
        return in_thread(fn, *args)
    # A loop other than the task's own belongs to a sync call that its code made, on a thread that may block.
    loop = running_loop()
    return call_sync(task, loop is not task.loop and type(loop) is SyncLoop and loop.tasks == 1, fn, *args)


def async_code(fn: Callable[[], Awaitable[_T]], runnables: Sequence[object] = ()) -> Awaitable[_T]:
    """`call_async` for a building block. `runnables` are the LangChain objects that `fn` calls in turn."""
    task = current.get()
    if not isinstance(task, Task) or task.ended or task.races:
        return on_asyncio(fn)
    task.attempt.runnables = runnables
    return call_async(task, fn)
