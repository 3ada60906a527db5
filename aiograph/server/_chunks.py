"""Turning the chunks of a graph's stream into the API's events."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Collection
from typing import Any, Literal, TypeAlias

from aiograph._facade import READY, Channel
from aiograph._json import encode
from aiograph._waits import loop_here
from aiograph.server._log import EventLog

Mode: TypeAlias = Literal[
    "values", "updates", "messages", "messages-tuple", "custom", "tasks", "checkpoints", "debug", "tools"
]
_TYPES = {"assistant": "ai", "user": "human"}


def engine_modes(modes: Collection[str]) -> list[Any]:
    return [*{"messages" if mode == "messages-tuple" else mode for mode in modes}] or ["custom"]


def mode_of(event: str) -> str | None:
    """The stream mode that an event belongs to, or `None` if every stream has it."""
    if event in ("metadata", "error"):
        return None
    return "messages-tuple" if event == "messages" else event.partition("/")[0]


class Translator(Channel):
    """A stream's channel. Its consumer passes each chunk to `add`, unless `write` already has."""

    def __init__(self, log: EventLog, modes: Collection[str], subgraphs: bool) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._log = log
        self._subgraphs = subgraphs
        self._modes = frozenset(modes)
        self._messages: dict[Any, Any] = {}
        """For the mode "messages": each message as far as it has come."""

    def write(self, chunk: Any) -> Awaitable[None]:
        """While the consumer waits with nothing before it, a token need not wake it."""
        if not self.is_pulled or self.chunks or self._log.overflows or loop_here() is not self._loop:
            return super().write(chunk)
        self.add(chunk)
        return READY

    def add(self, chunk: tuple[Any, ...]) -> None:
        mode, data, suffix = chunk[-2], chunk[-1], b""
        if self._subgraphs and chunk[0]:
            suffix = (
                "|".join(("", *chunk[0])).encode(errors="replace").replace(b"\n", b" ").replace(b"\r", b" ")
            )
        if mode != "messages":
            if mode in self._modes:
                self._log.append(mode.encode() + suffix, encode(data))
            return
        message, metadata = data
        if (
            isinstance(message, dict)
            and "type" not in message
            and isinstance(role := message.get("role"), str)
        ):
            message = {**message, "type": _TYPES.get(role, role)}  # What the clients tell messages apart by.
        if "messages-tuple" in self._modes:
            self._log.append(b"messages" + suffix, encode((message, metadata)))
        if "messages" in self._modes:
            self._accumulate(suffix, message, metadata)

    def _accumulate(self, suffix: bytes, message: Any, metadata: Any) -> None:
        plain = isinstance(message, dict)
        id = message.get("id") if plain else getattr(message, "id", None)
        kind = message.get("type") if plain else getattr(message, "type", "")
        so_far: Any = self._messages.get(id)
        if so_far is None:
            self._log.append(b"messages/metadata" + suffix, encode({str(id): {"metadata": metadata}}))
        is_part = kind == "ai" if plain else str(kind).endswith("Chunk")
        if is_part and type(so_far) is type(message):
            if not plain:
                message = so_far + message
            elif isinstance(so_far.get("content"), str) and isinstance(message.get("content"), str):
                message = {**message, "content": so_far["content"] + message["content"]}
        self._messages[id] = message if is_part else ()
        self._log.append(
            (b"messages/partial" if is_part else b"messages/complete") + suffix, encode([message])
        )
