"""A digest of each node's code and prompts, by which a named batch sees that its graph has changed.

Unlike a cache key, it follows globals and leaves out what a running program changes, such as a counter or a
client. So it may miss a change, but it does not report one for the same program.
"""

from __future__ import annotations

import functools
import inspect
import sysconfig
from collections.abc import Iterator
from hashlib import blake2b
from types import CodeType
from typing import Any

from aiograph._core.wiring import Node
from aiograph._engine.plan import HasPlan, Plan, plan_of

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_DEEPEST = 30


def revisions(plan: Plan) -> dict[str, str]:
    return {
        node.name: blake2b(ascii(_Reader().node(node, 0)).encode(), digest_size=4).hexdigest()
        for node in (plan.entry, *plan.nodes.values())
    }


class _Reader:
    def __init__(self) -> None:
        self._seen: dict[int, object] = {}

    def node(self, node: Node, depth: int) -> list[Any]:
        code = self._each((node.body.source, *(router.source for router in node.routers)), depth)
        targets = [each.name for each in (*node.successors, *(join.target for join in node.joins))]
        return [code, targets, node.body.cache_version]

    def _each(self, values: Any, depth: int, is_constant: bool = False) -> list[Any]:
        return [self._read(value, depth + 1, is_constant) for value in values]

    def _read(self, value: Any, depth: int, is_constant: bool = False) -> Any:
        """Of a constant, all plain data counts. Of anything else, only code and text."""
        cls = type(value)
        if cls is str or (is_constant and cls in (int, float, bool, bytes)):
            return value
        if cls.__name__ == "SystemMessage":  # LangChain's, in which a prebuilt agent keeps its prompt.
            return self._read(getattr(value, "content", None), depth + 1, True)
        if cls is tuple and depth <= _DEEPEST:
            return self._each(value, depth, is_constant)
        if (
            depth > _DEEPEST
            or id(value) in self._seen
            or not (is_constant or callable(value) or isinstance(value, HasPlan))
        ):
            return None
        self._seen[id(value)] = value
        if is_constant and cls in (list, dict):
            return self._each(value.items() if cls is dict else value, depth, True)
        if is_constant and cls in (set, frozenset):
            return sorted(ascii(item) for item in value if type(item) in (str, int, float))
        if cls is CodeType:
            return value.co_code, value.co_names, self._each(value.co_consts, depth, True)
        if isinstance(value, HasPlan):
            plan = plan_of(value)
            return [self.node(node, depth + 1) for node in (plan.entry, *plan.nodes.values())]
        if isinstance(value, functools.partial):
            return self._each((value.func, *value.args, *value.keywords.values()), depth)
        if inspect.isfunction(value):
            return self._function(value, depth)
        if isinstance(value, type) or not callable(value):
            return None
        owner, code = (value.__self__, value.__func__) if inspect.ismethod(value) else (value, cls.__call__)
        own = self._each((code, *getattr(owner, "__dict__", {}).values()), depth)
        return own, [self._read(v, depth + 1, name.isupper()) for name, v in _members(owner, code).items()]

    def _function(self, function: Any, depth: int) -> Any:
        code, scope = function.__code__, function.__globals__
        if not _is_own(function):
            return self._read(getattr(function, "__wrapped__", None), depth + 1)
        named = {**_captured(function), **{name: scope[name] for name in _names(code) if name in scope}}
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        values = [self._read(v, depth + 1, name.isupper()) for name, v in named.items() if name[:2] != "__"]
        return self._read(code, depth + 1, True), values, self._each(defaults, depth)


def _is_own(function: Any) -> bool:
    """Whether it is a function of the program's, and not of an installed package."""
    return inspect.isfunction(function) and not (
        function.__code__.co_filename.startswith(_LIBRARIES)
        or str(function.__globals__.get("__name__")).startswith("aiograph.")
    )


def _members(owner: Any, method: Any) -> dict[str, Any]:
    """The methods and attributes of its class that a method names, itself or through those methods."""
    found: dict[str, Any] = {}
    cls, methods = owner if isinstance(owner, type) else type(owner), [method]
    for each in map(inspect.unwrap, methods):
        for name in _names(each.__code__) if _is_own(each) else ():
            if name not in found and name[:2] != "__":
                member = inspect.getattr_static(cls, name, None)
                found[name] = member.__func__ if isinstance(member, staticmethod | classmethod) else member
                methods += [found[name]] if inspect.isfunction(found[name]) else []
    return {name: member for name, member in found.items() if member is not None}


def _captured(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # It has no value yet.
            continue
    return found


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
