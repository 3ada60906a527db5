"""Base classes for savers that are written for LangGraph, which expect its own methods and `serde`."""

from __future__ import annotations

from abc import ABCMeta
from typing import Any

from aiograph.checkpoint import base, memory
from aiograph.compat._finder import borrowed

_their_base = getattr(borrowed("langgraph.checkpoint.base"), "BaseCheckpointSaver", None)
BaseCheckpointSaver: Any = base.BaseCheckpointSaver
if _their_base is not None:
    BaseCheckpointSaver = ABCMeta("BaseCheckpointSaver", (_their_base,), {"__module__": __name__})
    BaseCheckpointSaver.__parameters__ = _their_base.__parameters__
    BaseCheckpointSaver.register(base.BaseCheckpointSaver)


class _Memory(ABCMeta):
    """A subclass that overrides `put` or its kin gets LangGraph's class as its base, where it is called."""

    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any], **options: Any) -> type:
        if members.keys() & base.NEVER_CALLED and (theirs := borrowed("langgraph.checkpoint.memory")):
            bases = tuple(theirs.InMemorySaver if each is InMemorySaver else each for each in bases)
        return super().__new__(cls, name, bases, members, **options)

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        """Only LangGraph's own class can use a `serde`."""
        if (
            cls is InMemorySaver
            and options.get("serde")
            and (theirs := borrowed("langgraph.checkpoint.memory"))
        ):
            return theirs.InMemorySaver(*arguments, **options)
        return super().__call__(*arguments, **options)

    def __instancecheck__(cls, instance: object) -> bool:
        is_ours = cls is InMemorySaver and isinstance(instance, memory.InMemorySaver)
        return is_ours or super().__instancecheck__(instance)


class InMemorySaver(memory.InMemorySaver, metaclass=_Memory):
    """For tests and notebooks."""


MemorySaver = InMemorySaver
