"""Conversations in the state: the `add_messages` reducer and its helpers.

Messages are LangChain's classes where langchain-core is installed, and dicts in OpenAI's chat format where
it is not. LangChain is imported by the first message, not by this module.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from functools import cache, lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, Final, Literal, TypeAlias, overload
from uuid import uuid4

from typing_extensions import TypedDict

from aiograph import _context
from aiograph._marks import with_fold, with_stamp
from aiograph.graph import _plain_messages

if TYPE_CHECKING:
    RemoveMessage: Any
    MessageGraph: Any

__all__ = [
    "REMOVE_ALL_MESSAGES",
    "MessageGraph",
    "Messages",
    "MessagesState",
    "RemoveMessage",
    "add_messages",
    "close_tool_calls",
    "push_message",
]

Messages: TypeAlias = Any
"""One message or a list of them, each an object, a dict, a (role, content) pair or a string."""

REMOVE_ALL_MESSAGES: Final = "__remove_all__"
"""The id that makes a `RemoveMessage` delete everything before it."""

_UNANSWERED = "This tool call was abandoned before it returned a result. It may or may not have taken effect."


@cache
def _dialect() -> Any:
    """The module that converts and reads messages."""
    return import_module("aiograph._langchain.messages") if find_spec("langchain_core") else _plain_messages


def _listed(messages: Messages) -> list[Any]:
    if isinstance(messages, list):
        return messages
    if isinstance(messages, tuple) and not (len(messages) == 2 and isinstance(messages[0], str)):
        return list(messages)
    return [messages]


def _convert(dialect: Any, message: Any) -> Any:
    if type(message).__module__.startswith(("openai.", "anthropic.")):
        message = _plain_messages.from_client(message)
    return dialect.convert(message)


@overload
def add_messages(*, format: Literal["langchain-openai"] | None = None) -> Callable[[Any, Any], list[Any]]: ...
@overload
def add_messages(
    left: Messages, right: Messages, *, format: Literal["langchain-openai"] | None = None
) -> list[Any]: ...
def add_messages(
    left: Messages = None, right: Messages = None, *, format: Literal["langchain-openai"] | None = None
) -> Any:
    """The reducer for a conversation: it appends new messages, and replaces those whose id it has already.

    A message is a LangChain message, a dict, a `(role, content)` pair or a string. One without an id gets
    one. A `RemoveMessage` deletes the message with its id.

    Args:
        left: The messages so far.
        right: One new message, or a list of them.
        format: `"langchain-openai"` converts content blocks to OpenAI's. `add_messages(format=...)` alone
            gives a reducer that does so.

    Returns:
        A new list.

    Raises:
        ValueError: `right` is `None`, or removes an id that is not there.

    Example:
        class State(TypedDict):
            messages: Annotated[list, add_messages]

        assert len(add_messages([("user", "Hi")], [("ai", "Hello")])) == 2
    """
    if format not in (None, "langchain-openai"):
        raise ValueError(f"format must be 'langchain-openai' or None, not {format!r}.")
    if right is None:
        if left is None:
            return partial(add_messages, format=format)
        raise ValueError(
            "add_messages got None as the new messages. To add none, write [] or leave the key out."
        )
    dialect = _dialect()
    merged = [] if left is None else _listed(left).copy()
    ids = dialect.known_ids(merged)
    if ids is None:
        # Giving an old message an id in place would change the state that it came from.
        merged = [_convert(dialect, copy(m) if getattr(m, "id", "") is None else m) for m in merged]
        ids = list(map(dialect.id_of, merged))
    new = [_convert(dialect, message) for message in _listed(right)]
    new_ids = set(map(dialect.id_of, new))
    if len(new_ids) == len(new) and new_ids.isdisjoint(ids) and not any(map(dialect.is_removal, new)):
        merged += new
    else:
        merged = _edit(dialect, merged, ids, new)
    return dialect.to_openai_format(merged) if format else merged


def _add_each(messages: Messages, writes: list[Messages]) -> Any:
    """`add_messages` for all writes of a step. They go in together, or a wide step would be quadratic."""
    if len(writes) > 1 and all(write is not None for write in writes):
        dialect = _dialect()
        writes = [[_convert(dialect, message) for message in _listed(write)] for write in writes]
        together = [message for write in writes for message in write]
        if not any(map(dialect.is_removal, together)):
            writes = [together]
    for write in writes:
        messages = add_messages(messages, write)
    return messages


def stamp_ids(write: Any) -> None:
    """Give each LangChain message in `write` an id, so that streams, pauses and resumes all show the same."""
    for message in write if type(write) is list else [write]:
        if getattr(message, "id", "") is None and hasattr(message, "additional_kwargs"):
            message.id = str(uuid4())


with_stamp(with_fold(add_messages, _add_each), stamp_ids)


def _edit(dialect: Any, messages: list[Any], ids: list[Any], new: list[Any]) -> list[Any]:
    places = {id: place for place, id in enumerate(ids)}
    gone: set[Any] = set()
    unknown: list[Any] = []
    for message in new:
        id = dialect.id_of(message)
        if not dialect.is_removal(message):
            gone.discard(id)
            if id in places:
                messages[places[id]] = message
            else:
                places[id] = len(messages)
                messages.append(message)
        elif id == REMOVE_ALL_MESSAGES:
            gone.update(places)  # Removing one of these again is no mistake.
            messages, places, unknown = [], {}, []
        elif id in places or id in gone:
            gone.add(id)
        else:
            unknown.append(id)
    if unknown:
        raise ValueError(f"Attempting to delete a message with an ID that doesn't exist ({unknown[0]!r}).")
    return [message for message in messages if dialect.id_of(message) not in gone] if gone else messages


class MessagesState(TypedDict):
    """A state that holds one conversation. Subclass it to add keys."""

    messages: Annotated[list[Any], add_messages]


def push_message(message: Messages, *, state_key: str | None = "messages") -> Any:
    """Send a whole message to the `messages` stream now, and return it.

    It is also written to `state_key` when the node returns, unless that is None.
    """
    scope = _context.require("push_message")
    message = _convert(_dialect(), message)
    scope.speaker()(message)
    if state_key is not None:
        scope.push(state_key, [message])
    return message


def close_tool_calls(
    messages: Iterable[Any], content: str = _UNANSWERED, *, invalid: bool = True
) -> list[Any]:
    """`messages` with an answer to every tool call, right after the message that made the call.

    Providers refuse a conversation with an unanswered call, which an abandoned pause, a cancel or a crash
    leaves behind. Each such call gets an error that says `content`; an answer that came late is moved up.
    Pass the result to the model. To keep it, write it to the state in an `Overwrite`. With
    `invalid=False`, calls whose arguments could not be parsed are left as they are.
    """
    messages = [*messages]
    if _are_all_answered(messages, invalid):
        return messages
    turns: list[tuple[Any, dict[str, Any], list[Any]]] = []  # A message, its open calls, its answers.
    asked: dict[str, int] = {}
    for message in messages:
        fields = _fields(message)
        if (answered := fields.get("tool_call_id")) in asked:
            _, open_calls, answers = turns[asked.pop(answered)]
            del open_calls[answered]
            answers.append(message)
            continue
        open_calls = {}
        for call in (
            *(fields.get("tool_calls") or ()),
            *((invalid and fields.get("invalid_tool_calls")) or ()),
        ):
            if id := _fields(call).get("id"):
                open_calls[id], asked[id] = call, len(turns)
        turns.append((message, open_calls, []))
    closed = []
    for message, open_calls, answers in turns:
        closed += [message, *answers]
        for id, call in open_calls.items():
            answer = {"role": "tool", "content": content, "tool_call_id": id}
            if (asker := _fields(message).get("id")) is not None:
                answer["id"] = f"{asker}-closed-{id}"
            if not isinstance(message, Mapping) and hasattr(message, "invalid_tool_calls"):
                answer = _dialect().convert({**answer, "name": call["name"], "status": "error"})
            closed.append(answer)
    return closed


def _are_all_answered(messages: list[Any], invalid: bool) -> bool:
    """Whether each call's answer follows it at once. An agent asks this before every call of its model."""
    waiting: set[str | None] = set()
    for fields in map(_fields, messages):
        if waiting:
            if (answered := fields.get("tool_call_id")) is None or answered not in waiting:
                return False
            waiting.remove(answered)
        elif invalid and fields.get("invalid_tool_calls"):
            return False
        elif calls := fields.get("tool_calls"):
            waiting = {_fields(call).get("id") for call in calls}
    return not waiting


def _fields(message: Any) -> Mapping[str, Any]:
    cls: type = type(message)
    return message if _is_mapping(cls) else getattr(message, "__dict__", {})


@lru_cache(maxsize=256)
def _is_mapping(cls: type) -> bool:
    return issubclass(cls, Mapping)


def _message_graph() -> type:
    state_graph: Any = import_module("aiograph.graph.state").StateGraph

    class MessageGraph(state_graph):  # type: ignore[misc]
        """The early builder whose whole state is one list of messages."""

        def __init__(self) -> None:
            super().__init__(Annotated[list[Any], add_messages])

    return MessageGraph


def __getattr__(name: str) -> Any:
    if name not in ("RemoveMessage", "MessageGraph"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(
        name, _message_graph() if name == "MessageGraph" else _dialect().RemoveMessage
    )
