"""Everything that knows about LangChain. Nothing loads this package until the program uses LangChain."""

from langchain_core.messages.tool import ToolOutputMixin

from aiograph.types import Command, _ToolOutput

# Without this marker, a LangChain tool would turn the Command that it returns into text.
Command.__bases__ = tuple(ToolOutputMixin if base is _ToolOutput else base for base in Command.__bases__)
