"""Runs that nobody asked for by name: they continue orphans, and threads whose time has come."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from aiograph._engine import batching
from aiograph._engine.options import merge_configs, parse_options
from aiograph._engine.plan import Plan
from aiograph._engine.run import Run
from aiograph._engine.runner import execute
from aiograph.errors import ThreadBusyError

if TYPE_CHECKING:
    from aiograph._engine.waking import Wake

NOT_RUN: Any = object()
"""The result for a thread that was not continued here."""


async def adopt(
    plan: Plan, thread_id: str, config: Any, options: Mapping[str, Any], wake: Wake | None = None
) -> Any:
    """Continue an orphan, or the thread of `wake`, and return its state. It passes no pause."""
    # Under the last run's request key, so that a repeat of its request gets this result.
    key = await plan.threads.last_request_key(thread_id) if wake is None or wake.continues else None
    checked = parse_options(plan, {**options, "on_busy": "reject", "request_key": key})
    checked = replace(checked, adopts=True, wakes=None if wake is None else wake.epoch)
    run = Run(plan, merge_configs(config, {"configurable": {"thread_id": thread_id}}), checked)
    try:
        await execute(run, None)
    except ThreadBusyError:
        if run.recorder is None:
            return NOT_RUN
        raise
    return run.output()


async def each_thread(
    thread_ids: Sequence[str], resume: Callable[[str], Awaitable[Any]], limit: int
) -> dict[str, Any]:
    """The result or the error of each thread that was continued, with `limit` at a time."""
    completed = batching.as_completed(thread_ids, lambda _, id: resume(id), limit, True, returns_halts=True)
    async with aclosing(completed):
        return {thread_ids[index]: result async for index, result in completed if result is not NOT_RUN}
