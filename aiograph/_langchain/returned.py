"""Streaming the messages that a node returns, unless the stream has carried them already."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any
from uuid import uuid4

from langchain_core.messages import BaseMessage
from pydantic import BaseModel

from aiograph._engine.run import Observer, Task
from aiograph._engine.stream import Stream
from aiograph.constants import START


class ReturnedMessages(Observer):
    """It comes before the stream among the observers, so that a node's messages precede its update."""

    follows_input = False

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def task_started(self, task: Task) -> None:
        if not task.node.hidden and self._stream.hears("messages", task.run):
            self._stream.message_ids.update(message.id for message in _messages_in(task.input) if message.id)

    def task_finished(self, task: Task) -> None:
        stream = self._stream
        if task.status != "done" or task.node.hidden or task.node.name == START:
            return
        if not stream.hears("messages", task.run):
            return
        upward = task.outcome.notes.get("parent")
        for message in _messages_in([task.outcome.writes, upward, task.owner and task.outcome.result]):
            if message.id is None:
                message.id = str(uuid4())
            if message.id not in stream.message_ids:
                stream.message_ids.add(message.id)
                stream.put(task.run, "messages", (message, task.config["metadata"]))


def _messages_in(value: Any, depth: int = 6) -> Iterator[BaseMessage]:
    if value is None or isinstance(value, str | int | float):
        return
    if isinstance(value, BaseMessage):
        yield value
    elif depth:
        parts: Any = ()
        if isinstance(value, list | tuple):
            parts = value
        elif isinstance(value, dict):
            parts = value.values()
        elif isinstance(value, BaseModel):
            parts = vars(value).values()
        elif is_dataclass(value):  # A state, a Command or an Overwrite.
            parts = [getattr(value, name, None) for name in value.__dataclass_fields__]
        for part in [*parts]:
            yield from _messages_in(part, depth - 1)
