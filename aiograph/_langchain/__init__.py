"""Everything that knows about LangChain. Nothing loads this package until the program uses LangChain."""

from typing import TYPE_CHECKING

from langchain_core.messages.tool import ToolOutputMixin

from aiograph._lazy import exports
from aiograph.types import Command, _ToolOutput

if TYPE_CHECKING:
    from aiograph._langchain.context import attach

__all__ = ["attach"]

__getattr__ = exports(__name__, {"attach": "aiograph._langchain.context"})

# Without this marker, a LangChain tool would turn the Command that it returns into text.
Command.__bases__ = tuple(ToolOutputMixin if base is _ToolOutput else base for base in Command.__bases__)
