"""Building graphs."""

from typing import TYPE_CHECKING

from aiograph._lazy import exports
from aiograph.constants import END, START
from aiograph.graph.state import StateGraph

if TYPE_CHECKING:
    from aiograph.graph.message import MessageGraph, MessagesState, add_messages
else:
    __getattr__ = exports(
        __name__, dict.fromkeys(("MessageGraph", "MessagesState", "add_messages"), "aiograph.graph.message")
    )

__all__ = ["END", "START", "MessageGraph", "MessagesState", "StateGraph", "add_messages"]
