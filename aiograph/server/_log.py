"""A run's events in memory: a bounded buffer of server-sent-event frames with consecutive ids."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Context

import anyio
import msgspec

from aiograph.checkpoint._envelope import Envelope
from aiograph.server._ledger.runs import Block
from aiograph.server._limits import Limits

_SECONDS_PER_STREAM = 0.0004
_LONGEST_PAUSE = 0.1
_SHORTEST_PAUSE = 0.002


class Pacer:
    """Decides when readers are woken, since a write to a socket costs more than all the rest of an event.

    With few streams each event goes out at once. With many, a stream's events go out several to a write.
    """

    def __init__(self) -> None:
        self._due: list[Callable[[], None]] = []
        self._scheduled = False
        self._context = Context()

    def soon(self, wake: Callable[[], None]) -> None:
        self._due.append(wake)
        if not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._wake_all, context=self._context)

    def _wake_all(self) -> None:
        due, self._due = self._due, []
        for wake in due:
            wake()
        pause = min(len(due) * _SECONDS_PER_STREAM, _LONGEST_PAUSE)
        self._scheduled = pause >= _SHORTEST_PAUSE
        if self._scheduled:
            asyncio.get_running_loop().call_later(pause, self._wake_all, context=self._context)


_PROMPT_EVENTS = 3
"""A run's first events, and so its first token, are never held back to share a write."""


class Cursor:
    """A reader's place. The log keeps what an attached cursor has not read, and the run waits for it."""

    __slots__ = ("last_id", "waiter")

    def __init__(self, last_id: int) -> None:
        self.last_id = last_id
        self.waiter: asyncio.Future[None] | None = None


class EventLog:
    def __init__(self, last_id: int, limits: Limits, pacer: Pacer) -> None:
        self.first_id = last_id + 1
        self.last_id = last_id
        self.stored_id = last_id
        """The ledger has the events up to here."""
        self.closed = False
        self._start = self.first_id
        self.overflows = False
        """Whether to `trim`. A quarter over the limits is allowed, so that trimming is rare."""
        self._limits = limits
        self._most_events = limits.buffered_events * 1.25
        self._most_bytes = limits.buffered_bytes * 1.25
        self._pacer = pacer
        self._announced = False
        self._frames: list[bytes] = []
        self._bytes = 0
        self._cursors: list[Cursor] = []
        self._progress: asyncio.Event | None = None

    def append(self, name: bytes, data: bytes) -> None:
        self.last_id += 1
        frame = b"event: %b\ndata: %b\nid: %d\n\n" % (name, data, self.last_id)
        self._frames.append(frame)
        self._bytes += len(frame)
        self.overflows = self._bytes > self._most_bytes or len(self._frames) > self._most_events
        if self._announced:
            return
        if self.last_id - self._start < _PROMPT_EVENTS:
            self._wake()
        else:
            self._announced = True
            self._pacer.soon(self._wake)

    def close(self) -> None:
        self.closed = True
        self._wake()

    def _wake(self) -> None:
        self._announced = False
        for cursor in self._cursors:
            if (waiter := cursor.waiter) is not None:
                cursor.waiter = None
                if not waiter.done():
                    waiter.set_result(None)

    async def trim(self) -> None:
        """Drop the oldest events, once the attached cursors have read them or have had their time."""
        count, size = 0, self._bytes
        limits, frames = self._limits, self._frames
        while len(frames) - count > max(1, limits.buffered_events if size <= limits.buffered_bytes else 1):
            size -= len(frames[count])
            count += 1
        dropped_id = self.first_id + count - 1
        self._progress = progress = asyncio.Event()
        with anyio.move_on_after(limits.stall_seconds):
            while any(self.first_id - 1 <= cursor.last_id < dropped_id for cursor in self._cursors):
                progress.clear()
                await progress.wait()
        self._progress = None
        del frames[:count]
        self.first_id, self._bytes, self.overflows = dropped_id + 1, size, False

    def attach(self, cursor: Cursor) -> None:
        if cursor not in self._cursors:
            self._cursors.append(cursor)

    def detach(self, cursor: Cursor) -> None:
        if cursor in self._cursors:
            self._cursors.remove(cursor)
        if self._progress is not None:
            self._progress.set()

    def take(self, cursor: Cursor) -> list[bytes]:
        """The buffered events after `cursor`, which moves past them."""
        frames = self._frames[max(cursor.last_id + 1 - self.first_id, 0) :]
        cursor.last_id = self.last_id
        if self._progress is not None:
            self._progress.set()
        return frames

    def unstored(self, run_id: str, envelope: Envelope) -> Block | None:
        if self.stored_id == self.last_id:
            return None
        frames = self._frames[max(self.stored_id + 1 - self.first_id, 0) :]
        keep_from = self.first_id if self.first_id > self._start else 0
        return Block(run_id, self.last_id, envelope.wrap(msgspec.msgpack.encode(frames)), keep_from)


def frames_of(block: Block, envelope: Envelope) -> list[bytes]:
    return msgspec.msgpack.decode(envelope.unwrap(block.frames), type=list[bytes])


def name_of(frame: bytes) -> str:
    """The name of a frame's event, without its namespace."""
    return frame[len(b"event: ") : frame.index(b"\n")].partition(b"|")[0].decode()
