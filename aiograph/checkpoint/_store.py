"""What the engine calls: claims on threads, and reading without one."""

from __future__ import annotations

import asyncio
import atexit
import itertools
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, TypeVar
from weakref import WeakSet

from msgspec import Struct

from aiograph._threads import in_thread
from aiograph.checkpoint import _owners, _reads
from aiograph.checkpoint._bodies import Stored
from aiograph.checkpoint._claim import Claim
from aiograph.checkpoint._codec.decode import Decoder
from aiograph.checkpoint._codec.pieces import Pieces
from aiograph.checkpoint._recent import Recent
from aiograph.checkpoint._records import Saved
from aiograph.checkpoint._seal import Seal
from aiograph.checkpoint._session import Session
from aiograph.checkpoint._signal import Signal
from aiograph.checkpoint._writer import Writer
from aiograph.checkpoint.backend import Backend, Rows, ThreadRow
from aiograph.errors import DamagedDataError, StorageError, ThreadBusyError, UnknownClassError

_T = TypeVar("_T")
_stores: WeakSet[Store] = WeakSet()


class Store:
    """Thread-safe, and tied to no loop."""

    def __init__(
        self,
        backend: Backend,
        seal: Seal,
        listed_keys: Sequence[str],
        busy_timeout: float,
        lease: float,
        read_only: bool,
    ) -> None:
        self.backend = backend
        self.seal = seal
        self.listed_keys = listed_keys
        self.busy_timeout = busy_timeout
        self.read_only = read_only
        self._lease = lease
        self._closed = False
        self._start()
        _stores.add(self)

    def _start(self) -> None:
        self.writer = Writer(self.backend, self._lease)
        self._serials = itertools.count()
        self._lock = threading.Lock()
        self._lines: dict[str, deque[tuple[Claim, Signal | None]]] = {}
        """For each thread, the claim that has its turn and those that wait."""
        self.recent = Recent()

    def close(self) -> None:
        self._closed = True
        self.writer.drain()
        self.backend.close()

    def _check_open(self) -> None:
        if self._closed:
            raise StorageError(
                f"The saver for {self.backend.name} is closed. Use it inside its `with` block, or open it "
                "from a path without one."
            )

    # Claims.

    def new_token(self) -> str:
        return f"{self.writer.owner}{next(self._serials)}"

    async def claim(
        self,
        thread_id: str,
        *,
        run_id: str,
        wait: bool = True,
        timeout: float | None = None,
        metadata: Mapping[str, Any] | None = None,
        request_key: str | None = None,
        hold: bool = False,
        graph: str | None = None,
        types: Sequence[Any] = (),
    ) -> Session:
        """Become the thread's one writer, in order of arrival. Cancelling this leaves nothing held."""
        session = Session(self, thread_id, run_id, metadata, request_key, hold, graph, types)
        await self.acquire(session, wait, timeout)
        try:
            session.begin()
        except BaseException:
            session.close(None)
            raise
        return session

    async def acquire(self, claim: Claim, wait: bool = True, timeout: float | None = None) -> None:
        self._check_open()
        if self.read_only:
            raise StorageError(
                f"{self.backend.name} was opened with read_only=True, so it cannot be changed."
            )
        check_text(claim.thread_id, "thread_id")
        check_text(claim.request_key or "", "request key")
        patience = self.busy_timeout if timeout is None else timeout
        deadline = time.monotonic() + patience
        turn = self._join(claim, wait)
        try:
            if turn is not None:
                try:
                    async with asyncio.timeout(patience if wait else self.busy_timeout):
                        await turn.wait()
                except TimeoutError:
                    raise _busy(claim.thread_id, patience) from None
            pause = 0.002
            while not await claim.try_claim():  # Another process has it.
                left = deadline - time.monotonic()
                if not wait or left <= 0:
                    raise _busy(claim.thread_id, patience if wait else None)
                await asyncio.sleep(min(left, pause * random.uniform(0.5, 1.5)))
                pause = min(2 * pause, 0.05)
        except BaseException:
            claim.release()
            raise

    def _join(self, claim: Claim, wait: bool) -> Signal | None:
        with self._lock:
            line = self._lines.get(claim.thread_id)
            if line is None:
                self._lines[claim.thread_id] = deque([(claim, None)])
                return None
            if not wait and not all(other.closed for other, _ in line):  # A closed one is about to leave.
                raise _busy(claim.thread_id, None)
            turn = Signal()
            line.append((claim, turn))
            return turn

    def leave(self, claim: Claim) -> None:
        turn = None
        with self._lock:
            line = self._lines.get(claim.thread_id, deque())
            for index, (other, _) in enumerate(line):
                if other is claim:
                    del line[index]
                    if not line:
                        del self._lines[claim.thread_id]
                    elif index == 0:
                        turn = line[0][1]
                    break
        if turn is not None:
            turn.set()

    def is_held(self, row: ThreadRow) -> bool:
        if row.claim is not None and row.claim.startswith(self.writer.owner):
            return row.thread_id in self._lines
        return _owners.is_held(row)

    # Reading.

    async def call(self, job: Callable[[], _T]) -> _T:
        self._check_open()
        return job() if self.backend.in_memory else await in_thread(job)

    async def read(self, job: Callable[[Rows], _T]) -> _T:
        def transact() -> _T:
            with self.backend.read() as rows:
                return job(rows)

        return await self.call(lambda: self.backend.attempt(transact))

    async def read_thread(self, thread_id: str, job: Callable[[Rows, ThreadRow], _T], absent: _T) -> _T:
        def find(rows: Rows) -> _T:
            found = rows.threads([thread_id])
            return job(rows, found[0]) if found else absent

        check_text(thread_id, "thread_id")
        with self.reading(thread_id):
            return await self.read(find)

    def reading(self, thread_id: str) -> _Place:
        return _Place(self.backend.name, thread_id)

    async def load(
        self,
        thread_id: str,
        ns: str,
        checkpoint_id: str | None,
        *,
        types: Sequence[Any] = (),
        lenient: bool = False,
    ) -> Saved | None:
        def job(rows: Rows, row: ThreadRow) -> Saved | None:
            found = _reads.find(rows, row.thread, ns, checkpoint_id)
            return found and self.decode(rows, row, [_reads.unseal(self.seal, found)], types, lenient)[0]

        return await self.read_thread(thread_id, job, None)

    async def page(
        self,
        thread_id: str,
        ns: str,
        *,
        before: str | None = None,
        after: str | None = None,
        limit: int,
        oldest_first: bool = False,
        filter: Mapping[str, Any] | None = None,
        types: Sequence[Any] = (),
        lenient: bool = False,
    ) -> list[Saved]:
        def job(rows: Rows, row: ThreadRow) -> list[Saved]:
            found = _reads.page(
                rows, self.seal, row.thread, ns, before, after, limit, oldest_first, filter, types
            )
            return self.decode(rows, row, found, types, lenient)

        return await self.read_thread(thread_id, job, [])

    async def namespaces(self, thread_id: str, prefix: str) -> list[str]:
        return await self.read_thread(thread_id, lambda r, row: sorted(r.namespaces(row.thread, prefix)), [])

    def decode(
        self, rows: Rows, row: ThreadRow, found: list[Stored], types: Sequence[Any], lenient: bool
    ) -> list[Saved]:
        pieces = Pieces()
        codes = [code for stored in found for code in stored.codes()]
        pieces.codes = _reads.pieces(rows, self.seal, row.thread, codes, {})
        decoder = Decoder(pieces, types, lenient)
        return [stored.decode(decoder, types) for stored in found]


class _Place(Struct):
    """Adds the database and the thread to an error from the codec, which knows neither."""

    _name: str
    _thread_id: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None and kind in (StorageError, DamagedDataError, UnknownClassError):
            text = str(error)
            if self._name not in text:
                if kind is DamagedDataError:
                    text += " Restore a backup, or go on from a checkpoint that can still be read."
                error.args = (f"Cannot read thread {self._thread_id!r} in {self._name}. {text}",)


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
    for store in list(_stores):
        if not store.backend.in_memory:
            with suppress(Exception):
                store.writer.drain()
                store.backend.close()


def _after_fork() -> None:
    for store in list(_stores):  # The parent's runs, queue and claims are not the child's.
        store._start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
