"""Threads as one caller sees them. Another caller's thread is treated like one that does not exist."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

import msgspec

from aiograph.checkpoint.base import ThreadInfo
from aiograph.server._assistants import Assistant
from aiograph.server._json import contains, encode
from aiograph.server._ledger import threads
from aiograph.server._ledger.threads import Selection, ThreadRow
from aiograph.server._problems import Problem, check_id, no_thread
from aiograph.server._site import Site
from aiograph.types import StateSnapshot

_PAGE = 200
_STATUS = {"paused": "interrupted", "failed": "error", "orphaned": "error"}


class Threads:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._ledger = site.ledger
        self._discovered = False

    def new(
        self,
        owner: str,
        thread_id: str,
        metadata: Mapping[str, Any],
        graph_id: str = "",
        transient: bool = False,
    ) -> ThreadRow:
        now, sealed = time.time(), self._site.envelope.wrap(encode(metadata))
        return ThreadRow(
            check_id("thread_id", thread_id), owner, graph_id, "idle", int(transient), now, now, sealed
        )

    async def add(self, row: ThreadRow) -> bool:
        """Whether its id was free."""
        return await self._ledger.write_with_others(threads.create, row)

    async def get(self, owner: str, thread_id: str) -> ThreadRow:
        row = await self.lookup(thread_id)
        if row is None or row.owner != owner:
            raise no_thread(thread_id)
        return row

    async def lookup(self, thread_id: str) -> ThreadRow | None:
        """Anybody's thread. One that a program stored without the server belongs to no named caller."""
        row = await self._ledger.aread(threads.get, check_id("thread_id", thread_id))
        if row is None and (info := await self._site.saver.aget_thread(thread_id)) is not None:
            await self.add(await self._from_saver(info))
            return await self._ledger.aread(threads.get, thread_id)
        return row

    async def _from_saver(self, info: ThreadInfo) -> ThreadRow:
        assistant = await self._site.assistant_for(info) if info.graph else None
        graph_id = "" if assistant is None else assistant.name
        metadata = {key: value for key, value in info.metadata.items() if not str(key).startswith("__")}
        status, sealed = _STATUS.get(info.status, "idle"), self._site.envelope.wrap(encode(metadata))
        return ThreadRow(info.thread_id, "", graph_id, status, 0, info.created_at, info.updated_at, sealed)

    async def _discover(self) -> None:
        """Enter the threads that programs stored without the server: all at first, then the latest."""
        found = await self._site.saver.alist_threads(limit=_PAGE if self._discovered else None)
        known = await self._ledger.aread(threads.owners, [info.thread_id for info in found])
        # A thread that the server has run and is now deleting or copying is no discovery.
        new = [
            await self._from_saver(i)
            for i in found
            if i.thread_id not in known and "run_id" not in i.metadata
        ]
        if new:
            await self._ledger.awrite(threads.create, new)
        self._discovered = True

    def metadata(self, row: ThreadRow) -> dict[str, Any]:
        metadata: dict[str, Any] = msgspec.json.decode(self._site.envelope.unwrap(row.metadata))
        if (assistant := self._site.assistants.get(row.graph_id)) is not None:
            metadata.update(graph_id=assistant.name, assistant_id=assistant.id)
        return metadata

    async def update(self, row: ThreadRow, metadata: Mapping[str, Any]) -> ThreadRow:
        def edit(now: ThreadRow) -> dict[str, Any]:
            stored = msgspec.json.decode(self._site.envelope.unwrap(now.metadata))
            return {"metadata": self._site.envelope.wrap(encode({**stored, **metadata}))}

        if (changed := await self._ledger.awrite(threads.change, row.thread_id, edit)) is None:
            raise no_thread(row.thread_id)
        return changed

    async def note_edit(self, row: ThreadRow, assistant: Assistant) -> None:
        state = await assistant.graph.aget_state({"thread_id": row.thread_id})
        columns = {"graph_id": assistant.name, "status": "interrupted" if state.next else "idle"}
        await self._ledger.awrite(threads.change, row.thread_id, lambda _: columns)

    def assistant(self, row: ThreadRow) -> Assistant | None:
        """The assistant whose graph reads the thread: its last, or else the only one."""
        assistants = self._site.assistants
        only = next(iter(assistants)) if len(assistants.by_name) == 1 and not row.graph_id else None
        return assistants.get(row.graph_id) or only

    def require_assistant(self, row: ThreadRow) -> Assistant:
        if (assistant := self.assistant(row)) is None:
            raise Problem(
                409,
                f"Thread {row.thread_id!r} has no graph that this server serves. Start a run on it first, or "
                "create it with a graph_id.",
            )
        return assistant

    async def state(self, row: ThreadRow, where: Mapping[str, Any], subgraphs: bool = False) -> StateSnapshot:
        config = {"configurable": {**where, "thread_id": row.thread_id}}
        if not row.graph_id and self.assistant(row) is None:
            return StateSnapshot({}, (), config, None, None, None, (), ())
        return await self.require_assistant(row).graph.aget_state(config, subgraphs=subgraphs)

    async def search(
        self, selection: Selection, metadata: Any, values: Any, limit: int, offset: int
    ) -> list[ThreadRow]:
        if not selection.owner:
            await self._discover()
        if not metadata and not values:
            return await self._ledger.aread(threads.page, selection, limit, offset)
        found = []
        async for row in self._matching(selection, metadata, values):
            found.append(row)
            if len(found) == offset + limit:
                break
        return found[offset:]

    async def count(self, selection: Selection, metadata: Any, values: Any) -> int:
        if not selection.owner:
            await self._discover()
        if not metadata and not values:
            return await self._ledger.aread(threads.count, selection)
        return sum([1 async for _ in self._matching(selection, metadata, values)])

    async def _matching(self, selection: Selection, metadata: Any, values: Any) -> AsyncIterator[ThreadRow]:
        """Metadata and state may be encrypted, so the database cannot match them."""
        offset = 0
        while rows := await self._ledger.aread(threads.page, selection, _PAGE, offset):
            offset += len(rows)
            for row in rows:
                if contains(self.metadata(row), metadata or {}) and (
                    not values or await self._has(row, values)
                ):
                    yield row

    async def _has(self, row: ThreadRow, values: Any) -> bool:
        if self.assistant(row) is None:
            return False
        return contains(msgspec.json.decode(encode((await self.state(row, {})).values)), values)
