"""Messages as LangChain's classes: the counterpart of `graph._plain_messages`."""

from __future__ import annotations

from operator import attrgetter
from typing import Any
from uuid import uuid4

from langchain_core.messages import (
    BaseMessage,
    BaseMessageChunk,
    RemoveMessage,
    convert_to_messages,
    convert_to_openai_messages,
    message_chunk_to_message,
)

__all__ = ["RemoveMessage", "convert", "id_of", "is_removal", "known_ids", "to_openai_format"]

id_of = attrgetter("id")
_whole: set[type] = set()  # The classes of whole messages met so far. Pydantic's isinstance is slow.


def convert(message: Any) -> Any:
    """`message` as a whole message with an id. A message object that lacks one is given it in place."""
    if type(message) not in _whole:
        if not isinstance(message, BaseMessage):
            [message] = convert_to_messages([message])
            if message.type == "ai" and (bad := message.additional_kwargs.pop("invalid_tool_calls", None)):
                message.invalid_tool_calls = bad
        if isinstance(message, BaseMessageChunk):
            message = message_chunk_to_message(message)
        _whole.add(type(message))
    if message.id is None:
        message.id = str(uuid4())
    return message


def known_ids(messages: list[Any]) -> list[Any] | None:
    """The ids of `messages`, or None if any of them has yet to be converted."""
    if not _whole.issuperset(map(type, messages)):
        return None
    ids = [*map(id_of, messages)]
    return ids if all(ids) else None


def is_removal(message: BaseMessage) -> bool:
    return message.type == "remove"


def to_openai_format(messages: list[Any]) -> list[Any]:
    """`messages` with content blocks as OpenAI takes them. One message may become several."""
    result = []
    for message in messages:
        parts = convert_to_messages(convert_to_openai_messages([message]))
        for index, part in enumerate(parts):
            part.id = f"{message.id}-{index}" if index else message.id
        result += parts
    return result
