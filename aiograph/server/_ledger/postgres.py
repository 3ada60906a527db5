"""The ledger in PostgreSQL. Nothing outlives a transaction, so it works behind a transaction pooler."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import count
from typing import Any, TypeVar

from aiograph.checkpoint.postgres._database import READ, Database, Schema, begin_write
from aiograph.server._ledger import schema
from aiograph.server._ledger.database import Sql

_T = TypeVar("_T")
_SCHEMA = Schema(f"{schema.PREFIX}_version", schema.migrations("BYTEA"))
_WRITE = f"{begin_write(10)}; SELECT pg_advisory_xact_lock({int.from_bytes(b'aioserve')})"
"""One lock makes writers take turns, as in SQLite. Each process asks for it once for a whole batch."""


@lru_cache(maxsize=64)
def _numbered(statement: str) -> str:
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", statement)


class PostgresDatabase:
    def __init__(self, address: str) -> None:
        self._database = Database(address, _SCHEMA, readers=1)

    def transact(self, write: bool, job: Callable[[Sql], _T]) -> _T:
        def once() -> _T:
            with self._database.transaction(_WRITE if write else READ, reserved=write) as transaction:

                def sql(statement: str, parameters: Sequence[Any] = ()) -> list[Any]:
                    if statement.startswith("SELECT"):
                        return transaction.all(_numbered(statement), *parameters)
                    transaction.run(_numbered(statement), *parameters)
                    return []

                return job(sql)

        return self._database.attempt(once)

    def close(self) -> None:
        self._database.close()
