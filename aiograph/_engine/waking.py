"""Finding the threads that a deadline or an event lets go on. It holds none of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from aiograph import _clock
from aiograph._core import waits
from aiograph._engine.recorder import unanswered_in
from aiograph.checkpoint import _due
from aiograph.checkpoint._reads import Reading, ThreadRows
from aiograph.checkpoint._records import Saved
from aiograph.checkpoint._stored import StoredThreads
from aiograph.checkpoint.backend import DueRow, Rows
from aiograph.types import Wait


class Wake(NamedTuple):
    """A thread that can go on."""

    epoch: int
    """The state that it was found in. The run that wakes it does nothing if that has changed."""
    continues: bool
    """Whether its last run was cut short."""


async def ringing(threads: StoredThreads, graphs: Iterable[str | None]) -> dict[str, list[DueRow]]:
    """The alarms that are due among the threads of these graphs, by thread, the earliest first."""
    kinds = {*map(_due.wake_kind, graphs)}
    alarms: dict[str, list[DueRow]] = {}
    for row in await threads.read(lambda rows: rows.due(kinds, _clock.now())):
        alarms.setdefault(row.thread_id, []).append(row)
    return alarms


async def look(threads: StoredThreads, seen: Sequence[DueRow]) -> Wake | None:
    """Whether the thread of these alarms can go on. If not, they are set to when it may."""
    thread_id, kinds = seen[0].thread_id, {row.kind for row in seen}

    def job(rows: Rows) -> tuple[list[DueRow], Wake | list[DueRow]]:
        """It reads the alarms again, since a run may have ended meanwhile."""
        now, own = _clock.now(), (row for kind in kinds for row in rows.due_of(thread_id, kind))
        alarms = [row for row in own if row.at is not None and row.at <= now]
        return alarms, _verdict(threads, rows, alarms, now) if alarms else []

    with Reading(threads.backend.name, thread_id):
        alarms, verdict = await threads.read(job)
    if isinstance(verdict, Wake):
        return verdict
    if verdict:
        await threads.write(lambda rows: [*map(rows.swap_due, alarms, verdict)], durable=False)
    return None


def _verdict(threads: StoredThreads, rows: Rows, alarms: list[DueRow], now: float) -> Wake | list[DueRow]:
    """A `Wake`, or else the alarms as they should be. With none, they stay due."""
    thread_id, envelope = alarms[0].thread_id, threads.envelope
    if not (found := rows.threads([thread_id])):  # Its first run will find the events.
        return [row._replace(at=None) for row in alarms]
    if threads.is_held(thread := found[0]):
        return []
    kind = _due.wake_kind(thread.graph)
    if thread.graph and any(row.kind != kind for row in alarms):
        return [row._replace(kind=kind) for row in alarms]
    if thread.last_run and thread.last_run in (_due.unfinished_run(envelope, row) for row in alarms):
        return Wake(thread.epoch, True)
    saved = None if thread.status == "done" else ThreadRows(rows, envelope, thread).load("", None, (), True)
    pending = _waits_in(saved, has_failed=thread.status == "failed") if saved else []
    sent = {
        name: [row.at or 0.0 for row in _due.untaken(rows, thread_id, name, 1)]
        for name in waits.awaited(pending)
    }
    if waits.ended(pending, sent, now):
        return Wake(thread.epoch, thread.status == "running")
    deadline = waits.first_deadline(pending)
    return [row._replace(at=deadline if row.key == _due.TIMER else None) for row in alarms]


def _waits_in(saved: Saved, *, has_failed: bool) -> list[Wait[Any]]:
    """A thread with a task that failed or was cancelled waits only for somebody to resume it."""
    tasks = [task for key, task in saved.tasks.items() if "|" not in key]
    settled = sum(task.status in ("done", "interrupted") for task in tasks)
    if has_failed and settled < len(saved.checkpoint.due) + len(saved.checkpoint.sends):
        return []
    return waits.among(question for task in tasks for question in unanswered_in(task))
