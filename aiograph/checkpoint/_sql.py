"""What the SQLite and the PostgreSQL back ends share."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import starmap
from typing import Any, TypeVar

from aiograph._db.base import Database, Sql
from aiograph.checkpoint.backend import Backend, CheckpointRow, Rows, RunRow, TaskRow, ThreadRow

_T = TypeVar("_T")
THREADS = f"SELECT {', '.join(ThreadRow._fields)} FROM aiograph_threads"
RUNS = f"SELECT {', '.join(RunRow._fields)} FROM aiograph_runs"
_CHECKPOINTS = f"SELECT {', '.join(CheckpointRow._fields)} FROM aiograph_checkpoints"
_TASKS = f"SELECT {', '.join(TaskRow._fields)} FROM aiograph_tasks"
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


class SqlBackend(Backend):
    def __init__(self, database: Database, rows: Callable[[Sql, bool], SqlRows]) -> None:
        self.name, self.in_memory = database.name, database.in_memory
        self.database = database
        self._rows = rows

    @contextmanager
    def read(self) -> Iterator[Rows]:
        with self.database.transaction(False) as sql:
            yield self._rows(sql, False)

    def aread(self, job: Callable[[Rows], _T]) -> Awaitable[_T]:
        return self.database.aread(lambda sql: job(self._rows(sql, False)))

    @contextmanager
    def write(self, durable: bool) -> Iterator[Rows]:
        with self.database.transaction(True, durable) as sql:
            yield self._rows(sql, True)

    def attempt(self, job: Callable[[], _T]) -> _T:
        return self.database.attempt(job)

    def close(self) -> None:
        self.database.close()
