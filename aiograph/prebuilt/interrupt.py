"""A common shape for the questions and answers of an approval. They are plain dicts at run time."""

from __future__ import annotations

from typing import Any, Literal

from typing_extensions import TypedDict

__all__ = ["ActionRequest", "HumanInterrupt", "HumanInterruptConfig", "HumanResponse"]


class HumanInterruptConfig(TypedDict):
    """Which kinds of answer the person may give."""

    allow_ignore: bool
    allow_respond: bool
    allow_edit: bool
    allow_accept: bool


class ActionRequest(TypedDict):
    """What is about to be done."""

    action: str
    args: dict[str, Any]


class HumanInterrupt(TypedDict):
    """A question to pass to `interrupt()`."""

    action_request: ActionRequest
    config: HumanInterruptConfig
    description: str | None


class HumanResponse(TypedDict):
    """An answer. `args` is the text of a response, or the changed request of an edit."""

    type: Literal["accept", "ignore", "response", "edit"]
    args: str | ActionRequest | None
