"""Whose run made a cached result, so that a server can erase it with that caller."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextvars import ContextVar

owner: ContextVar[str] = ContextVar("aiograph_cache_owner", default="")
"""The caller that the current run is for, if a server has named one."""


class KnowsOwners(ABC):
    """A cache that keeps `owner` with each result."""

    @abstractmethod
    async def _erase(self, name: str) -> int: ...


async def erase_results(cache: object, name: str) -> int:
    """Remove the results of this owner, and count them. A cache of the program's own is left as it is."""
    return await cache._erase(name) if isinstance(cache, KnowsOwners) else 0
