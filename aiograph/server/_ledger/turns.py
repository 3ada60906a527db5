"""The order in which runs entered each thread's queue. A stream of a whole thread follows it.

A turn outlasts a run that is rolled back or deleted, so a thread never gives out one number twice.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from aiograph._db.base import Sql

LATEST = "(SELECT coalesce(max(number), 0) FROM aiograph_server_turns n WHERE n.thread_id = t.thread_id)"
"""The latest number of the thread `t`."""


class Turn(NamedTuple):
    thread_id: str
    number: int
    run_id: str
    heard: int = 0
    """1 once a client that watches only how runs end has been told of this one."""


def insert(sql: Sql, turns: Sequence[Turn]) -> None:
    sql.for_rows("INSERT INTO aiograph_server_turns VALUES {}", turns)


def latest(sql: Sql, thread_ids: Sequence[str]) -> dict[str, int]:
    statement = f"SELECT thread_id, {LATEST} FROM aiograph_server_threads t WHERE thread_id IN {{}}"
    return dict(sql.for_keys(statement, thread_ids))


def get(sql: Sql, thread_id: str, number: int) -> Turn | None:
    statement = "SELECT * FROM aiograph_server_turns WHERE thread_id = ? AND number = ?"
    return next((Turn(*row) for row in sql.all(statement, thread_id, number)), None)


def first_unfinished(sql: Sql, thread_id: str) -> int | None:
    """An unfinished run's place is the number of its turn."""
    statement = "SELECT min(place) FROM aiograph_server_runs WHERE thread_id = ? AND place > 0"
    number: int | None = sql.all(statement, thread_id)[0][0]
    return number


def last_bodies(sql: Sql, thread_id: str) -> Iterator[tuple[int, int, str, bytes]]:
    """The turn, `place`, `graph_id` and `body` of the thread's runs, the latest first."""
    statement = """SELECT number, place, graph_id, body FROM aiograph_server_turns n
        JOIN aiograph_server_runs r ON r.run_id = n.run_id
        WHERE n.thread_id = ? ORDER BY number DESC LIMIT ? OFFSET ?"""
    offset = 0
    while page := sql.all(statement, thread_id, offset + 1, offset):
        yield from page
        offset += len(page)


def hear(sql: Sql, turn: Turn) -> None:
    sql.run("UPDATE aiograph_server_turns SET heard = 1 WHERE thread_id = ? AND number = ?", *turn[:2])
