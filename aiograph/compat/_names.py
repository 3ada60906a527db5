"""Names that packages import from LangGraph, and that aiograph has no other use for."""

from __future__ import annotations

from abc import ABC
from collections.abc import Sequence
from enum import Enum
from typing import Any, Generic, TypeVar

from aiograph.graph.state import CompiledStateGraph

_T = TypeVar("_T")

Prompt = StateNode = StructuredResponse = StructuredResponseSchema = Any
StateSchemaType = type[Any]


class EmptyChannelError(Exception):
    """Programs catch it around a read of a channel. Nothing here raises it."""


class ErrorCode(Enum):
    """Kinds of error, for programs that word their own. aiograph's errors are told apart by class."""

    GRAPH_RECURSION_LIMIT = "GRAPH_RECURSION_LIMIT"
    INVALID_CHAT_HISTORY = "INVALID_CHAT_HISTORY"
    INVALID_CONCURRENT_GRAPH_UPDATE = "INVALID_CONCURRENT_GRAPH_UPDATE"
    INVALID_GRAPH_NODE_RETURN_VALUE = "INVALID_GRAPH_NODE_RETURN_VALUE"
    MULTIPLE_SUBGRAPHS = "MULTIPLE_SUBGRAPHS"


def create_error_message(*, message: str, error_code: ErrorCode) -> str:
    return f"{message}\nError code: {error_code.value}"


class Pregel(ABC):  # noqa: B024
    """The type of every compiled graph."""

    def __init__(self, *_arguments: Any, **_options: Any) -> None:
        raise NotImplementedError(
            "aiograph cannot build a graph from channels. Use StateGraph or entrypoint."
        )

    def __class_getitem__(cls, _: Any) -> type:
        return cls


Pregel.register(CompiledStateGraph)


def _should_bind_tools(model: Any, tools: Sequence[Any], num_builtin: int = 0) -> bool:
    from aiograph.prebuilt._agent_model import lacks_tools

    return lacks_tools(model, [*tools, *[{}] * num_builtin])


class _EventStreaming(Generic[_T]):
    """LangChain derives classes from these at import, and builds them only for version "v3" events."""

    def __init__(self, *_arguments: Any, **_options: Any) -> None:
        raise NotImplementedError(
            f"{type(self).__name__} belongs to the 'v3' event stream, which aiograph does not have. "
            "Use astream(stream_mode=...) or astream_events(version='v2')."
        )


StreamTransformer = ToolCallTransformer = _TasksLifecycleBase = _EventStreaming
SubgraphRunStream = AsyncSubgraphRunStream = StreamChannel = _EventStreaming
_RemoteGraphRunStream = _AsyncRemoteGraphRunStream = _EventStreaming
SubgraphStatus = str
