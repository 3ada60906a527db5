"""Using the ledger from the event loop. Calls that arrive together share a thread hop and a transaction."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from aiograph._threads import in_thread
from aiograph.checkpoint._envelope import Envelope
from aiograph.checkpoint.backend import UnavailableError
from aiograph.server._ledger.database import Database, Sql

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Item = TypeVar("_Item")
_Waiting: TypeAlias = dict[Any, list[tuple[Any, "asyncio.Future[Any]"]]]


class Ledger:
    """A function that it is given may be called again, if its transaction broke off."""

    def __init__(self, database: Database, envelope: Envelope) -> None:
        self._database = database
        self.envelope = envelope
        """The saver's envelope for bytes, so that its cipher covers the ledger too."""
        self._reads = _Lane(database, write=False)
        self._writes = _Lane(database, write=True)

    async def read(self, query: Callable[Concatenate[Sql, _P], _T], *args: _P.args, **named: _P.kwargs) -> _T:
        return await self._reads.add(lambda sql, _: [query(sql, *args, **named)], None)

    async def write(
        self, change: Callable[Concatenate[Sql, _P], _T], *args: _P.args, **named: _P.kwargs
    ) -> _T:
        return await self._writes.add(lambda sql, _: [change(sql, *args, **named)], None)

    def write_with_others(
        self, change: Callable[[Sql, list[_Item]], Sequence[_T | Exception]], item: _Item
    ) -> asyncio.Future[_T]:
        """Have `change` called once for all waiting items. It returns each one's result or exception.

        The change is made even if nobody waits for it.
        """
        return self._writes.add(change, item)

    async def settle(self) -> None:
        """Wait for the calls that have been made."""
        for lane in (self._writes, self._reads):
            if lane.task is not None:
                await lane.task


class _Lane:
    def __init__(self, database: Database, *, write: bool) -> None:
        self._database = database
        self._write = write
        self._waiting: _Waiting = {}
        self.task: asyncio.Task[None] | None = None

    def add(
        self, job: Callable[[Sql, list[_Item]], Sequence[_T | Exception]], item: _Item
    ) -> asyncio.Future[_T]:
        done: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(job, []).append((item, done))
        if self.task is None:
            self.task = asyncio.create_task(self._work())
        return done

    async def _work(self) -> None:
        try:
            while self._waiting:
                batch, self._waiting = self._waiting, {}
                futures = [done for entries in batch.values() for _, done in entries]
                for done, result in zip(futures, await in_thread(self._transact, batch), strict=True):
                    if done.cancelled():
                        continue
                    if isinstance(result, Exception):
                        done.set_exception(result)
                    else:
                        done.set_result(result)
        finally:
            self.task = None

    def _transact(self, batch: _Waiting) -> list[Any]:
        def all_jobs(sql: Sql) -> list[Any]:
            return [
                result for job, entries in batch.items() for result in job(sql, [item for item, _ in entries])
            ]

        try:
            return self._database.transact(self._write, all_jobs)
        except Exception as error:
            if len(batch) == 1 or isinstance(error, UnavailableError):
                return [error] * sum(map(len, batch.values()))
        # So that one job's fault is not every job's.
        return [result for job, entries in batch.items() for result in self._transact({job: entries})]
