"""Reach the current task from code that a node calls."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

from aiograph._context import require
from aiograph.types import RunnableConfig

if TYPE_CHECKING:
    from aiograph.store.base import BaseStore

__all__ = ["get_config", "get_idempotency_key", "get_store", "get_stream_writer", "record_usage"]


def get_config() -> RunnableConfig:
    """The call's config, with the current task's metadata."""
    return require("get_config").config


def get_store() -> BaseStore:
    """The store given to `compile(store=...)`, or `None` if there is none."""
    return cast("BaseStore", require("get_store").runtime.store)


def get_stream_writer() -> Callable[[Any], Awaitable[None]]:
    """A function that sends a chunk to the `custom` stream.

    When the consumer is far behind, it blocks in a sync node; an async node may await its result to wait.
    """
    return require("get_stream_writer").writer


def get_idempotency_key() -> str:
    """A key for the current task or tool call that is the same across retries, resumes and restarts.

    Give it to the service that performs a side effect. A rewind makes new tasks, with new keys.
    """
    return require("get_idempotency_key").idempotency_key


def record_usage(usage: Mapping[str, int | float] | None = None, /, **counts: int | float) -> None:
    """Add to the totals of the run and the thread, as in `record_usage(total_tokens=120)`."""
    counts = {**(usage or {}), **counts}
    for name, count in counts.items():
        if not isinstance(count, int | float):
            raise TypeError(f"Usage must be numbers, but {name!r} is {count!r}.")
    require("record_usage").add_usage(counts)
