"""Threads, as callers know them. Their checkpoints are the saver's."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from aiograph._db.base import Sql


class ThreadRow(NamedTuple):
    thread_id: str
    owner: str
    graph_id: str
    status: str
    """How its last run left it. As it is read, "busy" if it has an unfinished run."""
    transient: int
    """1 if it was made for a run without a thread."""
    created_at: float
    updated_at: float
    metadata: bytes


_SHOWN = """(
    SELECT thread_id, owner, graph_id,
        CASE WHEN EXISTS (SELECT 1 FROM aiograph_server_runs r WHERE r.thread_id = t.thread_id AND place > 0)
        THEN 'busy' ELSE status END AS status,
        transient, created_at, updated_at, metadata
    FROM aiograph_server_threads t
) AS shown"""


def get(sql: Sql, thread_id: str) -> ThreadRow | None:
    found = sql.all(f"SELECT * FROM {_SHOWN} WHERE thread_id = ?", thread_id)
    return ThreadRow(*found[0]) if found else None


def owners(sql: Sql, thread_ids: Sequence[str]) -> dict[str, str]:
    statement = "SELECT thread_id, owner FROM aiograph_server_threads WHERE thread_id IN {}"
    return dict(sql.for_keys(statement, thread_ids))


def insert(sql: Sql, rows: Sequence[ThreadRow]) -> None:
    sql.for_rows("INSERT INTO aiograph_server_threads VALUES {}", rows)


def create(sql: Sql, rows: list[ThreadRow]) -> list[bool]:
    """Add the threads whose ids are free, and say which were."""
    taken = owners(sql, [row.thread_id for row in rows])
    new: dict[str, ThreadRow] = {}
    made = [row.thread_id not in taken and new.setdefault(row.thread_id, row) is row for row in rows]
    insert(sql, [*new.values()])
    # A row is there already if its commit applied, but the connection broke before it said so.
    return [
        is_new or (row.thread_id in taken and get(sql, row.thread_id) == row)
        for row, is_new in zip(rows, made, strict=True)
    ]


def change(sql: Sql, thread_id: str, edit: Callable[[ThreadRow], dict[str, Any]]) -> ThreadRow | None:
    """Set the columns that `edit` gives for the thread as it is now."""
    if (row := get(sql, thread_id)) is None:
        return None
    columns = {**edit(row), "updated_at": time.time()}
    settings = ", ".join(f"{name} = ?" for name in columns)
    sql.run(
        f"UPDATE aiograph_server_threads SET {settings} WHERE thread_id = ?", *columns.values(), thread_id
    )
    return get(sql, thread_id)


def remove(sql: Sql, thread_id: str) -> bool:
    """Forget a thread with its runs, unless one of them is unfinished."""
    if sql.all("SELECT 1 FROM aiograph_server_runs WHERE thread_id = ? AND place > 0 LIMIT 1", thread_id):
        return False
    runs = "SELECT run_id FROM aiograph_server_runs WHERE thread_id = ?"
    sql.run(f"DELETE FROM aiograph_server_events WHERE run_id IN ({runs})", thread_id)
    sql.run("DELETE FROM aiograph_server_runs WHERE thread_id = ?", thread_id)
    sql.run("DELETE FROM aiograph_server_threads WHERE thread_id = ?", thread_id)
    return True


class Selection(NamedTuple):
    owner: str
    status: str | None = None
    ids: Sequence[str] | None = None
    sort_by: str = "created_at"
    descending: bool = True

    def source(self) -> tuple[str, list[Any]]:
        text, parameters = f"FROM {_SHOWN} WHERE owner = ? AND transient = 0", [self.owner]
        if self.status is not None:
            text += " AND status = ?"
            parameters.append(self.status)
        if self.ids:
            text += f" AND thread_id IN ({','.join('?' * len(self.ids))})"
            parameters += self.ids
        return text, parameters


def page(sql: Sql, selection: Selection, limit: int, offset: int) -> list[ThreadRow]:
    assert selection.sort_by in ThreadRow._fields
    source, parameters = selection.source()
    order = f"{selection.sort_by} {'DESC' if selection.descending else 'ASC'}, thread_id"
    found = sql.all(f"SELECT * {source} ORDER BY {order} LIMIT ? OFFSET ?", *parameters, limit, offset)
    return [ThreadRow(*row) for row in found]


def count(sql: Sql, selection: Selection) -> int:
    source, parameters = selection.source()
    return int(sql.all(f"SELECT count(*) {source}", *parameters)[0][0])
