"""A handoff: a subgraph ends with commands to its parent, which gets those and not the subgraph's state.

A tool that hands off passes on the conversation as it was before its step. The results of the tools that ran
beside it are not in that, and a model refuses a conversation in which a call has no result.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from aiograph._core.copies import apart
from aiograph._core.position import Outcome, Position, Write
from aiograph._core.schema import Values
from aiograph._core.step import Rejected, reduce, with_finished_work
from aiograph._core.updates import command_writes
from aiograph._core.wiring import Wiring
from aiograph.types import Command


def left_behind(
    child: Wiring, stopped: Position, parent: Wiring, values: Values, commands: Sequence[Command[Any]]
) -> list[Command[Any]]:
    """A command with the writes of each task of `stopped` that answers a call which the parent has open.

    `values` is the parent's state before `commands`. It gets only the keys that the two graphs share.
    """
    reducers, output = parent.schema.reducers, child.output_keys
    shared = parent.schema.writable.intersection([output] if isinstance(output, str) else output)
    tasks = [[write for write in each.writes or () if write[0] in shared] for _, each in stopped.finished()]
    chats = {key for writes in tasks for key, value in writes if key in reducers and _answered(value)}
    if not chats:
        return []
    handed = [write for each in commands for write in command_writes(parent, each, "") if write[0] in chats]
    try:
        after = reduce(parent.schema, values, [(parent.entry.due, Outcome(writes=handed))], apart)[0]
    except Rejected:  # The parent's barrier reports it.
        return []
    calls = {id for key in chats for id in _called(after.get(key)) - _answered(after.get(key))}
    final = with_finished_work(child.schema, stopped)
    taken: list[Write] = []
    for writes in tasks:
        if any(key in chats and _answered(value) & calls for key, value in writes):
            for key, value in writes:
                if key in chats and _answered(value):
                    value = [each for each in _listed(value) if _answered(each) <= calls]
                taken.append((key, value if key in reducers else final[key]))
    return [Command(update=taken)] if taken else []


def _listed(messages: Any) -> Collection[Any]:
    return messages if isinstance(messages, list) else [messages]


def _field(message: Any, name: str) -> Any:
    return message.get(name) if isinstance(message, Mapping) else getattr(message, name, None)


def _called(messages: Any) -> set[str]:
    return {_field(call, "id") for each in _listed(messages) for call in _field(each, "tool_calls") or ()}


def _answered(messages: Any) -> set[str]:
    return {id for each in _listed(messages) if isinstance(id := _field(each, "tool_call_id"), str)}
