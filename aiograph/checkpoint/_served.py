"""The one thing that a saver tells a server which serves its threads."""

from __future__ import annotations

from collections.abc import Sequence

from aiograph._db.base import Sql
from aiograph.checkpoint._sql import SqlBackend
from aiograph.checkpoint._stored import StoredThreads

_STATEMENT = """UPDATE aiograph_server_threads SET stored_at = -1
    WHERE stored_at = 0 AND transient = 0 AND thread_id IN {}"""


async def tell_of_deletion(threads: StoredThreads, thread_ids: Sequence[str]) -> None:
    """A server drops a thread that the saver had and no longer has. This adds those that it never had."""
    shared = [threads.backend.database] if isinstance(threads.backend, SqlBackend) else []
    for database in (*shared, *threads.ledgers):
        if await database.aread(_has_stored_at):
            await database.awrite(lambda sql: sql.for_keys(_STATEMENT, thread_ids))


def _has_stored_at(sql: Sql) -> bool:
    return sql.has("aiograph_server_turns")  # The same migration added both.
