"""What is inside the rows, and how rows become records again."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from aiograph.checkpoint._codec.decode import Decoder, loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.checkpoint._records import (
    Checkpoint,
    JoinState,
    RunRecord,
    RunStatus,
    Saved,
    Source,
    TaskRecord,
    TaskStatus,
)
from aiograph.errors import DamagedDataError, UnstorableValueError

_B = TypeVar("_B", bound=Struct)
Usage = dict[str, int | float]

VIEW = ""
"""The task key under which a checkpoint's view is stored."""
NOTHING = Raw(b"\x90")
"""The code of an empty list."""
COPY_ID = "__copy_id__"
"""In a thread's metadata, and never shown: the id that sets a copy's idempotency keys apart."""
ABANDONED = "The run's process died or stalled before the run ended."


class ThreadBody(Struct, array_like=True, gc=False):
    metadata: dict[str, bytes] = {}
    usage: Usage = {}
    error: str | None = None


class RunBody(Struct, array_like=True, gc=False):
    run_id: str
    status: RunStatus
    metadata: dict[str, bytes]
    checkpoint_id: str | None
    usage: Usage
    error: str | None
    started_at: float
    finished_at: float | None
    interrupts: bytes | None


class CheckpointBody(Struct, array_like=True, gc=False):
    parent_id: str | None
    step: int
    source: Source
    due: Sequence[str]
    joins: Sequence[JoinState]
    deferred: Sequence[str]
    nodes: Sequence[str]
    routed: tuple[Sequence[str], int] | None
    origin: str | None
    created_at: float
    metadata: dict[str, bytes]
    values: Raw
    sends: Raw


class TaskBody(Struct, array_like=True, gc=False):
    status: TaskStatus
    started_at: float
    finished_at: float
    writes: Raw
    """Keys and values in turn, or nil."""
    rest: Raw
    """`[goto, result, interrupts, answers, asked_at, errors]`, or nil where all are empty."""


def parse(data: bytes, kind: type[_B]) -> _B:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DamagedDataError(f"A stored row cannot be decoded: {error}.") from None


def dump_metadata(metadata: Mapping[str, Any] | None) -> dict[str, bytes]:
    """Each value is encoded apart, so that metadata can be merged without its classes."""
    if not metadata:
        return {}
    for key in metadata:
        if not isinstance(key, str):
            raise UnstorableValueError(f"The keys of metadata must be strings, not {key!r}.")
    return {key: dumps(value, f"metadata[{key!r}]") for key, value in metadata.items()}


def load_metadata(codes: Mapping[str, bytes], hints: Sequence[Any] = ()) -> dict[str, Any]:
    return {key: loads(code, hints, lenient=True) for key, code in codes.items()} if codes else {}


def matches(metadata: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """A tuple and a list of the same items match, since `nodes` can be asked for as either."""
    for key, value in wanted.items():
        found = metadata.get(key)
        if found != value and not (isinstance(value, tuple | list) and found in (tuple(value), list(value))):
            return False
    return True


def add_usage(total: Mapping[str, int | float], more: Mapping[str, int | float]) -> Usage:
    return {**total, **{key: total.get(key, 0) + amount for key, amount in more.items()}}


def printable(text: str | None) -> str | None:
    return text and text.encode("utf-8", "backslashreplace").decode()


def run_record(thread_id: str, key: str | None, run: RunBody, alive: bool, hints: Sequence[Any]) -> RunRecord:
    dead = run.status == "running" and not alive
    return RunRecord(
        run.run_id,
        thread_id,
        "failed" if dead else run.status,
        key,
        run.checkpoint_id,
        run.usage,
        ABANDONED if dead else run.error,
        run.started_at,
        run.finished_at,
        () if run.interrupts is None else tuple(loads(run.interrupts, hints, lenient=True)),
    )


class Stored(Struct, gc=False):
    """A checkpoint with its tasks and its run, unsealed and not yet decoded."""

    id: str
    body: CheckpointBody
    run: RunBody
    tasks: dict[str, bytes]
    is_head: bool

    def codes(self) -> Iterable[bytes]:
        return bytes(self.body.values), bytes(self.body.sends), *self.tasks.values()

    def decode(self, decoder: Decoder, hints: Sequence[Any]) -> Saved:
        body = self.body
        checkpoint = Checkpoint(
            self.id,
            body.parent_id,
            body.step,
            body.source,
            decoder.decode(body.values),
            tuple(body.due),
            () if body.sends == NOTHING else tuple(decoder.decode(body.sends)),
            tuple((target, tuple(sources), tuple(seen)) for target, sources, seen in body.joins),
            tuple(body.deferred),
            tuple(body.nodes),
            body.routed and (tuple(body.routed[0]), body.routed[1]),
            body.origin,
            body.created_at,
            self.run.run_id,
            load_metadata(self.run.metadata | body.metadata, hints),
        )
        tasks = {key: _task(key, data, decoder) for key, data in self.tasks.items() if key != VIEW}
        view = decoder.decode(self.tasks[VIEW]) if VIEW in self.tasks else None
        return Saved(checkpoint, tasks, self.is_head, view)


def _task(key: str, data: bytes, decoder: Decoder) -> TaskRecord:
    body = parse(data, TaskBody)
    record = TaskRecord(key, body.status, started_at=body.started_at, finished_at=body.finished_at)
    if (writes := decoder.decode(body.writes)) is not None:
        record.writes = list(zip(writes[::2], writes[1::2], strict=True))
    if (rest := decoder.decode(body.rest)) is not None:
        goto, record.result, interrupts, record.answers, record.asked_at, errors = rest
        record.goto, record.interrupts, record.errors = tuple(goto), tuple(interrupts), tuple(errors)
    return record
