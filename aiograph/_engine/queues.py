"""Nodes with a task queue. The engine only offers their tasks to whoever can send them elsewhere."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from aiograph._engine.plan import AsyncInvoke
from aiograph._engine.task import Task

WINDOW = 2048
"""How many tasks of such a node are out at once."""

dispatcher: ContextVar[Callable[[Any, Task], Awaitable[Any]] | None] = ContextVar(
    "aiograph_dispatcher", default=None
)
"""A worker sets it around a run."""


def dispatching(call: AsyncInvoke) -> AsyncInvoke:
    return lambda input, task: (dispatcher.get() or call)(input, task)
