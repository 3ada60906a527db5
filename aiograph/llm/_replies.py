"""One assistant message, put together from either provider's events.

A reply counts only once the provider has said that it ended, and a tool call only if it is whole.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

REASONING = ("reasoning_content", "reasoning")
"""Where servers with OpenAI's API put a model's reasoning. They want it back in the next turn."""
CALL_EXTRAS = "tool_call_extra_content"
"""Each call's `extra_content`, by its id. It is kept on the message, as LangChain's calls have no room."""

_ANTHROPIC_INPUT = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_COUNTS = (*_ANTHROPIC_INPUT, "output_tokens", "prompt_tokens", "completion_tokens")
_DELTAS = ("text", "thinking", "signature", "partial_json")
_CUT_OFF = (
    "length",
    "content_filter",
    "max_tokens",
    "model_context_window_exceeded",
    "refusal",
    "schema_enforcement_failed",
)


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    arguments: str = ""
    extra: dict[str, Any] = field(default_factory=dict)


class Reply:
    def __init__(self) -> None:
        # Not the provider's id: some servers repeat one, and `add_messages` would replace the older message.
        self.id = str(uuid4())
        self._blocks: dict[int, dict[str, Any]] = {}
        self._calls: list[_Call] = []
        self._call_at: dict[int, _Call] = {}
        self._reasoning: dict[str, str] = {}
        self._counts: dict[str, int] = {}
        self._stop_reason: str | None = None

    def add(self, event: Any) -> str:
        """Take in a chunk, an event or a whole response, and return the text that it adds."""
        kind = getattr(event, "type", None)
        if hasattr(event, "choices"):
            return self._add_openai(event)
        if kind == "chunk":
            return self._add_openai(event.chunk)
        if kind is None or kind.startswith("response."):
            raise TypeError(
                f"Cannot relay a {type(event).__name__}. "
                "Use OpenAI's chat.completions or Anthropic's messages."
            )
        return self._add_anthropic(kind, event)

    def _count(self, usage: Any) -> None:
        self._counts.update((key, n) for key in _COUNTS if (n := getattr(usage, key, None)) is not None)

    def _add_openai(self, chunk: Any) -> str:
        self._count(chunk.usage)
        choice = next((choice for choice in chunk.choices or () if not choice.index), None)
        if choice is None:
            return ""
        delta = getattr(choice, "delta", None)
        part = delta or getattr(choice, "message", None)
        self._stop_reason = choice.finish_reason or self._stop_reason
        if part is None:
            return ""
        if delta is None:  # A whole response has ended, even if it gives no reason.
            self._stop_reason = self._stop_reason or "stop"
        for position, piece in enumerate(part.tool_calls or ()):
            index = getattr(piece, "index", None)
            self._add_to_call(position if index is None else index, piece)
        for name in REASONING:
            if isinstance(thought := getattr(part, name, None), str):
                self._reasoning[name] = self._reasoning.get(name, "") + thought
        text: str = part.content or part.refusal or ""
        self._blocks.setdefault(0, {"type": "text", "text": ""})["text"] += text
        return text

    def _add_to_call(self, index: int, piece: Any) -> None:
        call, function = self._call_at.get(index), getattr(piece, "function", None)
        name = getattr(function, "name", None)
        if call is None or (name and piece.id and call.id not in ("", piece.id)):  # Some reuse an index.
            call = self._call_at[index] = _Call()
            self._calls.append(call)
        call.id, call.name = call.id or piece.id or "", name or call.name
        call.arguments += getattr(function, "arguments", None) or ""
        call.extra |= getattr(piece, "extra_content", None) or {}

    def _add_anthropic(self, kind: str, event: Any) -> str:
        if kind == "message":
            self._count(event.usage)
            self._stop_reason = event.stop_reason or "end_turn"
            return "".join(self._start(index, block) for index, block in enumerate(event.content))
        if kind == "message_start":
            self._count(event.message.usage)
        elif kind == "message_delta":
            self._count(event.usage)
            self._stop_reason = event.delta.stop_reason or self._stop_reason
        elif kind == "message_stop":
            self._stop_reason = self._stop_reason or "end_turn"
        elif kind == "content_block_start":
            return self._start(event.index, event.content_block)
        elif kind == "content_block_delta":
            block, delta = self._blocks[event.index], event.delta
            for name in _DELTAS:
                if piece := getattr(delta, name, None):
                    block[name] = block.get(name, "") + piece
            if delta.type == "citations_delta":
                block.setdefault("citations", []).append(delta.citation.model_dump(exclude_unset=True))
            return getattr(delta, "text", "")
        return ""

    def _start(self, index: int, block: Any) -> str:
        # As it was sent: a citation needs its nulls back. The block's own nulls mean nothing.
        sent = block.model_dump(exclude_unset=True)
        self._blocks[index] = {key: value for key, value in sent.items() if value is not None}
        return getattr(block, "text", "")

    def usage(self) -> dict[str, int]:
        counts = self._counts
        if not counts:
            return {}
        # OpenAI's count includes the cached tokens and Anthropic's does not. A gateway may send both.
        sent = counts.get("prompt_tokens", sum(counts.get(key, 0) for key in _ANTHROPIC_INPUT))
        received = counts.get("completion_tokens", counts.get("output_tokens", 0))
        return {"input_tokens": sent, "output_tokens": received, "total_tokens": sent + received}

    def message(self) -> dict[str, Any]:
        """The content is text, or a list of blocks if there is more, such as thinking, to send back."""
        if self._stop_reason is None:
            raise ConnectionError(
                "The response ended before the model had finished. Give the node a retry_policy to ask again."
            )
        blocks, calls = [], [*self._calls]
        for block in self._blocks.values():
            arguments = block.pop("partial_json", None)
            if block["type"] == "tool_use":
                calls.append(_Call(block["id"], block["name"], arguments or json.dumps(block["input"])))
            elif not arguments:
                blocks.append(block)
            elif (input := _object_in(arguments)) is not None:  # A tool that the provider runs.
                blocks.append({**block, "input": input})
        only_text = all(block["type"] == "text" and not block.get("citations") for block in blocks)
        content = "".join(block["text"] for block in blocks) if only_text else blocks
        message: dict[str, Any] = {"role": "assistant", "content": content, "id": self.id, **self._reasoning}
        for call in calls:
            if problem := self._problem_with(call, is_last=call is calls[-1]):
                invalid = {"id": call.id, "name": call.name, "args": call.arguments, "error": problem}
                message.setdefault("invalid_tool_calls", []).append({**invalid, "type": "invalid_tool_call"})
            else:
                function = {"name": call.name, "arguments": call.arguments or "{}"}
                valid = {"id": call.id, "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(valid)
            if call.extra:
                message.setdefault(CALL_EXTRAS, {})[call.id] = call.extra
        return message

    def _problem_with(self, call: _Call, is_last: bool) -> str | None:
        if self._stop_reason in _CUT_OFF and (is_last or not call.arguments):
            return f"The reply was cut off ({self._stop_reason}), so this call may not be whole."
        if not call.name:
            return "The call names no function."
        return "The arguments are not a JSON object." if _object_in(call.arguments or "{}") is None else None


def _object_in(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text, strict=False)  # Models put bare line breaks in strings.
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
