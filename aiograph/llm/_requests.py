"""The state's messages in the form that each provider takes. What a provider sent goes back as it came."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from aiograph.graph._plain_messages import convert
from aiograph.llm._replies import CALL_EXTRAS, REASONING

_NOT_SENT = ("id", "invalid_tool_calls", CALL_EXTRAS)


def to_openai(messages: Iterable[Any]) -> list[Any]:
    """The `messages=` of `chat.completions.create`, from dicts or LangChain's messages.

    An invalid tool call is left out, unless a tool message answers it.
    """
    pairs = [(given, _fields(given)) for given in messages]
    answered = {fields.get("tool_call_id") for _, fields in pairs}
    converted: list[Any] = []
    for given, fields in pairs:
        if _is_plain(given):
            parts = [{key: value for key, value in fields.items() if key not in _NOT_SENT}]
        else:
            from langchain_core.messages import convert_to_openai_messages

            parts = convert_to_openai_messages([given])
        if fields["role"] == "assistant":
            message, extras = parts[0], fields.get(CALL_EXTRAS, {})
            message.update((name, fields[name]) for name in REASONING if name in fields)
            if calls := [*(message.get("tool_calls") or ()), *_answered_invalid_calls(fields, answered)]:
                message["tool_calls"] = [
                    {**call, "extra_content": extras[call["id"]]} if call.get("id") in extras else call
                    for call in calls
                ]
        converted += parts
    return converted


def to_anthropic(messages: Iterable[Any]) -> dict[str, Any]:
    """The `messages=` and `system=` of `messages.create`, to pass with `**`.

    Content blocks are passed on as they are, but an image in OpenAI's or LangChain's form is converted.
    """
    system: list[Any] = []
    turns: list[dict[str, Any]] = []
    all_fields = [*map(_fields, messages)]
    answered = {fields.get("tool_call_id") for fields in all_fields}
    for fields in all_fields:
        role, blocks = fields["role"], _blocks(fields.get("content"))
        if role in ("system", "developer"):
            system += blocks
            continue
        if role == "tool":
            role, blocks = "user", [_tool_result(fields, blocks)]
        elif role == "assistant":
            blocks = _with_calls(blocks, fields, answered)
        if turns and turns[-1]["role"] == role:  # The results of parallel calls belong in one turn.
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return {"messages": turns, "system": system} if system else {"messages": turns}


def _is_plain(message: Any) -> bool:
    return isinstance(message, Mapping | str | tuple)


def _fields(message: Any) -> dict[str, Any]:
    """All that a message holds, as a dict with a role."""
    if _is_plain(message):
        return convert(message)
    from langchain_core.messages import convert_to_messages, message_chunk_to_message

    message = message_chunk_to_message(convert_to_messages([message])[0])
    return convert({**message.additional_kwargs, **{key: value for key, value in message if value}})


def _answered_invalid_calls(fields: Mapping[str, Any], answered: Collection[Any]) -> list[dict[str, Any]]:
    """Providers refuse an answer without its call, and some refuse arguments that are not JSON."""
    return [
        {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": "{}"}}
        for call in fields.get("invalid_tool_calls") or ()
        if call["id"] and call["id"] in answered
    ]


def _blocks(content: Any) -> list[dict[str, Any]]:
    parts = content if isinstance(content, list) else [content]
    return [
        {"type": "text", "text": part} if isinstance(part, str) else _block(part) for part in parts if part
    ]


def _block(block: dict[str, Any]) -> dict[str, Any]:
    if block.get("type") not in ("image", "image_url") or "source" in block:
        return block
    place = block.get("image_url") or block
    url = place if isinstance(place, str) else place.get("url")
    media_type, data = block.get("mime_type"), block.get("base64") or block.get("data")
    if url and url.startswith("data:"):
        media_type, _, data = url.removeprefix("data:").partition(";base64,")
    if not (data or url):
        return block
    source = (
        {"type": "base64", "media_type": media_type, "data": data} if data else {"type": "url", "url": url}
    )
    return {"type": "image", "source": source, **_cache_control(block)}


def _cache_control(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {"cache_control": fields["cache_control"]} if "cache_control" in fields else {}


def _tool_result(fields: Mapping[str, Any], blocks: list[dict[str, Any]]) -> dict[str, Any]:
    content = blocks if isinstance(fields.get("content"), list) else fields.get("content") or ""
    result = {"type": "tool_result", "tool_use_id": fields["tool_call_id"], "content": content}
    if fields.get("status") == "error" or fields.get("is_error"):
        result["is_error"] = True
    return result | _cache_control(fields)


def _with_calls(
    blocks: list[dict[str, Any]], fields: Mapping[str, Any], answered: Collection[Any]
) -> list[dict[str, Any]]:
    """A call may be a block and in `tool_calls`. The block gives its place, the call its arguments."""
    calls = [*(fields.get("tool_calls") or ()), *_answered_invalid_calls(fields, answered)]
    uses = {call["id"]: _tool_use(call) for call in calls}
    invalid = {call["id"] for call in fields.get("invalid_tool_calls") or ()}
    merged = []
    for block in blocks:
        if block.get("type") not in ("tool_use", "tool_call"):
            merged.append(block)
        elif block["id"] in uses:
            merged.append(uses.pop(block["id"]) | _cache_control(block))
        elif block["id"] not in invalid:
            merged.append(block)
    return [*merged, *uses.values()]


def _tool_use(call: Mapping[str, Any]) -> dict[str, Any]:
    if function := call.get("function"):
        name, input = function["name"], json.loads(function["arguments"] or "{}", strict=False)
    else:
        name, input = call["name"], call["args"]
    return {"type": "tool_use", "id": call["id"], "name": name, "input": input}
