"""Calling a saver that was written for LangGraph, and reading LangGraph's own checkpoints through it."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from concurrent.futures import wait
from contextlib import suppress
from typing import Any

from aiograph._waits import blocks, run_sync
from aiograph.checkpoint._langgraph_file import Point, as_ours, calls_by_parent, check_format
from aiograph.errors import FormatVersionError, StorageError

OWN = "__aiograph__"
"""The channel for all that aiograph stores beside the state."""
_PAGE = 500


def is_langgraph_saver(saver: object) -> bool:
    return not isinstance(saver, type) and all(hasattr(saver, name) for name in ("get_tuple", "put_writes"))


def address(thread_id: str, ns: str | None = None, checkpoint_id: str | None = None) -> dict[str, Any]:
    given = {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}
    return {"configurable": {key: value for key, value in given.items() if value is not None}}


def is_own(found: Any) -> bool:
    """Whether aiograph wrote this `CheckpointTuple`. A later one of LangGraph may inherit the channel."""
    return bytes(found.checkpoint["channel_values"].get(OWN, b"")).startswith(found.checkpoint["id"].encode())


class LangGraphSaver:
    """Made inside a call. Its methods block, so an async call uses them from another thread."""

    def __init__(self, saver: Any) -> None:
        self.saver, self.name = saver, f"the {type(saver).__name__}"
        self._loop = None if blocks() else asyncio.get_running_loop()

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """The async method for an async call and the sync one for a sync call, or else its twin."""

        async def twin() -> Any:
            result = getattr(self.saver, f"a{method}")(*arguments, **options)
            return [item async for item in result] if method == "list" else await result

        if self._loop is not None:
            future = asyncio.run_coroutine_threadsafe(twin(), self._loop)
            while not wait([future], 1).done:
                if self._loop.is_closed():
                    raise StorageError(f"The event loop ended before {self.name} had answered.")
            with suppress(NotImplementedError):
                return future.result()
        try:
            result = getattr(self.saver, method)(*arguments, **options)
            return [*result] if method == "list" else result
        except NotImplementedError:
            if self._loop is not None:
                raise
        return run_sync(twin())

    def thread_ids(self) -> list[str]:
        """The interface has no list of threads, so this reads every checkpoint."""
        ids: dict[str, None] = {}
        for found in self._everything():
            ids[str(found.config["configurable"]["thread_id"])] = None
        return [*ids][::-1]

    def _everything(self) -> Iterator[Any]:
        page = self.call("list", None, limit=_PAGE)
        ids = [found.checkpoint["id"] for found in page]
        if len(page) == _PAGE and ids != sorted(ids, reverse=True):  # It lists thread by thread.
            yield from self.call("list", None)
            return
        yield from page
        while len(page) == _PAGE:
            yield from (page := self.call("list", None, before=page[-1].config, limit=_PAGE))

    def last_metadata(self, thread_id: str) -> dict[str, Any] | None:
        found = self.call("get_tuple", address(thread_id, ""))
        if found is not None and is_own(found):
            raise FormatVersionError(
                f"aiograph has run thread {thread_id!r} on {self.name}, and only LangGraph's own threads can "
                "be imported. Leave it out with thread_ids=, and pass its state to update_state instead."
            )
        return dict(found.metadata) if found else None

    def points(self, thread_id: str) -> Iterator[Point]:
        return self.points_of(self.call("list", address(thread_id)))

    def points_of(self, tuples: Iterable[Any]) -> Iterator[Point]:
        """Those that LangGraph wrote, oldest first."""
        theirs = sorted((each for each in tuples if not is_own(each)), key=lambda each: each.checkpoint["id"])
        names = [each.config["configurable"].get("checkpoint_ns", "") for each in theirs]
        called = calls_by_parent(zip(names, (each.metadata for each in theirs), strict=True))
        for ns, found in zip(names, theirs, strict=True):
            check_format(found.checkpoint, self.name)
            id, writes = found.checkpoint["id"], dict[str, list[tuple[str, Any]]]()
            parent = found.parent_config and found.parent_config["configurable"].get("checkpoint_id")
            for task, channel, value, *_ in found.pending_writes or ():
                if channel != OWN:
                    writes.setdefault(task, []).append((channel, as_ours(value)))
            checkpoint, metadata = as_ours(dict(found.checkpoint)), dict(found.metadata)
            checkpoint["channel_values"].pop(OWN, None)
            yield Point(ns, id, parent or None, checkpoint, metadata, writes, {}, [*called.get(id, ())])
