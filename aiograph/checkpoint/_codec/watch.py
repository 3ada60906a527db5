"""Telling that values have not changed since they were encoded, at any depth, without encoding them again.

`==` cannot: it takes 1 for True, ignores the order of a dict and may run the program's code. So a watch
notes every container below the values, and the very objects that each one holds. The garbage collector's
view of an object gives those for any class at C speed. A false alarm only costs a fresh encoding.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from enum import Enum
from functools import lru_cache
from gc import get_referents
from itertools import chain
from operator import eq, is_
from sys import getrefcount
from types import NoneType, SimpleNamespace
from typing import Any, Literal
from weakref import getweakrefcount

from msgspec import Struct

from aiograph.checkpoint._codec import objects, standard
from aiograph.checkpoint._codec.wire import MAX_DEPTH, Coded
from aiograph.types import Command, Interrupt, Overwrite, Send, Wait

ATOMS: set[type] = {str, int, float, bool, bytes, NoneType, type, Coded, *standard.IMMUTABLE}
"""Types whose instances never change."""
_MAPPINGS = {dict, OrderedDict, defaultdict, Counter}
_COLLECTIONS = {list, set, deque, *_MAPPINGS}
_RECORDS = {tuple, frozenset, SimpleNamespace, Send, Overwrite, Interrupt, Wait, Command}
_NO_ITEMS = ()
_flatten = chain.from_iterable


class Watch(Struct, eq=False):
    boxes: list[Any] = []
    contents: list[Any] = []
    empty: list[Any] = []
    # The contents do not show where one collection ends and the next begins, nor a dict's string keys.
    collections: list[Any] = []
    lengths: list[int] = []
    mappings: list[Any] = []
    keys: list[Any] = []
    arrays: tuple[Any, ...] = ()
    pictures: tuple[Any, ...] = ()
    """The shape, type and bytes of each NumPy array."""
    depth: int = 0
    older: Watch | None = None
    """Another watch that must be quiet too. It is never added to through this one."""

    def add(self, level: list[Any]) -> bool:
        """Watch these too. False if one can change unseen, as a DataFrame can, which voids the watch."""
        boxes: list[Any] = []
        arrays = []
        for depth in range(2 * MAX_DEPTH):
            below: list[Any] = []
            for item in level:
                kind: Any = type(item)
                if kind in ATOMS:
                    continue
                if kind in _COLLECTIONS:
                    if not item and kind is not defaultdict:  # That one also has a factory.
                        self.empty.append(item)
                        continue
                    self.collections.append(item)
                    self.lengths.append(len(item))
                    if kind in _MAPPINGS:
                        self.mappings.append(item)
                        self.keys += item
                elif (role := _role(kind, objects.kind_of(kind))) == "model":
                    # Pydantic keeps the names of its fields in order, and only adds to those that were set.
                    fields, given = item.__dict__, item.__pydantic_fields_set__
                    boxes += item, fields
                    self.collections.append(given)
                    self.lengths.append(len(given))
                    below += fields.values()
                    below += item.__pydantic_extra__, item.__pydantic_private__
                    continue
                elif role == "array" and not item.dtype.hasobject:
                    arrays.append(item)
                    continue
                elif role == "atom" or item is _NO_ITEMS:  # All of Python shares that one.
                    continue
                elif role != "record":
                    return False
                elif fields := getattr(item, "__dict__", None):  # The collector may not show their names.
                    self.collections.append(fields)
                    self.lengths.append(len(fields))
                    self.mappings.append(fields)
                    self.keys += fields
                boxes.append(item)
                below += get_referents(item)
            if not (level := below):
                self.boxes += boxes
                self.contents += get_referents(*boxes)
                if arrays:
                    self.arrays += (*arrays,)
                    self.pictures += (*map(_picture, arrays),)
                self.depth = max(self.depth, depth)
                return True
        return False

    def is_quiet(self) -> bool:
        now = get_referents(*self.boxes)
        return (
            len(now) == len(self.contents)
            and all(map(is_, now, self.contents))
            and not any(self.empty)
            and [*map(len, self.collections)] == self.lengths
            and [*_flatten(self.mappings)] == self.keys
            and (not self.arrays or all(map(eq, map(_picture, self.arrays), self.pictures)))
            and (self.older is None or self.older.is_quiet())
        )

    def references(self) -> list[int]:
        """How many references there are to each part of the values that can change."""
        return [*map(getrefcount, chain(self.boxes, self.empty, self.collections, self.arrays))]

    def is_free(self, references: list[int]) -> bool:
        """Whether it is quiet, and has just these `references` and no weak ones. The first mostly tells."""
        if self.boxes and next(map(getrefcount, self.boxes)) != references[0]:
            return False
        if any(map(getweakrefcount, chain(self.boxes, self.empty, self.arrays))):
            return False
        return self.references() == references and self.is_quiet()


def _picture(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.flags.writeable, array.tobytes()


@lru_cache(maxsize=1024)
def _role(cls: Any, kind: str | None) -> Literal["atom", "record", "model", "array"] | None:
    """A record shows the garbage collector all that it holds. `None` is for what can change unseen."""
    if kind == "numpy":
        return "array" if cls.__name__ in ("ndarray", "void") else "atom"
    if issubclass(cls, (type, Enum, Coded)):
        return "atom"
    if kind == "model":
        return "model"
    if kind == "struct":
        shows = cls.__struct_config__.gc
    elif kind == "subclass":
        shows = not issubclass(cls, (list, dict, set))
    else:
        shows = kind in ("old model", "dataclass", "namedtuple", "secret")
    return "record" if shows or cls in _RECORDS else None
