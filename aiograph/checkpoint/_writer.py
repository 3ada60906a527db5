"""Group commit. One daemon thread commits whatever has come in since its last commit, so a lone run waits
for no timer and many runs share one sync to disk. It also renews this process's claims.

Only a commit that nobody waits for is put off, until `_REST_SECONDS` after the one before. Otherwise a run
of quick steps would have every other commit carry a single checkpoint.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from aiograph.checkpoint import _owners
from aiograph.checkpoint._commit import Work, commit
from aiograph.checkpoint._signal import Signal
from aiograph.checkpoint.backend import Backend, UnavailableError

if TYPE_CHECKING:
    from aiograph.checkpoint._claim import Claim

MAX_BACKLOG = 32 * 2**20
_IDLE_SECONDS = 2.0
_REST_SECONDS = 0.005


class Writer:
    def __init__(self, backend: Backend, lease: float) -> None:
        self.owner = _owners.new_owner()
        self.lock = threading.Lock()
        """Guards the queue, and all that a claim shares with this thread. Never held over I/O."""
        self.backlog = 0
        """Bytes that wait for the disk."""
        self.holders: set[Claim] = set()
        self._backend = backend
        self._lease = 1e9 if backend.in_memory else lease
        self._queue: dict[Claim, None] = {}
        self._round = Signal()
        self._committing = threading.Lock()
        self._bell = threading.Lock()
        self._bell.acquire()
        self._asleep = self._resting = self._awaited = self._started = False

    def enqueue(self, claim: Claim, awaited: bool = True) -> Signal:
        """With `lock` held. Returns the signal of the commit that will take the claim. Then call `kick`."""
        self._queue[claim] = None
        if awaited:
            self._awaited = True
        return self._round

    def kick(self) -> None:
        if self._backend.in_memory:
            self.drain()
        elif (self._asleep and (self._awaited or not self._resting)) or not self._started:
            with self.lock:
                if self._asleep:
                    self._asleep = False
                    self._bell.release()
                elif not self._started:
                    try:
                        threading.Thread(target=self._run, name="aiograph-writer", daemon=True).start()
                        self._started = True
                    except RuntimeError:  # The interpreter is exiting, or the system has no more threads.
                        pass
            if not self._started:
                self.drain()

    def drain(self) -> bool:
        """Commit all that is queued, on the calling thread. False if nothing was."""
        with self._committing:
            with self.lock:
                if not self._queue:
                    return False
                claims, self._queue, self._awaited = self._queue, {}, False
                signal, self._round = self._round, Signal()
                works = [work for claim in claims if (work := claim.take(signal)) is not None]
            try:
                if refused := self._save(works):
                    self._save(refused)
            finally:
                for work in works:
                    if work.release:
                        work.claim.leave()
                signal.set()
        return True

    def _save(self, works: Sequence[Work]) -> list[Work]:
        """Returns a bare release for each run whose last rows were refused."""
        ready, refused = [], []
        for work in works:
            try:
                if work.claim.row is not None:
                    work.claim.describe(work)
                elif not work.asks:
                    continue
                ready.append(work)
            except Exception as error:  # The program's cipher may raise.
                work.error = error
        self._commit(ready)
        for work in works:
            work.claim.settle(work)
            if work.error is not None and work.release:
                refused.append(Work(work.claim, release=True))
        return refused

    def _commit(self, works: Sequence[Work]) -> None:
        if not works:
            return
        try:
            self._backend.attempt(partial(commit, self._backend, works, self.owner, self._lease))
        except Exception as error:
            if len(works) == 1 or isinstance(error, UnavailableError):
                for work in works:
                    work.error = error
            else:  # Only the runs that cannot be stored shall fail.
                self._commit(works[: len(works) // 2])
                self._commit(works[len(works) // 2 :])

    def _renew(self) -> None:
        with self._committing:
            works = [Work(claim) for claim in list(self.holders)]
            self._commit(works)
            for work in works:
                if work.error is None:  # A renewal that fails costs nothing until the claim is taken.
                    work.claim.settle(work)

    def _run(self) -> None:
        period = self._lease / 3
        renew_at = time.monotonic() + period
        while True:
            rest = self.drain()
            if (left := renew_at - time.monotonic()) <= 0:
                self._renew()
                renew_at, left = time.monotonic() + period, period
            with self.lock:
                if self._awaited or (self._queue and not rest):
                    continue
                self._resting, self._asleep = rest, True
            longest = _REST_SECONDS if rest else _IDLE_SECONDS
            if self._bell.acquire(True, longest if longest < left else left):
                continue
            with self.lock:
                if not self._asleep:
                    self._bell.acquire()  # It was rung just as the wait ended.
                self._asleep = False
                if not (rest or self._queue or self.holders):
                    self._started = False
                    return
