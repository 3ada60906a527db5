"""The builder that `langgraph.graph` gives."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from aiograph._marks import for_both_drivers, inline
from aiograph.compat._names import ToolCallTransformer
from aiograph.graph import state
from aiograph.graph.message import close_tool_calls
from aiograph.typing import ContextT, InputT, OutputT, StateT

if TYPE_CHECKING:
    from aiograph.checkpoint.base import BaseCheckpointSaver


def _as_node(action: Any) -> Any:
    """A `RunnableCallable`, told without importing LangChain, as the engine runs it best."""
    return action.as_node() if hasattr(type(action), "as_node") else action


@for_both_drivers
async def _with_closed_calls(model: Any, input: Any) -> Any:
    return await model({**input, "messages": close_tool_calls(input["messages"], invalid=False)})


class StateGraph(state.StateGraph[StateT, ContextT, InputT, OutputT]):
    """aiograph's builder, which also takes what packages pass, and refuses nothing that LangGraph runs."""

    def _unshared(self, problem: str) -> None:
        warnings.warn(problem, RuntimeWarning, stacklevel=1)

    def add_conditional_edges(self, source: str, path: Any, path_map: Any = None) -> Self:
        if _as_node(path) is not path and path.afunc is None:
            path = inline(partial(path.func))  # The routers of LangChain's agent only look at the state.
        return super().add_conditional_edges(source, path, path_map)

    def compile(
        self,
        checkpointer: BaseCheckpointSaver | bool | None = None,
        *,
        transformers: Sequence[Any] | None = None,
        **options: Any,
    ) -> state.CompiledStateGraph[StateT, ContextT, InputT, OutputT]:
        """`transformers` act only on version "v3" events, and a call that asks for those is refused.

        As in the prebuilt agent, the model of `create_agent` never sees a tool call without an answer.
        """
        builder = self._frozen()
        for name, spec in self.nodes.items():
            if (node := _as_node(spec.runnable)) is not spec.runnable:
                if name == "model" and ToolCallTransformer in (transformers or ()):
                    node = partial(_with_closed_calls, node)
                builder.nodes[name] = replace(spec, runnable=node)
        graph = state.StateGraph.compile(builder, checkpointer, **options)
        graph.builder = self._frozen()
        return graph
