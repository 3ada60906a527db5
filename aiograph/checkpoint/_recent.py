"""What this process remembers of the threads that it ran last, so that their next run reads less."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import NamedTuple

from aiograph.checkpoint._codec.pieces import Pieces
from aiograph.checkpoint._reads import Found
from aiograph.checkpoint.backend import ThreadRow

_CACHE_BYTES = 32 * 2**20
_ENTRY_BYTES = 2000


class _Entry(NamedTuple):
    epoch: int
    last_run: int
    head: Found | None
    pieces: Pieces
    size: int


class Recent:
    """Thread-safe. Each answer is checked against the thread's row, which the caller has just claimed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._size = 0

    def keep(self, row: ThreadRow, head: Found | None, pieces: Pieces) -> None:
        size = _ENTRY_BYTES + pieces.size
        if head is not None:
            size += len(head.checkpoint.body) + len(head.runs[0].body)
        if pieces.size and size <= _CACHE_BYTES:
            with self._lock:
                self._entries[row.thread_id] = _Entry(row.epoch, row.last_run, head, pieces, size)
                self._size += size
                while self._size > _CACHE_BYTES:
                    self._size -= self._entries.popitem(last=False)[1].size

    def head(self, row: ThreadRow) -> Found | None:
        """The newest checkpoint, if nobody has written since: runs are counted, and each ends an epoch."""
        entry = self._entries.get(row.thread_id)
        if entry is None or entry.last_run != row.last_run or entry.epoch != row.epoch:
            return None
        return entry.head

    def forget(self, thread_id: str) -> _Entry | None:
        with self._lock:
            if (entry := self._entries.pop(thread_id, None)) is not None:
                self._size -= entry.size
        return entry

    def borrow_pieces(self, row: ThreadRow) -> Pieces:
        """Only if nobody has written since: after a restore, the same numbers may be other pieces."""
        entry = self.forget(row.thread_id)
        if entry is None or entry.last_run != row.last_run or entry.epoch != row.epoch:
            return Pieces(row.last_piece)
        entry.pieces.last = row.last_piece
        return entry.pieces
