"""LangGraph's channels, as annotations of a key. Each is only a reducer or a marker here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from aiograph._marks import with_fold, with_stamp
from aiograph.graph.message import stamp_ids
from aiograph.managed import Lifetime

_T = TypeVar("_T")


class BaseChannel(Generic[_T]):
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__ != __name__:
            raise TypeError(
                f"{cls.__name__} is a channel of the program's own, which aiograph cannot run. "
                "Give its key a reducer instead, as in Annotated[list, operator.add]."
            )

    def __init__(self, typ: Any = None, key: str = "") -> None:
        self.typ = self.ValueType = self.UpdateType = typ

    def __eq__(self, other: object) -> bool:
        """Two schemas may each make their own for one key."""
        return type(other) is type(self) and getattr(other, "operator", None) == getattr(
            self, "operator", None
        )

    def __hash__(self) -> int:
        return hash(type(self))


class LastValue(BaseChannel[_T], Lifetime):
    lasts = "thread"


class AnyValue(BaseChannel[_T], Lifetime):
    lasts, guard = "step", False


class BinaryOperatorAggregate(BaseChannel[_T]):
    def __init__(self, typ: Any, operator: Callable[[Any, Any], Any]) -> None:
        super().__init__(typ)
        self.operator = operator

    def __call__(self, old: Any, new: Any) -> Any:
        return self.operator(old, new)


class Topic(BaseChannel[_T]):
    """A list of the writes of the last step that wrote it, or with `accumulate` of all steps."""

    def __init__(self, typ: Any, accumulate: bool = False) -> None:
        super().__init__(typ)
        self.accumulate = accumulate
        with_fold(self, self._collect)

    def __call__(self, old: Any, new: Any) -> Any:
        return self._collect(old, [new])

    def _collect(self, old: Any, writes: list[Any]) -> list[Any]:
        new = [item for write in writes for item in (write if isinstance(write, list) else [write])]
        return [*old, *new] if self.accumulate else new


class DeltaChannel(BaseChannel[_T]):
    """Its reducer takes a list of writes. Storage needs no opt-in here to grow only by what is new."""

    def __init__(
        self, reducer: Callable[[Any, Any], Any], typ: Any = None, *, snapshot_frequency: int = 100
    ) -> None:
        super().__init__(typ)
        self.reducer = self.operator = reducer
        with_stamp(self, stamp_ids)

    def __call__(self, old: Any, new: Any) -> Any:
        result = self.reducer(old, [new])
        if type(result) is list:  # Its reducer may have made messages of dicts or pairs.
            stamp_ids(result[-len(new) :] if type(new) is list else result[-1:])
        return result
