"""The one context variable: the task that the calling code runs in."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextvars import ContextVar
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple, Protocol

from aiograph import _clock


class _NoDefault:
    def __repr__(self) -> str:
        return "<no default>"


NO_DEFAULT: Any = _NoDefault()
WaitKind = Literal["question", "pause", "event"]


class Terms(NamedTuple):
    """What makes a question a wait."""

    kind: WaitKind
    deadline: datetime | None
    default: Any
    series: str = ""
    """Pauses and events are counted apart from questions, and each series apart from the others."""
    content: Any = None
    """What tells it from others of its series that race with it."""


def terms(kind: WaitKind, timeout: float | timedelta | None, default: Any) -> Terms:
    if timeout is None and default is not NO_DEFAULT:
        raise TypeError("default= is what a timeout returns. Give timeout= too.")
    return Terms(kind, None if timeout is None else _clock.after(timeout, "timeout"), default)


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

    def ask(self, value: Any, response_schema: Any, terms: Terms | None = None) -> Any:
        """Return the answer to this task's next question, or raise `GraphInterrupt`."""

    def take_events(self, name: str) -> Callable[[], Coroutine[Any, Any, list[Any]]]:
        """Number this task's next taking of events. The result does it, under either driver."""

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
