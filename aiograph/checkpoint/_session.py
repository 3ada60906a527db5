"""A run's hold on a thread: what it has put, and how far the disk is behind.

Two locks. `_encoding` makes encoding and queueing one step, so that a row never reaches the disk before a
piece that it shares with another. The writer's lock guards what the writer takes; it is always the inner one.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Awaitable, Generator, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

from aiograph.checkpoint import _reads
from aiograph.checkpoint._bodies import (
    RunBody,
    Stored,
    ThreadBody,
    Usage,
    add_usage,
    dump_metadata,
    parse,
    printable,
    run_record,
)
from aiograph.checkpoint._codec.decode import Decoder
from aiograph.checkpoint._codec.encode import Encoder, dumps
from aiograph.checkpoint._codec.pieces import MissingPiece
from aiograph.checkpoint._codec.wire import pack
from aiograph.checkpoint._commit import Work
from aiograph.checkpoint._journal import Journal
from aiograph.checkpoint._records import RunRecord, RunStatus, Saved
from aiograph.checkpoint._seal import salt_of
from aiograph.checkpoint._signal import DONE, Signal
from aiograph.checkpoint._writer import MAX_BACKLOG
from aiograph.checkpoint.backend import Batch, CheckpointRow, PieceRow, Rows, RunRow, TaskRow, ThreadRow
from aiograph.errors import ClaimLostError, UnstorableValueError
from aiograph.types import Interrupt

if TYPE_CHECKING:
    from aiograph.checkpoint._store import Store

MAX_AHEAD = 32
MAX_TASKS_AHEAD = 256
_MEMORY = 16 * 2**20
"""What a run may remember for sharing, beyond a few times its largest state."""
_ROW_BYTES = 200
_row = tuple.__new__  # A named tuple's own constructor takes three times as long.
_NO_THREAD = ThreadBody()


class Grant(NamedTuple):
    """What was read in the transaction that took the claim."""

    status: str | None
    head: _reads.Found | None
    previous: RunRow | None


class Session:
    """Safe to use from several threads and loops at once. `with session as encoder` is for journals."""

    def __init__(
        self,
        store: Store,
        thread_id: str,
        run_id: str = "",
        metadata: Mapping[str, Any] | None = None,
        request_key: str | None = None,
        hold: bool = False,
        graph: str | None = None,
        types: Sequence[Any] = (),
    ) -> None:
        self.thread_id = thread_id
        self.run_id = run_id
        self.request_key = request_key
        self.metadata = metadata or {}
        self.previous: RunRecord | None = None
        self.token = store.new_token()
        self.row: ThreadRow | None = None
        """The thread as of this session's last commit, once it has the claim."""
        self.closed = self.input_is_last = False
        self.loaded: dict[str, tuple[str, bytes]] = {}
        self.viewed: set[str] = set()
        self._store = store
        self._writer = store.writer
        self._hold = hold
        self._graph = graph
        self._types = types
        self._encoding = threading.Lock()
        self._run = RunBody(
            run_id, "running", dump_metadata(metadata), None, {}, None, time.time(), None, None
        )
        self._before = _NO_THREAD
        self._grant: Grant | None = None
        self._written: set[str] = set()
        self._largest = 0
        self._pending: Batch | None = None
        self._pending_size = self._unsaved = self._ahead = self._tasks_ahead = 0
        self._head_id: str | None = None
        self._usage: Usage = {}
        self._ending: tuple[RunStatus | None, str | None, bytes | None] = None, None, None
        self._rewrite: Work | None = None
        self._claiming = self._corked = self._recorded = False
        self._signal = self._flying = DONE
        self._error: BaseException | None = None

    # Getting the claim.

    async def try_claim(self) -> bool:
        """If this is cancelled the claim may still be granted: `close` gives it back."""
        self._claiming = True
        await self._submit().wait()
        self._raise_error()
        return self.row is not None

    @property
    def found_orphaned(self) -> bool:
        """Whether the last run before this claim had never ended."""
        return self._grant is not None and self._grant.status == "running"

    def begin(self) -> None:
        """Get ready for journals. Upkeep does without, so that it can remove what cannot be read."""
        row, grant, seal = self.row, self._grant, self._store.seal
        assert row is not None and grant is not None
        self._thread, self._seq, self._number = row.thread, row.last_seq, row.last_run + 1
        self._is_new = not row.last_seq
        self._pieces = self._store.borrow_pieces(row)
        self._encoder = Encoder(self._pieces)
        self._floor = self._pieces.size
        if grant.head is not None:
            self._head_id = self._run.checkpoint_id = grant.head.checkpoint.id
        if row.body is not None:
            with self._store.reading(self.thread_id):
                self._before = parse(seal.open(row.body), ThreadBody)
                if grant.previous is not None:
                    run = _reads.open_run(seal, grant.previous)
                    self.previous = run_record(self.thread_id, self.request_key, run, False, self._types)

    # Reading.

    async def load(self, ns: str, checkpoint_id: str | None) -> Saved | None:
        """The checkpoint with this id, or the newest. It sees what this session has put."""
        with self._store.reading(self.thread_id):
            stored = await self._find(ns, checkpoint_id)
            if stored is None:
                return None
            try:
                return self._decode(ns, stored, {})
            except MissingPiece:
                seal, known = self._store.seal, self._pieces.codes
                codes = await self._store.read(
                    lambda r: _reads.pieces(r, seal, self._thread, stored.codes(), known)
                )
                return self._decode(ns, stored, codes)

    async def _find(self, ns: str, checkpoint_id: str | None) -> Stored | None:
        def read(rows: Rows) -> _reads.Found | None:
            return _reads.find(rows, self._thread, ns, checkpoint_id)

        assert self._grant is not None
        found, untouched = self._grant.head, ns not in self._written
        if untouched and self._is_new:
            return None
        if not (untouched and ns == "" and found and checkpoint_id in (None, found.checkpoint.id)):
            if not untouched:
                await self.flush()
            found = await self._store.read(read)
            if self._hold and not untouched:
                found = self._with_held(found, ns, checkpoint_id)
        return found and _reads.unseal(self._store.seal, found)

    def _with_held(
        self, found: _reads.Found | None, ns: str, checkpoint_id: str | None
    ) -> _reads.Found | None:
        held = self._pending or Batch()
        own = [row for row in held.checkpoints if row.ns == ns]
        if mine := [row for row in own if checkpoint_id in (None, row.id)]:
            found = _reads.Found(mine[-1], [self._run_row(self._run)], [], mine[-1] is own[-1])
        elif found is None:
            return None
        elif own:
            found = found._replace(is_head=False)
        tasks = [row for row in held.tasks if row.checkpoint_id == found.checkpoint.id]
        return found._replace(tasks=found.tasks + tasks)

    def _decode(self, ns: str, stored: Stored, codes: Mapping[int, bytes]) -> Saved:
        with self._encoding:
            self._pieces.learn(codes)
            decoder = Decoder(self._pieces, self._types, memo=self._encoder.memo)
            saved = stored.decode(decoder, self._types)
            self._largest = max(self._largest, decoder.size)
            self.loaded[ns] = stored.id, bytes(stored.body.values)
            if saved.view is not None:
                self.viewed.add(stored.id)
            return saved

    # Writing.

    def journal(self, ns: str, base: Saved | None, metadata: Mapping[str, Any] | None) -> Journal:
        """A journal for one graph run. All of a session's share what they store."""
        if base is not None and ns == "":
            self._head_id = base.checkpoint.id
        return Journal(self, ns, metadata)

    def __enter__(self) -> Encoder:
        self._encoding.acquire()
        if self.closed:
            self._encoding.release()
            raise ClaimLostError(
                f"The run no longer holds thread {self.thread_id!r}, so it cannot write to it."
            )
        # A corked input and the checkpoint after it come back to back, so what held for one holds for both.
        if not (self.input_is_last and self._corked):
            self._encoder.rest()
        self.input_is_last = False
        return self._encoder

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        pieces, encoder = self._pieces, self._encoder
        try:
            limit = _MEMORY + 8 * self._largest
            if pieces.fresh:  # The call stored nothing, so nothing may refer to its pieces.
                pieces.drop_fresh()
                encoder.forget()
            elif encoder.memo.size > limit:
                encoder.forget()
            if pieces.size > self._floor + limit and not self._hold:
                pieces.forget()
                self._floor = 0
        finally:
            self._encoding.release()

    def add(
        self,
        ns: str,
        checkpoint: tuple[str, bytes] | None,
        tasks: Sequence[tuple[str, str, bytes]],
        state_size: int,
    ) -> None:
        """Queue a journal's rows with the pieces that encoding them made."""
        seal, thread, run, writer = self._store.seal.close, self._thread, self._number, self._writer
        size, fresh = 0, self._pieces.fresh
        task_rows, piece_rows, row = [], [], None
        for id, key, body in tasks:
            task_rows.append(_row(TaskRow, (thread, id, key, run, seal(body, salt_of(key, run)))))
            size += len(body) + _ROW_BYTES
        for number, code in fresh:
            piece_rows.append(_row(PieceRow, (thread, number, seal(code, number))))
            size += len(code) + _ROW_BYTES
        if checkpoint is not None:
            (id, body), seq = checkpoint, self._seq + 1
            row = _row(CheckpointRow, (thread, ns, seq, id, run, seal(body, salt_of(id, seq))))
            size += len(body) + _ROW_BYTES
        self._written.add(ns)
        if state_size > self._largest:
            self._largest = state_size
        with writer.lock:
            fresh.clear()
            if self._error is not None:
                return
            batch = self._pending = self._pending or Batch([], [], [], [], [])
            batch.tasks += task_rows
            batch.pieces += piece_rows
            if row is not None:
                batch.checkpoints.append(row)
                self._seq += 1
                if not ns:
                    self._head_id = row.id
            if self._hold:
                return
            self._ahead += row is not None
            self._tasks_ahead += len(task_rows)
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

    def cork(self) -> None:
        """Keep what is put from the writer until the `flush` or `close` that follows at once."""
        self._corked, self.input_is_last = True, False

    @property
    def behind(self) -> bool:
        """Whether the run must `catch_up` before it starts more work."""
        crowded = self._writer.backlog > MAX_BACKLOG and self._unsaved > 0
        ahead = self._ahead >= MAX_AHEAD or self._tasks_ahead >= MAX_TASKS_AHEAD
        return ahead or crowded or self._error is not None

    async def catch_up(self) -> None:
        while self.behind:
            self._raise_error()
            await (self.flush() if self._flying.is_set else self._flying.wait())

    async def flush(self) -> None:
        """Wait until all that was put is committed. Under `hold` nothing is, until `close`."""
        self._corked = False
        if self._pending is not None and not self._hold:
            self._submit()
        await self._signal.wait()
        self._raise_error()

    def close(
        self, status: RunStatus | None, *, error: str | None = None, interrupts: Sequence[Interrupt[Any]] = ()
    ) -> Awaitable[None]:
        """Submit what is left and the release of the claim. The first call decides how the run ended."""
        with self._encoding:
            if self.closed:
                return self
            try:
                asked = dumps(list(interrupts)) if interrupts else None
            except UnstorableValueError:  # The task's record was refused for the same reason.
                asked = None
            with self._writer.lock:
                self._ending = status, printable(error), asked
                self.closed = True
                self._signal = self._writer.enqueue(self)
        self._writer.kick()
        return self

    def discard(self) -> None:
        """Forget what `hold` has kept back, unless it is on its way already."""
        with self._encoding, self._writer.lock:
            if not self.closed:
                self._pending = None
                self._pieces.forget()

    def rewrite(self, row: ThreadRow | None, save: Batch | None, remove: Batch | None) -> Awaitable[None]:
        """Close an upkeep session with these changes."""
        self._rewrite = Work(self, release=True, row=row, save=save, remove=remove)
        return self.close(None)

    def __await__(self) -> Generator[Any, None, None]:
        yield from self._signal.wait().__await__()
        self._raise_error()

    def _submit(self) -> Signal:
        with self._writer.lock:
            signal = self._signal = self._writer.enqueue(self) if not self.closed else self._signal
        self._writer.kick()
        return signal

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    # The writer's side.

    def take(self, signal: Signal) -> Work | None:
        """With the writer's lock held: this session's share of the commit that `signal` will announce."""
        self._flying = signal
        if self.row is None:
            claim, self._claiming = self._claiming and not self.closed, False
            return Work(self, claim=claim, release=self.closed)
        if self.closed and self._rewrite is not None:
            return self._rewrite
        if self._pending is None and not self.closed:
            return None
        work = Work(self, False, self.closed, None, self._pending, None, self._pending_size, self._head_id)
        work.last_seq = self._seq if self._pending else 0
        self._pending, self._pending_size = None, 0
        return work

    def describe(self, work: Work) -> None:
        """Add the rows of the run and the thread, outside the lock."""
        if work.claim or work is self._rewrite or self.row is None:
            return
        status, error, asked = self._ending if work.release else (None, None, None)
        if work.save is None and status is None and not self._recorded:
            return
        if self._error is not None:
            status, error, asked, work.head_id = (
                "failed",
                printable(repr(self._error)),
                None,
                self._run.checkpoint_id,
            )
        row, old, before, now = self.row, self._run, self._before, time.time()
        if not work.release:
            status = "running"
        elif status is None:
            assert self._grant is not None
            error = before.error
            row = row._replace(status=self._grant.status)
        usage, body = self._usage, row.body
        moved = work.head_id != old.checkpoint_id and self.request_key is not None
        if work.release or moved or usage is not old.usage or not self._recorded:
            work.run = RunBody(
                old.run_id,
                status or "done",
                old.metadata,
                work.head_id,
                usage,
                error if status else None,
                old.started_at,
                now if work.release else None,
                asked,
            )
            work.save = work.save or Batch()
            work.save.runs.append(self._run_row(work.run))
            total = add_usage(before.usage, usage) if usage else before.usage
            body = self._store.seal.close(pack(ThreadBody(before.metadata | old.metadata, total, error)))
        work.row = ThreadRow(
            row.thread,
            row.thread_id,
            status or row.status or "done",
            self._graph or row.graph,
            row.created_at or now,
            now,
            work.last_seq or row.last_seq,
            self._pieces.last,
            self._number,
            row.epoch,
            self.token,
            0.0,
            body,
        )

    def _run_row(self, run: RunBody) -> RunRow:
        return RunRow(
            self._thread, self._number, self.request_key, self._store.seal.close(pack(run), self._number)
        )

    def settle(self, work: Work) -> None:
        """Take in the outcome of a commit."""
        error = work.error
        if error is None and work.held is None and self.row is not None:
            error = ClaimLostError(
                f"This run stalled until its claim on thread {self.thread_id!r} in "
                f"{self._store.backend.name} expired, and another run took the thread. Its later writes were "
                "refused. Read the thread's state before running it again; if stalls this long are normal, "
                "raise the saver's `lease`."
            )
        with self._writer.lock:
            done = work.size
            if error is not None:
                self._error = self._error or error
                done += self._pending_size
                self._pending, self._pending_size = None, 0
            elif work.held is not None:
                self.row = work.held
                if work.claim:
                    self._grant = Grant(work.held.status, work.head, work.previous)
                    self._writer.holders.add(self)
                if work.run is not None:
                    self._run, self._recorded = work.run, True
            if work.save is not None and not self._hold:
                self._ahead -= len(work.save.checkpoints)
                self._tasks_ahead -= len(work.save.tasks)
            self._unsaved -= done
            self._writer.backlog -= done

    def leave(self) -> None:
        """After the last commit: let the next in line have the thread."""
        with self._writer.lock:
            self._writer.holders.discard(self)
        reusable = self._error is None and self._rewrite is None and hasattr(self, "_pieces")
        self._store.leave(self, self._pieces if reusable else None)
