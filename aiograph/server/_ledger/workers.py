"""Workers: the processes that execute runs, what others ask of them, and the runs that they leave behind."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from typing import NamedTuple, cast

from aiograph.checkpoint._owners import is_held
from aiograph.checkpoint.backend import ThreadRow
from aiograph.server._ledger import runs
from aiograph.server._ledger.database import Sql, for_keys, for_rows

LEASE_SECONDS = 30.0
_LOST_EVENTS = 10**9
"""A dead worker may have sent events that it had not stored. Ids go on from beyond any that it used."""


class _Lease(NamedTuple):
    claim: str
    expires_at: float


class News(NamedTuple):
    asked: list[tuple[str, str, int]]
    """The id, `cancel` and `watched` of the worker's runs that have either."""
    first: set[str]
    """The runs that stand first in the queues that were asked about."""


def renew(sql: Sql, worker: str) -> None:
    sql(
        """INSERT INTO aiograph_server_workers VALUES (?, ?)
        ON CONFLICT (worker) DO UPDATE SET expires_at = excluded.expires_at""",
        [worker, time.time() + LEASE_SECONDS],
    )


def retire(sql: Sql, worker: str) -> None:
    sql("DELETE FROM aiograph_server_workers WHERE worker = ?", [worker])


def held_by(sql: Sql, worker: str) -> set[str]:
    return {
        id
        for (id,) in sql("SELECT run_id FROM aiograph_server_runs WHERE worker = ? AND place > 0", [worker])
    }


def disown(sql: Sql, worker: str, run_ids: Sequence[str]) -> None:
    """Make orphans of runs that `worker` holds but does not execute."""
    statement = "UPDATE aiograph_server_runs SET worker = 'nobody' WHERE worker = ? AND run_id IN {}"
    for_keys(sql, statement, run_ids, worker)


def news(sql: Sql, worker: str, thread_ids: Sequence[str]) -> News:
    # Queues come first: a run that is seen to be first is then also seen to have been cancelled.
    queued = "SELECT thread_id, run_id FROM aiograph_server_runs WHERE thread_id IN {} AND place > 0"
    first = dict(for_keys(sql, queued + " ORDER BY place DESC", thread_ids))
    asked = sql(
        """SELECT run_id, cancel, watched FROM aiograph_server_runs
        WHERE worker = ? AND place > 0 AND (cancel <> '' OR watched = 1)""",
        [worker],
    )
    return News(asked, {*first.values()})


def orphans(sql: Sql, worker: str, graph_ids: Collection[str]) -> list[runs.RunRow]:
    """The runs that `worker` can see to, and whose own worker has handed them back, died or stalled."""
    holders = {name for (name,) in sql("SELECT DISTINCT worker FROM aiograph_server_runs WHERE place > 0")}
    leases = [_Lease(*row) for row in sql("SELECT * FROM aiograph_server_workers")]
    alive = {worker, *(lease.claim for lease in leases if is_held(cast(ThreadRow, lease)))}
    found = [row for gone in holders - alive for row in runs.select(sql, "worker = ? AND place > 0", [gone])]
    return [row for row in found if row.graph_id in graph_ids or row.cancel]


def adopt(sql: Sql, worker: str, graph_ids: Collection[str]) -> list[runs.RunRow]:
    """Give `worker` the orphans."""
    adopted = []
    for row in orphans(sql, worker, graph_ids):
        if row.graph_id not in graph_ids:  # Cancelling frees a thread even if its graph is no longer served.
            ending = runs.Ending(row.run_id, row.thread_id, row.worker, "interrupted", expires_at=time.time())
            runs.end(sql, [ending])
            continue
        if row.worker and row.status == "running":
            row = row._replace(crashes=row.crashes + 1, drained=0)
        if row.worker:
            row = row._replace(last_event=row.last_event + _LOST_EVENTS)
        adopted.append(row._replace(worker=worker, status="pending"))
    for_rows(
        sql,
        """UPDATE aiograph_server_runs SET status = 'pending', worker = v.column2, crashes = v.column3,
            drained = v.column4, last_event = v.column5
        FROM (VALUES {}) AS v WHERE run_id = v.column1""",
        [(row.run_id, worker, row.crashes, row.drained, row.last_event) for row in adopted],
    )
    sql("DELETE FROM aiograph_server_workers WHERE expires_at < ?", [time.time()])
    return adopted
