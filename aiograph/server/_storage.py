"""What a server stores things in: one database for the saver, the store and the ledger."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Mapping
from typing import Any, TypeAlias

from aiograph._db.base import Database
from aiograph._db.postgres import PostgresDatabase
from aiograph._db.sqlite import SqliteDatabase
from aiograph.checkpoint._open import saver_at
from aiograph.checkpoint._sql import SqlBackend
from aiograph.checkpoint.base import BaseCheckpointSaver, threads_of
from aiograph.errors import StorageError
from aiograph.graph._compiled import CompiledStateGraph
from aiograph.server._ledger.schema import schema
from aiograph.server._problems import logger
from aiograph.store._beside import store_beside
from aiograph.store._sql import SqlStore
from aiograph.store.base import BaseStore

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
        self._to_close: list[BaseCheckpointSaver | SqlStore] = []
        if not isinstance(db, BaseCheckpointSaver):
            savers = [graph.checkpointer for graph in graphs.values()]
            if (db := saver_at(db, savers)) not in savers:
                self._to_close.append(db)
        self.saver: BaseCheckpointSaver = db
        for name in own.keys() - {threads_of(db).backend.name}:
            logger.warning(
                "Threads are kept in %s, not in the graph's own %s.", threads_of(db).backend.name, name
            )
        self.ledger, store = ledger_beside(db), store_beside(db)
        assert store is not None
        self._to_close.append(store)
        self.store: BaseStore = next((g.store for g in graphs.values() if g.store is not None), store)
        """What the API's store routes use, and graphs that have none of their own."""

    def equip(self, graph: Graph) -> Graph:
        return graph.copy(
            {"checkpointer": self.saver, "store": self.store if graph.store is None else graph.store}
        )

    async def close(self) -> None:
        await self.ledger.aclose()
        for part in self._to_close:
            await part.aclose()


def ledger_beside(saver: BaseCheckpointSaver) -> Database:
    backend = threads_of(saver).backend
    database = backend.database if isinstance(backend, SqlBackend) else None
    if isinstance(database, PostgresDatabase):
        lock = int.from_bytes(b"aioserve")
        return PostgresDatabase(
            database.address, schema("BYTEA"), 2, own_writer=True, stall=10, write_lock=lock
        )
    if database is None and not backend.in_memory:
        raise TypeError(
            f"A server cannot keep its runs beside {saver!r}. Pass db= a path or a postgresql:// URL."
        )
    if sqlite3.sqlite_version_info < (3, 33):  # The ledger needs UPDATE ... FROM.
        raise StorageError(
            f"A server needs SQLite 3.33 or newer, and this Python has {sqlite3.sqlite_version}. Use a newer "
            "Python, or pass db= a postgresql:// URL."
        )
    return SqliteDatabase(":memory:" if backend.in_memory else backend.name, schema("BLOB"))
