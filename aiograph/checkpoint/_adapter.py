"""A graph's threads on a saver that was written for LangGraph.

The state goes into `channel_values`, as LangGraph would put it, and the rest of a checkpoint into one more
channel there. Task records are writes to that channel. LangGraph's own checkpoints are converted whenever
they are read, and never changed. Leases are kept in memory, so they only order the runs of one process.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from aiograph._waits import Signal, in_thread
from aiograph.checkpoint import _bodies
from aiograph.checkpoint._bodies import CheckpointBody, RunBody, Stored, parse
from aiograph.checkpoint._codec import wire
from aiograph.checkpoint._codec.decode import Decoder, loads
from aiograph.checkpoint._codec.encode import Encoder, dumps
from aiograph.checkpoint._codec.pieces import Pieces
from aiograph.checkpoint._envelope import Envelope
from aiograph.checkpoint._langgraph import Converter
from aiograph.checkpoint._langgraph_file import DELTA_COUNTS
from aiograph.checkpoint._langgraph_saver import OWN, LangGraphSaver, address, is_own
from aiograph.checkpoint._lease import Lease
from aiograph.checkpoint._log import Checkpoints, Tasks, ThreadLog
from aiograph.checkpoint._memory_backend import MemoryBackend
from aiograph.checkpoint._reads import Reading
from aiograph.checkpoint._records import Alarm, CheckpointEntry, RunStatus, Saved, TaskEntry, new_id
from aiograph.checkpoint._stored import StoredThreads
from aiograph.errors import DamagedDataError, StorageError
from aiograph.types import Interrupt

_MAX_AHEAD = 8
_ENVELOPE = Envelope(None)
_adapters: WeakKeyDictionary[object, AdaptedThreads] = WeakKeyDictionary()
_registry = threading.Lock()


class _Rest(Struct, array_like=True):
    """All of a checkpoint but its state. Fields may only be added at the end, with a default."""

    body: CheckpointBody
    """Its `values` only say, for each key, whether it is more than `None`."""
    run: RunBody
    tasks: dict[str, bytes]
    has_past: bool
    """Whether LangGraph wrote the beginning of the thread."""


class _Records(Struct, array_like=True):
    tasks: dict[str, bytes]


def _records(found: Any) -> dict[str, bytes]:
    """A write is never replaced, so each has a new id, and the later one counts."""
    writes = sorted((write[0], write[2]) for write in found.pending_writes or () if write[1] == OWN)
    parsed = [parse(_ENVELOPE.unwrap(bytes(data)), _Records) for _, data in writes]
    return {key: body for records in parsed for key, body in records.tasks.items()}


def _rest(found: Any) -> _Rest:
    data = bytes(found.checkpoint["channel_values"][OWN]).removeprefix(found.checkpoint["id"].encode())
    return parse(_ENVELOPE.unwrap(data), _Rest)


def _codes(state: Raw) -> dict[str, bytes]:
    """The code of each key, out of that of a state which is whole in itself."""
    if not isinstance(long := wire.unpack(state), msgspec.msgpack.Ext):
        return {key: bytes(code) for key, code in msgspec.msgpack.decode(state, type=dict[str, Raw]).items()}
    items = msgspec.msgpack.decode(long.data, type=tuple[Raw, list[Raw]])[1]
    return {loads(bytes(key)): bytes(code) for key, code in zip(items[::2], items[1::2], strict=True)}


class _Thread:
    """One thread on the saver. Every method blocks."""

    def __init__(self, saver: LangGraphSaver, thread_id: str, types: Sequence[object]) -> None:
        self._saver, self._thread_id, self._types = saver, thread_id, types
        self._has_past: bool | None = None
        self._homes: dict[str, str] = {}
        """LangGraph's namespace of each checkpoint that was converted."""
        self._last: dict[str, tuple[str, dict[str, Any], dict[str, bytes]]] = {}
        """For each namespace, the checkpoint last read or put: its id, versions and codes."""

    def _get(self, ns: str, id: str | None) -> Any:
        found = self._saver.call("get_tuple", address(self._thread_id, ns, id))
        if self._has_past is None and not ns:
            self._has_past = found is not None and (not is_own(found) or _rest(found).has_past)
        return found

    @property
    def has_past(self) -> bool:
        if self._has_past is None:
            self._get("", None)
        return bool(self._has_past)

    def find(self, ns: str, id: str | None) -> Stored | None:
        head = self._get(ns, None)
        found = head if id is None or (head and head.checkpoint["id"] == id) else self._get(ns, id)
        if found is not None and is_own(found):
            stored = self._stored(ns, found)
        else:
            past = self._finished(found) if found and not ns else None
            past = past or (self._past if found or self.has_past else [])
            if not (matches := [each for each in past if each.ns == ns and id in (None, each.id)]):
                return None
            stored = replace(matches[-1], tasks={**matches[-1].tasks})
        stored.is_head = stored.is_head if head is None else stored.id == head.checkpoint["id"]
        versions = found.checkpoint["channel_versions"] if found else {}
        self._last[ns] = stored.id, versions, _codes(stored.body.values) if found and is_own(found) else {}
        return stored

    def history(self, ns: str, before: str | None, limit: int | None) -> list[Stored]:
        """Newest first: at least `limit`, if there are as many."""
        last = None if before is None else address(self._thread_id, ns, before)
        found = self._saver.call("list", address(self._thread_id, ns), before=last, limit=limit)
        chosen = [self._stored(ns, each) for each in found if is_own(each)]
        if (limit is None or len(chosen) < limit) and self.has_past:
            chosen += [each for each in self._past if each.ns == ns and (before is None or each.id < before)]
        chosen.sort(key=lambda each: each.id, reverse=True)
        for place, each in enumerate(chosen):
            each.is_head = place == 0 and before is None
        return chosen

    def _stored(self, ns: str, found: Any) -> Stored:
        rest, values = _rest(found), found.checkpoint["channel_values"]
        names = wire.unpack(rest.body.values)  # A saver need not keep their order, nor a `None`.
        if lost := [name for name, is_there in names.items() if is_there and name not in values]:
            raise DamagedDataError(f"Checkpoint {found.checkpoint['id']} has lost the value of {lost[0]!r}.")
        rest.body.values = Raw(Encoder().state({name: values.get(name) for name in names}, None, {})[1])
        return Stored(ns, found.checkpoint["id"], rest.body, rest.run, rest.tasks | _records(found), False)

    def _finished(self, found: Any) -> list[Stored] | None:
        """One of LangGraph's with nothing due needs only its parent, unless it has a `DeltaChannel`."""
        parent = found.parent_config and self._saver.call("get_tuple", found.parent_config)
        if any(each and each.metadata.get(DELTA_COUNTS) for each in (parent, found)):
            return None
        last = self._convert([parent, found] if parent else [found])[-1]
        return None if last.body.due or last.body.sends != _bodies.NOTHING else [last]

    @cached_property
    def _past(self) -> list[Stored]:
        return self._convert(self._saver.call("list", address(self._thread_id)))

    def _convert(self, tuples: list[Any]) -> list[Stored]:
        converted: dict[str, Stored] = {}

        def add(ns: str, metadata: Mapping[str, object] | None, entry: CheckpointEntry | TaskEntry) -> None:
            encoder = Encoder()
            if isinstance(entry, TaskEntry):
                converted[entry.checkpoint_id].tasks[entry.record.key] = _bodies.task_body(
                    encoder, entry.record
                )
                return
            point, own = entry.checkpoint, _bodies.dump_own_metadata(ns, metadata)
            point.created_at = entry.created_at or 0.0
            body = _bodies.checkpoint_body(encoder, point, point.parent_id, own, dumps(point.values, "state"))
            run = RunBody("", "done", {}, None, {}, None, 0.0, None, None)
            converted[point.id] = Stored(ns, point.id, body, run, {}, False)

        converter = Converter(add)
        for point in self._saver.points_of(tuples):
            converter.add(point)
            self._homes[point.id] = point.ns
        if converted:
            converter.finish()
        for found in tuples:
            if not is_own(found):
                converted[found.checkpoint["id"]].tasks.update(_records(found))
        for head in {each.ns: each for each in converted.values()}.values():
            head.is_head = True
        return [*converted.values()]

    def put(self, run: RunBody, checkpoints: Checkpoints, tasks: Tasks) -> None:
        """Records of older checkpoints go first, and those of a new one go inside it."""
        records: dict[tuple[str, str], dict[str, bytes]] = {}
        for ns, id, key, body in tasks:
            records.setdefault((ns, id), {})[key] = body
        inside = [records.pop((ns, id), {}) for ns, id, _ in checkpoints]
        for (ns, id), bodies in records.items():
            if id in self._homes:
                vars(self).pop("_past", None)
            write = OWN, _ENVELOPE.wrap(wire.pack(_Records(bodies)))
            self._saver.call(
                "put_writes", address(self._thread_id, self._homes.get(id, ns), id), [write], new_id()
            )
        for (ns, id, body), own in zip(checkpoints, inside, strict=True):
            self._put(ns, id, _Rest(parse(body, CheckpointBody), run, own, self.has_past))

    def _put(self, ns: str, id: str, rest: _Rest) -> None:
        body, codes = rest.body, _codes(rest.body.values)
        last, versions, old = self._last.get(ns, ("", {}, {}))
        if id <= last:
            raise StorageError(
                f"Checkpoint {last} is from the future, and {self._saver.name} finds the newest by its time. "
                "Set the clocks of the machines right."
            )
        version = self._saver.saver.get_next_version(max(versions.values(), default=None), None)
        changed = {key: version for key in (*codes, OWN) if key == OWN or codes[key] != old.get(key)}
        versions = {key: changed[key] if key in changed else versions[key] for key in (*codes, OWN)}
        values = {key: loads(code, self._types) for key, code in codes.items()}
        stored = Stored(ns, id, body, rest.run, {}, True)
        metadata = {
            key: value
            for key, value in stored.metadata(()).items()
            if key == "parents" or type(value) in (str, int, float, bool)
        }
        body.values = Raw(wire.pack({key: code != wire.NIL for key, code in codes.items()}))
        checkpoint = {
            "v": 4,
            "id": id,
            "ts": datetime.fromtimestamp(body.created_at, UTC).isoformat(),
            "channel_values": values | {OWN: id.encode() + _ENVELOPE.wrap(wire.pack(rest))},
            "channel_versions": versions,
            "versions_seen": {},
            "updated_channels": None,
        }
        metadata = {
            "parents": {},
            **metadata,
            "source": body.source,
            "step": body.step,
            "run_id": rest.run.run_id,
        }
        self._saver.call("put", address(self._thread_id, ns, body.parent_id), checkpoint, metadata, changed)
        self._last[ns] = id, versions, codes


class _Outbox:
    """Jobs that a thread of its own does in order. Await it for those so far. The first error ends them."""

    def __init__(self, name: str) -> None:
        self.jobs: deque[Callable[[], None]] = deque()
        self.error: StorageError | None = None
        self.emptied = Signal(True)
        self.turn = threading.Lock()
        """Held by a job or a read. Subgraphs run side by side, and some savers have no lock."""
        self._name, self._lock = name, threading.Lock()

    def add(self, job: Callable[[], None]) -> None:
        with self._lock:
            self.jobs.append(job)
            if not self.emptied.is_set:
                return
            self.emptied = Signal()
        try:
            threading.Thread(target=self._work, name="aiograph-saver", daemon=True).start()
        except RuntimeError:  # No thread starts while the interpreter exits.
            self._work()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self.jobs:
                    self.emptied.set()
                    return
                job = self.jobs.popleft()
            try:
                with self.turn:
                    if self.error is None:
                        job()
            except BaseException as error:
                self.error = StorageError(f"Cannot write to {self._name}: {error!r}")
                self.error.__cause__ = error

    def __await__(self) -> Generator[object, None, None]:
        yield from self.emptied.future().__await__()
        if self.error is not None:
            raise self.error


class _AdaptedLog(ThreadLog):
    """Its codes are whole in themselves, since the saver has no place for pieces."""

    def attach(self, thread: _Thread, outbox: _Outbox) -> None:
        self._thread, self._outbox, self._encoder = thread, outbox, Encoder()

    async def _read(self, ns: str, checkpoint_id: str | None) -> Stored | None:
        await self._outbox
        return await in_thread(self._read_in_turn, ns, checkpoint_id)

    def _read_in_turn(self, ns: str, checkpoint_id: str | None) -> Stored | None:
        with self._outbox.turn:
            self._check_open()  # A thread can outlive its run, whose caller may have closed the saver.
            return self._thread.find(ns, checkpoint_id)

    def _queue(self, checkpoints: Checkpoints, tasks: Tasks) -> None:
        self._outbox.add(partial(self._thread.put, self._run.body, checkpoints, tasks))

    @property
    def behind(self) -> bool:
        return len(self._outbox.jobs) >= _MAX_AHEAD or self._outbox.error is not None

    async def catch_up(self) -> None:
        await self._outbox

    def flush(self) -> Awaitable[None]:
        return self._outbox

    def close(
        self,
        status: RunStatus | None,
        *,
        error: str | None = None,
        interrupts: Sequence[Interrupt[object]] = (),
        alarm: Alarm | None = None,
    ) -> Awaitable[None]:
        super().close(None)  # The saver has no place for how a run ended.
        if self._outbox.turn.locked():
            self._outbox.add(lambda: None)  # It waits its turn, so a read that is under way ends first.
        return self._outbox


class AdaptedThreads(StoredThreads):
    """It has `claim`, `load` and `page`, which are all that a graph needs."""

    log_class = _AdaptedLog

    def __init__(self, saver: object) -> None:
        super().__init__(MemoryBackend(), _ENVELOPE, (), 300.0, 30.0, False, "store")
        self._saver, self.backend.name = ref(saver), f"the {type(saver).__name__}"
        self._outboxes: WeakValueDictionary[str, _Outbox] = WeakValueDictionary()

    @staticmethod
    def of(saver: object) -> AdaptedThreads:
        """The same for every graph on this saver, so that their runs take turns."""
        with _registry:
            return _adapters.get(saver) or _adapters.setdefault(saver, AdaptedThreads(saver))

    def _thread(self, thread_id: str, types: Sequence[object]) -> _Thread:
        return _Thread(LangGraphSaver(self._saver()), thread_id, types)

    async def acquire(self, thread_id: str, wait: bool = True, timeout: float | None = None) -> Lease:
        self._refuse("This")

    def presume(self, *_: Any, **__: Any) -> None:
        """Only the saver knows what it holds."""

    async def claim(self, thread_id: str, **options: Any) -> ThreadLog:
        if options.get("request_key") is not None:
            self._refuse("A request_key")
        log = await super().claim(thread_id, **options)
        assert isinstance(log, _AdaptedLog)
        log.attach(self._thread(thread_id, options.get("types", ())), outbox := _Outbox(self.backend.name))
        try:
            if (earlier := self._outboxes.get(thread_id)) is not None:  # The last run may be writing still.
                await earlier.emptied.future()
        except BaseException:
            log.close(None)
            raise
        self._outboxes[thread_id] = outbox
        return log

    async def load(
        self,
        thread_id: str,
        ns: str,
        checkpoint_id: str | None,
        *,
        types: Sequence[object] = (),
        lenient: bool = False,
    ) -> Saved | None:
        with Reading(self.backend.name, thread_id):
            stored = await in_thread(self._thread(thread_id, types).find, ns, checkpoint_id)
            return None if stored is None else stored.decode(Decoder(Pieces(), types, lenient), types)

    async def page(self, thread_id: str, ns: str, *, limit: int, **options: Any) -> list[Saved]:
        after, wanted, types = options.get("after"), options.get("filter"), options.get("types", ())
        enough = None if after or wanted or options.get("oldest_first") else limit
        with Reading(self.backend.name, thread_id):
            found = await in_thread(self._thread(thread_id, types).history, ns, options.get("before"), enough)
            found = [
                each
                for each in found
                if each.id > (after or "") and _bodies.matches(each.searchable(types), wanted or {})
            ]
            decoder = Decoder(Pieces(), types, options.get("lenient", False))
            return [
                each.decode(decoder, types)
                for each in found[:: -1 if options.get("oldest_first") else 1][:limit]
            ]

    async def read(self, job: object) -> NoReturn:
        self._refuse("This")

    def _refuse(self, what: str) -> NoReturn:
        raise TypeError(
            f"{what} needs one of aiograph's savers, since {self.backend.name} has no place for runs. "
            "Move the threads with SqliteSaver(path).import_langgraph(saver), or to a PostgresSaver."
        )
