"""What every built-in store does: embedding, filtering, ranking and expiry. A back end only moves rows."""

from __future__ import annotations

import heapq
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any, Protocol, TypeVar

from aiograph._suggest import suggest
from aiograph._waits import blocks, in_thread
from aiograph.store._filters import check_filter, matches, select_namespaces
from aiograph.store._index import Index, Vector, scorer
from aiograph.store._ops import (
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    SearchItem,
    SearchOp,
    TTLConfig,
    validate_op_namespace,
)
from aiograph.store.base import BaseStore

_T = TypeVar("_T")


@dataclass(slots=True)
class Row:
    """An item as it is kept. Times are in seconds, and `data` is what `RowStore._dump` made."""

    namespace: tuple[str, ...]
    key: str
    data: Any
    created_at: float
    updated_at: float
    ttl: float | None
    expires_at: float | None
    vectors: Sequence[Vector]


class Table(Protocol):
    """The rows of a store, for the length of one transaction. Reads leave out what has expired by `now`."""

    def get(self, namespace: tuple[str, ...], key: str, now: float) -> Row | None: ...
    def scan(self, prefix: tuple[str, ...], now: float, with_vectors: bool) -> Iterator[Row]: ...
    def namespaces(self, now: float) -> Iterable[tuple[str, ...]]: ...
    def put(self, row: Row) -> None: ...
    def extend_life(self, row: Row, expires_at: float) -> None: ...
    def delete(self, namespace: tuple[str, ...], key: str) -> None: ...
    def sweep(self, now: float) -> int: ...


class RowStore(BaseStore):
    """A store over a `Table`. A batch is one transaction, and its ops see the ones before them."""

    supports_ttl = True
    _now = staticmethod(time.time)

    def __init__(self, index: IndexConfig | None, ttl: TTLConfig | None) -> None:
        for name, given, kind in (("index", index, IndexConfig), ("ttl", ttl, TTLConfig)):
            for key in given or ():
                if key not in kind.__annotations__:
                    raise ValueError(f"{name}= has no setting {key!r}. {suggest(key, kind.__annotations__)}")
        self.index_config = index
        self.ttl_config = ttl
        self._index = Index(index) if index else None
        self.embeddings = self._index.embeddings if self._index else None
        self._swept_at = 0.0

    @abstractmethod
    def _transact(self, write: bool, job: Callable[[Table], _T]) -> _T:
        """Call `job` in a transaction. A back end whose connections can break may call it again."""

    async def _atransact(self, write: bool, job: Callable[[Table], _T], is_quick: bool = True) -> _T:
        """A job that `is_quick` looks up single items. Any other may take any time."""
        return await in_thread(self._transact, write, job)

    @abstractmethod
    def _dump(self, value: Any) -> Any:
        """What to keep of `value`, which later changes to it do not reach."""

    @abstractmethod
    def _load(self, data: Any) -> Any:
        """A new copy of the value that `data` was made from."""

    def batch(self, ops: Iterable[Op]) -> list[Any]:
        checked = _checked(ops)
        write, job = self._job(checked, self._index.embed(checked) if self._index else None)
        results, refreshed = self._transact(write, job)
        if refreshed:
            self._transact(True, partial(self._refresh, refreshed))
        return results

    async def abatch(self, ops: Iterable[Op]) -> list[Any]:
        checked = _checked(ops)
        if blocks():
            return await in_thread(RowStore.batch, self, checked)
        write, job = self._job(checked, await self._index.aembed(checked) if self._index else None)
        is_quick = all(isinstance(op, GetOp | PutOp) for op in checked)
        results, refreshed = await self._atransact(write, job, is_quick)
        if refreshed:
            await self._atransact(True, partial(self._refresh, refreshed))
        return results

    def sweep_ttl(self) -> int:
        """Delete the items that have expired, and return how many there were."""
        return self._transact(True, lambda table: table.sweep(self._now()))

    async def asweep_ttl(self) -> int:
        """The async twin of `sweep_ttl`."""
        return await self._atransact(True, lambda table: table.sweep(self._now()), False)

    def _job(
        self, ops: list[Op], vectors: list[list[Vector]] | None
    ) -> tuple[bool, Callable[[Table], tuple[list[Any], list[Row]]]]:
        """Whether the batch writes, and its job. That returns the results, and the rows to `_refresh`."""
        # Before the first write, so that a value that cannot be kept fails the whole batch.
        data = {at: self._dump(op.value) for at, op in enumerate(ops) if isinstance(op, PutOp)}
        config = self.ttl_config or {}

        def job(table: Table) -> tuple[list[Any], list[Row]]:
            results: list[Any] = []
            now, refreshed = self._now(), []
            if data and now - self._swept_at >= 60 * (config.get("sweep_interval_minutes") or 5):
                self._swept_at = now
                table.sweep(now)
            cutoff = now if config.get("omit_expired", True) else 0.0
            for at, op in enumerate(ops):
                own = vectors[at] if vectors else []
                if isinstance(op, PutOp):
                    _put(table, op, data[at], own, now)
                    results.append(None)
                elif isinstance(op, ListNamespacesOp):
                    results.append(select_namespaces(table.namespaces(cutoff), op))
                elif isinstance(op, GetOp):
                    row = table.get(tuple(op.namespace), op.key, cutoff)
                    results.append(row and Item(**self._fields(row)))
                    refreshed += [row] if row and op.refresh_ttl else []
                else:
                    found = self._search(table, op, own, cutoff)
                    results.append([SearchItem(**self._fields(row), score=score) for score, row in found])
                    refreshed += [row for _, row in found if op.refresh_ttl]
            return results, [row for row in refreshed if row.ttl is not None]

        return bool(data), job

    def _refresh(self, rows: list[Row], table: Table) -> None:
        for row in rows:
            table.extend_life(row, self._now() + (row.ttl or 0))

    def _search(
        self, table: Table, op: SearchOp, query: list[Vector], cutoff: float
    ) -> list[tuple[float | None, Row]]:
        rows = table.scan(tuple(op.namespace_prefix), cutoff, bool(query))
        if op.filter:
            rows = (row for row in rows if matches(self._load(row.data), op.filter))
        end = op.offset + op.limit
        if not query:
            return [(None, row) for row in islice(rows, op.offset, end)]
        score = scorer(query[0])
        scored = ((score(row.vectors) if row.vectors else None, row) for row in rows)
        return heapq.nlargest(end, scored, key=lambda pair: -2.0 if pair[0] is None else pair[0])[op.offset :]

    def _fields(self, row: Row) -> dict[str, Any]:
        return {
            "namespace": row.namespace,
            "key": row.key,
            "value": self._load(row.data),
            "created_at": datetime.fromtimestamp(row.created_at, UTC),
            "updated_at": datetime.fromtimestamp(row.updated_at, UTC),
        }


def _put(table: Table, op: PutOp, data: Any, vectors: list[Vector], now: float) -> None:
    namespace = tuple(op.namespace)
    if op.value is None:
        table.delete(namespace, op.key)
        return
    old = table.get(namespace, op.key, now)
    ttl = None if op.ttl is None else op.ttl * 60
    expires_at = None if ttl is None else now + ttl
    table.put(Row(namespace, op.key, data, old.created_at if old else now, now, ttl, expires_at, vectors))


def _checked(ops: Iterable[Op]) -> list[Op]:
    listed = list(ops)
    for op in listed:
        if not isinstance(op, Op):
            raise TypeError(f"{op!r} is not an op of this store. Import the ops from aiograph.store.base.")
        validate_op_namespace(op)
        if isinstance(op, SearchOp):
            check_filter(op.filter)
        if isinstance(op, SearchOp | ListNamespacesOp) and min(op.limit, op.offset) < 0:
            raise ValueError(f"limit and offset cannot be negative, as they are in {op!r}.")
    return listed
