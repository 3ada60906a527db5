"""A cache in a SQLite file."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from aiograph._db.base import Schema, Sql
from aiograph._db.lookups import Lookups
from aiograph._db.sqlite import SqliteDatabase
from aiograph._waits import blocks
from aiograph.cache._owners import KnowsOwners, owner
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
    ],
    [
        "ALTER TABLE aiograph_cache ADD COLUMN owner TEXT NOT NULL DEFAULT ''",
        "CREATE INDEX aiograph_cache_owner ON aiograph_cache (owner) WHERE owner <> ''",
    ],
]
_FIND = """SELECT key, tag, value FROM aiograph_cache
    WHERE namespace = ? AND (expires_at IS NULL OR expires_at > ?) AND key IN {}"""
_Records = Mapping[FullKey, tuple[str, bytes]]


class SqliteCache(BaseCache[ValueT], KnowsOwners):
    """A cache in a SQLite file, which a saver, a store and other processes may use too.

    Args:
        path: The file. It is created if it does not exist.
        serde: Encodes values in place of the savers' codec, through `dumps_typed` and `loads_typed`.

    Example:
        graph = builder.compile(cache=SqliteCache("cache.db"))
    """

    _now = staticmethod(time.time)

    def __init__(self, path: str | os.PathLike[str], *, serde: Any = None) -> None:
        super().__init__(serde=serde)
        # A power cut may cost the last results, which can be computed again. So no write waits for the disk.
        self._database = SqliteDatabase(path, Schema("aiograph_cache_version", _MIGRATIONS), "NORMAL")
        self._lookups = Lookups[FullKey, tuple[str, bytes]](
            lambda keys: self._database.aread(self._find, keys)
        )

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        return self._values(keys, self._database.read(self._find, keys))

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        if blocks() or type(self).get is not SqliteCache.get:
            return await super().aget(keys)
        return self._values(keys, await self._lookups.get(keys))

    def set(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        self._database.write(self._insert, [self._records(pairs)])

    async def aset(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        if blocks() or type(self).set is not SqliteCache.set:
            return await super().aset(pairs)
        await self._database.write_with_others(self._insert, self._records(pairs))

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        self._database.write(_delete, namespaces)

    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        if type(self).clear is not SqliteCache.clear:
            return await super().aclear(namespaces)
        await self._database.awrite(_delete, namespaces)

    async def _erase(self, name: str) -> int:
        statement = "DELETE FROM aiograph_cache WHERE owner = ? AND owner <> ''"  # The index needs both.
        return await self._database.awrite(lambda sql: sql.count(statement, name))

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
                owner.get(),
            )
            for (namespace, key), (value, ttl) in pairs.items()
        ]

    def _values(self, keys: Sequence[FullKey], found: _Records) -> dict[FullKey, ValueT]:
        return {key: self.serde.loads_typed(found[key]) for key in keys if key in found}

    def _find(self, sql: Sql, keys: Sequence[FullKey]) -> _Records:
        wanted: dict[Namespace, list[str]] = {}
        for namespace, key in keys:
            wanted.setdefault(namespace, []).append(key)
        return {
            (namespace, key): (tag, value)
            for namespace, some in wanted.items()
            for key, tag, value in sql.for_keys(_FIND, some, json.dumps(namespace), self._now())
        }

    def _insert(self, sql: Sql, calls: list[list[tuple[Any, ...]]]) -> list[None]:
        sql.run("DELETE FROM aiograph_cache WHERE expires_at <= ?", self._now())
        sql.for_rows("REPLACE INTO aiograph_cache VALUES {}", [each for records in calls for each in records])
        return [None] * len(calls)


def _delete(sql: Sql, namespaces: Sequence[Namespace] | None) -> None:
    if namespaces is None:
        sql.run("DELETE FROM aiograph_cache")
    else:
        sql.for_keys("DELETE FROM aiograph_cache WHERE namespace IN {}", [*map(json.dumps, namespaces)])
