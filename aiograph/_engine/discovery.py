"""Finding out without running a node which graphs it invokes, and whether it uses LangChain."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from itertools import chain
from types import CodeType
from typing import Any

from aiograph._engine.plan import HasPlan, Plan, plan_of
from aiograph.checkpoint._records import Checkpoint


def mentions(checkpoint: Checkpoint) -> list[str]:
    """The nodes that are due at a checkpoint."""
    return [*{*checkpoint.due, *(send.node for send in checkpoint.sends)}]


def plans_in(action: Any) -> list[Plan]:
    """The graphs that an action is, or that its code refers to."""
    return [*dict.fromkeys(map(plan_of, graphs_in(action)))]


def _with_tools(action: Any) -> list[Any]:
    tools = getattr(action, "__dict__", {}).get("tools_by_name")
    return [action, *tools.values()] if isinstance(tools, dict) else [action]


def graphs_in(action: Any, depth: int = 3, seen: set[int] | None = None) -> Iterator[HasPlan]:
    seen = set() if seen is None else seen
    if isinstance(action, HasPlan):
        yield action
    elif depth and id(action) not in seen:
        seen.add(id(action))
        for referent in _referents(action):
            yield from graphs_in(referent, depth - 1, seen)


def _referents(action: Any) -> list[Any]:
    if isinstance(action, functools.partial):
        return [action.func, *action.args, *action.keywords.values()]
    if inspect.ismethod(action):
        return [action.__func__, *getattr(action.__self__, "__dict__", {}).values()]
    if inspect.isfunction(action):
        cells = [cell.cell_contents for cell in action.__closure__ or () if "empty" not in repr(cell)]
        named = [action.__globals__.get(name) for name in _names_in(action.__code__)]
        return [*cells, *named, *(action.__defaults__ or ())]
    if isinstance(action, Mapping):
        return [value for value in action.values() if isinstance(value, HasPlan)]
    if isinstance(action, type) or not (callable(action) or hasattr(type(action), "invoke")):
        return []
    fields = [*getattr(action, "__dict__", {}).values()]
    return [*fields, *(item for field in fields if isinstance(field, list) for item in field[:100])]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def uses_langchain(plan: Plan) -> bool:
    """Whether LangChain is loaded, or a function that the graph refers to imports it when it runs."""
    if "langchain_core" in sys.modules:
        return True
    found: list[Any] = [node.body.source for node in plan.nodes.values()]
    for _ in range(4):
        codes = (each.__code__ for each in found if inspect.isfunction(each))
        if any(name.startswith("langchain") for code in codes for name in _names_in(code)):
            return find_spec("langchain_core") is not None
        inner = (
            node.body.source
            for each in found
            if isinstance(each, HasPlan)
            for node in plan_of(each).nodes.values()
        )
        found = [
            *{id(each): each for each in (*inner, *chain.from_iterable(map(_referents, found)))}.values()
        ]
    return False


def plan_at(plan: Plan, ns: str, mentions: Sequence[str] = ()) -> Plan | None:
    """The graph that runs in a namespace. Of several, it is one that has the nodes in `mentions`."""
    plans = [plan]
    for part in ns.split("|") if ns else ():
        name = part.partition(":")[0]
        nodes = [node for outer in plans if not (node := outer.find(name)).missing]
        if nodes:
            plans = [
                inner for node in nodes for code in _with_tools(node.body.source) for inner in plans_in(code)
            ]
        elif plans == [plan]:
            return None
        # Otherwise the part numbers a call or names a task inside the node that came before it.
    return next(
        (inner for inner in plans if not ns or not any(inner.find(n).missing for n in mentions)), None
    )
