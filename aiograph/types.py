"""The values that pass between a program and its graph."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    Literal,
    NamedTuple,
    NotRequired,
    Required,
    Self,
    TypeAlias,
    overload,
)

from typing_extensions import ReadOnly, TypedDict, TypeVar

from aiograph import _context

__all__ = [
    "All",
    "CachePolicy",
    "CheckpointPayload",
    "CheckpointStreamPart",
    "Checkpointer",
    "Command",
    "CustomStreamPart",
    "DebugPayload",
    "DebugStreamPart",
    "Durability",
    "GraphOutput",
    "Interrupt",
    "KeyWrite",
    "MessagesStreamPart",
    "Overwrite",
    "PregelTask",
    "RetryPolicy",
    "RunnableConfig",
    "Send",
    "StateSnapshot",
    "StateUpdate",
    "StreamMode",
    "StreamPart",
    "StreamWriter",
    "TaskPayload",
    "TaskResultPayload",
    "TasksStreamPart",
    "ThreadProblem",
    "TimeoutPolicy",
    "ToolsPayload",
    "ToolsStreamPart",
    "TracePolicy",
    "UpdatesStreamPart",
    "ValuesStreamPart",
    "Wait",
    "interrupt",
    "omit_payload",
]

_T = TypeVar("_T", default=Any)
_O = TypeVar("_O", default=Any)
_Values_co = TypeVar("_Values_co", default=Any, covariant=True)
_Metadata_co = TypeVar("_Metadata_co", default=Any, covariant=True)

All: TypeAlias = Literal["*"]
Durability: TypeAlias = Literal["sync", "async", "exit"]
StreamMode: TypeAlias = Literal[
    "values", "updates", "custom", "messages", "tasks", "checkpoints", "debug", "tools"
]
StreamWriter: TypeAlias = Callable[[Any], Awaitable[None] | None]
if TYPE_CHECKING:  # A config passes to and from LangChain's TypedDict of this name, which no dict type can.
    RunnableConfig: TypeAlias = Any
else:
    RunnableConfig: TypeAlias = dict[str, Any]

Checkpointer: TypeAlias = Any
"""A saver, `None`, or for a subgraph `True` or `False`."""


class StreamPart(TypedDict, Generic[_T, _O], total=False):
    """A chunk of a stream with `version="v2"`. Only a `values` part has `interrupts`."""

    type: ReadOnly[Required[StreamMode]]
    ns: Required[tuple[str, ...]]
    data: Required[_T]
    interrupts: ReadOnly[tuple[Interrupt, ...]]


TaskPayload: TypeAlias = dict[str, Any]
TaskResultPayload: TypeAlias = dict[str, Any]
CheckpointPayload: TypeAlias = dict[str, Any]
DebugPayload: TypeAlias = dict[str, Any]
ToolsPayload: TypeAlias = dict[str, Any]

if TYPE_CHECKING:  # At run time every part is a plain dict, and a snapshot holds plain dicts.

    class _Part(TypedDict):
        ns: tuple[str, ...]
        interrupts: ReadOnly[NotRequired[tuple[Interrupt, ...]]]

    class ValuesStreamPart(_Part, Generic[_T, _O]):
        """The whole state after a step, and the questions if the run paused there."""

        type: Literal["values"]
        data: _T
        interrupts: tuple[Interrupt, ...]

    class UpdatesStreamPart(_Part, Generic[_T, _O]):
        """What a task wrote, as `{node: update}`."""

        type: Literal["updates"]
        data: dict[str, Any]

    class MessagesStreamPart(_Part, Generic[_T, _O]):
        """A token or a whole message, with its metadata."""

        type: Literal["messages"]
        data: tuple[Any, dict[str, Any]]

    class CustomStreamPart(_Part, Generic[_T, _O]):
        """What a node gave its `writer`."""

        type: Literal["custom"]
        data: Any

    class TasksStreamPart(_Part, Generic[_T, _O]):
        """The start or the result of a task."""

        type: Literal["tasks"]
        data: TaskPayload

    class CheckpointStreamPart(_Part, Generic[_T, _O]):
        """A snapshot that was just made."""

        type: Literal["checkpoints"]
        data: CheckpointPayload

    class DebugStreamPart(_Part, Generic[_T, _O]):
        """A task or a checkpoint, with its step and time."""

        type: Literal["debug"]
        data: DebugPayload

    class ToolsStreamPart(_Part, Generic[_T, _O]):
        """The start, the output or the end of a tool call."""

        type: Literal["tools"]
        data: ToolsPayload

    class _OpenDict(dict[str, Any], Any):  # type: ignore[misc]
        """A dict that also passes for a program's own `TypedDict`."""

        def __get__(self, *_: object) -> Self: ...  # Or pyright takes the base's, which gives `Any`.

    class StateValues(_OpenDict):
        """A dict of the keys that have a value so far, also where the state is a dataclass or a model."""

        def __getitem__(self, key: Any, /) -> Any: ...  # The state may be a list.
        def __iter__(self) -> Iterator[Any]: ...

    class SnapshotMetadata(_OpenDict):
        """A snapshot's `step`, `source`, `nodes` and `parents`, and the metadata of its call."""

        @overload
        def __getitem__(self, key: Literal["step"], /) -> int: ...
        @overload
        def __getitem__(self, key: Literal["source"], /) -> str: ...
        @overload
        def __getitem__(self, key: Literal["nodes"], /) -> list[str]: ...
        @overload
        def __getitem__(self, key: Literal["parents"], /) -> dict[str, str]: ...
        @overload
        def __getitem__(self, key: str, /) -> Any: ...
        def __getitem__(self, key: str, /) -> Any: ...

else:
    ValuesStreamPart = UpdatesStreamPart = MessagesStreamPart = CustomStreamPart = StreamPart
    CheckpointStreamPart = TasksStreamPart = DebugStreamPart = ToolsStreamPart = StreamPart


def default_retry_on(error: Exception) -> bool:
    """Whether `error` may pass by itself: a lost connection, a 429 or a 5xx, but not a bug."""
    from aiograph._retryable import is_retryable

    return is_retryable(error)


class RetryPolicy(NamedTuple):
    """When to run a failed node again.

    Args:
        initial_interval: The seconds to wait before the second attempt.
        backoff_factor: Each later wait is this many times as long as the one before.
        max_interval: The longest wait, in seconds. Only a server's `Retry-After` can make one longer.
        max_attempts: The most attempts, counting the first. The error of the last one is raised.
        jitter: Vary each wait at random, so that tasks do not all retry at once.
        retry_on: The classes of the errors to retry, or a function from an error to a bool. The default
            retries lost connections and HTTP 408, 429 and 5xx, but not bugs such as `ValueError`.

    Example:
        builder.add_node(summarize, retry_policy=RetryPolicy(max_attempts=5, retry_on=ConnectionError))
    """

    initial_interval: float = 0.5
    backoff_factor: float = 2.0
    max_interval: float = 128.0
    max_attempts: int = 3
    jitter: bool = True
    retry_on: type[Exception] | Sequence[type[Exception]] | Callable[[Exception], bool] = default_retry_on


@dataclass(frozen=True, kw_only=True, slots=True)
class TimeoutPolicy:
    """Limits on one attempt of an async node: on its whole time, and on its time without progress.

    An attempt that passes one is cancelled, and fails with `NodeTimeoutError`. Give at least one.

    Args:
        run_timeout: Seconds, or a `timedelta`, for the whole attempt.
        idle_timeout: Seconds, or a `timedelta`, without progress.
        refresh_on: What counts as progress. With `"heartbeat"` only `runtime.heartbeat()` does. With
            `"auto"`, so does anything that the node streams.

    Example:
        builder.add_node(summarize, timeout=TimeoutPolicy(run_timeout=300, idle_timeout=20))
    """

    run_timeout: float | timedelta | None = None
    idle_timeout: float | timedelta | None = None
    refresh_on: Literal["auto", "heartbeat"] = "auto"

    @classmethod
    def coerce(cls, value: float | timedelta | TimeoutPolicy | None) -> TimeoutPolicy | None:
        """The policy that a `timeout=` argument means, with its times in seconds."""
        if value is None:
            return None
        policy = value if isinstance(value, TimeoutPolicy) else cls(run_timeout=value)
        run, idle = (
            time.total_seconds() if isinstance(time, timedelta) else time
            for time in (policy.run_timeout, policy.idle_timeout)
        )
        if run is None and idle is None:
            raise ValueError("A TimeoutPolicy needs a run_timeout or an idle_timeout.")
        if any(time is not None and not time > 0 for time in (run, idle)):
            raise ValueError(f"A timeout must be greater than 0, not {value!r}.")
        if policy.refresh_on not in ("auto", "heartbeat"):
            raise ValueError(f"refresh_on must be 'auto' or 'heartbeat', not {policy.refresh_on!r}.")
        return cls(run_timeout=run, idle_timeout=idle, refresh_on=policy.refresh_on)


@dataclass(frozen=True, kw_only=True, slots=True)
class CachePolicy:
    """Reuse a node's result while its input, its code and all that is named here are the same.

    Args:
        key_func: Makes the key from the input. Without one, the whole input counts.
        ttl: The seconds for which a result lasts. Without one, it lasts for ever.
        version: Change it to start with no results, as after a change to a global that the node uses.
            It can be the prompt itself.
        context: The keys or attributes of the call's `context` that the result depends on.
        configurable: The keys of `config["configurable"]` that the result depends on.

    Raises:
        TypeError: `context` or `configurable` is not a list of names.

    Example:
        builder.add_node(summarize, cache_policy=CachePolicy(version="2", context=["model"]))
    """

    key_func: Callable[..., str | bytes] | None = None
    ttl: float | None = None
    version: str | int | None = None
    context: Sequence[str] = ()
    configurable: Sequence[str] = ()

    def __post_init__(self) -> None:
        for argument in ("context", "configurable"):
            names = getattr(self, argument)
            if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
                raise TypeError(f"{argument}= takes a list of names, such as ['model'], not {names!r}.")
            object.__setattr__(self, argument, tuple(names))


@dataclass(frozen=True, kw_only=True, slots=True)
class TracePolicy:
    """Changes what LangChain callbacks record of a node's input and output, not what the node sees.

    Args:
        process_inputs: A function from the node's input to what is recorded.
        process_outputs: A function from the node's output to what is recorded.

    Example:
        builder.add_node(summarize, trace_policy=TracePolicy(process_inputs=omit_payload))
    """

    process_inputs: Callable[[Any], Any] | None = None
    process_outputs: Callable[[Any], Any] | None = None


def omit_payload(_value: Any) -> dict[str, Any]:
    """A `TracePolicy` function that records nothing."""
    return {}


@dataclass(slots=True)
class Interrupt(Generic[_T]):
    """A question that a run is paused on. `Command(resume={id: answer})` answers it."""

    value: _T
    id: str = "placeholder-id"
    response_schema: dict[str, Any] | None = field(default=None, kw_only=True)

    @property
    def interrupt_id(self) -> str:
        """The early name of `id`."""
        return self.id


@dataclass(slots=True, kw_only=True)
class Wait(Interrupt[_T]):
    """An `Interrupt` that a deadline or an event can end. An answer that names its id ends it too."""

    kind: Literal["question", "pause", "event"]
    """From `interrupt(timeout=...)`, from `pause_for` or `pause_until`, or from `wait_for_event`. The
    `value` is the question, `None`, or the event's name."""
    deadline: datetime | None = None
    """When it ends by itself, in UTC."""

    def is_over(self, time: float) -> bool:
        """Whether its deadline is at or before `time`, in seconds since the epoch."""
        return self.deadline is not None and self.deadline.timestamp() <= time


@dataclass(slots=True)
class Overwrite:
    """A write that replaces a key's value without calling its reducer.

    Args:
        value: The key's new value.
        type: Leave it as it is.

    Example:
        graph.update_state(config, {"messages": Overwrite([])})
    """

    value: Any
    type: Literal["__overwrite__"] = field(default="__overwrite__", repr=False)
    """Lets it be recognised after a trip through JSON."""


class Send:
    """A task for the next step that runs `node` on `arg` instead of on the state.

    Return a list of them from a router, or as a command's `goto`, to run a node once for each item.

    Args:
        node: The name of the node.
        arg: What the node receives in place of the state.
        timeout: Seconds, a `timedelta` or a `TimeoutPolicy` for this task, in place of the node's own.

    Example:
        def for_each_line(state):
            return [Send("review", {"text": line}) for line in state["text"].splitlines()]

        builder.add_conditional_edges("draft", for_each_line)
    """

    __slots__ = ("arg", "node", "timeout")

    def __init__(self, node: str, arg: Any, *, timeout: float | timedelta | TimeoutPolicy | None = None):
        self.node = node
        self.arg = arg
        self.timeout = None if timeout is None else TimeoutPolicy.coerce(timeout)

    def __repr__(self) -> str:
        timeout = "" if self.timeout is None else f", timeout={self.timeout!r}"
        return f"Send(node={self.node!r}, arg={self.arg!r}{timeout})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Send):
            return NotImplemented
        return (self.node, self.arg, self.timeout) == (other.node, other.arg, other.timeout)

    def __hash__(self) -> int:
        return hash((self.node, self.arg, self.timeout))


class _ToolOutput:
    """Holds the place of LangChain's marker for values that a tool returns unwrapped."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Command(Generic[_T], _ToolOutput):
    """From a node: an update and where to go next. As input: also the answer to a question.

    Args:
        graph: `Command.PARENT` ends the subgraph, and applies the command to the graph around it.
        update: What to write to the state, as a node would return it.
        resume: As a call's input, the answer that `interrupt` returns. To answer by id, or to answer several
            questions, pass `{question.id: answer}`.
        goto: What runs next, besides what the node's edges say: a name, `END`, a `Send`, or a list of those.

    Example:
        def review(state):
            return Command(update={"text": state["text"].strip()}, goto="publish")

        answer = Command(resume="yes")  # Pass it to invoke() for a thread that waits on a question.
    """

    graph: str | None = None
    update: Any = None
    resume: Any = None
    goto: Send | Sequence[Send | _T] | _T = ()

    PARENT: ClassVar[Literal["__parent__"]] = "__parent__"

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in vars(self).items() if value not in (None, ()))
        return f"Command({', '.join(given)})"


class StateUpdate(NamedTuple):
    """One edit in a superstep of `bulk_update_state`."""

    values: Any
    as_node: str | None = None
    task_id: str | None = None


class PregelTask(NamedTuple):
    """A task of the step after a snapshot, and what became of it."""

    id: str
    name: str
    path: tuple[Any, ...]
    error: Any = None
    interrupts: tuple[Interrupt, ...] = ()
    state: Any = None
    """For a subgraph, the config of its state; with `subgraphs=True`, its `StateSnapshot`."""
    result: Any = None


@dataclass(frozen=True, slots=True)
class KeyWrite:
    """One write in the history of a key."""

    node: str | None
    """`None` for an edit, a change in place, or steps that `durability="exit"` did not store."""
    update: Any
    """What the node wrote, before the reducer."""
    value: Any
    """The key's value in the snapshot that followed."""
    step: int
    source: str
    created_at: str
    config: RunnableConfig
    """That snapshot's."""


@dataclass(frozen=True, slots=True)
class ThreadProblem:
    """Why a graph could not continue a stored thread, or not with all of its state."""

    thread_id: str
    status: str
    reason: Literal["missing_node", "missing_key", "invalid_state", "unknown_class", "unreadable"]
    message: str


class StateSnapshot(NamedTuple, Generic[_Values_co, _Metadata_co]):
    """A thread at one checkpoint. Pass its `config` to a call to run or edit from there.

    To have the keys of a `TypedDict` state checked, annotate it as `StateSnapshot[State]`.

    Attributes:
        values: A dict of the keys that have a value so far, also if the state is a dataclass or a model.
        next: The nodes that are due. It is empty once the run has ended.
        config: Names this snapshot.
        metadata: Its `step`, its `source`, the `nodes` that wrote it, and the metadata of the call. It is
            `None` if the thread does not exist.
        created_at: When it was made, in ISO 8601.
        parent_config: Names the snapshot before it.
        tasks: The tasks that are due, each with its result, error or questions if it has run.
        interrupts: The questions that wait for an answer.

    Example:
        snapshot = graph.get_state(config)
        print(snapshot.values["text"], snapshot.metadata["step"])
    """

    values: _Values_co
    next: tuple[str, ...]
    config: RunnableConfig
    metadata: _Metadata_co
    created_at: str | None
    parent_config: RunnableConfig | None
    tasks: tuple[PregelTask, ...]
    interrupts: tuple[Interrupt, ...]


@dataclass(frozen=True)
class GraphOutput(Generic[_T]):
    """What `invoke(version="v2")` returns: the output, and the questions if the run paused.

    Attributes:
        value: The output. If its schema is a dataclass or a model, it is an instance of that.
        interrupts: The questions that wait for an answer.

    Example:
        result = graph.invoke({"text": "Hello"}, config, version="v2")
        print(result.value["text"], result.interrupts)
    """

    value: _T
    interrupts: tuple[Interrupt, ...] = ()

    def __getitem__(self, key: str) -> Any:
        if key == "__interrupt__":
            return self.interrupts
        return (self.value if isinstance(self.value, dict) else vars(self.value))[key]

    def __contains__(self, key: str) -> bool:
        if key == "__interrupt__":
            return bool(self.interrupts)
        return key in (self.value if isinstance(self.value, dict) else vars(self.value))


@overload
def interrupt(value: Any, *, response_schema: type[_T], timeout: float | timedelta | None = None) -> _T: ...
@overload
def interrupt(
    value: Any, *, response_schema: type[_T], timeout: float | timedelta | None = None, default: _O
) -> _T | _O: ...
@overload
def interrupt(
    value: Any, *, response_schema: Any = None, timeout: float | timedelta | None = None, default: Any = ...
) -> Any: ...
def interrupt(
    value: Any,
    *,
    response_schema: Any = None,
    timeout: float | timedelta | None = None,
    default: Any = _context.NO_DEFAULT,
) -> Any:
    """Pause the run with a question. Once it is answered with `Command(resume=...)`, return the answer.

    On resume the node starts again from its first line, and its questions get their answers in order.

    Args:
        value: The question: anything that can be stored. The caller finds it under `"__interrupt__"`.
        response_schema: A JSON Schema for clients, or a class that also validates the answer.
        timeout: Seconds, or a `timedelta`, after which an answer is refused and `resume_due` continues
            the thread. The time counts from when the question is first asked.
        default: What to return when that time is up.

    Returns:
        The answer. If `response_schema` is a class, it is an instance of that.

    Raises:
        GraphInterrupt: To pause the run. Code that catches it must raise it again.
        WaitTimeoutError: The time is up, and there is no `default`.
        ValidationError: The answer does not fit the class. The question stays open.
        RuntimeError: It was called outside a node.

    Example:
        def refund(state):
            return {"approved": interrupt("Refund $40?", timeout=timedelta(days=2), default=False)}
    """
    terms = _context.terms("question", timeout, default)
    return _context.require("interrupt").ask(value, response_schema, terms if terms.deadline else None)
