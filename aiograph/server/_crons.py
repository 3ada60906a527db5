"""Crons. Each is one row in the table of things that are due, so one on a thread goes with that thread."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
from cronsim import CronSim, CronSimError

from aiograph._due import Due, Item
from aiograph.server._problems import Problem

KIND = "cron"
_NEVER = 1e12
"""A row without a time could not be listed."""


class Cron(msgspec.Struct):
    cron_id: str
    owner: str
    claims: dict[str, Any] | None
    """What the auth hook said about its owner."""
    thread_id: str | None
    assistant_id: str
    request: dict[str, Any]
    """Its schedule and its runs' fields, as a client gives them."""
    created_at: float
    updated_at: float
    next_at: float | None = None

    def item(self) -> Item:
        at = _NEVER if self.next_at is None else self.next_at
        return Item(self.thread_id or "", f"{KIND}:{self.cron_id}", KIND, at, msgspec.json.encode(self))

    @staticmethod
    def of(item: Item) -> Cron:
        return msgspec.json.decode(item.payload, type=Cron)

    @property
    def metadata(self) -> dict[str, Any]:
        return self.request.get("metadata") or {}


async def all_crons(due: Due) -> list[Cron]:
    return [*map(Cron.of, await due.of_kind(KIND))]


def next_time(schedule: str, timezone: str | None, after: float) -> float | None:
    try:
        zone = UTC if timezone is None else ZoneInfo(timezone)
    except (KeyError, ValueError, OSError):
        raise Problem(422, f"timezone {timezone!r:.80} is unknown. Write one like 'Europe/Paris'.") from None
    try:
        found = next(CronSim(schedule, datetime.fromtimestamp(after, zone)), None)
    except (CronSimError, ValueError) as error:
        raise Problem(422, f"schedule: {error}. Write one like '30 9 * * MON-FRI'.") from None
    return None if found is None else found.timestamp()
