"""What one request to the inspector may see."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from aiograph.checkpoint.base import BaseCheckpointSaver, ThreadInfo
from aiograph.server._access import Scope
from aiograph.server._ledger import threads
from aiograph.server._problems import Problem
from aiograph.server._site import Graph, Site

_FIRST_SCAN = 256


class View:
    """A whole database, without any graph."""

    def __init__(self, saver: BaseCheckpointSaver) -> None:
        self.saver = saver
        self.graphs: Mapping[str, Graph] = {}

    async def visible(self, found: Sequence[ThreadInfo]) -> Sequence[ThreadInfo]:
        return found

    async def graph_of(self, info: ThreadInfo) -> str | None:
        """The name of the served graph that can continue a thread."""
        return None

    def error(self, text: str) -> str:
        """What is shown of a stored error."""
        return text

    async def thread(self, thread_id: str) -> ThreadInfo:
        info = await self.saver.aget_thread(thread_id)
        if info is None or not await self.visible([info]):
            raise Problem(404, f"There is no thread {thread_id!r}.")
        return info

    async def search(self, text: str, status: Any, limit: int) -> list[ThreadInfo]:
        """Metadata may be encrypted, so the database cannot match it."""
        found: dict[str, ThreadInfo] = {}
        words, offset, size = text.casefold().split(), 0, _FIRST_SCAN
        while len(found) < limit:
            page = await self.saver.alist_threads(status=status, limit=size, offset=offset)
            matching = [info for info in page if _has(info, words)]
            found.update((info.thread_id, info) for info in await self.visible(matching))
            if len(page) < size:
                break
            offset, size = offset + size, size * 2
        return [*found.values()][:limit]


def _has(info: ThreadInfo, words: list[str]) -> bool:
    text = f"{info.thread_id} {info.graph or ''} {[*info.metadata.values()]}".casefold() if words else ""
    return all(word in text for word in words)


class CallersView(View):
    """One caller's part of a server."""

    def __init__(self, site: Site, scope: Scope) -> None:
        super().__init__(site.saver)
        self.graphs = site.assistants.graphs
        self._site, self._scope = site, scope

    async def visible(self, found: Sequence[ThreadInfo]) -> Sequence[ThreadInfo]:
        infos = {info.thread_id: info for info in found}
        rows = await self._site.ledger.aread(threads.find, [*infos])
        known = {row.thread_id: row for row in rows if not row.is_deleted(infos[row.thread_id])}
        return [info for info in found if self._admits(info, known.get(info.thread_id))]

    def _admits(self, info: ThreadInfo, row: threads.ServedThread | None) -> bool:
        if row is None:
            return self._scope.admits("", lambda: info.metadata)
        return self._scope.admits(row.owner, lambda: json.loads(self._site.envelope.unwrap(row.metadata)))

    async def graph_of(self, info: ThreadInfo) -> str | None:
        row = await self._site.ledger.aread(threads.get, info.thread_id)
        if row is not None and row.graph_id in self.graphs:
            return row.graph_id
        assistant = await self._site.assistant_for(info)
        return None if assistant is None else assistant.name

    def error(self, text: str) -> str:
        name = text.partition("(")[0]  # It is stored as a repr, and may hold a secret.
        return text if self._site.expose_errors else name if name.isidentifier() else "Exception"
