"""Threads as one caller sees them. Another caller's thread is treated like one that does not exist."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import msgspec

from aiograph._db.lookups import Lookups
from aiograph._json import encode
from aiograph.checkpoint.base import ThreadInfo
from aiograph.server._access import Caller, Scope
from aiograph.server._last_runs import LastRuns
from aiograph.server._ledger import threads
from aiograph.server._ledger.threads import Selection, ServedThread
from aiograph.server._orders import Order
from aiograph.server._problems import Problem, check_id, no_thread
from aiograph.server._site import Assistant, Graph, Site
from aiograph.types import StateSnapshot

_PAGE = 200
_STATUS = {"running": "busy", "paused": "interrupted", "failed": "error", "orphaned": "error"}


def _status(info: ThreadInfo | None) -> str:
    """The saver's status in the API's words. To clients, a cancel is no error."""
    if info is None or (info.status == "failed" and (info.error or "").startswith("CancelledError(")):
        return "idle"
    return _STATUS.get(info.status, "idle")


class Wanted(NamedTuple):
    """What a search asks of a thread's contents."""

    scope: Scope
    metadata: Any
    values: Any


class Threads:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._ledger = site.ledger
        self.last_runs = LastRuns(site)
        self._discovered = False
        self._rows = Lookups[str, ServedThread](lambda ids: site.ledger.aread(threads.by_id, ids))

    def new(
        self,
        owner: str,
        thread_id: str,
        metadata: Mapping[str, Any],
        graph_id: str = "",
        transient: bool = False,
    ) -> ServedThread:
        now, wrapped = time.time(), self._site.envelope.wrap(encode(metadata))
        return ServedThread(
            check_id("thread_id", thread_id), owner, graph_id, int(transient), now, now, wrapped
        )

    async def add(self, row: ServedThread) -> bool:
        """Whether its id was free."""
        return await self._ledger.write_with_others(threads.create, row)

    async def get(
        self, caller: Caller, thread_id: str, action: str = "read", value: dict[str, Any] | None = None
    ) -> ServedThread:
        """`action` and `value` are for the handlers of an `Auth`."""
        value = {} if value is None else value
        value["thread_id"] = thread_id
        scope = await caller.scope("threads", action, value)
        if (row := await self.lookup(thread_id)) is None or not self.is_in(scope, row):
            raise no_thread(thread_id)
        return row

    def is_in(self, scope: Scope, row: ServedThread) -> bool:
        return scope.admits(row.owner, partial(self.metadata, row))

    async def lookup(self, thread_id: str) -> ServedThread | None:
        """Anybody's thread. One that a program stored without the server belongs to no named caller."""
        row = (await self._rows.get([check_id("thread_id", thread_id)])).get(thread_id)
        if row is not None and (found := await self._current([row])):
            return found[0]
        if thread_id not in await self._site.stored_threads.get([thread_id]):
            return None
        if (info := await self._site.saver.aget_thread(thread_id)) is None:  # This raises if it is damaged.
            return None
        await self.add(await self._from_saver(info))
        return next(iter(await self._current(await self._ledger.aread(threads.find, [thread_id]))), None)

    async def _current(self, rows: Sequence[ServedThread]) -> list[ServedThread]:
        """The rows with the saver's status. A thread that was deleted there is removed here, with its runs.

        The rows must be read first. A row that names a stored thread then proves that the saver had it.
        """
        infos = await self._site.stored_threads.get([row.thread_id for row in rows])
        current, deleted, stored = [], [], []
        for row in rows:
            if (info := infos.get(row.thread_id)) is None and row.thread_id in infos:
                current.append(row._replace(status=row.status or "error"))
                continue
            if row.is_deleted(info):
                deleted.append(row)
                continue
            changed = row.created_at if info is None else info.updated_at
            current.append(row := row._replace(status=row.status or _status(info), state_updated_at=changed))
            if info is not None and row.stored_at <= 0 and row.status != "busy" and not row.transient:
                stored.append((row.thread_id, info.created_at))
        if deleted or stored:
            await self._ledger.awrite(threads.catch_up, deleted, stored)
        return current

    async def _from_saver(self, info: ThreadInfo) -> ServedThread:
        assistant = await self._site.assistant_for(info) if info.graph else None
        graph_id = "" if assistant is None else assistant.name
        metadata = {key: value for key, value in info.metadata.items() if not str(key).startswith("__")}
        stored_at = (
            -1 if info.status == "running" else info.created_at
        )  # Its first run may not have committed.
        wrapped = self._site.envelope.wrap(encode(metadata))
        return ServedThread(
            info.thread_id, "", graph_id, 0, info.created_at, info.updated_at, wrapped, stored_at
        )

    async def _discover(self) -> None:
        """Enter the threads that programs stored without the server: all at first, then the latest."""
        found = await self._site.saver.alist_threads(limit=_PAGE if self._discovered else None)
        known = await self._ledger.aread(threads.owners, [info.thread_id for info in found])
        new = [await self._from_saver(info) for info in found if info.thread_id not in known]
        if new:
            await self._ledger.awrite(threads.create, new)
        self._discovered = True

    def metadata(self, row: ServedThread) -> dict[str, Any]:
        metadata: dict[str, Any] = msgspec.json.decode(self._site.envelope.unwrap(row.metadata))
        if (assistant := self._site.assistants.get(row.graph_id)) is not None:
            made = row.assistant_id or metadata.get("assistant_id")  # The id of one that a caller made stays.
            if row.run_metadata:
                made = msgspec.json.decode(self._site.envelope.unwrap(row.run_metadata)).get("assistant_id")
            is_made = isinstance(made, str) and self._site.assistants.get(made) is None
            metadata.update(graph_id=assistant.name, assistant_id=made if is_made else assistant.id)
        return metadata

    async def update(self, row: ServedThread, metadata: Mapping[str, Any]) -> ServedThread:
        def edit(now: ServedThread) -> dict[str, Any]:
            stored = msgspec.json.decode(self._site.envelope.unwrap(now.metadata))
            return {"metadata": self._site.envelope.wrap(encode({**stored, **metadata}))}

        if (changed := await self._ledger.awrite(threads.change, row.thread_id, edit)) is None:
            raise no_thread(row.thread_id)
        return changed._replace(status=row.status, state_updated_at=row.state_updated_at)

    async def note_edit(self, row: ServedThread, assistant: Assistant) -> None:
        await self._ledger.awrite(threads.change, row.thread_id, lambda _: {"graph_id": assistant.name})
        await self.lookup(row.thread_id)

    def assistant(self, row: ServedThread) -> Assistant | None:
        """The assistant whose graph reads the thread: its last, or else the only one."""
        assistants = self._site.assistants
        only = next(iter(assistants)) if len(assistants.by_name) == 1 and not row.graph_id else None
        return assistants.get(row.graph_id) or only

    def require_assistant(self, row: ServedThread) -> Assistant:
        if (assistant := self.assistant(row)) is None:
            raise Problem(
                409,
                f"Thread {row.thread_id!r} has no graph that this server serves. Start a run on it first, or "
                "create it with a graph_id.",
            )
        return assistant

    async def last_order(self, thread_id: str) -> Order | None:
        """That of the thread's latest run, without its input."""
        last = await self.last_runs.of(thread_id)
        return None if last is None else last.order

    @asynccontextmanager
    async def graph(self, row: ServedThread, purpose: str = "threads.read") -> AsyncIterator[Graph]:
        """A factory builds it with the config of the thread's latest run."""
        assistant = self.require_assistant(row)
        order = (await self.last_order(row.thread_id) if assistant.factory else None) or Order(None, [])
        config = partial(order.config_at, assistant, row.owner, row.thread_id)
        async with self._site.graph(assistant, purpose, config, order.options.get("context")) as graph:
            yield graph

    async def state(
        self, row: ServedThread, where: Mapping[str, Any], subgraphs: bool = False
    ) -> StateSnapshot:
        config = {"configurable": {**where, "thread_id": row.thread_id}}
        if not row.graph_id and self.assistant(row) is None:
            return StateSnapshot({}, (), config, None, None, None, (), ())
        async with self.graph(row) as graph:
            return await graph.aget_state(config, subgraphs=subgraphs)

    async def search(
        self, selection: Selection, wanted: Wanted, limit: int, offset: int
    ) -> list[ServedThread]:
        if selection.sort_by in threads.FROM_SAVER:
            found = [row async for row in self.matching(selection, wanted)]
            found.sort(key=lambda row: getattr(row, selection.sort_by), reverse=selection.descending)
            return found[offset : offset + limit]
        is_filtered = selection.status or wanted.scope.filter or wanted.metadata or wanted.values
        found, start = [], 0 if is_filtered else offset
        async with aclosing(self.matching(selection, wanted, limit, start)) as rows:
            async for row in rows:
                found.append(row)
                if start + len(found) == offset + limit:
                    break
        return found[offset - start :]

    async def matching(
        self, selection: Selection, wanted: Wanted, size: int = _PAGE, offset: int = 0
    ) -> AsyncGenerator[ServedThread, None]:
        """The status is the saver's, and the rest may be encrypted, so the ledger cannot match them."""
        if not selection.owner:
            await self._discover()
        while page := await self._ledger.aread(threads.page, selection, size, offset):
            allowed = [row for row in page if self.is_in(wanted.scope, row)]
            rows = await self._current(allowed)
            offset, size = offset + len(page) - len(allowed) + len(rows), 2 * size
            for row in rows:
                if (
                    selection.status in (None, row.status)
                    and (not wanted.metadata or contains(self.metadata(row), wanted.metadata))
                    and (not wanted.values or await self._has(row, wanted.values))
                ):
                    yield row

    async def _has(self, row: ServedThread, values: Any) -> bool:
        if self.assistant(row) is None:
            return False
        return contains(msgspec.json.decode(encode((await self.state(row, {})).values)), values)


def contains(value: Any, part: Any) -> bool:
    """Whether `value` has all that `part` has, at any depth."""
    if isinstance(part, dict):
        return isinstance(value, dict) and all(k in value and contains(value[k], part[k]) for k in part)
    if isinstance(part, list):
        return isinstance(value, list) and all(any(contains(item, each) for item in value) for each in part)
    return bool(value == part) and isinstance(value, bool) == isinstance(part, bool)
