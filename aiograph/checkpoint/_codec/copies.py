"""Fresh copies of a decoded value, several times quicker than decoding it again. A chat loads all of its
messages on every turn.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from gc import get_referents
from itertools import repeat
from sys import getsizeof
from typing import Any, cast

from aiograph.checkpoint._codec import objects
from aiograph.checkpoint._codec.watch import ATOMS

Copy = Callable[[], Any]
_set = object.__setattr__
_are_atoms = ATOMS.issuperset


class _Uncommon(Exception):
    pass


def copiers(originals: list[Any]) -> list[Copy] | None:
    """A function for each that makes a deep copy, or `None` if one is of an uncommon type.

    The functions keep the originals, which nothing else may then change.
    """
    try:
        return [_copier(value) or repeat(value).__next__ for value in originals]
    except _Uncommon:
        return None


def weight(originals: list[Any]) -> int:
    """About how many bytes of memory these values take, with their copiers and a watch over them."""
    total, level = 0, originals
    while level:
        boxes = [value for value in level if type(value) not in ATOMS and not isinstance(value, type | Enum)]
        total += sum(getsizeof(value) + 24 for value in level if not isinstance(value, type)) + 400 * len(
            boxes
        )
        total += sum(sum(map(getsizeof, box)) for box in boxes if type(box) is dict)
        level = get_referents(*boxes)
    return total


def _copier(value: Any) -> Copy | None:
    """`None` for a value that cannot change, and so needs no copy."""
    kind: type = type(value)
    if kind in ATOMS:
        return None
    if (kind is list and _are_atoms(map(type, value))) or (
        kind is dict and _are_atoms(map(type, value.values())) and _are_atoms(map(type, value))
    ):
        return cast("Copy", value.copy)
    if isinstance(value, Enum):
        return None
    if kind in (dict, set, tuple, frozenset) and any(map(_copier, value)):
        raise _Uncommon
    if kind in (tuple, frozenset):
        return None
    if kind in (dict, list, set):
        shallow: Copy = value.copy
        items = value.items() if kind is dict else enumerate(value)
        inner = [(key, copy) for key, item in items if (copy := _copier(item))]

        def deep() -> Any:
            made = shallow()
            for key, copy in inner:
                made[key] = copy()
            return made

        return deep if inner else shallow
    if objects.kind_of(kind) != "model":
        raise _Uncommon
    names = "__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__"
    fields, given, extra, private = (_copier(getattr(value, name)) or type(None) for name in names)

    def model() -> Any:
        made: Any = object.__new__(kind)
        _set(made, "__dict__", fields())
        _set(made, "__pydantic_fields_set__", given())
        _set(made, "__pydantic_extra__", extra())
        _set(made, "__pydantic_private__", private())
        return made

    return model
