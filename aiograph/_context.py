"""The one context variable: the task that the calling code runs in."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any, Protocol


class Scope(Protocol):
    """What code inside a node can ask of its task. Every member works from any thread."""

    @property
    def config(self) -> dict[str, Any]:
        """The call's config, with this task's `metadata` and `configurable` added."""

    @property
    def runtime(self) -> Any:
        """This task's `Runtime`."""

    @property
    def writer(self) -> Callable[[Any], Awaitable[None]]:
        """Sends a chunk to the `custom` stream."""

    @property
    def idempotency_key(self) -> str:
        """The same across retries and resumes, and different for every other task."""

    def ask(self, value: Any, response_schema: Any) -> Any:
        """Return the answer to this task's next question, or raise `GraphInterrupt`."""

    def speaker(self, metadata: Mapping[str, Any] | None = None) -> Callable[[Any], Awaitable[None]]:
        """Sends the tokens of one reply, or a whole message, to the `messages` stream."""

    def send(self, mode: str, data: Any) -> Awaitable[None]:
        """Sends a chunk to the stream of that mode."""

    def push(self, key: str, value: Any) -> None:
        """Adds a write to those that the node will return."""

    def add_usage(self, usage: Mapping[str, int | float]) -> None:
        """Count tokens toward the run, the thread and the task's shared limits."""

    def read_state(self) -> Any:
        """The whole state of the task's graph as the step began."""


current: ContextVar[Scope | None] = ContextVar("aiograph_task", default=None)


def require(caller: str) -> Scope:
    """The current task, for the public function named `caller`."""
    scope = current.get()
    if scope is None:
        raise RuntimeError(
            f"{caller}() was called outside a running graph. Call it in a node, a tool or a task; "
            "in a thread of your own, run it under contextvars.copy_context()."
        )
    return scope
