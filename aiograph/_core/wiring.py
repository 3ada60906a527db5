"""The tables that `compile()` makes and every run reads. Only a cache changes once they are built."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from aiograph._core.schema import Reader, Schema
from aiograph._record import Record
from aiograph.types import Send, TracePolicy


@dataclass(slots=True, frozen=True)
class Action:
    """The program's code, ready to be called with its input and its task. Only the engine calls it."""

    invoke: Callable[..., Any]
    is_async: bool
    inline: bool = False
    """True for a sync action that may run on the event loop."""
    needs_asyncio: bool = False
    """True for the program's own async functions. The engine's coroutines run under either driver."""


@dataclass(slots=True, frozen=True)
class Body:
    """How the engine runs a node: its action, and that action wrapped in the node's policies."""

    action: Action
    call: Callable[..., Awaitable[Any]]
    source: Any = None
    """What was given to `add_node` or `@task`."""
    has_policies: bool = False
    retries: bool = False
    window: int | None = None
    """How many of its tasks are worth starting at once under its limits."""
    queue: tuple[str, Callable[..., Awaitable[Any]]] | None = None
    """Its task queue, and the part of `call` that a worker of that queue runs."""
    cache_namespace: tuple[str, ...] | None = None
    cache_version: str | int | None = None
    is_bare: bool = False
    """True if the action is async, and `call` adds nothing to it but the timeout of a `Send`."""


@dataclass(slots=True, frozen=True)
class Router:
    name: str
    action: Action
    read: Reader
    ends: Mapping[Hashable, str] | None
    """What each answer of the router means, where the graph says so."""
    source: Any = None
    """What was given to `add_conditional_edges`."""


@dataclass(slots=True, frozen=True)
class Access:
    """What a node has declared that it uses."""

    reads: frozenset[str]
    writes: frozenset[str] | None
    """With `None` it may write any key, and its commands and routers may lead anywhere."""
    destinations: frozenset[str]
    """Where its commands may lead."""
    leads_to: frozenset[str]
    """Where its commands or its routers may lead."""
    has_handler: bool


@dataclass(slots=True, eq=False)
class Join:
    target: Node
    sources: frozenset[str]
    upstream: Mapping[str, frozenset[str]] | None = None
    """With `wait="taken"`: for each source, the nodes from which it can be reached, itself included."""


@dataclass(slots=True, eq=False, repr=False)
class Node:
    name: str
    body: Body
    read: Reader = lambda _values, _remaining: None
    order: int = 0
    successors: tuple[Node, ...] = ()
    routers: tuple[Router, ...] = ()
    joins: tuple[Join, ...] = ()
    defer: bool = False
    access: Access | None = None
    metadata: Mapping[str, Any] | None = None
    trace_policy: TracePolicy | None = None
    missing: bool = False
    """True if a stored thread names it, but the graph no longer has it."""
    gives_result: bool = False
    """True if what it returns is a result for its caller, as a `@task`'s is, and not an update."""
    hidden: bool = False
    """True for a call that the engine makes for a node, such as a tool call. Streams do not show it."""
    is_whole_task: bool = False
    """True for such a call if its node has nothing else to wait for."""
    due: Due = field(init=False)
    """Its task, when an edge or a router makes it due."""
    sequels: dict[object, Any] = field(init=False, default_factory=dict)
    """A cache for `advance`: what follows a step that it has to itself, by its router's answer."""

    def __post_init__(self) -> None:
        self.due = Due(self, self.name)


class Due(Record, frozen=True):
    """A task that a step has to run."""

    node: Node
    key: str
    """Its name in the step: `node`, or `node:index` for a `Send`. A renamed node keeps its stored name."""
    send: Send | None = None
    number: int = 0
    """The place of `send` among the step's."""


@dataclass(slots=True, frozen=True, kw_only=True, eq=False, repr=False)
class Wiring:
    """A graph's keys, nodes and edges."""

    schema: Schema
    nodes: Mapping[str, Node]
    """Without `entry`, unless that is a node of the program's."""
    entry: Node
    """Receives the input: `START`, or the function of an entrypoint."""
    joins: tuple[Join, ...] = ()
    former: Mapping[str, Node] = field(default_factory=dict)
    input_keys: frozenset[str]
    output_keys: str | tuple[str, ...]
    """One key whose value is the result, or the keys of the result."""
    stream_keys: str | tuple[str, ...]
    pause_before: frozenset[str] = frozenset()
    pause_after: frozenset[str] = frozenset()
    strict: bool = False
    overlap: bool = False
    reports_to: Schema | None = None
    """For a subgraph with `echo=False`: the schema of its parent, which gets only the subgraph's writes."""

    def find(self, name: str) -> Node:
        """The node that a stored thread means by `name`."""
        node = self.nodes.get(name) or self.former.get(name)
        if node is not None:
            return node
        if name == self.entry.name:
            return self.entry
        return Node(name, self.entry.body, order=len(self.nodes), missing=True)
