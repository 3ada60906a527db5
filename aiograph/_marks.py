"""Decorators that tell the engine how to run a function."""

from __future__ import annotations

from typing import TypeVar

_F = TypeVar("_F")


def inline(action: _F) -> _F:
    """Run this sync node or router on the event loop, with no hop to a thread. It must not block."""
    return _mark(action, "_aiograph_inline")


def finish_on_cancel(action: _F) -> _F:
    """Once this node, task or tool has started, let it finish and commit even if its run is cancelled."""
    return _mark(action, "_aiograph_finish")


def runs_inline(action: object) -> bool:
    return getattr(action, "_aiograph_inline", False) is True


def finishes_on_cancel(action: object) -> bool:
    return getattr(action, "_aiograph_finish", False) is True


def _mark(action: _F, attribute: str) -> _F:
    try:
        # Past `__setattr__`, because a LangChain tool is a Pydantic model and refuses new fields.
        object.__setattr__(action, attribute, True)
    except (AttributeError, TypeError):
        raise TypeError(
            f"{action!r} cannot be marked. Put the decorator on its def, or wrap it in a function."
        ) from None
    return action
