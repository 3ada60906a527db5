"""A saver that keeps threads until the process ends. It encodes as the others do, so it refuses the same."""

from __future__ import annotations

from typing import Unpack

from aiograph.checkpoint._memory_backend import MemoryBackend
from aiograph.checkpoint.base import BaseCheckpointSaver, SaverOptions

__all__ = ["InMemorySaver", "MemorySaver"]


class InMemorySaver(BaseCheckpointSaver):
    """A saver that keeps threads until the process ends, for tests and notebooks.

    Args:
        cipher: Encrypts all that is stored except ids, names, statuses and a thread's times.
        listed_keys: The keys of a call's `configurable` to store as metadata.
        busy_timeout: The most seconds that a call waits for a thread that another run holds.
        lease: A process that stalls for this many seconds can lose its threads to another.
        read_only: Only read. Any change raises `StorageError`.
        in_place: `"store"` looks for values that were changed in place, and stores them. `"never"` promises
            that there are none, which saves looking. `"check"` raises where that promise would be broken.

    Example:
        graph = builder.compile(InMemorySaver())
    """

    def __init__(self, **options: Unpack[SaverOptions]) -> None:
        super().__init__(MemoryBackend(), **options)

    def close(self) -> None:
        """There is nothing to close: the threads stay readable."""


MemorySaver = InMemorySaver
