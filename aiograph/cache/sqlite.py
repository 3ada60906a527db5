"""A cache in a SQLite file."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from aiograph._threads import in_thread
from aiograph.cache.base import BaseCache, FullKey, Namespace, ValueT
from aiograph.store._database import Database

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
        self._database = Database(path, "aiograph_cache", _MIGRATIONS)

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        with self._database.transaction(False) as connection:
            found = {
                key: record
                for key in keys
                for record in connection.execute(_GET, (json.dumps(key[0]), key[1], self._now()))
            }
        return {key: self.serde.loads_typed(record) for key, record in found.items()}

    def set(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        self._write(self._records(pairs))

    async def aset(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        # Encoded here, before another task can change the values.
        await in_thread(self._write, self._records(pairs))

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        with self._database.transaction(True) as connection:
            if namespaces is None:
                connection.execute("DELETE FROM aiograph_cache")
            for namespace in namespaces or ():
                connection.execute("DELETE FROM aiograph_cache WHERE namespace = ?", (json.dumps(namespace),))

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

    def _write(self, records: list[tuple[Any, ...]]) -> None:
        with self._database.transaction(True) as connection:
            connection.execute("DELETE FROM aiograph_cache WHERE expires_at <= ?", (self._now(),))
            connection.executemany("INSERT OR REPLACE INTO aiograph_cache VALUES (?, ?, ?, ?, ?)", records)
