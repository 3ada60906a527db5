"""PostgreSQL: a few connections that any thread may use.

No lock or setting outlives a transaction, and behind a pooler no statement is prepared. So a pooler in
transaction mode may stand in between.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import count
from typing import Any

from aiograph._db.base import Database, Schema, Sql
from aiograph._db.errors import BrokenOffError, UnavailableError
from aiograph._db.postgres_connections import Connection, Source, name_of, parameters_of
from aiograph._lazy import import_extra

_SETUP_LOCK = int.from_bytes(b"aiograph")
_FETCH = 256
_QUEUED_BYTES = 32 * 2**20
_LEAST_SILENCE = 2.0
_READ = ["BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"]
_inherited: list[Connection] = []


@lru_cache(maxsize=512)
def _numbered(statement: str) -> str:
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", statement)


class PostgresSql(Sql):
    """Parameters may also be marked $1, $2 and so on. Only a statement with a result is waited for."""

    def __init__(self, connection: Connection, begin: Sequence[str]) -> None:
        self._connection = connection
        self._begin = begin
        """What has yet to be sent before the first statement."""
        self._portals = count()
        self._queued = 0

    def _send(self, statement: str, parameters: Sequence[object]) -> None:
        for each in self._begin:
            self._connection.send(each)
        self._begin = ()
        self._connection.send(_numbered(statement) if parameters else statement, parameters)

    def all(self, statement: str, *parameters: object) -> list[Any]:
        self._send(statement, parameters)
        return self._connection.round_trip()[0]

    def each(self, statement: str, *parameters: object) -> Iterator[Any]:
        portal, size = f"aiograph_{next(self._portals)}", _FETCH // 8
        self.run(f"DECLARE {portal} NO SCROLL CURSOR FOR {statement}", *parameters)
        while len(page := self.all(f"FETCH {size} FROM {portal}")) == size:
            yield from page
            size = _FETCH
        yield from page

    def run(self, statement: str, *parameters: object) -> None:
        self._send(statement, parameters)
        self._queued += sum([len(each) for each in parameters if type(each) is bytes])
        if self._queued > _QUEUED_BYTES:
            self._queued = 0
            self._connection.round_trip()

    def count(self, statement: str, *parameters: object) -> int:
        self._send(statement, parameters)
        return self._connection.round_trip()[1]

    def has(self, name: str) -> bool:
        tables = "pg_class JOIN pg_namespace n ON n.oid = relnamespace"
        return bool(
            self.all(
                f"SELECT 1 FROM {tables} WHERE nspname = ANY (current_schemas(false)) AND relname = ?", name
            )
        )

    def only(self, statement: str, *parameters: object) -> list[Any]:
        """The transaction's one statement. It commits by itself, in one round trip."""
        self._connection.send(statement, parameters)
        return self._connection.round_trip()[0]

    @property
    def is_idle(self) -> bool:
        """Whether no transaction has begun on the server."""
        return bool(self._begin)

    def commit(self) -> None:
        if not self.is_idle:
            self.all("COMMIT")


class PostgresDatabase(Database):
    """It opens up to `connections`, and with `own_writer` one more, so that writes wait for no read.

    The server ends the transaction of a process that stalls for `stall` seconds, which frees its locks.
    With `write_lock`, the number of an advisory lock, all processes' writes take turns, as in SQLite.
    """

    def __init__(
        self,
        source: Source,
        schema: Schema,
        connections: int = 4,
        reconnect_timeout: float = 30.0,
        *,
        read_only: bool = False,
        own_writer: bool = False,
        stall: float = 30.0,
        write_lock: int | None = None,
    ) -> None:
        if not (isinstance(connections, int) and connections > 0 and reconnect_timeout >= 0):
            raise ValueError("pool_size must be 1 or more, and reconnect_timeout 0 or more seconds.")
        self._parameters = parameters = parameters_of(source)
        if not read_only and "," in f"{parameters.get('host')}{parameters.get('hostaddr')}":
            parameters.setdefault("target_session_attrs", "primary")
        milliseconds = int(min(max(stall, 1.0), 86_400) * 1000)
        self._begin_write = [
            "BEGIN ISOLATION LEVEL READ COMMITTED",
            f"SET LOCAL idle_in_transaction_session_timeout = {milliseconds}",
            f"SET LOCAL lock_timeout = {milliseconds + 60_000}",
            *([] if write_lock is None else [f"SELECT pg_advisory_xact_lock({write_lock})"]),
        ]
        self.read_only = read_only
        self._own_writer = own_writer
        self._can_read = self._can_write = self._was_reached = False
        self._idle: list[Connection] = []
        super().__init__(name_of(parameters), schema, connections, reconnect_timeout)

    @property
    def address(self) -> str:
        """For opening other tables in the same database. It may hold a password."""
        return str(import_extra("psycopg", "postgres").conninfo.make_conninfo(**self._parameters))

    def reset(self) -> None:
        super().reset()
        _inherited.extend(self._idle)  # A forked child must neither use nor close its parent's sockets.
        self._idle = []
        self._places = threading.Semaphore(self.readers)
        self._writers_place = threading.Semaphore(1) if self._own_writer else self._places
        self._preparing = threading.Lock()

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def forget_tables(self) -> None:
        self._can_read = self._can_write = False

    def __del__(self) -> None:
        if hasattr(self, "_idle"):
            self.close()

    @contextmanager
    def transaction(self, write: bool, durable: bool = True) -> Iterator[PostgresSql]:
        # Always durable: the processes that hold claims outlive a crash of the server.
        with self._writers_place if write else self._places:
            if not (self._can_write if write else self._can_read):
                self._prepare(write)
            with self._transaction(self._begin_write if write else _READ) as sql:
                yield sql

    @contextmanager
    def _transaction(self, begin: Sequence[str]) -> Iterator[PostgresSql]:
        connection = self._connection()
        try:
            yield (sql := PostgresSql(connection, begin))
            sql.commit()
        except BaseException:
            if connection.closed:  # The others are as old, and would each cost a try.
                self.close()
            connection.roll_back()
            raise
        finally:
            if not connection.closed:
                self._idle.append(connection)

    def _connection(self) -> Connection:
        with suppress(IndexError):
            return self._idle.pop()
        try:
            connection = Connection(self._parameters, min(max(self.patience, _LEAST_SILENCE), 30))
            connection.allow_preparing()
        except BrokenOffError as error:
            if self._was_reached:
                raise
            # A wrong address shall fail at once. Only a server that has answered before is waited for.
            raise UnavailableError(str(error)) from error.__cause__
        self._was_reached = True
        return connection

    def _prepare(self, write: bool) -> None:
        schema = self.schema
        with self._preparing:
            if self._can_write if write else self._can_read:
                return
            with self._transaction(_READ) as sql:  # So that a user who may not create tables can use them.
                if self.read_only:
                    schema.check_readable(sql, self.name)
                missing = schema.migrations[(version := schema.version(sql, self.name)) :]
                indexes = [] if self.read_only else schema.missing_indexes(sql)
            lock = [*self._begin_write, f"SELECT pg_advisory_xact_lock({_SETUP_LOCK})"]
            # A user who may only read can do so, as long as the tables that it needs are there.
            if missing and (write or not schema.is_readable(version)):
                with self._transaction(lock) as sql:
                    schema.migrate(sql, self.name)
                missing = ()
            for statement in indexes:  # Only the tables' owner may make one. Others do without.
                with suppress(UnavailableError), self._transaction(lock) as sql:
                    sql.run(statement)
            self._can_read, self._can_write = True, not missing
