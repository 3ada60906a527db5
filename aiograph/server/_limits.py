"""The bounds that a server keeps to."""

from __future__ import annotations

from dataclasses import dataclass, fields


@dataclass(frozen=True, kw_only=True, slots=True)
class Limits:
    """How much a server takes, keeps and waits for. Every value is greater than 0."""

    body_bytes: int = 4 * 2**20
    """A larger request gets a 413."""
    nesting: int = 64
    """JSON with more levels gets a 422."""
    queued_runs: int = 16
    """A thread with this many runs waiting behind its current one answers 429."""
    active_runs: int = 10_000
    """A process with this many unfinished runs answers 429."""
    buffered_events: int = 10_000
    """How many of a run's latest events a client can ask for again."""
    buffered_bytes: int = 8 * 2**20
    """How large those events may be together. The latest one is always kept."""
    keep_seconds: float = 600.0
    """How long a run's events outlast it. A run without a thread is forgotten with them."""
    stall_seconds: float = 30.0
    """How long a run with a full buffer waits for a connected client before it leaves that client behind."""
    keepalive_seconds: float = 15.0
    """The time between keep-alives on an open response."""
    drain_seconds: float = 25.0
    """How long a shutdown waits for a step to end. After that the step is cancelled, to run again later."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, int | float) or not value > 0:
                raise ValueError(f"The limit {field.name} must be a number greater than 0, not {value!r}.")
