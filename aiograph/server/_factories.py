"""Functions that build a graph for each run."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from anyio import to_thread

from aiograph import _foreign
from aiograph.graph._compiled import CompiledStateGraph
from aiograph.graph.state import StateGraph
from aiograph.store.base import BaseStore

Graph: TypeAlias = CompiledStateGraph[Any, Any, Any, Any]
RUNNING = "threads.create_run"


def compiled(graph: object, name: str) -> Graph:
    _foreign.refuse(graph, f"The graph {name!r}")
    if isinstance(graph, StateGraph):
        return graph.compile()
    if not isinstance(graph, CompiledStateGraph):
        raise TypeError(f"{name!r} is {graph!r:.80}, not a graph. Pass what compile() returns.")
    return graph


@dataclass(frozen=True, slots=True)
class FactoryRuntime:
    """What a factory's parameter `runtime` gets. It has the members of `langgraph_sdk`'s `ServerRuntime`."""

    access_context: str
    user: Any
    store: BaseStore
    context: Any

    @property
    def execution_runtime(self) -> FactoryRuntime | None:
        return self if self.access_context == RUNNING else None

    def ensure_user(self) -> Any:
        if self.user is None:
            raise PermissionError("This call has no user, since the server has no auth.")
        return self.user


class Factory:
    """It may be sync or async, and may return a context manager, which stays open while the graph is used."""

    def __init__(self, name: str, function: Callable[..., Any], sample: Graph | None = None) -> None:
        self.sample = sample
        """What it built without arguments, if it can. The server looks there for a saver and a store."""
        self._name, self._function = name, function
        self._wants: list[tuple[inspect.Parameter, str]] = []
        for each in inspect.signature(function).parameters.values():
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                continue
            if each.name == "runtime" or "ServerRuntime" in str(each.annotation):
                self._wants.append((each, "runtime"))
            elif each.name == "config" or each.default is each.empty:
                self._wants.append((each, "config"))
        if len({kind for _, kind in self._wants}) < len(self._wants):
            raise TypeError(f"The factory of {name!r} may take a config and a runtime, and nothing else.")

    @asynccontextmanager
    async def build(self, config: Any, runtime: FactoryRuntime) -> AsyncIterator[Graph]:
        given = {"config": config, "runtime": runtime}
        call = partial(
            self._function,
            *(given[kind] for each, kind in self._wants if each.kind is each.POSITIONAL_ONLY),
            **{each.name: given[kind] for each, kind in self._wants if each.kind is not each.POSITIONAL_ONLY},
        )
        is_async = inspect.iscoroutinefunction(self._function)
        made = call() if is_async else await to_thread.run_sync(call, abandon_on_cancel=True)
        if inspect.isawaitable(made):
            made = await made
        async with AsyncExitStack() as stack:
            if isinstance(made, AbstractAsyncContextManager):
                made = await stack.enter_async_context(made)
            elif isinstance(made, AbstractContextManager):
                made = stack.enter_context(made)
            yield compiled(made, self._name)
