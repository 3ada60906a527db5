"""Crons. Each is a row in the table of things that are due, so one on a thread goes with that thread.

Labels beside that row find it by its id, its owner or its assistant.
"""

from __future__ import annotations

from datetime import UTC, datetime
from hashlib import blake2b
from typing import Any, Literal, get_args
from zoneinfo import ZoneInfo

import msgspec
from cronsim import CronSim, CronSimError

from aiograph._due import Due, Item
from aiograph.server._problems import Problem

KIND = "cron"
_NEVER = 1e12
"""A row without a time could not be listed."""
_Label = Literal["cron_id", "owner", "assistant_id"]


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


def _kind(label: _Label, value: str) -> str:
    """A digest, since a request may name any text."""
    return f"{KIND}:{label}:{blake2b(ascii(value).encode(), digest_size=16).hexdigest()}"


def is_label(kind: str) -> bool:
    return kind.startswith(f"{KIND}:")


def _items(cron: Cron) -> list[Item]:
    item = cron.item()
    return [item, *(item.label(name, _kind(name, getattr(cron, name))) for name in get_args(_Label))]


async def put_cron(due: Due, cron: Cron) -> None:
    await due.put(*_items(cron))


async def remove_cron(due: Due, cron: Cron) -> None:
    await due.remove(cron.thread_id or "", *(item.key for item in _items(cron)))


async def crons_with(due: Due, label: _Label, value: str) -> list[Cron]:
    return [*map(Cron.of, await due.labelled(_kind(label, value)))]


async def crons_among(
    due: Due, owner: str | None, thread_id: str | None, assistant_id: str | None
) -> list[Cron]:
    """It reads by the one of these that is likely to have the fewest crons, and leaves the rest unchecked."""
    if thread_id is not None:
        return [*map(Cron.of, await due.of_thread(thread_id, KIND))] if thread_id.isprintable() else []
    if owner:
        return await crons_with(due, "owner", owner)
    if assistant_id is not None:
        return await crons_with(due, "assistant_id", assistant_id)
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
