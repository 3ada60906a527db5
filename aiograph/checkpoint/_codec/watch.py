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

from msgspec import Struct
from msgspec.structs import astuple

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

    def add(self, level: list[Any]) -> bool:
        """Watch these too. False if one can change unseen, as a DataFrame can, which voids the watch."""
        for depth in range(2 * MAX_DEPTH):
            boxes, arrays = [], []
            for item in level:
                kind: Any = type(item)
                if kind in ATOMS:
                    continue
                if kind in _COLLECTIONS:
                    if not item:
                        self.empty.append(item)
                        continue
                    boxes.append(item)
                    self.collections.append(item)
                    self.lengths.append(len(item))
                    if kind in _MAPPINGS:
                        self.mappings.append(item)
                        self.keys += item
                elif (role := _role(kind, objects.kind_of(kind))) == "record":
                    if item is not _NO_ITEMS:  # All of Python shares that one.
                        boxes.append(item)
                elif role == "array" and not item.dtype.hasobject:
                    arrays.append(item)
                elif role != "atom":
                    return False
            if arrays:
                self.arrays, self.pictures = (*self.arrays, *arrays), (*self.pictures, *map(_picture, arrays))
            if not boxes:
                self.depth = max(self.depth, depth)
                return True
            self.boxes += boxes
            level = get_referents(*boxes)
            self.contents += level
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
        )

    def references(self) -> list[int]:
        """How many references there are to each part of the values that can change."""
        return [*map(getrefcount, self.boxes), *map(getrefcount, self.empty), *map(getrefcount, self.arrays)]

    def copy(self) -> Watch:
        parts: list[Any] = [part.copy() if type(part) is list else part for part in astuple(self)]
        return Watch(*parts)


def _picture(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.flags.writeable, array.tobytes()


@lru_cache(maxsize=1024)
def _role(cls: Any, kind: str | None) -> Literal["atom", "record", "array"] | None:
    """A record shows the garbage collector all that it holds. `None` is for what can change unseen."""
    if kind == "numpy":
        return "array" if cls.__name__ in ("ndarray", "void") else "atom"
    if issubclass(cls, (type, Enum, Coded)):
        return "atom"
    if kind == "struct":
        shows = cls.__struct_config__.gc
    elif kind == "subclass":
        shows = not issubclass(cls, (list, dict, set))
    else:
        shows = kind in ("model", "old model", "dataclass", "namedtuple", "secret")
    return "record" if shows or cls in _RECORDS else None
