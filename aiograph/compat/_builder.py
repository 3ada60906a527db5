"""The builder and the kind of node that `create_agent` uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from aiograph._context import require
from aiograph._core.schema import Schema
from aiograph._engine.actions import to_action
from aiograph._engine.perform import call_action
from aiograph._marks import for_both_drivers, inline
from aiograph._waits import in_sync_call
from aiograph.compat._names import ToolCallTransformer
from aiograph.graph import state
from aiograph.graph.message import close_tool_calls
from aiograph.typing import ContextT, InputT, OutputT, StateT

if TYPE_CHECKING:
    from aiograph.checkpoint.base import BaseCheckpointSaver


class RunnableCallable:
    """A node with a sync and an async body. The sync calls prefer the first, the async calls the second."""

    def __init__(
        self,
        func: Callable[..., Any] | None,
        afunc: Callable[..., Any] | None = None,
        *,
        name: str | None = None,
        trace: bool = False,
    ) -> None:
        if trace:
            raise ValueError("A RunnableCallable has no span of its own under aiograph. Pass trace=False.")
        bodies = [body for body in (func, afunc) if body is not None]
        if not bodies:
            raise ValueError("A RunnableCallable needs a sync function, an async one or both.")
        self.func, self.afunc = func, afunc
        self.__name__ = name or getattr(bodies[0], "__name__", "node")
        self._bodies = [to_action(body, Schema([dict])) for body in bodies]

    @for_both_drivers
    async def __call__(self, input: Any) -> Any:
        task: Any = require("A RunnableCallable")
        return await call_action(self._bodies[0 if in_sync_call() else -1], input, task)


@for_both_drivers
async def _with_closed_calls(model: RunnableCallable, input: Any) -> Any:
    return await model({**input, "messages": close_tool_calls(input["messages"])})


class StateGraph(state.StateGraph[StateT, ContextT, InputT, OutputT]):
    """aiograph's builder, which also takes what `create_agent` passes."""

    def add_conditional_edges(self, source: str, path: Any, path_map: Any = None) -> Self:
        if isinstance(path, RunnableCallable) and path.func is not None and path.afunc is None:
            path = inline(partial(path.func))  # The agent's routers only look at the state.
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
        model = builder.nodes.get("model")
        if (
            model
            and isinstance(model.runnable, RunnableCallable)
            and ToolCallTransformer in (transformers or ())
        ):
            builder.nodes["model"] = replace(model, runnable=partial(_with_closed_calls, model.runnable))
        return state.StateGraph.compile(builder, checkpointer, **options)
