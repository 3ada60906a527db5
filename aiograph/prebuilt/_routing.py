"""Reading a conversation out of any kind of state, and routing on it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from aiograph._marks import inline


def field_of(state: Any, key: str, default: Any = None) -> Any:
    return state.get(key, default) if isinstance(state, Mapping) else getattr(state, key, default)


def messages_of(state: Any, key: str) -> Any:
    messages = state if isinstance(state, list) else field_of(state, key)
    if not messages:
        raise ValueError(
            f"No messages found in the state under {key!r}. If they have another key, pass messages_key=."
        )
    return messages


@inline
def tools_condition(state: Any, messages_key: str = "messages") -> Literal["tools", "__end__"]:
    """A router: to the node `tools` if the last message calls any, and otherwise to the end.

    Args:
        state: A state with messages, or a list of messages.
        messages_key: The state's key for the conversation.

    Returns:
        `"tools"` or `END`.

    Raises:
        ValueError: There are no messages.

    Example:
        builder.add_conditional_edges("draft", tools_condition)
    """
    return "tools" if field_of(messages_of(state, messages_key)[-1], "tool_calls") else "__end__"
