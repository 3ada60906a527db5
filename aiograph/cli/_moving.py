"""Copying threads to another database, with what a server knows about them."""

from __future__ import annotations

from contextlib import closing
from itertools import starmap
from typing import Any

from aiograph.checkpoint._sql import SqlBackend
from aiograph.checkpoint.base import BaseCheckpointSaver, threads_of
from aiograph.cli._exits import CommandError, Exit, need_extra

_TABLE = "aiograph_server_threads"


def copy_threads(source: BaseCheckpointSaver, target: BaseCheckpointSaver) -> list[str]:
    """The server's rows go first, so that no thread is ever there without its owner."""
    entered = []
    if served := _served(source):
        with need_extra():
            from aiograph.server._ledger import threads
            from aiograph.server._site import ledger_beside

        there = {info.thread_id for info in target.list_threads()}
        rows = [
            row._replace(
                metadata=threads_of(target).envelope.wrap(threads_of(source).envelope.unwrap(row.metadata))
            )
            for row in starmap(threads.ServedThread, served)
            if row.thread_id not in there
        ]
        with closing(ledger_beside(target)) as ledger:
            owners = ledger.read(threads.owners, [row.thread_id for row in rows])
            for row in rows:
                if owners.get(row.thread_id, row.owner) != row.owner:
                    raise CommandError(
                        f"Another caller has the id {row.thread_id!r} in {threads_of(target).backend.name}, "
                        "so nothing was copied. Delete one of the two threads.",
                        Exit.FAILED,
                    )
            ledger.write(threads.create, rows)
        entered = [row.thread_id for row in rows if row.thread_id not in owners]
    return [*dict.fromkeys([*source.copy_threads(to=target), *entered])]


def _served(saver: BaseCheckpointSaver) -> list[Any]:
    """Read through the saver's own connection, which neither makes tables nor writes."""
    columns = (
        "thread_id, owner, graph_id, transient, created_at, updated_at, metadata"  # Every format has them.
    )
    backend, query = threads_of(saver).backend, f"SELECT {columns} FROM {_TABLE} WHERE transient = 0"
    assert isinstance(backend, SqlBackend)
    return backend.database.read(lambda sql: sql.all(query) if sql.has(_TABLE) else [])
