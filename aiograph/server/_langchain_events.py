"""The stream mode "events": what LangChain's `astream_events` tells of a run."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from aiograph._json import encode
from aiograph._lazy import import_extra
from aiograph.server._log import EventLog
from aiograph.types import RunnableConfig


async def with_events(
    call: Callable[[RunnableConfig], Awaitable[None]], config: RunnableConfig, log: EventLog
) -> None:
    """LangChain gives its listener only to a runnable, so one stands by while `call` uses that listener."""
    runnables = import_extra("langchain_core.runnables", "langchain")
    given: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
    ended = asyncio.Event()

    async def stand_by(_: object, config: Any) -> None:
        given.set_result(config["callbacks"])
        await ended.wait()

    async def listen() -> None:
        async for event in runnables.RunnableLambda(stand_by).astream_events(None, version="v2"):
            if parents := event["parent_ids"]:  # All but those of the runnable that stands by.
                log.append(b"events", encode({**event, "parent_ids": parents[1:]}))

    listening = asyncio.create_task(listen())
    try:
        await call({**config, "callbacks": await given})
    finally:
        ended.set()
        await listening
