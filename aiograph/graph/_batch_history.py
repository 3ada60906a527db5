"""What the thread of a named batch's item tells: which code made it, and where a node first ran."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from aiograph._engine.discovery import mentions
from aiograph._engine.plan import Plan
from aiograph._ids import split_early_key
from aiograph.checkpoint._records import Checkpoint, Saved

REQUEST_KEY = "batch"
_MAKING = "__batch"


class Making(NamedTuple):
    """How an item was made. Each run of the batch stores it in its metadata."""

    code: dict[str, str]
    """The revision of each node."""
    request: str
    """The request key that remembers the item's result."""
    rerun: str | None
    """Names the last `rerun_from` that the item has had."""
    python: str = sys.implementation.cache_tag
    """Revisions rest on bytecode."""
    renewed: Sequence[str] = ()
    """The nodes that must not take from the cache what it held before that rerun."""

    @property
    def metadata(self) -> dict[str, str]:
        return {_MAKING: json.dumps(self)}


class Past:
    """The checkpoints that led to a thread's newest, read only as far as they are needed."""

    def __init__(self, plan: Plan, thread_id: str, head: Saved) -> None:
        self._plan, self._thread_id = plan, thread_id
        self._line = [head.checkpoint]
        self.newest_id = head.checkpoint.id
        self._finished = {
            plan.find((split_early_key(key) or [key])[0].partition("|")[0].partition(":")[0]).name
            for key, record in head.tasks.items()
            if record.status == "done"
        }
        """The nodes with work that is stored beside the newest checkpoint."""

    @staticmethod
    async def of(plan: Plan, thread_id: str) -> Past | None:
        head = await plan.threads.load(thread_id, "", None, lenient=True)
        return None if head is None else Past(plan, thread_id, head)

    async def _read_one_more(self) -> bool:
        id = self._line[-1].parent_id
        parent = None if id is None else await self._plan.threads.load(self._thread_id, "", id, lenient=True)
        self._line += [] if parent is None else [parent.checkpoint]
        return parent is not None

    async def _whole(self) -> list[Checkpoint] | None:
        """Oldest first, or `None` if some steps were pruned or never stored."""
        while await self._read_one_more():
            pass
        line = self._line[::-1]
        has_gaps = any(later.step > earlier.step + 1 for earlier, later in pairwise(line))
        return None if has_gaps or line[0].source != "input" else line

    async def making(self) -> Making:
        """An answer or an edit may have come from outside the batch, so the newest run need not say."""
        last = self._line[0]
        while _MAKING not in last.metadata:
            if not await self._read_one_more():
                return Making({}, REQUEST_KEY, None)
            last = self._line[-1]
        return Making(*json.loads(last.metadata[_MAKING]))

    async def start_of(self, node: str) -> Checkpoint | None:
        """The checkpoint to run from so that all work of `node` is done again, if it has done any."""
        if (line := await self._whole()) is None:
            raise ValueError(
                f"Thread {self._thread_id!r} cannot run again from {node!r}, because its steps were pruned "
                "or not stored. Give the batch a new name to run it from the start."
            )
        for checkpoint in line[:-1]:
            if any(self._plan.find(name).name == node for name in mentions(checkpoint)):
                return checkpoint
        return line[-1] if node in self._finished else None

    async def nodes_run(self, until: Checkpoint | None) -> list[str]:
        """The nodes whose work is in the checkpoint `until`, or in the thread as it is, in their order."""
        if (line := await self._whole()) is None:
            return [*self._plan.nodes]
        end = len(line) if until is None else [each.id for each in line].index(until.id) + 1
        names = [name for checkpoint in line[:end] for name in checkpoint.nodes]
        return [*dict.fromkeys((*names, *(sorted(self._finished) if until is None else ())))]
