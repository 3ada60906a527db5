"""`ThreadLog`, the engine's whole view of a thread that it holds, and the journals that write to it."""

from __future__ import annotations

import threading
import time
from collections.abc import Awaitable, Mapping, Sequence
from functools import partial
from operator import is_
from typing import NamedTuple
from weakref import ref

from msgspec import Raw
from msgspec.structs import replace

from aiograph._ids import task_id
from aiograph._waits import blocks, in_thread
from aiograph.checkpoint import _bodies, _due
from aiograph.checkpoint._bodies import COPY_ID, VIEW, CheckpointBody, RunBody, Stored, parse, parse_row
from aiograph.checkpoint._codec.decode import Decoder
from aiograph.checkpoint._codec.encode import Encoder, StoredKey, are_large, dumps
from aiograph.checkpoint._codec.pieces import MissingPiece, reachable
from aiograph.checkpoint._codec.promise import Promises
from aiograph.checkpoint._codec.wire import NIL, pack
from aiograph.checkpoint._committer import Committer
from aiograph.checkpoint._envelope import salt_of
from aiograph.checkpoint._lease import Lease
from aiograph.checkpoint._namespaces import is_long, key_of
from aiograph.checkpoint._reads import Found, Reading
from aiograph.checkpoint._records import (
    Alarm,
    CheckpointEntry,
    Entry,
    InPlace,
    RunRecord,
    RunStatus,
    Saved,
    StateCode,
    TaskEntry,
    WakeEntry,
)
from aiograph.checkpoint._slices import Pause, in_slices
from aiograph.checkpoint.backend import Batch, CheckpointRow, DueRow, PieceRow, TaskRow
from aiograph.errors import ClaimLostError, UnstorableValueError
from aiograph.types import Interrupt

_MEMORY = 16 * 2**20
"""What a run may remember for sharing, beyond a few times its state."""
_LARGE_BYTES = 2**20
"""Decoding more would hold up an event loop for too long."""
_ROW_BYTES = 200
_new = tuple.__new__  # A named tuple's own constructor takes three times as long.
Checkpoints = list[tuple[str, str, bytes]]
"""The namespace, id and body of each."""
Tasks = list[tuple[str, str, str, bytes]]
"""The namespace, the checkpoint's id, the key and the body of each."""


class _Held(NamedTuple):
    """What is kept back until the log is closed: checkpoints by id, and tasks by namespace and id."""

    checkpoints: dict[str, tuple[str, bytes]]
    tasks: dict[tuple[str, str], dict[str, bytes]]


class ThreadLog:
    """One run's hold on a thread. It is safe to use from several threads and loops at once.

    With `hold`, nothing is stored before `close`, and then only each journal's last checkpoint.
    """

    def __init__(
        self,
        lease: Lease,
        committer: Committer,
        metadata: Mapping[str, object],
        hold: bool,
        types: Sequence[object],
        in_place: InPlace,
    ) -> None:
        run, known = lease.run, lease.known
        assert run is not None and known is not None
        row = lease.row or known.row
        self._lease, self._committer, self._run, self._known = lease, committer, run, known
        self._metadata, self._types = metadata, types
        self._held = _Held({}, {}) if hold else None
        self._lock = threading.Lock()
        """Makes encoding and queueing one step, so that no row is stored before a piece that it needs."""
        self._encoder = Encoder(known.pieces)
        self._wrapped: dict[int, bytes] = {}
        """The bodies of the pieces that were encoded ahead."""
        self._written: set[str] = set()
        self._states: set[ref[StateCode]] = set()
        """The pieces of these stay in memory."""
        self._limit = 0
        self._due: list[DueRow] = []
        """They are queued with the next rows."""
        self._inbox: _due.Inbox | None = None
        self.is_new = row.status is None
        """Whether nothing was ever stored in the thread."""
        self.found_orphaned = row.status == "running"
        """Whether the last run before this one had never ended."""
        self.previous: RunRecord | None = None
        """The last run with this run's request key."""
        self._trusts = in_place == "never"
        if not known.runs_here:
            known.pieces.trusts = self._trusts
        if in_place == "check":
            known.promises = known.promises or Promises()
            known.promises.begin_call()
        run.number, run.last_seq = row.last_run + 1, row.last_seq
        run.last_piece = known.pieces.last = row.last_piece
        run.stored_head = run.body.checkpoint_id = None if known.head is None else known.head.checkpoint.id
        run.before = _bodies.thread_body(lease.envelope, row)
        if run.previous is not None:
            body = parse_row(lease.envelope, run.previous, RunBody)
            self.previous = _bodies.run_record(row.thread_id, run.request_key, body, False, types)

    @property
    def is_presumed(self) -> bool:
        """Whether the thread has yet to be claimed. See `StoredThreads.presume`."""
        return self._lease.state == "waiting"

    @property
    def has_stored(self) -> bool:
        """Whether a journal has added anything."""
        return bool(self._written)

    @property
    def epoch(self) -> int:
        """It changes whenever a run or an upkeep has changed the thread."""
        return self._known.row.epoch

    @property
    def inbox(self) -> _due.Inbox:
        with self._lock:
            if self._inbox is None:
                commit = partial(self._committer.submit, self._lease) if self._held is None else None
                self._inbox = _due.Inbox(self._lease, self._types, commit)
            return self._inbox

    def idempotency_key(self, task: str) -> str:
        """The key for the task with this id. A copy of a thread has its task ids, but keys of its own."""
        copy = self._run.before and self._run.before.metadata.get(COPY_ID)
        return task_id(copy.hex(), task) if copy else task

    async def load(self, ns: str, checkpoint_id: str | None) -> Saved | None:
        """The checkpoint with this id, or the newest. It sees what this run has appended."""
        with Reading(self._lease.backend.name, self._lease.thread_id):
            if (stored := await self._find(ns, checkpoint_id)) is None:
                return None
            try:
                if not ns and self._known.pieces.size > 8 * _LARGE_BYTES:  # Most of that is decoded already.
                    return await in_thread(self._decode, stored, {})
                return self._decode(stored, {})
            except MissingPiece:
                known = self._known.pieces.codes
                codes = await self._lease.read(lambda thread: thread.pieces(stored.codes(), known))
                if sum(map(len, codes.values())) > _LARGE_BYTES:
                    return await in_thread(self._decode, stored, codes)
                return self._decode(stored, codes)

    async def _find(self, ns: str, checkpoint_id: str | None) -> Stored | None:
        if self._held is None:
            return await self._read(ns, checkpoint_id)
        with self._lock:
            held = self._held.checkpoints.items() if ns in self._written else ()
            own = [(id, body) for id, (at, body) in held if at == ns]
        stored: Stored | None
        if mine := [each for each in own if checkpoint_id in (None, each[0])]:
            stored = Stored(ns, mine[-1][0], parse(mine[-1][1], CheckpointBody), self._run.body, {}, True)
        else:
            stored = await self._read(ns, checkpoint_id)
        if stored is not None:
            stored.tasks.update(self._held.tasks.get((ns, stored.id), ()))
            stored.is_head &= not own or own[-1][0] == stored.id
        return stored

    async def _read(self, ns: str, checkpoint_id: str | None) -> Stored | None:
        if ns in self._written:
            await self.flush()
        elif self.is_new:
            return None
        found = self._known.head
        if ns or not (found and found.runs and checkpoint_id in (None, found.checkpoint.id)):
            found = await self._lease.read(lambda thread: thread.find(ns, checkpoint_id))
        return None if found is None else found.open(self._lease.envelope)

    def _decode(self, stored: Stored, codes: Mapping[int, bytes]) -> Saved:
        with self._lock:
            self._check_open()
            self._known.pieces.learn(codes)
            # A promise lets states share their parts, but it does not cover the results of tasks.
            for_tasks = Decoder(self._known.pieces, self._types) if self._trusts else None
            saved = stored.decode(self._decoder(), self._types, for_tasks)
            if (promises := self._known.promises) is not None:
                promises.add(saved.checkpoint.values)
                promises.add(saved.view or {})
            saved.code = StateCode(stored.id, bytes(stored.body.values))
            self._states.add(ref(saved.code, self._states.discard))
            self._limit = 0
            return saved

    def are_large(self, values: list[object]) -> bool:
        """Whether an append of `values` would hold up an event loop, unless `encode_ahead` comes first."""
        return self._encoder.pieces is not None and are_large(values, self._encoder.memo) and not blocks()

    async def encode_ahead(self, value: object) -> None:
        """Encode a value while the loop goes on. The append that stores it then only looks it over."""
        await in_slices(partial(self._encode, value), self._lock)

    def _encode(self, value: object, pause: Pause) -> None:
        """If the value is refused, the append says so."""
        memo, pieces = self._encoder.memo, self._known.pieces

        def give_way() -> bool:
            self._limit = 0  # Or another task's append would find these pieces unused, and forget them.
            if (has_paused := pause()) and (self._encoder.memo is not memo or self._lease.is_closed):
                raise ClaimLostError("What was encoded so far is of no more use.")
            return has_paused

        self._check_open()
        encoder = Encoder(pieces, memo, give_way)
        encoder.rest()
        try:
            encoder.encode(value, "")
            for number, code in (fresh := pieces.fresh):
                if give_way() and pieces.fresh is not fresh:  # Another task's append has taken them.
                    break
                self._wrapped[number] = self._lease.envelope.wrap(code, number)
        finally:
            self._encoder.rest()

    def journal(self, ns: str, base: Saved | None, metadata: Mapping[str, object] | None) -> Journal:
        """A journal for one graph run, which goes on from `base`. All of a log's share what they store."""
        journal = Journal(self, ns, base, metadata)
        with self._lock:
            self._states.add(ref(journal._newest, self._states.discard))
            if base is not None and not ns:
                with self._committer.lock:
                    self._run.body = replace(self._run.body, checkpoint_id=base.checkpoint.id)
        return journal

    def add_usage(self, usage: Mapping[str, int | float]) -> None:
        """Add to the totals of the run and the thread, with the next commit."""
        amounts = {str(key): int(n) if isinstance(n, int) else float(n) for key, n in usage.items()}
        with self._committer.lock:
            self._run.body = replace(self._run.body, usage=_bodies.add_usage(self._run.body.usage, amounts))

    @property
    def behind(self) -> bool:
        """Whether the run must `catch_up` before it starts more work."""
        return self._committer.is_behind(self._lease)

    async def catch_up(self) -> None:
        lease = self._lease
        while self.behind:
            await (self.flush() if lease.error or lease.landed.is_set else lease.landed.future())

    def flush(self) -> Awaitable[None]:
        """Wait until all that was appended is committed. Under `hold` nothing is, until `close`."""
        return self._committer.submit(self._lease)

    def discard(self, error: BaseException) -> None:
        """Store nothing that has not been sent yet. `close` then raises `error`."""
        self._committer.discard(self._lease, error)

    def close(
        self,
        status: RunStatus | None,
        *,
        error: str | None = None,
        interrupts: Sequence[Interrupt[object]] = (),
        alarm: Alarm | None = None,
    ) -> Awaitable[None]:
        """Commit what is left and give the thread back, whether or not the result is awaited.

        The first call decides how the run ended. With `None`, a run that stored nothing leaves no trace,
        and one that did has failed. The result may be awaited again after a cancellation.
        """
        with self._lock:
            if self._lease.is_closed:
                return self._lease
            try:
                if alarm is not None and status is not None:
                    self._set(alarm)
                if self._held is not None and self._written:
                    self._sweep(dict(self._known.pieces.fresh))
                    tasks = [(*at, *task) for at, held in self._held.tasks.items() for task in held.items()]
                    self._queue([(ns, id, body) for id, (ns, body) in self._held.checkpoints.items()], tasks)
                elif self._due:
                    self._queue([], [])
            except Exception as refused:
                self.discard(refused)
            pieces = self._known.pieces
            pieces.drop({number for number, _ in pieces.fresh})  # Encoded ahead, and never appended.
            try:
                asked = dumps(list(interrupts)) if interrupts else None
            except UnstorableValueError:  # The task's record was refused for the same reason.
                asked = None
            if status is not None:
                with self._committer.lock:
                    text = _bodies.printable(error)
                    self._run.body = replace(self._run.body, status=status, error=text, interrupts=asked)
            return self._committer.release(self._lease)

    # What a journal calls, with `_lock` held.

    def _check_open(self) -> None:
        if self._lease.is_closed:
            raise ClaimLostError(f"The run has ended, and no longer holds thread {self._lease.thread_id!r}.")

    def _set(self, alarm: Alarm) -> None:
        lease, run = self._lease, self._run
        make = partial(_due.alarm, lease.envelope, lease.thread_id, _due.TIMER, run.graph)
        self._due.append(make(alarm.at, run.number if alarm.unfinished else 0))
        if run.if_broken is None:
            run.if_broken = self._due[-1] if alarm.unfinished else make(0.0)

    def _decoder(self) -> Decoder:
        return Decoder(self._known.pieces, self._types, memo=self._encoder.memo)

    def _queue(self, checkpoints: Checkpoints, tasks: Tasks) -> None:
        """Hand these to the committer, with the pieces that encoding them made."""
        run, known, wrap = self._run, self._known, self._lease.envelope.wrap
        thread, number, seq, pieces = known.row.thread, run.number, run.last_seq, known.pieces
        batch, root, size = Batch(), None, 0
        for ns, id, body in checkpoints:
            seq += 1
            size += len(body) + _ROW_BYTES
            row = _new(CheckpointRow, (thread, key_of(ns), seq, id, number, wrap(body, salt_of(id, seq))))
            batch.checkpoints.append(row)
            if not ns:
                root = row
        head = known.head if root is None else Found(root, [], [], True)
        for _, id, key, body in tasks:
            size += len(body) + _ROW_BYTES
            batch.tasks.append(_new(TaskRow, (thread, id, key, number, wrap(body, salt_of(key, number)))))
            if head is not None and id == head.checkpoint.id:
                head = None
        if pieces.fresh:
            for piece, code in pieces.fresh:
                size += len(code) + _ROW_BYTES
                body = self._wrapped.pop(piece, b"") or wrap(code, piece)
                batch.pieces.append(_new(PieceRow, (thread, piece, body)))
            pieces.fresh = []
        known.head = head
        if self._due:
            batch.due, self._due = self._due, []
        with self._committer.lock:
            run.last_seq, run.last_piece = seq, pieces.last
            if root is not None:
                run.body = replace(run.body, checkpoint_id=root.id)
            self._committer.add(self._lease, batch, size)

    def _trim(self) -> None:
        """Keep what the run remembers within a few times what it needs."""
        used = self._known.pieces.size + self._encoder.memo.size
        if not self._limit:
            self._limit = _MEMORY + 4 * used
        elif used > self._limit:
            self._sweep(self._known.pieces.codes)
            self._encoder.forget()
            self._limit = 0

    def _sweep(self, codes: Mapping[int, bytes]) -> None:
        """Forget those of these pieces that no current state, and no row that is kept back, refers to."""
        roots = [state.code for each in [*self._states] if (state := each()) is not None]
        if self._held is not None:
            roots += (body for _, body in self._held.checkpoints.values())
            roots += (body for tasks in self._held.tasks.values() for body in tasks.values())
        needed = reachable(roots, lambda numbers: {number: codes.get(number, NIL) for number in numbers})
        self._known.pieces.drop(codes.keys() - needed.keys())


class Journal:
    """The checkpoints and tasks of one graph run. Its methods encode at once and never wait."""

    __slots__ = (
        "_base",
        "_base_id",
        "_codes",
        "_keys",
        "_log",
        "_metadata",
        "_newest",
        "_ns",
        "_place",
        "_promise",
        "_viewed",
    )

    def __init__(
        self, log: ThreadLog, ns: str, base: Saved | None, metadata: Mapping[str, object] | None
    ) -> None:
        self._log, self._ns = log, ns
        self._metadata = {**log._metadata, **metadata} if metadata else log._metadata
        self._place: list[object] | None = None
        if is_long(ns) and log._encoder.pieces is not None:
            self._place, metadata = _bodies.place_of(ns, metadata)
        self._codes = _bodies.dump_own_metadata(ns, metadata)
        self._base = base
        """Until the next checkpoint."""
        self._base_id = None if base is None else base.checkpoint.id
        self._newest = StateCode(self._base_id or "", base.code.code if base and base.code else b"\x80")
        self._keys: dict[str, StoredKey] = {}
        self._viewed = self._base_id if base and base.view is not None else None
        """The last checkpoint that was given a view."""
        promises = log._known.promises
        self._promise = promises.add(base.checkpoint.values) if promises and base else None

    def recorded(self) -> dict[str, object]:
        """A new copy of the values of the newest checkpoint, as they were when it was appended or loaded."""
        log = self._log
        with log._lock:
            log._check_open()
            values: dict[str, object] = log._decoder().decode(self._newest.code)
            if log._known.promises is not None:
                log._known.promises.add(values)
            return values

    def append(self, *entries: Entry, wake: bool = True, untouched: bool = False) -> None:
        """Encode the entries and queue them for one commit. If one cannot be stored, none is.

        It sets each checkpoint's `created_at`, `run_id` and `metadata`. With `wake=False` the entries wait
        for the next `flush`, `close` or waking append. `untouched` says that no code of the program's has
        had the loaded state, which then need not be looked over again.
        """
        log = self._log
        encoder, pieces, held = log._encoder, log._known.pieces, log._held
        checkpoints: Checkpoints = []
        tasks: Tasks = []
        with log._lock:
            log._check_open()
            if not (untouched and self._base is not None and not self._base.tasks):
                encoder.rest()
            newest, older = self._newest, len(pieces.fresh)
            before = self._base, self._keys, self._viewed, newest.id, newest.code
            try:
                for entry in entries:
                    if isinstance(entry, CheckpointEntry):
                        self._add_checkpoint(entry, checkpoints, tasks)
                    elif isinstance(entry, TaskEntry):
                        body = _bodies.task_body(encoder, entry.record)
                        tasks.append((self._ns, entry.checkpoint_id, entry.record.key, body))
                    elif isinstance(entry, WakeEntry):  # It comes last, so nothing can fail after it.
                        log._due += (event.row for event in entry.taken)
                        if entry.keeps_waking:
                            log._set(Alarm(0.0, unfinished=True))
                    else:
                        self._add_view(entry.checkpoint_id, entry.values, tasks)
                if not (checkpoints or tasks):
                    return
                if held is None:
                    log._queue(checkpoints, tasks)
            except BaseException:
                self._base, self._keys, self._viewed, newest.id, newest.code = before
                pieces.drop({number for number, _ in pieces.fresh[older:]})
                encoder.forget()
                raise
            if held is not None:
                self._keep_back(held, before[3], checkpoints, tasks)
            log._written.add(self._ns)
            log._trim()
        if wake and held is None:
            log._committer.submit(log._lease, False)

    def _keep_back(self, held: _Held, last: str, checkpoints: Checkpoints, tasks: Tasks) -> None:
        for ns, id, key, body in tasks:
            held.tasks.setdefault((ns, id), {})[key] = body
        for ns, id, body in checkpoints:
            if last != self._base_id:
                held.checkpoints.pop(last, None)
                held.tasks.pop((ns, last), None)
            held.checkpoints[last := id] = ns, body

    def _add_checkpoint(self, entry: CheckpointEntry, checkpoints: Checkpoints, tasks: Tasks) -> None:
        log, checkpoint = self._log, entry.checkpoint
        parent = checkpoint.parent_id if log._held is None else self._base_id
        if parent and log._held is None:
            for record in entry.finished:
                tasks.append((self._ns, parent, record.key, _bodies.task_body(log._encoder, record)))
        try:
            if log._known.promises is not None:
                self._check_promises(log._known.promises, entry)
            if checkpoint.source != "input" or not self._is_as_loaded(checkpoint.values):
                self._keys, self._newest.code = log._encoder.state(
                    checkpoint.values, entry.written, self._keys
                )
            checkpoint.created_at = entry.created_at or time.time()
            body = _bodies.checkpoint_body(log._encoder, checkpoint, parent, self._codes, self._newest.code)
        except UnstorableValueError as error:
            raise _bodies.blame(error, checkpoint.nodes) from error.__cause__
        if self._place is not None:
            body.place = Raw(log._encoder.encode(self._place, "The namespace"))
        checkpoint.run_id, checkpoint.metadata = log._run.body.run_id, self._metadata
        checkpoints.append((self._ns, checkpoint.id, pack(body)))
        self._base, self._newest.id = None, checkpoint.id

    def _check_promises(self, promises: Promises, entry: CheckpointEntry) -> None:
        if self._promise is not None:
            promises.check_step(self._promise)
        if entry.written is None and not self._ns:  # As when the call ends.
            promises.check_call()
        self._promise = promises.add(entry.checkpoint.values)

    def _is_as_loaded(self, values: dict[str, object]) -> bool:
        """An input's checkpoint has the state from before the input: what was loaded, unless tasks added."""
        if self._base is None or self._base.code is None or self._base.tasks:
            return False
        loaded = self._base.checkpoint.values
        return [*values] == [*loaded] and all(map(is_, values.values(), loaded.values()))

    def _add_view(self, checkpoint_id: str, values: dict[str, object] | None, tasks: Tasks) -> None:
        try:
            code = NIL if values is None else self._log._encoder.state(values, None, self._keys)[1]
        except UnstorableValueError as error:
            raise _bodies.blame(error, ()) from error.__cause__
        is_newest = checkpoint_id == self._newest.id
        if is_newest and code == self._newest.code:
            code = NIL
        if code != NIL or checkpoint_id == self._viewed or not is_newest:
            tasks.append((self._ns, checkpoint_id, VIEW, code))
            self._viewed = checkpoint_id if is_newest else self._viewed
