"""What the engine hands to a saver and gets back: live Python values, not yet encoded."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from msgspec import Struct

from aiograph.types import Interrupt, Send

if TYPE_CHECKING:
    from aiograph.checkpoint.backend import DueRow

Source = Literal["input", "loop", "update", "fork"]
TaskStatus = Literal["pending", "done", "interrupted", "failed"]
RunStatus = Literal["running", "paused", "failed", "done"]
ThreadStatus = Literal["running", "paused", "failed", "done", "orphaned"]
InPlace = Literal["store", "never", "check"]
Writes = Sequence[tuple[str, Any]]
JoinState = tuple[str, Sequence[str], Sequence[str]]
"""A half-done join: its target, its sources, and the sources that have run."""
UNREDUCED = "__unreduced__"
"""Among the values that LangGraph wrote: for some keys, the writes that make up their values."""


_YEAR_1970 = 0x01B21DD213814000
"""On the clock of a UUID, which counts tenths of a microsecond from 1582."""


def _reseed() -> None:
    global _noise, _series
    _series = -1, "", count()
    # Not os.urandom for each id: it gives up the GIL, and the committer would then commit row by row.
    _noise = count(int.from_bytes(os.urandom(8)) | 1 << 64, int.from_bytes(os.urandom(7)) | 1)


_noise: Iterator[int]
_series: tuple[int, str, Iterator[int]]
"""A millisecond, how its ids begin, and the numbers that end them."""
_reseed()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reseed)


def new_id() -> str:
    """A version 6 UUID, as LangGraph's are. It counts up within a millisecond, so later ids sort later."""
    global _series
    now, series = time.time_ns(), _series
    if series[0] != now // 1_000_000:
        when, noise = hex(now // 100 + _YEAR_1970)[2:], next(_noise)
        start = f"{when[:8]}-{when[8:12]}-6{when[12:]}-8{hex(noise)[-15:-12]}-"
        series = _series = now // 1_000_000, start, count(noise % 2**47 + 2**44)
    return series[1] + hex(next(series[2]))[2:]


class Checkpoint(Struct):
    """A graph's state at a barrier, and everything that is due after it."""

    id: str
    parent_id: str | None
    step: int
    source: Source
    values: dict[str, Any]
    due: Sequence[str] = ()
    """Nodes that run next on the state."""
    sends: Sequence[Send] = ()
    """Tasks that run next on an argument of their own. A run's input is a `Send` to `START`."""
    joins: Sequence[JoinState] = ()
    deferred: Sequence[str] = ()
    """Nodes with `defer=True` that run once nothing else is due."""
    nodes: Sequence[str] = ()
    """The nodes whose writes made this checkpoint."""
    routed: tuple[Sequence[str], int] | None = None
    """What a lone writer's routers chose: names in `due` or `deferred`, and how many of the last `sends`."""
    origin: str | None = None
    """The checkpoint that the ids of the due tasks derive from, where an edit carried them over."""
    created_at: float = 0.0
    """Seconds since the epoch. The saver sets it."""
    run_id: str = ""
    """The saver sets it."""
    metadata: Mapping[str, Any] = {}
    """The saver sets it, from the metadata of the run and of its journal."""


class TaskRecord(Struct):
    """How far one task of the step after a checkpoint got. A later record with its key replaces it."""

    key: str
    """`node`, or `node:index` for a `Send`. A call made by a task is `<task's key>|name:index`."""
    status: TaskStatus
    writes: Writes | None = None
    """The task's update; a value may be an `Overwrite`. `None` until the node has returned."""
    goto: Sequence[str | Send] = ()
    """Where its commands and routers lead."""
    result: Any = None
    """What a call returned. It may hold a `Command`."""
    interrupts: Sequence[Interrupt[Any]] = ()
    answers: Mapping[str, Any] | None = None
    """Answers by interrupt id, for questions at any depth below this task."""
    asked_at: Mapping[str, float] | None = None
    """When each pending question was first asked."""
    errors: Sequence[str] = ()
    """The `repr` of the error of each failed attempt. For a failed task the last one is final."""
    started_at: float = 0.0
    finished_at: float = 0.0


class CheckpointEntry(Struct):
    """For a journal: a checkpoint, and the tasks of its parent whose writes made it."""

    checkpoint: Checkpoint
    written: Collection[str] | None = None
    """The keys that the step wrote. It is a hint: a change to any other is stored too."""
    finished: Sequence[TaskRecord] = ()
    created_at: float | None = None


class TaskEntry(Struct):
    """For a journal: how far a task of the step after a checkpoint got."""

    checkpoint_id: str
    record: TaskRecord


class ViewEntry(Struct):
    """For a journal: the state that a pause or a failure shows, or `None` for the checkpoint's own."""

    checkpoint_id: str
    values: dict[str, Any] | None


class WakeEntry(Struct):
    """For a journal: the events that the entries beside it take, or return to the inbox."""

    taken: Sequence[Taken]
    keeps_waking: bool = False
    """Whether the thread is to be continued if this run is cut short."""


Entry = CheckpointEntry | TaskEntry | ViewEntry | WakeEntry


class Taken(NamedTuple):
    """An event out of a thread's inbox."""

    value: Any
    row: DueRow
    """How it is stored from now on."""


class Alarm(NamedTuple):
    """When to look whether a thread can go on."""

    at: float | None
    unfinished: bool = False
    """Whether the run that woke it is still to be completed."""


class StateCode(Struct, eq=False, weakref=True):
    """A checkpoint's id, and its values as they are stored."""

    id: str
    code: bytes


@dataclass(slots=True)
class Saved:
    """A loaded checkpoint. Its values are the caller's own: changing them changes nothing stored."""

    checkpoint: Checkpoint
    tasks: dict[str, TaskRecord]
    is_head: bool
    """Whether it is the newest checkpoint of its namespace."""
    view: dict[str, Any] | None = None
    """The state that the last pause or failure in the following step showed, if it stored one."""
    code: StateCode | None = field(default=None, compare=False)
    """For a journal that goes on from it."""


@dataclass(slots=True)
class RunRecord:
    """One call that held a thread."""

    run_id: str
    thread_id: str
    status: RunStatus
    request_key: str | None
    checkpoint_id: str | None
    """The last checkpoint of the root namespace that the run wrote or worked on."""
    usage: Mapping[str, int | float]
    error: str | None
    started_at: float
    finished_at: float | None
    interrupts: Sequence[Interrupt[Any]] = ()
    """The questions that it paused on."""


@dataclass(frozen=True, slots=True)
class ThreadInfo:
    """Where a thread stands."""

    thread_id: str
    status: ThreadStatus
    """`orphaned` if its last run's process died or stalled before the run ended."""
    graph: str | None
    metadata: dict[str, Any]
    """That of all its runs, a later value replacing an earlier one."""
    created_at: float
    updated_at: float
    usage: Mapping[str, int | float]
    error: str | None
