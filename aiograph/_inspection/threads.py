"""Where a thread stands."""

from __future__ import annotations

from typing import Any

from aiograph._facade import timestamp
from aiograph.checkpoint.base import ThreadInfo


def describe_thread(info: ThreadInfo) -> dict[str, Any]:
    return {
        "thread_id": info.thread_id,
        "status": info.status,
        "graph": info.graph,
        "created_at": timestamp(info.created_at),
        "updated_at": timestamp(info.updated_at),
        "usage": info.usage,
        "error": info.error,
        "metadata": {key: value for key, value in info.metadata.items() if not key.startswith("__")},
    }
