"""Messages as plain dicts in OpenAI's chat format, for programs without LangChain."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from uuid import uuid4

_ROLES = {"human": "user", "ai": "assistant"}


def RemoveMessage(id: str) -> dict[str, Any]:
    """A write that makes `add_messages` delete the message with this `id`."""
    return {"role": "remove", "content": "", "id": id}


def convert(message: Any) -> dict[str, Any]:
    """`message` as a dict with a role and an id. A dict that has both is returned as it is."""
    if isinstance(message, str):
        message = {"role": "user", "content": message}
    elif isinstance(message, tuple | list) and len(message) == 2 and isinstance(message[0], str):
        message = {"role": message[0], "content": message[1]}
    role = (message.get("role") or message.get("type")) if isinstance(message, Mapping) else None
    if not isinstance(role, str):
        raise ValueError(
            f"{message!r} is not a message. Use a string, a (role, content) pair, "
            'or a dict with "role" and "content".'
        )
    role = _ROLES.get(role, role)
    if type(message) is dict and message.get("role") == role and message.get("id") is not None:
        return message
    converted = {**message, "role": role, "id": message.get("id") or str(uuid4())}
    if "role" not in message:
        del converted["type"]
    return converted


def from_client(message: Any) -> dict[str, Any]:
    """The message object of a provider's own client, as a dict."""
    fields = message.model_dump(exclude_none=True)
    return {
        "content": "",
        **{key: fields[key] for key in ("role", "content", "tool_calls", "id") if key in fields},
    }


def known_ids(messages: list[Any]) -> list[Any] | None:
    """The ids of `messages`, or None if any of them has yet to be converted."""
    try:
        ids = [message["id"] for message in messages]
        roles = {message["role"] for message in messages}
    except (KeyError, TypeError):
        return None
    return ids if all(ids) and roles.isdisjoint(_ROLES) else None


def id_of(message: dict[str, Any]) -> Any:
    return message["id"]


def is_removal(message: dict[str, Any]) -> bool:
    return bool(message["role"] == "remove")


def to_openai_format(messages: list[Any]) -> list[Any]:
    raise ValueError('format="langchain-openai" needs langchain-core. Install it, or leave format= out.')
