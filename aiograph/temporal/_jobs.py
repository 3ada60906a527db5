"""A job as its caller sees it: a row in the mailbox, and a workflow that has a worker see to that row."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError
from temporalio.exceptions import CancelledError, TerminatedError
from temporalio.service import RPCError, RPCStatusCode

from aiograph import _temporal
from aiograph._temporal import Connection, TemporalAway, reaching
from aiograph._waits import all_ended
from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._records import new_id
from aiograph.errors import StorageError
from aiograph.temporal._errors import Failure, RemoteError, RunCancelledError
from aiograph.temporal._mailbox import Mailbox

_KEEP_SECONDS = 86_400.0
_GOES_ON = WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.COMPLETED
"""A reset terminates a workflow, and starts another under the same id."""
_SOONEST, _LATEST = 0.01, 0.25
"""The seconds between two looks into the mailbox, which grow while nothing comes."""
_PARTING_SECONDS = 2.0
"""How long stopping a job waits for Temporal. The mailbox is enough, and a run holds its thread meanwhile."""


class Jobs:
    """The jobs of one graph."""

    def __init__(self, graph: str, mailbox: Mailbox, connection: Connection) -> None:
        self.graph = graph
        self.mailbox = mailbox
        self._connection = connection

    @asynccontextmanager
    async def started(
        self,
        kind: str,
        queue: str,
        body: bytes,
        *,
        thread_id: str | None = None,
        parent: str | None = None,
        keep: bool = False,
    ) -> AsyncIterator[str]:
        """The id of a new job. Unless it is to `keep`, leaving the block stops the job and removes it."""
        ticket = _temporal.Ticket(kind, new_id(), self.graph, self.mailbox.lease)
        client = await self._connection.client()

        async def submit() -> None:
            await asyncio.shield(posting)
            while True:
                try:
                    return await _temporal.start(client, ticket, queue)
                except TemporalAway:
                    if parent is None or not submitting_is_wanted:  # A run under way outlasts an outage.
                        raise
                    await asyncio.sleep(1)

        async def tidy(stop: bool) -> None:
            with suppress(Exception):
                await posting  # Or its row would come after the removal.
            with suppress(Exception):
                await asyncio.wait_for(submitting, _PARTING_SECONDS)
            with suppress(StorageError, ConnectionError):  # A worker's sweep removes what is left.
                if stop:
                    await self.cancel([ticket.id])
                await self.mailbox.remove(ticket.id)

        submitting_is_wanted, completed = True, False
        posting = asyncio.ensure_future(
            self.mailbox.post(ticket.id, client.namespace, body, thread_id, parent)
        )
        submitting = asyncio.ensure_future(submit())
        try:
            await asyncio.shield(submitting)
            yield ticket.id
            completed = True
        finally:
            submitting_is_wanted = False
            if not (keep and completed):
                await all_ended([asyncio.ensure_future(tidy(stop=not completed))])

    async def ended(self, id: str) -> BaseException | None:
        """Wait for the job's workflow, and return why it did not complete."""
        client = await self._connection.client()
        workflow = client.get_workflow_handle(_temporal.workflow_id(id))
        while True:
            try:
                async with reaching(client, None):
                    try:
                        await workflow.result()
                        return None
                    except WorkflowFailureError as failure:
                        if (await workflow.describe()).status not in _GOES_ON:
                            return failure.cause
            except TemporalAway:
                await asyncio.sleep(1)

    async def outcome(self, id: str, trouble: BaseException | None, types: Sequence[Any]) -> Any:
        """The result of a job that has ended, or the `Failure` that it met."""
        standing = await self.mailbox.look(id)
        if standing is not None and standing.outcome is not None:
            return loads(standing.outcome, types)
        if standing is None or standing.cancelled or isinstance(trouble, CancelledError | TerminatedError):
            raise RunCancelledError(
                "The run was cancelled. Its finished steps are kept, and an input of None continues it."
            )
        while trouble is not None and trouble.__cause__ is not None:
            trouble = trouble.__cause__
        raise RemoteError(f"Temporal gave up on the workflow {_temporal.workflow_id(id)}: {trouble}")

    async def chunks(self, id: str, ending: asyncio.Future[Any]) -> AsyncGenerator[bytes, None]:
        """What the job sends, in blocks, until `ending` is done."""
        after, pause = 0, _SOONEST
        while True:
            was_over = ending.done()
            blocks = await self.mailbox.chunks(id, after)
            for number, block in blocks:
                after = number
                yield block
            if was_over and not blocks:
                return
            pause = _SOONEST if blocks else min(pause * 1.5, _LATEST)
            await asyncio.wait([ending], timeout=pause)

    async def cancel(self, ids: Sequence[str]) -> None:
        """Temporal tells a worker of a cancellation only at a heartbeat, so the mailbox carries it."""
        await self.mailbox.cancel(ids)
        deadline, pause = time.monotonic() + self.mailbox.lease, _SOONEST
        while await self.mailbox.any_held(ids) and time.monotonic() < deadline:
            await asyncio.sleep(pause := min(pause * 1.5, _LATEST))
        client = await self._connection.client()
        for id in ids:
            with suppress(ConnectionError):  # It has ended, or will as soon as a worker reads the mailbox.
                async with reaching(client, _PARTING_SECONDS):
                    await client.get_workflow_handle(_temporal.workflow_id(id)).terminate(reason="Cancelled")

    async def sweep(self) -> None:
        """Remove the rows that nobody came for."""
        client = await self._connection.client()
        for id in await self.mailbox.expire(client.namespace, _KEEP_SECONDS):
            try:
                status = (await client.get_workflow_handle(_temporal.workflow_id(id)).describe()).status
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise
                status = None
            if status != WorkflowExecutionStatus.RUNNING:
                await self.mailbox.cancel([id])


def unwrap(outcome: Any) -> Any:
    if isinstance(outcome, Failure):
        raise outcome.rebuild()
    return outcome
