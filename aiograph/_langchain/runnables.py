"""A graph as one of LangChain's runnables."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from pydantic import create_model
from typing_extensions import get_type_hints, is_typeddict

from aiograph._engine.options import RECURSION_LIMIT, merge_configs
from aiograph._engine.plan import plan_of


def _as_model(schema: Any) -> Any:
    """A `TypedDict` as a Pydantic model: before Python 3.12, Pydantic refuses the one from `typing`."""
    if not is_typeddict(schema):
        return None
    fields: dict[str, Any] = {
        name: (hint, ... if name in schema.__required_keys__ else None)
        for name, hint in get_type_hints(schema).items()
    }
    return create_model(schema.__name__, __config__={"arbitrary_types_allowed": True}, **fields)


class GraphRunnable(Runnable[Any, Any]):
    """Lends a graph the methods that LangChain builds on `invoke` and `stream`."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.name = graph.name

    @property
    def InputType(self) -> Any:
        return plan_of(self.graph).input_schema or Any

    @property
    def OutputType(self) -> Any:
        return plan_of(self.graph).output_schema or Any

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        return _as_model(self.InputType) or super().get_input_schema(config)

    def get_output_schema(self, config: RunnableConfig | None = None) -> Any:
        return _as_model(self.OutputType) or super().get_output_schema(config)

    def keep_limit(self, config: Mapping[str, Any] | None) -> dict[str, Any]:
        """`config` with the graph's recursion limit spelled out, before LangChain fills in its own 25."""
        limit = merge_configs(self.graph.config, config).get("recursion_limit", RECURSION_LIMIT)
        return {**(config or {}), "recursion_limit": limit}

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        return self.graph.invoke(input, config, **options)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        return await self.graph.ainvoke(input, config, **options)

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        yield from self.graph.stream(input, config, **options)

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        async with aclosing(self.graph.astream(input, config, **options)) as chunks:
            async for chunk in chunks:
                yield chunk
