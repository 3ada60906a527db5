"""Tokens and whole messages as the protocol has them: a start, blocks that grow one by one, and a finish."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

Block = dict[str, Any]
_ROLES = {"ai": "ai", "assistant": "ai", "human": "human", "user": "human", "system": "system"}
_GROWING = {
    "text": ("text", "text-delta"),
    "reasoning": ("reasoning", "reasoning-delta"),
    "tool_call_chunk": ("args", "tool-call-delta"),
    "server_tool_call_chunk": ("args", "tool-call-delta"),
}
"""For a kind of block that comes in pieces: the key that grows, and the name of its deltas."""


@dataclass(slots=True)
class _Block:
    index: int
    fields: Block
    pieces: list[str] = field(default_factory=list)

    def so_far(self) -> Block:
        growing = _GROWING.get(self.fields["type"])
        return {**self.fields, growing[0]: "".join(self.pieces)} if growing else {**self.fields}

    def finished(self) -> Block:
        block = self.so_far()
        if not block["type"].endswith("tool_call_chunk"):
            return block
        with suppress(ValueError, RecursionError):
            if isinstance(arguments := json.loads(block["args"] or "{}"), dict):
                return {**block, "type": block["type"].removesuffix("_chunk"), "args": arguments}
        return {**block, "type": "invalid_tool_call", "error": "Its arguments are not a JSON object."}


class _Message:
    def __init__(self, id: str, send: Callable[[dict[str, Any]], None]) -> None:
        self._id, self._send = id, send
        self._blocks: dict[Any, _Block] = {}
        self._open: _Block | None = None
        self.usage: dict[str, Any] = {}
        self.metadata: dict[str, Any] = {}

    def send(self, event: str, **data: Any) -> None:
        """Of two messages that stream at once, one client tells an event's by `id`, another by `run_id`."""
        self._send({"event": event, "id": self._id, "run_id": self._id, **data})

    def add(self, piece: Block) -> None:
        kind, position = piece["type"], piece.get("index")
        grows, delta = _GROWING.get(kind, ("", ""))
        fields = {
            key: value for key, value in piece.items() if key not in (grows, "index") and value is not None
        }
        if position is None and not (grows and "id" not in fields):
            position = "new", len(self._blocks)
        elif position is None and self._open is not None and self._open.fields["type"] == kind:
            position = next(key[1] for key, block in self._blocks.items() if block is self._open)
        block = self._blocks.setdefault((kind, position), _Block(len(self._blocks), fields))
        changed = {key: value for key, value in fields.items() if value and block.fields.get(key) != value}
        if block is not self._open:
            self._close_block()
            self._open = block
            self.send("content-block-start", index=block.index, content=block.so_far())
        if changed:
            block.fields.update(changed)
            fields = {"type": kind, **changed}
            self.send(
                "content-block-delta", index=block.index, delta={"type": "block-delta", "fields": fields}
            )
        if text := piece.get(grows):
            block.pieces.append(text)
            # Older clients know no delta for a call's arguments, and read `content`.
            older = {"content": {"type": kind, grows: text}} if grows == "args" else {}
            self.send("content-block-delta", index=block.index, delta={"type": delta, grows: text}, **older)

    def _close_block(self) -> None:
        if self._open is not None:
            self.send("content-block-finish", index=self._open.index, content=self._open.finished())

    def finish(self) -> None:
        self._close_block()
        details = {"usage": self.usage, "metadata": self.metadata}
        self.send("message-finish", **{key: value for key, value in details.items() if value})


class Messages:
    """`write` takes a namespace, a node and an event's data."""

    def __init__(self, write: Callable[[tuple[str, ...], str | None, dict[str, Any]], None]) -> None:
        self._write = write
        self._streaming: dict[str, tuple[_Message, str]] = {}
        """By id, each with the namespace of its task."""
        self._speaking: set[tuple[tuple[str, ...], str | None]] = set()

    def _send(self, namespace: tuple[str, ...], node: str | None, data: dict[str, Any]) -> None:
        if data["event"] in ("message-finish", "error"):
            self._speaking.discard((namespace, node))
        self._write(namespace, node, data)

    def add(self, namespace: tuple[str, ...], message: Any, metadata: Mapping[str, Any]) -> None:
        plain = isinstance(message, dict)
        get = message.get if plain else partial(_attribute, message)
        id, kind = str(get("id")), str(get("type") or get("role"))
        if kind == "remove" and id in self._streaming:
            self._streaming.pop(id)[0].send("error", message="The node is being tried again.")
        is_piece = plain or kind.endswith("Chunk")
        if (role := _ROLES.get(kind.removesuffix("MessageChunk").lower())) is None:
            return  # A tool's result has its own channel.
        blocks = [*_blocks_of(message, get)]
        if id not in self._streaming:
            if is_piece and not blocks:
                return
            node = metadata.get("langgraph_node")
            if (namespace, node) in self._speaking:  # Older clients tell messages apart only by their node.
                node = f"{node}:{id}"
            self._speaking.add((namespace, node))
            started = _Message(id, partial(self._send, namespace, node))
            started.send("message-start", role=role, metadata=_about(metadata))
            self._streaming[id] = started, metadata.get("langgraph_checkpoint_ns", "")
        streaming = self._streaming[id][0]
        for block in blocks:
            streaming.add(block)
        _add_up(streaming.usage, get("usage_metadata") or {})
        streaming.metadata.update(get("response_metadata") or {})
        if not is_piece or (get("chunk_position") == "last" and streaming.usage):  # Usage may come later.
            self._streaming.pop(id)[0].finish()

    def end_task(self, task_id: str, *, failed: bool) -> None:
        for id in [id for id, (_, ns) in self._streaming.items() if task_id in ns]:
            message = self._streaming.pop(id)[0]
            if failed:
                message.send("error", message="The node failed.")
            else:
                message.finish()


def _attribute(message: Any, name: str) -> Any:
    return vars(message).get(name)  # Pydantic is slow to say that an attribute is missing.


def _about(metadata: Mapping[str, Any]) -> dict[str, Any]:
    names = {"provider": "ls_provider", "model": "ls_model_name", "langgraph_node": "langgraph_node"}
    return {name: metadata[key] for name, key in names.items() if key in metadata}


def _blocks_of(message: Any, get: Callable[[str], Any]) -> Iterator[Block]:
    content = get("content")
    is_text = isinstance(content, str) and not any(
        map(get, ("tool_call_chunks", "tool_calls", "additional_kwargs"))
    )
    if is_text or isinstance(message, dict):
        if isinstance(content, str) and content:
            yield {"type": "text", "text": content}
    else:
        yield from (block for block in message.content_blocks if block.get("text") != "")


def _add_up(total: dict[str, Any], more: Mapping[str, Any]) -> None:
    for key, value in more.items():
        if isinstance(value, Mapping):
            _add_up(total.setdefault(key, {}), value)
        elif isinstance(value, int | float):
            total[key] = total.get(key, 0) + value
