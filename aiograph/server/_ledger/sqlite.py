"""The ledger in a SQLite file, which it shares with the saver."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from aiograph.server._ledger import schema
from aiograph.server._ledger.database import Sql
from aiograph.store._database import Database


class SqliteDatabase:
    def __init__(self, path: str) -> None:
        self._writer = Database(path, schema.PREFIX, schema.migrations("BLOB"))
        self._reader = (
            self._writer if path == ":memory:" else Database(path, schema.PREFIX, schema.migrations("BLOB"))
        )

    @contextmanager
    def transaction(self, write: bool) -> Iterator[Sql]:
        with (self._writer if write else self._reader).transaction(write) as connection:
            yield lambda statement, parameters=(): connection.execute(statement, parameters).fetchall()

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
