"""What is inside the rows, and how records become that and come back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, TypeVar, cast

import msgspec
from msgspec import Raw, Struct

from aiograph.checkpoint._codec.decode import Decoder, loads
from aiograph.checkpoint._codec.encode import Encoder, dumps
from aiograph.checkpoint._codec.wire import NIL, Coded, array_header, pack
from aiograph.checkpoint._envelope import Envelope, salt_of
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
from aiograph.checkpoint.backend import CheckpointRow, PieceRow, RunRow, TaskRow, ThreadRow
from aiograph.errors import DamagedDataError, UnstorableValueError
from aiograph.types import Interrupt, Send

_B = TypeVar("_B", bound=Struct)
_Row = CheckpointRow | PieceRow | RunRow | TaskRow
_R = TypeVar("_R", CheckpointRow, PieceRow, RunRow, TaskRow)
Usage = dict[str, int | float]

VIEW = ""
"""The task key under which a checkpoint's view is stored."""
NOTHING = Raw(b"\x90")
"""The code of an empty list."""
COPY_ID = "__copy_id__"
"""In a thread's metadata, and never shown: the id that sets a copy's idempotency keys apart."""
_NIL = Raw(NIL)
_are_names = {str}.issuperset
_PARENTS = "__parents__"
"""In a checkpoint's metadata: `parents`, as `place_of` shortens them."""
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
    graph: str | None = None


class CheckpointBody(Struct, array_like=True, gc=False, omit_defaults=True):
    parent_id: str | None
    step: int
    source: Source
    due: Sequence[str]
    joins: Sequence[JoinState]
    deferred: Sequence[str]
    nodes: Sequence[str]
    routed: tuple[Sequence[str], int] | None
    origin: str | None
    created_at: Annotated[float, msgspec.Meta(ge=0, le=2**37)]
    metadata: dict[str, bytes]
    values: Raw
    sends: Raw
    place: Raw = NOTHING
    """Where the namespace is long: that and `parents`. See `place_of`."""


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


def _salt(row: _Row) -> int:
    if isinstance(row, CheckpointRow):
        return salt_of(row.id, row.seq)
    return salt_of(row.key, row.run) if isinstance(row, TaskRow) else row[1]


def open_row(envelope: Envelope, row: _Row) -> bytes:
    return envelope.unwrap(row.body, _salt(row))


def parse_row(envelope: Envelope, row: _Row, kind: type[_B]) -> _B:
    return parse(open_row(envelope, row), kind)


def with_body(envelope: Envelope, row: _R, data: bytes) -> _R:
    return row._replace(body=envelope.wrap(data, _salt(row)))


def thread_body(envelope: Envelope, row: ThreadRow) -> ThreadBody:
    return ThreadBody() if row.body is None else parse(envelope.unwrap(row.body), ThreadBody)


def dump_metadata(metadata: Mapping[str, Any] | None) -> dict[str, bytes]:
    """Each value is encoded apart, so that metadata can be merged without its classes."""
    codes = {}
    for key, value in metadata.items() if metadata else ():
        if not isinstance(key, str):
            raise UnstorableValueError(f"The keys of metadata must be strings, not {key!r}.")
        with suppress(UnstorableValueError):  # Programs pass objects to their callbacks this way.
            codes[key] = dumps(value)
    return codes


def dump_own_metadata(ns: str, metadata: Mapping[str, Any] | None) -> dict[str, bytes]:
    """That of a checkpoint in the namespace `ns`."""
    if not (metadata and metadata.get("parents")):
        return dump_metadata(metadata)
    (_, parents), others = place_of(ns, metadata)
    return dump_metadata(others) | {_PARENTS: pack(parents)}


def place_of(ns: str, metadata: Mapping[str, Any] | None) -> tuple[list[Any], dict[str, Any]]:
    """`[ns, parents]`, and the other metadata. In `parents`, a number stands for that much of `ns`."""
    others = dict(metadata or ())
    parents = others.pop("parents", {}).items()
    return [ns, {len(outer) if ns.startswith(outer) else outer: id for outer, id in parents}], others


def read_place(place: Any) -> tuple[str, dict[str, str]]:
    """A namespace and its `parents`, from what `place_of` gave."""
    _expect(type(place) is list and [*map(type, place)] == [str, dict])
    ns, parents = place
    return ns, _keyed({ns[:at] if type(at) is int else at: id for at, id in parents.items()})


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
        () if run.interrupts is None else _each(loads(run.interrupts, hints, lenient=True), Interrupt),
    )


class Stored(Struct, gc=False):
    """A checkpoint with its tasks and its run, out of their envelopes but not yet decoded."""

    ns: str
    id: str
    body: CheckpointBody
    run: RunBody
    tasks: dict[str, bytes]
    is_head: bool

    def codes(self) -> Iterable[bytes]:
        return *map(bytes, (self.body.values, self.body.sends, self.body.place)), *self.tasks.values()

    def metadata(self, hints: Sequence[Any]) -> dict[str, Any]:
        """It lacks `parents` if those are in the body's `place`."""
        metadata = load_metadata(self.run.metadata | self.body.metadata, hints)
        if _PARENTS in self.body.metadata:
            metadata["parents"] = read_place([self.ns, metadata.pop(_PARENTS)])[1]
        if "parents" in metadata:
            _keyed(metadata["parents"])
        return metadata

    def searchable(self, hints: Sequence[Any]) -> dict[str, Any]:
        """What a filter on metadata looks at."""
        body = self.body
        own = {"step": body.step, "source": body.source, "nodes": body.nodes, "run_id": self.run.run_id}
        return self.metadata(hints) | own

    def decode(self, decoder: Decoder, hints: Sequence[Any], for_tasks: Decoder | None = None) -> Saved:
        """`for_tasks` decodes all but the state, if that needs another decoder."""
        body, for_tasks, metadata = self.body, for_tasks or decoder, self.metadata(hints)
        if body.place != NOTHING:
            metadata["parents"] = read_place(for_tasks.decode(body.place))[1]
        checkpoint = Checkpoint(
            self.id,
            body.parent_id,
            body.step,
            body.source,
            _keyed(decoder.decode(body.values)),
            tuple(body.due),
            () if body.sends == NOTHING else _sends(for_tasks.decode(body.sends)),
            tuple((target, tuple(sources), tuple(seen)) for target, sources, seen in body.joins),
            tuple(body.deferred),
            tuple(body.nodes),
            body.routed and (tuple(body.routed[0]), body.routed[1]),
            body.origin,
            body.created_at,
            self.run.run_id,
            metadata,
        )
        tasks = {key: _task(key, data, for_tasks) for key, data in self.tasks.items() if key != VIEW}
        view = decoder.decode(self.tasks[VIEW]) if VIEW in self.tasks else None
        return Saved(checkpoint, tasks, self.is_head, None if view is None else _keyed(view))


def _task(key: str, data: bytes, decoder: Decoder) -> TaskRecord:
    body = parse(data, TaskBody)
    record = TaskRecord(key, body.status, started_at=body.started_at, finished_at=body.finished_at)
    if (writes := decoder.decode(body.writes)) is not None:
        _expect(type(writes) is list and len(writes) % 2 == 0)
        record.writes = list(zip(_each(writes[::2], str), writes[1::2], strict=True))
    if (rest := decoder.decode(body.rest)) is not None:
        _expect(type(rest) is list and len(rest) == 6)
        goto, record.result, interrupts, answers, asked_at, errors = rest
        record.goto, record.errors = _each(goto, (str, Send)), _each(errors, str)
        if "|" not in key and record.result is not None:  # A node's own task has the engine's notes here.
            _expect(isinstance(_keyed(record.result).get("subgraph", ""), str))
        record.interrupts = _each(interrupts, Interrupt)
        record.answers, record.asked_at = (None if it is None else _keyed(it) for it in (answers, asked_at))
    return record


def _expect(is_right: bool) -> None:
    if not is_right:
        raise DamagedDataError("A stored row holds another kind of value than it should.")


def _each(items: Any, kind: type | tuple[type, ...]) -> tuple[Any, ...]:
    _expect(type(items) is list and all(isinstance(item, kind) for item in items))
    return tuple(items)


def _sends(items: Any) -> tuple[Send, ...]:
    _each([send.node for send in _each(items, Send)], str)
    return tuple(items)


def _keyed(values: Any) -> dict[str, Any]:
    _expect(type(values) is dict and all(isinstance(key, str) for key in values))
    return cast("dict[str, Any]", values)


def checkpoint_body(
    encoder: Encoder, point: Checkpoint, parent_id: str | None, metadata: dict[str, bytes], values: bytes
) -> CheckpointBody:
    sends = Raw(_targets(encoder, point.sends)) if point.sends else NOTHING
    return CheckpointBody(
        *(parent_id, point.step, point.source, point.due, point.joins, point.deferred, point.nodes),
        *(point.routed, point.origin, point.created_at, metadata, Raw(values), sends),
    )


def _targets(encoder: Encoder, targets: Sequence[str | Send]) -> bytes:
    """Each is a value of its own, so that the limit on size is not on the sum of many views of one state."""
    if len(targets) <= 8 and _are_names(map(type, targets)):
        return pack(targets)
    codes = []
    for target in targets:
        try:
            codes.append(encoder.encode(target, "Send"))
        except UnstorableValueError as error:
            node = getattr(target, "node", target)
            where = "input" if node == "__start__" else f"Send({node!r}, ...).arg"
            raise UnstorableValueError(str(error).replace("Send.arg", where, 1)) from error.__cause__
    if len(codes) == 1:  # As an input is.
        return b"\x91" + codes[0]
    return encoder.encode([*map(Coded, codes)], "Send")


def task_body(encoder: Encoder, record: TaskRecord) -> bytes:
    writes = rest = _NIL
    try:
        if record.writes is not None:
            codes = [array_header(2 * len(record.writes))]
            for key, value in record.writes:
                codes += pack(key), encoder.encode(value, "update", key)
            writes = Raw(b"".join(codes))
        unusual = record.interrupts or record.errors or record.result is not None
        if unusual or record.answers is not None or record.asked_at is not None:
            codes = [
                _targets(encoder, record.goto),
                encoder.encode(record.result, "result"),
                encoder.encode(list(record.interrupts), "interrupts"),
                encoder.encode(None if record.answers is None else dict(record.answers), "answers"),
                encoder.encode(None if record.asked_at is None else dict(record.asked_at), "asked_at"),
                encoder.encode(list(record.errors), "errors"),
            ]
            rest = Raw(b"\x96" + b"".join(codes))
        elif record.goto:
            rest = Raw(b"\x96" + _targets(encoder, record.goto) + b"\xc0\x90\xc0\xc0\x90")
    except UnstorableValueError as error:
        raise blame(error, [record.key]) from error.__cause__
    return pack(TaskBody(record.status, record.started_at, record.finished_at, writes, rest))


def blame(error: UnstorableValueError, nodes: Sequence[str]) -> UnstorableValueError:
    names = ", ".join(map(repr, list(dict.fromkeys(nodes))[:5]))
    after = f" after node {names}" if names else ""
    return UnstorableValueError(
        f"Cannot save the thread{after}: " + str(error).replace("['__root__']", "", 1)
    )
