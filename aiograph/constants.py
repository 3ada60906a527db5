"""Names with a fixed meaning in every graph."""

from typing import Final

__all__ = ["END", "START", "TAG_HIDDEN", "TAG_NOSTREAM"]

START: Final = "__start__"
"""The node that applies the input. Edges from it are the graph's entry."""

END: Final = "__end__"
"""The target that stands for "nothing further on this path"."""

TAG_NOSTREAM: Final = "nostream"
"""A model call with this tag stays out of the `messages` stream."""

TAG_HIDDEN: Final = "langsmith:hidden"
"""A run with this tag is hidden by tracing tools."""

INTERRUPT: Final = "__interrupt__"
"""The key of pending questions in results and in stream chunks."""

ROOT: Final = "__root__"
"""The only key of a state whose schema has no keys of its own, such as plain `dict`."""
