"""The arguments of a tool that come from the run and never from the model."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import UnionType
from typing import Annotated, Any, Generic, Union, get_args, get_origin, get_type_hints

from langchain_core.tools import BaseTool, InjectedToolArg
from langchain_core.tools.base import _DirectlyInjectedToolArg, get_all_basemodel_annotations
from typing_extensions import TypeVar

from aiograph import _context
from aiograph._foreign import is_foreign

ContextT = TypeVar("ContextT", default=Any)
StateT = TypeVar("StateT", default=Any)


class InjectedState(InjectedToolArg):
    """`Annotated[T, InjectedState]` gives a tool's parameter the state; `InjectedState("key")`, one key."""

    def __init__(self, field: str | None = None) -> None:
        self.field = field


class InjectedStore(InjectedToolArg):
    """`Annotated[T, InjectedStore]` gives a tool's parameter the graph's store."""


@dataclass
class ToolRuntime(_DirectlyInjectedToolArg, Generic[ContextT, StateT]):
    """What a tool receives through a parameter of this type."""

    # Pydantic builds a tool's schema from these hints, so they ask nothing of it.
    state: StateT
    context: ContextT
    config: Any
    stream_writer: Any
    tool_call_id: str | None
    store: Any
    tools: list[Any] = field(default_factory=list)
    execution_info: Any = None
    server_info: Any = None

    def emit_output_delta(self, delta: Any) -> None:
        """Send a piece of this call's output to the `tools` stream."""
        announce("tool-output-delta", self.tool_call_id, delta=delta)


hushed: ContextVar[bool] = ContextVar("aiograph_hushed_tool", default=False)
"""True in the call of a tool with the tag `nostream`."""


def announce(event: str, tool_call_id: str | None, **details: Any) -> None:
    """Send an event to the `tools` stream, if anybody reads it."""
    if (task := _context.current.get()) is not None and not hushed.get():
        task.send("tools", {"event": event, "tool_call_id": tool_call_id, **details})


_Supply = Callable[[ToolRuntime], Any]


class Injections:
    """What one tool asks for. LangGraph's own markers, which `langchain.tools` exports, count as ours."""

    def __init__(self, tool: BaseTool) -> None:
        self._tool = tool.name
        self._supplies: dict[str, _Supply] = {}
        self._optional: set[str] = set()
        self.names: set[str] = set()
        """Every parameter that is hidden from the model, whoever supplies it."""
        schema = tool.get_input_schema()
        hints = dict(get_all_basemodel_annotations(schema))
        fn = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run
        with suppress(NameError, TypeError, ValueError):  # The schema has them too, unless it is the user's.
            parameters = inspect.signature(fn).parameters
            self._optional = {name for name, p in parameters.items() if p.default is not p.empty}
            own = get_type_hints(getattr(fn, "func", fn), include_extras=True)
            hints.update(
                (name, hint) for name, hint in own.items() if name in parameters and any(_markers(hint))
            )
        if hints.get("runtime", int) is Any:  # The name is enough where no type is given.
            hints["runtime"] = ToolRuntime
        for name, hint in hints.items():
            for marker in _markers(hint):
                self.names.add(name)
                if (supply := self._supply(name, marker)) is not None:
                    self._supplies[name] = supply

    def apply(self, args: Mapping[str, Any], runtime: ToolRuntime) -> dict[str, Any]:
        """`args` with the injected values, and without any that the model made up in their place."""
        complete = {name: value for name, value in args.items() if name not in self.names}
        for name, supply in self._supplies.items():
            if (value := supply(runtime)) is not _ABSENT:
                complete[name] = value
        return complete

    def _supply(self, name: str, marker: Any) -> _Supply | None:
        cls = marker if isinstance(marker, type) else type(marker)
        kinds = {base.__name__ for base in cls.__mro__ if base.__module__ == __name__ or is_foreign(base)}
        if "ToolRuntime" in kinds:
            return (lambda runtime: runtime) if cls is ToolRuntime else lambda runtime: _recast(runtime, cls)
        if "InjectedStore" in kinds:
            return self._store
        if "InjectedState" in kinds:
            key = getattr(marker, "field", None)
            return lambda runtime: self._state(runtime.state, key, name) if key else runtime.state
        return None

    def _store(self, runtime: ToolRuntime) -> Any:
        if runtime.store is None:
            raise ValueError(f"The tool {self._tool!r} asks for a store. Pass one to compile(store=...).")
        return runtime.store

    def _state(self, state: Any, key: str, name: str) -> Any:
        if isinstance(state, list) and key == "messages":
            return state
        value = state.get(key, _ABSENT) if isinstance(state, Mapping) else getattr(state, key, _ABSENT)
        if value is _ABSENT and name not in self._optional:
            raise KeyError(
                f"The tool {self._tool!r} asks for the state's {key!r}, which has no value. "
                f"Put it in the input, or give the parameter {name!r} a default."
            )
        return value


_ABSENT = object()


def _markers(hint: Any) -> Iterator[Any]:
    origin = get_origin(hint)
    if origin in (Annotated, Union, UnionType):
        for part in get_args(hint):
            yield from _markers(part)
        return
    marker = origin or hint
    cls = marker if isinstance(marker, type) else type(marker)
    if issubclass(cls, InjectedToolArg | _DirectlyInjectedToolArg):
        yield marker


def _recast(runtime: ToolRuntime, cls: Any) -> Any:
    """`runtime` as the class that a tool's schema insists on."""
    names = {each.name for each in dataclasses.fields(cls)}
    recast = cls(**{name: value for name, value in vars(runtime).items() if name in names})
    recast.emit_output_delta = runtime.emit_output_delta
    return recast
