"""An asyncio-native engine for stateful graphs. The everyday names are here; each loads on first use."""

from typing import TYPE_CHECKING

from aiograph._lazy import exports

if TYPE_CHECKING:
    from aiograph._marks import finish_on_cancel, inline
    from aiograph._waiting import atake_events, pause_for, pause_until, take_events, wait_for_event
    from aiograph.checkpoint.memory import InMemorySaver
    from aiograph.checkpoint.sqlite import SqliteSaver
    from aiograph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from aiograph.constants import END, START
    from aiograph.graph.message import MessagesState, add_messages
    from aiograph.graph.state import CompiledStateGraph, StateGraph
    from aiograph.limits import Budget, Limit
    from aiograph.managed import Formerly
    from aiograph.runtime import Runtime
    from aiograph.types import CachePolicy, Command, Overwrite, RetryPolicy, Send, interrupt
else:
    _HOMES = {
        "_marks": ("finish_on_cancel", "inline"),
        "_waiting": ("atake_events", "pause_for", "pause_until", "take_events", "wait_for_event"),
        "checkpoint.memory": ("InMemorySaver",),
        "checkpoint.sqlite": ("SqliteSaver",),
        "checkpoint.sqlite.aio": ("AsyncSqliteSaver",),
        "constants": ("END", "START"),
        "graph.message": ("MessagesState", "add_messages"),
        "graph.state": ("CompiledStateGraph", "StateGraph"),
        "limits": ("Budget", "Limit"),
        "managed": ("Formerly",),
        "runtime": ("Runtime",),
        "types": ("CachePolicy", "Command", "Overwrite", "RetryPolicy", "Send", "interrupt"),
    }
    __getattr__ = exports(__name__, {n: f"aiograph.{home}" for home, names in _HOMES.items() for n in names})

__version__ = "0.1.0"
__all__ = [
    "END",
    "START",
    "AsyncSqliteSaver",
    "Budget",
    "CachePolicy",
    "Command",
    "CompiledStateGraph",
    "Formerly",
    "InMemorySaver",
    "Limit",
    "MessagesState",
    "Overwrite",
    "RetryPolicy",
    "Runtime",
    "Send",
    "SqliteSaver",
    "StateGraph",
    "add_messages",
    "atake_events",
    "finish_on_cancel",
    "inline",
    "interrupt",
    "pause_for",
    "pause_until",
    "take_events",
    "wait_for_event",
]
