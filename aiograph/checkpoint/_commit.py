"""What one transaction does: take, check, renew and release claims, and save the rows of many runs.

Nothing here changes a claim, so a failed transaction can be tried again in parts.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from aiograph.checkpoint import _owners, _reads
from aiograph.checkpoint._bodies import RunBody
from aiograph.checkpoint._records import new_id
from aiograph.checkpoint.backend import Backend, Batch, Rows, RunRow, ThreadRow

if TYPE_CHECKING:
    from aiograph.checkpoint._claim import Claim


class Work(Struct, eq=False):
    """One claim's share of a transaction. With no flag and no rows, it renews the claim."""

    claim: Claim
    release: bool = False
    save: Batch | None = None
    size: int = 0
    head_id: str | None = None
    asks: bool = False
    """Whether the claim is yet to be granted."""
    row: ThreadRow | None = None
    """The thread as it shall be, if that changes."""
    remove: Batch | None = None
    run: RunBody | None = None
    tried: bool = False
    """Whether an earlier attempt broke off, and so may have been committed."""

    # The outcome.
    held: ThreadRow | None = None
    """The thread, if the claim holds."""
    head: _reads.Found | None = None
    previous: RunRow | None = None
    error: BaseException | None = None


def new_epoch() -> int:
    """A thread gets one when a run or an upkeep has changed it. It is random, so a restore repeats none."""
    return int(new_id()[-12:], 16) + 1


def commit(backend: Backend, works: Sequence[Work], owner: str, lease: float) -> None:
    thread_ids, durable, needs_rows = [], False, False
    for work in works:
        thread_ids.append(work.claim.thread_id)
        if work.save is not None or work.row is not None or work.remove is not None:
            durable = True
        # A grant, a renewal and a bare release build on the stored row, and a repeated release checks it.
        if work.save is None or (work.release and (work.row is None or work.tried)):
            needs_rows = True
    with backend.write(durable) as rows:
        threads = (_stored_threads if needs_rows else _held_threads)(rows, works, thread_ids)
        saves, changed = [], []
        for work in works:
            row = threads.get(work.claim.thread_id)
            tried, work.tried, work.held = work.tried, True, None
            if tried and work.release and _was_applied(rows, work, row):
                work.held = work.row or work.claim.row
            elif row is None:
                continue
            elif work.asks:
                # This saver lets one claim at a thread at a time, so one of its own is a leftover.
                if row.claim is None or row.claim.startswith(owner) or not _owners.is_held(row):
                    work.held = row = _take(rows, work, row, time.time() + lease)
                    changed.append(row)
            elif work.claim.holds(
                row.claim, work.claim.commits
            ):  # The fence: a claim that was lost writes nothing.
                work.held = row = work.row or row
                if work.remove is not None:
                    rows.remove(work.remove)
                    if work.remove.threads:
                        continue
                if work.save is not None:
                    saves.append(work.save)
                if not work.release:
                    changed.append(_claimed(row, row.claim, time.time() + lease))
                elif row.status is None:
                    rows.remove(Batch(threads=[row]))
                else:
                    changed.append(_claimed(row, None, 0.0))
        rows.save(saves[0] if len(saves) == 1 and not changed else _together(changed, saves))


def _together(threads: list[ThreadRow], saves: list[Batch]) -> Batch:
    batch = Batch(threads)
    for save in saves:
        batch.extend(save)
    return batch


def _held_threads(rows: Rows, works: Sequence[Work], thread_ids: list[str]) -> dict[str, ThreadRow]:
    """A run that saves rows knows its thread's row, and only has to ask if it still holds."""
    claims, threads = rows.claims(thread_ids), {}
    for work in works:
        claim = work.claim
        if claim.row is not None and claim.holds(claims.get(claim.thread_id), claim.commits):
            threads[claim.thread_id] = claim.row
    return threads


def _stored_threads(rows: Rows, works: Sequence[Work], thread_ids: list[str]) -> dict[str, ThreadRow]:
    threads = {row.thread_id: row for row in rows.threads(thread_ids)}
    if len(threads) < len(works) and (
        new := [w.claim.thread_id for w in works if w.asks and w.claim.thread_id not in threads]
    ):
        rows.add_threads(new)
        threads.update((row.thread_id, row) for row in rows.threads(new))
    return threads


def _claimed(row: ThreadRow, token: str | None, expires_at: float) -> ThreadRow:
    return tuple.__new__(ThreadRow, (*row[:10], token, expires_at, row.body))  # Quicker than `_replace`.


def _was_applied(rows: Rows, work: Work, row: ThreadRow | None) -> bool:
    """Whether a release that broke off was committed. Others may have written the thread since.

    Only a release has to ask: under a claim that is still held, saving the same rows again changes nothing.
    """
    held = work.claim.row
    if row is not None and work.claim.holds(row.claim, 0):
        return False
    if work.remove is not None and work.remove.threads:
        return row is None or held is None or row.thread != held.thread
    if work.row is None:
        return True
    if row is None:
        return False
    if work.run is None:  # Upkeep, which gives the thread a new epoch.
        return row.epoch == work.row.epoch
    return work.save is not None and rows.runs(row.thread, [work.row.last_run]) == work.save.runs[-1:]


def _take(rows: Rows, work: Work, row: ThreadRow, expires_at: float) -> ThreadRow:
    claim = work.claim
    if row.last_seq:
        work.head = claim.known_head(row) or _reads.find(rows, row.thread, "", None)
    if row.last_run and claim.request_key is not None:
        work.previous = rows.keyed_run(row.thread, claim.request_key)
    return _claimed(row if row.epoch else row._replace(epoch=new_epoch()), claim.token, expires_at)
