"""The statements. Rows go many to a statement, since each statement gives up the GIL and must win it back."""

from __future__ import annotations

import sqlite3
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import chain, starmap
from typing import Any

from aiograph.checkpoint.backend import Batch, CheckpointRow, PieceRow, Rows, RunRow, TaskRow, ThreadRow

_ROWS = 64
_NUMBER = 2**32 - 1
_THREADS = f"SELECT {', '.join(ThreadRow._fields)} FROM aiograph_threads"
_RUNS = f"SELECT {', '.join(RunRow._fields)} FROM aiograph_runs"
_CHECKPOINTS = f"SELECT {', '.join(CheckpointRow._fields)} FROM aiograph_checkpoints"
_TASKS = f"SELECT {', '.join(TaskRow._fields)} FROM aiograph_tasks WHERE thread = ?"
_PIECES = f"SELECT id >> 32, id & {_NUMBER}, body FROM aiograph_pieces"
_SAVE_THREADS = (
    f"INSERT INTO aiograph_threads ({', '.join(ThreadRow._fields)}) VALUES {{}} ON CONFLICT (thread) "
    f"DO UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in ThreadRow._fields[2:])}"
)
_SAVE_RUNS = f"REPLACE INTO aiograph_runs ({', '.join(RunRow._fields)}) VALUES {{}}"
_SAVE_CHECKPOINTS = f"REPLACE INTO aiograph_checkpoints ({', '.join(CheckpointRow._fields)}) VALUES {{}}"
_SAVE_TASKS = f"REPLACE INTO aiograph_tasks ({', '.join(TaskRow._fields)}) VALUES {{}}"


@lru_cache(maxsize=1024)
def _repeat(statement: str, width: int, count: int) -> str:
    marks = f"({','.join('?' * width)})" if width else "?"
    return statement.format(",".join([marks] * count))


def _groups(items: Sequence[Any]) -> Sequence[Sequence[Any]]:
    """In few different sizes, so that SQLite has few statements to compile."""
    if len(items) <= 4:
        return (items,) if items else ()
    groups, at = [], 0
    while left := len(items) - at:
        size = left if left <= 4 else min(_ROWS, 1 << left.bit_length() - 1)
        groups.append(items[at : at + size])
        at += size
    return groups


class SqliteRows(Rows):
    def __init__(self, cursor: sqlite3.Cursor) -> None:
        self._cursor = cursor

    def _all(self, statement: str, *parameters: Any) -> list[Any]:
        return self._cursor.execute(statement, parameters).fetchall()

    def _among(self, statement: str, items: Iterable[Any], *first: Any) -> list[Any]:
        found: list[Any] = []
        for group in _groups(list(items)):
            found += self._cursor.execute(_repeat(statement, 0, len(group)), (*first, *group))
        return found

    def _insert(self, statement: str, rows: Sequence[Sequence[Any]], *, small_bodies: bool = False) -> None:
        for group in _groups(rows):
            width, values = len(group[0]), [*chain.from_iterable(group)]
            if small_bodies:  # sqlite3 binds a bytearray at once, but looks for an adapter for bytes.
                values[width - 1 :: width] = map(bytearray, values[width - 1 :: width])
            self._cursor.execute(_repeat(statement, width, len(group)), values)

    def threads(self, thread_ids: Collection[str]) -> list[ThreadRow]:
        return list(map(ThreadRow._make, self._among(_THREADS + " WHERE thread_id IN ({})", thread_ids)))

    def all_threads(self, graph: str | None) -> Iterable[ThreadRow]:
        order = "ORDER BY updated_at DESC, thread DESC"
        found = self._all(
            f"SELECT thread FROM aiograph_threads WHERE ? IS NULL OR graph = ? {order}", graph, graph
        )
        for group in _groups([thread for (thread,) in found]):
            yield from map(ThreadRow._make, self._among(f"{_THREADS} WHERE thread IN ({{}}) {order}", group))

    def runs(self, thread: int, numbers: Collection[int] | None) -> list[RunRow]:
        if numbers is None:
            return list(starmap(RunRow, self._all(_RUNS + " WHERE thread = ?", thread)))
        return list(
            starmap(RunRow, self._among(_RUNS + " WHERE thread = ? AND run IN ({})", numbers, thread))
        )

    def keyed_run(self, thread: int, request_key: str) -> RunRow | None:
        where = (
            "INDEXED BY aiograph_runs_by_key WHERE thread = ? AND request_key = ? ORDER BY run DESC LIMIT 1"
        )
        return next(starmap(RunRow, self._all(f"{_RUNS} {where}", thread, request_key)), None)

    def checkpoint(self, thread: int, ns: str, id: str) -> CheckpointRow | None:
        found = self._all(_CHECKPOINTS + " WHERE thread = ? AND ns = ? AND id = ?", thread, ns, id)
        return next(starmap(CheckpointRow, found), None)

    def checkpoints(
        self, thread: int, ns: str, above: int, below: int, limit: int, oldest_first: bool
    ) -> list[CheckpointRow]:
        where = "WHERE thread = ? AND ns = ? AND seq > ? AND seq < ?"
        statement = f"{_CHECKPOINTS} {where} ORDER BY seq {'ASC' if oldest_first else 'DESC'} LIMIT ?"
        return list(starmap(CheckpointRow, self._all(statement, thread, ns, above, below, limit)))

    def namespaces(self, thread: int, prefix: str) -> list[str]:
        statement = "SELECT DISTINCT ns FROM aiograph_checkpoints WHERE thread = ? AND ns >= ? AND ns < ?"
        return [ns for (ns,) in self._all(statement, thread, prefix, prefix + "\U0010ffff")]

    def tasks(self, thread: int, checkpoint_ids: Collection[str] | None) -> list[TaskRow]:
        if checkpoint_ids is None:
            return list(starmap(TaskRow, self._all(_TASKS, thread)))
        return list(
            starmap(TaskRow, self._among(_TASKS + " AND checkpoint_id IN ({})", checkpoint_ids, thread))
        )

    def pieces(self, thread: int, numbers: Collection[int] | None) -> list[PieceRow]:
        if numbers is None:
            found = self._all(_PIECES + " WHERE id BETWEEN ? AND ?", thread << 32, thread << 32 | _NUMBER)
        else:
            ids = sorted(thread << 32 | number for number in numbers if 0 < number <= _NUMBER)
            found = self._among(_PIECES + " WHERE id IN ({})", ids)
        return list(starmap(PieceRow, found))

    def add_threads(self, thread_ids: Collection[str]) -> None:
        self._insert(
            "INSERT OR IGNORE INTO aiograph_threads (thread_id) VALUES {}", [(id,) for id in thread_ids]
        )

    def save(self, batch: Batch) -> None:
        self._insert(_SAVE_THREADS, batch.threads)
        if batch.runs:
            self._insert(_SAVE_RUNS, batch.runs)
        if batch.checkpoints:
            self._insert(_SAVE_CHECKPOINTS, batch.checkpoints, small_bodies=True)
        if batch.tasks:
            self._insert(_SAVE_TASKS, batch.tasks, small_bodies=True)
        if batch.pieces:
            pieces = [(thread << 32 | number, body) for thread, number, body in batch.pieces]
            self._insert("REPLACE INTO aiograph_pieces (id, body) VALUES {}", pieces)

    def remove(self, batch: Batch) -> None:
        def delete(table: str, where: str, keys: list[Any]) -> None:
            if keys:
                self._cursor.executemany(f"DELETE FROM aiograph_{table} WHERE {where}", keys)

        delete("runs", "thread = ? AND run = ?", [row[:2] for row in batch.runs])
        delete("checkpoints", "thread = ? AND ns = ? AND seq = ?", [row[:3] for row in batch.checkpoints])
        delete(
            "tasks", "thread = ? AND checkpoint_id = ? AND key = ? AND run = ?", [r[:4] for r in batch.tasks]
        )
        delete("pieces", "id = ?", [(row.thread << 32 | row.number,) for row in batch.pieces])
        for table in ("threads", "runs", "checkpoints", "tasks"):
            delete(table, "thread = ?", [row[:1] for row in batch.threads])
        ranges = [(row.thread << 32, row.thread << 32 | _NUMBER) for row in batch.threads]
        delete("pieces", "id BETWEEN ? AND ?", ranges)
