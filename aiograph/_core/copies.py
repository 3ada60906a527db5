"""Copies for code that may change a value in place, when the value as it is now is needed again."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from copy import copy, deepcopy
from types import SimpleNamespace
from typing import Any

Copy = Callable[[Any], Any]
_ATOMS = frozenset((str, int, float, bool, bytes, type(None)))
_CONTAINERS = (list, dict, set, deque, bytearray)


def containers_apart(value: Any) -> Any:
    """Copy `value`, and the lists, dicts and sets in it at any depth. Other objects in them are shared."""
    return value if type(value) in _ATOMS else _copy(value, {}, None)


def apart(value: Any) -> Any:
    """As `containers_apart`, but dataclasses and Pydantic models are copied too."""
    return value if type(value) in _ATOMS else _copy(value, {}, _is_record)


def data_apart(value: Any) -> Any:
    """As `apart`, but all other kinds of data are copied too, such as arrays. A client is still shared."""
    return value if type(value) in _ATOMS else _copy(value, {}, _is_data)


def _is_record(cls: type) -> bool:
    return hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__pydantic_fields__")


def _is_data(cls: type) -> bool:
    return _is_record(cls) or cls is SimpleNamespace or _is_copied_whole(cls)


def _is_copied_whole(cls: type) -> bool:
    """Whether it is data whose parts cannot be replaced one by one."""
    return (
        issubclass(cls, tuple | deque)
        or hasattr(cls, "__struct_fields__")
        or cls.__module__.partition(".")[0] in ("numpy", "pandas")
    )


def afresh(value: Any) -> Any:
    """A copy that shares nothing. Of a value that holds a lock or a client, as much as can be copied."""
    try:
        return deepcopy(value)
    except Exception:
        return apart(value)


def _copy(value: Any, seen: dict[int, Any], also: Callable[[type], bool] | None) -> Any:
    def inner(item: Any) -> Any:
        if (cls := type(item)) in _ATOMS:
            return item
        if id(item) in seen:
            return seen[id(item)]
        if cls is tuple:
            return tuple(map(inner, item))
        return _copy(item, seen, also) if isinstance(item, _CONTAINERS) or (also and also(cls)) else item

    if type(value) is tuple:
        return inner(value)
    if also is _is_data and _is_copied_whole(type(value)):
        return afresh(value)
    try:
        twin = seen[id(value)] = copy(value)
    except TypeError:  # A lock, a generator or the like.
        return value
    if twin is value:
        return value
    if isinstance(twin, list):
        twin[:] = map(inner, value)
    elif isinstance(twin, dict):
        dict.update(twin, {key: inner(item) for key, item in value.items()})
    elif type(fields := getattr(twin, "__dict__", None)) is dict:
        fields.update({name: inner(item) for name, item in fields.items()})
    else:
        for name in getattr(twin, "__dataclass_fields__", ()):
            object.__setattr__(twin, name, inner(getattr(twin, name)))
    return twin
