"""The databases that simulated processes share, and each process's link to one, which is where faults are."""

import sqlite3
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

from aiograph.checkpoint.backend import Backend, Rows, ThreadRow, UnavailableError
from aiograph.checkpoint.base import BaseCheckpointSaver
from aiograph.checkpoint.memory import InMemorySaver
from aiograph.checkpoint.sqlite import SqliteSaver

LEASE = 3.0


class Link:
    """Cutting it for good is a crash: nothing that the process does afterwards reaches anybody."""

    def __init__(self, latency):
        self.latency = latency
        self.cut = False
        self.awake = threading.Event()
        self.awake.set()
        self.mishap = lambda: None
        """Asked at each commit. It may return "lose_commit" or "lose_reply"."""

    def travel(self):
        if seconds := self.latency():
            time.sleep(seconds)
        if not self.awake.is_set():
            self.awake.wait()

    def commit(self, apply):
        """Whether the process hears that the commit was applied."""
        mishap = self.mishap()
        if self.cut or mishap == "lose_commit":
            return False
        apply()
        return mishap is None


class Memory:
    """One `InMemorySaver`. It ends with its process, so it has no crashes, lost commits or backups."""

    def __init__(self, folder, in_place):
        self._saver = InMemorySaver(in_place=in_place)

    def saver(self, link):
        return self._saver


class Remote:
    """Tables behind the `Backend` interface. Like PostgreSQL's, it tries a broken transaction again."""

    tries = 2

    def __init__(self, folder, in_place):
        self._in_place = in_place
        self.tables = {name: {} for name in _KEYS}
        self.writing = threading.Lock()

    def saver(self, link):
        return BaseCheckpointSaver(_Backend(self, link), lease=LEASE, in_place=self._in_place)

    def backup(self):
        return self.tables

    def restore(self, backup):
        self.tables = backup


class Brittle(Remote):
    """A broken transaction is an error."""

    tries = 1


class _Backend(Backend):
    name = "the simulated database"

    def __init__(self, database, link):
        self._database, self._link = database, link

    @contextmanager
    def read(self):
        self._link.travel()
        if self._link.cut:
            raise UnavailableError(f"The link to {self.name} is cut.")
        yield _Rows(self._database.tables)

    @contextmanager
    def write(self, durable):
        database = self._database
        self._link.travel()
        with database.writing:
            tables = {name: dict(table) for name, table in database.tables.items()}
            yield _Rows(tables)
            heard = self._link.commit(lambda: setattr(database, "tables", tables))
        self._link.travel()
        if not heard:
            raise UnavailableError(f"The link to {self.name} broke in a commit.")

    def attempt(self, job):
        for _ in range(self._database.tries - 1):
            try:
                return job()
            except UnavailableError:
                continue
        return job()

    def close(self):
        pass


_KEYS = {
    "threads": lambda row: row.thread_id,
    "runs": lambda row: (row.thread, row.run),
    "checkpoints": lambda row: (row.thread, row.ns, row.id),
    "tasks": lambda row: (row.thread, row.checkpoint_id, row.key, row.run),
    "pieces": lambda row: (row.thread, row.number),
    "due": lambda row: (row.thread_id, row.key),
}


class _Rows(Rows):
    def __init__(self, tables):
        self._tables = tables

    def _of(self, table, thread):
        return [row for row in self._tables[table].values() if row.thread == thread]

    def threads(self, thread_ids):
        return [row for id, row in self._tables["threads"].items() if id in thread_ids]

    def all_threads(self, graph):
        found = (row for row in self._tables["threads"].values() if graph in (None, row.graph))
        return sorted(found, key=lambda row: (row.updated_at, row.thread), reverse=True)

    def runs(self, thread, numbers):
        return [row for row in self._of("runs", thread) if numbers is None or row.run in numbers]

    def keyed_run(self, thread, request_key):
        return max((row for row in self._of("runs", thread) if row.request_key == request_key), default=None)

    def checkpoint(self, thread, ns, id):
        return self._tables["checkpoints"].get((thread, ns, id))

    def checkpoints(self, thread, ns, above, below, limit, oldest_first):
        found = [row for row in self._of("checkpoints", thread) if row.ns == ns and above < row.seq < below]
        return sorted(found, reverse=not oldest_first)[:limit]

    def namespaces(self, thread, prefix):
        return [*{row.ns for row in self._of("checkpoints", thread) if row.ns.startswith(prefix)}]

    def tasks(self, thread, checkpoint_ids):
        found = self._of("tasks", thread)
        return [row for row in found if checkpoint_ids is None or row.checkpoint_id in checkpoint_ids]

    def pieces(self, thread, numbers):
        return [row for row in self._of("pieces", thread) if numbers is None or row.number in numbers]

    def due(self, kinds, until):
        timed = (row for row in self._tables["due"].values() if row.at is not None and row.at <= until)
        return sorted((row for row in timed if kinds is None or row.kind in kinds), key=lambda row: row.at)

    def due_of(self, thread_id, kind=None, limit=None, latest_first=False):
        own = (row for row in self._tables["due"].values() if row.thread_id == thread_id)
        found = (row for row in own if kind in (None, row.kind))
        return sorted(found, key=lambda row: row.at or 0, reverse=latest_first)[:limit]

    def swap_due(self, old, new):
        table, key = self._tables["due"], (old or new)[:2]
        if table.get(key) != old:
            return False
        table.update({key: new}) if new else table.pop(key)
        return True

    def add_threads(self, thread_ids):
        threads = self._tables["threads"]
        for id in thread_ids:  # A deleted thread's number is used again, as the interface allows.
            threads.setdefault(
                id, ThreadRow(max((row.thread for row in threads.values()), default=0) + 1, id)
            )

    def save(self, batch):
        for name, key in _KEYS.items():
            self._tables[name].update((key(row), row) for row in getattr(batch, name))

    def remove(self, batch):
        gone = {row.thread for row in batch.threads}
        for name, key in _KEYS.items():
            keys = {*map(key, getattr(batch, name))}
            rows = self._tables[name].items()
            kept = ((at, row) for at, row in rows if name == "due" or row.thread not in gone)
            self._tables[name] = {at: row for at, row in kept if at not in keys}


_connect = sqlite3.connect


class Sqlite:
    """A real file. Each process knows it by a name of its own, which tells whose connection is whose."""

    def __init__(self, folder, in_place):
        self._in_place = in_place
        self._folder, self._file = Path(folder), Path(folder, "threads.db")
        self._links = {}
        for old in self._folder.iterdir():
            old.unlink()
        sqlite3.connect = self._connect

    def saver(self, link):
        name = f"process-{len(self._links)}.db"
        self._links[name] = link
        return SqliteSaver(self._folder / name, lease=LEASE, synchronous="OFF", in_place=self._in_place)

    def _connect(self, path, **options):
        if (link := self._links.get(Path(path).name.partition("?")[0])) is None:
            return _connect(path, **options)
        connection = _connect(self._file, **{**options, "factory": _Connection, "timeout": 0})
        connection.link = link
        return connection

    def backup(self):
        with closing(_connect(self._file)) as live:
            live.backup(copy := _connect(":memory:"))
        return copy

    def restore(self, backup):
        with closing(_connect(self._file)) as live:
            backup.backup(live)


class _Connection(sqlite3.Connection):
    writes = False

    def cursor(self):
        return super().cursor(_Cursor)

    def execute(self, statement, parameters=()):
        return self.cursor().execute(statement, parameters)

    def commit(self):
        if self.in_transaction:
            self.execute("COMMIT")


class _Cursor(sqlite3.Cursor):
    def execute(self, statement, parameters=()):
        connection, run = self.connection, super().execute
        if statement.startswith("BEGIN"):
            connection.writes = "IMMEDIATE" in statement
            connection.link.travel()
        if statement == "COMMIT" and connection.writes:
            if connection.link.commit(lambda: run(statement)):
                return self
        elif not connection.link.cut or statement.startswith("ROLLBACK"):
            return run(statement, parameters)
        error = sqlite3.OperationalError("disk I/O error")
        error.sqlite_errorcode = sqlite3.SQLITE_IOERR
        raise error


DATABASES = {"remote": Remote, "brittle": Brittle, "memory": Memory, "sqlite": Sqlite}
