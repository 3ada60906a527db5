"""A cache in a SQLite file."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from aiograph._db.base import Schema, Sql
from aiograph._db.sqlite import SqliteDatabase
from aiograph.cache.base import BaseCache, FullKey, Namespace, ValueT

__all__ = ["SqliteCache"]

_MIGRATIONS = [
    [
        """CREATE TABLE aiograph_cache (
            namespace TEXT NOT NULL,  -- A JSON list.
            key TEXT NOT NULL,
            expires_at REAL,
            tag TEXT NOT NULL,
            value BLOB NOT NULL,
            PRIMARY KEY (namespace, key)
        )""",
        "CREATE INDEX aiograph_cache_expiry ON aiograph_cache (expires_at) WHERE expires_at IS NOT NULL",
    ]
]
_GET = """SELECT tag, value FROM aiograph_cache
          WHERE namespace = ? AND key = ? AND (expires_at IS NULL OR expires_at > ?)"""


class SqliteCache(BaseCache[ValueT]):
    """A cache in the file `path`, which a saver, a store and other processes may use too."""

    _now = staticmethod(time.time)

    def __init__(self, path: str | os.PathLike[str], *, serde: Any = None) -> None:
        super().__init__(serde=serde)
        # A power cut may cost the last results, which can be computed again. So no write waits for the disk.
        self._database = SqliteDatabase(path, Schema("aiograph_cache_version", _MIGRATIONS), "NORMAL")

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        return self._database.read(self._find, keys)

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        return await self._database.aread(self._find, keys)

    def set(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        self._database.write(self._insert, self._records(pairs))

    async def aset(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        await self._database.awrite(self._insert, self._records(pairs))

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        self._database.write(_delete, namespaces)

    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        await self._database.awrite(_delete, namespaces)

    def close(self) -> None:
        """Close the file. Every write was committed when its call returned."""
        self._database.close()

    def _records(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> list[tuple[Any, ...]]:
        return [
            (
                json.dumps(namespace),
                key,
                None if ttl is None else self._now() + ttl,
                *self.serde.dumps_typed(value),
            )
            for (namespace, key), (value, ttl) in pairs.items()
        ]

    def _find(self, sql: Sql, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        return {
            key: self.serde.loads_typed(record)
            for key in keys
            for record in sql.all(_GET, json.dumps(key[0]), key[1], self._now())
        }

    def _insert(self, sql: Sql, records: list[tuple[Any, ...]]) -> None:
        sql.run("DELETE FROM aiograph_cache WHERE expires_at <= ?", self._now())
        sql.for_rows("REPLACE INTO aiograph_cache VALUES {}", records)


def _delete(sql: Sql, namespaces: Sequence[Namespace] | None) -> None:
    if namespaces is None:
        sql.run("DELETE FROM aiograph_cache")
    else:
        sql.for_keys("DELETE FROM aiograph_cache WHERE namespace IN {}", [*map(json.dumps, namespaces)])
