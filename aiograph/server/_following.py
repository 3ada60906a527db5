"""Following a run to its end: in memory if it executes here, and otherwise through the ledger."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Collection

import msgspec

from aiograph._facade import plan_of, select, with_interrupts
from aiograph._json import encode
from aiograph.server._chunks import mode_of
from aiograph.server._ledger import runs
from aiograph.server._ledger.runs import ServedRun
from aiograph.server._log import Cursor, EventLog, frames_of, name_of
from aiograph.server._orders import Outcome
from aiograph.server._runs import RunHandle
from aiograph.server._site import Site
from aiograph.server._worker import POLL_SECONDS, Worker

_EXPIRED = b'event: gap\ndata: {"reason":"expired"}\n\n'
_UNKNOWN_ID = b'event: gap\ndata: {"reason":"unknown_id"}\n\n'


class ShuttingDownError(Exception):
    """This process will not see the run end. Its client has to reconnect."""


class Following:
    def __init__(self, site: Site, worker: Worker) -> None:
        self._site = site
        self._worker = worker
        self.closing = False

    async def events(
        self,
        handle: RunHandle,
        last_event_id: str | None,
        modes: Collection[str] = (),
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
                yield _UNKNOWN_ID
        while True:
            if execution is not None:
                log = execution.log
                log.attach(cursor)
                try:
                    if cursor.last_id > log.last_id:
                        cursor.last_id = 0
                        yield _UNKNOWN_ID
                    if cursor.last_id + 1 < log.first_id and execution.row.last_event:
                        yield (await self._stored(run_id, cursor, modes, log))[1]
                    while cursor.last_id < log.last_id or not log.closed:
                        if cursor.last_id >= log.last_id:
                            cursor.waiter = waiter = asyncio.get_running_loop().create_future()
                            await waiter
                            continue
                        gap = _EXPIRED if cursor.last_id + 1 < log.first_id else b""
                        yield gap + _joined(log.take(cursor), modes)
                finally:
                    log.detach(cursor)
                if status := execution.status:
                    break
            row, frames = await self._stored(run_id, cursor, modes)
            yield frames
            if row is None or not row.place:
                status = "interrupted" if row is None else row.status
                if row is not None and cursor.last_id != row.last_event:
                    yield _EXPIRED if cursor.last_id < row.last_event else _UNKNOWN_ID
                break
            if not row.watched:
                await self._site.ledger.awrite(runs.watch, run_id)
            await self._pause()
            execution = self._worker.find(run_id)
        if mark_end:
            yield b"event: end\ndata: %b\n\n" % encode({"status": status})

    async def _stored(
        self, run_id: str, cursor: Cursor, modes: Collection[str], log: EventLog | None = None
    ) -> tuple[ServedRun | None, bytes]:
        """The run's row, and its stored frames after `cursor`, up to where `log` takes over."""
        ledger, parts = self._site.ledger, []
        row, blocks = await ledger.aread(runs.with_events, run_id, cursor.last_id)
        for block in blocks:
            if log is not None and block.last_id >= log.first_id:
                break
            frames, wanted = frames_of(block, self._site.envelope), block.last_id - cursor.last_id
            parts += [_EXPIRED if wanted > len(frames) else b"", _joined(frames[-wanted:], modes)]
            cursor.last_id = block.last_id
        return row, b"".join(parts)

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
        if (assistant := self._site.assistants.get(row.graph_id)) is None:
            return None
        graph = assistant.graph
        state = await graph.aget_state({"thread_id": row.thread_id})
        if outcome.checkpoint_id not in (None, state.config["configurable"].get("checkpoint_id")):
            state = await graph.aget_state(
                {"thread_id": row.thread_id, "checkpoint_id": outcome.checkpoint_id}
            )
        plan, values = plan_of(graph), state.values
        if not isinstance(plan.stream_keys, str):
            values = select(values, plan.output_keys)
        return with_interrupts(values, msgspec.json.decode(outcome.interrupts or b"[]"))


def _joined(frames: list[bytes], modes: Collection[str]) -> bytes:
    if modes:
        frames = [frame for frame in frames if mode_of(name_of(frame)) in (None, *modes)]
    return b"".join(frames)
