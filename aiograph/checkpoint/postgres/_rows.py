"""The statements. All the rows of a commit go in one, since each statement is a round trip."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import chain, starmap
from operator import itemgetter
from typing import Any

from aiograph.checkpoint.backend import Batch, CheckpointRow, PieceRow, Rows, RunRow, TaskRow, ThreadRow
from aiograph.checkpoint.postgres._database import Transaction

_ROWS = 250
"""For each table in one statement: this keeps within 65,535 parameters."""
_BYTES = 64 * 2**20
"""A message to the server holds at most 1 GiB."""


class _Table:
    def __init__(self, name: str, fields: Sequence[str], *key: str) -> None:
        self.name = name
        self.key = key
        self.key_of = itemgetter(*map(fields.index, key))
        self.width = len(fields)
        self.select = f"SELECT {', '.join(fields)} FROM aiograph_{name}"
        changes = ", ".join(f"{field} = excluded.{field}" for field in fields if field not in key)
        self.save = (
            f"{name} AS (INSERT INTO aiograph_{name} ({', '.join(fields)}) VALUES {{}} "
            f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET {changes})"
        )


_THREADS = _Table("threads", ThreadRow._fields, "thread")
_RUNS = _Table("runs", RunRow._fields, "thread", "run")
_CHECKPOINTS = _Table("checkpoints", CheckpointRow._fields, "thread", "ns", "id")
_TASKS = _Table("tasks", TaskRow._fields, "thread", "checkpoint_id", "key", "run")
_PIECES = _Table("pieces", PieceRow._fields, "thread", "number")
_TABLES = _THREADS, _RUNS, _CHECKPOINTS, _TASKS, _PIECES
_TEXTS = "ns", "id", "checkpoint_id", "key"


@lru_cache(maxsize=256)
def _marks(used: int, width: int, count: int) -> str:
    starts = range(used + 1, used + 1 + width * count, width)
    return ",".join(f"({','.join(f'${n}' for n in range(start, start + width))})" for start in starts)


class PostgresRows(Rows):
    def __init__(self, transaction: Transaction, locking: bool) -> None:
        self._transaction = transaction
        self._all = transaction.all
        # In one order, so that two commits do not each wait for the other.
        self._lock = " ORDER BY thread_id FOR UPDATE" if locking else ""

    def _among(self, table: _Table, thread: int, test: str, items: Collection[Any] | None) -> list[Any]:
        if items is None:
            return self._all(f"{table.select} WHERE thread = $1", thread)
        return self._all(f"{table.select} WHERE thread = $1 AND {test}", thread, list(items)) if items else []

    def threads(self, thread_ids: Collection[str]) -> list[ThreadRow]:
        statement = f"{_THREADS.select} WHERE thread_id = ANY ($1::text[]){self._lock}"
        return list(starmap(ThreadRow, self._all(statement, list(thread_ids))))

    def all_threads(self, graph: str | None) -> Iterable[ThreadRow]:
        where = "WHERE $1::text IS NULL OR graph = $1 ORDER BY updated_at DESC, thread DESC"
        return starmap(ThreadRow, self._transaction.each(f"{_THREADS.select} {where}", graph))

    def runs(self, thread: int, numbers: Collection[int] | None) -> list[RunRow]:
        return list(starmap(RunRow, self._among(_RUNS, thread, "run = ANY ($2::bigint[])", numbers)))

    def keyed_run(self, thread: int, request_key: str) -> RunRow | None:
        where = "WHERE thread = $1 AND request_key = $2 ORDER BY run DESC LIMIT 1"
        return next(starmap(RunRow, self._all(f"{_RUNS.select} {where}", thread, request_key)), None)

    def checkpoint(self, thread: int, ns: str, id: str) -> CheckpointRow | None:
        found = self._all(f"{_CHECKPOINTS.select} WHERE thread = $1 AND ns = $2 AND id = $3", thread, ns, id)
        return next(starmap(CheckpointRow, found), None)

    def checkpoints(
        self, thread: int, ns: str, above: int, below: int, limit: int, oldest_first: bool
    ) -> list[CheckpointRow]:
        where = "WHERE thread = $1 AND ns = $2 AND seq > $3 AND seq < $4"
        statement = f"{_CHECKPOINTS.select} {where} ORDER BY seq {'ASC' if oldest_first else 'DESC'} LIMIT $5"
        return list(starmap(CheckpointRow, self._all(statement, thread, ns, above, below, limit)))

    def namespaces(self, thread: int, prefix: str) -> list[str]:
        statement = "SELECT DISTINCT ns FROM aiograph_checkpoints WHERE thread = $1 AND ns >= $2 AND ns < $3"
        return [ns for (ns,) in self._all(statement, thread, prefix, prefix + "\U0010ffff")]

    def tasks(self, thread: int, checkpoint_ids: Collection[str] | None) -> list[TaskRow]:
        found = self._among(_TASKS, thread, "checkpoint_id = ANY ($2::text[])", checkpoint_ids)
        return list(starmap(TaskRow, found))

    def pieces(self, thread: int, numbers: Collection[int] | None) -> list[PieceRow]:
        return list(starmap(PieceRow, self._among(_PIECES, thread, "number = ANY ($2::bigint[])", numbers)))

    def add_threads(self, thread_ids: Collection[str]) -> None:
        self._transaction.run(
            "INSERT INTO aiograph_threads (thread_id) SELECT unnest($1::text[]) ON CONFLICT DO NOTHING",
            sorted(thread_ids),
        )

    def save(self, batch: Batch) -> None:
        # One statement may not change a row twice, so only the last row with each key is sent.
        left = {
            table: list({table.key_of(row): row for row in rows}.values())[::-1]
            for table in _TABLES
            if (rows := getattr(batch, table.name))
        }
        while any(left.values()):
            parts: list[str] = []
            parameters: list[Any] = []
            size = 0
            for table, rows in left.items():
                taken: list[Any] = []
                while rows and len(taken) < _ROWS and size < _BYTES:
                    taken.append(rows.pop())
                    size += len(taken[-1].body or b"")
                if taken:
                    parts.append(table.save.format(_marks(len(parameters), table.width, len(taken))))
                    parameters += chain.from_iterable(taken)
            self._transaction.run(f"WITH {', '.join(parts)} SELECT", *parameters)

    def remove(self, batch: Batch) -> None:
        run = self._transaction.run
        for table in _TABLES[1:]:
            if rows := getattr(batch, table.name):
                kinds = (
                    f"${n}::{'text' if name in _TEXTS else 'bigint'}[]" for n, name in enumerate(table.key, 1)
                )
                where = f"({', '.join(table.key)}) IN (SELECT * FROM unnest({', '.join(kinds)}))"
                columns = map(list, zip(*map(table.key_of, rows), strict=True))
                run(f"DELETE FROM aiograph_{table.name} WHERE {where}", *columns)
        if threads := [row.thread for row in batch.threads]:
            for table in _TABLES:
                run(f"DELETE FROM aiograph_{table.name} WHERE thread = ANY ($1::bigint[])", threads)
