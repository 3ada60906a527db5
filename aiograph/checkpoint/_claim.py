"""A hold on a thread: the rows that wait for the disk, and the thread's and the run's own rows.

The writer's lock guards all that is shared with the writer's thread.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Generator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from aiograph.checkpoint import _reads
from aiograph.checkpoint._bodies import RunBody, ThreadBody, Usage, add_usage, dump_metadata, printable
from aiograph.checkpoint._codec.pieces import Pieces
from aiograph.checkpoint._codec.wire import pack
from aiograph.checkpoint._commit import Work, new_epoch
from aiograph.checkpoint._records import RunStatus
from aiograph.checkpoint._signal import DONE, Signal
from aiograph.checkpoint._writer import MAX_BACKLOG
from aiograph.checkpoint.backend import Batch, CheckpointRow, PieceRow, Rows, RunRow, TaskRow, ThreadRow
from aiograph.errors import ClaimLostError

if TYPE_CHECKING:
    from aiograph.checkpoint._store import Store

_T = TypeVar("_T")
MAX_AHEAD = 32
MAX_TASKS_AHEAD = 256
_NO_THREAD = ThreadBody()


class Grant(NamedTuple):
    """What was read in the transaction that took the claim."""

    status: str | None
    head: _reads.Found | None
    previous: RunRow | None


class Claim:
    """Upkeep uses it as it is, so that it can remove what cannot be read. A run uses a `Session`."""

    __slots__ = (
        *("_ahead", "_before", "_claiming", "_corked", "_ending", "_error", "_flying", "_grant", "_graph"),
        *("_head", "_head_id", "_hold", "_last_piece", "_number", "_pending", "_pending_size", "_reusable"),
        *("_rewrite", "_run", "_saved_id", "_saved_run", "_seq", "_signal", "_store", "_tasks_ahead"),
        *("_unsaved", "_usage", "_writer", "closed", "commits", "request_key", "row", "thread_id", "token"),
    )

    def __init__(
        self,
        store: Store,
        thread_id: str,
        run_id: str = "",
        metadata: Mapping[str, Any] | None = None,
        request_key: str | None = None,
        hold: bool = False,
        graph: str | None = None,
    ) -> None:
        self.thread_id = thread_id
        self.request_key = request_key
        self.token = store.new_token()
        self.commits = 0
        """How many of its commits are known to be stored. The thread's row counts them too."""
        self.row: ThreadRow | None = None
        """The thread as of the last commit, once the claim is granted."""
        self._store = store
        self._writer = store.writer
        self._hold = hold
        self._graph = graph
        self._run = RunBody(
            run_id, "running", dump_metadata(metadata), None, {}, None, time.time(), None, None
        )
        """The run as its row was last committed."""
        self._usage: Usage = self._run.usage
        self._before = _NO_THREAD
        self._grant: Grant | None = None
        self._reusable: Pieces | None = None
        """What the thread's next run in this process can start from."""
        self._pending: Batch | None = None
        self._pending_size = self._unsaved = self._ahead = self._tasks_ahead = 0
        self._number = self._seq = self._last_piece = 0
        self._head: CheckpointRow | None = None
        """The newest checkpoint of the root graph, if it is this run's and has no tasks."""
        self._saved_run: RunRow | None = None
        """The row of `_run`, once there is one."""
        self._head_id: str | None = None
        """The checkpoint of the root graph that the run last put or loaded."""
        self._saved_id: str | None = None
        """The `_head_id` of the last commit."""
        self._ending: tuple[RunStatus | None, str | None, bytes | None] = None, None, None
        self._rewrite: Work | None = None
        self.closed = self._claiming = self._corked = False
        self._signal = self._flying = DONE
        self._error: BaseException | None = None

    async def try_claim(self) -> bool:
        """If this is cancelled the claim may still be granted: `release` gives it back."""
        self._claiming = True
        await self._submit()
        self._raise_error()
        return self.row is not None

    @property
    def found_orphaned(self) -> bool:
        """Whether the last run before this claim had never ended."""
        return self._grant is not None and self._grant.status == "running"

    def queue(
        self, checkpoint: CheckpointRow | None, tasks: list[TaskRow], pieces: list[PieceRow], size: int
    ) -> None:
        """Hand over rows of about `size` bytes. Tasks that come with a checkpoint are its parent's."""
        writer = self._writer
        with writer.lock:
            if self._error is not None:
                return
            batch = self._pending = self._pending or Batch()
            batch.tasks.extend(tasks)
            if pieces:
                batch.pieces.extend(pieces)
                self._last_piece = pieces[-1].number
            if checkpoint is not None:
                batch.checkpoints.append(checkpoint)
                self._seq = checkpoint.seq
                if not checkpoint.ns:
                    self._head, self._head_id = checkpoint, checkpoint.id
            else:
                self._head = None
            if self._hold:
                return
            self._ahead += checkpoint is not None
            self._tasks_ahead += len(tasks)
            self._pending_size += size
            self._unsaved += size
            writer.backlog += size
            if self._corked:
                return
            self._signal = writer.enqueue(self, False)
        writer.kick()

    def add_usage(self, usage: Mapping[str, int | float]) -> None:
        """Add to the totals of the run and the thread, with the next commit."""
        amounts = {str(key): int(n) if isinstance(n, int) else float(n) for key, n in usage.items()}
        with self._writer.lock:
            self._usage = add_usage(self._usage, amounts)

    @property
    def behind(self) -> bool:
        """Whether the run must `catch_up` before it starts more work."""
        return (
            self._ahead >= MAX_AHEAD
            or self._tasks_ahead >= MAX_TASKS_AHEAD
            or (self._writer.backlog > MAX_BACKLOG and self._unsaved > 0)
            or self._error is not None
        )

    async def catch_up(self) -> None:
        while self.behind:
            self._raise_error()
            await (self.flush() if self._flying.is_set else self._flying.wait())

    async def flush(self) -> None:
        """Wait until all that was queued is committed. Under `hold` nothing is, until `release`."""
        self._corked = False
        await (self._signal.wait() if self._pending is None or self._hold else self._submit())
        if self._error is not None:
            raise self._error

    def release(
        self, status: RunStatus | None = None, error: str | None = None, asked: bytes | None = None
    ) -> Awaitable[None]:
        """Submit what is left and give the thread back. The first call decides how the run ended."""
        with self._writer.lock:
            if self.closed:
                return self
            self._ending = status, error, asked
            self.closed = True
            self._signal = self._writer.enqueue(self)
        self._writer.kick()
        return self

    def rewrite(self, row: ThreadRow | None, save: Batch | None, remove: Batch | None) -> Awaitable[None]:
        """Release an upkeep's claim with these changes."""
        self._rewrite = Work(self, release=True, row=row, save=save, remove=remove)
        return self.release()

    def __await__(self) -> Generator[Any, None, None]:
        yield from self._signal.wait()
        self._raise_error()

    def _submit(self) -> Awaitable[None]:
        with self._writer.lock:
            if not self.closed:
                self._signal = self._writer.enqueue(self)
            signal = self._signal
        done = signal.wait()  # Before the writer wakes, or it would wait for the GIL meanwhile.
        self._writer.kick()
        return done

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def holds(self, stored: str | None, commits: int) -> bool:
        """Whether a thread's `claim` is this one, and the database has not lost any of its `commits`."""
        token, _, count = (stored or "").partition(".")
        return token == self.token and int(count or 0) >= commits

    async def read(self, job: Callable[[Rows], _T]) -> _T:
        """Read while the claim holds. Once it is lost, the thread's number may be another thread's."""
        commits = self.commits

        def fenced(rows: Rows) -> _T:
            if not self.holds(rows.claims([self.thread_id]).get(self.thread_id), commits):
                raise self.lost()
            return job(rows)

        return await self._store.read(fenced)

    def lost(self) -> ClaimLostError:
        return ClaimLostError(
            f"This run no longer holds thread {self.thread_id!r} in {self._store.backend.name}: it stalled "
            "until its claim expired and the thread was taken, or the database was restored to an earlier "
            "state. Its later writes were refused. Read the thread's state before running it again; if "
            "stalls this long are normal, raise the saver's `lease`."
        )

    # The writer's side.

    def take(self, signal: Signal) -> Work | None:
        """With the writer's lock held: this claim's share of the commit that `signal` will announce."""
        self._flying = signal
        if self.row is None:
            asks, self._claiming = self._claiming and not self.closed, False
            return Work(self, self.closed, asks=asks)
        if self._pending is None and not self.closed:
            return None
        if self.closed and self._rewrite is not None:
            return self._rewrite
        work = Work(self, self.closed, save=self._pending, size=self._pending_size, head_id=self._head_id)
        self._pending, self._pending_size = None, 0
        return work

    def describe(self, work: Work) -> None:
        """Add the rows of the run and the thread where they have changed, outside the lock."""
        row, now = self.row, time.time()
        assert row is not None
        if work is self._rewrite:
            return
        # A repeat of a keyed request asks how far its run got. Other runs' rows name an earlier checkpoint.
        moved = self.request_key is not None and work.head_id != self._run.checkpoint_id
        if work.release or moved or self._saved_run is None or self._usage is not self._run.usage:
            self._describe_run(work, row, now)
        else:
            work.row = self._thread_row(row, "running", now, row.epoch, row.body)

    def _describe_run(self, work: Work, row: ThreadRow, now: float) -> None:
        status, error, asked = self._ending if work.release else ("running", None, None)
        if work.save is None and status is None and self._saved_run is None:
            return
        old, before, usage, head_id = self._run, self._before, self._usage, work.head_id
        if self._error is not None:
            status, error, asked, head_id = "failed", printable(repr(self._error)), None, self._saved_id
        elif status is None:
            status, error = "failed", "The run was stopped before it ended."
        work.run = RunBody(
            old.run_id,
            status,
            old.metadata,
            head_id,
            usage,
            error,
            old.started_at,
            now if work.release else None,
            asked,
        )
        work.save = work.save or Batch()
        work.save.runs.append(self._run_row(work.run))
        total = add_usage(before.usage, usage) if usage else before.usage
        body = ThreadBody(before.metadata | old.metadata, total, error)
        work.row = self._thread_row(
            row,
            status,
            now,
            new_epoch() if work.release else row.epoch,
            self._store.seal.close(pack(body)),
        )

    def _thread_row(
        self, row: ThreadRow, status: str, now: float, epoch: int, body: bytes | None
    ) -> ThreadRow:
        return ThreadRow(
            row.thread,
            row.thread_id,
            status,
            self._graph or row.graph,
            row.created_at or now,
            now,
            self._seq,
            self._last_piece,
            self._number,
            epoch,
            f"{self.token}.{self.commits + 1}",
            0.0,
            body,
        )

    def _run_row(self, run: RunBody) -> RunRow:
        assert self.row is not None
        body = self._store.seal.close(pack(run), self._number)
        return RunRow(self.row.thread, self._number, self.request_key, body)

    def settle(self, work: Work) -> None:
        """Take in the outcome of a commit."""
        error, held, writer = work.error, work.held, self._writer
        if error is None and held is None and self.row is not None:
            error = self.lost()
        with writer.lock:
            done = work.size
            if error is not None:
                self._error = self._error or error
                done += self._pending_size
                self._pending, self._pending_size = None, 0
            elif held is not None:
                self.row = held
                if work.asks:
                    self._grant = Grant(held.status, work.head, work.previous)
                    self._seq, self._last_piece = held.last_seq, held.last_piece
                    self._number = held.last_run + 1
                    writer.holders.add(self)
                elif work.save is not None:
                    self.commits += 1
                    self._saved_id = work.head_id
                    if work.run is not None:
                        self._run, self._saved_run = work.run, work.save.runs[-1]
            if work.save is not None and not self._hold:
                self._ahead -= len(work.save.checkpoints)
                self._tasks_ahead -= len(work.save.tasks)
            self._unsaved -= done
            writer.backlog -= done

    def leave(self) -> None:
        """After the last commit: let the next in line have the thread."""
        with self._writer.lock:
            self._writer.holders.discard(self)
        if self._error is None and self._reusable is not None and self.row is not None:
            head, run = self._head, self._saved_run
            found = _reads.Found(head, [run], [], True) if head is not None and run is not None else None
            self._store.recent.keep(self.row, found, self._reusable)
        self._store.leave(self)

    def known_head(self, row: ThreadRow) -> _reads.Found | None:
        return self._store.recent.head(row)
