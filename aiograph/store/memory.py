"""A store that lasts as long as the process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from aiograph.store._ops import IndexConfig, TTLConfig
from aiograph.store._rows import Row, RowStore, Table

__all__ = ["InMemoryStore"]

_T = TypeVar("_T")


def _copy(value: Any) -> Any:
    """Copy the containers, and share other objects, which need not allow copying."""
    kind = type(value)
    if kind is dict:
        return {key: _copy(part) for key, part in value.items()}
    return kind(map(_copy, value)) if kind in (list, tuple, set) else value


def _lives(row: Row, now: float) -> bool:
    return row.expires_at is None or row.expires_at > now


class _Table:
    def __init__(self) -> None:
        self._rows: dict[tuple[str, ...], dict[str, Row]] = {}

    def get(self, namespace: tuple[str, ...], key: str, now: float) -> Row | None:
        row = self._rows.get(namespace, {}).get(key)
        return row if row and _lives(row, now) else None

    def scan(self, prefix: tuple[str, ...], now: float, with_vectors: bool) -> Iterator[Row]:
        for namespace, rows in self._rows.items():
            if namespace[: len(prefix)] == prefix:
                yield from (row for row in rows.values() if _lives(row, now))

    def namespaces(self, now: float) -> list[tuple[str, ...]]:
        return [name for name, rows in self._rows.items() if any(_lives(row, now) for row in rows.values())]

    def put(self, row: Row) -> None:
        self._rows.setdefault(row.namespace, {})[row.key] = row

    def extend_life(self, row: Row, expires_at: float) -> None:
        row.expires_at = expires_at

    def delete(self, namespace: tuple[str, ...], key: str) -> None:
        rows = self._rows.get(namespace, {})
        if rows.pop(key, None) and not rows:
            del self._rows[namespace]

    def sweep(self, now: float) -> int:
        expired = [row for rows in self._rows.values() for row in rows.values() if not _lives(row, now)]
        for row in expired:
            self.delete(row.namespace, row.key)
        return len(expired)


class InMemoryStore(RowStore):
    """A store in memory. A search without a query gives items in the order in which they were first put."""

    def __init__(self, *, index: IndexConfig | None = None, ttl: TTLConfig | None = None) -> None:
        super().__init__(index, ttl)
        self._table = _Table()
        self._lock = threading.RLock()

    def _transact(self, write: bool, job: Callable[[Table], _T]) -> _T:
        with self._lock:
            return job(self._table)

    def _dump(self, value: Any) -> Any:
        return _copy(value)

    def _load(self, data: Any) -> Any:
        return _copy(data)

    async def _atransact(self, write: bool, job: Callable[[Table], _T], is_quick: bool = True) -> _T:
        if is_quick and self._lock.acquire(blocking=False):  # That takes less time than a hop to a thread.
            try:
                return job(self._table)
            finally:
                self._lock.release()
        return await super()._atransact(write, job)
