"""Make `import langgraph` give aiograph, for libraries that import LangGraph themselves."""

from __future__ import annotations

import sys

from aiograph._engine.run import dialect
from aiograph.compat._attributes import add_attributes
from aiograph.compat._config import keys_for
from aiograph.compat._finder import Finder

__all__ = ["install"]


def install() -> None:
    """From now on, `langgraph` and its modules resolve to aiograph's. Call it before any imports them.

    LangChain's `create_agent`, deepagents and other packages that are built on LangGraph then run
    on this engine.
    """
    if any(isinstance(finder, Finder) for finder in sys.meta_path):
        return
    if any(name.partition(".")[0] == "langgraph" for name in sys.modules):
        raise RuntimeError(
            "aiograph.compat.install() came too late: the real langgraph is already imported, perhaps by "
            "langchain.agents or langchain.tools. Call it at the top of the program, before those imports."
        )
    sys.meta_path.insert(0, Finder())
    add_attributes()
    dialect.config_keys, dialect.shows_tool_calls = keys_for, False
