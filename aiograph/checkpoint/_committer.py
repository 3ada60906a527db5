"""Group commit. One daemon thread commits whatever has come in since its last commit, so a lone run waits
for no timer and many runs share one sync to disk. It also renews this process's leases.

Only a commit that nobody waits for is put off, until `_REST_SECONDS` after the one before. Otherwise a run
of quick steps would have every other commit carry a single checkpoint.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Literal

from aiograph._waits import Signal
from aiograph.checkpoint import _owners
from aiograph.checkpoint._codec.pieces import Pieces
from aiograph.checkpoint._lease import Lease, Work, new_epoch
from aiograph.checkpoint._reads import ThreadRows
from aiograph.checkpoint._recent import Known
from aiograph.checkpoint.backend import Backend, Batch, Rows, ThreadRow, UnavailableError

MAX_AHEAD = 32
MAX_TASKS_AHEAD = 256
MAX_BACKLOG = 32 * 2**20
_IDLE_SECONDS = 2.0
_REST_SECONDS = 0.005
_Works = list[tuple[Lease, Work]]


class Committer:
    """Thread-safe. Every change to a `Lease` is made here."""

    def __init__(self, backend: Backend, seconds: float) -> None:
        self.owner = _owners.new_owner()
        self.lock = threading.Lock()
        """Guards the queue and the leases. Never held over I/O."""
        self.committing = threading.Lock()
        self._backend = backend
        self._seconds = 1e9 if backend.in_memory else seconds
        self._holders: set[Lease] = set()
        self._backlog = 0
        """Bytes that wait for the disk."""
        self._queue: dict[Lease, None] = {}
        self._awaited = False
        self._next = Signal()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread: Literal["stopped", "working", "resting", "idle"] = "stopped"

    def add(self, lease: Lease, batch: Batch, size: int) -> None:
        """With `lock` held: queue rows of about `size` bytes. They go with the lease's next commit."""
        if lease.state == "held" or lease.state == "waiting":
            if (work := lease.queued) is None or work.save is None:
                lease.queued = Work("save", batch, size=size)
            else:
                work.save.extend(batch)
                work.size += size
            self._backlog += size

    def discard(self, lease: Lease, error: BaseException) -> None:
        """Break a lease, so that what it has queued is never stored."""
        with self.lock:
            if not lease.is_closed:
                self._backlog -= lease.queued.size if lease.queued else 0
                lease.fail(error)

    def is_behind(self, lease: Lease) -> bool:
        """Whether so much waits for the disk that the lease's run must wait too."""
        checkpoints = tasks = 0
        for work in (lease.queued, lease.in_flight):
            if work is not None and work.save is not None:
                checkpoints += len(work.save.checkpoints)
                tasks += len(work.save.tasks)
        crowded = self._backlog > MAX_BACKLOG and checkpoints + tasks > 0
        return crowded or checkpoints >= MAX_AHEAD or tasks >= MAX_TASKS_AHEAD or lease.error is not None

    def release(self, lease: Lease, last: Work | None = None) -> Lease:
        """Commit what is left, or an upkeep's `last` changes, and give the thread back."""
        with self.lock:
            if lease.is_closed:
                return lease
            if lease.state == "waiting" and lease.queued is not None:
                self._backlog, lease.queued = self._backlog - lease.queued.size, None
            lease.queued = lease.queued or (last if lease.state == "held" else None)
            lease.move("closed")
            lease.signal, self._queue[lease], self._awaited = self._next, None, True
        self._wake()
        return lease

    def submit(self, lease: Lease, awaited: bool = True) -> Lease:
        """Have the next commit ask for a waiting lease's thread, or store a held one's rows."""
        with self.lock:
            if lease.state != "waiting" and (lease.state != "held" or lease.queued is None):
                return lease
            lease.signal, self._queue[lease] = self._next, None
            self._awaited |= awaited
        self._wake()
        return lease

    def _wake(self) -> None:
        if not self._backend.in_memory:
            if self._thread == "working" or (self._thread == "resting" and not self._awaited):
                return
            with self.lock, suppress(RuntimeError):  # No thread starts while the interpreter exits.
                if self._thread == "stopped":
                    threading.Thread(target=self._run, name="aiograph-committer", daemon=True).start()
                else:
                    self._bell.put(None)
                self._thread = "working"
                return
        self.drain()

    def _run(self) -> None:
        period, rung = self._seconds / 3, True
        renew_at = time.monotonic() + period
        while True:
            worked = self.drain()
            if (left := renew_at - time.monotonic()) <= 0:
                self._renew()
                renew_at, left = time.monotonic() + period, period
            with self.lock:
                if self._awaited or (self._queue and not worked):
                    continue
                if not (rung or worked or self._holders):
                    self._thread = "stopped"
                    return
                self._thread = "resting" if worked else "idle"
            try:
                rung = self._bell.get(timeout=min(left, _REST_SECONDS if worked else _IDLE_SECONDS)) is None
            except queue.Empty:
                rung = worked
            self._thread = "working"

    def drain(self) -> bool:
        """Commit all that is queued, on the calling thread. False if nothing was."""
        with self.committing:
            with self.lock:
                if not self._queue:
                    return False
                leases, self._queue, self._awaited = self._queue, {}, False
                signal, self._next = self._next, Signal()
                works = self._take(leases, signal)
            try:
                self._save(works)
                # A run whose last rows were refused still gives its thread back, and is recorded as failed.
                if again := {lease: None for lease, work in works if work.error and work.kind == "release"}:
                    self._save(self._take(again, signal))
            finally:
                for lease, work in works:
                    if work.kind == "release":
                        lease.move("released")
                        self._holders.discard(lease)
                        lease.on_end(lease)
                signal.set()
        return True

    def _take(self, leases: Mapping[Lease, None], signal: Signal) -> _Works:
        works = []
        for lease in leases:
            if (work := lease.take()) is not None:
                lease.landed = signal
                works.append((lease, work))
        return works

    def _save(self, works: _Works) -> None:
        ready = []
        for lease, work in works:
            try:
                lease.complete(work)
            except Exception as error:
                work.error = error
            if work.error is None and (work.kind == "ask" or lease.row is not None):
                ready.append((lease, work))
        self._commit(ready)
        self._settle(works)

    def _renew(self) -> None:
        with self.committing:
            works = [(lease, Work("renew")) for lease in self._holders]
            self._commit(works)
            # A renewal that fails costs nothing until the thread is taken.
            self._settle([(lease, work) for lease, work in works if work.error is None])

    def _settle(self, works: _Works) -> None:
        with self.lock:
            for lease, work in works:
                queued = lease.queued
                lease.settle(work)
                self._backlog -= work.size + (queued.size if queued and not lease.queued else 0)
                if work.kind == "ask" and work.held is not None:
                    self._holders.add(lease)

    def _commit(self, works: _Works) -> None:
        try:
            if works:
                self._backend.attempt(partial(self._transact, works))
        except Exception as error:
            if len(works) == 1 or isinstance(error, UnavailableError):
                for _, work in works:
                    work.error = error
            else:  # Only the runs that cannot be stored shall fail.
                self._commit(works[: len(works) // 2])
                self._commit(works[len(works) // 2 :])

    def _transact(self, works: _Works) -> None:
        """One transaction. It moves no lease on, so after a failure it can be tried again in parts."""
        backend, batch, until = self._backend, Batch(), time.time() + self._seconds
        durable = any(work.row or work.remove for _, work in works)
        if type(backend).save_if is not Backend.save_if and (expected := _foreseen(works)):
            for (lease, work), row in zip(works, expected, strict=True):
                work.tried = True
                _apply(lease, work, row, until, batch)
            if backend.save_if(expected, batch, durable):
                return
            for _, work in works:
                work.tried = False
            batch = Batch()
        with backend.write(durable) as rows:
            # An attempt that broke off may still be committing, so its thread's row is waited for.
            asked = {
                it.thread_id for it, work in works if work.kind == "ask" and not (work.save and work.tried)
            }
            held = [lease.thread_id for lease, _ in works if lease.thread_id not in asked]
            threads = {row.thread_id: row for row in rows.threads(held)} if held else {}
            if asked:
                threads.update((row.thread_id, row) for row in rows.claimable(sorted(asked), self._is_free))
            for lease, work in works:
                found = threads.get(lease.thread_id)
                tried, work.tried, work.held = work.tried, True, None
                if found is None or not self._may_write(lease, work, found):
                    if tried and work.kind == "release" and _was_applied(rows, lease, work, found):
                        work.held = work.row or lease.row
                    elif tried and work.presumes and _may_be_stored(rows, work, found):
                        work.error = lease.lost()
                    continue
                if work.kind == "ask" and not work.presumes:
                    found = found if found.epoch else found._replace(epoch=new_epoch())
                    _read_for_run(lease, ThreadRows(rows, lease.envelope, found))
                elif work.kind == "release" and (work.row or found).status is None:
                    # Nothing was ever stored in it.
                    work.remove = Batch([found], due=work.remove.due if work.remove else [])
                if work.if_applied and work.save and lease.holds(found.claim, lease.commits + 1):
                    work.save.runs[-1] = work.if_applied
                if work.remove is not None:
                    rows.remove(work.remove)
                _apply(lease, work, found, until, batch)
            rows.save(batch)

    def _may_write(self, lease: Lease, work: Work, row: ThreadRow) -> bool:
        if work.presumes:
            is_as_known = lease.known is not None and lease.known.is_true_of(row) and self._is_free(row)
            return is_as_known or lease.holds(row.claim, 1)
        return work.kind == "ask" or lease.holds(row.claim, lease.commits)

    def _is_free(self, row: ThreadRow) -> bool:
        """This saver lets one lease at a thread at a time, so a claim of its own is a leftover."""
        return (row.claim or "").startswith(self.owner) or not _owners.is_held(row.claim, row.expires_at)


def _foreseen(works: _Works) -> list[ThreadRow] | None:
    """The threads' rows as they should be stored now, if the commit needs to read nothing else."""
    rows = []
    for lease, work in works:
        row = lease.row
        if (
            work.kind == "ask"
            and lease.known
            and lease.known.head
            and lease.run
            and lease.run.request_key is None
        ):
            row = lease.known.row
        if row is None or work.tried or work.remove or (work.row or row).status is None:
            return None
        rows.append(row)
    return rows


def _apply(lease: Lease, work: Work, row: ThreadRow, until: float, batch: Batch) -> None:
    """Add the work's rows to `batch`, and the thread's row with the claim that it has afterwards."""
    row = work.row or row
    holder = lease.token if work.kind == "ask" and work.row is None else row.claim
    claim = (None, 0.0) if work.kind == "release" else (holder, until)
    work.held = row = tuple.__new__(ThreadRow, (*row[:10], *claim, row.body))  # Quicker than `_replace`.
    if work.remove is None or not work.remove.threads:
        batch.threads.append(row)
    if work.save is not None:
        batch.extend(work.save)


def _read_for_run(lease: Lease, thread: ThreadRows) -> None:
    """Most runs then need no read of their own."""
    run, row = lease.run, thread.row
    if run is not None:
        if lease.known is None or not lease.known.is_true_of(row):
            lease.known = Known(row, None, Pieces())
        if lease.known.head is None and row.last_seq:
            lease.known.head = thread.find("", None)
        if row.last_run and run.request_key is not None:
            run.previous = thread.rows.keyed_run(row.thread, run.request_key)


def _may_be_stored(rows: Rows, work: Work, row: ThreadRow | None) -> bool:
    """Whether a presumption that broke off was committed, before another took the thread."""
    assert work.save is not None
    last = work.save.checkpoints[-1]
    return row is not None and rows.checkpoint(row.thread, last.ns, last.id) is not None


def _was_applied(rows: Rows, lease: Lease, work: Work, row: ThreadRow | None) -> bool:
    """Whether a release that broke off was committed. Others may have written the thread since.

    Only a release has to ask: under a lease that is still held, saving the same rows again changes nothing.
    """
    if work.remove is not None and work.remove.threads:
        return row is None or lease.row is None or row.created_at != lease.row.created_at or not row.status
    if work.row is None or row is None:
        return work.row is None
    if work.run is None or work.save is None:  # An upkeep.
        return row.epoch == work.row.epoch
    return rows.runs(row.thread, [work.row.last_run]) == work.save.runs[-1:]
