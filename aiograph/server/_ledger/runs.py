"""Runs and their stored events.

A thread's unfinished runs are its queue, in the order of their places. A finished run has no place, and
one that is to start later has the place `DELAYED`.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

from aiograph._db.base import Sql
from aiograph.server._ledger import threads

DELAYED = -1
ACCEPTING_SECONDS = 120.0
"""What is due for a run is stored before the run. If that is not there after this long, it was refused."""


class Block(NamedTuple):
    """Events of one run, with consecutive ids."""

    run_id: str
    last_id: int
    frames: bytes
    keep_from: int = 0
    """If not 0, blocks that end before this id have left the buffer."""


def append_events(sql: Sql, blocks: Sequence[Block]) -> None:
    rows = [block[:3] for block in blocks]
    sql.for_rows("INSERT INTO aiograph_server_events VALUES {} ON CONFLICT DO NOTHING", rows)
    for run_id, _, _, keep_from in blocks:
        if keep_from:
            sql.run("DELETE FROM aiograph_server_events WHERE run_id = ? AND last_id < ?", run_id, keep_from)


class ServedRun(NamedTuple):
    run_id: str
    thread_id: str
    owner: str
    graph_id: str
    status: str = "pending"
    place: int = 0
    worker: str = ""
    """Who executes it. A run that was handed back waits for anybody."""
    strategy: str = "enqueue"
    cancel: str = ""
    """How it was asked to stop: "interrupt" or "rollback"."""
    watched: int = 0
    """1 once another process follows its events."""
    request_key: str = ""
    fingerprint: str = ""
    """Tells a repeated request from another with the same key."""
    answers: str = ""
    """The ids of the questions that it answers, separated by spaces."""
    crashes: int = 0
    drained: int = 0
    """1 if it was handed back at a barrier, so that its clients have seen the state it continues from."""
    last_event: int = 0
    """The id that its events reached when it last changed hands or ended."""
    created_at: float = 0.0
    updated_at: float = 0.0
    expires_at: float = 0.0
    """When its events go, if it has finished and still has them."""
    metadata: bytes = b""
    body: bytes = b""
    """Its `Order` while it is unfinished, and then its `Outcome`."""


class Ending(NamedTuple):
    """A worker lets go of a run."""

    run_id: str
    thread_id: str
    worker: str
    status: str
    """Its final status, "pending" to hand it back, or "" to forget it."""
    stored_at: float = 0.0
    """For the thread's row, if the saver has the thread."""
    outcome: bytes = b""
    block: Block | None = None
    last_event: int = 0
    expires_at: float = 0.0
    drained: int = 0
    graph_id: str = ""
    assistant_id: str = ""
    """Both are for the thread's row, if the run has written to the thread."""


def select(sql: Sql, condition: str, parameters: Sequence[object]) -> list[ServedRun]:
    return [
        ServedRun(*row)
        for row in sql.all(f"SELECT * FROM aiograph_server_runs WHERE {condition}", *parameters)
    ]


def get(sql: Sql, run_id: str) -> ServedRun | None:
    return next(iter(select(sql, "run_id = ?", [run_id])), None)


def with_key(sql: Sql, thread_id: str, owner: str, request_key: str) -> ServedRun | None:
    condition = "thread_id = ? AND owner = ? AND request_key = ? ORDER BY created_at DESC LIMIT 1"
    return next(iter(select(sql, condition, [thread_id, owner, request_key])), None)


def page(sql: Sql, thread_id: str, status: str | None, limit: int, offset: int) -> list[ServedRun]:
    condition = "thread_id = ? AND (status = ? OR ? = '') ORDER BY created_at DESC, run_id LIMIT ? OFFSET ?"
    return select(sql, condition, [thread_id, status or "", status or "", limit, offset])


def unfinished(
    sql: Sql, owner: str | None, thread_id: str | None, *, delayed: bool = False
) -> list[ServedRun]:
    """`None` stands for any."""
    given = {name: value for name, value in (("owner", owner), ("thread_id", thread_id)) if value is not None}
    return select(
        sql,
        ("place <> 0" if delayed else "place > 0") + "".join(f" AND {name} = ?" for name in given),
        [*given.values()],
    )


def ids_of(sql: Sql, owner: str) -> list[str]:
    return [id for (id,) in sql.all("SELECT run_id FROM aiograph_server_runs WHERE owner = ?", owner)]


def finished_for_others(sql: Sql, owner: str, after: str, limit: int) -> list[ServedRun]:
    """A page of the finished runs in threads that `owner` did not make, by their ids."""
    return select(
        sql, "run_id > ? AND place = 0 AND owner <> ? ORDER BY run_id LIMIT ?", [after, owner, limit]
    )


def replace_outcome(sql: Sql, run_id: str, outcome: bytes) -> None:
    sql.run("UPDATE aiograph_server_runs SET body = ? WHERE run_id = ? AND place = 0", outcome, run_id)


def counts(sql: Sql) -> dict[str, int]:
    return dict(sql.all("SELECT status, count(*) FROM aiograph_server_runs WHERE place > 0 GROUP BY status"))


def with_events(sql: Sql, run_id: str, after: int) -> tuple[ServedRun | None, list[Block]]:
    """The row is read first, so if it has finished, these are all its events."""
    statement = "SELECT * FROM aiograph_server_events WHERE run_id = ? AND last_id > ? ORDER BY last_id"
    return get(sql, run_id), [Block(*row) for row in sql.all(statement, run_id, after)]


def watch(sql: Sql, run_id: str) -> None:
    sql.run("UPDATE aiograph_server_runs SET watched = 1 WHERE run_id = ? AND place > 0", run_id)


def cancel(sql: Sql, run_ids: Sequence[str], action: str) -> None:
    statement = "UPDATE aiograph_server_runs SET cancel = ? WHERE cancel <> 'rollback' AND place > 0"
    sql.for_keys(statement + " AND run_id IN {}", run_ids, action)
    statement = f"SELECT run_id FROM aiograph_server_runs WHERE place = {DELAYED} AND run_id IN {{}}"
    for (run_id,) in sql.for_keys(statement, run_ids):
        if action == "rollback":
            forget(sql, [run_id])
        else:
            end_unstarted(sql, run_id, "interrupted", b"")


def end_unstarted(sql: Sql, run_id: str, status: str, outcome: bytes) -> None:
    now = time.time()
    statement = (
        "UPDATE aiograph_server_runs SET place = 0, status = ?, body = ?, updated_at = ?, expires_at = ?"
    )
    sql.run(statement + " WHERE run_id = ?", status, outcome, now, now + ACCEPTING_SECONDS, run_id)


def begin(sql: Sql, run_ids: list[str]) -> list[None]:
    statement = "UPDATE aiograph_server_runs SET status = 'running', updated_at = ? WHERE place > 0"
    sql.for_keys(statement + " AND run_id IN {}", run_ids, time.time())
    return [None] * len(run_ids)


def end(sql: Sql, endings: list[Ending]) -> list[bool]:
    """Apply each ending whose worker still has the run, and say which did."""
    statement = "SELECT run_id, worker FROM aiograph_server_runs WHERE place > 0 AND run_id IN {}"
    holders = dict(sql.for_keys(statement, [ending.run_id for ending in endings]))
    valid = [ending for ending in endings if holders.get(ending.run_id) == ending.worker]
    now = time.time()
    ended = sorted((e for e in valid if e.status != "pending"), key=lambda ending: bool(ending.graph_id))
    by_thread = {ending.thread_id: ending for ending in ended}  # One that has written to it comes last.
    append_events(sql, [ending.block for ending in valid if ending.block])
    sql.for_rows(
        """UPDATE aiograph_server_runs SET place = 0, worker = '', status = v.column2, body = v.column3,
            last_event = v.column4, expires_at = v.column5, updated_at = v.column6
        FROM (VALUES {}) AS v WHERE run_id = v.column1""",
        [
            (e.run_id, e.status, e.outcome, e.last_event, e.expires_at, now)
            for e in valid
            if e.status not in ("", "pending")
        ],
    )
    sql.for_rows(
        """UPDATE aiograph_server_runs SET worker = '', status = 'pending', drained = v.column2,
            last_event = v.column3
        FROM (VALUES {}) AS v WHERE run_id = v.column1""",
        [(e.run_id, e.drained, e.last_event) for e in valid if e.status == "pending"],
    )
    sql.for_rows(
        """UPDATE aiograph_server_threads SET updated_at = v.column3,
            stored_at = CASE WHEN v.column2 > 0 THEN v.column2 ELSE stored_at END,
            graph_id = CASE WHEN v.column4 <> '' THEN v.column4 ELSE graph_id END,
            assistant_id = CASE WHEN v.column4 <> '' THEN v.column5 ELSE assistant_id END
        FROM (VALUES {}) AS v WHERE thread_id = v.column1""",
        [(e.thread_id, e.stored_at, now, e.graph_id, e.assistant_id) for e in by_thread.values()],
    )
    forget(sql, [ending.run_id for ending in valid if not ending.status])
    return [holders.get(ending.run_id) == ending.worker or _has_applied(sql, ending) for ending in endings]


def _has_applied(sql: Sql, ending: Ending) -> bool:
    """As it has if the connection broke before its commit said so."""
    row = get(sql, ending.run_id)
    return row is not None and (row.place, row.status, row.expires_at) == (
        0,
        ending.status,
        ending.expires_at,
    )


def forget(sql: Sql, run_ids: Sequence[str]) -> None:
    sql.for_keys("DELETE FROM aiograph_server_events WHERE run_id IN {}", run_ids)
    sql.for_keys("DELETE FROM aiograph_server_runs WHERE run_id IN {}", run_ids)


def expire(sql: Sql) -> None:
    """Drop the events that have been kept long enough, and with them the runs that had no thread."""
    due, now = "FROM aiograph_server_runs WHERE expires_at > 0 AND expires_at < ?", [time.time()]
    transient = f"transient = 1 AND thread_id IN (SELECT thread_id {due})"
    for (thread_id,) in sql.all(f"SELECT thread_id FROM aiograph_server_threads WHERE {transient}", *now):
        threads.remove(sql, thread_id)
    sql.run(f"DELETE FROM aiograph_server_events WHERE run_id IN (SELECT run_id {due})", *now)
    sql.run("UPDATE aiograph_server_runs SET expires_at = 0 WHERE expires_at > 0 AND expires_at < ?", *now)
