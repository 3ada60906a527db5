"""What the server and the command line make of a graph's saver."""

from __future__ import annotations

from aiograph.checkpoint.base import BaseCheckpointSaver, threads_of
from aiograph.checkpoint.postgres._backend import PostgresBackend
from aiograph.checkpoint.sqlite._backend import SqliteBackend
from aiograph.store._sql import SqlStore
from aiograph.store.postgres import PostgresStore
from aiograph.store.sqlite import SqliteStore


def store_beside(saver: BaseCheckpointSaver) -> SqlStore | None:
    """A store in the saver's database, unless that is a back end of the program's own."""
    backend = threads_of(saver).backend
    if isinstance(backend, PostgresBackend):
        return PostgresStore(backend.database.address)
    if backend.in_memory:
        return SqliteStore(":memory:")
    return SqliteStore(backend.name) if isinstance(backend, SqliteBackend) else None


def is_foreign(saver: object) -> bool:
    """Whether it was written for LangGraph. A graph can run on one, but nothing can be kept beside it."""
    return hasattr(saver, "put_writes") and not isinstance(saver, BaseCheckpointSaver)
