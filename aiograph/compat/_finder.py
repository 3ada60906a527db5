"""The import hook. Each `langgraph` module is a front for ours of the same path, plus a few extra names."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

from aiograph.types import Interrupt

_CHANNELS = "AnyValue BaseChannel BinaryOperatorAggregate DeltaChannel LastValue Topic"
_AMBIENT = "ensure_config get_config get_store merge_configs patch_config patch_configurable"
_EXTRA = {
    "_internal": {},
    "_internal._config": {"compat._config": _AMBIENT},
    "_internal._runnable": {"compat._runnable": "RunnableCallable RunnableLike"},
    "channels": {"compat._channels": _CHANNELS},
    "channels.any_value": {"compat._channels": "AnyValue"},
    "channels.base": {"compat._channels": "BaseChannel"},
    "channels.binop": {"compat._channels": "BinaryOperatorAggregate"},
    "channels.delta": {"compat._channels": "DeltaChannel"},
    "channels.ephemeral_value": {"channels": "EphemeralValue"},
    "channels.last_value": {"compat._channels": "LastValue"},
    "channels.topic": {"compat._channels": "Topic"},
    "channels.untracked_value": {"channels": "UntrackedValue"},
    "checkpoint.base": {"compat._savers": "BaseCheckpointSaver"},
    "checkpoint.memory": {"compat._savers": "InMemorySaver MemorySaver"},
    "config": {"compat._config": "get_config get_store"},
    "constants": {"compat._config": "CONF CONFIG_KEY_CHECKPOINTER TASKS", "types": "Interrupt Send"},
    "errors": {"compat._names": "EmptyChannelError ErrorCode create_error_message"},
    "graph": {"compat._builder": "StateGraph"},
    "graph.state": {"compat._builder": "StateGraph", "compat._names": "StateNode", "types": "Command Send"},
    "prebuilt": {"compat._names": "ToolCallTransformer", ".prebuilt.tool_validator": "ValidationNode"},
    "prebuilt.chat_agent_executor": {
        "compat._names": "Prompt StateSchemaType StructuredResponse StructuredResponseSchema "
        "_should_bind_tools"
    },
    "pregel": {"compat._names": "Pregel"},
    "pregel.main": {"compat._names": "Pregel"},
    "pregel._remote_run_stream": {"compat._names": "_AsyncRemoteGraphRunStream _RemoteGraphRunStream"},
    "pregel.types": {"types": "All CachePolicy PregelTask RetryPolicy StateSnapshot StateUpdate StreamMode"},
    "runtime": {"compat._config": "get_runtime"},
    "stream": {"compat._names": "StreamTransformer"},
    "stream.run_stream": {"compat._names": "AsyncSubgraphRunStream SubgraphRunStream"},
    "stream.stream_channel": {"compat._names": "StreamChannel"},
    "stream.transformers": {"compat._names": "SubgraphStatus _TasksLifecycleBase"},
    "utils": {},
    "utils.config": {"compat._config": _AMBIENT},
    "utils.runnable": {"compat._runnable": "RunnableCallable RunnableLike"},
}
"""For a path under `langgraph`: names that our module of that path lacks, by the module that has them.

That is a module of aiograph's, or with a leading dot one of `_REAL`.
"""
_REAL = (
    *("_internal._constants", "_internal._typing", "version", "warnings"),
    *("prebuilt.tool_validator", "pregel.protocol", "pregel.remote"),
    *("cache.", "checkpoint.", "middleware", "store."),
)
"""Paths that are no part of the engine. Where aiograph has no such module, the installed one is loaded."""
_BORROWING = ("checkpoint.base", "store.base")
"""Where our module lacks a name, as a helper for other people's savers, it comes from the installed one."""


def _ours(path: str) -> str | None:
    name = f"aiograph.{path}".rstrip(".")
    try:
        return name if not path.startswith("_") and "._" not in path and find_spec(name) is not None else None
    except ModuleNotFoundError:
        return None


def _installed(fullname: str) -> ModuleSpec | None:
    folders = [os.path.join(entry, *fullname.split(".")[:-1]) for entry in sys.path]
    return PathFinder.find_spec(fullname, folders)


@cache
def borrowed(fullname: str) -> ModuleType | None:
    """The installed LangGraph's own module, where ours has taken its name."""
    if (spec := _installed(fullname)) is None or spec.origin is None:
        return None
    spec = spec_from_file_location(f"{fullname}._installed", spec.origin)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _RemoteLoader(SourceFileLoader):
    """`RemoteGraph` passes every field of a server's question to `Interrupt`, also a deadline."""

    def exec_module(self, module: ModuleType) -> None:
        def question(value: Any, id: str, response_schema: Any = None, **_: Any) -> Interrupt[Any]:
            return Interrupt(value, id, response_schema=response_schema)

        super().exec_module(module)
        vars(module)["Interrupt"] = question


class Finder(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top, _, rest = fullname.partition(".")
        if top != "langgraph":
            return None
        if rest in _EXTRA or _ours(rest) is not None:
            return ModuleSpec(fullname, self, is_package=True)
        if rest.startswith(_REAL) and (spec := _installed(fullname)) is not None:
            if rest == "pregel.remote" and spec.origin is not None:
                spec.loader = _RemoteLoader(fullname, spec.origin)
            return spec
        raise ModuleNotFoundError(
            f"aiograph stands in for langgraph in this program, and has no module {rest!r}. "
            "Do without it, or without aiograph.compat.install().",
            name=fullname,
        )

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__.partition(".")[2]
        homes = {name: home for home, names in _EXTRA.get(path, {}).items() for name in names.split()}
        real = import_module(name) if (name := _ours(path)) else None

        def __getattr__(attribute: str) -> Any:
            if (home := homes.get(attribute)) is not None:
                return getattr(
                    import_module(f"langgraph{home}" if home[0] == "." else f"aiograph.{home}"), attribute
                )
            value = getattr(real, attribute, module) if real and attribute != "__file__" else module
            if value is module and path in _BORROWING and not attribute.startswith("__"):
                value = getattr(borrowed(module.__name__), attribute, module)
            if isinstance(value, ModuleType):  # A submodule needs a front of its own.
                raise AttributeError(f"aiograph stands in for {module.__name__!r}, and has no {attribute!r}.")
            return value

        vars(module).update(__getattr__=__getattr__, __aiograph__=True)
