"""The ledger in a SQLite file, which it shares with the saver."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from aiograph.server._ledger import schema
from aiograph.server._ledger.database import Sql
from aiograph.store._database import Database

_T = TypeVar("_T")


class SqliteDatabase:
    def __init__(self, path: str) -> None:
        self._writer = Database(path, schema.PREFIX, schema.migrations("BLOB"))
        self._reader = (
            self._writer if path == ":memory:" else Database(path, schema.PREFIX, schema.migrations("BLOB"))
        )

    def transact(self, write: bool, job: Callable[[Sql], _T]) -> _T:
        with (self._writer if write else self._reader).transaction(write) as connection:
            return job(lambda statement, parameters=(): connection.execute(statement, parameters).fetchall())

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
