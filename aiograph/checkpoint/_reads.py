"""Reading one thread's rows inside a transaction."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TypeVar

from msgspec import Struct

from aiograph._waits import blocks
from aiograph.checkpoint._bodies import (
    NOTHING,
    CheckpointBody,
    RunBody,
    Stored,
    matches,
    open_row,
    parse_row,
    read_place,
)
from aiograph.checkpoint._codec.decode import Decoder
from aiograph.checkpoint._codec.pieces import MissingPiece, Pieces, reachable
from aiograph.checkpoint._envelope import Envelope
from aiograph.checkpoint._namespaces import KEPT, is_long, keys_of
from aiograph.checkpoint._records import Saved
from aiograph.checkpoint.backend import Backend, Batch, CheckpointRow, Rows, RunRow, TaskRow, ThreadRow
from aiograph.errors import CheckpointNotFoundError, DamagedDataError, StorageError, UnknownClassError

LAST = 2**62
_SCAN = 256
_T = TypeVar("_T")


async def read(backend: Backend, job: Callable[[Rows], _T]) -> _T:
    """Run `job` in a read transaction. A sync call runs it on its own thread."""
    return backend.read_now(job) if backend.in_memory or blocks() else await backend.aread(job)


class Reading(Struct):
    """A `with` block that adds the database and the thread to an error of the codec, which knows neither."""

    database: str
    thread_id: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and kind in (StorageError, DamagedDataError, MissingPiece, UnknownClassError):
            advice = " Restore a backup, or go on from a checkpoint that can still be read."
            if self.database not in (text := str(error)):
                text += advice if isinstance(error, DamagedDataError) else ""
                error.args = (f"Cannot read thread {self.thread_id!r} in {self.database}. {text}",)


class Found(Struct):
    """The rows of one checkpoint."""

    checkpoint: CheckpointRow
    runs: list[RunRow]
    tasks: list[TaskRow]
    is_head: bool

    def open(self, envelope: Envelope) -> Stored:
        row = self.checkpoint
        run = _run_of(row, {each.run: parse_row(envelope, each, RunBody) for each in self.runs})
        body = parse_row(envelope, row, CheckpointBody)
        return Stored(row.ns, row.id, body, run, _open_tasks(envelope, self.tasks), self.is_head)


def _run_of(row: CheckpointRow, runs: Mapping[int, RunBody]) -> RunBody:
    if row.run not in runs:
        raise DamagedDataError(f"The run that wrote checkpoint {row.id} is missing.")
    return runs[row.run]


def _open_tasks(envelope: Envelope, rows: list[TaskRow]) -> dict[str, bytes]:
    """Each run keeps its own record of a task, so that rolling one back uncovers the one before."""
    latest = {row.key: row for row in sorted(rows, key=lambda row: row.run)}
    return {key: open_row(envelope, row) for key, row in latest.items()}


class ThreadRows:
    """One thread, as a transaction sees it."""

    def __init__(self, rows: Rows, envelope: Envelope, row: ThreadRow) -> None:
        self.rows, self.envelope, self.row, self.number = rows, envelope, row, row.thread
        self._spelled: dict[str, str] = {}

    def _between(
        self, ns: str, above: int, below: int, limit: int, oldest_first: bool
    ) -> list[CheckpointRow]:
        found: list[CheckpointRow] = []
        for key in reversed(keys_of(ns)) if oldest_first else keys_of(ns):
            found += self.rows.checkpoints(self.number, key, above, below, limit, oldest_first)
        return found[:limit]

    def _with_id(self, ns: str, id: str) -> CheckpointRow | None:
        return next(filter(None, (self.rows.checkpoint(self.number, key, id) for key in keys_of(ns))), None)

    def head(self, ns: str) -> CheckpointRow | None:
        return next(iter(self._between(ns, 0, LAST, 1, False)), None)

    def namespaces(self, prefix: str) -> list[str]:
        """Those that start with `prefix`, sorted."""
        found = map(self.ns_of, self.rows.namespaces(self.number, prefix[:KEPT]))
        return sorted({ns for ns in found if ns.startswith(prefix)})

    def ns_of(self, key: str) -> str:
        """The namespace of the checkpoints whose rows have `key` as their `ns`."""
        if is_long(key) and key not in self._spelled:
            [row] = self.rows.checkpoints(self.number, key, 0, LAST, 1, False)
            self._spelled[key] = key if (body := self.body(row)).place == NOTHING else self._place(body)[0]
        return self._spelled.get(key, key)

    def _place(self, body: CheckpointBody) -> tuple[str, dict[str, str]]:
        return read_place(Decoder(Pieces(codes=self.pieces([bytes(body.place)]))).decode(body.place))

    def find(self, ns: str, checkpoint_id: str | None) -> Found | None:
        """The checkpoint with this id, or the newest."""
        rows, thread = self.rows, self.number
        row = newest = self.head(ns)
        if row is not None and checkpoint_id not in (None, row.id):
            row = self._with_id(ns, str(checkpoint_id))
        return row and Found(row, rows.runs(thread, [row.run]), rows.tasks(thread, [row.id]), row is newest)

    def body(self, row: CheckpointRow) -> CheckpointBody:
        return parse_row(self.envelope, row, CheckpointBody)

    def runs(self, numbers: set[int] | None = None) -> list[tuple[RunRow, RunBody]]:
        """These runs, or all, oldest first."""
        found = sorted(self.rows.runs(self.number, numbers))
        return [(row, parse_row(self.envelope, row, RunBody)) for row in found]

    def scan(
        self,
        ns: str,
        before: str | None = None,
        after: str | None = None,
        oldest_first: bool = False,
        step: int = _SCAN,
    ) -> Iterator[list[CheckpointRow]]:
        """The checkpoints between two ids, `step` at a time."""
        above = 0 if after is None else self._seq(ns, after)
        below = LAST if before is None else self._seq(ns, before)
        while found := self._between(ns, above, below, step, oldest_first):
            yield found
            if len(found) < step:
                return
            above, below = (found[-1].seq, below) if oldest_first else (above, found[-1].seq)

    def _seq(self, ns: str, checkpoint_id: str) -> int:
        if (row := self._with_id(ns, checkpoint_id)) is None:
            raise CheckpointNotFoundError(
                f"Thread {self.row.thread_id!r} has no checkpoint {checkpoint_id!r} to list from. It may "
                "have been pruned."
            )
        return row.seq

    def page(
        self,
        ns: str,
        scan: Iterable[list[CheckpointRow]],
        limit: int,
        wanted: Mapping[str, object] | None,
        types: Sequence[object],
    ) -> list[Stored]:
        """The first `limit` checkpoints of `scan` whose metadata has what is `wanted`."""
        if limit <= 0 or (newest := self.head(ns)) is None:
            return []

        def matching() -> Iterator[Stored]:
            for found in scan:
                runs = {row.run: body for row, body in self.runs({row.run for row in found})}
                for row in found:
                    stored = Stored(ns, row.id, self.body(row), _run_of(row, runs), {}, row.seq == newest.seq)
                    if not wanted or self._has(stored, wanted, types):
                        yield stored

        chosen = [*islice(matching(), limit)]
        tasks: dict[str, list[TaskRow]] = {stored.id: [] for stored in chosen}
        for task in self.rows.tasks(self.number, tasks.keys()):
            if task.checkpoint_id not in tasks:
                raise DamagedDataError("The index of tasks is out of order.")
            tasks[task.checkpoint_id].append(task)
        for stored in chosen:
            stored.tasks = _open_tasks(self.envelope, tasks[stored.id])
        return chosen

    def _has(self, stored: Stored, wanted: Mapping[str, object], types: Sequence[object]) -> bool:
        metadata = stored.searchable(types)
        if "parents" in wanted and stored.body.place != NOTHING:
            metadata["parents"] = self._place(stored.body)[1]
        return matches(metadata, wanted)

    def pieces(self, codes: Iterable[bytes], known: Mapping[int, bytes] | None = None) -> dict[int, bytes]:
        """All pieces that `codes` need. Those in `known` are not read again."""

        def fetch(numbers: set[int]) -> dict[int, bytes]:
            found = {number: known[number] for number in numbers if number in known} if known else {}
            if len(found) < len(numbers):
                for _, number, body in self.rows.pieces(self.number, numbers.difference(found)):
                    found[number] = self.envelope.unwrap(body, number)
            return found

        return reachable(codes, fetch)

    def decode(self, found: list[Stored], types: Sequence[object], lenient: bool) -> list[Saved]:
        pieces = Pieces()
        pieces.codes = self.pieces([code for stored in found for code in stored.codes()])
        decoder = Decoder(pieces, types, lenient)
        return [stored.decode(decoder, types) for stored in found]

    def load(self, ns: str, id: str | None, types: Sequence[object], lenient: bool) -> Saved | None:
        found = self.find(ns, id)
        return None if found is None else self.decode([found.open(self.envelope)], types, lenient)[0]

    def checkpoints(self) -> list[CheckpointRow]:
        """All of them, oldest first."""
        keys = self.rows.namespaces(self.number, "")
        found = {row.seq: row for key in keys for page in self.scan(key) for row in page}
        return [found[seq] for seq in sorted(found)]

    def whole(self) -> Batch:
        rows, thread = self.rows, self.number
        runs, tasks, pieces = rows.runs(thread, None), rows.tasks(thread, None), rows.pieces(thread, None)
        return Batch([self.row], runs, self.checkpoints(), tasks, pieces, rows.due_of(self.row.thread_id))
