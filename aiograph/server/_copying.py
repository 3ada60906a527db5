"""Copying what a server keeps to another database. Each step skips what is there, so it is safe to repeat.

The source is read through its saver's connection, which neither makes tables nor writes. So it may be in any
format of the ledger.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import closing
from itertools import starmap
from typing import NamedTuple

from aiograph._db.base import Sql
from aiograph._waits import run_blocking
from aiograph.checkpoint._envelope import salt_of
from aiograph.checkpoint._sql import SqlBackend
from aiograph.checkpoint.backend import DueRow
from aiograph.checkpoint.base import BaseCheckpointSaver, threads_of
from aiograph.server import _crons, _delays, _expiry, _last_runs, _webhooks
from aiograph.server._ledger import assistants, runs, threads, turns
from aiograph.server._ledger.threads import ServedThread
from aiograph.server._site import ledger_beside

_Runs = tuple[list[runs.ServedRun], list[turns.Turn], list[runs.Block]]
_THREADS_AT_ONCE = 100
_SUCCEEDED = "r.status = 'success'"
_KINDS = {
    _crons.KIND,
    _delays.KIND,
    _expiry.KIND,
    _expiry.SINCE,
    _last_runs.ERASED,
    _last_runs.KEPT,
    _webhooks.KIND,
}


class IdTakenError(Exception):
    """The target has the id of a thread or an assistant for another caller."""


class Copied(NamedTuple):
    thread_ids: list[str]
    assistants: int
    crons: int


def copy_served(source: BaseCheckpointSaver, target: BaseCheckpointSaver) -> Copied:
    """First the owners, so that no thread is ever without one. Last what can start a run on a thread."""
    old, stored = _Source(source, target), threads_of(target)
    rows, versions = old.threads(), old.assistants()
    there = {info.thread_id for info in target.list_threads()}
    with closing(ledger_beside(target)) as ledger:
        new = [row for row in rows if row.thread_id not in there]
        entered, made = ledger.write(_enter, new, versions, stored.backend.name)
        thread_ids = [*dict.fromkeys([*source.copy_threads(to=target), *entered])]
        same = ledger.read(_same, rows)
        for at in range(0, len(same), _THREADS_AT_ONCE):
            ledger.write(_add_runs, *old.runs(same[at : at + _THREADS_AT_ONCE]))
    due = old.due({"", *same})
    added = run_blocking(stored.write(lambda it: [row.kind for row in due if it.swap_due(None, row)]))
    return Copied(thread_ids, made, added.count(_crons.KIND))


class _Source:
    """It gives rows under the target's cipher."""

    def __init__(self, saver: BaseCheckpointSaver, target: BaseCheckpointSaver) -> None:
        backend = threads_of(saver).backend
        assert isinstance(backend, SqlBackend)
        self._saver, self._database = saver, backend.database
        self._from, self._to = threads_of(saver).envelope, threads_of(target).envelope

    def _wrapped(self, body: bytes, salt: int = 0) -> bytes:
        return body and self._to.wrap(self._from.unwrap(body, salt), salt)

    def threads(self) -> list[ServedThread]:
        """Without those that a program has deleted through the saver."""

        def read(sql: Sql) -> list[ServedThread]:
            [(version,)] = sql.all("SELECT max(version) FROM aiograph_server_version")
            has_run = "EXISTS (SELECT 1 FROM aiograph_server_runs r WHERE r.thread_id = t.thread_id AND {})"
            stored_at = f"CASE WHEN transient = 0 AND {has_run.format(_SUCCEEDED)} THEN -1 ELSE 0 END"
            found = sql.all(
                f"""SELECT {has_run.format("place > 0")}, thread_id, owner, graph_id, transient, created_at,
                    updated_at, metadata, {"stored_at" if version > 1 else stored_at},
                    {"assistant_id" if version > 2 else "''"}
                FROM aiograph_server_threads t"""
            )
            return [ServedThread(*row)._replace(status="busy" if is_busy else "") for is_busy, *row in found]

        found = self._database.read(read)
        infos = {info.thread_id: info for info in self._saver.list_threads()}
        return [
            row._replace(metadata=self._wrapped(row.metadata), stored_at=0.0)
            for row in found
            if not row.is_deleted(infos.get(row.thread_id))
        ]

    def assistants(self) -> list[assistants.Version]:
        table = "aiograph_server_assistants"
        found = self._database.read(lambda sql: sql.all(f"SELECT * FROM {table}") if sql.has(table) else [])
        return [row._replace(body=self._wrapped(row.body)) for row in starmap(assistants.Version, found)]

    def runs(self, thread_ids: Sequence[str]) -> _Runs:
        """An unfinished run is as if it had been handed back, so the first server to start continues it."""

        def read(sql: Sql) -> _Runs:
            among = "SELECT * FROM aiograph_server_{} WHERE {} IN {{}}".format
            rows = [*starmap(runs.ServedRun, sql.for_keys(among("runs", "thread_id"), thread_ids))]
            blocks = sql.for_keys(among("events", "run_id"), [row.run_id for row in rows])
            if sql.has("aiograph_server_turns"):
                taken = sql.for_keys(among("turns", "thread_id"), thread_ids)
            else:
                taken = [(row.thread_id, row.place, row.run_id) for row in rows if row.place > 0]
            return rows, [*starmap(turns.Turn, taken)], [*starmap(runs.Block, blocks)]

        rows, taken, blocks = self._database.read(read)
        rows = [
            row._replace(metadata=self._wrapped(row.metadata), body=self._wrapped(row.body), worker="")
            for row in rows
        ]
        return rows, taken, [block._replace(frames=self._wrapped(block.frames)) for block in blocks]

    def due(self, thread_ids: Collection[str]) -> list[DueRow]:
        statement = f"SELECT {', '.join(DueRow._fields)} FROM aiograph_due WHERE thread_id IN {{}}"
        found = self._database.read(
            lambda sql: sql.for_keys(statement, thread_ids) if sql.has("aiograph_due") else []
        )
        return [
            row._replace(body=self._wrapped(row.body, salt_of(row.key, 0)))
            for row in starmap(DueRow, found)
            if row.kind in _KINDS or _crons.is_label(row.kind)
        ]


def _enter(
    sql: Sql, rows: list[ServedThread], versions: list[assistants.Version], name: str
) -> tuple[list[str], int]:
    """Add what is new. Returns the ids of those threads, and the number of those assistants."""
    owners = threads.owners(sql, [row.thread_id for row in rows])
    makers = {row.assistant_id: row.owner for row, _ in assistants.in_use(sql, None)}
    for kind, taken, wanted in (
        ("threads", owners, {row.thread_id: row.owner for row in rows}),
        ("assistants", makers, {row.assistant_id: row.owner for row in versions}),
    ):
        for id in sorted(id for id in wanted if taken.get(id, wanted[id]) != wanted[id]):
            raise IdTakenError(
                f"Another caller has the id {id!r} in {name}, so nothing was copied. Delete one of the two "
                f"{kind}."
            )
    threads.insert(sql, rows := [row for row in rows if row.thread_id not in owners])
    versions = [row for row in versions if row.assistant_id not in makers]
    sql.for_rows("INSERT INTO aiograph_server_assistants VALUES {}", versions)
    return [row.thread_id for row in rows if not row.transient], sum(row.in_use for row in versions)


def _same(sql: Sql, rows: Sequence[ServedThread]) -> list[str]:
    """The ids of those that the target has as copies, and not as other threads of the same id."""
    made = {row.thread_id: (row.owner, row.created_at) for row in rows}
    found = threads.find(sql, [*made])
    return [row.thread_id for row in found if made[row.thread_id] == (row.owner, row.created_at)]


def _add_runs(
    sql: Sql, rows: list[runs.ServedRun], taken: list[turns.Turn], blocks: list[runs.Block]
) -> None:
    """A thread that has had a run in the target keeps the runs that it has."""
    latest = turns.latest(sql, [*{row.thread_id for row in rows} | {turn.thread_id for turn in taken}])
    fresh = {thread_id for thread_id, number in latest.items() if not number}
    rows = [row for row in rows if row.thread_id in fresh]
    run_ids = {row.run_id for row in rows}
    sql.for_rows("INSERT INTO aiograph_server_runs VALUES {} ON CONFLICT DO NOTHING", rows)
    turns.insert(sql, [turn for turn in taken if turn.thread_id in fresh])
    runs.append_events(sql, [block for block in blocks if block.run_id in run_ids])
