"""A saver's threads, as the rest of the package uses them: claim one to write it, or read without a claim."""

from __future__ import annotations

import atexit
import itertools
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar
from weakref import WeakSet

from aiograph._db.base import Database
from aiograph._waits import Signal, in_thread, sleep
from aiograph.checkpoint import _owners, _reads
from aiograph.checkpoint._bodies import RunBody, dump_metadata
from aiograph.checkpoint._committer import Committer
from aiograph.checkpoint._envelope import Envelope
from aiograph.checkpoint._lease import Lease, RunRows
from aiograph.checkpoint._log import ThreadLog
from aiograph.checkpoint._reads import Reading, ThreadRows
from aiograph.checkpoint._recent import Recent
from aiograph.checkpoint._records import InPlace, Saved
from aiograph.checkpoint.backend import Backend, Rows, ThreadRow
from aiograph.errors import StorageError, ThreadBusyError

_T = TypeVar("_T")
_open: WeakSet[StoredThreads] = WeakSet()


class StoredThreads:
    """Get it with `threads_of(saver)`. It is thread-safe, and serves sync and async calls alike.

    `types` are a graph's schema classes, which tell apart classes of one name. With `lenient`, a class that
    the program lacks loads as a `Placeholder`.
    """

    log_class = ThreadLog

    def __init__(
        self,
        backend: Backend,
        envelope: Envelope,
        listed_keys: Sequence[str],
        busy_timeout: float,
        lease: float,
        read_only: bool,
        in_place: InPlace,
    ) -> None:
        self.backend, self.envelope, self.listed_keys = backend, envelope, listed_keys
        self.busy_timeout, self.lease, self.read_only = busy_timeout, lease, read_only
        self.in_place = in_place
        self.ledgers: list[Database] = []
        """The databases of the servers that serve it but cannot share its own, because that is in memory."""
        self._closed = False
        self._start()
        _open.add(self)

    def _start(self) -> None:
        self.committer = Committer(self.backend, self.lease)
        self._serials = itertools.count()
        self._lock = threading.Lock()
        self._lines: dict[str, deque[tuple[Lease, Signal | None]]] = {}
        """For each thread, the lease that has its turn and those that wait."""
        self._recent = Recent()

    def close(self) -> None:
        self._closed = True
        self.committer.drain()
        self.backend.close()

    def check_open(self) -> None:
        if self._closed:
            raise StorageError(
                f"The saver for {self.backend.name} is closed. Use it inside its `with` block, or open it "
                "from a path without one."
            )

    def _check_writable(self) -> None:
        self.check_open()
        if self.read_only:
            raise StorageError(
                f"{self.backend.name} was opened with read_only=True, so it cannot be changed."
            )

    async def claim(
        self,
        thread_id: str,
        *,
        run_id: str,
        wait: bool = True,
        timeout: float | None = None,
        metadata: Mapping[str, object] | None = None,
        request_key: str | None = None,
        hold: bool = False,
        graph: str | None = None,
        types: Sequence[object] = (),
        has_presumed: bool = False,
    ) -> ThreadLog:
        """Become the thread's one writer, in order of arrival. Cancelling this leaves nothing held.

        A caller that `has_presumed` wrongly keeps its turn.
        """
        check_text(request_key or "", "request key")
        lease = self._lease(thread_id, _run_rows(run_id, metadata, request_key, graph))
        if has_presumed:
            with self._lock:
                self._lines[thread_id][0] = lease, None
        await self._ask(lease, wait, timeout, None if has_presumed else self._join(lease, wait))
        return self._log(lease, metadata, hold, types)

    def presume(
        self,
        thread_id: str,
        run_id: str,
        metadata: Mapping[str, object],
        graph: str,
        types: Sequence[object],
    ) -> ThreadLog | None:
        """A log on what this process remembers of the thread, if that is likely to be true still.

        Its first `flush` claims the thread in the same commit. If it `is_presumed` after that, the thread has
        changed and nothing is stored. Then `close` it, or `claim` the thread.
        """
        if not self._recent.can_be_presumed(thread_id):
            return None
        lease = self._lease(thread_id, _run_rows(run_id, metadata, None, graph))
        with self._lock:
            if thread_id in self._lines or (known := self._recent.take(thread_id)) is None:
                return None
            if not known.can_be_presumed:  # Another thread has run it just now.
                self._recent.keep(known)
                return None
            self._lines[thread_id], lease.known = deque([(lease, None)]), known
        return self._log(lease, metadata, False, types)

    def _log(
        self, lease: Lease, metadata: Mapping[str, object] | None, hold: bool, types: Sequence[object]
    ) -> ThreadLog:
        try:
            with Reading(self.backend.name, lease.thread_id):
                return self.log_class(lease, self.committer, metadata or {}, hold, types, self.in_place)
        except BaseException:
            self.committer.release(lease)
            raise

    async def acquire(self, thread_id: str, wait: bool = True, timeout: float | None = None) -> Lease:
        """Hold the thread for an upkeep."""
        lease = self._lease(thread_id, None)
        await self._ask(lease, wait, timeout, self._join(lease, wait))
        return lease

    def _lease(self, thread_id: str, run: RunRows | None) -> Lease:
        self._check_writable()
        check_text(thread_id, "thread_id")
        token = f"{self.committer.owner}{next(self._serials)}"
        return Lease(self.backend, self.envelope, thread_id, token, self._leave, run)

    async def _ask(self, lease: Lease, wait: bool, timeout: float | None, turn: Signal | None) -> None:
        """Wait for this process's turn at the thread, and then for other processes to let go of it."""
        thread_id, patience = lease.thread_id, self.busy_timeout if timeout is None else timeout
        deadline, pause = time.monotonic() + patience, 0.002
        try:
            if turn is not None and not await turn.wait(patience if wait else self.busy_timeout):
                raise _busy(thread_id, patience)
            lease.known = self._recent.take(thread_id)
            while True:
                await self.committer.submit(lease)
                if lease.row is not None:
                    return
                if not wait or (left := deadline - time.monotonic()) <= 0:
                    raise _busy(thread_id, patience if wait else None)
                await sleep(min(left, pause * random.uniform(0.5, 1.5)))
                pause = min(2 * pause, 0.05)
        except BaseException:
            self.committer.release(lease)  # It may be granted even now.
            raise

    def _join(self, lease: Lease, wait: bool) -> Signal | None:
        with self._lock:
            line = self._lines.setdefault(lease.thread_id, deque())
            if not wait and not all(other.is_closed for other, _ in line):  # A closed one is about to leave.
                raise _busy(lease.thread_id, None)
            line.append((lease, turn := Signal() if line else None))
            return turn

    def _leave(self, lease: Lease) -> None:
        """After a lease's last commit: remember the thread, and let the next in line have it."""
        known, run = lease.known, lease.run
        if known is not None and run is not None and lease.row is not None:
            known.row, known.runs_here = lease.row, known.runs_here + 1
            if known.head is not None and not known.head.runs and run.stored is not None:
                known.head.runs.append(run.stored[1])
            self._recent.keep(known)
        with self._lock:
            line = self._lines.get(lease.thread_id, deque())
            if (place := next((n for n, (other, _) in enumerate(line) if other is lease), None)) is not None:
                del line[place]
            if not line:
                self._lines.pop(lease.thread_id, None)
            turn = line[0][1] if line and place == 0 else None
        if turn is not None:
            turn.set()

    def is_held(self, row: ThreadRow) -> bool:
        if row.claim is not None and row.claim.startswith(self.committer.owner):
            return row.thread_id in self._lines
        return _owners.is_held(row.claim, row.expires_at)

    async def read(self, job: Callable[[Rows], _T]) -> _T:
        """Run `job` in one read transaction."""
        self.check_open()
        return await _reads.read(self.backend, job)

    async def write(self, job: Callable[[Rows], _T], *, durable: bool = True) -> _T:
        """Run `job` in a write transaction of its own. It holds no thread, so it may only change due rows.

        After a broken connection `job` runs again, even if its commit had applied.
        """

        def transact() -> _T:
            with self.committer.committing, self.backend.write(durable) as rows:
                return job(rows)

        self._check_writable()
        return transact() if self.backend.in_memory else await in_thread(self.backend.attempt, transact)

    async def read_thread(self, thread_id: str, job: Callable[[ThreadRows], _T], absent: _T) -> _T:
        """Run `job` on one thread's rows, or give `absent` if there is no such thread."""

        def find(rows: Rows) -> _T:
            found = rows.threads([thread_id])
            return job(ThreadRows(rows, self.envelope, found[0])) if found else absent

        check_text(thread_id, "thread_id")
        with Reading(self.backend.name, thread_id):
            return await self.read(find)

    async def load(
        self,
        thread_id: str,
        ns: str,
        checkpoint_id: str | None,
        *,
        types: Sequence[object] = (),
        lenient: bool = False,
    ) -> Saved | None:
        """The checkpoint with this id, or the newest."""
        return await self.read_thread(thread_id, lambda it: it.load(ns, checkpoint_id, types, lenient), None)

    async def page(
        self,
        thread_id: str,
        ns: str,
        *,
        before: str | None = None,
        after: str | None = None,
        limit: int,
        oldest_first: bool = False,
        filter: Mapping[str, object] | None = None,
        types: Sequence[object] = (),
        lenient: bool = False,
    ) -> list[Saved]:
        """Up to `limit` checkpoints between the ids `after` and `before`, whose metadata has `filter`."""

        def job(thread: ThreadRows) -> list[Saved]:
            scan = thread.scan(ns, before, after, oldest_first, 256 if filter else min(limit, 256))
            return thread.decode(thread.page(ns, scan, limit, filter, types), types, lenient)

        return await self.read_thread(thread_id, job, [])

    async def namespaces(self, thread_id: str, prefix: str) -> list[str]:
        return await self.read_thread(thread_id, lambda it: it.namespaces(prefix), [])

    async def has_request_key(self, thread_id: str, key: str) -> bool:
        """Whether a stored run of the thread has this request key."""
        return await self.read_thread(thread_id, lambda it: bool(it.rows.keyed_run(it.number, key)), False)

    async def last_request_key(self, thread_id: str) -> str | None:
        """The request key of the thread's last run."""

        def job(it: ThreadRows) -> str | None:
            runs = it.rows.runs(it.number, [it.row.last_run]) or it.rows.runs(it.number, None)
            return max(runs).request_key if runs else None

        return await self.read_thread(thread_id, job, None)


def _run_rows(
    run_id: str, metadata: Mapping[str, object] | None, request_key: str | None, graph: str | None
) -> RunRows:
    body = RunBody(run_id, "running", dump_metadata(metadata), None, {}, None, time.time(), None, None, graph)
    return RunRows(body, request_key, graph)


def check_text(text: str, what: str) -> None:
    if not text.isprintable() and ("\0" in text or any("\ud800" <= char <= "\udfff" for char in text)):
        raise ValueError(f"A {what} cannot hold a NUL or a lone surrogate, as {text!r} does.")


def _busy(thread_id: str, waited: float | None) -> ThreadBusyError:
    if waited is None:
        return ThreadBusyError(f"Another run holds thread {thread_id!r}. Try again when it has ended.")
    return ThreadBusyError(
        f"Another run still holds thread {thread_id!r} after {waited:g} s. Try again when it has ended, or "
        "wait longer with `busy_timeout`."
    )


@atexit.register
def _finish() -> None:
    for threads in list(_open):
        if not threads.backend.in_memory:
            with suppress(Exception):
                threads.committer.drain()
                threads.backend.close()


def _after_fork() -> None:
    for threads in list(_open):  # The parent's runs, queue and leases are not the child's.
        threads._start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
