"""Telling that values have not changed since they were encoded, at any depth, without encoding them again.

`==` cannot: it takes 1 for True, ignores the order of a dict and may run the program's code. So a watch
notes every container below the values, and the very objects that each one holds. The garbage collector's
view of an object gives those for any class at C speed. A false alarm only costs a fresh encoding.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from enum import Enum
from gc import get_referents
from itertools import chain, filterfalse
from operator import is_
from types import NoneType, SimpleNamespace
from typing import Any

from aiograph.checkpoint._codec import objects, standard
from aiograph.checkpoint._codec.wire import MAX_DEPTH, Coded
from aiograph.types import Command, Interrupt, Overwrite, Send

ATOMS: set[type] = {str, int, float, bool, bytes, NoneType, type, Coded, *standard.IMMUTABLE}
"""Types whose instances never change."""
_MAPPINGS = {dict, OrderedDict, defaultdict, Counter}
_COLLECTIONS = {list, set, deque, *_MAPPINGS}
_RECORDS = {tuple, frozenset, SimpleNamespace, Send, Overwrite, Interrupt, Command}
_flatten = chain.from_iterable
_are_plain = {str, int, float, bool, NoneType}.issuperset


class Watch:
    __slots__ = (
        *("boxes", "collections", "contents", "depth", "empty", "keys", "lengths", "mappings"),
        "twins",
    )

    def __init__(self) -> None:
        self.boxes: list[Any] = []
        self.contents: list[Any] = []
        self.empty: list[Any] = []
        # The contents do not show where one collection ends and the next begins, nor a dict's string keys.
        self.collections: list[Any] = []
        self.lengths: list[int] = []
        self.mappings: list[Any] = []
        self.keys: list[Any] = []
        self.depth = 0
        self.twins: list[dict[Any, Any]] | None = None
        """Private equals of flat dicts. Where no dict holds a value twice, `==` then stands for the keys."""

    def add(self, level: list[Any]) -> bool:
        """Watch these values too. False if one can change unseen, as an array can, which voids the watch."""
        for depth in range(2 * MAX_DEPTH):
            present = set(map(type, level))
            kinds = present - ATOMS
            records = kinds - _COLLECTIONS
            for kind in records - _RECORDS:
                if issubclass(kind, (type, Enum, Coded)):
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
                boxes = collections + _only(level, present, records)
            self.boxes += boxes
            level = get_referents(*boxes)
            self.contents += level
        return False

    def pattern(self, items: list[Any]) -> Watch | None:
        """If this watches just `items`, and they are dicts of atoms: what holds for shallow copies too."""
        if self.depth != 1 or len(self.mappings) != len(items) or {dict} != set(map(type, items)):
            return None
        pattern = self.over([])
        if _are_plain(map(type, self.contents)) and self.lengths == [len({*d.values()}) for d in items]:
            pattern.twins = [*map(dict.copy, items)]
        return pattern

    def over(self, copies: list[Any]) -> Watch:
        """A watch from a `pattern`. It shares its lists, so nothing may be added to it."""
        watch = object.__new__(Watch)
        watch.boxes = watch.collections = watch.mappings = copies
        watch.contents, watch.lengths, watch.keys = self.contents, self.lengths, self.keys
        watch.empty, watch.depth, watch.twins = self.empty, 1, self.twins
        return watch

    def is_quiet(self) -> bool:
        now = get_referents(*self.boxes)
        if len(now) != len(self.contents) or not all(map(is_, now, self.contents)):
            return False
        if self.twins is not None:
            return self.boxes == self.twins
        return (
            not any(self.empty)
            and list(map(len, self.collections)) == self.lengths
            and list(_flatten(self.mappings)) == self.keys
        )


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
    return kind in ("model", "dataclass", "namedtuple", "secret")
