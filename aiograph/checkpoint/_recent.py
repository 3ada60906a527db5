"""What this process remembers of the threads that it ran last, so that their next run reads less."""

from __future__ import annotations

import threading
from collections import OrderedDict

from msgspec import Struct

from aiograph.checkpoint._codec.pieces import Pieces
from aiograph.checkpoint._codec.promise import Promises
from aiograph.checkpoint._reads import Found
from aiograph.checkpoint.backend import ThreadRow

_CACHE_BYTES = 32 * 2**20
_ENTRY_BYTES = 2000


class Known(Struct):
    """A thread's row, its root graph's newest checkpoint if that is at hand, and some of its pieces."""

    row: ThreadRow
    head: Found | None
    pieces: Pieces
    runs_here: int = 0
    """How many of the thread's last runs in a row were in this process."""
    promises: Promises | None = None
    """Only under `in_place="check"`."""

    def is_true_of(self, row: ThreadRow) -> bool:
        """Whether nobody has written since. Each run is counted, and each change ends with a new epoch."""
        return self.row.epoch == row.epoch and self.row.last_run == row.last_run

    @property
    def can_be_presumed(self) -> bool:
        """Whether it is likely to be true still, and is all that new input needs."""
        stays_here = self.runs_here >= min(2, self.row.last_run)
        return stays_here and self.row.status == "done" and self.head is not None and not self.promises


class Recent:
    """Thread-safe. A thread's entry belongs to whoever holds the thread, from `take` to `keep`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, tuple[Known, int]] = OrderedDict()
        self._size = 0

    def can_be_presumed(self, thread_id: str) -> bool:
        entry = self._entries.get(thread_id)
        return entry is not None and entry[0].can_be_presumed

    def take(self, thread_id: str) -> Known | None:
        with self._lock:
            known, size = self._entries.pop(thread_id, (None, 0))
            self._size -= size
        return known

    def keep(self, known: Known) -> None:
        if known.pieces.size > _CACHE_BYTES - _ENTRY_BYTES:
            known.pieces.drop_spares([*known.pieces.spares])
        size = _ENTRY_BYTES + known.pieces.size + len(known.row.body or b"")
        if (head := known.head) is not None:
            size += len(head.checkpoint.body) + sum(len(row.body) for row in head.runs)
            size += sum(len(row.body) + 200 for row in head.tasks)
        if (known.pieces.size or known.promises) and size <= _CACHE_BYTES:
            with self._lock:
                self._entries[known.row.thread_id] = known, size
                self._size += size
                while self._size > _CACHE_BYTES:
                    self._size -= self._entries.popitem(last=False)[1][1]
