"""Identities for the questions, calls and subgraphs of coroutines that race inside one node.

A node's own code makes these in the same order each time that it runs, so they are numbered. Coroutines under
`gather` or a `TaskGroup` can reach them in another order on resume, so there they are known by their content.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aiograph._engine.task import Task

_COLLECTORS = ("gather.", "TaskGroup.")


def is_racing(task: Task) -> bool:
    """Whether the calling code is one of several coroutines that `task` runs side by side."""
    if task.run.root.session is None or task.node.on_loop or asyncio._get_running_loop() is None:
        return False
    handle = asyncio.current_task()
    coroutine = None if handle is None else handle.get_coro()
    if getattr(coroutine, "__qualname__", "") == "Calls.ainvoke":
        return False  # The call is the coroutine's first act, and coroutines start in order.
    # Both attach their callback when they make the task, so this is the same on every run.
    callbacks = getattr(handle, "_callbacks", None) or ()
    return any(getattr(each, "__qualname__", "").startswith(_COLLECTORS) for each, _ in callbacks)


def number_of(task: Task, content: Any, in_order: int) -> int:
    """The number of a racing call. Only equal ones, and those with no fingerprint, go by their order."""
    from aiograph._engine.caching import fingerprint

    try:
        number = int(fingerprint(content, generated_ids=False)[:12], 16)
    except (TypeError, RecursionError):
        return in_order
    if task.raced is None:
        task.raced = Counter()
    task.raced[number] += 1
    return number + task.raced[number]
