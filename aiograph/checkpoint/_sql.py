"""What the SQLite and the PostgreSQL back ends share."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import AbstractContextManager
from functools import partial
from itertools import starmap
from typing import Any, TypeVar

from msgspec import Struct

from aiograph._db.base import Database, Sql
from aiograph.checkpoint.backend import Backend, CheckpointRow, DueRow, Rows, RunRow, TaskRow, ThreadRow

_T = TypeVar("_T")
THREADS = f"SELECT {', '.join(ThreadRow._fields)} FROM aiograph_threads"
RUNS = f"SELECT {', '.join(RunRow._fields)} FROM aiograph_runs"
_CHECKPOINTS = f"SELECT {', '.join(CheckpointRow._fields)} FROM aiograph_checkpoints"
_TASKS = f"SELECT {', '.join(TaskRow._fields)} FROM aiograph_tasks"
_DUE = f"SELECT {', '.join(DueRow._fields)} FROM aiograph_due"
DUE_INDEXES = (
    "CREATE INDEX aiograph_due_by_time ON aiograph_due (kind, at) WHERE at IS NOT NULL",
    "CREATE INDEX aiograph_due_by_thread ON aiograph_due (thread_id, kind, at)",
)
INDEXES = {"aiograph_threads_newest": "aiograph_threads (updated_at, thread)"}
thread_row = partial(tuple.__new__, ThreadRow)  # A named tuple's own constructor takes three times as long.


class SqlRows(Rows):
    """The queries that are the same in both."""

    def __init__(self, sql: Sql, write: bool) -> None:
        self.sql = sql
        self.write = write

    def _of_thread(self, select: str, thread: int, column: str, keys: Collection[object] | None) -> list[Any]:
        if keys is None:
            return self.sql.all(f"{select} WHERE thread = ?", thread)
        return self.sql.for_keys(f"{select} WHERE thread = ? AND {column} IN {{}}", keys, thread)

    def all_threads(self, graph: str | None) -> Iterable[ThreadRow]:
        where, parameters = ("", ()) if graph is None else ("WHERE graph = ?", (graph,))
        statement = f"{THREADS} {where} ORDER BY updated_at DESC, thread DESC"
        return map(thread_row, self.sql.each(statement, *parameters))

    def runs(self, thread: int, numbers: Collection[int] | None) -> list[RunRow]:
        return [*starmap(RunRow, self._of_thread(RUNS, thread, "run", numbers))]

    def checkpoint(self, thread: int, ns: str, id: str) -> CheckpointRow | None:
        found = self.sql.all(f"{_CHECKPOINTS} WHERE thread = ? AND ns = ? AND id = ?", thread, ns, id)
        return next(starmap(CheckpointRow, found), None)

    def checkpoints(
        self, thread: int, ns: str, above: int, below: int, limit: int, oldest_first: bool
    ) -> list[CheckpointRow]:
        where = "WHERE thread = ? AND ns = ? AND seq > ? AND seq < ?"
        statement = f"{_CHECKPOINTS} {where} ORDER BY seq {'ASC' if oldest_first else 'DESC'} LIMIT ?"
        return [*starmap(CheckpointRow, self.sql.all(statement, thread, ns, above, below, limit))]

    def namespaces(self, thread: int, prefix: str) -> list[str]:
        statement = "SELECT DISTINCT ns FROM aiograph_checkpoints WHERE thread = ? AND ns >= ? AND ns < ?"
        return [ns for (ns,) in self.sql.all(statement, thread, prefix, prefix + "\U0010ffff")]

    def tasks(self, thread: int, checkpoint_ids: Collection[str] | None) -> list[TaskRow]:
        return [*starmap(TaskRow, self._of_thread(_TASKS, thread, "checkpoint_id", checkpoint_ids))]

    def _due(self, where: str, *parameters: object) -> list[DueRow]:
        return [*starmap(DueRow, self.sql.all(f"{_DUE} WHERE {where}", *parameters))]

    def _has_due(self) -> bool:
        """A database in format 1 can be read, and so copied, without that table."""
        return self.write or self.sql.has("aiograph_due")

    def due(self, kinds: Collection[str] | None, until: float) -> list[DueRow]:
        if kinds is None:
            return self._due("at <= ? ORDER BY at", until) if self._has_due() else []
        marks = ", ".join("?" * len(kinds))
        return self._due(f"kind IN ({marks}) AND at <= ? ORDER BY at", *kinds, until) if kinds else []

    def due_of(
        self, thread_id: str, kind: str | None = None, limit: int | None = None, latest_first: bool = False
    ) -> list[DueRow]:
        if kind is None:
            return self._due("thread_id = ?", thread_id) if self._has_due() else []
        order = f"ORDER BY at {'DESC' if latest_first else 'ASC'} LIMIT ?"
        return self._due(f"thread_id = ? AND kind = ? {order}", thread_id, kind, limit or 2**62)

    def due_with(self, thread_id: str, keys: Collection[str]) -> list[DueRow]:
        found = self.sql.for_keys(f"{_DUE} WHERE thread_id = ? AND key IN {{}}", keys, thread_id)
        return [*starmap(DueRow, found)]

    def swap_due(self, old: DueRow | None, new: DueRow | None) -> bool:
        if old is None:
            add = "INSERT INTO aiograph_due VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
            return new is not None and self.sql.count(add, *new) == 1
        at = "at IS NULL" if old.at is None else "at = ?"
        where = f"WHERE thread_id = ? AND key = ? AND kind = ? AND {at} AND body = ?"
        parts = [part for part in old if part is not None]
        if new is None:
            return self.sql.count(f"DELETE FROM aiograph_due {where}", *parts) == 1
        change = f"UPDATE aiograph_due SET kind = ?, at = ?, body = ? {where}"
        return self.sql.count(change, *new[2:], *parts) == 1


class _Transaction(Struct):
    """One of the database's, as `Rows`. It is a class because a generator costs more."""

    inner: AbstractContextManager[Sql]
    rows: Callable[[Sql, bool], SqlRows]
    write: bool

    def __enter__(self) -> Rows:
        return self.rows(self.inner.__enter__(), self.write)

    def __exit__(self, *raised: Any) -> bool | None:
        return self.inner.__exit__(*raised)


class SqlBackend(Backend):
    def __init__(self, database: Database, rows: Callable[[Sql, bool], SqlRows]) -> None:
        self.name, self.in_memory = database.name, database.in_memory
        self.database = database
        self._rows = rows

    def read(self) -> AbstractContextManager[Rows]:
        return _Transaction(self.database.transaction(False), self._rows, False)

    def aread(self, job: Callable[[Rows], _T]) -> Awaitable[_T]:
        return self.database.aread(lambda sql: job(self._rows(sql, False)))

    def write(self, durable: bool) -> AbstractContextManager[Rows]:
        return _Transaction(self.database.transaction(True, durable), self._rows, True)

    def attempt(self, job: Callable[[], _T]) -> _T:
        return self.database.attempt(job)

    def close(self) -> None:
        self.database.close()
