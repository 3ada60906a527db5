"""A saver that keeps threads until the process ends. It encodes as the others do, so it refuses the same."""

from __future__ import annotations

from typing import Unpack

from aiograph.checkpoint._memory_backend import MemoryBackend
from aiograph.checkpoint.base import BaseCheckpointSaver, SaverOptions

__all__ = ["InMemorySaver", "MemorySaver"]


class InMemorySaver(BaseCheckpointSaver):
    """For tests and notebooks. It takes the options of `BaseCheckpointSaver`."""

    def __init__(self, **options: Unpack[SaverOptions]) -> None:
        super().__init__(MemoryBackend(), **options)

    def close(self) -> None:
        """There is nothing to close: the threads stay readable."""


MemorySaver = InMemorySaver
