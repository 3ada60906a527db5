"""A run's claim on a thread: loading its checkpoints, and turning what its journals encode into rows.

`_encoding` makes encoding and queueing one step, so that a row never reaches the disk before a piece that it
shares with another. It is always taken before the writer's lock.
"""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

from aiograph._ids import task_id
from aiograph.checkpoint import _reads
from aiograph.checkpoint._bodies import COPY_ID, Stored, ThreadBody, parse, printable, run_record
from aiograph.checkpoint._claim import Claim
from aiograph.checkpoint._codec.decode import Decoder
from aiograph.checkpoint._codec.encode import Encoder, dumps
from aiograph.checkpoint._codec.pieces import MissingPiece
from aiograph.checkpoint._journal import Journal
from aiograph.checkpoint._records import RunRecord, RunStatus, Saved
from aiograph.checkpoint._seal import salt_of
from aiograph.checkpoint.backend import Batch, CheckpointRow, PieceRow, Rows, TaskRow
from aiograph.errors import ClaimLostError, UnstorableValueError
from aiograph.types import Interrupt

if TYPE_CHECKING:
    from aiograph.checkpoint._store import Store

_MEMORY = 16 * 2**20
"""What a run may remember for sharing, beyond a few times its largest state."""
_ROW_BYTES = 200
_row = tuple.__new__  # A named tuple's own constructor takes three times as long.


class Session(Claim):
    """Safe to use from several threads and loops at once. `with session as encoder` is for journals."""

    __slots__ = (
        *("_encoder", "_encoding", "_floor", "_is_new", "_is_pristine", "_largest", "_pieces", "_place"),
        *("_thread", "_types", "_written", "loaded", "metadata", "previous", "run_id", "skips_check"),
        "viewed",
    )

    def __init__(
        self,
        store: Store,
        thread_id: str,
        run_id: str,
        metadata: Mapping[str, Any] | None,
        request_key: str | None,
        hold: bool,
        graph: str | None,
        types: Sequence[Any],
    ) -> None:
        super().__init__(store, thread_id, run_id, metadata, request_key, hold, graph)
        self.run_id = run_id
        self.metadata = metadata or {}
        self.previous: RunRecord | None = None
        self.skips_check = False
        """Whether the next put, if it is corked, takes the values as unchanged since the last put or load."""
        self._is_pristine = True
        """Whether the state is just as it was loaded: nothing was put, and no task's writes were pending."""
        self.loaded: dict[str, tuple[str, bytes]] = {}
        self.viewed: set[str] = set()
        self._types = types
        self._place = store.reading(thread_id)
        self._encoding = threading.Lock()
        self._written: set[str] = set()
        self._largest = 0

    def begin(self) -> None:
        """Get ready for journals, once the claim is granted."""
        row, grant, seal = self.row, self._grant, self._store.seal
        assert row is not None and grant is not None
        self._thread, self._is_new = row.thread, not row.last_seq
        self._reusable = self._pieces = self._store.recent.borrow_pieces(row)
        self._encoder = Encoder(self._pieces)
        self._floor = self._pieces.size
        if grant.head is not None:
            self._head_id = self._saved_id = self._run.checkpoint_id = grant.head.checkpoint.id
        if row.body is not None:
            with self._place:
                self._before = parse(seal.open(row.body), ThreadBody)
                if grant.previous is not None:
                    run = _reads.open_run(seal, grant.previous)
                    self.previous = run_record(self.thread_id, self.request_key, run, False, self._types)

    def idempotency_key(self, task: str) -> str:
        """The key for the task with this id. A copy of a thread has its task ids, but keys of its own."""
        copy = self._before.metadata.get(COPY_ID)
        return task if copy is None else task_id(copy.hex(), task)

    # Reading.

    async def load(self, ns: str, checkpoint_id: str | None) -> Saved | None:
        """The checkpoint with this id, or the newest. It sees what this session has put."""
        with self._place:
            stored = await self._find(ns, checkpoint_id)
            if stored is None:
                return None
            try:
                return self._decode(ns, stored, {})
            except MissingPiece:
                seal, known = self._store.seal, self._pieces.codes
                codes = await self.read(lambda r: _reads.pieces(r, seal, self._thread, stored.codes(), known))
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
            found = await self.read(read)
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
            self._is_pristine &= not saved.tasks
            if saved.view is not None:
                self.viewed.add(stored.id)
            return saved

    # Writing.

    def journal(self, ns: str, base: Saved | None, metadata: Mapping[str, Any] | None) -> Journal:
        """A journal for one graph run. All of a session's share what they store."""
        if base is not None and ns == "":
            self._head_id = base.checkpoint.id
        return Journal(self, ns, base, metadata)

    def __enter__(self) -> Encoder:
        self._encoding.acquire()
        if self.closed:
            self._encoding.release()
            raise ClaimLostError(
                f"The run no longer holds thread {self.thread_id!r}, so it cannot write to it."
            )
        # A corked input and the checkpoint after it come back to back, so what held for one holds for both.
        if not (self.skips_check and self._corked):
            self._encoder.rest()
        self.skips_check = False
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
        seal, thread, run = self._store.seal.close, self._thread, self._number
        row, task_rows, piece_rows, size = None, [], [], 0
        for id, key, body in tasks:
            task_rows.append(_row(TaskRow, (thread, id, key, run, seal(body, salt_of(key, run)))))
            size += len(body) + _ROW_BYTES
        if checkpoint is not None:
            (id, body), seq = checkpoint, self._seq + 1
            row = _row(CheckpointRow, (thread, ns, seq, id, run, seal(body, salt_of(id, seq))))
            size += len(body) + _ROW_BYTES
        if fresh := self._pieces.fresh:
            for number, code in fresh:
                piece_rows.append(_row(PieceRow, (thread, number, seal(code, number))))
                size += len(code) + _ROW_BYTES
            fresh.clear()
        self._written.add(ns)
        self._is_pristine = False
        if state_size > self._largest:
            self._largest = state_size
        self.queue(row, task_rows, piece_rows, size)

    def cork(self, *, unseen: bool = False) -> None:
        """Keep what is put from the writer until the `flush` or `close` that follows at once.

        With `unseen`, the program has not had the loaded values, so they need no check for changes in place.
        """
        self._corked, self.skips_check = True, unseen and self._is_pristine

    def close(
        self, status: RunStatus | None, *, error: str | None = None, interrupts: Sequence[Interrupt[Any]] = ()
    ) -> Awaitable[None]:
        """`release`, once no journal is in the middle of a call."""
        with self._encoding:
            try:
                asked = dumps(list(interrupts)) if interrupts else None
            except UnstorableValueError:  # The task's record was refused for the same reason.
                asked = None
            return self.release(status, printable(error), asked)

    def discard(self) -> None:
        """Forget what `hold` has kept back, unless it is on its way already."""
        with self._encoding, self._writer.lock:
            if not self.closed:
                self._pending = self._head = None
                self._pieces.forget()
