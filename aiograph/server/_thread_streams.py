"""Following a whole thread: one run after another, for as long as a client listens.

An event's number is its run's turn times `SPAN`, plus its id in that run. So numbers rise along a thread, and
every process gives an event the same one.
"""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
from starlette.exceptions import HTTPException

from aiograph._json import encode
from aiograph.errors import CheckpointNotFoundError
from aiograph.server._access import Caller
from aiograph.server._arrivals import NO_THREAD
from aiograph.server._following import in_modes
from aiograph.server._ledger import runs, turns
from aiograph.server._ledger.runs import ServedRun
from aiograph.server._ledger.threads import ServedThread
from aiograph.server._ledger.turns import Turn
from aiograph.server._orders import Order, Outcome
from aiograph.server._problems import no_thread
from aiograph.server._protocol import PROTOCOL, Namespace, body, envelope_of, error_text
from aiograph.server._service import Service
from aiograph.types import StateSnapshot

SPAN = 10**10
_CLOSING = SPAN - 10**6
"""The id of the first event that tells how a run ended."""
_LAST = SPAN - 1
_OF_PROTOCOL = f"event: {PROTOCOL}|".encode()


class Subscription(NamedTuple):
    channels: Collection[str]
    namespaces: Sequence[Sequence[str]] = ()
    depth: int | None = None
    since: int | None = None
    also: Sequence[Subscription] = ()
    """Others that share its stream."""

    @property
    def only_watches(self) -> bool:
        """Whether it asks for no more than how runs start, pause and end."""
        return all({*each.channels} <= {"lifecycle", "input"} for each in (self, *self.also))

    def takes(self, channel: str, namespace: Sequence[str]) -> bool:
        if any(each.takes(channel, namespace) for each in self.also):
            return True
        if channel not in self.channels and channel.partition(":")[0] not in self.channels:
            return False
        return not self.namespaces or any(self._is_under(prefix, namespace) for prefix in self.namespaces)

    def _is_under(self, prefix: Sequence[str], namespace: Sequence[str]) -> bool:
        """A part without a task's id stands for every task of that node."""
        below = len(namespace) - len(prefix)
        if below < 0 or (self.depth is not None and below > self.depth):
            return False
        return all(
            part in (ours, ours.partition(":")[0]) for part, ours in zip(prefix, namespace, strict=False)
        )


class ThreadStream:
    """One client's stream of one thread. It asks again for each run whether the caller may read it."""

    def __init__(self, service: Service, caller: Caller, thread_id: str) -> None:
        self._service, self._caller, self._thread_id = service, caller, thread_id
        self._ledger = service.site.ledger
        self._thread: ServedThread | None = None
        self._latest = NO_THREAD
        self._unfinished: int | None = None

    async def open(self, *, may_be_new: bool) -> None:
        """Call this before the response begins: a run that starts afterwards is then not missed."""
        scope = await self._caller.scope("threads", "read", {"thread_id": self._thread_id})
        thread = self._thread = await self._service.threads.lookup(self._thread_id)
        if not self._service.threads.is_in(scope, thread) if thread else not may_be_new:
            raise no_thread(self._thread_id)
        if thread is not None:
            self._latest = await self._read_latest()
            self._unfinished = await self._ledger.aread(turns.first_unfinished, self._thread_id)

    async def _read_latest(self) -> int:
        return (await self._ledger.aread(turns.latest, [self._thread_id])).get(self._thread_id, NO_THREAD)

    def _first_turn(self, since: int | None, *, with_latest: bool) -> int:
        if since is not None and (number := (since + 1) // SPAN) <= self._latest + 1:
            return max(number, 1)
        return max(min(self._latest + (not with_latest), self._unfinished or SPAN), 1)

    async def _turns(self, number: int) -> AsyncGenerator[tuple[Turn, ServedRun | None], None]:
        """They end when the thread is deleted or the caller may no longer read it."""
        threads, latest = self._service.threads, self._latest
        while True:
            if number > latest:
                await self._service.following.arrival(self._thread_id, latest)
                latest = await self._read_latest()
            before, thread = self._thread, await threads.lookup(self._thread_id)
            if before is not None and (thread is None or thread.created_at != before.created_at):
                return
            if thread is None:
                latest = NO_THREAD
                continue
            try:
                self._thread = await threads.get(self._caller, self._thread_id)
            except HTTPException:
                return
            if number <= latest:
                if (turn := await self._ledger.aread(turns.get, self._thread_id, number)) is not None:
                    yield turn, await self._ledger.aread(runs.get, turn.run_id)
                number += 1
                if number > latest:
                    latest = await self._read_latest()

    async def _frames(
        self, row: ServedRun | None, after: int, render: Callable[[list[bytes]], bytes]
    ) -> AsyncGenerator[bytes, None]:
        if row is not None and after < _CLOSING:
            handle = self._service.runs.handle(row)
            async with aclosing(self._service.following.events(handle, str(max(after, 0)), render)) as parts:
                async for part in parts:
                    yield part

    async def _state(self, checkpoint_id: str | None) -> StateSnapshot | None:
        threads = self._service.threads
        if (thread := await threads.lookup(self._thread_id)) is None or threads.assistant(thread) is None:
            return None
        state = await threads.state(thread, {})
        if checkpoint_id not in (None, state.config["configurable"].get("checkpoint_id")):
            with suppress(CheckpointNotFoundError):  # It has been pruned.
                state = await threads.state(thread, {"checkpoint_id": checkpoint_id})
        return None if state.created_at is None else state

    async def protocol(self, wanted: Subscription) -> AsyncGenerator[bytes, None]:
        """Frames of the agent streaming protocol. Without `since` they begin with the current run."""
        first = self._first_turn(wanted.since, with_latest=True)
        since = wanted.since if wanted.since is not None and wanted.since < (first + 1) * SPAN else -1
        if self._latest == 0 and (state := await self._state(None)) is not None and state.next:
            out = _Events(wanted, Turn(self._thread_id, 0, "stored"), since)  # A program paused it.
            yield out.closing(
                None, msgspec.json.decode(encode(state.interrupts)), {"event": "interrupted"}, 0
            )
        async with aclosing(self._turns(first)) as coming:
            async for turn, row in coming:
                if wanted.since is None and self._is_stale(wanted, turn, row):
                    continue
                # If it was stopped before this stream began, its half of a reply is in no state.
                was_stopped = wanted.since is None and row is not None and row.status == "interrupted"
                out = _Events(wanted, turn, since, muted="messages" if was_stopped else None)
                yield out.opening(row)
                async with aclosing(self._frames(row, since - turn.number * SPAN, out.render)) as parts:
                    async for part in parts:
                        yield part
                yield await self._closing(out, turn)
                if wanted.only_watches and not turn.heard:
                    await self._ledger.awrite(turns.hear, turn)

    def _is_stale(self, wanted: Subscription, turn: Turn, row: ServedRun | None) -> bool:
        """A client that only watches takes the first end that it hears for that of the run it then starts."""
        had_ended = turn.number <= self._latest and turn.number < (self._unfinished or SPAN)
        if not had_ended or not wanted.only_watches:
            return False
        if row is None or (row.place == 0 and self._outcome(row).interrupts):
            return row is None
        order = Order.stored(self._service.site, row.place, row.graph_id, row.body)
        return bool(turn.heard) or order is None or PROTOCOL not in order.modes

    def _outcome(self, row: ServedRun | None) -> Outcome:
        is_kept = row is not None and not row.place and row.body
        return Outcome.load(self._service.site.envelope.unwrap(row.body)) if row and is_kept else Outcome()

    async def _closing(self, out: _Events, turn: Turn) -> bytes:
        row = await self._ledger.aread(runs.get, turn.run_id)
        outcome, state = self._outcome(row), None
        questions = msgspec.json.decode(outcome.interrupts or b"[]")
        ending: dict[str, Any] = {"event": "completed"}
        if outcome.error is not None:
            ending = {"event": "failed", "error": error_text(outcome.error)}
        elif row is None or row.status != "success" or outcome.is_paused:
            ending = {"event": "interrupted"}
        if row is not None and outcome.checkpoint_id and out.lacks_state:
            state = await self._state(outcome.checkpoint_id)
        return out.closing(state, questions, ending, time.time() if row is None else row.updated_at)

    async def plain(
        self, modes: Collection[str], since: int | None, view: Callable[[StateSnapshot], object]
    ) -> AsyncGenerator[bytes, None]:
        """The runs' own events, their starts and ends, or the state after each, as `modes` ask."""
        first = self._first_turn(since, with_latest=False)
        since = since if since is not None and since < (first + 1) * SPAN else -1
        async with aclosing(self._turns(first)) as coming:
            async for turn, row in coming:
                base, names = turn.number * SPAN, {"run_id": turn.run_id, "thread_id": turn.thread_id}
                frame = partial(_plain_frame, base, since)
                if "lifecycle" in modes and "run_modes" not in modes:
                    yield frame(0, b"metadata", {**names, "attempt": 1})
                    if row is not None and row.answers:
                        yield frame(1, b"interrupts", {**names, "answered": row.answers.split()})
                render = partial(_renumbered, base) if "run_modes" in modes else lambda _: b""
                async with aclosing(self._frames(row, since - base, render)) as parts:
                    async for part in parts:
                        yield part
                if "state_update" in modes:
                    outcome = self._outcome(await self._ledger.aread(runs.get, turn.run_id))
                    if (state := await self._state(outcome.checkpoint_id)) is not None:
                        yield frame(_CLOSING, b"state_update", view(state))
                if "lifecycle" in modes or "run_modes" in modes:
                    yield frame(_LAST, b"metadata", {**names, "status": "run_done"})


def _plain_frame(base: int, since: int, id: int, name: bytes, data: object) -> bytes:
    return b"event: %b\ndata: %b\nid: %d\n\n" % (name, encode(data), base + id) if base + id > since else b""


def _renumbered(base: int, frames: list[bytes]) -> bytes:
    def renumber(frame: bytes) -> bytes:
        head, has_id, id = frame.rpartition(b"\nid: ")
        return b"%b\nid: %d\n\n" % (head, base + int(id)) if has_id else frame

    return in_modes((), [*map(renumber, frames)])


class _Events:
    """One run's events, as one subscription gets them."""

    def __init__(self, wanted: Subscription, turn: Turn, since: int, muted: str | None = None) -> None:
        self._muted = muted
        self._wanted, self._base, self._since = wanted, turn.number * SPAN, since
        self._prefix = f"synth:{turn.run_id}:".encode()  # The JavaScript client reads the run's id from this.
        self._taken: dict[bytes, bool] = {}
        self.lacks_state = wanted.takes("values", ())
        """Whether it has missed the state: the run has no events of the protocol, or some were lost."""

    def _frame(self, id: int, event: bytes) -> bytes:
        if (seq := self._base + id) <= self._since:
            return b""
        head = b'{"type":"event","seq":%d,"event_id":"%b%d",' % (seq, self._prefix, id)
        return b"event: message\ndata: %b%b\nid: %d\n\n" % (head, event[1:], seq)

    def _own(self, id: int, method: str, data: object, at: float) -> bytes:
        root: Namespace = ()
        return (
            self._frame(id, body(method, root, data, at))
            if self._wanted.takes(method.partition(".")[0], root)
            else b""
        )

    def opening(self, row: ServedRun | None) -> bytes:
        at = time.time() if row is None else row.created_at
        running = {"event": "running", **({"graph_name": row.graph_id} if row else {})}
        frames = self._own(0, "lifecycle", running, at)
        if row is not None and row.answers:
            frames += self._own(1, "input.answered", {"interrupt_ids": row.answers.split()}, at)
        return frames

    def render(self, frames: list[bytes]) -> bytes:
        parts = []
        for frame in frames:
            if not frame.startswith(_OF_PROTOCOL):
                if frame.startswith(b"event: gap\n"):
                    self.lacks_state = self._wanted.takes("values", ())
                continue
            route = frame[len(_OF_PROTOCOL) : (end := frame.index(b"\n"))]
            if (taken := self._taken.get(route)) is None:
                channel, *namespace = msgspec.json.decode(route)
                taken = self._taken[route] = channel != self._muted and self._wanted.takes(channel, namespace)
            if taken:
                event, _, id = frame[end + len(b"\ndata: ") :].rpartition(b"\nid: ")
                parts.append(self._frame(int(id), event))
                self.lacks_state = self.lacks_state and route != b'["values"]'
        return b"".join(parts)

    def closing(
        self, state: StateSnapshot | None, questions: list[dict[str, Any]], ending: dict[str, Any], at: float
    ) -> bytes:
        parts = []
        if state is not None:
            checkpoint = envelope_of(state.config, state.parent_config, state.metadata)
            parts += [
                self._own(_CLOSING, "checkpoints", checkpoint, at),
                self._own(_CLOSING + 1, "values", state.values, at),
            ]
        for id, question in enumerate(questions, _CLOSING + 2):
            # The protocol calls it `payload`, and the Python client reads `value`.
            asked = {"interrupt_id": question["id"], "payload": question["value"], "value": question["value"]}
            parts.append(self._own(id, "input.requested", asked, at))
        return b"".join([*parts, self._own(_LAST, "lifecycle", ending, at)])
