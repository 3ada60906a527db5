"""One assistant message, put together from either provider's events."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any
from uuid import uuid4

_INPUT = ("prompt_tokens", "input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_OUTPUT = ("completion_tokens", "output_tokens")
_DELTAS = ("text", "thinking", "signature")


class Reply:
    def __init__(self) -> None:
        # Not the provider's id: some servers repeat one, and `add_messages` would replace the older message.
        self.id = str(uuid4())
        self._blocks: dict[int, dict[str, Any]] = {}
        self._calls: dict[int, defaultdict[str, str]] = defaultdict(lambda: defaultdict(str))
        self._counts: dict[str, Any] = {}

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
        self._counts.update(
            (key, n) for key in _INPUT + _OUTPUT if (n := getattr(usage, key, None)) is not None
        )

    def _add_openai(self, chunk: Any) -> str:
        self._count(chunk.usage)
        choice = next((choice for choice in chunk.choices or () if not choice.index), None)
        part = getattr(choice, "delta", None) or getattr(choice, "message", None)
        if part is None:
            return ""
        for position, piece in enumerate(part.tool_calls or ()):
            index = getattr(piece, "index", None)
            call = self._calls[position if index is None else index]
            call["id"] = piece.id or call["id"]
            if piece.function is not None:
                call["name"] = piece.function.name or call["name"]
                call["arguments"] += piece.function.arguments or ""
        text: str = part.content or part.refusal or ""
        self._blocks.setdefault(0, {"type": "text", "text": ""})["text"] += text
        return text

    def _add_anthropic(self, kind: str, event: Any) -> str:
        if kind == "message":
            self._count(event.usage)
            return "".join(self._start(index, block) for index, block in enumerate(event.content))
        if kind in ("message_start", "message_delta"):
            self._count((event.message if kind == "message_start" else event).usage)
        elif kind == "content_block_start":
            return self._start(event.index, event.content_block)
        elif kind == "content_block_delta":
            block, delta = self._blocks[event.index], event.delta
            for name in (*_DELTAS, "partial_json"):
                if piece := getattr(delta, name, None):
                    block[name] = block.get(name, "") + piece
            return getattr(delta, "text", "")
        return ""

    def _start(self, index: int, block: Any) -> str:
        self._blocks[index] = block.model_dump(exclude_none=True)
        return getattr(block, "text", "")

    def usage(self) -> dict[str, int]:
        sent, received = (sum(self._counts.get(key, 0) for key in keys) for keys in (_INPUT, _OUTPUT))
        if not self._counts:
            return {}
        return {"input_tokens": sent, "output_tokens": received, "total_tokens": sent + received}

    def message(self) -> dict[str, Any]:
        """The content is text, or a list of blocks if there is more, such as thinking, to send back."""
        blocks, calls = [], [dict(call) for call in self._calls.values()]
        for block in self._blocks.values():
            arguments = block.pop("partial_json", None)
            if block["type"] == "tool_use":
                calls.append({**block, "arguments": arguments or json.dumps(block["input"])})
            else:
                blocks.append({**block, "input": json.loads(arguments)} if arguments else block)
        only_text = all(block["type"] == "text" for block in blocks)
        content = "".join(block["text"] for block in blocks) if only_text else blocks
        message: dict[str, Any] = {"role": "assistant", "content": content, "id": self.id}
        if calls:
            message["tool_calls"] = [
                {
                    "id": call["id"],
                    "type": "function",
                    "function": {"name": call["name"], "arguments": call["arguments"] or "{}"},
                }
                for call in calls
            ]
        return message
