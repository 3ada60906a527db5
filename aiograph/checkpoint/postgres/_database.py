"""A few connections to PostgreSQL that any thread may use, for the saver, the store and limits.

Nothing outlives a transaction on the server (no prepared statement, session lock or setting), so a pooler
in transaction mode may stand in between.
"""

from __future__ import annotations

import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

from aiograph._lazy import import_extra
from aiograph.checkpoint.backend import UnavailableError
from aiograph.checkpoint.postgres._address import name_of, parameters_of
from aiograph.errors import DamagedDataError, FormatVersionError, StorageError

_T = TypeVar("_T")
_SETUP_LOCK = int.from_bytes(b"aiograph")
_FETCH = 256
READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"


def begin_write(stall: float = 30.0) -> str:
    """The server ends the transaction of a process that stalls this long, which frees the rows it locked."""
    milliseconds = int(min(max(stall, 1.0), 86_400) * 1000)
    return (
        "BEGIN ISOLATION LEVEL READ COMMITTED; "
        f"SET LOCAL idle_in_transaction_session_timeout = {milliseconds}; "
        f"SET LOCAL lock_timeout = {milliseconds + 60_000}"
    )


class Schema(NamedTuple):
    version_table: str
    migrations: Sequence[Sequence[str]]
    """Entry n leads from version n to n + 1. Append to this list; never edit an entry."""
    before_creating: Callable[[Transaction, str], None] | None = None


class _BrokenOff(UnavailableError):
    """The transaction may succeed if tried again. If it broke off in its commit, it may have applied."""


class Transaction:
    """Statements take their parameters as $1, $2 and so on."""

    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor
        self._portals = count()

    def run(self, statement: str, *parameters: Any) -> int:
        """Returns the number of rows changed."""
        return int(self._cursor.execute(statement, parameters or None).rowcount)

    def all(self, statement: str, *parameters: Any) -> list[Any]:
        found: list[Any] = self._cursor.execute(statement, parameters, binary=True).fetchall()
        return found

    def each(self, statement: str, *parameters: Any) -> Iterator[Any]:
        """Reads only as many rows as are asked for."""
        portal = f"aiograph_{next(self._portals)}"
        self.run(f"DECLARE {portal} NO SCROLL CURSOR FOR {statement}", *parameters)
        while True:
            page = self.all(f"FETCH {_FETCH} FROM {portal}")
            yield from page
            if len(page) < _FETCH:
                return

    def has_table(self, name: str) -> bool:
        where = "schemaname = ANY (current_schemas(false)) AND tablename = $1"
        return bool(self.all(f"SELECT 1 FROM pg_tables WHERE {where}", name))


class Database:
    """Connects and sets up its tables on first use. It starts no thread, so closing it is optional."""

    def __init__(
        self,
        source: Any,
        schema: Schema,
        readers: int = 4,
        reconnect_timeout: float = 30.0,
        read_only: bool = False,
    ) -> None:
        if not (isinstance(readers, int) and readers > 0 and reconnect_timeout >= 0):
            raise ValueError("pool_size must be 1 or more, and reconnect_timeout 0 or more seconds.")
        self._psycopg = import_extra("psycopg", "postgres")
        self._parameters = parameters_of(source)
        self.name = name_of(self._parameters)
        self._schema = schema
        self._size = readers
        self._patience = reconnect_timeout
        self._read_only = read_only
        self._ready = self._was_reached = False
        self._outage: tuple[float, float] | None = None
        """When the first and the latest of an unbroken series of failures were."""
        self._start()
        _databases.add(self)

    def _start(self) -> None:
        self._idle: list[Any] = []
        self._places = threading.Semaphore(self._size)
        self._own_place = threading.Semaphore(1)
        self._setting_up = threading.Lock()

    def beside(self, schema: Schema) -> Database:
        """Other tables in the same database, on connections of their own."""
        address = self._psycopg.conninfo.make_conninfo(**self._parameters)
        return Database(address, schema, self._size, self._patience, self._read_only)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def __del__(self) -> None:
        if hasattr(self, "_idle"):
            self.close()

    def attempt(self, job: Callable[[], _T]) -> _T:
        """Repeat `job` through an outage. Once one has lasted too long, calls fail quickly until it ends."""
        for tries in count():
            try:
                result = job()
                break
            except _BrokenOff as error:
                now, outage = time.monotonic(), self._outage
                since = outage[0] if outage and (tries or now - outage[1] < self._patience) else now
                self._outage = since, now
                if tries and now - since >= self._patience:
                    raise UnavailableError(str(error)) from error.__cause__
                time.sleep(min(0.02 * tries, 0.5) * random.random())
        self._outage = None
        return result

    @contextmanager
    def transaction(self, begin: str, *, reserved: bool = False) -> Iterator[Transaction]:
        """A `reserved` one has a connection beyond the pool's size, so it waits for no reader."""
        with self._own_place if reserved else self._places:
            if not self._ready:
                self._set_up()
            with self._transaction(begin) as transaction:
                yield transaction

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Transaction]:
        connection = self._connection()
        try:
            transaction = Transaction(connection.cursor())
            transaction.run(begin)
            yield transaction
            transaction.run("COMMIT")
        except BaseException as error:
            lost = connection.closed
            try:
                connection.execute("ROLLBACK")
            except self._psycopg.Error:
                connection.close()
            if lost:  # The others are as old, and would each cost a try.
                self.close()
            if isinstance(error, self._psycopg.Error):
                raise _explain(error, self.name, lost) from error
            raise
        finally:
            if not connection.closed:
                self._idle.append(connection)

    def _connection(self) -> Any:
        with suppress(IndexError):
            return self._idle.pop()
        psycopg = self._psycopg
        try:
            connection = psycopg.connect(
                autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **self._parameters
            )
        except psycopg.Error as error:
            # A wrong address shall fail at once. Only a server that has answered before is waited for.
            raise (_BrokenOff if self._was_reached else UnavailableError)(
                f"Cannot connect to {self.name}: {_first_line(error)}. Check that the server is running, and "
                "the address, the user and the password."
            ) from error
        self._was_reached = True
        return connection

    def _set_up(self) -> None:
        table, migrations, before_creating = self._schema
        with self._setting_up:
            if self._ready:
                return
            with self._transaction(READ) as transaction:  # So a user who may not create tables can use them.
                version = self._version(transaction)
            if version < len(migrations) and self._read_only:
                what = (
                    "is in an older format. Open it once for writing"
                    if version
                    else "holds no aiograph threads"
                )
                raise FormatVersionError(f"{self.name} {what}.")
            if version < len(migrations):
                with self._transaction(begin_write()) as transaction:
                    transaction.run(f"SELECT pg_advisory_xact_lock({_SETUP_LOCK})")
                    version = self._version(transaction)  # Another process may have done it meanwhile.
                    if not version:
                        if before_creating is not None:
                            before_creating(transaction, self.name)
                        transaction.run(f"CREATE TABLE {table} (version integer PRIMARY KEY)")
                        transaction.run(f"INSERT INTO {table} VALUES (0)")
                    for statements in migrations[version:]:
                        for statement in statements:
                            transaction.run(statement)
                    transaction.run(f"UPDATE {table} SET version = {len(migrations)}")
            self._ready = True

    def _version(self, transaction: Transaction) -> int:
        table, known = self._schema.version_table, len(self._schema.migrations)
        if not transaction.has_table(table):
            return 0
        found = transaction.all(f"SELECT version FROM {table}")
        if len(found) != 1:
            raise DamagedDataError(f"{self.name} has lost the version in {table}. Restore a backup.")
        version: int = found[0][0]
        if version > known:
            raise FormatVersionError(
                f"{self.name} is in format {version}; this aiograph reads up to {known}. Upgrade aiograph."
            )
        return version


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(". ")


def _explain(error: Any, name: str, lost: bool) -> StorageError:
    state, text = error.sqlstate or "", _first_line(error)
    if lost or state.startswith(("08", "57P")):
        return _BrokenOff(
            f"Lost the connection to {name}: {text}. Resume the thread when the server is back."
        )
    if state.startswith("40"):
        return _BrokenOff(f"A transaction on {name} keeps colliding with others: {text}. Try again.")
    if state == "55P03":
        return UnavailableError(f"Another session holds a lock on aiograph's tables in {name}. End it.")
    if state == "53100":
        return StorageError(
            f"Cannot write to {name}: {text}. Earlier checkpoints are safe: free some space, then resume the "
            "thread."
        )
    if state in ("42501", "25006", "3F000"):
        return UnavailableError(
            f"Cannot use {name}: {text}. Connect to the primary server, as a user who may write aiograph's "
            "tables and, the first time, create them in an existing schema. To look, pass read_only=True."
        )
    if state == "54000":
        return StorageError(
            f"PostgreSQL refused a row in {name}: {text}. Keep ids and keys under 2,000 bytes."
        )
    if state in ("XX001", "XX002"):
        return DamagedDataError(f"{name} is damaged ({text}). Restore a backup.")
    return StorageError(f"PostgreSQL failed on {name}: {text}.")


_databases: WeakSet[Database] = WeakSet()
_inherited: list[Any] = []


def _after_fork() -> None:
    for database in _databases:  # The sockets are the parent's: the child must neither use nor close them.
        _inherited.extend(database._idle)
        database._start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
