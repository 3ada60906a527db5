"""Checking what a tool returned, and joining the results of parallel calls into one update."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.tools.base import TOOL_MESSAGE_BLOCK_TYPES

from aiograph._context import current
from aiograph._core.updates import pairs_of
from aiograph._engine.run import Task
from aiograph._foreign import adopt
from aiograph._langchain.messages import convert
from aiograph.constants import ROOT
from aiograph.errors import InvalidUpdateError
from aiograph.graph.message import REMOVE_ALL_MESSAGES
from aiograph.prebuilt._routing import field_of
from aiograph.types import Command, Overwrite, Send


def _content(content: Any) -> Any:
    if isinstance(content, str) or all(
        isinstance(block, dict) and block.get("type") in TOOL_MESSAGE_BLOCK_TYPES for block in content
    ):
        return content
    return json.dumps(content, ensure_ascii=False, default=str)


def normalise(result: Any) -> list[Any]:
    """`result` as a list of commands and tool messages, which get their ids before they are stored."""
    parts = [adopt(part) for part in (result if isinstance(result, list) else [result])]
    for part in parts:
        if isinstance(part, ToolMessage):
            convert(part).content = _content(part.content)
        elif not isinstance(part, Command):
            raise TypeError(f"A tool call ended with {part!r}. It must end with a ToolMessage or a Command.")
    return parts


def check_answered(parts: list[Any], call: ToolCall, key: str) -> list[Any]:
    """Refuse commands that leave `call` unanswered, because the next model call would fail.

    A lone command with no update is allowed. It only steers the graph, perhaps to a node that answers.
    """
    checked, answered = [], len(parts) == 1 and isinstance(parts[0], Command) and parts[0].update is None
    for part in parts:
        if isinstance(part, Command):
            update = part.update
            written = update if isinstance(update, list) else field_of(update, key)
            messages = _messages(written)
            if isinstance(update, dict) and isinstance(written, list):
                part = replace(part, update={**update, key: messages})
            for message in reversed(messages):  # An older one with this id answers an earlier call.
                if getattr(message, "tool_call_id", None) == call["id"]:
                    message.name, answered = call["name"], True
                    break
            answered = answered or any(message.id == REMOVE_ALL_MESSAGES for message in messages)
            answered = answered or part.graph is not None or isinstance(adopt(written), Overwrite)
        else:
            answered = True
        checked.append(part)
    if not answered:
        raise ValueError(
            f"The tool {call['name']!r} returned a Command without a ToolMessage that answers its call. "
            f"Return Command(update={{{key!r}: [ToolMessage('Done', tool_call_id=runtime.tool_call_id)]}})."
        )
    return checked


def _messages(written: Any) -> list[Any]:
    if written is None or isinstance(adopt(written), Overwrite):
        return []
    return [convert(message) for message in (written if isinstance(written, list) else [written])]


def check_no_conflict(calls: Sequence[ToolCall], results: Sequence[list[Any]]) -> None:
    """Tool calls run in parallel, so as with nodes, two cannot write a key that has no reducer."""
    if len(calls) < 2 or not isinstance(task := current.get(), Task):
        return
    schema = task.run.plan.schema
    writers: dict[str, ToolCall] = {}
    for call, parts in zip(calls, results, strict=True):
        updates = (part.update for part in parts if isinstance(part, Command) and part.graph is None)
        for key, _ in (pair for update in updates for pair in pairs_of(update) or ()):
            is_plain = key in schema.keys and key not in schema.reducers and key not in schema.unguarded
            if is_plain and (first := writers.setdefault(key, call)) is not call:
                raise InvalidUpdateError(
                    f"The key {key!r} was written by the tool {first['name']!r} and by the tool "
                    f"{call['name']!r} in the same step. Give the key a reducer, as in "
                    "Annotated[list, operator.add], or use two keys."
                )


def combine(parts: list[Any], key: str | None) -> Any:
    """The node's update. With `key` None, the state is itself the list of messages."""

    def update(messages: list[Any]) -> Any:
        return messages if key is None else {key: messages}

    if not any(isinstance(part, Command) for part in parts):
        return update(parts)
    updates: list[Any] = []
    sends: Any = []
    for part in parts:
        if not isinstance(part, Command):
            updates.append(update([part]))
        elif part.graph == Command.PARENT and part.update is None and _only_sends(part.goto):
            sends += part.goto
        else:
            updates.append(part)
    return [*updates, Command(graph=Command.PARENT, goto=sends)] if sends else updates


def as_commands(key: str, parts: list[Any]) -> list[Command[Any]]:
    """One call's result, as commands to the graph that it runs in."""
    if isinstance(task := current.get(), Task) and task.run.plan.schema.is_root:
        key = ROOT
    return [part if isinstance(part, Command) else Command(update=[(key, [part])]) for part in parts]


def _only_sends(goto: Any) -> bool:
    return isinstance(goto, list) and bool(goto) and all(isinstance(target, Send) for target in goto)
