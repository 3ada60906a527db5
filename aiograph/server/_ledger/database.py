"""What the ledger needs of a database, and the SQL helpers that its tables share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, Protocol, TypeVar

_T = TypeVar("_T")
_ROWS = 500
"""Rows to a statement. Each statement gives up the GIL, so a batch is written with few."""


class Sql(Protocol):
    def __call__(self, statement: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        """Execute a statement with `?` placeholders, and return its rows."""


class Database(Protocol):
    """Its methods block, and are called from any thread."""

    def transact(self, write: bool, job: Callable[[Sql], _T]) -> _T:
        """Call `job` in a transaction. Those that write take turns, across all processes."""

    def close(self) -> None: ...


def marks(count: int) -> str:
    return f"({','.join('?' * count)})"


def _parts(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (items[start : start + _ROWS] for start in range(0, len(items), _ROWS))


def for_keys(sql: Sql, statement: str, keys: Sequence[Any], *before: Any) -> list[Any]:
    """Execute `statement`, whose `{}` stands for a list of `keys` and follows the parameters `before`."""
    return [row for part in _parts(keys) for row in sql(statement.format(marks(len(part))), (*before, *part))]


def for_rows(sql: Sql, statement: str, rows: Sequence[Sequence[Any]]) -> None:
    """Execute `statement`, whose `{}` stands for `rows` after `VALUES`."""
    for part in _parts(rows):
        sql(statement.format(",".join([marks(len(part[0]))] * len(part))), [*chain.from_iterable(part)])
