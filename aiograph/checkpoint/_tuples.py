"""Checkpoints in the form that LangGraph's savers give them, for programs that read a saver directly."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from aiograph._ids import task_id
from aiograph.checkpoint._records import Saved
from aiograph.checkpoint._stored import StoredThreads
from aiograph.checkpoint._upkeep import all_ids
from aiograph.constants import INTERRUPT
from aiograph.errors import CheckpointNotFoundError
from aiograph.types import RunnableConfig

_PAGE = 32


class CheckpointTuple(NamedTuple):
    """A stored checkpoint. The state is `checkpoint["channel_values"]`."""

    config: RunnableConfig
    checkpoint: dict[str, Any]
    metadata: dict[str, Any]
    parent_config: RunnableConfig | None = None
    pending_writes: list[tuple[str, str, Any]] | None = None
    """`(task id, key, value)` for what the tasks of the following step wrote or asked."""


def _address(config: RunnableConfig) -> tuple[str, str | None, str | None]:
    given = config.get("configurable") or {}
    if given.get("thread_id") is None:
        raise ValueError('The config names no thread. Pass {"configurable": {"thread_id": ...}}.')
    return str(given["thread_id"]), given.get("checkpoint_ns"), _checkpoint_id(config)


def _checkpoint_id(config: RunnableConfig | None) -> str | None:
    given = (config or {}).get("configurable") or {}
    found = given.get("checkpoint_id") or given.get("thread_ts")
    return None if found is None else str(found)


def _tuple(thread_id: str, ns: str, saved: Saved) -> CheckpointTuple:
    def config(id: str) -> RunnableConfig:
        return {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": id}}

    point = saved.checkpoint
    writes: list[tuple[str, str, Any]] = []
    for key, record in saved.tasks.items():
        task = task_id(point.origin or point.id, key)
        writes += ((task, name, value) for name, value in record.writes or ())
        if record.interrupts:
            writes.append((task, INTERRUPT, list(record.interrupts)))
        if record.status == "failed" and record.errors:
            writes.append((task, "__error__", record.errors[-1]))
    when = datetime.fromtimestamp(point.created_at, UTC).isoformat()
    own = {"step": point.step, "source": point.source, "nodes": list(point.nodes), "run_id": point.run_id}
    return CheckpointTuple(
        config(point.id),
        {"id": point.id, "ts": when, "channel_values": point.values},
        {"parents": {}, **point.metadata, **own},
        config(point.parent_id) if point.parent_id else None,
        writes,
    )


async def get(threads: StoredThreads, config: RunnableConfig) -> CheckpointTuple | None:
    thread_id, ns, checkpoint_id = _address(config)
    saved = await threads.load(thread_id, ns or "", checkpoint_id, lenient=True)
    return None if saved is None else _tuple(thread_id, ns or "", saved)


class Listing:
    """Pages through the namespaces of one thread or of all."""

    def __init__(
        self,
        threads: StoredThreads,
        config: RunnableConfig | None,
        wanted: Mapping[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> None:
        self._stored = threads
        self._wanted = wanted
        self._left = 2**62 if limit is None else limit
        self._before = self._cursor = _checkpoint_id(before)
        self._threads: deque[str] | None = None
        self._ns = self._only = None
        if config:
            thread_id, self._ns, self._only = _address(config)
            self._threads = deque([thread_id])
        self._places: deque[tuple[str, str]] = deque()

    async def next_page(self) -> list[CheckpointTuple]:
        """Empty only at the end."""
        if self._threads is None:
            self._threads = deque(await all_ids(self._stored))
        while self._left > 0 and (self._places or self._threads):
            if not self._places:
                thread_id = self._threads.popleft()
                names = [self._ns] if self._ns is not None else await self._stored.namespaces(thread_id, "")
                self._places += ((thread_id, ns) for ns in names)
                continue
            thread_id, ns = self._places[0]
            page = await self._read(thread_id, ns)
            self._left -= len(page)
            if len(page) < _PAGE:
                self._places.popleft()
                self._cursor = self._before
            else:
                self._cursor = page[-1].checkpoint.id
            if page:
                return [_tuple(thread_id, ns, saved) for saved in page]
        return []

    async def _read(self, thread_id: str, ns: str) -> list[Saved]:
        if self._only is not None:
            saved = await self._stored.load(thread_id, ns, self._only, lenient=True)
            return [saved] if saved else []
        try:
            limit = min(self._left, _PAGE)
            return await self._stored.page(
                thread_id, ns, before=self._cursor, limit=limit, filter=self._wanted, lenient=True
            )
        except CheckpointNotFoundError:  # `before` is in another namespace.
            return []
