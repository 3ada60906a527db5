"""Marks on the program's objects: how to run a function, and where an error came from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

_F = TypeVar("_F")
Fold: TypeAlias = Callable[[Any, list[Any]], Any]
FINISH = "_aiograph_finish"


def inline(action: _F) -> _F:
    """Run this sync node or router on the event loop, with no hop to a thread. It must not block."""
    return _mark(action, "_aiograph_inline")


def finish_on_cancel(action: _F) -> _F:
    """Once this node, task or tool has started, let it finish and commit even if its run is cancelled."""
    return _mark(action, FINISH)


def runs_inline(action: object) -> bool:
    return getattr(action, "_aiograph_inline", False) is True


def finishes_on_cancel(action: object) -> bool:
    return getattr(action, FINISH, False) is True


def for_both_drivers(action: _F) -> _F:
    """Say that this async node of ours waits only through `aiograph._waits`, and so needs no asyncio."""
    return _mark(action, "_aiograph_both")


def serves_both_drivers(action: object) -> bool:
    return getattr(action, "_aiograph_both", False) is True


def with_fold(reducer: _F, fold: Fold) -> _F:
    """Say that `fold(value, writes)` equals reducing each write in turn, and leaves `value` as it is."""
    return _mark(reducer, "_aiograph_fold", (reducer, fold))


def with_stamp(reducer: _F, stamp: Callable[[Any], None]) -> _F:
    """Have `stamp(write)` called on each write to this reducer's key, before it is streamed or stored."""
    return _mark(reducer, "_aiograph_stamp", stamp)


def stamp_of(reducer: object) -> Callable[[Any], None] | None:
    return getattr(reducer, "_aiograph_stamp", None)


def fold_of(reducer: object) -> Fold | None:
    marked, fold = getattr(reducer, "_aiograph_fold", (None, None))
    return fold if marked is reducer else None  # `functools.wraps` copies the mark to another function.


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note`, which a frozen dataclass would refuse."""
    vars(error).setdefault("__notes__", []).append(note)


def _mark(action: _F, attribute: str, value: object = True) -> _F:
    try:
        # Past `__setattr__`, because a LangChain tool is a Pydantic model and refuses new fields.
        object.__setattr__(action, attribute, value)
    except (AttributeError, TypeError):
        raise TypeError(
            f"{action!r} cannot be marked. Put the decorator on its def, or wrap it in a function."
        ) from None
    return action
