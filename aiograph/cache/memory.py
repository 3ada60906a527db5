"""A cache that lasts as long as the process."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from aiograph.cache._owners import KnowsOwners, owner
from aiograph.cache.base import BaseCache, FullKey, Namespace, ValueT

__all__ = ["InMemoryCache"]


class InMemoryCache(BaseCache[ValueT], KnowsOwners):
    """A cache in memory. Values are kept encoded, so no run can change what another one gets.

    Args:
        serde: Encodes values in place of the savers' codec, through `dumps_typed` and `loads_typed`.

    Example:
        graph = builder.add_node(summarize, cache_policy=CachePolicy()).compile(cache=InMemoryCache())
    """

    _now = staticmethod(time.monotonic)

    def __init__(self, *, serde: Any = None) -> None:
        super().__init__(serde=serde)
        self._entries: dict[FullKey, tuple[Any, float, str]] = {}
        """The encoded value, when it expires, and its owner."""
        self._lock = threading.Lock()
        self._sweep_size = 64

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        now = self._now()
        found = ((key, self._entries.get(key)) for key in keys)
        return {key: self.serde.loads_typed(entry[0]) for key, entry in found if entry and entry[1] > now}

    def set(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        now = self._now()
        new = {
            key: (self.serde.dumps_typed(value), math.inf if ttl is None else now + ttl, owner.get())
            for key, (value, ttl) in pairs.items()
        }
        with self._lock:
            self._entries.update(new)
            if len(self._entries) > self._sweep_size:  # Each time that it doubles.
                self._entries = {key: entry for key, entry in self._entries.items() if entry[1] > now}
                self._sweep_size = max(64, 2 * len(self._entries))

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        doomed = {tuple(namespace) for namespace in namespaces or ()}
        with self._lock:
            kept = () if namespaces is None else self._entries.items()
            self._entries = {key: entry for key, entry in kept if key[0] not in doomed}

    async def _erase(self, name: str) -> int:
        with self._lock:
            before = len(self._entries)
            self._entries = {key: entry for key, entry in self._entries.items() if entry[2] != name}
            return before - len(self._entries)

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        return self.get(keys)

    async def aset(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        self.set(pairs)
