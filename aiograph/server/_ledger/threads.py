"""Threads, as callers know them. Their checkpoints and their status are the saver's."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from aiograph._db.base import Sql
from aiograph.checkpoint.base import ThreadInfo


class ServedThread(NamedTuple):
    thread_id: str
    owner: str
    graph_id: str
    """The graph that last wrote to it. As it is read, that of the run whose turn it is, if there is one."""
    transient: int
    """1 if it was made for a run without a thread."""
    created_at: float
    updated_at: float
    metadata: bytes
    stored_at: float = 0.0
    """The `created_at` of the saver's thread: 0 while there is none, or -1 if it is not known yet."""
    assistant_id: str = ""
    """That of the last run which wrote to it."""
    run_metadata: bytes = b""
    """Not a column. As it is read, that of the run whose turn it is."""
    status: str = ""
    """Not a column. As it is read, "busy" if it has an unfinished run. `Threads` fills in the rest."""
    state_updated_at: float = 0.0
    """Not a column either. It is the saver's."""

    @property
    def columns(self) -> tuple[Any, ...]:
        return self[:-3]

    def is_deleted(self, info: ThreadInfo | None) -> bool:
        """Whether a program has deleted it through the saver, which now has `info` under its id."""
        if not self.stored_at or self.status == "busy":
            return False
        return info is None or 0 < self.stored_at != info.created_at


_FIRST = "FROM aiograph_server_runs r WHERE r.thread_id = t.thread_id AND place > 0 ORDER BY place LIMIT 1"
_SELECT = f"""SELECT t.*, (SELECT r.metadata {_FIRST}), (SELECT r.graph_id {_FIRST})
    FROM aiograph_server_threads t"""


def _read(record: Sequence[Any]) -> ServedThread:
    *columns, metadata, graph_id = record
    row = ServedThread(*columns)
    return row if graph_id is None else row._replace(graph_id=graph_id, run_metadata=metadata, status="busy")


def find(sql: Sql, thread_ids: Sequence[str]) -> list[ServedThread]:
    return [*map(_read, sql.for_keys(_SELECT + " WHERE thread_id IN {}", thread_ids))]


def by_id(sql: Sql, thread_ids: Sequence[str]) -> dict[str, ServedThread]:
    return {row.thread_id: row for row in find(sql, thread_ids)}


def get(sql: Sql, thread_id: str) -> ServedThread | None:
    return next(iter(find(sql, [thread_id])), None)


def owners(sql: Sql, thread_ids: Sequence[str]) -> dict[str, str]:
    statement = "SELECT thread_id, owner FROM aiograph_server_threads WHERE thread_id IN {}"
    return dict(sql.for_keys(statement, thread_ids))


def insert(sql: Sql, rows: Sequence[ServedThread]) -> None:
    sql.for_rows("INSERT INTO aiograph_server_threads VALUES {}", [row.columns for row in rows])


def create(sql: Sql, rows: list[ServedThread]) -> list[bool]:
    """Add the threads whose ids are free, and say which were."""
    taken = owners(sql, [row.thread_id for row in rows])
    new: dict[str, ServedThread] = {}
    made = [row.thread_id not in taken and new.setdefault(row.thread_id, row) is row for row in rows]
    insert(sql, [*new.values()])
    # A row is there already if its commit applied, but the connection broke before it said so.
    return [
        is_new or (row.thread_id in taken and find(sql, [row.thread_id])[0].columns == row.columns)
        for row, is_new in zip(rows, made, strict=True)
    ]


def change(sql: Sql, thread_id: str, edit: Callable[[ServedThread], dict[str, Any]]) -> ServedThread | None:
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
    sql.run("DELETE FROM aiograph_server_turns WHERE thread_id = ?", thread_id)
    sql.run("DELETE FROM aiograph_server_threads WHERE thread_id = ?", thread_id)
    return True


def catch_up(sql: Sql, deleted: Sequence[ServedThread], stored: Sequence[tuple[str, float]]) -> None:
    """Take in what programs have done through the saver: deleted these threads, and first stored those."""
    for row in {row.columns for row in deleted}.intersection(
        r.columns for r in find(sql, [r[0] for r in deleted])
    ):
        remove(sql, row[0])
    sql.for_rows(
        """UPDATE aiograph_server_threads SET stored_at = v.column2 FROM (VALUES {}) AS v
        WHERE thread_id = v.column1 AND stored_at <= 0""",
        stored,
    )


FROM_SAVER = ("status", "state_updated_at")


class Selection(NamedTuple):
    owner: str | None
    """`None` for anybody."""
    status: str | None = None
    ids: Sequence[str] | None = None
    sort_by: str = "created_at"
    descending: bool = True


def page(sql: Sql, selection: Selection, limit: int, offset: int) -> list[ServedThread]:
    """It neither filters nor sorts by what only the saver knows."""
    owner, _, ids, sort_by, descending = selection
    assert sort_by in ServedThread._fields
    among = f"AND thread_id IN ({','.join('?' * len(ids))})" if ids else ""
    whose, owners = ("", []) if owner is None else ("AND owner = ?", [owner])
    order = "" if sort_by in FROM_SAVER else f"{sort_by} {'DESC' if descending else 'ASC'},"
    statement = f"{_SELECT} WHERE transient = 0 {whose} {among} ORDER BY {order} thread_id"
    return [*map(_read, sql.all(f"{statement} LIMIT ? OFFSET ?", *owners, *ids or (), limit, offset))]


def unchanged_since(sql: Sql, time: float, made_from: float, after: str, limit: int) -> list[str]:
    statement = """SELECT thread_id FROM aiograph_server_threads
        WHERE thread_id > ? AND updated_at < ? AND created_at >= ? AND transient = 0
        ORDER BY thread_id LIMIT ?"""
    return [id for (id,) in sql.all(statement, after, time, made_from, limit)]


def made_by(sql: Sql, owner: str) -> list[ServedThread]:
    return [*map(_read, sql.all(f"{_SELECT} WHERE owner = ?", owner))]
