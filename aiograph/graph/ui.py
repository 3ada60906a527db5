"""Components that a node asks a front end to show, kept in the state and sent on the `custom` stream."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias
from uuid import uuid4

from typing_extensions import TypedDict

from aiograph._context import require

__all__ = [
    "AnyUIMessage",
    "RemoveUIMessage",
    "UIMessage",
    "delete_ui_message",
    "push_ui_message",
    "ui_message_reducer",
]


class UIMessage(TypedDict):
    """Show the component `name` with `props`."""

    type: Literal["ui"]
    id: str
    name: str
    props: dict[str, Any]
    metadata: dict[str, Any]


class RemoveUIMessage(TypedDict):
    """Take the component with this id away."""

    type: Literal["remove-ui"]
    id: str


AnyUIMessage: TypeAlias = UIMessage | RemoveUIMessage


def push_ui_message(
    name: str,
    props: dict[str, Any],
    *,
    id: str | None = None,
    metadata: dict[str, Any] | None = None,
    message: Any = None,
    state_key: str | None = "ui",
    merge: bool = False,
) -> UIMessage:
    """Stream a component now, and write it to `state_key` when the node returns.

    It replaces the one with the same `id`, or with `merge` adds to its props. `message` is the chat message
    that it belongs to.
    """
    config = require("push_ui_message").config
    about = {"merge": merge, "run_id": config.get("run_id"), "tags": config.get("tags"), "name": None}
    about.update(metadata or {})
    if message is not None:
        about["message_id"] = message["id"] if isinstance(message, dict) else message.id
    component = UIMessage(type="ui", id=id or str(uuid4()), name=name, props=props, metadata=about)
    _send("push_ui_message", component, state_key)
    return component


def delete_ui_message(id: str, *, state_key: str = "ui") -> RemoveUIMessage:
    """Stream the removal of a component now, and write it to `state_key` when the node returns."""
    removal = RemoveUIMessage(type="remove-ui", id=id)
    _send("delete_ui_message", removal, state_key)
    return removal


def _send(caller: str, event: AnyUIMessage, key: str | None) -> None:
    task = require(caller)
    task.writer(event)
    if key is not None:
        task.push(key, event)


def ui_message_reducer(
    left: list[AnyUIMessage] | AnyUIMessage, right: list[AnyUIMessage] | AnyUIMessage
) -> list[AnyUIMessage]:
    """The reducer for a list of components: it appends, replaces, merges and removes them by id."""
    shown: dict[str, Any] = {each["id"]: each for each in (left if isinstance(left, list) else [left])}
    for event in right if isinstance(right, list) else [right]:
        id = event["id"]
        if event["type"] == "remove-ui":
            if shown.pop(id, None) is None:
                raise ValueError(f"There is no UI message with the id {id!r} to remove.")
        elif id in shown and event.get("metadata", {}).get("merge"):
            shown[id] = {**event, "props": {**shown[id]["props"], **event["props"]}}
        else:
            shown[id] = event
    return [*shown.values()]
