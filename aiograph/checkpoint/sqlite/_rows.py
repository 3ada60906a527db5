"""The statements. Rows go many to a statement, since each statement gives up the GIL and must win it back."""

from __future__ import annotations

import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, starmap
from typing import Any

from aiograph.checkpoint.backend import Batch, CheckpointRow, PieceRow, Rows, RunRow, TaskRow, ThreadRow

_FEW, _ROWS = 4, 64
_NUMBER = 2**32 - 1
_THREADS = f"SELECT {', '.join(ThreadRow._fields)} FROM aiograph_threads"
_RUNS = f"SELECT {', '.join(RunRow._fields)} FROM aiograph_runs"
_CHECKPOINTS = f"SELECT {', '.join(CheckpointRow._fields)} FROM aiograph_checkpoints"
_TASKS = f"SELECT {', '.join(TaskRow._fields)} FROM aiograph_tasks WHERE thread = ?"
_PIECES = f"SELECT id >> 32, id & {_NUMBER}, body FROM aiograph_pieces"


class _Statement(dict[int, str]):
    """A statement by the number of items that its `{}` stands for. An item has `width` values, or is one."""

    def __init__(self, text: str, width: int = 0) -> None:
        self._text = text
        self._marks = f"({','.join('?' * width)})" if width else "?"

    def __missing__(self, count: int) -> str:
        return self.setdefault(count, self._text.format(",".join([self._marks] * count)))


def _replacing(table: str, fields: Sequence[str]) -> _Statement:
    return _Statement(f"REPLACE INTO aiograph_{table} ({', '.join(fields)}) VALUES {{}}", len(fields))


_NEWEST_FIRST = "ORDER BY updated_at DESC, thread DESC"
_THREADS_BY_ID = _Statement(_THREADS + " WHERE thread_id IN ({})")
_CLAIMS = _Statement("SELECT thread_id, claim FROM aiograph_threads WHERE thread_id IN ({})")
_THREADS_BY_NUMBER = _Statement(f"{_THREADS} WHERE thread IN ({{}}) {_NEWEST_FIRST}")
_SOME_RUNS = _Statement(_RUNS + " WHERE thread = ? AND run IN ({})")
_SOME_TASKS = _Statement(_TASKS + " AND checkpoint_id IN ({})")
_SOME_PIECES = _Statement(_PIECES + " WHERE id IN ({})")
_ADD_THREADS = _Statement("INSERT OR IGNORE INTO aiograph_threads (thread_id) VALUES {}", 1)
_SAVE_THREADS = _Statement(
    f"INSERT INTO aiograph_threads ({', '.join(ThreadRow._fields)}) VALUES {{}} ON CONFLICT (thread) "
    f"DO UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in ThreadRow._fields[2:])}",
    len(ThreadRow._fields),
)
_SAVE_RUNS = _replacing("runs", RunRow._fields)
_SAVE_CHECKPOINTS = _replacing("checkpoints", CheckpointRow._fields)
_SAVE_TASKS = _replacing("tasks", TaskRow._fields)
_SAVE_PIECES = _replacing("pieces", ("id", "body"))
_thread_row = partial(tuple.__new__, ThreadRow)  # A named tuple's own constructor takes three times as long.
_piece_row = partial(tuple.__new__, PieceRow)


def _groups(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """In few different sizes, so that SQLite has few statements to compile."""
    at = 0
    while left := len(items) - at:
        size = left if left <= _FEW else min(_ROWS, 1 << left.bit_length() - 1)
        yield items[at : at + size]
        at += size


class SqliteRows(Rows):
    def __init__(self, cursor: sqlite3.Cursor) -> None:
        self.connection = cursor.connection
        self.execute = cursor.execute

    def _all(self, statement: str, *parameters: Any) -> list[Any]:
        return self.execute(statement, parameters).fetchall()

    def _among(self, statement: _Statement, items: Collection[Any], *first: Any) -> list[Any]:
        if len(items) <= _FEW:
            return self.execute(statement[len(items)], (*first, *items)).fetchall()
        found: list[Any] = []
        padded = [*items, *[None] * (-len(items) % _ROWS)]  # One size, so that SQLite compiles one statement.
        for at in range(0, len(padded), _ROWS):
            found += self.execute(statement[_ROWS], (*first, *padded[at : at + _ROWS]))
        return found

    def _insert(
        self, statement: _Statement, rows: Sequence[tuple[Any, ...]], small_bodies: bool = False
    ) -> None:
        if len(rows) <= _FEW:
            self.execute(statement[len(rows)], sum(rows, ()))
            return
        for group in _groups(rows):
            width, values = len(group[0]), [*chain.from_iterable(group)]
            if small_bodies:  # sqlite3 binds a bytearray at once, but looks for an adapter for bytes.
                values[width - 1 :: width] = map(bytearray, values[width - 1 :: width])
            self.execute(statement[len(group)], values)

    def threads(self, thread_ids: Collection[str]) -> list[ThreadRow]:
        return [*map(_thread_row, self._among(_THREADS_BY_ID, thread_ids))]

    def claims(self, thread_ids: Collection[str]) -> dict[str, str | None]:
        return dict(self._among(_CLAIMS, thread_ids))

    def all_threads(self, graph: str | None) -> Iterable[ThreadRow]:
        found = self._all(
            f"SELECT thread FROM aiograph_threads WHERE ? IS NULL OR graph = ? {_NEWEST_FIRST}", graph, graph
        )
        for group in _groups([thread for (thread,) in found]):
            yield from map(_thread_row, self._among(_THREADS_BY_NUMBER, group))

    def runs(self, thread: int, numbers: Collection[int] | None) -> list[RunRow]:
        if numbers is None:
            return list(starmap(RunRow, self._all(_RUNS + " WHERE thread = ?", thread)))
        return list(starmap(RunRow, self._among(_SOME_RUNS, numbers, thread)))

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
        return list(starmap(TaskRow, self._among(_SOME_TASKS, checkpoint_ids, thread)))

    def pieces(self, thread: int, numbers: Collection[int] | None) -> list[PieceRow]:
        if numbers is None:
            found = self._all(_PIECES + " WHERE id BETWEEN ? AND ?", thread << 32, thread << 32 | _NUMBER)
        else:
            first = thread << 32
            ids = [first + number for number in sorted(numbers) if 0 < number <= _NUMBER]
            found = self._among(_SOME_PIECES, ids)
        return [*map(_piece_row, found)]

    def add_threads(self, thread_ids: Collection[str]) -> None:
        if thread_ids:
            self._insert(_ADD_THREADS, [(id,) for id in thread_ids])

    def save(self, batch: Batch) -> None:
        if batch.threads:
            self._insert(_SAVE_THREADS, batch.threads)
        if batch.runs:
            self._insert(_SAVE_RUNS, batch.runs)
        if batch.checkpoints:
            self._insert(_SAVE_CHECKPOINTS, batch.checkpoints, small_bodies=True)
        if batch.tasks:
            self._insert(_SAVE_TASKS, batch.tasks, small_bodies=True)
        if batch.pieces:
            pieces = [(thread << 32 | number, body) for thread, number, body in batch.pieces]
            self._insert(_SAVE_PIECES, pieces)

    def remove(self, batch: Batch) -> None:
        def delete(table: str, where: str, keys: list[Any]) -> None:
            if keys:
                self.connection.executemany(f"DELETE FROM aiograph_{table} WHERE {where}", keys)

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
