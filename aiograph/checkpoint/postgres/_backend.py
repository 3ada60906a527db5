"""PostgreSQL as a back end."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice, starmap
from operator import attrgetter, itemgetter
from typing import Any

from aiograph._db.postgres import PostgresDatabase
from aiograph.checkpoint._sql import RUNS, THREADS, SqlBackend, SqlRows, thread_row
from aiograph.checkpoint.backend import Batch, CheckpointRow, DueRow, PieceRow, RunRow, TaskRow, ThreadRow

_ROWS = 250
"""For each table in one statement: this keeps within 65,535 parameters."""
_BYTES = 64 * 2**20
"""A message to the server holds at most 1 GiB."""
_TYPES = {
    **dict.fromkeys(("thread_id", "status", "graph", "claim", "request_key"), "text"),
    **dict.fromkeys(("ns", "id", "checkpoint_id", "key", "kind"), "text"),
    **dict.fromkeys(("created_at", "updated_at", "expires_at", "at"), "float8"),
    "body": "bytea",
}
"""The other columns are `bigint`."""
_SOME_THREADS = f"{THREADS} WHERE thread_id = ANY (?::text[])"
_HELD = """held AS (SELECT count(*) = {} AS is_so
    FROM (VALUES {}) AS e (thread, claim, epoch, last_run), LATERAL (
        SELECT FROM aiograph_threads t WHERE (t.thread, t.epoch, t.last_run) = (e.thread, e.epoch, e.last_run)
        AND t.claim IS NOT DISTINCT FROM e.claim FOR UPDATE SKIP LOCKED) AS locked)"""
_NEW_LOCKS = 256
"""How many new threads of one commit get an advisory lock. The server has room for a few thousand in all."""


class _Table:
    def __init__(self, name: str, fields: Sequence[str], *key: str) -> None:
        self.name = name
        self.key = key
        self.key_of = itemgetter(*map(fields.index, key))
        self.types = tuple(_TYPES.get(field, "bigint") for field in fields)
        changes = ", ".join(f"{field} = excluded.{field}" for field in fields if field not in key)
        self.save = (
            f"{name} AS (INSERT INTO aiograph_{name} ({', '.join(fields)}) "
            f"SELECT * FROM (VALUES {{}}) AS new WHERE {{}} "
            f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET {changes})"
        )


_TABLES = (
    _Table("threads", ThreadRow._fields, "thread"),
    _Table("runs", RunRow._fields, "thread", "run"),
    _Table("checkpoints", CheckpointRow._fields, "thread", "ns", "id"),
    _Table("tasks", TaskRow._fields, "thread", "checkpoint_id", "key", "run"),
    _Table("pieces", PieceRow._fields, "thread", "number"),
    _Table("due", DueRow._fields, "thread_id", "key"),
)


@lru_cache(maxsize=256)
def _marks(used: int, types: tuple[str, ...], count: int) -> str:
    starts = range(used + 1, used + 1 + len(types) * count, len(types))
    return ",".join(f"({','.join(f'${n}::{kind}' for n, kind in enumerate(types, at))})" for at in starts)


def _inserts(batch: Batch, condition: str, *first: object) -> Iterator[tuple[str, list[object]]]:
    """`WITH` clauses that save the batch if `condition` holds, each with its parameters after `first`."""
    # One statement may not change a row twice, so only the last row with each key is sent.
    left = {
        table: [*{table.key_of(row): row for row in rows}.values()][::-1]
        for table in _TABLES
        if (rows := getattr(batch, table.name))
    }
    while any(left.values()):
        parts, parameters, size = [], [*first], 0
        for table, rows in left.items():
            taken: list[Any] = []
            while rows and len(taken) < _ROWS and size < _BYTES:
                taken.append(rows.pop())
                size += len(taken[-1].body or b"")
            if taken:
                parts.append(table.save.format(_marks(len(parameters), table.types, len(taken)), condition))
                parameters += chain.from_iterable(taken)
        yield ", ".join(parts), parameters


class PostgresRows(SqlRows):
    def _of_thread(self, select: str, thread: int, column: str, keys: Collection[object] | None) -> list[Any]:
        if not keys:
            return super()._of_thread(select, thread, column, keys)
        among = f"{column} = ANY (?::{_TYPES.get(column, 'bigint')}[])"  # One round trip for any number.
        return self.sql.all(f"{select} WHERE thread = ? AND {among}", thread, [*keys])

    def threads(self, thread_ids: Collection[str]) -> list[ThreadRow]:
        # In one order, so that two commits do not each wait for the other.
        lock = " ORDER BY thread_id FOR UPDATE" if self.write else ""
        return [*map(thread_row, self.sql.all(_SOME_THREADS + lock, [*thread_ids]))] if thread_ids else []

    def claimable(self, thread_ids: Collection[str], is_free: Callable[[ThreadRow], bool]) -> list[ThreadRow]:
        """It waits for no other transaction, and locks no row of a live run. Either might be frozen."""
        ids = sorted(thread_ids)
        # An insert would wait for another's uncommitted one. The advisory lock tells of that without waiting.
        self.sql.run(
            f"""INSERT INTO aiograph_threads (thread_id)
            SELECT id FROM unnest(?::text[]) WITH ORDINALITY AS asked (id, place) WHERE CASE
                WHEN EXISTS (SELECT FROM aiograph_threads WHERE thread_id = id) THEN false
                ELSE place > {_NEW_LOCKS} OR pg_try_advisory_xact_lock(hashtextextended(id, 0)) END
            ON CONFLICT DO NOTHING""",
            ids,
        )
        unclaimed = f"WITH free AS ({_SOME_THREADS} AND claim IS NULL FOR UPDATE SKIP LOCKED)"
        both = f"{unclaimed} SELECT * FROM free UNION ALL {_SOME_THREADS} AND claim IS NOT NULL"
        found = [*map(thread_row, self.sql.all(both, ids, ids))]
        rows = [row for row in found if row.claim is None]
        if abandoned := [row.thread_id for row in found if row.claim is not None and is_free(row)]:
            rows += map(thread_row, self.sql.all(f"{_SOME_THREADS} FOR UPDATE SKIP LOCKED", abandoned))
        return [*filter(is_free, rows)]

    def keyed_run(self, thread: int, request_key: str) -> RunRow | None:
        where = "WHERE thread = ? AND request_key = ? ORDER BY run DESC LIMIT 1"
        return next(starmap(RunRow, self.sql.all(f"{RUNS} {where}", thread, request_key)), None)

    def pieces(self, thread: int, numbers: Collection[int] | None) -> list[PieceRow]:
        select = "SELECT thread, number, body FROM aiograph_pieces"
        return [*starmap(PieceRow, self._of_thread(select, thread, "number", numbers))]

    def add_threads(self, thread_ids: Collection[str]) -> None:
        self.sql.run(
            "INSERT INTO aiograph_threads (thread_id) SELECT unnest(?::text[]) ON CONFLICT DO NOTHING",
            sorted(thread_ids),
        )

    def save(self, batch: Batch) -> None:
        for clauses, parameters in _inserts(batch, "true"):
            self.sql.run(f"WITH {clauses} SELECT", *parameters)

    def remove(self, batch: Batch) -> None:
        for table in _TABLES[1:]:
            if rows := getattr(batch, table.name):
                arrays = ", ".join(f"?::{_TYPES.get(name, 'bigint')}[]" for name in table.key)
                where = f"({', '.join(table.key)}) IN (SELECT * FROM unnest({arrays}))"
                columns = map(list, zip(*map(table.key_of, rows), strict=True))
                self.sql.run(f"DELETE FROM aiograph_{table.name} WHERE {where}", *columns)
        if threads := [row.thread for row in batch.threads]:
            for table in _TABLES[:-1]:
                self.sql.run(f"DELETE FROM aiograph_{table.name} WHERE thread = ANY (?::bigint[])", threads)


class PostgresBackend(SqlBackend):
    database: PostgresDatabase

    def __init__(self, database: PostgresDatabase) -> None:
        super().__init__(database, PostgresRows)

    def save_if(self, expected: Sequence[ThreadRow], batch: Batch, durable: bool) -> bool:
        """One statement checks and saves, so it is one round trip, and no freeze can leave a lock held."""
        known = chain.from_iterable(map(attrgetter("thread", "claim", "epoch", "last_run"), expected))
        statements = [*islice(_inserts(batch, "(SELECT is_so FROM held)", *known), 2)]
        if len(statements) != 1:
            return False
        [(clauses, parameters)], count = statements, len(expected)
        held = _HELD.format(count, _marks(0, ("bigint", "text", "bigint", "bigint"), count))
        with self.database.transaction(True) as sql:
            return bool(sql.only(f"WITH {held}, {clauses} SELECT is_so FROM held", *parameters)[0][0])
