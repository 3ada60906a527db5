"""What a run is asked to do, and what came of it. Either is stored, so any process can take the run on."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import msgspec

from aiograph._facade import plan_of
from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.server._ledger.runs import ServedRun
from aiograph.server._site import Assistant
from aiograph.types import RunnableConfig


@dataclass(slots=True)
class Order:
    input: Any
    modes: list[str]
    """The API's stream modes."""
    subgraphs: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the graph's call."""
    checkpoint: dict[str, Any] = field(default_factory=dict)
    """The part of `configurable` that names a snapshot to run from."""
    discard: bool = False
    """Whether the thread's checkpoints go when the run ends."""

    def dump(self) -> bytes:
        return dumps([getattr(self, name) for name in Order.__slots__], "The run's input, config or context")

    @staticmethod
    def load(code: bytes, assistant: Assistant) -> Order:
        plan = plan_of(assistant.graph)
        return Order(*loads(code, [*plan.schema.classes, *filter(None, [plan.context_schema])]))

    def config_for(self, run: ServedRun, assistant: Assistant) -> RunnableConfig:
        names = {"thread_id": run.thread_id, "graph_id": assistant.name, "assistant_id": assistant.id}
        configurable = {**self.config.get("configurable", {}), **self.checkpoint, **names}
        configurable.update(assistant.called_by(run.owner))
        if run.owner:
            configurable["langgraph_auth_user_id"] = run.owner
        metadata = {**self.config.get("metadata", {}), "run_id": run.run_id}
        return {**self.config, "configurable": configurable, "metadata": metadata, "run_id": run.run_id}


class Outcome(msgspec.Struct, omit_defaults=True):
    error: dict[str, str] | None = None
    refusal: tuple[int, str] | None = None
    """The status and text for a request whose input or answer the graph did not take."""
    checkpoint_id: str | None = None
    interrupts: bytes | None = None
    """The questions that it paused on, as JSON."""
    output: bytes | None = None
    """The result as JSON, if there is no checkpoint to read it from."""

    def dump(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @staticmethod
    def load(code: bytes) -> Outcome:
        return msgspec.msgpack.decode(code, type=Outcome)
