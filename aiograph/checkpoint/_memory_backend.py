"""A back end that keeps its rows in dicts."""

from __future__ import annotations

import itertools
import os
import threading
from bisect import bisect_left, bisect_right, insort
from collections.abc import Collection, Iterable
from operator import attrgetter, itemgetter
from weakref import WeakSet

from aiograph.checkpoint.backend import (
    Backend,
    Batch,
    CheckpointRow,
    DueRow,
    PieceRow,
    Rows,
    RunRow,
    TaskRow,
    ThreadRow,
)

_seq, _first = attrgetter("seq"), itemgetter(0)


class _Thread:
    __slots__ = ("by_id", "checkpoints", "keyed", "pieces", "runs", "tasks")

    def __init__(self) -> None:
        self.runs: dict[int, RunRow] = {}
        self.keyed: dict[str, RunRow] = {}
        self.checkpoints: dict[str, list[CheckpointRow]] = {}
        self.by_id: dict[tuple[str, str], CheckpointRow] = {}
        self.tasks: dict[str, dict[tuple[str, int], TaskRow]] = {}
        self.pieces: dict[int, PieceRow] = {}


class MemoryBackend(Backend, Rows):
    """Its own transaction: a lock is enough where no write can fail."""

    name = "memory"
    in_memory = True

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._rows: dict[str, ThreadRow] = {}
        self._data: dict[int, _Thread] = {}
        self._due: dict[str, dict[str, DueRow]] = {}
        self._times: dict[str, list[tuple[float, str, str]]] = {}
        """For each kind, the time, thread and key of its rows that have a time, in order."""
        _backends.add(self)

    def __enter__(self) -> Rows:
        self.lock.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    def read(self) -> MemoryBackend:
        return self

    def write(self, durable: bool) -> MemoryBackend:
        return self

    def close(self) -> None:
        """It has no connections."""

    def threads(self, thread_ids: Collection[str]) -> list[ThreadRow]:
        return [self._rows[id] for id in thread_ids if id in self._rows]

    def all_threads(self, graph: str | None) -> Iterable[ThreadRow]:
        found = (row for row in self._rows.values() if graph in (None, row.graph))
        return sorted(found, key=attrgetter("updated_at", "thread"), reverse=True)

    def runs(self, thread: int, numbers: Collection[int] | None) -> list[RunRow]:
        runs = self._data[thread].runs
        return [runs[number] for number in (runs if numbers is None else numbers) if number in runs]

    def keyed_run(self, thread: int, request_key: str) -> RunRow | None:
        return self._data[thread].keyed.get(request_key)

    def checkpoint(self, thread: int, ns: str, id: str) -> CheckpointRow | None:
        return self._data[thread].by_id.get((ns, id))

    def checkpoints(
        self, thread: int, ns: str, above: int, below: int, limit: int, oldest_first: bool
    ) -> list[CheckpointRow]:
        rows = self._data[thread].checkpoints.get(ns, [])
        start, end = bisect_right(rows, above, key=_seq), bisect_left(rows, below, key=_seq)
        return (
            rows[start : min(end, start + limit)]
            if oldest_first
            else rows[max(start, end - limit) : end][::-1]
        )

    def namespaces(self, thread: int, prefix: str) -> list[str]:
        return [ns for ns, rows in self._data[thread].checkpoints.items() if rows and ns.startswith(prefix)]

    def tasks(self, thread: int, checkpoint_ids: Collection[str] | None) -> list[TaskRow]:
        tasks = self._data[thread].tasks
        ids = tasks if checkpoint_ids is None else checkpoint_ids
        return [row for id in ids if id in tasks for row in tasks[id].values()]

    def pieces(self, thread: int, numbers: Collection[int] | None) -> list[PieceRow]:
        pieces = self._data[thread].pieces
        return [pieces[number] for number in (pieces if numbers is None else numbers) if number in pieces]

    def due(self, kinds: Collection[str] | None, until: float) -> list[DueRow]:
        lists = (self._times.get(kind, []) for kind in (self._times if kinds is None else kinds))
        found = sorted(each for times in lists for each in times[: bisect_right(times, until, key=_first)])
        return [self._due[thread_id][key] for _, thread_id, key in found]

    def due_of(
        self, thread_id: str, kind: str | None = None, limit: int | None = None, latest_first: bool = False
    ) -> list[DueRow]:
        found = (row for row in self._due.get(thread_id, {}).values() if kind in (None, row.kind))
        return sorted(found, key=lambda row: row.at or 0.0, reverse=latest_first)[:limit]

    def swap_due(self, old: DueRow | None, new: DueRow | None) -> bool:
        row = old or new
        if row is None or self._due.get(row.thread_id, {}).get(row.key) != old:
            return False
        self._set_due(row.thread_id, row.key, new)
        return True

    def _set_due(self, thread_id: str, key: str, row: DueRow | None) -> None:
        rows = self._due.setdefault(thread_id, {})
        if (old := rows.pop(key, None)) is not None and old.at is not None:
            times = self._times[old.kind]
            del times[bisect_left(times, (old.at, thread_id, key))]
        if row is not None:
            rows[key] = row
            if row.at is not None:
                insort(self._times.setdefault(row.kind, []), (row.at, thread_id, key))
        if not rows:
            del self._due[thread_id]

    def add_threads(self, thread_ids: Collection[str]) -> None:
        for id in thread_ids:
            if id not in self._rows:
                row = self._rows[id] = ThreadRow(next(self._numbers), id)
                self._data[row.thread] = _Thread()

    def save(self, batch: Batch) -> None:
        data = self._data
        for row in batch.threads:
            self._rows[row.thread_id] = row
        for run in batch.runs:
            data[run.thread].runs[run.run] = run
            if run.request_key is not None:
                data[run.thread].keyed[run.request_key] = run
        for checkpoint in batch.checkpoints:
            thread = data[checkpoint.thread]
            rows = thread.checkpoints.setdefault(checkpoint.ns, [])
            if old := thread.by_id.get((checkpoint.ns, checkpoint.id)):
                rows.remove(old)
            insort(rows, checkpoint, key=_seq)
            thread.by_id[checkpoint.ns, checkpoint.id] = checkpoint
        for task in batch.tasks:
            data[task.thread].tasks.setdefault(task.checkpoint_id, {})[task.key, task.run] = task
        for piece in batch.pieces:
            data[piece.thread].pieces[piece.number] = piece
        for due in batch.due:
            self._set_due(due.thread_id, due.key, due)

    def remove(self, batch: Batch) -> None:
        data = self._data
        for run in batch.runs:
            del data[run.thread].runs[run.run]
        for number in {run.thread for run in batch.runs}:
            runs = sorted(data[number].runs.values())
            data[number].keyed = {run.request_key: run for run in runs if run.request_key is not None}
        for checkpoint in batch.checkpoints:
            del data[checkpoint.thread].by_id[checkpoint.ns, checkpoint.id]
        for number, ns in {(checkpoint.thread, checkpoint.ns) for checkpoint in batch.checkpoints}:
            thread = data[number]
            if kept := [row for row in thread.checkpoints.pop(ns) if (ns, row.id) in thread.by_id]:
                thread.checkpoints[ns] = kept
        for task in batch.tasks:
            tasks = data[task.thread].tasks
            del tasks[task.checkpoint_id][task.key, task.run]
            if not tasks[task.checkpoint_id]:
                del tasks[task.checkpoint_id]
        for piece in batch.pieces:
            del data[piece.thread].pieces[piece.number]
        for due in batch.due:
            self._set_due(due.thread_id, due.key, None)
        for row in batch.threads:
            del self._rows[row.thread_id], data[row.thread]


_backends: WeakSet[MemoryBackend] = WeakSet()


def _after_fork() -> None:
    for backend in _backends:  # A thread that the child lacks may hold the lock, or a claim.
        backend.lock = threading.RLock()
        backend.save(
            Batch(threads=[row._replace(claim=None) for row in backend.all_threads(None) if row.claim])
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
