"""Markers for keys that do not last, as in `Annotated[Connection, UntrackedValue]`."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from aiograph.managed import Lifetime

__all__ = ["EphemeralValue", "UntrackedValue"]

_T = TypeVar("_T")


class _Marker(Lifetime, Generic[_T]):
    def __init__(self, typ: Any = None, guard: bool = True) -> None:
        """Annotate with the class or an instance. With `guard=False`, a step's last write wins."""
        self.guard = guard


class EphemeralValue(_Marker[_T]):
    """Marks a key that is forgotten one step after it was written."""

    lasts = "step"


class UntrackedValue(_Marker[_T]):
    """Marks a key that is never stored. It lasts until the call ends, and may hold anything."""

    lasts = "run"
