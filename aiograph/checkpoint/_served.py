"""The one thing that a saver tells a server which shares its database."""

from __future__ import annotations

from collections.abc import Sequence

from aiograph.checkpoint._sql import SqlBackend
from aiograph.checkpoint._stored import StoredThreads

_STATEMENT = """UPDATE aiograph_server_threads SET stored_at = -1
    WHERE stored_at = 0 AND transient = 0 AND thread_id IN {}"""


async def tell_of_deletion(threads: StoredThreads, thread_ids: Sequence[str]) -> None:
    """A server drops a thread that the saver had and no longer has. This adds those that it never had."""
    if isinstance(backend := threads.backend, SqlBackend):
        database = backend.database
        if await database.aread(lambda sql: sql.has("aiograph_server_turns")):  # Then it has `stored_at`.
            await database.awrite(lambda sql: sql.for_keys(_STATEMENT, thread_ids))
