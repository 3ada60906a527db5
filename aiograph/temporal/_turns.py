"""A worker's turn at a job of the mailbox, from taking it to its outcome.

Invariants:
- An exception from the graph is the job's outcome. Only trouble with the worker goes to Temporal, to retry.
- A turn that ends without an outcome and is not given back counts as a crash, and crashes are limited.
"""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from datetime import timedelta
from typing import Any

from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from aiograph._facade import dispatcher, plan_of, thread_of
from aiograph._temporal import Ticket, logger
from aiograph._waits import all_ended
from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.checkpoint.backend import UnavailableError
from aiograph.errors import ClaimLostError, GraphDrained
from aiograph.runtime import RunControl
from aiograph.temporal._batches import Catalog, Dispatcher, execute_batch
from aiograph.temporal._calls import Graph, make_call, types_of
from aiograph.temporal._errors import Failure, RemoteError
from aiograph.temporal._jobs import Jobs
from aiograph.temporal._mailbox import Turn
from aiograph.temporal._waking import Waker

MAX_CRASHES = 5
"""A job whose worker died this often is not started again: it may be the cause."""


def try_again(reason: str, seconds: float = 0.01) -> ApplicationError:
    """Has Temporal offer the job anew, and is no cause for alarm."""
    return ApplicationError(
        reason, next_retry_delay=timedelta(seconds=seconds), category=ApplicationErrorCategory.BENIGN
    )


class Turns:
    """The turns that one worker has at the jobs of one graph."""

    def __init__(self, graph: Graph, jobs: Jobs, catalog: Catalog, control: RunControl, waker: Waker) -> None:
        self.jobs, self.waker = jobs, waker
        self._graph = graph
        self._catalog = catalog
        self._control = control
        self._types = types_of(plan_of(graph))
        self._live: dict[tuple[str, int], asyncio.Task[bytes]] = {}

    async def stop_unwanted(self) -> None:
        """Cancel the turns at jobs that were cancelled, or that another worker has taken."""
        if turns := [*self._live]:
            for turn in set(turns) - await self.jobs.mailbox.wanted([id for id, _ in turns]):
                if (work := self._live.pop(turn, None)) is not None:
                    work.cancel()

    async def dispatch_for(self, run_id: str, *, again: bool) -> None:
        """From here on in this context, nodes with a task queue are sent there."""
        if again and self._catalog.queues:
            await self.jobs.mailbox.drop_batches(run_id)
        dispatcher.set(Dispatcher(self.jobs, self._catalog, run_id))

    async def take(self, ticket: Ticket) -> None:
        mailbox = self.jobs.mailbox
        if (turn := await mailbox.take(ticket.id)) is None:
            raise ApplicationError(
                f"The job is not in its worker's database, {mailbox.name}. Give all of them the same one.",
                non_retryable=True,
            )
        if turn.body is None:
            return
        key = turn.id, turn.number
        work = self._live[key] = asyncio.create_task(_outcome(self._work(ticket.kind, turn, turn.body)))
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError:  # By Temporal, or by a shutdown that could wait no longer.
            work.cancel()
            await all_ended([work])
            await mailbox.give_back(turn)
            raise
        finally:
            self._live.pop(key, None)
        if work.cancelled():
            await mailbox.give_back(turn)
            if await mailbox.wanted([turn.id]):  # A late attempt has taken it, which Temporal will cancel.
                raise try_again("Another attempt has taken the job.")
        elif isinstance(work.exception(), GraphDrained):
            await mailbox.give_back(turn)
            raise try_again("Its worker is shutting down.")
        else:
            await mailbox.finish(turn, work.result())

    async def _work(self, kind: str, turn: Turn, body: bytes) -> Any:
        if turn.crashes >= MAX_CRASHES:
            raise RemoteError(
                f"{turn.crashes} workers died, stalled or lost their database on this {kind}, so it is not "
                "started again. Look for a node that ends its process or blocks the event loop for the "
                "saver's whole lease. An input of None continues the thread."
            )
        order = loads(body, self._types)
        if kind == "batch":
            return await execute_batch(self._graph, self._catalog, order)
        await self.dispatch_for(turn.id, again=turn.number > 1)
        try:
            result, asked = await make_call(self._graph, order, self.jobs.mailbox, turn, self._control)
        except Exception as error:
            if order.wakes is not None and not isinstance(error, GraphDrained):  # No caller will see it.
                logger.exception("Thread %r was due, and continuing it failed.", thread_of(order.config))
            raise
        await self.waker.note(order, asked)
        return result


async def _outcome(work: Coroutine[Any, Any, Any]) -> bytes:
    try:
        return dumps(await work, "The result")
    except (asyncio.CancelledError, GraphDrained, UnavailableError, ClaimLostError):
        raise
    except BaseException as error:
        return dumps(Failure.of(error))
