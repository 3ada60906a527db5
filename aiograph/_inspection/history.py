"""Where a thread stands, and its checkpoints, listed without decoding any state."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from aiograph._facade import timestamp
from aiograph.checkpoint._reads import ThreadRows
from aiograph.checkpoint._records import Checkpoint, Saved
from aiograph.checkpoint.base import BaseCheckpointSaver, ThreadInfo, threads_of


def describe_thread(info: ThreadInfo) -> dict[str, Any]:
    return {
        "thread_id": info.thread_id,
        "status": info.status,
        "graph": info.graph,
        "created_at": timestamp(info.created_at),
        "updated_at": timestamp(info.updated_at),
        "usage": info.usage,
        "error": info.error,
        "metadata": {key: value for key, value in info.metadata.items() if not key.startswith("__")},
    }


def describe_checkpoint(id: str, stored: Checkpoint | Any) -> dict[str, Any]:
    return {
        "checkpoint_id": id,
        "parent_id": stored.parent_id,
        "step": stored.step,
        "source": stored.source,
        "nodes": [*dict.fromkeys(stored.nodes)],
        "created_at": timestamp(stored.created_at),
    }


@dataclass(frozen=True)
class History:
    """The checkpoints of a thread's own graph, or of the subgraph in the namespace `ns`."""

    saver: BaseCheckpointSaver
    thread_id: str
    ns: str = ""

    async def page(
        self, limit: int | None = None, *, before: str | None = None, after: str | None = None
    ) -> list[dict[str, Any]]:
        """Newest first, with all branches. `before` and `after` are checkpoint ids."""

        def job(thread: ThreadRows) -> list[dict[str, Any]]:
            return [*islice(self._scan(thread, before, after), limit)]

        return await threads_of(self.saver).read_thread(self.thread_id, job, [])

    async def find_step(self, step: int) -> str | None:
        """The id of the last checkpoint with this number on the branch that leads to the newest."""

        def job(thread: ThreadRows) -> str | None:
            wanted = None
            for entry in self._scan(thread):
                if wanted in (None, entry["checkpoint_id"]):
                    if entry["step"] == step:
                        return str(entry["checkpoint_id"])
                    if (wanted := entry["parent_id"]) is None:
                        break
            return None

        return await threads_of(self.saver).read_thread(self.thread_id, job, None)

    def _scan(
        self, thread: ThreadRows, before: str | None = None, after: str | None = None
    ) -> Iterator[dict[str, Any]]:
        for found in thread.scan(self.ns, before, after):
            for row in found:
                yield describe_checkpoint(row.id, thread.body(row))

    async def load(self, checkpoint_id: str | None = None) -> Saved | None:
        """The checkpoint with this id, or the newest. Classes that the program lacks are placeholders."""
        return await threads_of(self.saver).load(self.thread_id, self.ns, checkpoint_id, lenient=True)
