"""The compiled graph: its settings, and what it can say about itself."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, Generic, Self

from aiograph import _foreign
from aiograph._engine.discovery import graphs_in
from aiograph._engine.options import merge_configs
from aiograph._engine.plan import Plan
from aiograph._suggest import suggest
from aiograph._waits import run_blocking
from aiograph.graph._batches import Batching
from aiograph.graph._events import Sending, Waking
from aiograph.graph._history import History
from aiograph.graph._node import CompiledNode
from aiograph.graph._runnable import RunnableMethods
from aiograph.graph._upkeep import Upkeep
from aiograph.types import RunnableConfig
from aiograph.typing import ContextT, InputT, OutputT, StateT

if TYPE_CHECKING:
    from aiograph.cache.base import BaseCache
    from aiograph.checkpoint.base import BaseCheckpointSaver
    from aiograph.graph._drawing import Drawing
    from aiograph.store.base import BaseStore

_INSTEAD = {
    "step_timeout": "Use set_node_defaults(timeout=...) on the builder",
    "retry_policy": "Use set_node_defaults(retry_policy=...) on the builder",
    "cache_policy": "Use set_node_defaults(cache_policy=...) on the builder",
    "debug": "Pass debug= to compile() or to a call",
    "interrupt_before_nodes": "Pass interrupt_before= to compile() or to a call",
    "interrupt_after_nodes": "Pass interrupt_after= to compile() or to a call",
    "stream_channels": "Pass output_keys= to a call",
    "stream_eager": "Chunks always arrive as they are made",
}
"""Attributes that LangGraph programs assign, which would have no effect here."""


class CompiledStateGraph(
    Batching[StateT, ContextT, InputT, OutputT],
    History,
    Upkeep,
    Sending,
    Waking,
    RunnableMethods,
    Generic[StateT, ContextT, InputT, OutputT],
):
    """What `StateGraph.compile()` returns. One instance serves any number of concurrent runs."""

    def __init__(self, plan: Plan, builder: Any = None) -> None:
        self._plan = plan
        self.builder = builder
        """A copy of the builder as it was compiled."""

    if not TYPE_CHECKING:  # A type checker would then allow any attribute.

        def __setattr__(self, name, value):
            if name in _INSTEAD and not hasattr(type(self), name):
                raise AttributeError(f"Setting {name} on a graph is not supported. {_INSTEAD[name]}.")
            super().__setattr__(name, value)

    @property
    def name(self) -> str:
        """The name that traces and threads show."""
        return self._plan.name

    @name.setter
    def name(self, name: str) -> None:
        self._plan = replace(self._plan, name=name)

    @property
    def checkpointer(self) -> BaseCheckpointSaver | bool | None:
        """The saver that keeps its threads."""
        return self._plan.checkpointer

    @checkpointer.setter
    def checkpointer(self, saver: BaseCheckpointSaver | bool | None) -> None:
        is_langgraphs = hasattr(saver, "put_writes") and not isinstance(saver, type)
        if not (isinstance(saver, bool) or is_langgraphs):
            _check_part("checkpointer", saver, "alist_runs", "InMemorySaver() or SqliteSaver('threads.db')")
        self._plan = replace(self._plan, checkpointer=saver)

    @property
    def store(self) -> BaseStore | None:
        """The long-term memory that its nodes receive."""
        return self._plan.store

    @store.setter
    def store(self, store: BaseStore | None) -> None:
        if not _foreign.is_foreign(store):  # The engine only hands it to nodes.
            _check_part("store", store, "abatch", "InMemoryStore()")
        self._plan = replace(self._plan, store=store)

    @property
    def cache(self) -> BaseCache | None:
        """Where nodes with a `CachePolicy` keep their results."""
        return self._plan.cache

    @cache.setter
    def cache(self, cache: BaseCache | None) -> None:
        _check_part("cache", cache, "aget", "InMemoryCache()")
        self._plan = replace(self._plan, cache=cache)

    @property
    def config(self) -> RunnableConfig | None:
        """The config that `with_config` bound."""
        return None if self._plan.config is None else merge_configs(self._plan.config)

    @property
    def nodes(self) -> dict[str, CompiledNode]:
        """Each node by name, beginning with the entry. Its `invoke` and `ainvoke` call it by itself."""
        plan = self._plan
        return {node.name: CompiledNode(plan, node) for node in (plan.entry, *plan.nodes.values())}

    @property
    def context_schema(self) -> Any:
        """The class of the `context` that a call passes."""
        return self._plan.context_schema

    def with_config(self, config: Mapping[str, Any] | None = None, **values: Any) -> Self:
        """A copy of the graph whose calls start from this config.

        Args:
            config: As for a call. A call's own config wins where both have a key.
            **values: More keys of the config.

        Returns:
            The copy. This graph is unchanged.

        Example:
            short = graph.with_config(recursion_limit=20)
        """
        twin = copy(self)
        twin._plan = replace(self._plan, config=merge_configs(self._plan.config, config, values))
        return twin

    def copy(self, update: Mapping[str, Any] | None = None) -> Self:
        """A copy of the graph with another `checkpointer`, `store`, `cache`, `name` or `stream_mode`."""
        twin, known = copy(self), ("checkpointer", "store", "cache", "name", "stream_mode")
        for name, value in (update or {}).items():
            if name not in known:
                raise TypeError(f"copy() cannot change {name!r}. {suggest(name, known)}")
            setattr(twin, name, value)
        return twin

    async def aclear_cache(self, nodes: Sequence[str] | None = None) -> None:
        """Forget the cached results of `nodes`, or of all nodes."""
        plan = self._plan
        if plan.cache is None:
            raise ValueError("This graph has no cache to clear. Compile it with cache=InMemoryCache().")
        for name in set(nodes or ()).difference(plan.nodes):
            raise ValueError(f"There is no node {name!r}. {suggest(name, plan.nodes)}")
        if namespaces := [
            ns for name in nodes or plan.nodes if (ns := plan.nodes[name].body.cache_namespace)
        ]:
            await plan.cache.aclear(namespaces)

    def clear_cache(self, nodes: Sequence[str] | None = None) -> None:
        """`aclear_cache` for sync code."""
        run_blocking(self.aclear_cache(nodes))

    def get_subgraphs(
        self, *, namespace: str | None = None, recurse: bool = False
    ) -> Iterator[tuple[str, Any]]:
        """Each node that runs a graph, with that graph. Nested ones are named `outer|inner`."""
        return (pair for pair in self._subgraphs(recurse, {self}) if namespace in (None, pair[0]))

    def _subgraphs(self, recurse: bool, above: set[Any]) -> Iterator[tuple[str, Any]]:
        for name, node in self._plan.nodes.items():
            graph = next(graphs_in(node.body.source), None)
            if isinstance(graph, CompiledStateGraph) and graph not in above:
                yield name, graph
                if recurse:
                    yield from ((f"{name}|{n}", g) for n, g in graph._subgraphs(True, {*above, graph}))

    async def aget_subgraphs(
        self, *, namespace: str | None = None, recurse: bool = False
    ) -> AsyncIterator[tuple[str, Any]]:
        """`get_subgraphs` for async code."""
        for pair in self.get_subgraphs(namespace=namespace, recurse=recurse):
            yield pair

    def get_graph(self, config: Mapping[str, Any] | None = None, *, xray: bool | int = False) -> Drawing:
        """The nodes and edges, ready to draw. `xray` opens subgraphs, all or that many levels deep.

        A graph's shape does not depend on `config`.
        """
        from aiograph.graph._drawing import build
        from aiograph.graph._outline import outline

        return build(outline(self), xray)

    async def aget_graph(
        self, config: Mapping[str, Any] | None = None, *, xray: bool | int = False
    ) -> Drawing:
        """`get_graph` for async code."""
        return self.get_graph(config, xray=xray)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.get_graph()._repr_mimebundle_(**options)

    def get_input_jsonschema(self, config: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The JSON Schema of its input."""
        return _json_schema(self._plan.input_schema)

    def get_output_jsonschema(self, config: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The JSON Schema of its result."""
        return _json_schema(self._plan.output_schema)

    def get_context_jsonschema(self) -> dict[str, Any] | None:
        """The JSON Schema of its context, if it has a `context_schema`."""
        return self._plan.context_schema and _json_schema(self._plan.context_schema)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Its wiring never changes, and its saver, store and cache stand for data outside it."""
        return copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled as its builder and its settings, and compiled again when it is loaded."""
        if self.builder is None:
            raise TypeError(
                f"The entrypoint {self.name!r} cannot be pickled. Import it in the other process."
            )
        settings = {
            each.name: getattr(self._plan, each.name) for each in fields(Plan) if each.name not in _BUILT
        }
        return _compile_again, (self.builder, settings), {k: v for k, v in vars(self).items() if k != "_plan"}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} with {len(self._plan.nodes)} nodes>"


_BUILT = ("schema", "nodes", "entry", "joins", "former")


def _compile_again(builder: Any, settings: dict[str, Any]) -> Any:
    graph = builder.compile()
    graph._plan = replace(graph._plan, **settings)
    return graph


def _check_part(argument: str, part: Any, attribute: str, example: str) -> None:
    if part is None:
        return
    _foreign.refuse(part, f"The {argument}")
    if isinstance(part, type) or not hasattr(part, attribute):
        opened = hasattr(type(part), "__enter__") or hasattr(type(part), "__aenter__")
        fix = (
            "Enter it with `with` or `async with` first" if opened else f"Pass an instance, such as {example}"
        )
        raise TypeError(f"{part!r:.100} is not a {argument}. {fix}.")


def _json_schema(schema: Any) -> dict[str, Any]:
    from aiograph.graph._json_schema import json_schema

    return json_schema(schema)
