"""What one request to the inspector may see."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from aiograph.checkpoint.base import BaseCheckpointSaver, ThreadInfo
from aiograph.server._access import Scope
from aiograph.server._ledger import runs, threads
from aiograph.server._problems import Problem
from aiograph.server._site import Graph, Site

_FIRST_SCAN = 256
_UNNAMED = "LangGraph"
"""The name of a graph that was compiled without one."""


class View:
    """A whole database, without any graph."""

    def __init__(self, saver: BaseCheckpointSaver) -> None:
        self.saver = saver
        self.graphs: Mapping[str, Graph | None] = {}
        """The served graphs. One that a factory builds is `None`."""
        self.shows_errors = True

    async def visible(self, found: Sequence[ThreadInfo]) -> Sequence[ThreadInfo]:
        """Those that may be seen, each under the name and with the metadata to show."""
        return [replace(info, graph=None) if info.graph == _UNNAMED else info for info in found]

    async def graph_of(self, info: ThreadInfo) -> str | None:
        """The name of the served graph that can continue a thread."""
        return None

    async def run_on(self, thread_id: str) -> str | None:
        """The id of the served run whose turn it is."""
        return None

    def error(self, text: str) -> str:
        """What is shown of a stored error. It is stored as a repr, and may hold a secret."""
        name = text.partition("(")[0]
        return text if self.shows_errors else name if name.isidentifier() else "Exception"

    async def thread(self, thread_id: str) -> ThreadInfo:
        info = await self.saver.aget_thread(thread_id)
        if info is None or not (shown := await self.visible([info])):
            raise Problem(404, f"There is no thread {thread_id!r}.")
        return shown[0]

    async def search(self, text: str, status: Any, limit: int) -> list[ThreadInfo]:
        """Metadata may be encrypted, so the database cannot match it."""
        found: dict[str, ThreadInfo] = {}
        words, offset, size = text.casefold().split(), 0, _FIRST_SCAN
        while len(found) < limit:
            page = await self.saver.alist_threads(status=status, limit=size, offset=offset)
            found.update((info.thread_id, info) for info in await self.visible(page) if _has(info, words))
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
        self.graphs = {each.name: each.graph for each in site.assistants}
        self.shows_errors = site.expose_errors
        self._site, self._scope = site, scope

    async def visible(self, found: Sequence[ThreadInfo]) -> Sequence[ThreadInfo]:
        infos = {info.thread_id: info for info in found}
        rows = await self._site.ledger.aread(threads.find, [*infos])
        known = {row.thread_id: row for row in rows if not row.is_deleted(infos[row.thread_id])}
        shown = (self._shown(info, known.get(info.thread_id)) for info in found)
        return await super().visible([*filter(None, shown)])

    def _shown(self, info: ThreadInfo, row: threads.ServedThread | None) -> ThreadInfo | None:
        if row is None:
            if not self._scope.admits("", lambda: info.metadata):
                return None
            names = [name for name, graph in self.graphs.items() if graph and graph.name == info.graph]
            return replace(info, graph=names[0]) if len(names) == 1 else info
        own = json.loads(self._site.envelope.unwrap(row.metadata))
        if not self._scope.admits(row.owner, lambda: own):
            return None
        return replace(info, graph=row.graph_id or info.graph, metadata={**info.metadata, **own})

    async def graph_of(self, info: ThreadInfo) -> str | None:
        row = await self._site.ledger.aread(threads.get, info.thread_id)
        if row is not None and row.graph_id in self.graphs:
            return row.graph_id
        stored = await self.saver.aget_thread(info.thread_id)  # It has the graph's own name.
        assistant = None if stored is None else await self._site.assistant_for(stored)
        return None if assistant is None else assistant.name

    async def run_on(self, thread_id: str) -> str | None:
        queue = await self._site.ledger.aread(runs.unfinished, None, thread_id)
        return min(queue, key=lambda run: run.place).run_id if queue else None
