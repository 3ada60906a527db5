"""Short texts that are the same in any process for equal values, or for equal code and settings."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
from collections.abc import Mapping
from hashlib import blake2b
from types import CellType, CodeType
from typing import Any

from aiograph._core.wiring import Node
from aiograph._engine.plan import HasPlan, plan_of

_PLAIN = (str, bytes, int, float, bool, type(None))
_GENERATED_ID = re.compile(r"'lc_[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}'")
"""The random id that LangChain gives to each message and content block that is made without one."""
_MACHINERY = frozenset(
    "_asyncio _contextvars _queue _ssl _thread anyio asyncio concurrent httpcore logging queue selectors "  # noqa: SIM905
    "socket ssl threading urllib3 weakref".split()
)
"""Packages whose objects wait, lock, log or carry bytes. No result depends on their state."""
_MOST_OBJECTS, _DEEPEST = 100_000, 60
_PROCESS = os.urandom(8)


def fingerprint(value: Any, *, generated_ids: bool = True) -> str:
    """It raises `TypeError` or `RecursionError` for a value whose content cannot be read.

    Without `generated_ids`, it is also the same for messages that the same code makes anew.
    """
    return _digest(_canonical(value, False), generated_ids)


def rough_fingerprint(value: Any) -> str:
    """`fingerprint` without generated ids, in which a part that cannot be read counts as its class."""
    try:
        return fingerprint(value, generated_ids=False)
    except (TypeError, RecursionError):
        return _digest(_canonical(value, True), False)


def _digest(value: Any, generated_ids: bool) -> str:
    text = ascii(value) if generated_ids else _GENERATED_ID.sub("id", ascii(value))
    return blake2b(text.encode(), digest_size=16).hexdigest()


def _name(value: Any) -> str:
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"


def _canonical(value: Any, rough: bool) -> Any:
    cls = type(value)
    if cls in _PLAIN:
        return value
    if isinstance(value, Mapping):
        pairs = ((_canonical(key, rough), _canonical(item, rough)) for key, item in value.items())
        return _name(cls), sorted(pairs, key=ascii)
    if isinstance(value, set | frozenset):
        return _name(cls), sorted((_canonical(item, rough) for item in value), key=ascii)
    if isinstance(value, list | tuple):
        return _name(cls), [_canonical(item, rough) for item in value]
    if isinstance(value, type) or inspect.isroutine(value):
        return _name(value) if rough else Code(value).parts
    try:
        parts = value.__reduce_ex__(2)
        if isinstance(parts, str):
            return parts
        items = [_canonical([*each], False) for each in parts[3:5] if each]
        return _name(cls), _canonical(parts[1:3], False), items
    except (TypeError, RecursionError):
        if not rough:
            raise
    fields = getattr(value, "__dict__", {}).items()
    return _name(cls), [(name, item) for name, item in fields if type(item) in _PLAIN]


def _is_bound(cell: CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True


def _is_global(cls: type) -> bool:
    """Whether its name leads to it. A class that a function has made can have a namesake."""
    found: Any = sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is cls


def _settings_of(cls: type) -> list[Any]:
    """The fields, plain attributes and methods that a class declares."""
    if (fields := getattr(cls, "__pydantic_fields__", None)) is not None:
        return [
            cls.__doc__,
            *((name, re.sub("0x[0-9a-f]+", "", repr(field))) for name, field in fields.items()),
        ]
    own = [(name, v) for name, v in vars(cls).items() if name == "__call__" or not name.startswith("__")]
    return [(name, value) for name, value in own if type(value) in _PLAIN or inspect.isfunction(value)]


def _wiring_of(node: Node) -> list[Any]:
    joins = [(join.target.name, sorted(join.sources)) for join in node.joins]
    routers = [(router.source, {**(router.ends or {})}) for router in node.routers]
    return [node.name, node.body.source, [each.name for each in node.successors], joins, routers, node.defer]


class Code:
    """An action's code, and the settings that it has captured as they are now."""

    def __init__(self, action: Any) -> None:
        self.modules: set[str] = set()
        """They are not among the `parts`, because a script is `__main__` when run and not when imported."""
        self.unreadable: dict[str, object] = {}
        """By the name of its class, what it holds that can only be told from others by its identity."""
        self._seen: dict[int, tuple[int, Any]] = {}
        self._unbound: list[CellType] = []
        self.parts = self._read(action, 0)

    def bound_later(self) -> list[str]:
        """For the variables that it had captured before they had a value, a digest of each value now."""
        values = [cell.cell_contents for cell in self._unbound if _is_bound(cell)]
        return [Code(getattr(value, "__wrapped__", value)).digest() for value in values]

    def digest(self) -> str:
        return _digest(self.parts, False)

    def _named(self, value: Any) -> str:
        self.modules.add(str(getattr(value, "__module__", "")))
        return str(getattr(value, "__qualname__", None) or getattr(value, "__name__", ""))

    def _read(self, value: Any, depth: int) -> Any:
        if type(value) in _PLAIN:
            return value
        if id(value) in self._seen:
            return ("again", self._seen[id(value)][0])
        if len(self._seen) > _MOST_OBJECTS or depth > _DEEPEST:
            return self._by_identity(value)

        def each(values: Any) -> list[Any]:
            return [self._read(item, depth + 1) for item in values]

        if type(value) is tuple:
            return each(value)
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, each(value.co_consts)
        if type(value) in (frozenset, set):
            return sorted((Code(item).parts for item in value), key=ascii)
        if inspect.ismodule(value) or (isinstance(value, type) and _is_global(value)):
            return self._named(value)
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, type):
            return self._named(value), each(_settings_of(value))
        if isinstance(value, functools.partial):
            return each((value.func, value.args, value.keywords))
        if inspect.ismethod(value):
            return each((value.__func__, value.__self__))
        if inspect.isfunction(value):
            self._unbound += [cell for cell in value.__closure__ or () if not _is_bound(cell)]
            cells = [cell.cell_contents for cell in value.__closure__ or () if _is_bound(cell)]
            return self._named(value), each(
                (value.__code__, *cells, value.__defaults__, value.__kwdefaults__)
            )
        if inspect.isroutine(value):
            return self._named(value), each([getattr(value, "__self__", None)])
        if isinstance(value, HasPlan):
            plan = plan_of(value)
            return [each(_wiring_of(node)) for node in (plan.entry, *plan.nodes.values())]
        if type(value) in (list, dict):
            return type(value).__name__, each(value.items() if type(value) is dict else value)
        cls = type(value)
        if cls.__module__.partition(".")[0] in _MACHINERY or cls.__module__.startswith("aiograph.limits"):
            return self._named(cls)
        code = inspect.getattr_static(cls, "__call__", None)
        if (fields := getattr(cls, "__pydantic_fields__", None)) is not None:
            # A private attribute that is not plain is a client or the like, which its fields have made.
            private = (getattr(value, "__pydantic_private__", None) or {}).values()
            state = [
                *(getattr(value, name, None) for name in fields),
                *(v for v in private if type(v) in _PLAIN),
            ]
            return self._named(cls), each((code, *state, getattr(value, "__pydantic_extra__", None)))
        try:
            reduced = value.__reduce_ex__(2)
        except Exception:
            return self._by_identity(value)
        if isinstance(reduced, str):
            return reduced
        return self._named(cls), each((code, *reduced[1:3], *([*items] for items in reduced[3:5] if items)))

    def _by_identity(self, value: Any) -> Any:
        self.unreadable[type(value).__qualname__] = value
        return _PROCESS, os.getpid(), os.urandom(8)
