"""What is the same on SQLite and on PostgreSQL: statements over many rows, migrations, retries and batches.

A *job* is a function that takes an `Sql` and runs in one transaction. It may be called again, also after
a commit that applied but broke off before it said so.
"""

from __future__ import annotations

import asyncio
import os
import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from itertools import chain, count
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeAlias, TypeVar
from weakref import WeakSet

from aiograph._db.errors import BrokenOffError, MissingTableError, UnavailableError
from aiograph._db.lane import Lane, Reply, reply
from aiograph._waits import blocks, in_thread
from aiograph.errors import DamagedDataError, FormatVersionError

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Item = TypeVar("_Item")
_FEW, _FEW_ROWS, _ROWS, _KEYS = 4, 12, 64, 512
_SLOW_SECONDS = 1.0


class Sql(ABC):
    """One transaction. Statements mark their parameters with `?`."""

    @abstractmethod
    def all(self, statement: str, *parameters: object) -> list[Any]:
        """The statement's rows, as tuples."""

    @abstractmethod
    def each(self, statement: str, *parameters: object) -> Iterator[Any]:
        """Like `all`, but reads only as many rows as are asked for."""

    @abstractmethod
    def run(self, statement: str, *parameters: object) -> None:
        """Make a change. Its error may come from a later statement, or from the commit."""

    @abstractmethod
    def count(self, statement: str, *parameters: object) -> int:
        """Make a change, and return the number of rows changed."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether there is a table or an index of this name."""

    # Each statement gives up the GIL and must win it back, so these put many rows in one. They use few
    # different sizes, so that there are few statements to compile.

    def for_keys(self, statement: str, keys: Collection[object], *before: object) -> list[Any]:
        """The rows of `statement`, whose `IN {}` takes `keys` and follows the parameters `before`."""
        if len(keys) <= _FEW:
            return self.all(_with_marks(statement, len(keys), 1), *before, *keys) if keys else []
        size = min(_KEYS, 1 << (len(keys) - 1).bit_length())
        padded, found = [*keys, *[None] * (-len(keys) % size)], []
        for at in range(0, len(padded), size):
            found += self.all(_with_marks(statement, size, 1), *before, *padded[at : at + size])
        return found

    def for_rows(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        """Run `statement`, whose `VALUES {}` takes `rows`."""
        for part, parameters in _in_parts(statement, rows):
            self.run(part, *parameters)

    def total(self, statement: str, rows: Sequence[Sequence[object]]) -> int:
        """The count that `statement` selects, whose `VALUES {}` takes `rows`."""
        return sum(self.all(part, *parameters)[0][0] for part, parameters in _in_parts(statement, rows))


def _in_parts(statement: str, rows: Sequence[Sequence[object]]) -> Iterator[tuple[str, Iterator[object]]]:
    at = 0
    while left := len(rows) - at:
        size = left if left <= _FEW_ROWS else min(_ROWS, 1 << left.bit_length() - 1)
        yield _with_marks(statement, len(rows[0]), size), chain.from_iterable(rows[at : at + size])
        at += size


@lru_cache(maxsize=512)
def _with_marks(statement: str, width: int, rows: int) -> str:
    return statement.format(",".join([f"({','.join('?' * width)})"] * rows))


class Schema(NamedTuple):
    """The tables of one part, such as the store. Several parts share a database."""

    version_table: str
    migrations: Sequence[Sequence[str]]
    """Entry n leads from version n to n + 1. Append to this list; never edit an entry."""
    before_creating: Callable[[Sql, str], None] | None = None
    """Given the database's name, it raises if the tables must not be made there."""
    indexes: Mapping[str, str] = {}
    """Each name with its table and columns. They only add speed, so they are no part of the format."""
    only_add: frozenset[int] = frozenset()
    """The migrations that a reader can do without, because they only add tables."""

    def is_readable(self, version: int) -> bool:
        """Whether a database of this version can be read without migrating it."""
        return not any(
            steps for n, steps in enumerate(self.migrations) if n >= version and n not in self.only_add
        )

    def version(self, sql: Sql, name: str) -> int:
        """Raises if the database is one that this aiograph must not touch."""
        if not sql.has(self.version_table):
            if self.before_creating is not None:
                self.before_creating(sql, name)
            return 0
        [(version,)] = sql.all(f"SELECT max(version) FROM {self.version_table}")
        if not isinstance(version, int) or version < 1:
            raise DamagedDataError(f"{name} has lost the version in {self.version_table}. Restore a backup.")
        if version > (known := len(self.migrations)):
            raise FormatVersionError(
                f"{name} is in format {version} ({self.version_table}); this aiograph reads up to {known}. "
                "Upgrade aiograph."
            )
        return version

    def check_readable(self, sql: Sql, name: str) -> None:
        if not (version := self.version(sql, name)) and self.migrations:
            raise FormatVersionError(f"{name} holds no aiograph threads.")
        if not self.is_readable(version):
            raise FormatVersionError(f"{name} is in an older format. Open it once for writing.")

    def missing_indexes(self, sql: Sql) -> list[str]:
        """The statements that make them."""
        missing = (name for name in self.indexes if not sql.has(name))
        return [f"CREATE INDEX IF NOT EXISTS {name} ON {self.indexes[name]}" for name in missing]

    def migrate(self, sql: Sql, name: str) -> None:
        """Call this under a lock that all processes share. One of them then does it, whole or not at all."""
        if not (version := self.version(sql, name)):
            sql.run(f"CREATE TABLE {self.version_table} (version integer PRIMARY KEY)")
            sql.run(f"INSERT INTO {self.version_table} VALUES (0)")
        for statement in chain.from_iterable(self.migrations[version:]):
            sql.run(statement)
        sql.run(f"UPDATE {self.version_table} SET version = {len(self.migrations)}")


_Change: TypeAlias = Callable[[Sql, list[Any]], Sequence[object]]
_Batch: TypeAlias = "dict[_Change, list[tuple[object, asyncio.Future[Any]]]]"


class Database(ABC):
    """One schema's way into a database. It connects and migrates on first use, and closing it is optional.

    Any thread and any event loop may use it. Its sync calls need no loop and start no thread.
    """

    read_only = False
    in_memory = False
    """If so, there is no I/O to wait for, and async calls run on the caller's own loop."""

    def __init__(self, name: str, schema: Schema, readers: int, patience: float) -> None:
        self.name = name
        self.schema = schema
        self.readers = readers
        self.patience = patience
        """The seconds for which a job is tried again."""
        self._outage: tuple[float, float] | None = None
        """When the first and the latest of an unbroken series of failures were."""
        self.reset()
        _databases.add(self)

    def reset(self) -> None:
        """Start with no thread, lock or waiting call. A forked child does this too."""
        self._reads, self._writes = Lane(self.readers), Lane(1)
        self._batch: _Batch = {}
        self._batch_lock = threading.Lock()

    @abstractmethod
    def transaction(self, write: bool, durable: bool = True) -> AbstractContextManager[Sql]:
        """A read sees one state of the database. A power cut may undo a write that is not `durable`."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the connections. Using it again opens new ones."""

    @abstractmethod
    def forget_tables(self) -> None:
        """Have the next transaction check the format again, and make what is missing."""

    def attempt(self, call: Callable[[], _T]) -> _T:
        """Repeat `call` through an outage. Once one has lasted too long, calls fail quickly until it ends."""
        has_looked = False
        for tries in count():
            began = time.monotonic()
            try:
                result = call()
                break
            except MissingTableError:
                if has_looked:
                    raise
                has_looked = True
                self.forget_tables()
            except BrokenOffError as error:
                now, outage = time.monotonic(), self._outage
                since = outage[0] if outage and (tries or began - outage[1] < self.patience) else began
                self._outage = since, now
                # A quick first failure is often only an old connection, so it always gets a second try.
                if now - since >= self.patience and (tries or now - began > _SLOW_SECONDS):
                    raise UnavailableError(str(error)) from error.__cause__
                time.sleep(min(0.02 * tries, 0.5) * random.random())
        self._outage = None
        return result

    def _transact(self, write: bool, job: Callable[[Sql], _T]) -> _T:
        def once() -> _T:
            with self.transaction(write) as sql:
                return job(sql)

        return self.attempt(once)

    def read(self, job: Callable[Concatenate[Sql, _P], _T], *args: _P.args, **named: _P.kwargs) -> _T:
        return self._transact(False, lambda sql: job(sql, *args, **named))

    def write(self, job: Callable[Concatenate[Sql, _P], _T], *args: _P.args, **named: _P.kwargs) -> _T:
        return self._transact(True, lambda sql: job(sql, *args, **named))

    async def aread(self, job: Callable[Concatenate[Sql, _P], _T], *args: _P.args, **named: _P.kwargs) -> _T:
        if blocks():
            return await in_thread(partial(self.read, job, *args, **named))
        if self.in_memory:
            await asyncio.sleep(0)  # Or a caller that polls would never let the loop run.
            return self.read(job, *args, **named)
        return await self._read_off_loop(lambda sql: job(sql, *args, **named))

    async def _read_off_loop(self, job: Callable[[Sql], _T]) -> _T:
        return await self._reads.call(partial(self.read, job))

    async def awrite(self, job: Callable[Concatenate[Sql, _P], _T], *args: _P.args, **named: _P.kwargs) -> _T:
        """The writes that arrive during one commit share the next. Cancelling does not stop the write."""
        if blocks():
            return await in_thread(partial(self.write, job, *args, **named))
        return await self.write_with_others(lambda sql, _: [job(sql, *args, **named)], None)

    def write_with_others(
        self, change: Callable[[Sql, list[_Item]], Sequence[_T | Exception]], item: _Item
    ) -> asyncio.Future[_T]:
        """Like `awrite`, but `change` gets all waiting items, and returns each one's result or exception."""
        loop = asyncio.get_running_loop()
        done: asyncio.Future[_T] = loop.create_future()
        with self._batch_lock:
            is_first = not self._batch
            self._batch.setdefault(change, []).append((item, done))
        if self.in_memory:
            loop.call_soon(self._commit_batch)
        elif is_first:
            self._writes.start(self._commit_batch)
        return done

    def _commit_batch(self) -> None:
        with self._batch_lock:
            batch, self._batch = self._batch, {}
        if batch:
            reply(self._commit(batch))

    def _commit(self, batch: _Batch) -> list[Reply]:
        def job(sql: Sql) -> list[object]:
            return [x for change, some in batch.items() for x in change(sql, [item for item, _ in some])]

        futures = [done for some in batch.values() for _, done in some]
        try:
            return [*zip(futures, self.write(job), strict=True)]
        except Exception as error:
            if len(futures) == 1 or isinstance(error, UnavailableError):
                return [(done, error) for done in futures]
        # So that one caller's fault is not every caller's.
        return [x for change, some in batch.items() for one in some for x in self._commit({change: [one]})]

    async def aclose(self) -> None:
        """Close it after the writes that are waiting."""
        if self.in_memory or blocks():
            self._commit_batch()
            self.close()
        else:
            await self._writes.call(self.close)


_databases: WeakSet[Database] = WeakSet()


def _after_fork() -> None:
    for database in _databases:
        database.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
