"""Writing a run's chunks as the events of the agent streaming protocol, which `langchain-protocol` specifies.

They go in the run's log, each named by its channel and namespace, so a reader filters without decoding them.
The start and the end of the run itself are not among them: a reader takes those from the ledger.
"""

from __future__ import annotations

import time
from typing import Any

from aiograph._json import encode
from aiograph.constants import INTERRUPT
from aiograph.server._log import EventLog
from aiograph.server._message_events import Messages
from aiograph.server._problems import describe

PROTOCOL = "protocol"
"""The stream mode of a run that has these events."""
ENGINE_MODES = ("values", "updates", "messages", "tools", "checkpoints", "tasks", "custom")
Namespace = tuple[str, ...]


def body(method: str, namespace: Namespace, data: Any, at: float, node: str | None = None) -> bytes:
    params = {"namespace": namespace, "timestamp": int(at * 1000) + 1, "data": data}  # Never before `at`.
    return encode({"method": method, "params": params if node is None else {**params, "node": node}})


def envelope_of(config: Any, parent: Any, metadata: Any) -> dict[str, Any]:
    """A checkpoint as the protocol names it."""
    found = {
        "id": config["configurable"]["checkpoint_id"],
        "step": metadata["step"],
        "source": metadata["source"],
    }
    return {**found, "parent_id": parent["configurable"]["checkpoint_id"]} if parent else found


class ProtocolWriter:
    """`@langchain/react` drops no message for a state whose step is lower than one that it has seen, as after
    a fork. So a fork's first state and every run's last are sent once more, without a checkpoint.
    """

    def __init__(self, log: EventLog, expose_errors: bool, is_fork: bool) -> None:
        self._log = log
        self._expose_errors = expose_errors
        self._messages = Messages(
            lambda namespace, node, data: self._write("messages", namespace, data, node)
        )
        self._held: tuple[Namespace, Any] | None = None
        """A state. Clients want its checkpoint first, and the engine sends that second."""
        self._is_fork = is_fork
        self._to_repeat: list[Any] = []

    def _write(
        self, method: str, namespace: Namespace, data: Any, node: str | None = None, channel: str = ""
    ) -> None:
        name = b"%b|%b" % (PROTOCOL.encode(), encode([channel or method, *namespace]))
        self._log.append(name, body(method, namespace, data, time.time(), node))

    def _flush(self, *, has_checkpoint: bool = False) -> None:
        if (held := self._held) is None:
            return
        self._held = None
        self._write("values", *held)
        if not held[0]:
            self._to_repeat = [held[1]] * has_checkpoint
            if self._is_fork and has_checkpoint:
                self._is_fork = False
                self._write("values", *held)

    def finish(self) -> None:
        self._flush()
        for values in self._to_repeat:
            self._write("values", (), values)

    def add(self, namespace: Namespace, mode: str, data: Any) -> None:
        if mode == "checkpoints":
            if self._held is not None and self._held[0] != namespace:
                self._flush()
            self._write(mode, namespace, envelope_of(data["config"], data["parent_config"], data["metadata"]))
        self._flush(has_checkpoint=mode == "checkpoints")
        if mode == "messages":
            self._messages.add(namespace, *data)
        elif mode == "values":
            if isinstance(data, dict) and INTERRUPT in data:
                data = {key: value for key, value in data.items() if key != INTERRUPT}
            self._held = namespace, data
        elif mode == "updates":
            for node, update in data.items():
                if node not in (INTERRUPT, "__metadata__"):
                    self._write(mode, namespace, {"node": node, "values": update or {}}, node)
        elif mode == "tasks":
            if "result" in data:
                self._messages.end_task(data["id"], failed=data["error"] is not None)
            self._write(mode, namespace, data)
        elif mode == "tools":
            self._write(mode, namespace, self._tool_event(data))
        elif mode == "custom":
            is_named = isinstance(data, dict) and isinstance(data.get("name"), str) and "payload" in data
            channel = f"custom:{data['name']}" if is_named else mode
            self._write(mode, namespace, data if is_named else {"payload": data}, channel=channel)
        elif mode == "lifecycle":
            self._write(mode, namespace, self._lifecycle(data))

    def _tool_event(self, data: dict[str, Any]) -> dict[str, Any]:
        if data["event"] == "tool-error" and not self._expose_errors:
            return {**data, "message": "The tool failed."}  # The text of an exception may hold secrets.
        if data["event"] == "tool-output-delta" and not isinstance(data["delta"], str):
            return {**data, "delta": encode(data["delta"]).decode()}
        return data

    def _lifecycle(self, data: dict[str, Any]) -> dict[str, Any]:
        event = {"event": data["event"], "graph_name": data["graph_name"]}
        if "call" in data:
            event["cause"] = {"type": "toolCall", "tool_call_id": data["call"]}
        if "error" in data:
            event["error"] = error_text(describe(data["error"], expose=self._expose_errors))
        return event


def error_text(error: dict[str, str]) -> str:
    return f"{error['error']}: {error['message']}"
