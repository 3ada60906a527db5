"""The stored part of each run's event log, in blocks of events with consecutive ids."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from aiograph._db.base import Sql


class Block(NamedTuple):
    run_id: str
    last_id: int
    frames: bytes
    keep_from: int = 0
    """If not 0, blocks that end before this id have left the buffer."""


def append(sql: Sql, blocks: Sequence[Block]) -> None:
    rows = [block[:3] for block in blocks]
    sql.for_rows("INSERT INTO aiograph_server_events VALUES {} ON CONFLICT DO NOTHING", rows)
    for run_id, _, _, keep_from in blocks:
        if keep_from:
            sql.run("DELETE FROM aiograph_server_events WHERE run_id = ? AND last_id < ?", run_id, keep_from)


def after(sql: Sql, run_id: str, event_id: int) -> list[Block]:
    statement = "SELECT * FROM aiograph_server_events WHERE run_id = ? AND last_id > ? ORDER BY last_id"
    return [Block(*row) for row in sql.all(statement, run_id, event_id)]
