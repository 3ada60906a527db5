"""The methods of a compiled graph that need LangChain."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any

from aiograph._engine.plan import HasPlan
from aiograph._lazy import import_extra

_BORROWED = frozenset(
    """
    InputType OutputType as_tool assign astream_log atransform bind config_schema config_specs
    get_config_jsonschema get_input_schema get_name get_output_schema get_prompts input_schema map
    output_schema pick pipe transform with_alisteners with_fallbacks with_listeners with_retry with_types
    """.split()  # noqa: SIM905
)


def _as_runnable(graph: RunnableMethods) -> Any:
    import_extra("langchain_core", "langchain")
    from aiograph._langchain.runnables import GraphRunnable

    return GraphRunnable(graph)


class RunnableMethods(HasPlan):
    """Piping, `astream_events` and the other `Runnable` conveniences, which import LangChain when used."""

    def __or__(self, other: Any) -> Any:
        return _as_runnable(self) | other

    def __ror__(self, other: Any) -> Any:
        return other | _as_runnable(self)

    def astream_events(
        self, input: Any, config: Mapping[str, Any] | None = None, *, version: str = "v2", **options: Any
    ) -> AsyncIterator[Any]:
        """LangChain's events for the graph, its nodes, and the models and tools that they call.

        It takes LangChain's filters, such as `include_names`, and the arguments of `astream`.
        """
        if version not in ("v1", "v2"):
            raise ValueError(f"astream_events has the versions 'v1' and 'v2', not {version!r}.")
        runnable = _as_runnable(self)
        events: AsyncIterator[Any] = runnable.astream_events(
            input, runnable.keep_limit(config), version=version, **options
        )
        return events

    if not TYPE_CHECKING:  # A type checker would take any misspelt attribute for one of these.

        def __getattr__(self, name):
            if name not in _BORROWED:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return getattr(_as_runnable(self), name)

        @property
        def __class__(self):
            # `runnable | graph` raises unless `isinstance(graph, Runnable)`, and never tries `__ror__`.
            # That check reads this attribute first, so the class registers in time, whenever LangChain came.
            runnable = getattr(sys.modules.get("langchain_core.runnables.base"), "Runnable", None)
            if runnable is not None:
                runnable.register(RunnableMethods)
            return type(self)
