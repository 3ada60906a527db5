"""Following a run to its end: in memory if it executes here, and otherwise through the ledger."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Collection

import msgspec

from aiograph._facade import plan_of, select, with_interrupts
from aiograph._json import encode
from aiograph.server._chunks import mode_of
from aiograph.server._ledger import runs
from aiograph.server._ledger.runs import ServedRun
from aiograph.server._log import Cursor, EventLog, frames_of, name_of
from aiograph.server._orders import Outcome
from aiograph.server._protocol import PROTOCOL
from aiograph.server._runs import RunHandle
from aiograph.server._site import Site
from aiograph.server._threads import Threads
from aiograph.server._worker import POLL_SECONDS, Worker

Render = Callable[[list[bytes]], bytes]
"""Makes what one client gets of some frames."""
_OF_PROTOCOL = f"event: {PROTOCOL}|".encode()
_EXPIRED = b'event: gap\ndata: {"reason":"expired"}\n\n'
_UNKNOWN_ID = b'event: gap\ndata: {"reason":"unknown_id"}\n\n'


class ShuttingDownError(Exception):
    """This process will not see the run end. Its client has to reconnect."""


class Following:
    def __init__(self, site: Site, threads: Threads, worker: Worker) -> None:
        self._threads = threads
        self._site = site
        self._worker = worker
        self.closing = False

    async def events(
        self,
        handle: RunHandle,
        last_event_id: str | None,
        render: Render,
        *,
        mark_end: bool = False,
    ) -> AsyncGenerator[bytes, None]:
        """The frames after `last_event_id`, with a `gap` event wherever some are missing."""
        cursor, execution, run_id = handle.cursor, handle.execution, handle.row.run_id
        if last_event_id not in (None, "", "-", "-1"):
            assert last_event_id is not None
            valid = last_event_id.isascii() and last_event_id.isdigit() and len(last_event_id) < 18
            cursor.last_id = int(last_event_id) if valid else 0
            if not valid:
                yield render([_UNKNOWN_ID])
        while True:
            if execution is not None:
                log = execution.log
                log.attach(cursor)
                try:
                    if cursor.last_id > log.last_id:
                        cursor.last_id = 0
                        yield render([_UNKNOWN_ID])
                    if cursor.last_id + 1 < log.first_id and execution.row.last_event:
                        yield (await self._stored(run_id, cursor, render, log))[1]
                    while cursor.last_id < log.last_id or not log.closed:
                        if cursor.last_id >= log.last_id:
                            cursor.waiter = waiter = asyncio.get_running_loop().create_future()
                            await waiter
                            continue
                        gap = render([_EXPIRED]) if cursor.last_id + 1 < log.first_id else b""
                        yield gap + render(log.take(cursor))
                finally:
                    log.detach(cursor)
                if status := execution.status:
                    break
            row, frames = await self._stored(run_id, cursor, render)
            yield frames
            if row is None or not row.place:
                status = "interrupted" if row is None else row.status
                if row is not None and cursor.last_id != row.last_event:
                    yield render([_EXPIRED if cursor.last_id < row.last_event else _UNKNOWN_ID])
                break
            if not row.watched and row.place > 0:
                await self._site.ledger.awrite(runs.watch, run_id)
            await self._pause()
            execution = self._worker.find(run_id)
        if mark_end:
            yield b"event: end\ndata: %b\n\n" % encode({"status": status})

    async def _stored(
        self, run_id: str, cursor: Cursor, render: Render, log: EventLog | None = None
    ) -> tuple[ServedRun | None, bytes]:
        """The run's row, and its stored frames after `cursor`, up to where `log` takes over."""
        ledger, parts = self._site.ledger, []
        row, blocks = await ledger.aread(runs.with_events, run_id, cursor.last_id)
        for block in blocks:
            if log is not None and block.last_id >= log.first_id:
                break
            frames, wanted = frames_of(block, self._site.envelope), block.last_id - cursor.last_id
            parts.append(render([_EXPIRED] * (wanted > len(frames)) + frames[-wanted:]))
            cursor.last_id = block.last_id
        return row, b"".join(parts)

    async def arrival(self, thread_id: str, latest: int) -> None:
        """Wait until the thread may have a turn after `latest`, or may be gone."""
        if self.closing:
            raise ShuttingDownError
        await self._worker.arrivals.wait(thread_id, latest)

    def close(self) -> None:
        self.closing = True
        self._worker.arrivals.wake_all()

    async def _pause(self) -> None:
        if self.closing:
            raise ShuttingDownError
        await asyncio.sleep(POLL_SECONDS)

    async def end(self, handle: RunHandle) -> Outcome:
        """Wait until the run has finished."""
        execution, ledger = handle.execution, self._site.ledger
        while True:
            if execution is not None:
                await execution.ended.wait()
                if execution.outcome is not None:
                    return execution.outcome
            row = await ledger.aread(runs.get, handle.row.run_id)
            if row is None or not row.place:
                return Outcome.load(self._site.envelope.unwrap(row.body)) if row and row.body else Outcome()
            await self._pause()
            execution = self._worker.find(row.run_id)

    async def result(self, handle: RunHandle) -> AsyncGenerator[bytes, None]:
        """The run's result as JSON, once it has one."""
        outcome, row = await self.end(handle), handle.row
        if outcome.error is not None:
            yield encode({"__error__": outcome.error})
        elif outcome.output is not None:
            yield outcome.output
        elif handle.execution is not None and handle.execution.status == "success":
            yield encode(handle.execution.output())
        else:
            yield encode(await self._read_result(row, outcome))

    async def _read_result(self, row: ServedRun, outcome: Outcome) -> object:
        thread = await self._threads.lookup(row.thread_id)
        if thread is None or self._site.assistants.get(row.graph_id) is None:
            return None
        async with self._threads.graph(thread._replace(graph_id=row.graph_id)) as graph:
            state = await graph.aget_state({"thread_id": row.thread_id})
            if outcome.checkpoint_id not in (None, state.config["configurable"].get("checkpoint_id")):
                state = await graph.aget_state(
                    {"thread_id": row.thread_id, "checkpoint_id": outcome.checkpoint_id}
                )
        plan, values = plan_of(graph), state.values
        if not isinstance(plan.stream_keys, str):
            values = select(values, plan.output_keys)
        return with_interrupts(values, msgspec.json.decode(outcome.interrupts or b"[]"))


def in_modes(modes: Collection[str], frames: list[bytes]) -> bytes:
    """The frames of these stream modes, or of all."""
    if modes:
        return b"".join([frame for frame in frames if mode_of(name_of(frame)) in (None, *modes)])
    if _OF_PROTOCOL not in (joined := b"".join(frames)):
        return joined
    return b"".join([frame for frame in frames if not frame.startswith(_OF_PROTOCOL)])
