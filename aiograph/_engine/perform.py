"""Performing one task: its node, then its routers, then reporting how it ended."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextvars import copy_context
from types import CoroutineType
from typing import Any

from aiograph import _foreign
from aiograph._bridge import outside_loop, run_sync
from aiograph._context import current
from aiograph._engine.launcher import Launcher
from aiograph._engine.plan import Action, AsyncInvoke, Router
from aiograph._engine.questions import pause_on
from aiograph._engine.schema import Values
from aiograph._engine.step import reduce
from aiograph._engine.task import Task
from aiograph._engine.updates import Target, accept, route
from aiograph._threads import in_thread
from aiograph.errors import GraphDrained, GraphInterrupt, NodeCancelledError, ParentCommand, is_invalid_resume
from aiograph.types import Command


async def perform(task: Task, launcher: Launcher) -> None:
    """The body of the asyncio task that runs a node."""
    node = task.node
    error = None
    try:
        begin(task)
        if launcher.lines is not None and (session := task.run.session) is not None and session.behind:
            await session.catch_up()  # Or a wide step would outrun the disk, and a crash repeat much of it.
        if task.writes is None:
            try:
                if node.plain is None:
                    result = await node.call(task.input, task)
                else:
                    result = await off_loop(task, node.on_loop, _node_and_routers, task)
                    result = _ROUTED if result is None else await result
            except ParentCommand as raised:
                result = _commands_of(raised)
            if task.calls is not None:
                await task.calls.join()
            if result is not _ROUTED:
                accept(task, result)
        else:
            result = None
        if node.routers and result is not _ROUTED:
            await run_routers(task)
    except BaseException as raised:
        error = raised if task.calls is None else await task.calls.wind_up(raised)
    try:
        end(task, error, last=launcher.unsettled == 1)
    finally:
        if task.run.failures:
            launcher.halt()
        launcher.settle(task)


def perform_here(task: Task) -> None:
    """Perform a lone `plain` task without leaving the run's own asyncio task."""
    error = None
    try:
        begin(task)
        rest = _on_this_thread(task, _node_and_routers, task) if task.alone else _node_and_routers(task)
        if rest is not None:
            accept(task, run_sync(rest))
            _route(task)
        if task.calls is not None:
            run_sync(task.calls.join())
    except BaseException as raised:
        error = raised if task.calls is None else run_sync(task.calls.wind_up(raised))
    end(task, error, last=True)


_ROUTED = object()


def _node_and_routers(task: Task) -> CoroutineType[Any, Any, Any] | None:
    """Run a `plain` node and its routers. If the node only returns a coroutine, hand that back."""
    action = task.node.plain
    assert action is not None
    try:
        result = action.invoke(task.input, task)
    except ParentCommand as raised:
        result = _commands_of(raised)
    if type(result) is CoroutineType:
        return result
    if not task.ended:  # An abandoned node's writes are dropped.
        accept(task, result)
        _route(task)
    return None


def _commands_of(raised: ParentCommand) -> list[Command[Any]]:
    return list(raised.args)


def _route(task: Task) -> None:
    if task.node.routers:
        state = _view(task)
        routes: list[Target] = []
        for router in task.node.routers:
            routes += _targets(
                task, router, router.action.invoke(router.read(state, task.run.remaining), task)
            )
        task.routes = routes


async def run_routers(task: Task, state: Values | None = None) -> None:
    """Ask the routers of a task that has its writes, on `state` if those are already part of one."""
    if state is None:
        state = _view(task)
    routes: list[Target] = []
    for router in task.node.routers:
        action, input = router.action, router.read(state, task.run.remaining)
        answer = await (action.invoke(input, task) if action.is_async else call_sync(action, input, task))
        routes += _targets(task, router, answer)
    task.routes = routes


def _targets(task: Task, router: Router, answer: Any) -> list[Target]:
    try:
        return route(task.run.plan, router, task.node.name, answer)
    except Exception:
        if type(answer) is CoroutineType:
            answer.close()
        raise


def _view(task: Task) -> Values:
    """What a router sees: the step's starting state plus its own node's writes."""
    run = task.run
    lone = len(run.tasks) == 1
    reduced = reduce(run.plan.schema, run.values, (task,), protect=run.protect or not lone)
    if lone:
        task.reduced = reduced
    return reduced[0]


async def off_loop(task: Task, inline: bool, fn: Callable[..., Any], *args: Any) -> Any:
    """Call sync code where it blocks no event loop that has other work."""
    if task.alone:
        return _on_this_thread(task, copy_context().run, fn, *args)
    return fn(*args) if inline else await in_thread(fn, *args)


def _on_this_thread(task: Task, fn: Callable[..., Any], *args: Any) -> Any:
    root, loop = task.run.root, task.loop
    task.loop = None
    root.blocked += 1
    try:
        return outside_loop(fn, *args)
    finally:
        root.blocked -= 1
        task.loop = loop


async def call_sync(action: Action, input: Any, task: Task) -> Any:
    result = await off_loop(task, action.inline, action.invoke, input, task)
    return await result if type(result) is CoroutineType else result


def as_async(action: Action) -> AsyncInvoke:
    return action.invoke if action.is_async else lambda input, task: call_sync(action, input, task)


def begin(task: Task) -> None:
    current.set(task)
    run = task.run
    if run.recorder is not None:
        task.started_at = time.time()
    for observer in run.observers:
        observer.task_started(task)


def end(task: Task, error: BaseException | None, *, last: bool) -> None:
    """Set the task's status, store it, and tell the observers.

    The `last` task of a step to finish is stored with the checkpoint that follows at once.
    """
    run = task.run
    task.ended, task.last = True, last
    if error is None:
        task.status = "done"
    else:
        _classify(task, error)
    if run.recorder is not None:
        task.finished_at = time.time()
        cancelled_early = task.status == "pending" and task.writes is None and not task.errors
        if (not last or error is not None) and not cancelled_early:
            run.recorder.save_task(task)
    if task.owner is None and (task.status != "done" or task.notes is not None):
        run.eventful = True
    for observer in run.observers:
        observer.task_finished(task)


def _classify(task: Task, error: BaseException) -> None:
    if task.asked and task.writes is not None:
        # A router cannot be resumed alone: its questions are numbered after its node's.
        task.writes, task.goto = None, ()
    task.routes = ()
    if isinstance(error, GraphInterrupt):
        pause_on(task, error.args[0])
    elif isinstance(error, GraphDrained) or (isinstance(error, asyncio.CancelledError) and task.stopping):
        task.error = error
    else:
        if isinstance(error, asyncio.CancelledError):
            cause, error = error, NodeCancelledError(task.node.name)
            error.__cause__ = cause
        elif task.run.caller is None and task.owner is None:
            _foreign.explain(error)
        if is_invalid_resume(error):
            task.status = "interrupted"
        elif task.status != "failed":  # The reducer under its router has not already rejected it.
            task.fail(error)
        task.error = error
        if task.owner is None:
            task.run.failures = (*task.run.failures, task)
