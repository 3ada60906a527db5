"""The clock that deadlines and events go by. Tests can move it; leases and timeouts do not use it."""

from __future__ import annotations

import time
from datetime import UTC, datetime, timedelta

shift = 0.0
"""Seconds ahead of the machine's clock. Only `aiograph.testing.Clock` sets it."""


def now() -> float:
    return time.time() + shift


def after(duration: float | timedelta, what: str) -> datetime:
    """The time that is `duration` from now. `what` names the argument for an error."""
    if isinstance(duration, bool) or not isinstance(duration, int | float | timedelta):
        raise TypeError(f"{what} takes seconds or a timedelta, such as timedelta(days=3), not {duration!r}.")
    try:
        span = duration if isinstance(duration, timedelta) else timedelta(seconds=duration)
        return datetime.fromtimestamp(now(), UTC) + span
    except (OverflowError, ValueError):
        raise ValueError(
            f"{what} must end between the years 1 and 9999, and {duration!r} does not."
        ) from None
