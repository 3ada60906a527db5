"""Workers: the processes that execute runs, what others ask of them, and the runs that they leave behind."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from aiograph._db.base import Sql
from aiograph.checkpoint._owners import is_held
from aiograph.server._ledger import runs

LEASE_SECONDS = 30.0
TEMPORAL = "temporal"
"""The holder of a run that waits in Temporal, and how the names of Temporal's workers begin."""
_LOST_EVENTS = 10**9
"""A dead worker may have sent events that it had not stored. Ids go on from beyond any that it used."""


class News(NamedTuple):
    asked: list[tuple[str, str, int]]
    """The id, `cancel` and `watched` of the worker's runs that have either."""
    first: set[str]
    """The runs that stand first in the queues that were asked about."""


def renew(sql: Sql, worker: str) -> None:
    sql.run(
        """INSERT INTO aiograph_server_workers VALUES (?, ?)
        ON CONFLICT (worker) DO UPDATE SET expires_at = excluded.expires_at""",
        worker,
        time.time() + LEASE_SECONDS,
    )


def retire(sql: Sql, worker: str) -> None:
    sql.run("DELETE FROM aiograph_server_workers WHERE worker = ?", worker)


def held_by(sql: Sql, worker: str) -> set[str]:
    return {
        id
        for (id,) in sql.all("SELECT run_id FROM aiograph_server_runs WHERE worker = ? AND place > 0", worker)
    }


def disown(sql: Sql, worker: str, run_ids: Sequence[str]) -> None:
    """Make orphans of runs that `worker` holds but does not execute."""
    statement = "UPDATE aiograph_server_runs SET worker = 'nobody' WHERE worker = ? AND run_id IN {}"
    sql.for_keys(statement, run_ids, worker)


def news(sql: Sql, worker: str, thread_ids: Sequence[str]) -> News:
    # Queues come first: a run that is seen to be first is then also seen to have been cancelled.
    queued = "SELECT thread_id, run_id FROM aiograph_server_runs WHERE thread_id IN {} AND place > 0"
    first = dict(sql.for_keys(queued + " ORDER BY place DESC", thread_ids))
    asked = sql.all(
        """SELECT run_id, cancel, watched FROM aiograph_server_runs
        WHERE worker = ? AND place > 0 AND (cancel <> '' OR watched = 1)""",
        worker,
    )
    return News(asked, {*first.values()})


def orphans(sql: Sql, worker: str, graph_ids: Collection[str]) -> list[runs.ServedRun]:
    """The runs that `worker` can see to, and whose own worker has handed them back, died or stalled."""
    holders = {
        name for (name,) in sql.all("SELECT DISTINCT worker FROM aiograph_server_runs WHERE place > 0")
    }
    leases = sql.all("SELECT worker, expires_at FROM aiograph_server_workers")
    alive = {worker, *(name for name, expires_at in leases if is_held(name, expires_at))}
    found = []
    for gone in holders - alive:  # Temporal finds its runs a new worker, but a cancelled one needs none.
        only = " AND cancel <> ''" if gone.partition("/")[0] == TEMPORAL else ""
        found += runs.select(sql, f"worker = ? AND place > 0{only}", [gone])
    return [row for row in found if row.graph_id in graph_ids or row.cancel]


def adopt(sql: Sql, worker: str, graph_ids: Collection[str]) -> list[runs.ServedRun]:
    """Give `worker` the orphans."""
    adopted = []
    for row in orphans(sql, worker, graph_ids):
        if row.graph_id not in graph_ids:  # Cancelling frees a thread even if its graph is no longer served.
            ending = runs.Ending(row.run_id, row.thread_id, row.worker, "interrupted", expires_at=time.time())
            has_begun = row.status == "running" or row.last_event > 1
            runs.end(sql, [ending._replace(graph_id=row.graph_id) if has_begun else ending])
        else:
            adopted.append(row)
    sql.run("DELETE FROM aiograph_server_workers WHERE expires_at < ?", time.time())
    return _transfer(sql, worker, adopted, lambda holder: holder not in ("", TEMPORAL))


def _transfer(
    sql: Sql, worker: str, rows: Sequence[runs.ServedRun], was_lost: Callable[[str], bool]
) -> list[runs.ServedRun]:
    adopted = []
    for row in rows:
        if was_lost(row.worker) and row.status == "running":
            row = row._replace(crashes=row.crashes + 1, drained=0)
        if was_lost(row.worker):
            row = row._replace(last_event=row.last_event + _LOST_EVENTS)
        adopted.append(row._replace(worker=worker, status="pending"))
    sql.for_rows(
        """UPDATE aiograph_server_runs SET status = 'pending', worker = v.column2, crashes = v.column3,
            drained = v.column4, last_event = v.column5
        FROM (VALUES {}) AS v WHERE run_id = v.column1""",
        [(row.run_id, worker, row.crashes, row.drained, row.last_event) for row in adopted],
    )
    return adopted


def hand_over(sql: Sql, held: list[tuple[str, str]]) -> list[None]:
    """Leave runs to Temporal, each with the worker that has it. One that has been seized already stays."""
    statement = f"""UPDATE aiograph_server_runs SET worker = '{TEMPORAL}', status = 'pending'
        FROM (VALUES {{}}) AS v WHERE run_id = v.column1 AND worker = v.column2"""
    sql.for_rows(statement, held)
    return [None] * len(held)


def is_cancelled(sql: Sql, run_id: str) -> bool:
    return bool(sql.all("SELECT 1 FROM aiograph_server_runs WHERE run_id = ? AND cancel <> ''", run_id))


def ahead_of(sql: Sql, run_id: str) -> int | None:
    """How many runs stand before this one in its thread's queue, or `None` if it has finished."""
    found = sql.all(
        "SELECT thread_id, place FROM aiograph_server_runs WHERE run_id = ? AND place > 0", run_id
    )
    statement = "SELECT count(*) FROM aiograph_server_runs WHERE thread_id = ? AND place > 0 AND place < ?"
    return int(sql.all(statement, *found[0])[0][0]) if found else None


def seize(sql: Sql, worker: str, run_id: str) -> runs.ServedRun | None:
    """Give `worker` the run that Temporal has brought it, unless that has finished."""
    if (row := runs.get(sql, run_id)) is None or not row.place:
        return None
    return _transfer(sql, worker, [row], lambda holder: holder.startswith(f"{TEMPORAL}/"))[0]
