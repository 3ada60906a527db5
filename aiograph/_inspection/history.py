"""A thread's checkpoints, listed without decoding any state."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from aiograph._engine.payloads import timestamp
from aiograph._engine.position import not_found
from aiograph.checkpoint import _reads
from aiograph.checkpoint._records import Checkpoint, Saved
from aiograph.checkpoint.backend import Rows, ThreadRow
from aiograph.checkpoint.base import BaseCheckpointSaver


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

        def seq(rows: Rows, thread: ThreadRow, id: str) -> int:
            if (row := rows.checkpoint(thread.thread, self.ns, id)) is None:
                raise not_found(self.thread_id, self.ns, id)
            return row.seq

        def job(rows: Rows, thread: ThreadRow) -> list[dict[str, Any]]:
            above = 0 if after is None else seq(rows, thread, after)
            below = _reads.LAST if before is None else seq(rows, thread, before)
            return [*islice(self._scan(rows, thread, above, below), limit)]

        return await self.saver._store.read_thread(self.thread_id, job, [])

    async def find_step(self, step: int) -> str | None:
        """The id of the last checkpoint with this number on the branch that leads to the newest."""

        def job(rows: Rows, thread: ThreadRow) -> str | None:
            wanted = None
            for entry in self._scan(rows, thread, 0, _reads.LAST):
                if wanted in (None, entry["checkpoint_id"]):
                    if entry["step"] == step:
                        return str(entry["checkpoint_id"])
                    if (wanted := entry["parent_id"]) is None:
                        break
            return None

        return await self.saver._store.read_thread(self.thread_id, job, None)

    def _scan(self, rows: Rows, thread: ThreadRow, above: int, below: int) -> Iterator[dict[str, Any]]:
        for found in _reads.scan(rows, thread.thread, self.ns, above, below, up=False):
            for row in found:
                yield describe_checkpoint(row.id, _reads.open_checkpoint(self.saver._store.seal, row))

    async def load(self, checkpoint_id: str | None = None) -> Saved | None:
        """The checkpoint with this id, or the newest. Classes that the program lacks are placeholders."""
        return await self.saver._store.load(self.thread_id, self.ns, checkpoint_id, lenient=True)
