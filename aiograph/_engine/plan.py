"""The tables that `compile()` makes and every run reads. Nothing here changes once it is built."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from aiograph._engine.schema import Reader, Schema
from aiograph.types import TimeoutPolicy, TracePolicy

if TYPE_CHECKING:
    from aiograph._engine.task import Task

Invoke = Callable[[Any, "Task"], Any]
AsyncInvoke = Callable[[Any, "Task"], Awaitable[Any]]
OnBusy = Literal["wait", "reject"]
OnUnfinished = Literal["restart", "reject"]


@dataclass(slots=True, frozen=True)
class Action:
    """User code, ready to call with its input and its task."""

    invoke: Invoke
    is_async: bool
    inline: bool = False
    """A sync action that may run on the event loop."""


@dataclass(slots=True, frozen=True)
class Router:
    name: str
    action: Action
    read: Reader
    ends: Mapping[Hashable, str] | None
    """What each answer of the router means, where the graph says so."""


@dataclass(slots=True, eq=False)
class Join:
    target: Node
    sources: frozenset[str]
    upstream: Mapping[str, frozenset[str]] | None = None
    """With `wait="taken"`: for each source, the nodes from which it can be reached, itself included."""


@dataclass(slots=True, eq=False, repr=False)
class Node:
    name: str
    call: AsyncInvoke
    """The action inside its policies."""
    read: Reader
    order: int = 0
    plain: Action | None = None
    """The action, if it and its routers are sync and it has no policy: then one hop runs them all."""
    on_loop: bool = False
    """Whether `plain` and every router may run on the event loop."""
    successors: tuple[Node, ...] = ()
    routers: tuple[Router, ...] = ()
    joins: tuple[Join, ...] = ()
    defer: bool = False
    window: int | None = None
    """How many of its tasks are worth starting at once under its limits."""
    queue: tuple[str, AsyncInvoke] | None = None
    """Its task queue, and the part of `call` that a worker of that queue runs."""
    is_async: bool = True
    has_policies: bool = False
    retries: bool = False
    timeout: TimeoutPolicy | None = None
    metadata: Mapping[str, Any] | None = None
    trace_policy: TracePolicy | None = None
    cache_namespace: tuple[str, ...] | None = None
    source: Any = None
    """What was given to `add_node`."""
    missing: bool = False
    """A stored thread names it, but the graph no longer has it."""


@dataclass(slots=True, frozen=True, kw_only=True, eq=False, repr=False)
class Plan:
    name: str
    schema: Schema
    nodes: Mapping[str, Node]
    """Without `entry`, unless that is a node of the user's."""
    entry: Node
    """Receives the input: `START`, or the function of an entrypoint."""
    pure_start: bool = False
    """Whether taking an input shows the state to no router, reducer or class of the program's own."""
    joins: tuple[Join, ...] = ()
    former: Mapping[str, Node] = field(default_factory=dict)
    input_keys: frozenset[str]
    output_keys: str | tuple[str, ...]
    """One key whose value is the result, or the keys of the result."""
    stream_keys: str | tuple[str, ...]
    input_schema: Any = None
    output_schema: Any = None
    context_schema: Any = None
    checkpointer: Any = None
    store: Any = None
    cache: Any = None
    pause_before: frozenset[str] = frozenset()
    pause_after: frozenset[str] = frozenset()
    config: Mapping[str, Any] | None = None
    debug: bool = False
    strict: bool = False
    on_busy: OnBusy = "wait"
    busy_timeout: float | None = None
    on_unfinished: OnUnfinished = "restart"

    def find(self, name: str) -> Node:
        """The node that a stored thread means by `name`."""
        node = self.nodes.get(name) or self.former.get(name)
        if node is not None:
            return node
        if name == self.entry.name:
            return self.entry
        return Node(name, self.entry.call, lambda *_: None, order=len(self.nodes), missing=True)


class HasPlan:
    """The engine's view of a compiled graph."""

    _plan: Plan
