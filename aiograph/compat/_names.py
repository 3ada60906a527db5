"""Names that LangChain's agents import from LangGraph, and that aiograph has no other use for."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from aiograph.managed import Lifetime

_T = TypeVar("_T")


class _Channel(Lifetime, Generic[_T]):
    def __init__(self, typ: Any = None, guard: bool = True) -> None:
        """A key's annotation holds the class or an instance. Either way it only marks the key."""


class EphemeralValue(_Channel[_T]):
    """Marks a key that is forgotten one step after it was written."""

    lasts = "step"


class UntrackedValue(_Channel[_T]):
    """Marks a key that is never stored."""

    lasts = "run"


class _EventStreaming(Generic[_T]):
    """LangChain derives classes from these at import, and builds them only for version "v3" events."""

    def __init__(self, *_arguments: Any, **_options: Any) -> None:
        raise NotImplementedError(
            f"{type(self).__name__} belongs to the 'v3' event stream, which aiograph does not have. "
            "Use astream(stream_mode=...) or astream_events(version='v2')."
        )


StreamTransformer = ToolCallTransformer = _TasksLifecycleBase = _EventStreaming
SubgraphRunStream = AsyncSubgraphRunStream = StreamChannel = _EventStreaming
SubgraphStatus = str
