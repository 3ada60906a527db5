"""Single PostgreSQL connections: their address, round trips with a deadline, and what their errors mean.

Statements go through libpq's pipeline, so those whose results nobody needs share the next round trip.
"""

from __future__ import annotations

import selectors
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from aiograph._db.errors import BrokenOffError, MissingTableError, TooLongError, UnavailableError
from aiograph._lazy import import_extra
from aiograph.errors import DamagedDataError, StorageError

if TYPE_CHECKING:
    import psycopg

# Without these, a server that vanishes from the network holds a call for hours.
_DEFAULTS = {
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
    "fallback_application_name": "aiograph",
}
_PSYCOPG_ONLY = ("autocommit", "context", "cursor_factory", "prepare_threshold", "row_factory")
_PREPARED, _FEW_PARAMETERS = 500, 100
"""How many statements a connection prepares. Larger ones seldom come twice."""
_LONGEST_STATEMENT = 3600.0
"""The seconds that a silent connection is waited for while the server answers on others."""


class _Pool(Protocol):
    conninfo: Any
    kwargs: Any


Source: TypeAlias = "str | psycopg.Connection[Any] | psycopg.AsyncConnection[Any] | _Pool"


def parameters_of(source: Source) -> dict[str, Any]:
    """libpq's parameters for a URL, or for the database behind a psycopg connection or pool."""
    psycopg = import_extra("psycopg", "postgres")
    given: Any = source
    more: dict[str, Any] = {}
    if isinstance(given, str):
        text = given
    elif isinstance(given, psycopg.Connection | psycopg.AsyncConnection):
        text, more = given.info.dsn, {"password": given.info.password or None}
    elif hasattr(given, "conninfo") and hasattr(given, "getconn"):
        text, more = given.conninfo, given.kwargs or {}
        if callable(text) or callable(more):
            raise TypeError("A pool whose conninfo or kwargs is a function is not supported. Pass a URL.")
    else:
        raise TypeError(
            f"Expected a postgresql:// URL, or a psycopg 3 connection or pool, not a {type(source).__name__}."
        )
    try:
        found = psycopg.conninfo.conninfo_to_dict(
            text, **{name: value for name, value in more.items() if name not in _PSYCOPG_ONLY}
        )
    except psycopg.Error:  # Its message may quote the password.
        raise ValueError(
            "This is not a PostgreSQL address. Write it as postgresql://user:password@host:5432/database."
        ) from None
    return {**_DEFAULTS, **found, "client_encoding": "UTF8"}


def name_of(parameters: Mapping[str, Any]) -> str:
    """What to call the database without showing a password."""
    port = f":{parameters['port']}" if "port" in parameters else ""
    return f"postgresql://{parameters.get('host', '')}{port}/{parameters.get('dbname', '')}"


def refuse_pipeline(pipe: object) -> None:
    if pipe is not None:
        raise TypeError("`pipe` is not supported: aiograph uses connections of its own. Leave it out.")


class Connection:
    """After `silence` seconds without an answer, it checks on a new connection that the server is there."""

    def __init__(self, parameters: Mapping[str, Any], silence: float, is_probe: bool = False) -> None:
        import psycopg

        self.name = name_of(parameters)
        self._psycopg, self._parameters = psycopg, parameters
        self._silence, self._is_probe = silence, is_probe
        try:
            self._connection = psycopg.connect(**{"connect_timeout": int(min(silence, 10)), **parameters})
        except psycopg.Error as error:
            raise BrokenOffError(
                f"Cannot connect to {self.name}: {_first_line(str(error))}. Check that the server is "
                "running, and the address, the user and the password."
            ) from error
        self._libpq = self._connection.pgconn
        self._libpq.enter_pipeline_mode()
        self._types = psycopg.adapt.Transformer(self._connection)
        self._selector = selectors.DefaultSelector()
        self._socket = self._selector.register(self._libpq.socket, selectors.EVENT_READ).fd
        self._is_waiting = False
        self._prepared: dict[tuple[str, Sequence[int] | None], bytes] = {}
        self._names: Iterator[bytes] = iter(())

    def allow_preparing(self) -> None:
        """Planning costs more than most statements do, but a pooler may lose what was prepared.

        A pooler gives its clients process ids of its own, which tells it from the server.
        """
        self.send("SELECT pg_backend_pid()")
        if self.round_trip()[0] == [(self._libpq.backend_pid,)]:
            self._names = (b"aiograph_%d" % number for number in range(_PREPARED))

    @property
    def closed(self) -> bool:
        return self._connection.closed

    def close(self) -> None:
        self._selector.close()
        self._connection.close()

    def send(self, statement: str, parameters: Sequence[object] = ()) -> None:
        """Queue a statement whose parameters are $1, $2 and so on."""
        psycopg, types = self._psycopg, self._types
        try:
            values = types.dump_sequence(parameters, [psycopg.adapt.PyFormat.AUTO] * len(parameters))
            self._is_waiting = True
            name = self._prepared.get(key := (statement, types.types))
            is_common = 0 < len(values) <= _FEW_PARAMETERS and not statement.startswith("DECLARE")
            if name is None and is_common and (name := next(self._names, None)):
                self._prepared[key] = name
                self._libpq.send_prepare(name, statement.encode(), types.types)
            if name is None:
                self._libpq.send_query_params(statement.encode(), values, types.types, types.formats, 1)
            else:
                self._libpq.send_query_prepared(name, values, types.formats, 1)
        except psycopg.OperationalError as error:
            raise self._lost(str(error)) from error
        except psycopg.Error as error:
            raise self._explain("", str(error)) from error

    def round_trip(self) -> tuple[list[Any], int]:
        """Wait for all that is queued. Returns the last statement's rows, and how many it changed."""
        pq = self._psycopg.pq
        try:
            results = self._results()
        except self._psycopg.Error as error:
            raise self._lost(str(error)) from error
        self._is_waiting = False
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                self._prepared.clear()  # Those that were queued after the error were skipped.
                state = result.error_field(pq.DiagnosticField.SQLSTATE) or b"08"
                text = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
                raise self._explain(state.decode(), text.decode(errors="replace"))
        if not (last := results[-1]).ntuples:
            return [], last.command_tuples or 0
        self._types.set_pgresult(last)
        rows = self._types.load_rows(0, last.ntuples, tuple)
        self._types.set_pgresult(None)
        return rows, len(rows)

    def roll_back(self) -> None:
        """Leave it ready for the next transaction, or else closed."""
        try:
            if self._is_waiting:  # A wait was interrupted, or nobody will wait.
                self.close()
            elif not self.closed:
                self.send("ROLLBACK")
                self.round_trip()
        except StorageError:
            self.close()

    def _results(self) -> list[psycopg.pq.abc.PGresult]:
        results: list[psycopg.pq.abc.PGresult] = []
        libpq, gaps = self._libpq, 0
        libpq.pipeline_sync()
        while libpq.flush():
            self._selector.modify(self._socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            self._wait()
            self._selector.modify(self._socket, selectors.EVENT_READ)
        while gaps < 2:  # A gap ends each statement's results. Two in a row mean that no more can come.
            while libpq.is_busy():
                self._wait()
            if (result := libpq.get_result()) is None:
                gaps += 1
            elif result.status == self._psycopg.pq.ExecStatus.PIPELINE_SYNC:
                return results
            else:
                results.append(result)
                gaps = 0
        raise self._lost("it ended in the middle of a transaction")

    def _wait(self) -> None:
        began = time.monotonic()
        while not self._selector.select(self._silence):
            waited = time.monotonic() - began
            if self._is_probe or waited > _LONGEST_STATEMENT or not self._server_answers():
                raise self._lost(f"it has not answered for {waited:.0f} s")
        self._libpq.consume_input()

    def _server_answers(self) -> bool:
        try:
            probe = Connection(self._parameters, min(self._silence, 10), is_probe=True)
            probe.send("SELECT")
            probe.round_trip()
        except StorageError:
            return False
        probe.close()
        return True

    def _lost(self, text: str) -> BrokenOffError:
        self.close()
        return BrokenOffError(
            f"Lost the connection to {self.name}: {_first_line(text)}. Resume the thread when the server is "
            "back."
        )

    def _explain(self, state: str, text: str) -> StorageError:
        name, text = self.name, _first_line(text)
        if state.startswith(("08", "57P", "25P03")):
            return self._lost(text)
        if state == "25006":  # A standby. The next connection may reach the primary.
            self.close()
        if state.startswith("40"):
            return BrokenOffError(f"A transaction on {name} keeps colliding with others: {text}. Try again.")
        if state == "55P03":
            return UnavailableError(f"Another session holds a lock on aiograph's tables in {name}. End it.")
        if state == "53100":
            return StorageError(
                f"Cannot write to {name}: {text}. Earlier checkpoints are safe: free some space, then resume "
                "the thread."
            )
        if state in ("42501", "25006", "3F000"):
            may_pass = state == "25006" and "target_session_attrs" in self._parameters
            return (BrokenOffError if may_pass else UnavailableError)(
                f"Cannot use {name}: {text}. Connect to the primary server, as a user who may write "
                "aiograph's tables and, the first time, create them in an existing schema. To look, pass "
                "read_only=True."
            )
        if state == "54000":
            return TooLongError(
                f"PostgreSQL refused a row in {name}: {text}. Keep ids and keys under 2,000 bytes."
            )
        if state in ("XX001", "XX002"):
            return DamagedDataError(f"{name} is damaged ({text}). Restore a backup.")
        kind = MissingTableError if state in ("42P01", "42703") else StorageError
        return kind(f"PostgreSQL failed on {name}: {text}.")


def _first_line(text: str) -> str:
    return text.partition("\n")[0].rstrip(". ")
