"""Taking and releasing a thread, without ever waiting for a run that is itself waiting for us."""

from __future__ import annotations

import os
import threading
from collections.abc import Awaitable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from aiograph._context import current
from aiograph._core.position import status
from aiograph._engine.attempt import GRAPH
from aiograph._engine.channel import Consumer
from aiograph._engine.halting import stop_together
from aiograph._engine.options import TASK_KEY, merge_configs, thread_of
from aiograph._engine.plan import Plan
from aiograph._engine.run import OUTSIDE, Place, Run, Task
from aiograph._engine.waiting import alarm_for
from aiograph._waits import Loop, blocks, despite_cancel, running_loop
from aiograph.errors import HALTS, GraphBubbleUp, ThreadBusyError, is_invalid_resume

if TYPE_CHECKING:
    from aiograph.checkpoint._log import ThreadLog
    from aiograph.checkpoint._stored import StoredThreads


class _Holder(NamedTuple):
    run: Run
    os_thread: int
    loop: Loop


_holders: dict[tuple[int, str], _Holder] = {}
"""Who holds each thread in this process."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_holders.clear)


def calling_task(config: Any) -> Task | None:
    """The task in whose code this call is made. Work that a finished node left running is on its own."""
    task = current.get()
    if task is None and isinstance(config, dict):
        task = (config.get("configurable") or {}).get(TASK_KEY)
    return task if isinstance(task, Task) and (not task.ended or task.abandoned) else None


def place_of(plan: Plan, config: Any, input: Any, *, races: bool | None = None) -> Place:
    """Where a call of a graph stands. Inside a node, this gives it its number among that node's subgraphs."""
    if (caller := calling_task(config)) is None:
        return OUTSIDE
    if plan.checkpointer is not None and not isinstance(plan.checkpointer, bool):
        given = merge_configs(plan.config, config)["configurable"]
        outer = caller.run.config["configurable"].get("thread_id")
        root = caller.run.root.plan
        is_parents = TASK_KEY in given or (
            plan.checkpointer is root.checkpointer and plan.nodes is not root.nodes
        )
        if given.get("thread_id") is not None and not (is_parents and str(given["thread_id"]) == str(outer)):
            return Place(caller)
    return subgraph_place(plan, caller, input, races=caller.races if races is None else races)


def subgraph_place(plan: Plan, caller: Task, input: Any, *, races: bool) -> Place:
    number, former = caller.number(GRAPH, ([*plan.nodes], input) if races else None, races)
    attempt = caller.attempt
    if not any(graph is plan.nodes for graph in attempt.graphs):
        attempt.graphs = [*attempt.graphs, plan.nodes]
    return Place(caller, number, former)


def _encloses(run: Run, task: Task | None) -> bool:
    return task is not None and any(outer.run is run for outer in task.enclosing())


def _consumer_of(run: Run) -> Consumer | None:
    return run.stream.channel.consumer if run.stream is not None and run.stream.run is run else None


async def claim(run: Run) -> ThreadLog:
    plan, options = run.plan, run.options
    thread_id, threads = thread_of(run.given), plan.threads
    key, has_presumed = (id(threads), thread_id), run.shared.log is not None and run.shared.log.is_presumed
    if not has_presumed and (holder := _holders.get(key)) is not None:
        await _make_way(run, thread_id, holder)
    log = run.shared.log = await threads.claim(
        thread_id,
        run_id=run.shared.run_id,
        wait=(options.on_busy or plan.on_busy) == "wait",
        timeout=plan.busy_timeout if options.busy_timeout is None else options.busy_timeout,
        metadata=_metadata(run, threads),
        request_key=options.request_key,
        hold=run.settings.durability == "exit",
        graph=plan.name,
        types=plan.schema.classes,
        has_presumed=has_presumed,
    )
    _holders[key] = _Holder(run, threading.get_ident(), running_loop())
    return log


def presume(run: Run) -> ThreadLog | None:
    """The thread as this process remembers it, to be claimed with the run's first commit."""
    plan = run.plan
    thread_id, threads = thread_of(run.given), plan.threads
    log = threads.presume(
        thread_id, run.shared.run_id, _metadata(run, threads), plan.name, plan.schema.classes
    )
    if log is not None:
        run.shared.log = log
        _holders[id(threads), thread_id] = _Holder(run, threading.get_ident(), running_loop())
    return log


def _metadata(run: Run, threads: StoredThreads) -> Mapping[str, object]:
    config, key = run.given, run.options.request_key
    metadata = config.get("metadata") or {}
    if "parents" in metadata:  # That name says where a subgraph runs.
        metadata = {name: value for name, value in metadata.items() if name != "parents"}
    if threads.listed_keys:
        listed = {name: v for name, v in config["configurable"].items() if name in threads.listed_keys}
        metadata = {**listed, **metadata}
    return metadata if key is None else {**metadata, "request_key": key}


async def _make_way(run: Run, thread_id: str, holder: _Holder) -> None:
    if _encloses(holder.run, run.caller):
        raise ThreadBusyError(
            f"This call writes to thread {thread_id!r} from inside the run that holds it, so it would wait "
            "for ever. Return the update from the node, or use another thread_id."
        )
    if (consumer := _consumer_of(holder.run)) is not None and await consumer.take_over():
        return
    loop = holder.loop
    if holder.os_thread == threading.get_ident() and loop is not running_loop() and loop.is_running():
        raise ThreadBusyError(
            f"Thread {thread_id!r} is held by a run on the event loop that this sync call blocks, so it "
            "would wait for ever. Use the async call here."
        )


async def see_own_writes(threads: StoredThreads, thread_id: str) -> None:
    """Let a run's own node or stream consumer read the checkpoints that the run has written so far."""
    if (holder := _holders.get((id(threads), thread_id))) is None:
        return
    run, consumer = holder.run, _consumer_of(holder.run)
    is_own = _encloses(run, calling_task(None)) or (consumer is not None and consumer.is_caller())
    if is_own and run.shared.log is not None and run.settings.durability != "exit":
        await run.shared.log.flush()


def commits_step(run: Run, first: Task) -> bool:
    """Whether the step that began with `first` must be on disk before the next begins."""
    durability = run.settings.durability
    return durability == "sync" or (
        first.node is run.plan.entry and run.parent is None and durability != "exit"
    )


def enter_namespace(run: Run) -> None:
    if run.shared.in_use.setdefault(run.ns, run) is not run:
        raise ThreadBusyError(
            f"The subgraph at {run.ns!r} has checkpointer=True, so its calls share one history and cannot "
            "overlap. Call it once at a time, or compile it without a checkpointer."
        )


async def release(run: Run, error: BaseException | None, *, has_worked: bool) -> None:
    """A root run gives up its thread, and waits for its last commit."""
    log = run.shared.log
    assert log is not None
    if run.parent is None:
        closing = close(run, error, has_worked=has_worked)
        if not isinstance(error, GeneratorExit):
            await despite_cancel(lambda: closing)
        return
    if run.shared.in_use and run.shared.in_use.get(run.ns) is run:
        del run.shared.in_use[run.ns]
        for task in run.parent.enclosing() if run.interrupts else ():
            task.attempt.kept_below |= {question.id for question in run.interrupts}
    if run.settings.durability == "sync" and (error is None or isinstance(error, GraphBubbleUp)):
        await log.flush()  # Its caller acts on the result.
    if isinstance(error, HALTS) and not blocks():  # A sync call may be blocking the loop of the others.
        await stop_together(run.parent, run)


def close(run: Run, error: BaseException | None, *, has_worked: bool) -> Awaitable[None]:
    """The thread's status follows from where the run stands. A call that was refused leaves it as it was."""
    log, key = run.shared.log, (id(run.plan.threads), thread_of(run.given))
    assert log is not None
    if (holder := _holders.get(key)) is not None and holder.run is run:
        del _holders[key]
    if run.stop is not None and not isinstance(error, Exception):
        error = None  # It was cancelled only after it had got where it was going.
    pauses = error is None or isinstance(error, HALTS) or is_invalid_resume(error)
    recorder = run.recorder
    counts = (
        recorder is not None
        and not recorder.holds_input
        and (has_worked or log.has_stored or run.options.adopts)
    )
    return log.close(
        status(run.position, stopped_short=not pauses) if counts else None,
        error=None if error is None else repr(error),
        interrupts=run.interrupts,
        alarm=alarm_for(run, error) if run.position.outcomes or run.options.wakes is not None else None,
    )
