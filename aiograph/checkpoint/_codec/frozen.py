"""A value that is fixed at one moment, whatever the program does to the original afterwards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar, cast

from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.checkpoint._codec.wire import Coded
from aiograph.errors import UnstorableValueError

_T = TypeVar("_T")


class Frozen(Coded, Generic[_T]):
    """It may stand for its value anywhere in a record, and loads as that value.

    Raises `UnstorableValueError`, which calls the value `where`. `types` are the graph's schema classes.
    """

    __slots__ = ("_types",)

    def __init__(self, value: _T, types: Sequence[object] = (), where: str = "The value") -> None:
        self.code, self._types = dumps(value, where), types

    def thaw(self) -> _T:
        """A new copy, just as another process would load it."""
        return cast("_T", loads(self.code, self._types))

    def expanded(self) -> object:
        return self.thaw() if len(self.code) > 1024 else self


class Promise:
    """Checks that a state's values are not changed in place, by encoding each again."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._codes = [(name, value, dumps(value, f"state[{name!r}]")) for name, value in values.items()]

    def check(self, who: str) -> None:
        for name, value, code in self._codes:
            if dumps(value, f"state[{name!r}]") != code:
                raise UnstorableValueError(
                    f'state[{name!r}] was changed in place {who}, which in_place="never" would lose or '
                    'misplace. Change a copy of it, or use in_place="store".'
                )
