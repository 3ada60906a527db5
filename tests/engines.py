"""The same names from either engine, for tests that run one program on both."""

import importlib
from functools import cache

_MODULES = [
    *("graph", "graph.message", "graph.ui", "callbacks", "types", "errors", "config", "runtime", "func"),
    *("managed", "prebuilt", "checkpoint.memory", "store.memory", "cache.memory"),
]


class Engine:
    def __init__(self, package):
        self.package = package

    def __repr__(self):
        return self.package

    def __getattr__(self, name):
        return _find(self.package, name)


@cache
def _find(package, name):
    for module in _MODULES:
        if (found := vars(importlib.import_module(f"{package}.{module}")).get(name)) is not None:
            return found
    return getattr(importlib.import_module(f"{package}.prebuilt"), name)


OURS, THEIRS = Engine("aiograph"), Engine("langgraph")
