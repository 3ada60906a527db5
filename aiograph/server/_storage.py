"""What a server stores things in: one database for the saver, the store and the ledger."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from aiograph._threads import in_thread
from aiograph.checkpoint._open import saver_at
from aiograph.checkpoint.base import BaseCheckpointSaver, threads_of
from aiograph.checkpoint.sqlite import SqliteSaver
from aiograph.graph._compiled import CompiledStateGraph
from aiograph.server._ledger.database import Database
from aiograph.server._ledger.sqlite import SqliteDatabase
from aiograph.server._problems import logger
from aiograph.store.base import BaseStore
from aiograph.store.sqlite import SqliteStore

Graph: TypeAlias = CompiledStateGraph[Any, Any, Any, Any]
Where: TypeAlias = str | os.PathLike[str] | BaseCheckpointSaver | None

DEFAULT_PATH = "aiograph.db"


class Storage:
    """Nothing is opened until it is used."""

    def __init__(self, db: Where, graphs: Mapping[str, Graph]) -> None:
        own = {
            threads_of(saver).backend.name: saver
            for graph in graphs.values()
            if isinstance(saver := graph.checkpointer, BaseCheckpointSaver)
            and not threads_of(saver).backend.in_memory
        }
        if db is None and len(own) > 1:
            raise ValueError(f"The graphs have savers on {' and '.join(own)}. Choose one database with db=.")
        db = next(iter(own.values()), DEFAULT_PATH) if db is None else db
        self._to_close: list[Any] = []
        if not isinstance(db, BaseCheckpointSaver):
            savers = [graph.checkpointer for graph in graphs.values()]
            if (db := saver_at(db, savers)) not in savers:
                self._to_close.append(db)
        self.saver: BaseCheckpointSaver = db
        for name in own.keys() - {threads_of(db).backend.name}:
            logger.warning(
                "Threads are kept in %s, not in the graph's own %s.", threads_of(db).backend.name, name
            )
        self.database, store = beside(db)
        self._to_close.append(store)
        self.store: BaseStore = next((g.store for g in graphs.values() if g.store is not None), store)
        """What the API's store routes use, and graphs that have none of their own."""

    def equip(self, graph: Graph) -> Graph:
        return graph.copy(
            {"checkpointer": self.saver, "store": self.store if graph.store is None else graph.store}
        )

    async def close(self) -> None:
        for part in (self.database, *self._to_close):
            await in_thread(part.close)


def beside(saver: BaseCheckpointSaver) -> tuple[Database, BaseStore]:
    """A ledger and a store in the database of `saver`."""
    backend = threads_of(saver).backend
    if backend.in_memory or isinstance(saver, SqliteSaver):
        path = ":memory:" if backend.in_memory else backend.name
        return SqliteDatabase(path), SqliteStore(path)
    from aiograph.checkpoint.postgres._backend import PostgresBackend

    if isinstance(backend, PostgresBackend):
        from psycopg.conninfo import make_conninfo

        from aiograph.server._ledger.postgres import PostgresDatabase
        from aiograph.store.postgres import PostgresStore

        address = make_conninfo(**backend._database._parameters)
        return PostgresDatabase(address), PostgresStore(address)
    raise TypeError(
        f"A server cannot keep its runs beside {saver!r}. Pass db= a path or a postgresql:// URL."
    )
