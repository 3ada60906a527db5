"""Turning the chunks of a graph's stream into the API's events."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, Literal, TypeAlias

from aiograph._facade import READY, Channel, GraphCall
from aiograph._json import encode
from aiograph._waits import loop_here
from aiograph.server._log import EventLog
from aiograph.server._orders import Order
from aiograph.server._problems import describe
from aiograph.server._protocol import ENGINE_MODES, PROTOCOL, ProtocolWriter

Mode: TypeAlias = Literal[
    "values",
    "updates",
    "messages",
    "messages-tuple",
    "custom",
    "tasks",
    "checkpoints",
    "debug",
    "tools",
    "lifecycle",
    "events",
]
_TYPES = {"assistant": "ai", "user": "human"}
_TOOL_EVENTS = {
    "tool-started": ("on_tool_start", "input", "input"),
    "tool-output-delta": ("on_tool_event", "delta", "data"),
    "tool-finished": ("on_tool_end", "output", "output"),
    "tool-error": ("on_tool_error", "message", "error"),
}
"""For each of the engine's: its name in the JavaScript client, and the key of its value here and there."""


def mode_of(event: str) -> str | None:
    """The stream mode that an event belongs to, or `None` if every stream has it."""
    if event in ("metadata", "error", "gap"):
        return None
    return "messages-tuple" if event == "messages" else event.partition("/")[0]


class Translator(Channel):
    """A stream's channel. Its consumer passes each chunk to `add`, unless `write` already has."""

    def __init__(self, log: EventLog, order: Order, expose_errors: bool) -> None:
        super().__init__()
        modes, is_fork = order.modes, bool(order.checkpoint)
        self._loop = asyncio.get_running_loop()
        self._log = log
        self._subgraphs = order.subgraphs
        self._modes = frozenset(modes)
        self._has_lifecycle = not self._modes.isdisjoint((PROTOCOL, "lifecycle"))
        self._has_namespaces = order.subgraphs or self._has_lifecycle
        self._messages: dict[Any, Any] = {}
        """For the mode "messages": each message as far as it has come."""
        self._tools: dict[Any, str] = {}
        """The name of the tool of each call."""
        self._expose_errors = expose_errors
        self._protocol = ProtocolWriter(log, expose_errors, is_fork) if PROTOCOL in modes else None

    def stream(self, run: GraphCall, input: Any) -> AsyncGenerator[Any, None]:
        modes = {"messages" if mode == "messages-tuple" else mode for mode in self._modes}
        modes = (modes - {PROTOCOL, "lifecycle", "events"}).union(ENGINE_MODES if self._protocol else ())
        return run.stream(
            input,
            [*modes] or ["custom"],
            subgraphs=self._has_namespaces,
            channel=self,
            lifecycle=self._has_lifecycle,
        )

    def flush(self) -> None:
        if self._protocol is not None:
            self._protocol.finish()

    def write(self, chunk: Any) -> Awaitable[None]:
        """While the consumer waits with nothing before it, a token need not wake it."""
        if not self.is_pulled or self.chunks or self._log.overflows or loop_here() is not self._loop:
            return super().write(chunk)
        self.add(chunk)
        return READY

    def add(self, chunk: tuple[Any, ...]) -> None:
        mode, data, suffix = chunk[-2], chunk[-1], b""
        if self._protocol is not None:
            self._protocol.add(chunk[0], mode, data)
        if self._has_namespaces and chunk[0]:
            if not self._subgraphs and mode != "lifecycle":
                return
            suffix = (
                "|".join(("", *chunk[0])).encode(errors="replace").replace(b"\n", b" ").replace(b"\r", b" ")
            )
        if mode != "messages":
            if mode in self._modes:
                if mode == "lifecycle":
                    data = self._lifecycle(chunk[0], data)
                self._log.append(mode.encode() + suffix, encode(data))
                if mode == "tools" and data["event"] in _TOOL_EVENTS:
                    self._log.append(b"tools" + suffix, encode(self._tool_event(data)))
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

    def _lifecycle(self, namespace: tuple[str, ...], data: dict[str, Any]) -> dict[str, Any]:
        event = {"event": data["event"], "namespace": namespace}
        if "call" in data:
            event["tool_call_id"] = data["call"]
        if "error" in data:
            event["error"] = describe(data["error"], expose=self._expose_errors)
        return event

    def _tool_event(self, data: dict[str, Any]) -> dict[str, Any]:
        (event, ours, theirs), id = _TOOL_EVENTS[data["event"]], data["tool_call_id"]
        name = self._tools[id] = data.get("tool_name") or self._tools.get(id, "")
        return {"event": event, "toolCallId": id, "name": name, theirs: data.get(ours)}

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
