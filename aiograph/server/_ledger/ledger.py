"""Reading and writing the ledger from the event loop. Writes that arrive together share one commit."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from aiograph._threads import in_thread
from aiograph.checkpoint._seal import Seal
from aiograph.server._ledger.database import Database, Sql

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Item = TypeVar("_Item")
_Waiting = dict[Any, list[tuple[Any, "asyncio.Future[Any]"]]]


class Ledger:
    def __init__(self, database: Database, seal: Seal) -> None:
        self._database = database
        self.seal = seal
        """The saver's envelope for bytes, so that its cipher covers the ledger too."""
        self._waiting: _Waiting = {}
        self._writer: asyncio.Task[None] | None = None

    async def read(self, query: Callable[Concatenate[Sql, _P], _T], *args: _P.args, **named: _P.kwargs) -> _T:
        def transact() -> _T:
            with self._database.transaction(False) as sql:
                return query(sql, *args, **named)

        return await in_thread(transact)

    def write_with_others(
        self, change: Callable[[Sql, list[_Item]], Sequence[_T | Exception]], item: _Item
    ) -> asyncio.Future[_T]:
        """Have `change` called once for all waiting items. It returns each one's result or exception.

        The change is made even if nobody waits for it.
        """
        done: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(change, []).append((item, done))
        if self._writer is None:
            self._writer = asyncio.create_task(self._write())
        return done

    async def write(
        self, change: Callable[Concatenate[Sql, _P], _T], *args: _P.args, **named: _P.kwargs
    ) -> _T:
        """Commit `change`. It refuses by returning an exception, so that the others' changes stand."""
        return await self.write_with_others(lambda sql, _: [change(sql, *args, **named)], None)

    async def _write(self) -> None:
        try:
            while self._waiting:
                batch, self._waiting = self._waiting, {}
                futures = [done for entries in batch.values() for _, done in entries]
                try:
                    results = await in_thread(self._commit, batch)
                except Exception as error:
                    results = [error] * len(futures)
                for done, result in zip(futures, results, strict=True):
                    if done.cancelled():
                        continue
                    if isinstance(result, Exception):
                        done.set_exception(result)
                    else:
                        done.set_result(result)
        finally:
            self._writer = None

    def _commit(self, batch: _Waiting) -> list[Any]:
        results: list[Any] = []
        with self._database.transaction(True) as sql:
            for change, entries in batch.items():
                results += change(sql, [item for item, _ in entries])
        return results

    async def close(self) -> None:
        if self._writer is not None:
            await self._writer
        await in_thread(self._database.close)
