"""The model of the examples: any OpenAI-compatible endpoint.

Set MODEL and OPENAI_API_KEY, and OPENAI_BASE_URL for a provider other than OpenAI.
"""

import os
import sys
from functools import cache
from typing import Any

from openai import AsyncOpenAI

from aiograph.llm import arelay, to_openai


def model_name() -> str:
    if missing := [name for name in ("MODEL", "OPENAI_API_KEY") if not os.environ.get(name)]:
        sys.exit(f"Set {' and '.join(missing)}, and OPENAI_BASE_URL for a provider other than OpenAI.")
    return os.environ["MODEL"]


@cache
def _client() -> AsyncOpenAI:
    return AsyncOpenAI(max_retries=0)  # Nodes retry, through their RetryPolicy.


async def chat(messages: list[Any], max_tokens: int = 500) -> dict[str, Any]:
    """The model's reply. Its tokens reach the `messages` stream, and its usage the thread's totals."""
    request: Any = {"model": model_name(), "messages": to_openai(messages), "max_tokens": max_tokens}
    return await arelay(
        _client().chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    )


async def ask(instructions: str, text: str, max_tokens: int = 500) -> str:
    reply = await chat(
        [{"role": "system", "content": instructions}, {"role": "user", "content": text}], max_tokens
    )
    return str(reply["content"] or "")
