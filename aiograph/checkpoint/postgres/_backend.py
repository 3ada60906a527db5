"""PostgreSQL as a back end."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from aiograph.checkpoint.backend import Backend, Rows
from aiograph.checkpoint.postgres._database import READ, Database, begin_write
from aiograph.checkpoint.postgres._rows import PostgresRows

_T = TypeVar("_T")


class PostgresBackend(Backend):
    def __init__(self, database: Database, lease: float) -> None:
        self.name = database.name
        self._database = database
        self._begin = begin_write(lease)

    @contextmanager
    def read(self) -> Iterator[Rows]:
        with self._database.transaction(READ) as transaction:
            yield PostgresRows(transaction, False)

    @contextmanager
    def write(self, durable: bool) -> Iterator[Rows]:
        # Always durable: the processes that hold claims outlive a crash of the server.
        with self._database.transaction(self._begin, reserved=True) as transaction:
            yield PostgresRows(transaction, True)

    def attempt(self, job: Callable[[], _T]) -> _T:
        return self._database.attempt(job)

    def close(self) -> None:
        self._database.close()
