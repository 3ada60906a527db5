"""Token streams and usage for nodes that call the OpenAI or Anthropic client directly.

`relay` and `arelay` read a response into the run. `to_openai` and `to_anthropic` turn the state's messages
into a request. Neither client is imported here.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from typing import Any

from aiograph import _context
from aiograph.llm._replies import Reply
from aiograph.llm._requests import to_anthropic, to_openai

__all__ = ["arelay", "relay", "to_anthropic", "to_openai"]

_Speak = Callable[[Any], Awaitable[None]]


def relay(response: Any) -> dict[str, Any]:
    """Send a response's text to the `messages` stream as it arrives, count its usage, and return the message.

    `response` is what `chat.completions.create` or `messages.create` returned, with or without `stream=True`,
    or what their `stream` returned. The message is a dict in OpenAI's chat format, ready for `add_messages`.
    A tool call that is not whole is in its `invalid_tool_calls`. A stream that ends before the model has
    finished raises `ConnectionError`.
    """
    if inspect.isawaitable(response) or hasattr(response, "__aenter__"):
        raise TypeError("This response is from an async client. Use `await arelay(...)`.")
    reply, speak = Reply(), _speaker()
    with ExitStack() as stack:
        stack.callback(_count, reply)  # A stream that breaks off has been paid for too.
        if hasattr(response, "__enter__"):
            response = stack.enter_context(response)
        for event in [response] if hasattr(response, "model_dump") else response:
            _forward(reply, event, speak)
    return reply.message()


async def arelay(response: Any) -> dict[str, Any]:
    """The async twin of `relay`. It waits for a slow consumer, and closes the response if it is cancelled."""
    if inspect.isawaitable(response):
        response = await response
    if not any(hasattr(response, name) for name in ("__aenter__", "__aiter__", "model_dump")):
        raise TypeError(
            "This response is from a sync client. Use relay(...) in a sync node, or an async client."
        )
    if hasattr(response, "model_dump"):
        return relay(response)
    reply, speak = Reply(), _speaker()
    async with AsyncExitStack() as stack:
        stack.callback(_count, reply)
        if hasattr(response, "__aenter__"):
            response = await stack.enter_async_context(response)
        async for event in response:
            if (sent := _forward(reply, event, speak)) is not None:
                await sent
    return reply.message()


def _speaker() -> _Speak | None:
    scope = _context.current.get()
    return None if scope is None else scope.speaker()


def _forward(reply: Reply, event: Any, speak: _Speak | None) -> Awaitable[None] | None:
    text = reply.add(event)
    return speak({"role": "assistant", "content": text, "id": reply.id}) if text and speak else None


def _count(reply: Reply) -> None:
    if (scope := _context.current.get()) is not None and (usage := reply.usage()):
        scope.add_usage(usage)
