"""The loop of a run, from its input to its last commit: launch a step, wait for it, pass the barrier.

However a run ends, its tasks have ended, finished work is stored, and the claim is released.
"""

from __future__ import annotations

import asyncio
import sys
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from aiograph._engine import claims, opening, racing, stopping
from aiograph._engine.barrier import pass_barrier, waits_for_commit
from aiograph._engine.launcher import Launcher
from aiograph._engine.perform import perform, perform_here
from aiograph._engine.plan import Node
from aiograph._engine.run import Run
from aiograph._engine.task import Task
from aiograph.constants import START
from aiograph.errors import GraphDrained, GraphRecursionError

_DIRECT_STEPS = 64
"""Inline nodes skip the event loop, but every so many steps one does not, so that other work gets a turn."""


async def execute(run: Run, input: Any) -> None:
    """Run to the end or to a pause. A subgraph pauses by raising `GraphInterrupt`."""
    if run.races and run.parent is not None:
        run.ordinal = racing.number_of(run.parent, ([*run.plan.nodes], input), run.ordinal)
    langchain = None
    if "langchain_core.runnables.config" in sys.modules or (
        run.stream is not None and "messages" in run.stream.modes and "langchain_core" in sys.modules
    ):
        from aiograph import _langchain

        langchain = _langchain.attach(run)
    error = None
    try:
        if langchain is not None and langchain.trace is not None:
            await langchain.trace.start(input)
        for observer in run.observers:
            observer.run_started(run, input)
        if run.session is None and (run.parent is not None or not run.plan.checkpointer):
            opening.start_unsaved(run, input)
        else:
            await opening.start(run, input)
        launcher = None
        while run.tasks and run.status == "running":
            if run.control is not None or run.caller is not None or run.step > run.last_step:
                _check_may_go_on(run)
            if (stream := run.stream) is not None and stream.must_wait(run):
                await stream.channel
                _check_may_go_on(run)
            for observer in run.observers:
                observer.step_started(run)
            tasks = run.tasks if run.fresh else [t for t in run.tasks if t.status == "pending"]
            try:
                if len(tasks) == 1 and _runs_here(run, tasks[0]):
                    copy_context().run(perform_here, tasks[0])
                elif tasks:
                    launcher = launcher or Launcher(asyncio.get_running_loop(), perform, run.max_concurrency)
                    await launcher.launch(tasks)
            except GeneratorExit:  # Its loop is gone, so nothing can be awaited.
                raise
            except BaseException:
                await _after_cancel(run, launcher)
                raise
            if run.eventful and await stopping.after_trouble(run, launcher):
                break
            node = run.tasks[0].node
            pass_barrier(run)
            if (session := run.session) is not None and run.status == "running":
                if waits_for_commit(run, node):
                    await session.flush()
                elif session.behind:
                    await session.catch_up()
        if run.status == "running":
            run.status = "done"
        elif run.status == "paused":
            stopping.announce_pause(run)
        elif run.step > run.last_step:
            raise _out_of_steps(run)
    except BaseException as raised:
        error = raised
        raise
    finally:
        try:
            if run.session is not None:
                await claims.release(run, error)
        except BaseException as raised:
            error = raised
            raise
        finally:
            for observer in run.observers:
                observer.run_finished(run, error)
            run.tasks = []
            if run.recorder is not None:
                run.recorder.end()
            if langchain is not None:
                langchain.detach()
                if langchain.trace is not None and not isinstance(error, GeneratorExit):
                    await langchain.trace.finish(error)


async def _after_cancel(run: Run, launcher: Launcher | None) -> None:
    """Stop the step's tasks and keep what finished. If all did, the step counts."""
    try:
        if launcher is not None:
            await launcher.stop()
    finally:
        with suppress(Exception):  # The cancellation is what the caller gets.
            if all(task.status == "done" and "parent" not in (task.notes or ()) for task in run.tasks):
                pass_barrier(run)
            else:
                stopping.keep_finished(run)


def _runs_here(run: Run, task: Task) -> bool:
    node = task.node
    if run.alone and node.timeout is None and _allows_blocking(run.root, node):
        task.alone = True
        return node.plain is not None and task.writes is None
    return node.on_loop and task.writes is None and run.step % _DIRECT_STEPS != _DIRECT_STEPS - 1


def _allows_blocking(run: Run, node: Node) -> bool:
    """Whether `node` can hold the caller's thread without keeping chunks from a consumer."""
    return run.stream is None or not (run.stream.is_live or (node is run.plan.entry and node.name != START))


def _check_may_go_on(run: Run) -> None:
    if run.step > run.last_step:
        raise _out_of_steps(run)
    if run.control is not None and run.control.drain_requested and run.tasks[0].node.name != START:
        raise GraphDrained(run.control.drain_reason or "shutdown")
    if (run.parent is not None and run.parent.ended and run.parent.stopping) or (
        run.stream is not None and run.stream.stops(run)
    ):
        raise asyncio.CancelledError  # It runs on a thread that its caller has abandoned.


def _out_of_steps(run: Run) -> GraphRecursionError:
    due = ", ".join(dict.fromkeys(repr(task.node.name) for task in run.tasks))
    return GraphRecursionError(
        f"Recursion limit of {run.recursion_limit} reached"
        + (f" with {due} still due. Check that a router leads to END, or" if due else ". To allow this run,")
        + " raise the limit with config={'recursion_limit': ...}."
    )
