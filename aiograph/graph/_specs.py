"""What a builder has been told, before any of it is checked against the rest."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from aiograph._core.schema import Schema
from aiograph._engine.actions import NO_POLICIES, Policies, function_of
from aiograph._hints import fields_of, hints_of
from aiograph.types import Command, TracePolicy


@dataclass(frozen=True)
class NodeSpec:
    runnable: Any
    input_schema: Any
    policies: Policies
    metadata: Mapping[str, Any] | None = None
    ends: Mapping[str, str | None] | None = None
    """Where its commands may lead, each with a label for drawings."""
    defer: bool = False
    echo: bool = True
    former_names: Sequence[str] = ()
    trace_policy: TracePolicy | None = None
    task_queue: str | None = None
    reads: Sequence[str] | None = None
    writes: Sequence[str] | None = None


@dataclass(frozen=True)
class BranchSpec:
    path: Any
    ends: Mapping[Hashable, str] | None
    input_schema: Any


class Blueprint:
    """The base of the builder: all that the compiler reads."""

    def __init__(self, state: Any, context: Any, input: Any, output: Any) -> None:
        self.state_schema: Any = state
        self.context_schema: Any = context
        self.input_schema: Any = input or state
        self.output_schema: Any = output or state
        self.nodes: dict[str, NodeSpec] = {}
        self.edges: set[tuple[str, str]] = set()
        self.branches: dict[str, dict[str, BranchSpec]] = {}
        self._joins: dict[tuple[tuple[str, ...], str], str] = {}
        self._defaults = NO_POLICIES

    def _schema(self) -> Schema:
        routers = (spec for specs in self.branches.values() for spec in specs.values())
        own = [spec.input_schema for spec in self.nodes.values()] + [spec.input_schema for spec in routers]
        classes = (self.state_schema, self.input_schema, self.output_schema, *own)
        return Schema({id(cls): cls for cls in classes if cls is not None}.values())

    def _unshared(self, problem: str) -> None:
        """A subgraph shares no key with this graph."""
        raise ValueError(problem)


def plain_name(name: Any) -> Any:
    """A string enum's member as the string that it stands for."""
    return name.value if isinstance(name, Enum) and isinstance(name, str) else name


def name_of(action: Any) -> str | None:
    name = getattr(action, "name", None) if hasattr(action, "ainvoke") else None
    if not name and hasattr(action, "get_name"):
        name = action.get_name()
    name = (
        name or getattr(action, "__name__", None) or getattr(getattr(action, "func", None), "__name__", None)
    )
    return name if isinstance(name, str) else None if isinstance(action, Mapping) else type(action).__name__


def annotations_of(action: Any) -> tuple[Any, Any]:
    """The schema that an action's first parameter is annotated with, if any, and its return annotation."""
    fn = function_of(action)
    if not (inspect.isfunction(fn) or inspect.ismethod(fn)):
        return None, None
    try:
        hints = hints_of(fn)
        first = hints.get(next(iter(inspect.signature(action).parameters), ""))
        is_schema = isinstance(get_origin(first) or first, type) and bool(fields_of(first))
    except (TypeError, ValueError, AttributeError, SyntaxError):
        return None, None
    return first if is_schema else None, hints.get("return")


def literal_names(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) is Literal else ()


def command_targets(hint: Any) -> Iterator[str]:
    """The names in a return annotation such as `Command[Literal["a", "b"]]`."""
    if get_origin(hint) in (Union, UnionType):
        for member in get_args(hint):
            yield from command_targets(member)
    elif getattr(get_origin(hint), "__name__", None) == Command.__name__:
        yield from map(plain_name, literal_names(get_args(hint)[0]))
