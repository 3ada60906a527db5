"""How fast a `Limit` lets calls start after its provider has said "too many"."""

from __future__ import annotations

from collections import deque
from contextlib import suppress

_MEMORY = 10.0
"""The seconds of accepted calls from which the provider's rate is judged."""
_RECOVERY = 8.0
"""The pace doubles in this many seconds, and ever faster after that. After four times as long it is free."""
_LONGEST_PAUSE = 60.0
_CATCH_UP = 0.05
"""An alarm that is late by up to this many seconds costs no throughput."""


class Pace:
    """Its methods are called under the limit's lock."""

    def __init__(self) -> None:
        self._accepted: deque[float] = deque(maxlen=1024)
        """When the latest calls began, except those that were refused."""
        self._slowed: tuple[float, float] | None = None
        """Since when it is recovering, and from how many calls a second."""
        self._next = 0.0

    def rate(self, now: float) -> float | None:
        """The calls that may start in a second, or `None` for any number."""
        if self._slowed is None:
            return None
        since, rate = self._slowed
        age = max(now - since, 0.0) * min(rate, 1.0) / _RECOVERY
        return None if age > 4 else rate * 2 ** (age * age)

    def blocked_until(self, now: float) -> float | None:
        return self._next if now < self._next else None

    def started(self, now: float) -> None:
        self._accepted.append(now)
        if (rate := self.rate(now)) is not None:
            self._next = max(self._next, now - _CATCH_UP) + 1 / rate

    def refused(self, started_at: float, pause: float, now: float) -> bool:
        """Slow down to a little under what the provider has been taking. True if it has taken any."""
        with suppress(ValueError):
            self._accepted.remove(started_at)
        recent = [at for at in self._accepted if at > now - _MEMORY]
        rate = 0.8 * len(recent) / max(now - recent[0], 1.0) if recent else 1.0
        if rate < 1:  # Few calls say little about the provider, so from here it slows down bit by bit.
            rate = max(rate, min(0.7 * (self.rate(now) or 2.0), 1.0))
        self._next = max(self._next, now + min(pause, _LONGEST_PAUSE))
        self._slowed = max(now, self._next), rate
        return bool(recent)
