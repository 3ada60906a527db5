"""What one transaction does: take, check, renew and release claims, and save the rows of many runs.

Nothing here changes a session, so a failed transaction can be tried again in parts.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING

from aiograph.checkpoint import _owners, _reads
from aiograph.checkpoint._bodies import RunBody
from aiograph.checkpoint._records import new_id
from aiograph.checkpoint.backend import Backend, Batch, Rows, RunRow, ThreadRow

if TYPE_CHECKING:
    from aiograph.checkpoint._session import Session


@dataclass(slots=True)
class Work:
    """One session's share of a transaction. With no flag and no rows, it renews the claim."""

    session: Session
    claim: bool = False
    release: bool = False
    row: ThreadRow | None = None
    """The thread as it shall be, if the session changes it."""
    save: Batch | None = None
    remove: Batch | None = None
    size: int = 0
    head_id: str | None = None
    last_seq: int = 0
    run: RunBody | None = None

    repeated: bool = False
    """Whether an earlier attempt broke off, and so may have been committed."""

    # The outcome.
    held: ThreadRow | None = None
    """The thread, if the session had or got its claim."""
    head: _reads.Found | None = None
    previous: RunRow | None = None
    error: BaseException | None = field(default=None, repr=False)


def new_epoch() -> int:
    """A thread gets a new epoch whenever pieces are removed, which voids what any process has cached."""
    return int(new_id()[-12:], 16) + 1


def commit(backend: Backend, works: Sequence[Work], owner: str, lease: float) -> None:
    attempts = count()
    backend.attempt(lambda: _commit(backend, works, owner, lease, next(attempts) > 0))


def _commit(backend: Backend, works: Sequence[Work], owner: str, lease: float, again: bool) -> None:
    with backend.write(any(work.row or work.remove for work in works)) as rows:
        threads = {row.thread_id: row for row in rows.threads([work.session.thread_id for work in works])}
        if len(threads) < len(works) and (
            new := [w.session.thread_id for w in works if w.claim and w.session.thread_id not in threads]
        ):
            rows.add_threads(new)
            threads.update((row.thread_id, row) for row in rows.threads(new))
        expires_at = time.time() + lease
        save = Batch([], [], [], [], [])
        for work in works:
            row = threads.get(work.session.thread_id)
            work.held = None
            work.repeated = work.repeated or again
            if work.repeated and work.release and _was_applied(rows, work, row):
                work.held = work.row or work.session.row
            elif row is None:
                continue
            elif work.claim:
                # This saver lets one session at a thread at a time, so a claim of its own is a leftover.
                if row.claim is None or row.claim.startswith(owner) or not _owners.is_held(row):
                    work.held = row = _take(rows, work, row, expires_at)
                    save.threads.append(row)
            elif row.claim == work.session.token:  # The fence: a session that lost its claim writes nothing.
                work.held = row = work.row or row
                if work.remove is not None:
                    rows.remove(work.remove)
                    if work.remove.threads:
                        continue
                if work.save is not None:
                    save.extend(work.save)
                if not work.release:
                    save.threads.append(ThreadRow(*row[:10], row.claim, expires_at, row.body))
                elif row.status is None:
                    rows.remove(Batch(threads=[row]))
                else:
                    save.threads.append(ThreadRow(*row[:10], None, 0.0, row.body))
        rows.save(save)


def _was_applied(rows: Rows, work: Work, row: ThreadRow | None) -> bool:
    """Whether a release that broke off was committed. Others may have written the thread since.

    Only a release has to ask: under a claim that is still held, saving the same rows again changes nothing.
    """
    held = work.session.row
    if row is not None and row.claim == work.session.token:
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
    session = work.session
    if row.last_seq:
        work.head = _reads.find(rows, row.thread, "", None)
    if row.last_run and session.request_key is not None:
        work.previous = rows.keyed_run(row.thread, session.request_key)
    return ThreadRow(*row[:9], row.epoch or new_epoch(), session.token, expires_at, row.body)
