"""What a node can know about its run, and how a caller stops a run gently."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, Self, cast

from aiograph import _context
from aiograph.types import StreamWriter
from aiograph.typing import ContextT

if TYPE_CHECKING:
    from aiograph.store.base import BaseStore

__all__ = ["ExecutionInfo", "RunControl", "Runtime", "ServerInfo", "get_runtime"]


class RunControl:
    """Pass one as `control=`. After `request_drain()`, running nodes finish and `GraphDrained` is raised."""

    __slots__ = ("_reason",)

    def __init__(self) -> None:
        self._reason: str | None = None

    def request_drain(self, reason: str = "shutdown") -> None:
        """Ask the run to stop. Safe from any thread and from a signal handler."""
        self._reason = reason

    @property
    def drain_requested(self) -> bool:
        """Whether `request_drain()` was called."""
        return self._reason is not None

    @property
    def drain_reason(self) -> str | None:
        """The reason given to `request_drain()`."""
        return self._reason


@dataclass(frozen=True, slots=True)
class ExecutionInfo:
    """Where a task stands in its thread. `task_id` is the same across retries and resumes."""

    checkpoint_id: str
    checkpoint_ns: str
    task_id: str
    thread_id: str | None = None
    run_id: str | None = None
    node_attempt: int = 1
    node_first_attempt_time: float | None = None

    def patch(self, **overrides: Any) -> Self:
        """A copy with some fields changed."""
        return replace(self, **overrides)


@dataclass(frozen=True, slots=True)
class ServerInfo:
    """What the server knows about a run that it started."""

    assistant_id: str
    graph_id: str
    user: Any = None
    """The caller's name, or an `aiograph.server.User` if the auth hook gave more than a name."""
    owner: str = field(default="", compare=False)
    """Whose private part of the store and the cache the run has. It is empty if callers share them."""


def _ignore(*_: Any) -> None:
    return None


@dataclass(frozen=True, kw_only=True, slots=True)
class Runtime(Generic[ContextT]):
    """What a node receives through a parameter named `runtime`.

    Attributes:
        context: The call's `context`. Annotate the parameter as `Runtime[Context]` to have its type.
        store: The graph's long-term memory, if it has one.
        stream_writer: Call it with any value to send that to the `custom` stream.
        heartbeat: Call it to show progress to an `idle_timeout`.
        previous: In an entrypoint, what the thread's last run saved.
        execution_info: The ids of the thread, the run and the task, and the number of the attempt.
        server_info: The assistant and the caller, if a server started the run.
        control: The call's `RunControl`, if it has one.

    Example:
        def greet(state, runtime: Runtime):
            return {"text": f"Hello, {runtime.context['user']}"}

        graph = StateGraph(State).add_node(greet).add_edge(START, "greet").compile()
        assert graph.invoke({}, context={"user": "Ada"})["text"] == "Hello, Ada"
    """

    context: ContextT = field(default=cast(Any, None))
    store: BaseStore | None = None
    stream_writer: StreamWriter = _ignore
    heartbeat: Callable[[], None] = _ignore
    """Call it to show progress to an `idle_timeout`."""
    previous: Any = None
    """In an entrypoint, what the thread's last run saved."""
    execution_info: ExecutionInfo | None = None
    server_info: ServerInfo | None = None
    control: RunControl | None = None

    def override(self, **overrides: Any) -> Self:
        """A copy with some fields changed."""
        return replace(self, **overrides)

    def merge(self, other: Runtime[ContextT]) -> Self:
        """A copy that takes every field that `other` sets."""
        given = {name: getattr(other, name) for name in self.__dataclass_fields__}
        return replace(self, **{k: v for k, v in given.items() if v is not None and v is not _ignore})

    @property
    def drain_requested(self) -> bool:
        """Whether the run has been asked to stop."""
        return self.drain_reason is not None

    @property
    def drain_reason(self) -> str | None:
        """Why the run has been asked to stop."""
        return None if self.control is None else self.control.drain_reason


def get_runtime(context_schema: type[ContextT] | None = None) -> Runtime[ContextT]:
    """The current task's `Runtime`. The argument only tells a type checker the type of its context."""
    return cast("Runtime[ContextT]", _context.require("get_runtime").runtime)
