"""The state's messages in the form that each provider takes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from aiograph.graph._plain_messages import convert


def to_openai(messages: Iterable[Any]) -> list[Any]:
    """The `messages=` of `chat.completions.create`, from dicts or LangChain's messages."""
    converted: list[Any] = []
    for message in messages:
        if isinstance(message, Mapping | str | tuple):
            converted.append({key: value for key, value in convert(message).items() if key != "id"})
        else:
            from langchain_core.messages import convert_to_openai_messages

            converted += convert_to_openai_messages([message])
    return converted


def to_anthropic(messages: Iterable[Any]) -> dict[str, Any]:
    """The `messages=` and `system=` of `messages.create`, to pass with `**`.

    Content that is a list of blocks is passed on as it is.
    """
    system: list[Any] = []
    turns: list[dict[str, Any]] = []
    for given in messages:
        for message in to_openai([given]):
            role, content = message["role"], message.get("content")
            if isinstance(original := getattr(given, "content", None), list) and role == "assistant":
                content = [block for block in _blocks(original) if block["type"] != "tool_use"]
            if role in ("system", "developer"):
                system += _blocks(content)
                continue
            if role == "tool":
                role = "user"
                blocks = [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}]
            else:
                blocks = _blocks(content) + [_tool_use(call) for call in message.get("tool_calls") or ()]
            if turns and turns[-1]["role"] == role:  # The results of parallel calls belong in one turn.
                turns[-1]["content"] += blocks
            elif blocks:
                turns.append({"role": role, "content": blocks})
    return {"messages": turns, "system": system} if system else {"messages": turns}


def _blocks(content: Any) -> list[dict[str, Any]]:
    parts = content if isinstance(content, list) else [content]
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts if part]


def _tool_use(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call["function"]
    arguments = json.loads(function["arguments"])
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": arguments}
