"""What all the parts of one server share: its graphs, and one database for the saver, store and ledger."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias
from uuid import NAMESPACE_URL, uuid5

from aiograph._db.base import Database
from aiograph._db.lookups import Lookups
from aiograph._db.postgres import PostgresDatabase
from aiograph._db.sqlite import SqliteDatabase
from aiograph._facade import SERVER_KEY, mentions, plan_of
from aiograph._inspection.history import History
from aiograph._suggest import suggest
from aiograph.checkpoint._open import saver_at
from aiograph.checkpoint._sql import SqlBackend
from aiograph.checkpoint._upkeep import get_threads
from aiograph.checkpoint.base import BaseCheckpointSaver, ThreadInfo, threads_of
from aiograph.errors import DamagedDataError, StorageError
from aiograph.server._factories import Factory, FactoryRuntime
from aiograph.server._factories import Graph as Graph
from aiograph.server._ledger.schema import schema
from aiograph.server._limits import Limits
from aiograph.server._metrics import Metrics
from aiograph.server._problems import Problem, logger
from aiograph.store._beside import is_foreign, store_beside
from aiograph.store._private import store_for
from aiograph.store._sql import SqlStore
from aiograph.store.base import BaseStore

Where: TypeAlias = str | os.PathLike[str] | BaseCheckpointSaver | None

DEFAULT_PATH = "aiograph.db"


@dataclass(frozen=True, slots=True)
class Assistant:
    """A served graph. It has either `graph` or `factory`."""

    name: str
    id: str
    """A UUID made from the name. Clients may use either."""
    graph: Graph | None
    factory: Factory | None
    created_at: float


class Assistants:
    def __init__(self, graphs: Mapping[str, Graph | Factory], equip: Callable[[Graph], Graph]) -> None:
        self.by_name: dict[str, Assistant] = {}
        for name, given in graphs.items():
            graph, factory = (None, given) if isinstance(given, Factory) else (equip(given), None)
            id = str(uuid5(NAMESPACE_URL, f"aiograph:{name}"))
            self.by_name[name] = Assistant(name, id, graph, factory, time.time())
        self.graphs = {each.name: each.graph for each in self if each.graph is not None}
        """Those that no factory builds."""
        self._by_id = {assistant.id: assistant for assistant in self}

    def __iter__(self) -> Iterator[Assistant]:
        return iter(self.by_name.values())

    def get(self, name_or_id: str) -> Assistant | None:
        return self.by_name.get(name_or_id) or self._by_id.get(name_or_id)

    def find(self, name_or_id: str) -> Assistant:
        if (assistant := self.get(name_or_id)) is None:
            raise self.missing(name_or_id)
        return assistant

    def missing(self, name_or_id: str) -> Problem:
        return Problem(404, f"There is no assistant {name_or_id!r}. {suggest(name_or_id, self.by_name)}")


class Site:
    """Nothing is opened until it is used."""

    def __init__(
        self, db: Where, served: Mapping[str, Graph | Factory], limits: Limits, expose_errors: bool
    ) -> None:
        known = {name: each.sample if isinstance(each, Factory) else each for name, each in served.items()}
        graphs = {name: graph for name, graph in known.items() if graph is not None}
        self.limits, self.expose_errors, self.metrics = limits, expose_errors, Metrics()
        own = {
            threads_of(saver).backend.name: saver
            for graph in graphs.values()
            if isinstance(saver := graph.checkpointer, BaseCheckpointSaver)
            and not threads_of(saver).backend.in_memory
        }
        for name, graph in graphs.items():
            if is_foreign(graph.checkpointer):
                problem = f"The graph {name!r} has a saver written for LangGraph, which a server cannot use."
                if db is None:
                    raise ValueError(
                        f"{problem} Pass db=, and copy its threads there with import_langgraph()."
                    )
                logger.warning("%s Its threads are not served until they are imported.", problem)
        if db is None and len(own) > 1:
            raise ValueError(f"The graphs have savers on {' and '.join(own)}. Choose one database with db=.")
        db = next(iter(own.values()), DEFAULT_PATH) if db is None else db
        self._to_close: list[BaseCheckpointSaver | SqlStore] = []
        if not isinstance(db, BaseCheckpointSaver):
            savers = [graph.checkpointer for graph in graphs.values()]
            if (db := saver_at(db, savers)) not in savers:
                self._to_close.append(db)
        self.saver: BaseCheckpointSaver = db
        self.envelope = threads_of(db).envelope
        """The saver's, so that its cipher covers the ledger too."""
        for name in own.keys() - {threads_of(db).backend.name}:
            logger.warning(
                "Threads are kept in %s, not in the graph's own %s.", threads_of(db).backend.name, name
            )
        self.ledger, store = ledger_beside(db), store_beside(db)
        assert store is not None
        self._to_close.append(store)
        self.store: BaseStore = next((g.store for g in graphs.values() if g.store is not None), store)
        """What the API's store routes use, and graphs that have none of their own."""
        self.stored_threads = Lookups(self._read_threads)
        """Where the saver's threads stand. One that is damaged has `None`."""
        self.assistants = Assistants(served, self._equip)

    def _equip(self, graph: Graph) -> Graph:
        return graph.copy(
            {"checkpointer": self.saver, "store": self.store if graph.store is None else graph.store}
        )

    def graph(
        self, assistant: Assistant, purpose: str, config: Callable[[], Any], context: Any = None
    ) -> AbstractAsyncContextManager[Graph]:
        """The assistant's graph, for as long as it is used. Only a factory needs the other arguments."""
        if assistant.factory is None:
            assert assistant.graph is not None
            return nullcontext(assistant.graph)
        return self._build(assistant.name, assistant.factory, purpose, config(), context)

    @asynccontextmanager
    async def _build(
        self, name: str, factory: Factory, purpose: str, config: Any, context: Any
    ) -> AsyncIterator[Graph]:
        info = config["configurable"][SERVER_KEY]
        runtime = FactoryRuntime(purpose, info.user, store_for(info.owner, self.store), context)
        async with factory.build(config, runtime) as graph:
            yield self._equip(graph).copy({"name": name})  # Its waiting threads are found by that name.

    async def _read_threads(self, thread_ids: list[str]) -> Mapping[str, ThreadInfo | None]:
        try:
            return await get_threads(threads_of(self.saver), thread_ids)
        except DamagedDataError:  # It can still be deleted, and it spoils no other's request.
            if len(thread_ids) == 1:
                return {thread_ids[0]: None}
        return {id: info for each in thread_ids for id, info in (await self._read_threads([each])).items()}

    async def assistant_for(self, info: ThreadInfo) -> Assistant | None:
        """For a thread that a program stored: the graph of its name or, of several, the best fit."""
        graphs = self.assistants.graphs
        named = [name for name, graph in graphs.items() if info.graph in (None, graph.name)]
        if len(named) < 2 or (saved := await History(self.saver, info.thread_id).load()) is None:
            return self.assistants.by_name[named[0]] if named else None
        nodes, keys = {*saved.checkpoint.nodes, *mentions(saved.checkpoint)}, {*saved.checkpoint.values}

        def lacks(name: str) -> int:
            plan = plan_of(graphs[name])
            return len(nodes.difference(plan.nodes)) + len(keys.difference(plan.schema.keys))

        return self.assistants.by_name[min(named, key=lacks)]

    async def open(self) -> None:
        await self.saver.asetup()
        if (stored := threads_of(self.saver)).backend.in_memory and self.ledger not in stored.ledgers:
            stored.ledgers.append(self.ledger)

    async def close(self) -> None:
        if self.ledger in (ledgers := threads_of(self.saver).ledgers):
            ledgers.remove(self.ledger)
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
