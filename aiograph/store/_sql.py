"""What the stores in SQLite and PostgreSQL share."""

from __future__ import annotations

import os
import sys
import time
from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self, TypeVar

from aiograph._db.base import Database, Sql
from aiograph._waits import in_thread
from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.store._langgraph import read_items
from aiograph.store._ops import IndexConfig, PutOp, TTLConfig
from aiograph.store._rows import Row, RowStore, Table

_T = TypeVar("_T")
COLUMNS = "namespace, key, value, created_at, updated_at, ttl, expires_at"
"""`dims` and `vectors` follow these."""
_EMBEDDED_AT_ONCE = 256
_COPIED_AT_ONCE = 500
_LIVE = "(expires_at IS NULL OR expires_at > ?)"


def _joined(namespace: tuple[str, ...]) -> str:
    return "".join(f"{label}." for label in namespace)


def _split(text: str) -> tuple[str, ...]:
    return tuple(text.split(".")[:-1])


def _little_endian(data: bytes) -> array[float]:
    numbers = array("f", data)
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers


def _row(record: Any) -> Row:
    namespace, key, data, created_at, updated_at, ttl, expires_at, *embedded = record
    dims, packed = embedded or (0, b"")
    numbers = _little_endian(packed)
    vectors = [numbers[at : at + dims] for at in range(0, len(numbers), dims or 1)]
    return Row(_split(namespace), key, data, created_at, updated_at, ttl, expires_at, vectors)


class SqlTable:
    upsert: str
    """The statement that writes one item, from `COLUMNS`, `dims` and `vectors`."""

    def __init__(self, sql: Sql) -> None:
        self.sql = sql

    @abstractmethod
    def newest_first(self, columns: str, condition: str, *parameters: object) -> Iterator[Any]: ...

    def get(self, namespace: tuple[str, ...], key: str, now: float) -> Row | None:
        statement = f"SELECT {COLUMNS} FROM aiograph_store WHERE namespace = ? AND key = ? AND {_LIVE}"
        return next(map(_row, self.sql.all(statement, _joined(namespace), key, now)), None)

    def scan(self, prefix: tuple[str, ...], now: float, with_vectors: bool) -> Iterator[Row]:
        columns = f"{COLUMNS}, dims, vectors" if with_vectors else COLUMNS
        if not prefix:
            return map(_row, self.newest_first(columns, _LIVE, now))
        start, within = _joined(prefix), f"namespace >= ? AND namespace < ? AND {_LIVE}"
        return map(_row, self.newest_first(columns, within, start, start[:-1] + "/", now))  # "/" follows ".".

    def namespaces(self, now: float) -> list[tuple[str, ...]]:
        records = self.sql.all(f"SELECT DISTINCT namespace FROM aiograph_store WHERE {_LIVE}", now)
        return [_split(text) for (text,) in records]

    def put(self, row: Row) -> None:
        packed = _little_endian(b"".join(vector.tobytes() for vector in row.vectors)).tobytes()
        dims = len(row.vectors[0]) if row.vectors else 0
        times = row.created_at, row.updated_at, row.ttl, row.expires_at
        self.sql.run(self.upsert, _joined(row.namespace), row.key, row.data, *times, dims, packed)

    def extend_life(self, row: Row, expires_at: float) -> None:
        self.sql.run(  # Unless another process has put the item again since it was read.
            "UPDATE aiograph_store SET expires_at = ? WHERE namespace = ? AND key = ? AND updated_at = ?",
            *(expires_at, _joined(row.namespace), row.key, row.updated_at),
        )

    def delete(self, namespace: tuple[str, ...], key: str) -> None:
        self.sql.run("DELETE FROM aiograph_store WHERE namespace = ? AND key = ?", _joined(namespace), key)

    def sweep(self, now: float) -> int:
        return self.sql.count("DELETE FROM aiograph_store WHERE expires_at <= ?", now)


class SqlStore(RowStore):
    def __init__(
        self, database: Database, table: type[SqlTable], index: IndexConfig | None, ttl: TTLConfig | None
    ) -> None:
        super().__init__(index, ttl)
        self._database = database
        self._table = table

    def close(self) -> None:
        """Close the store's own connections. Every write was committed when its call returned."""
        self._database.close()

    async def aclose(self) -> None:
        """The async twin of `close`."""
        await self._database.aclose()

    def import_langgraph(self, source: str | os.PathLike[str] | None = None) -> int:
        """Copy the items of a LangGraph store, and return how many were new. It is safe to repeat.

        `source` is a SQLite file or a `postgresql://` URL; the default is this store's own database. Items
        keep their times, and are embedded with this store's `index`. Those that it has already stay.
        """
        database = self._database
        rows = read_items(database if source is None else source)
        for at in range(0, len(rows) if self._index else 0, _EMBEDDED_AT_ONCE):
            assert self._index is not None
            some = rows[at : at + _EMBEDDED_AT_ONCE]
            embedded = self._index.embed([PutOp(row.namespace, row.key, row.data) for row in some])
            for row, vectors in zip(some, embedded, strict=True):
                row.vectors = vectors
        for row in rows:
            row.data = self._dump(row.data)

        if source is None:
            database.schema = database.schema._replace(before_creating=None)
        return self._transact(True, partial(_add_new, rows))

    async def aimport_langgraph(self, source: str | os.PathLike[str] | None = None) -> int:
        """The async twin of `import_langgraph`."""
        return await in_thread(self.import_langgraph, source)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _transact(self, write: bool, job: Callable[[Table], _T]) -> _T:
        transact = self._database.write if write else self._database.read
        return transact(lambda sql: job(self._table(sql)))

    async def _atransact(self, write: bool, job: Callable[[Table], _T], is_quick: bool = True) -> _T:
        if self._database.in_memory and not is_quick:
            return await super()._atransact(write, job)
        transact = self._database.awrite if write else self._database.aread
        return await transact(lambda sql: job(self._table(sql)))

    def _dump(self, value: Any) -> bytes:
        return dumps(value, "value")

    def _load(self, data: bytes) -> Any:
        return loads(data)


class SyncSetup(SqlStore):
    def setup(self) -> None:
        """Create the tables now, rather than on first use."""
        self._transact(False, lambda table: None)


class AsyncSetup(SqlStore):
    async def setup(self) -> None:
        """Create the tables now, rather than on first use."""
        await self._atransact(False, lambda table: None)

    async def sweep_ttl(self) -> int:  # type: ignore[override]
        """Delete the items that have expired, and return how many there were."""
        return await self.asweep_ttl()


def _add_new(rows: list[Row], table: Table) -> int:
    new = [row for row in rows if table.get(row.namespace, row.key, 0.0) is None]
    for row in new:
        table.put(row)
    return len(new)


def copy_items(source: Database, target: SqlStore) -> int:
    """Add the items of the store in `source` that `target` lacks, with their times and vectors."""
    statement = f"""SELECT {COLUMNS}, dims, vectors FROM aiograph_store
        WHERE (namespace, key) > (?, ?) AND {_LIVE} ORDER BY namespace, key LIMIT {_COPIED_AT_ONCE}"""
    after, now, count = ("", ""), time.time(), 0
    while page := source.read(lambda sql, after: sql.all(statement, *after, now), after):
        count += target._transact(True, partial(_add_new, [*map(_row, page)]))
        after = page[-1][:2]
    return count
