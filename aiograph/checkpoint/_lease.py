"""A lease: the right to write one thread, and the rows that wait for the disk under it.

A thread's row names its holder in `claim`, and counts the holder's commits there. Every commit and every
read checks both, so a holder is stopped if another has taken the thread, and also if the database has gone
back to an earlier state. Nothing here locks or writes: the committer drives it, under its own lock.

A lease that still waits can queue rows that *presume* the thread is as this process left it. One commit then
claims the thread and stores them, or finds that it has changed and does neither.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Generator
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from aiograph._waits import Signal
from aiograph.checkpoint._bodies import RunBody, ThreadBody, add_usage, printable
from aiograph.checkpoint._codec.wire import pack
from aiograph.checkpoint._envelope import Envelope
from aiograph.checkpoint._reads import ThreadRows, read
from aiograph.checkpoint._recent import Known
from aiograph.checkpoint._records import new_id
from aiograph.checkpoint.backend import Backend, Batch, DueRow, Rows, RunRow, ThreadRow
from aiograph.errors import ClaimLostError

State = Literal["waiting", "held", "broken", "closing", "ended"]
Event = Literal["granted", "failed", "closed", "released"]
_NEXT: dict[State, dict[Event, State]] = {
    "waiting": {"granted": "held", "failed": "broken", "closed": "closing"},
    "held": {"failed": "broken", "closed": "closing"},
    # A commit was refused, or the thread was lost. It takes no more rows, so what is stored has no gap.
    "broken": {"failed": "broken", "closed": "closing"},
    # A commit that was under way when it was closed may still end either way.
    "closing": {"granted": "closing", "failed": "closing", "released": "ended"},
    "ended": {},
}
_DONE = Signal(True)
_T = TypeVar("_T")


def new_epoch() -> int:
    """A thread gets one when a run or an upkeep has changed it. It is random, so a restore repeats none."""
    return int(new_id()[-12:], 16) + 1


class Work(Struct, eq=False):
    """One lease's share of a commit."""

    kind: Literal["ask", "renew", "save", "release"]
    save: Batch | None = None
    remove: Batch | None = None
    row: ThreadRow | None = None
    """The thread as it shall be, if that changes."""
    run: RunBody | None = None
    """The run as it shall be, if that changes."""
    size: int = 0
    tried: bool = False
    """Whether an earlier attempt broke off, and so may have been committed."""
    if_applied: RunRow | None = None
    """For the release of a broken lease: the run's row if the commit that failed was stored after all."""
    held: ThreadRow | None = None
    """The outcome: the thread as it is stored now, unless another holds it."""
    error: BaseException | None = None

    @property
    def presumes(self) -> bool:
        return self.kind == "ask" and self.save is not None


class RunRows(Struct, eq=False):
    """What goes into the rows of a run and of its thread."""

    body: RunBody
    """Replaced, never changed, so that a commit can keep the one that it took."""
    request_key: str | None
    graph: str | None
    previous: RunRow | None = None
    """The last run with the same request key."""
    before: ThreadBody | None = None
    """The thread as the run found it."""
    number: int = 0
    last_seq: int = 0
    last_piece: int = 0
    stored: tuple[RunBody, RunRow] | None = None
    stored_head: str | None = None
    unsure_head: str | None = None
    """Where a commit that reported a failure would have left it."""
    if_broken: DueRow | None = None
    """An alarm to store with the run's failure if its last rows are refused."""

    def add_to(self, work: Work, row: ThreadRow, claim: str, envelope: Envelope) -> None:
        """Add the thread's row to `work`, and the run's row if it has changed."""
        run, now, body = work.run, time.time(), row.body
        assert run is not None and self.before is not None
        old = self.stored and self.stored[0]
        # Only a repeat of a keyed request asks how far a run got, so others leave their row alone.
        if (
            old is None
            or work.kind == "release"
            or (run != old if self.request_key else run.usage != old.usage)
        ):
            work.save = work.save or Batch()
            wrapped = envelope.wrap(pack(run), self.number)
            work.save.runs.append(RunRow(row.thread, self.number, self.request_key, wrapped))
            usage = add_usage(self.before.usage, run.usage) if run.usage else self.before.usage
            body = envelope.wrap(pack(ThreadBody(self.before.metadata | run.metadata, usage, run.error)))
        if work.kind == "save" and old is not None and 0 <= now - row.updated_at < 1:
            now = row.updated_at  # Most commits then leave its index alone.
        epoch = new_epoch() if work.kind == "release" else row.epoch
        about = row.thread, row.thread_id, run.status, self.graph or row.graph, row.created_at or now, now
        rest = self.last_seq, self.last_piece, self.number, epoch, claim, 0.0, body
        work.row = tuple.__new__(ThreadRow, about + rest)


class Lease(Struct, eq=False):
    """Await it for the commit that takes what it has queued. That raises the error which broke it."""

    backend: Backend
    envelope: Envelope
    thread_id: str
    token: str
    on_end: Callable[[Lease], None]
    run: RunRows | None = None
    """An upkeep has none, so that it can remove what cannot be read."""
    known: Known | None = None
    state: State = "waiting"
    row: ThreadRow | None = None
    """The thread as of the last commit, once the lease is granted."""
    commits: int = 0
    error: BaseException | None = None
    queued: Work | None = None
    signal: Signal = _DONE
    in_flight: Work | None = None
    landed: Signal = _DONE
    """Set when the commit that has `in_flight` has ended."""

    def __await__(self) -> Generator[object, None, None]:
        yield from self.signal.future().__await__()
        if self.error is not None:
            raise self.error

    @property
    def is_closed(self) -> bool:
        return self.state == "closing" or self.state == "ended"

    def move(self, event: Event) -> None:
        self.state = _NEXT[self.state][event]

    def holds(self, claim: str | None, commits: int) -> bool:
        """Whether a thread's `claim` is this lease, with at least this many of its commits."""
        token, _, count = (claim or "").partition(".")
        return token == self.token and int(count or 0) >= commits

    def lost(self) -> ClaimLostError:
        return ClaimLostError(
            f"This run no longer holds thread {self.thread_id!r} in {self.backend.name}: it stalled "
            "until its claim expired and the thread was taken, or the database was restored to an earlier "
            "state. Its later writes were refused. Read the thread's state before running it again; if "
            "stalls this long are normal, raise the saver's `lease`."
        )

    async def read(self, job: Callable[[ThreadRows], _T]) -> _T:
        """Read the thread while it is held. Once it is lost, its number may be another thread's."""
        commits, row = self.commits, self.row

        def fenced(rows: Rows) -> _T:
            if row is None or not self.holds(rows.claims([self.thread_id]).get(self.thread_id), commits):
                raise self.lost()
            return job(ThreadRows(rows, self.envelope, row))

        return await read(self.backend, fenced)

    def take(self) -> Work | None:
        """Its share of the next commit."""
        work, self.queued = self.queued, None
        if self.state == "waiting":
            work = work or Work("ask")
            work.kind = "ask"
        elif self.state == "closing":
            work = work or Work("release")
            work.kind = "release"
        run = self.run if self.row or (work and work.presumes) else None
        if work and run and (work.save or run.stored or run.body.status != "running"):
            work.run = run.body
        self.in_flight = work
        return work

    def complete(self, work: Work) -> None:
        """Add the rows that describe the run. This may call the program's cipher, so no lock is held."""
        row = self.row or (None if self.known is None else self.known.row)
        if work.run is None or self.run is None or row is None:
            return
        if work.kind == "release":
            run = work.run = replace(work.run, finished_at=time.time())
            if self.error is not None:
                run.status, run.error, run.interrupts = "failed", printable(repr(self.error)), None
                run.checkpoint_id = self.run.stored_head
                if self.run.if_broken is not None:
                    work.save = Batch(due=[self.run.if_broken])
            elif run.status == "running":
                run.status, run.error = "failed", "The run was stopped before it ended."
        self.run.add_to(work, row, f"{self.token}.{self.commits + 1}", self.envelope)
        if self.error is not None and self.run.unsure_head and work.save is not None:
            body = self.envelope.wrap(
                pack(replace(work.run, checkpoint_id=self.run.unsure_head)), self.run.number
            )
            work.if_applied = work.save.runs[-1]._replace(body=body)

    def settle(self, work: Work) -> None:
        """Take in the outcome of a commit."""
        self.in_flight = None
        if work.error is not None or (work.held is None and self.row is not None):
            if work.run is not None and self.run is not None and self.error is None:
                self.run.unsure_head = work.run.checkpoint_id
            if work.presumes and self.known is not None:  # It may hold the thread, so it has to release it.
                self.row = self.known.row
            self.fail(work.error or self.lost())
        elif work.held is not None:
            self.row = work.held
            if work.kind == "ask":
                self.move("granted")
            if work.run is not None and work.save is not None and self.run is not None:
                self.commits += 1
                self.run.stored_head = work.run.checkpoint_id
                if work.save.runs:
                    self.run.stored = work.run, work.save.runs[-1]

    def fail(self, error: BaseException) -> None:
        self.move("failed")
        self.error, self.queued, self.known = self.error or error, None, None
