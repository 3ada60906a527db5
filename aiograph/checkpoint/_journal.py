"""One graph run's checkpoints and tasks, turned into rows at the moment that they are put."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from operator import is_
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from aiograph.checkpoint._bodies import NOTHING, VIEW, CheckpointBody, TaskBody, dump_metadata
from aiograph.checkpoint._codec.encode import Encoder
from aiograph.checkpoint._codec.watch import ATOMS, Watch
from aiograph.checkpoint._codec.wire import NIL, Coded, array_header, pack, small_map_header
from aiograph.checkpoint._records import Checkpoint, Saved, TaskRecord
from aiograph.errors import UnstorableValueError
from aiograph.types import Send

if TYPE_CHECKING:
    from aiograph.checkpoint._session import Session

_NIL = Raw(NIL)
_are_names = {str}.issuperset


class _Key(Coded):
    """A key of the state as it was last stored."""

    __slots__ = ("size", "value", "watch")

    def __init__(self, value: Any, code: bytes, size: int) -> None:
        self.code = code
        self.value = value
        self.size = size
        self.watch: Watch | None = None


class Journal:
    """Each call encodes at once and never blocks. One that raises has stored nothing."""

    __slots__ = ("_base", "_codes", "_last", "_merged", "_ns", "_session", "_state")

    def __init__(
        self, session: Session, ns: str, base: Saved | None, metadata: Mapping[str, Any] | None
    ) -> None:
        self._session = session
        self._base = None if base is None else base.checkpoint
        """The loaded checkpoint that it goes on from, until the next is put."""
        self._ns = ns
        self._codes = dump_metadata(metadata)
        self._merged = {**session.metadata, **metadata} if metadata else session.metadata
        self._state: dict[str, _Key] = {}
        self._last: tuple[str, bytes] | None = None

    def put(
        self,
        checkpoint: Checkpoint,
        written: Collection[str] | None,
        results: Sequence[TaskRecord] = (),
        *,
        created_at: float | None = None,
    ) -> None:
        """Store a checkpoint, and the `results` of its parent's tasks. `written=None` checks every key."""
        session, parent = self._session, checkpoint.parent_id
        with session as encoder:
            tasks = []
            if parent:
                for record in results:
                    tasks.append((parent, record.key, _task(encoder, record)))
            try:
                if checkpoint.source == "input" and (loaded := self._code_of_base(checkpoint.values)):
                    state, values, size = self._state, loaded, 0
                else:
                    state, values, size = self._values(encoder, checkpoint.values, written)
                sends = Raw(_targets(encoder, checkpoint.sends)) if checkpoint.sends else NOTHING
            except UnstorableValueError as error:
                raise _blame(error, checkpoint.nodes) from error.__cause__
            checkpoint.created_at = created_at or time.time()
            checkpoint.run_id = session.run_id
            checkpoint.metadata = self._merged
            body = CheckpointBody(
                parent,
                checkpoint.step,
                checkpoint.source,
                checkpoint.due,
                checkpoint.joins,
                checkpoint.deferred,
                checkpoint.nodes,
                checkpoint.routed,
                checkpoint.origin,
                checkpoint.created_at,
                self._codes,
                Raw(values),
                sends,
            )
            session.add(self._ns, (checkpoint.id, pack(body)), tasks, size)
            self._state, self._last, self._base = state, (checkpoint.id, values), None
            session.skips_check = checkpoint.source == "input"

    def put_task(self, checkpoint_id: str, record: TaskRecord) -> None:
        """Store how far a task got. It replaces an earlier record with its key."""
        with self._session as encoder:
            self._session.add(
                self._ns, None, [(checkpoint_id, record.key, _task(encoder, record))], encoder.size
            )

    def put_view(self, checkpoint_id: str, values: dict[str, Any] | None) -> None:
        """Store the state that a pause or a failure shows, or with `None` go back to the checkpoint's own."""
        session = self._session
        with session as encoder:
            code, size = NIL, 0
            if values is not None:
                try:
                    _, code, size = self._values(encoder, values, None)
                except UnstorableValueError as error:
                    raise _blame(error, ()) from error.__cause__
                if (checkpoint_id, code) in (self._last, session.loaded.get(self._ns)):
                    code = NIL
            if code != NIL or checkpoint_id in session.viewed:
                session.add(self._ns, None, [(checkpoint_id, VIEW, code)], size)
                session.viewed.add(checkpoint_id)

    def _code_of_base(self, values: dict[str, Any]) -> bytes | None:
        """An input's checkpoint shows the state before the input: most often just what was loaded."""
        base = self._base
        id, code = self._session.loaded.get(self._ns, ("", b""))
        if base is None or base.id != id or [*values] != [*base.values]:
            return None
        return code if all(map(is_, values.values(), base.values.values())) else None

    def _values(
        self, encoder: Encoder, values: dict[str, Any], written: Collection[str] | None
    ) -> tuple[dict[str, _Key], bytes, int]:
        state: dict[str, _Key] = {}
        size = 0
        for name, value in values.items():
            key = self._state.get(name)
            if key is None or key.value is not value:
                key = _Key(value, encoder.encode(value, "state", name), encoder.size)
            elif type(value) not in ATOMS and not (key.watch is not None and key.watch.is_quiet()):
                key = _Key(value, encoder.encode(value, "state", name), encoder.size)
                # A key that is written now will be again, so only one at rest repays a watch.
                if written is not None and name not in written and (watch := Watch()).add([value]):
                    key.watch = watch
            state[name] = key
            size += key.size
        if len(state) <= 4:
            code = small_map_header(len(state))
            for name, key in state.items():
                code += pack(name) + key.code
            if len(code) < 128:
                return state, code, size
        return state, encoder.encode(state, "state"), size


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


def _task(encoder: Encoder, record: TaskRecord) -> bytes:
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
        raise _blame(error, [record.key]) from error.__cause__
    return pack(TaskBody(record.status, record.started_at, record.finished_at, writes, rest))


def _blame(error: UnstorableValueError, nodes: Sequence[str]) -> UnstorableValueError:
    names = ", ".join(map(repr, list(dict.fromkeys(nodes))[:5]))
    after = f" after node {names}" if names else ""
    return UnstorableValueError(
        f"Cannot save the thread{after}: " + str(error).replace("['__root__']", "", 1)
    )
