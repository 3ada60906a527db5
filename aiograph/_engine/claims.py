"""Taking and releasing a thread, without ever waiting for a run that is itself waiting for us."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from aiograph._cleanup import despite_cancel
from aiograph._context import current
from aiograph._engine.options import TASK_KEY, merge_configs, thread_of
from aiograph._engine.plan import Plan
from aiograph._engine.task import Task
from aiograph.checkpoint._records import RunStatus
from aiograph.checkpoint.base import threads_of
from aiograph.errors import GraphDrained, ThreadBusyError, is_invalid_resume

if TYPE_CHECKING:
    from aiograph._engine.reading import Reading
    from aiograph._engine.run import Run

_holders: dict[tuple[int, str], tuple[Run, int, asyncio.AbstractEventLoop]] = {}
"""Who holds each thread in this process, and on which OS thread and loop."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_holders.clear)


def calling_task(config: Any) -> Task | None:
    """The running task in whose code this call is made."""
    task = current.get()
    if task is None and isinstance(config, dict):
        task = (config.get("configurable") or {}).get(TASK_KEY)
    # Work that a node left running is on its own, unless the node was abandoned in the middle of it.
    return task if isinstance(task, Task) and (not task.ended or task.stopping) else None


def has_own_thread(plan: Plan, config: Any, outer: Run) -> bool:
    """Whether a call inside a node is a run of its own: it has a saver and names a thread."""
    if plan.checkpointer is None or isinstance(plan.checkpointer, bool):
        return False
    given = merge_configs(plan.config, config)["configurable"]
    if given.get("thread_id") is None:
        return False
    return TASK_KEY not in given or given["thread_id"] != outer.config["configurable"].get("thread_id")


def _enclosing_runs(task: Task | None) -> Iterator[Run]:
    while task is not None:
        yield task.run
        task = task.run.caller


def _reading_of(run: Run) -> Reading | None:
    return run.stream.reading if run.stream is not None and run.stream.run is run else None


async def claim(run: Run) -> None:
    plan, options, config = run.plan, run.options, run.given
    thread_id, store = thread_of(config), threads_of(plan.checkpointer)
    key = id(store), thread_id
    if (held := _holders.get(key)) is not None:
        await _make_way(run, thread_id, *held)
    metadata = config.get("metadata") or {}
    if "parents" in metadata:  # That name says where a subgraph runs.
        metadata = {name: value for name, value in metadata.items() if name != "parents"}
    if store.listed_keys:
        listed = {name: value for name, value in config["configurable"].items() if name in store.listed_keys}
        metadata = {**listed, **metadata}
    if options.request_key is not None:
        metadata = {**metadata, "request_key": options.request_key}
    run.session = await store.claim(
        thread_id,
        run_id=run.run_id,
        wait=(options.on_busy or plan.on_busy) == "wait",
        timeout=plan.busy_timeout if options.busy_timeout is None else options.busy_timeout,
        metadata=metadata,
        request_key=options.request_key,
        hold=run.durability == "exit",
        graph=plan.name,
        types=plan.schema.classes,
    )
    _holders[key] = run, threading.get_ident(), asyncio.get_running_loop()


async def _make_way(run: Run, thread_id: str, holder: Run, os_thread: int, loop: Any) -> None:
    if holder in _enclosing_runs(run.caller):
        raise ThreadBusyError(
            f"This call writes to thread {thread_id!r} from inside the run that holds it, so it would wait "
            "for ever. Return the update from the node, or use another thread_id."
        )
    if (reading := _reading_of(holder)) is not None and await reading.yield_to_consumer():
        return
    if os_thread == threading.get_ident() and loop is not asyncio.get_running_loop() and loop.is_running():
        raise ThreadBusyError(
            f"Thread {thread_id!r} is held by a run on the event loop that this sync call blocks, so it "
            "would wait for ever. Use the async call here."
        )


async def see_own_writes(saver: Any, thread_id: str) -> None:
    """Let a run's own node or stream consumer read the checkpoints that the run has written so far."""
    if (held := _holders.get((id(threads_of(saver)), thread_id))) is None or held[0].durability == "exit":
        return
    holder = held[0]
    reading = _reading_of(holder)
    if holder in _enclosing_runs(calling_task(None)) or (reading is not None and reading.is_mine()):
        await holder.session.flush()


def enter_namespace(run: Run) -> None:
    root = run.root
    if root.in_use is None:
        root.in_use = {}
    if root.in_use.setdefault(run.ns, run) is not run:
        raise ThreadBusyError(
            f"The subgraph at {run.ns!r} has checkpointer=True, so its calls share one history and cannot "
            "overlap. Call it once at a time, or compile it without a checkpointer."
        )


async def release(run: Run, error: BaseException | None) -> None:
    """Store what was held back. A root run also gives up its thread, and waits for its last commit."""
    try:
        if run.recorder is not None and run.durability == "exit" and not run.refused_input:
            run.recorder.release()
    except Exception as failure:
        error = failure
        raise
    finally:
        if run.parent is not None:
            if (in_use := run.root.in_use) is not None and in_use.get(run.ns) is run:
                del in_use[run.ns]
        else:
            closing = close(run, error)
            if not isinstance(error, GeneratorExit):
                await despite_cancel(lambda: closing)


def close(run: Run, error: BaseException | None) -> Any:
    key = id(threads_of(run.plan.checkpointer)), thread_of(run.given)
    if (held := _holders.get(key)) is not None and held[0] is run:
        del _holders[key]
    status: RunStatus = run.status
    if error is not None and (status == "running" or isinstance(error, Exception)):
        status = "paused" if isinstance(error, GraphDrained) or is_invalid_resume(error) else "failed"
    else:
        error = None  # It was cancelled only after it had got where it was going.
    return run.session.close(
        status if run.touched else None, error=error and repr(error), interrupts=run.interrupts
    )
