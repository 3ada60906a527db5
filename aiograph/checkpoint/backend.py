"""The interface of a database. A back end only moves rows; `BaseCheckpointSaver(backend)` does the rest.

Every method but `aread` blocks, and is called off the event loop. Every `body` is opaque and comes back as
`bytes`. `aiograph.checkpoint.conformance` tests a back end.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeVar

from msgspec import Struct

from aiograph._db.errors import UnavailableError
from aiograph._waits import in_thread
from aiograph.errors import StorageError

__all__ = [
    "Backend",
    "Batch",
    "CheckpointRow",
    "DueRow",
    "PieceRow",
    "Rows",
    "RunRow",
    "TaskRow",
    "ThreadRow",
    "UnavailableError",
]

_T = TypeVar("_T")


class ThreadRow(NamedTuple):
    """Unique by `thread`, the number that the back end gave it, and by `thread_id`."""

    thread: int
    thread_id: str
    status: str | None = None
    graph: str | None = None
    created_at: float = 0.0
    updated_at: float = 0.0
    last_seq: int = 0
    last_piece: int = 0
    last_run: int = 0
    epoch: int = 0
    claim: str | None = None
    expires_at: float = 0.0
    body: bytes | None = None


class RunRow(NamedTuple):
    """Unique by `(thread, run)`."""

    thread: int
    run: int
    request_key: str | None
    body: bytes


class CheckpointRow(NamedTuple):
    """Unique by `(thread, seq)` and by `(thread, ns, id)`. A thread's `seq` only grows."""

    thread: int
    ns: str
    seq: int
    id: str
    run: int
    body: bytes


class TaskRow(NamedTuple):
    """Unique by `(thread, checkpoint_id, key, run)`."""

    thread: int
    checkpoint_id: str
    key: str
    run: int
    body: bytes


class PieceRow(NamedTuple):
    """Unique by `(thread, number)`. A number is below 2**32."""

    thread: int
    number: int
    body: bytes


class DueRow(NamedTuple):
    """Something that is to happen, such as a timer or an event. Unique by `(thread_id, key)`.

    Its thread need not exist, so it does not go when a thread's row is removed.
    """

    thread_id: str
    key: str
    kind: str
    at: float | None
    body: bytes


class Batch(Struct):
    """Rows of any number of threads."""

    threads: list[ThreadRow] = []
    runs: list[RunRow] = []
    checkpoints: list[CheckpointRow] = []
    tasks: list[TaskRow] = []
    pieces: list[PieceRow] = []
    due: list[DueRow] = []

    def extend(self, other: Batch) -> None:
        """Add the rows of `other`."""
        self.threads.extend(other.threads)
        self.runs.extend(other.runs)
        self.checkpoints.extend(other.checkpoints)
        self.tasks.extend(other.tasks)
        self.pieces.extend(other.pieces)
        self.due.extend(other.due)


class Rows(ABC):
    """One transaction. Results are in no particular order unless one is stated."""

    @abstractmethod
    def threads(self, thread_ids: Collection[str]) -> list[ThreadRow]:
        """Those that exist. In a write transaction, no other can change them until this one ends."""

    def claims(self, thread_ids: Collection[str]) -> dict[str, str | None]:
        """The `claim` of each of `threads`. A run's reads need no more, so override this if it is quicker."""
        return {row.thread_id: row.claim for row in self.threads(thread_ids)}

    def claimable(self, thread_ids: Collection[str], is_free: Callable[[ThreadRow], bool]) -> list[ThreadRow]:
        """Those of `threads` that are free, after adding any that do not exist.

        An override may leave out a thread that another transaction has locked. It is asked for again.
        """
        found = self.threads(thread_ids)
        if missing := {*thread_ids}.difference(row.thread_id for row in found):
            self.add_threads(new := sorted(missing))
            found = [*found, *self.threads(new)]
        return [*filter(is_free, found)]

    @abstractmethod
    def all_threads(self, graph: str | None) -> Iterable[ThreadRow]:
        """Every thread, or those of one graph, with the greatest `(updated_at, thread)` first."""

    @abstractmethod
    def runs(self, thread: int, numbers: Collection[int] | None) -> list[RunRow]:
        """These runs, or all."""

    @abstractmethod
    def keyed_run(self, thread: int, request_key: str) -> RunRow | None:
        """The last run with this key."""

    @abstractmethod
    def checkpoint(self, thread: int, ns: str, id: str) -> CheckpointRow | None:
        """The checkpoint with this id."""

    @abstractmethod
    def checkpoints(
        self, thread: int, ns: str, above: int, below: int, limit: int, oldest_first: bool
    ) -> list[CheckpointRow]:
        """The first `limit` with `above < seq < below`, in the order of `seq` or the reverse."""

    @abstractmethod
    def namespaces(self, thread: int, prefix: str) -> list[str]:
        """Each namespace that has a checkpoint and starts with `prefix`, once."""

    @abstractmethod
    def tasks(self, thread: int, checkpoint_ids: Collection[str] | None) -> list[TaskRow]:
        """The tasks of these checkpoints, or of all."""

    @abstractmethod
    def pieces(self, thread: int, numbers: Collection[int] | None) -> list[PieceRow]:
        """Those of these pieces that exist, or all."""

    @abstractmethod
    def add_threads(self, thread_ids: Collection[str]) -> None:
        """Give each that does not exist a row with a number that no thread has, and the defaults."""

    @abstractmethod
    def save(self, batch: Batch) -> None:
        """Insert the rows. Each replaces any with the same unique key, also one earlier in the batch."""

    @abstractmethod
    def remove(self, batch: Batch) -> None:
        """Delete the rows with these unique keys. With a thread go all rows that have its number."""

    # A back end may leave these three out, and ignore `Batch.due`. It then has no timers or events.

    def due(self, kinds: Collection[str] | None, until: float) -> list[DueRow]:
        """The rows of these kinds, or of all, with `at <= until`, the earliest first. Use an index."""
        if kinds is None:
            return []
        raise self._keeps_no_due_rows()

    def due_of(
        self, thread_id: str, kind: str | None = None, limit: int | None = None, latest_first: bool = False
    ) -> list[DueRow]:
        """A thread's rows. Of one `kind`, they are the first `limit` in the order of `at` or the reverse."""
        return []

    def swap_due(self, old: DueRow | None, new: DueRow | None) -> bool:
        """Replace or delete `old` if it is stored just so, or add `new` under a free key. True if so."""
        raise self._keeps_no_due_rows()

    def _keeps_no_due_rows(self) -> StorageError:
        return StorageError(f"Timers and events need due, due_of and swap_due in {type(self).__name__}.")


class Backend(ABC):
    """A database. It raises `StorageError`s that name it. One thread at a time writes; several may read."""

    name: str
    """How errors refer to it."""
    in_memory: bool = False
    """True if it does no I/O and ends with the process. It is then called on the caller's own thread."""

    @abstractmethod
    def read(self) -> AbstractContextManager[Rows]:
        """A transaction that sees one state of the database. The first one of either kind sets it up."""

    @abstractmethod
    def write(self, durable: bool) -> AbstractContextManager[Rows]:
        """A transaction that applies whole or not at all. Unless `durable`, a power cut may undo it."""

    @abstractmethod
    def close(self) -> None:
        """Let go of connections."""

    def attempt(self, job: Callable[[], _T]) -> _T:
        """Call `job`, which is one transaction. Override this to call it again when a connection breaks.

        That is safe even if the commit broke off and may have applied: a job finds out whether it did.
        """
        return job()

    def read_now(self, job: Callable[[Rows], _T]) -> _T:
        """Call `job` in a read transaction, on this thread."""

        def transact() -> _T:
            with self.read() as rows:
                return job(rows)

        return self.attempt(transact)

    def aread(self, job: Callable[[Rows], _T]) -> Awaitable[_T]:
        """`read_now` for an async call. Override this to read somewhere else than on a worker thread."""
        return in_thread(self.read_now, job)

    def save_if(self, expected: Sequence[ThreadRow], batch: Batch, durable: bool) -> bool:
        """Save `batch` in one transaction, if each thread has the `claim`, `epoch` and `last_run` given.

        Override this if it is quicker than `write`. Return False, with nothing changed, to have `write` used.
        """
        return False

    def backup(self, path: str | os.PathLike[str]) -> bool:
        """Copy the database to a new SQLite file, if there is a quicker way than row by row."""
        return False
