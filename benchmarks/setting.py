"""What a benchmark program is given, and what it gives back."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

Job = Callable[[], Awaitable[Any]]
"""The part that is measured. A program builds its graph and opens its database first, then returns this."""


@dataclass
class Setting:
    engine: str
    size: int
    path: Path
    """Where its database goes."""
    stack: AsyncExitStack
    """Closed after the job, outside the measurement."""
    url: str | None = None
    """A PostgreSQL database to use in place of `path`."""
    parked_bytes: int = 0
    _parked: int = 0
    _all_parked: asyncio.Event = field(default_factory=asyncio.Event)

    async def park(self) -> None:
        """Wait until `size` runs are here. The last one notes how much memory the process holds."""
        self._parked += 1
        if self._parked == self.size:
            self.parked_bytes = resident_bytes()
            self._all_parked.set()
        await self._all_parked.wait()


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


async def many(count: int, run: Callable[[int], Awaitable[Any]]) -> list[Any]:
    """The results of `count` concurrent runs."""
    return await asyncio.gather(*map(run, range(count)))
