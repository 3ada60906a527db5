"""Telling that values have not changed since they were encoded, at any depth, without encoding them again.

`==` cannot: it takes 1 for True, ignores the order of a dict and may run the program's code. So a watch
notes every container below the values, and the very objects that each one holds. The garbage collector's
view of an object gives those for any class at C speed. A false alarm only costs a fresh encoding.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from copy import copy
from enum import Enum
from gc import get_referents
from itertools import chain, filterfalse
from operator import eq, is_
from sys import getrefcount
from types import NoneType, SimpleNamespace
from typing import Any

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
    arrays: list[Any] = []
    pictures: list[Any] = []
    """The shape, type and bytes of each NumPy array."""
    depth: int = 0

    def add(self, level: list[Any]) -> bool:
        """Watch these too. False if one can change unseen, as a DataFrame can, which voids the watch."""
        for depth in range(2 * MAX_DEPTH):
            present = set(map(type, level))
            kinds = present - ATOMS
            records = kinds - _COLLECTIONS
            for kind in records - _RECORDS:
                is_numpy = objects.kind_of(kind) == "numpy"
                if is_numpy and kind.__name__ in ("ndarray", "void"):
                    self.arrays += (arrays := _only(level, present, {kind}))
                    if any(array.dtype.hasobject for array in arrays):
                        return False
                    self.pictures += map(_picture, arrays)
                if is_numpy or issubclass(kind, (type, Enum, Coded)):
                    kinds.remove(kind)
                    records.remove(kind)
                elif not _shows_contents(kind):
                    return False
            if not kinds:
                self.depth = max(self.depth, depth)
                return True
            boxes = collections = _only(level, present, kinds - records)
            if not all(collections):
                self.empty += filterfalse(None, collections)
                boxes = collections = list(filter(None, collections))
            self.collections += collections
            self.lengths += map(len, collections)
            mappings = _only(collections, kinds - records, kinds & _MAPPINGS)
            self.mappings += mappings
            self.keys += _flatten(mappings)
            if records:
                others = _only(level, present, records)  # Less the empty tuple, which all of Python shares.
                boxes = collections + (
                    [box for box in others if box is not _NO_ITEMS] if tuple in records else others
                )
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
            and all(map(eq, map(_picture, self.arrays), self.pictures))
        )

    def references(self) -> list[int]:
        """How many references there are to each part of the values that can change."""
        return [*map(getrefcount, self.boxes), *map(getrefcount, self.empty), *map(getrefcount, self.arrays)]

    def copy(self) -> Watch:
        return Watch(*map(copy, astuple(self)))


def _picture(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.flags.writeable, array.tobytes()


def _only(items: list[Any], present: set[type], wanted: set[type]) -> list[Any]:
    if present == wanted:
        return items
    return [item for item in items if type(item) in wanted] if wanted else []


def _shows_contents(cls: Any) -> bool:
    kind = objects.kind_of(cls)
    if kind == "struct":
        return bool(cls.__struct_config__.gc)
    if kind == "subclass":
        return not issubclass(cls, (list, dict, set))
    return kind in ("model", "old model", "dataclass", "namedtuple", "secret")
