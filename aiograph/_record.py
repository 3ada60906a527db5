"""The base of the immutable values that each step makes. They are made and read faster than named tuples."""

from __future__ import annotations

from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace


class Record(Struct, frozen=True):
    def _replace(self, **changes: Any) -> Self:
        return replace(self, **changes)
