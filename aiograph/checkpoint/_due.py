"""A thread's rows in the table of things that are due: its events, and when to look at it again.

- An *event* row is in the thread's inbox until a run takes it. That commits with the answer that it gave.
  If the task that took it is replaced, it returns there, in the commit that replaces the task.
- An *alarm* row only says when the thread may be able to go on; its tasks say whether it can. A thread has
  two: runs write one, and senders of events the other, so that neither undoes what the other wrote.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence

from msgspec import Struct

from aiograph import _clock
from aiograph._ids import task_id
from aiograph.checkpoint._bodies import parse
from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.checkpoint._codec.wire import pack
from aiograph.checkpoint._envelope import Envelope, salt_of
from aiograph.checkpoint._lease import Lease
from aiograph.checkpoint._reads import Reading
from aiograph.checkpoint._records import Taken, new_id
from aiograph.checkpoint.backend import Batch, DueRow, Rows

TIMER, NUDGE = "timer", "nudge"
"""The keys of the alarm that runs write, and of the one that senders write."""
_WAKE, _EVENT, _TAKEN = "wake:", "event:", "taken"
_KEYED = "key:"


class _Alarm(Struct, array_like=True, gc=False):
    token: str
    """New at every write, so that a swap from an older row fails."""
    unfinished: int = 0
    """The number of a run that woke the thread, until it has paused, finished or raised an error."""


class _Event(Struct, array_like=True, gc=False):
    id: str
    name: str
    sent_at: float
    value: bytes
    taken_by: int = 0
    takers: tuple[str, ...] = ()
    """The id of the wait that it ended, or those of the tasks that have to finish for it to count."""
    earlier: tuple[tuple[int, tuple[str, ...], int], ...] = ()
    """For each time that it was returned: its `taken_by`, its `takers`, and the run that returned it."""


def _wrapped(envelope: Envelope, key: str, body: Struct) -> bytes:
    return envelope.wrap(pack(body), salt_of(key, 0))


def _opened(envelope: Envelope, row: DueRow) -> bytes:
    return envelope.unwrap(row.body, salt_of(row.key, 0))


def wake_kind(graph: str | None) -> str:
    """The kind of the alarms of a graph's threads."""
    return f"{_WAKE}{graph or ''}"


def alarm(
    envelope: Envelope, thread_id: str, key: str, graph: str | None, at: float | None, unfinished: int = 0
) -> DueRow:
    return DueRow(thread_id, key, wake_kind(graph), at, _wrapped(envelope, key, _Alarm(new_id(), unfinished)))


def is_alarm(row: DueRow) -> bool:
    return row.kind.startswith(_WAKE)


def unfinished_run(envelope: Envelope, row: DueRow) -> int:
    return parse(_opened(envelope, row), _Alarm).unfinished


def _event_row(envelope: Envelope, thread_id: str, key: str, event: _Event) -> DueRow:
    kind, at = (_TAKEN, None) if event.taken_by else (_EVENT + event.name, event.sent_at)
    return DueRow(thread_id, key, kind, at, _wrapped(envelope, key, event))


def untaken(rows: Rows, thread_id: str, name: str, limit: int | None) -> list[DueRow]:
    return rows.due_of(thread_id, _EVENT + name, limit)


def inbox_of(thread_id: str, rows: Rows) -> list[tuple[float, str]]:
    """When each untaken event was sent, and its name."""
    found = (row for row in rows.due_of(thread_id) if row.kind.startswith(_EVENT))
    return sorted((row.at or 0.0, row.kind.removeprefix(_EVENT)) for row in found)


def sending(
    envelope: Envelope, thread_id: str, graph: str | None, name: str, value: object, key: str | None
) -> Callable[[Rows], bool]:
    """The job that stores an event, and says whether its key was new. It may be run again.

    The graph that last ran the thread is told of it, or `graph` if none has.
    """
    id, code = new_id(), dumps(value, "The event's value")
    row_key = id if key is None else _KEYED + task_id(repr(name), key)
    tries: list[None] = []

    def job(rows: Rows) -> bool:
        tries.append(None)
        last = [row.at or 0.0 for row in rows.due_of(thread_id, _EVENT + name, 1, latest_first=True)]
        at = max(_clock.now(), math.nextafter(max(last, default=0.0), math.inf))
        if rows.swap_due(None, _event_row(envelope, thread_id, row_key, _Event(id, name, at, code))):
            own = next((row.graph for row in rows.threads([thread_id])), None)
            rows.save(Batch(due=[alarm(envelope, thread_id, NUDGE, own or graph, 0.0)]))
            return True
        found = rows.due_of(thread_id) if len(tries) > 1 else ()  # An earlier try may have been committed.
        return any(row.key == row_key and parse(_opened(envelope, row), _Event).id == id for row in found)

    return job


class Inbox:
    """The events of a thread, for the run that holds it."""

    def __init__(
        self, lease: Lease, types: Sequence[object], flush: Callable[[], Awaitable[None]] | None
    ) -> None:
        self._lease, self._types, self._flush = lease, types, flush
        self._moved: dict[str, DueRow] = {}
        """The rows that this run has taken or returned, by key. The database may not have them yet."""
        self.lock = threading.Lock()
        """Held from choosing events until their rows are appended."""

    async def read(self, name: str, limit: int | None = None) -> list[DueRow]:
        """The oldest events of this name. Give a `limit` only while no task runs."""
        if self._moved and limit is not None:
            if self._flush is None:
                limit += len(self._moved)
            else:
                await self._flush()
        return sorted(await self._rows(_EVENT + name, limit), key=lambda row: row.at or 0.0)

    async def _rows(self, kind: str, limit: int | None) -> list[DueRow]:
        thread_id = self._lease.thread_id
        stored = await self._lease.read(lambda it: it.rows.due_of(thread_id, kind, limit))
        return [row for row in ({row.key: row for row in stored} | self._moved).values() if row.kind == kind]

    def still_there(self, rows: Iterable[DueRow]) -> list[DueRow]:
        return [row for old in rows if (row := self._moved.get(old.key, old)).kind != _TAKEN]

    def open(self, row: DueRow, takers: Sequence[str]) -> Taken:
        lease = self._lease
        assert lease.run is not None
        with Reading(lease.backend.name, lease.thread_id):
            event = parse(_opened(lease.envelope, row), _Event)
            event.taken_by, event.takers = lease.run.number, (*takers,)
            taken = _event_row(lease.envelope, row.thread_id, row.key, event)
            return Taken(loads(event.value, self._types), taken)

    async def returning(self, takers: Collection[str]) -> list[Taken]:
        """The events that any of these has taken, each with its row for the inbox and without its value."""
        lease, back = self._lease, []
        assert lease.run is not None
        with Reading(lease.backend.name, lease.thread_id):
            for row in await self._rows(_TAKEN, None):
                event = parse(_opened(lease.envelope, row), _Event)
                if any(taker in takers for taker in event.takers):
                    event.earlier += ((event.taken_by, event.takers, lease.run.number),)
                    event.taken_by, event.takers = 0, ()
                    back.append(Taken(None, _event_row(lease.envelope, row.thread_id, row.key, event)))
        return back

    def moved(self, events: Iterable[Taken]) -> None:
        """These rows, from `open` or `returning`, go into the log."""
        self._moved.update({event.row.key: event.row for event in events})


def copied(rows: Iterable[DueRow], source: Envelope, target: Envelope, thread_id: str | None) -> list[DueRow]:
    """The events and alarms among `rows`, for another saver or under another id."""
    return [
        row._replace(
            thread_id=thread_id or row.thread_id, body=target.wrap(_opened(source, row), salt_of(row.key, 0))
        )
        for row in rows
        if row.kind.startswith((_WAKE, _EVENT)) or row.kind == _TAKEN
    ]


def given_back(rows: Rows, envelope: Envelope, thread_id: str, runs: Iterable[int]) -> list[DueRow]:
    """The events that these runs took or returned, as they were before."""
    numbers, back = {*runs}, []
    for row in rows.due_of(thread_id):
        if row.kind == _TAKEN or row.kind.startswith(_EVENT):
            event = parse(_opened(envelope, row), _Event)
            before = event.taken_by, event.earlier
            while event.earlier and event.earlier[-1][2] in numbers:
                (event.taken_by, event.takers, _), event.earlier = event.earlier[-1], event.earlier[:-1]
            if event.taken_by in numbers:
                event.taken_by, event.takers = 0, ()
            if (event.taken_by, event.earlier) != before:
                back.append(_event_row(envelope, thread_id, row.key, event))
    return back


def spent(rows: Rows, envelope: Envelope, thread_id: str, before_run: int) -> list[DueRow]:
    """The events without a key that were taken before this run. One with a key stays, to refuse a repeat."""
    found = (row for row in rows.due_of(thread_id, _TAKEN) if not row.key.startswith(_KEYED))
    return [row for row in found if parse(_opened(envelope, row), _Event).taken_by < before_run]
