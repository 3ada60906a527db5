"""Savers, which keep a graph's threads."""

from typing import TYPE_CHECKING

from aiograph import _lazy

if TYPE_CHECKING:
    from aiograph.checkpoint._open import open_saver
    from aiograph.checkpoint._records import RunRecord, ThreadInfo
    from aiograph.checkpoint.base import BaseCheckpointSaver
    from aiograph.checkpoint.memory import InMemorySaver, MemorySaver
    from aiograph.checkpoint.sqlite import SqliteSaver
    from aiograph.checkpoint.sqlite.aio import AsyncSqliteSaver

__all__ = [
    "AsyncSqliteSaver",
    "BaseCheckpointSaver",
    "InMemorySaver",
    "MemorySaver",
    "RunRecord",
    "SqliteSaver",
    "ThreadInfo",
    "open_saver",
]

__getattr__ = _lazy.exports(
    __name__,
    {
        "AsyncSqliteSaver": "aiograph.checkpoint.sqlite.aio",
        "BaseCheckpointSaver": "aiograph.checkpoint.base",
        "InMemorySaver": "aiograph.checkpoint.memory",
        "MemorySaver": "aiograph.checkpoint.memory",
        "RunRecord": "aiograph.checkpoint._records",
        "SqliteSaver": "aiograph.checkpoint.sqlite",
        "ThreadInfo": "aiograph.checkpoint._records",
        "open_saver": "aiograph.checkpoint._open",
    },
)
