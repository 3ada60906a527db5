"""Hearing the chat models that nodes call: their usage always, and their tokens when a stream wants them.

A context variable, which LangChain reads each time that it sets up callbacks, adds the listener for usage.
So that one is there even when a node gives its model callbacks of its own. The listener for tokens does
both jobs, so that LangChain calls one handler for each token.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler

from aiograph._context import current
from aiograph._engine.run import Observer, Task
from aiograph.constants import TAG_NOSTREAM

_T = TypeVar("_T")
_COUNTED = ("input_tokens", "output_tokens", "total_tokens")


class UsageListener(BaseCallbackHandler):
    """Runs in the context of the model's caller, which has the current task."""

    run_inline = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True
    ignore_llm = False

    def on_chat_model_start(self, serialized: Any, messages: Any, **kwargs: Any) -> None:
        """Without this, LangChain would render the whole conversation as text for `on_llm_start`."""

    def on_llm_new_token(self, token: Any, **kwargs: Any) -> None:
        _show_progress()

    def on_llm_end(self, response: Any, **kwargs: Any) -> None:
        _count(response)

    def on_llm_error(self, error: BaseException, *, response: Any = None, **kwargs: Any) -> None:
        if response is not None:  # What a broken stream had produced was paid for.
            _count(response)


def _show_progress() -> None:
    if isinstance(task := current.get(), Task) and task.attempt.on_progress is not None:
        task.attempt.on_progress()


def _count(response: Any) -> None:
    if (task := current.get()) is None:
        return
    for candidates in response.generations:
        # The candidates of one request each carry the usage of the whole request.
        message = getattr(candidates[0], "message", None) if candidates else None
        if usage := getattr(message, "usage_metadata", None):
            task.add_usage({key: usage[key] for key in _COUNTED if key in usage})


@dataclass(slots=True)
class _Call:
    speak: Callable[[Any], object]
    streamed: bool = False


class TokenListener(UsageListener, Observer):
    """Sends tokens to the `messages` stream, or the whole message of a model that does not stream."""

    follows_input = False

    def __init__(self) -> None:
        self._calls: dict[UUID, _Call] = {}
        self._tasks: dict[str, Task] = {}
        """By namespace, for a model that a node calls on a thread of its own and gives its config."""

    def task_started(self, task: Task) -> None:
        if not task.node.hidden:
            self._tasks[task.shown(task.ns)] = task

    def task_finished(self, task: Task) -> None:
        if not task.node.hidden:
            self._tasks.pop(task.shown(task.ns), None)

    # These two tell LangChain to use a model's streaming API, even under `invoke`.

    def tap_output_aiter(self, run_id: UUID, output: _T) -> _T:
        return output

    def tap_output_iter(self, run_id: UUID, output: _T) -> _T:
        return output

    def on_chat_model_start(self, serialized: Any, messages: Any, **kwargs: Any) -> None:
        metadata = kwargs.get("metadata") or {}
        task = current.get() or self._tasks.get(metadata.get("langgraph_checkpoint_ns", ""))
        tags = [tag for tag in kwargs.get("tags") or () if not tag.startswith("seq:step:")]
        if task is not None and TAG_NOSTREAM not in tags:
            self._calls[kwargs["run_id"]] = _Call(
                task.speaker({**metadata, "tags": tags} if tags else metadata)
            )

    def on_llm_new_token(self, token: Any, **kwargs: Any) -> None:
        _show_progress()
        call, message = self._calls.get(kwargs["run_id"]), getattr(kwargs.get("chunk"), "message", None)
        if call is not None and message is not None:
            call.streamed = True
            call.speak(message)

    def on_llm_end(self, response: Any, **kwargs: Any) -> None:
        super().on_llm_end(response)
        call = self._calls.pop(kwargs["run_id"], None)
        if call is not None and not call.streamed and response.generations and response.generations[0]:
            call.speak(response.generations[0][0].message)

    def on_llm_error(self, error: BaseException, *, response: Any = None, **kwargs: Any) -> None:
        super().on_llm_error(error, response=response)
        self._calls.pop(kwargs["run_id"], None)


USAGE = UsageListener()
listener: ContextVar[BaseCallbackHandler | None] = ContextVar("aiograph_model_listener", default=None)
