"""The import hook. Each `langgraph` module is a front for ours of the same path, plus a few extra names."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_EXTRA = {
    "_internal": ("", ()),
    "_internal._runnable": ("_builder", ("RunnableCallable",)),
    "channels": ("_names", ("EphemeralValue", "UntrackedValue")),
    "channels.ephemeral_value": ("_names", ("EphemeralValue",)),
    "channels.untracked_value": ("_names", ("UntrackedValue",)),
    "graph": ("_builder", ("StateGraph",)),
    "graph.state": ("_builder", ("StateGraph",)),
    "prebuilt": ("_names", ("ToolCallTransformer",)),
    "stream": ("_names", ("StreamTransformer",)),
    "stream.run_stream": ("_names", ("AsyncSubgraphRunStream", "SubgraphRunStream")),
    "stream.stream_channel": ("_names", ("StreamChannel",)),
    "stream.transformers": ("_names", ("SubgraphStatus", "_TasksLifecycleBase")),
}
"""For a path under `langgraph`: the module of this package that adds names to it, and those names."""


def _ours(path: str) -> str | None:
    name = f"aiograph.{path}".rstrip(".")
    try:
        return name if not path.startswith("_") and find_spec(name) is not None else None
    except ModuleNotFoundError:
        return None


class Finder(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top, _, rest = fullname.partition(".")
        if top != "langgraph":
            return None
        if rest not in _EXTRA and _ours(rest) is None:
            raise ModuleNotFoundError(
                f"aiograph stands in for langgraph in this program, and has no module {rest!r}. "
                "Do without it, or without aiograph.compat.install().",
                name=fullname,
            )
        return ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__.partition(".")[2]
        home, names = _EXTRA.get(path, ("", ()))
        real = import_module(name) if (name := _ours(path)) else None

        def __getattr__(attribute: str) -> Any:
            if attribute in names:
                return getattr(import_module(f"aiograph.compat.{home}"), attribute)
            value = getattr(real, attribute, module) if real and attribute != "__file__" else module
            if isinstance(value, ModuleType):  # A submodule needs a front of its own.
                raise AttributeError(f"aiograph stands in for {module.__name__!r}, and has no {attribute!r}.")
            return value

        vars(module)["__getattr__"] = __getattr__
