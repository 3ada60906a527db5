"""SQLite as a back end."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from itertools import compress, starmap
from operator import ne

from aiograph._db.base import Sql
from aiograph._db.sqlite import SqliteDatabase
from aiograph._db.sqlite_connections import Source
from aiograph.checkpoint._sql import RUNS, THREADS, SqlBackend, SqlRows, thread_row
from aiograph.checkpoint.backend import Batch, CheckpointRow, DueRow, PieceRow, RunRow, TaskRow, ThreadRow
from aiograph.checkpoint.sqlite._schema import SCHEMA

_NUMBER = 2**32 - 1
_PIECES = f"SELECT id >> 32, id & {_NUMBER}, body FROM aiograph_pieces"
_piece_row = partial(tuple.__new__, PieceRow)


def _replacing(table: str, fields: Sequence[str]) -> str:
    return f"REPLACE INTO aiograph_{table} ({', '.join(fields)}) VALUES {{}}"


_SAVE_THREADS = (
    f"INSERT INTO aiograph_threads ({', '.join(ThreadRow._fields)}) VALUES {{}} ON CONFLICT (thread) "
    f"DO UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in ThreadRow._fields[2:])}"
)
_SAVE_RUNS = _replacing("runs", RunRow._fields)
_SAVE_CHECKPOINTS = _replacing("checkpoints", CheckpointRow._fields)
_SAVE_TASKS = _replacing("tasks", TaskRow._fields)
_SAVE_PIECES = _replacing("pieces", ("id", "body"))
_SAVE_DUE = _replacing("due", DueRow._fields)
_COUNT_HELD = """SELECT count(*) FROM (VALUES {}) CROSS JOIN aiograph_threads
    ON thread = column1 AND claim IS column2 AND epoch = column3 AND last_run = column4"""


@lru_cache(maxsize=256)
def _update_if(changed: tuple[bool, ...]) -> str:
    """It names only the columns that change, so that the indexes on the others are left alone."""
    settings = ", ".join(f"{name} = ?" for name in compress(ThreadRow._fields, changed))
    held = "thread = ? AND claim IS ? AND epoch = ? AND last_run = ?"
    return f"UPDATE aiograph_threads SET {settings} WHERE {held}"


def _save_contents(sql: Sql, batch: Batch) -> None:
    """All but the rows of the threads themselves."""
    if batch.runs:
        sql.for_rows(_SAVE_RUNS, batch.runs)
    if batch.checkpoints:
        sql.for_rows(_SAVE_CHECKPOINTS, batch.checkpoints)
    if batch.tasks:
        sql.for_rows(_SAVE_TASKS, batch.tasks)
    if batch.pieces:
        sql.for_rows(_SAVE_PIECES, [(thread << 32 | number, body) for thread, number, body in batch.pieces])
    if batch.due:
        sql.for_rows(_SAVE_DUE, batch.due)


class SqliteRows(SqlRows):
    def threads(self, thread_ids: Collection[str]) -> list[ThreadRow]:
        return [*map(thread_row, self.sql.for_keys(THREADS + " WHERE thread_id IN {}", thread_ids))]

    def claims(self, thread_ids: Collection[str]) -> dict[str, str | None]:
        statement = "SELECT thread_id, claim FROM aiograph_threads WHERE thread_id IN {}"
        return dict(self.sql.for_keys(statement, thread_ids))

    def keyed_run(self, thread: int, request_key: str) -> RunRow | None:
        where = "INDEXED BY aiograph_runs_by_key WHERE thread = ? AND request_key = ?"
        found = self.sql.all(f"{RUNS} {where} ORDER BY run DESC LIMIT 1", thread, request_key)
        return next(starmap(RunRow, found), None)

    def pieces(self, thread: int, numbers: Collection[int] | None) -> list[PieceRow]:
        first = thread << 32
        if numbers is None:
            found = self.sql.all(_PIECES + " WHERE id BETWEEN ? AND ?", first, first | _NUMBER)
        else:
            ids = [first + number for number in sorted(numbers) if 0 < number <= _NUMBER]
            found = self.sql.for_keys(_PIECES + " WHERE id IN {}", ids)
        return [*map(_piece_row, found)]

    def add_threads(self, thread_ids: Collection[str]) -> None:
        self.sql.for_rows("INSERT OR IGNORE INTO aiograph_threads (thread_id) VALUES {}", [*zip(thread_ids)])

    def save(self, batch: Batch) -> None:
        self.sql.for_rows(_SAVE_THREADS, batch.threads)
        _save_contents(self.sql, batch)

    def remove(self, batch: Batch) -> None:
        def delete(table: str, where: str, keys: Sequence[Sequence[object]]) -> None:
            for key in keys:
                self.sql.run(f"DELETE FROM aiograph_{table} WHERE {where}", *key)

        delete("runs", "thread = ? AND run = ?", [row[:2] for row in batch.runs])
        delete("checkpoints", "thread = ? AND ns = ? AND seq = ?", [row[:3] for row in batch.checkpoints])
        delete(
            "tasks", "thread = ? AND checkpoint_id = ? AND key = ? AND run = ?", [r[:4] for r in batch.tasks]
        )
        delete("pieces", "id = ?", [(row.thread << 32 | row.number,) for row in batch.pieces])
        delete("due", "thread_id = ? AND key = ?", [row[:2] for row in batch.due])
        for table in ("threads", "runs", "checkpoints", "tasks"):
            delete(table, "thread = ?", [row[:1] for row in batch.threads])
        ranges = [(row.thread << 32, row.thread << 32 | _NUMBER) for row in batch.threads]
        delete("pieces", "id BETWEEN ? AND ?", ranges)


class SqliteBackend(SqlBackend):
    database: SqliteDatabase

    def __init__(self, source: Source, synchronous: str = "FULL", read_only: bool = False) -> None:
        super().__init__(SqliteDatabase(source, SCHEMA, synchronous, read_only), SqliteRows)

    def save_if(self, expected: Sequence[ThreadRow], batch: Batch, durable: bool) -> bool:
        if len(expected) == len(batch.threads) == 1:
            return self._save_one_if(expected, batch, durable)
        with self.write(durable) as rows:
            assert isinstance(rows, SqliteRows)
            marks = [(row.thread, row.claim, row.epoch, row.last_run) for row in expected]
            if held := rows.sql.total(_COUNT_HELD, marks) == len(marks):
                rows.save(batch)
        return held

    def _save_one_if(self, expected: Sequence[ThreadRow], batch: Batch, durable: bool) -> bool:
        """One narrow statement both checks and changes the thread's row."""
        [old], [new] = expected, batch.threads
        if not any(changed := (*map(ne, old, new),)):
            return False
        values = *compress(new, changed), old.thread, old.claim, old.epoch, old.last_run
        with self.write(durable) as rows:
            assert isinstance(rows, SqliteRows)
            if held := rows.sql.count(_update_if(changed), *values) == 1:
                _save_contents(rows.sql, batch)
        return held

    def backup(self, path: str | os.PathLike[str]) -> bool:
        if not self.in_memory:
            self.database.backup(path)
        return not self.in_memory
