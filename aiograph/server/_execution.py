"""One run in this process, from its turn in the thread's queue to its ending in the ledger.

Invariants:
- Only the wait for its turn and the graph's call are ever cancelled. The ending is always recorded.
- Its log closes after that commit, so a client that has seen the stream end finds the thread free.
- The graph is called with a request key, so a run that is taken over continues and takes no input twice.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import msgspec

from aiograph._facade import GraphCall, with_interrupts
from aiograph._json import encode
from aiograph.cache._owners import owner
from aiograph.checkpoint._upkeep import delete_thread
from aiograph.checkpoint.base import threads_of
from aiograph.errors import GraphDrained, StorageError, UnstorableValueError, is_invalid_resume
from aiograph.runtime import RunControl
from aiograph.server._chunks import Translator
from aiograph.server._factories import RUNNING, Graph
from aiograph.server._langchain_events import with_events
from aiograph.server._ledger import runs
from aiograph.server._ledger.runs import Ending, ServedRun
from aiograph.server._log import EventLog, Pacer
from aiograph.server._orders import Order, Outcome
from aiograph.server._problems import Problem, describe, logger, refusal
from aiograph.server._site import Site
from aiograph.types import Command, RunnableConfig

MAX_CRASHES = 3
"""A run whose process died this often is not started again: it may be the cause."""


class AbandonedRunError(Exception):
    """A run cannot be taken over."""


class Execution:
    def __init__(
        self, site: Site, row: ServedRun, order: Order | None, control: RunControl, pacer: Pacer
    ) -> None:
        loop = asyncio.get_running_loop()
        self.row = row
        self.log = EventLog(row.last_event, site.limits, pacer)
        self.turn = asyncio.Event()
        """Set once it is first in its thread's queue."""
        self.opened: asyncio.Future[None] = loop.create_future()
        """Done once the graph has taken the input, or the run has ended."""
        self.ended = asyncio.Event()
        self.outcome: Outcome | None = None
        """It stays `None` if the run passes to another process."""
        self.status = ""
        self.is_ending = False
        """Whether the rest of its events are on their way to the ledger."""
        self.watched = bool(row.watched)
        self.cancel = row.cancel
        self._site = site
        self._assistant = site.assistants.by_name[row.graph_id]
        self._order = order
        self._control = control
        self._run: GraphCall | None = None
        self._repeating = bool(row.drained)
        self._cancellable: asyncio.Task[Any] | None = None
        self._handing_back = False
        if row.status == "running":
            self.turn.set()

    def stop(self, action: str) -> None:
        """Cancel the run for good, by "interrupt" or "rollback"."""
        if self.cancel != "rollback":
            self.cancel = action
        self._abort()

    def hand_back(self) -> None:
        """Cancel the current step, and leave the run to another process."""
        self._handing_back = True
        self._abort()

    def _abort(self) -> None:
        task, self._cancellable = self._cancellable, None
        if task is not None:
            task.cancel()

    def output(self) -> Any:
        """The result of a run that has succeeded."""
        assert self._run is not None
        return with_interrupts(self._run.output(), [*self._run.interrupts])

    @property
    def webhook(self) -> str | None:
        return None if self._order is None else self._order.webhook

    @property
    def _took_input(self) -> bool:
        return self._run is not None and self._run.took_input

    def _step_started(self) -> None:
        self._repeating = False
        if self._took_input:
            self.open()

    def open(self) -> None:
        if not self.opened.done():
            self.opened.set_result(None)

    async def perform(self) -> None:
        try:
            error = await self._attempt()
            ending, outcome = await self._conclude(error, self._run)
            if await self._record(ending, outcome) and ending.status != "pending":
                self.status, self.outcome = ending.status or "interrupted", outcome
                if self._order is not None and self._order.discard:
                    await delete_thread(threads_of(self._site.saver), self.row.thread_id)
        finally:
            self.open()
            self.log.close()
            self.ended.set()

    async def _attempt(self) -> BaseException | None:
        if self.cancel or self._handing_back:
            return asyncio.CancelledError()
        self._cancellable = task = asyncio.current_task()
        assert task is not None
        try:
            await self._call()
        except asyncio.CancelledError as cancelled:
            if self._cancellable is not None:  # The loop is closing. The next worker finds the run.
                raise
            task.uncancel()
            return cancelled
        except BaseException as error:
            return error
        finally:
            self._cancellable = None
        return None

    async def _call(self) -> None:
        row, log = self.row, self.log
        if row.last_event == 0:
            names = {"run_id": row.run_id, "thread_id": row.thread_id, "attempt": 1}
            log.append(b"metadata", encode(names))
        if row.status == "pending":
            await self.turn.wait()
            await self._site.ledger.write_with_others(runs.begin, row.run_id)
        order = self._order = self._order or await self._recall()
        config = order.config_for(row, self._assistant)
        owner.set(order.identity or row.owner)
        building = self._site.graph(self._assistant, RUNNING, lambda: config, order.options.get("context"))
        async with building as graph:
            if self._assistant.factory is not None:
                order.fit(graph)
            if "events" in order.modes:
                await with_events(partial(self._stream, graph, order), config, log)
            else:
                await self._stream(graph, order, config)

    async def _stream(self, graph: Graph, order: Order, config: RunnableConfig) -> None:
        row, log = self.row, self.log
        options: dict[str, Any] = {
            **order.options,
            "control": self._control,
            "request_key": row.request_key or row.run_id,
            "on_busy": "wait",
        }
        translator = Translator(log, order, self._site.expose_errors)
        run = self._run = GraphCall(graph, config, options, wakes=order.wakes, on_step=self._step_started)
        chunks = translator.stream(run, order.input)
        async with aclosing(chunks):
            async for chunk in chunks:
                if not self._repeating:  # That would be the state it continues from, which its clients have.
                    translator.add(chunk)
                if log.overflows:
                    await log.trim()
        translator.flush()

    async def _recall(self) -> Order:
        """The order of a run that another process accepted."""
        row = self.row
        if row.crashes >= MAX_CRASHES:
            raise AbandonedRunError(f"Its process died {row.crashes} times, so it is not started again.")
        if not row.body:
            raise AbandonedRunError("Its process ended, and its input or context could not be stored.")
        order = Order.load(self._site.envelope.unwrap(row.body), self._assistant)
        if order.checkpoint and await self._made_the_head():  # It has made its fork.
            order.checkpoint = {}
        return order

    async def _conclude(self, error: BaseException | None, run: GraphCall | None) -> tuple[Ending, Outcome]:
        row, outcome = self.row, Outcome()
        ending = Ending(row.run_id, row.thread_id, row.worker, "success")
        stopped = isinstance(error, asyncio.CancelledError | GraphDrained)
        if stopped and not self.cancel:
            drained = isinstance(error, GraphDrained) or self._repeating
            skip = run is not None and not drained  # The cancelled step runs again, so tell of a gap.
            return ending._replace(status="pending", drained=int(drained), last_event=int(skip)), outcome
        if self.cancel == "rollback":
            await self._roll_back()
            return ending._replace(status=""), outcome
        if run is not None:
            outcome.checkpoint_id = run.checkpoint_id
        if self._order is not None:
            with suppress(UnstorableValueError):
                outcome.order = self._order.without_input().dump()
        if stopped:
            ending = ending._replace(status="interrupted")
        elif error is not None:
            ending = ending._replace(status="error")
            self._fail(error, run, outcome)
        elif run is not None:
            outcome.interrupts = encode(run.interrupts) if run.interrupts else None
            outcome.is_paused = run.status == "paused"
        if self._order is not None and self._order.discard:
            if run is not None and outcome.error is None:
                outcome.output = encode(self.output())
            outcome.checkpoint_id = None
        else:
            with suppress(StorageError):  # Then the next request for the thread finds it out.
                info = (await self._site.stored_threads.get([row.thread_id])).get(row.thread_id)
                if info is not None and info.status != "running":
                    ending = ending._replace(stored_at=info.created_at)
        if await self._has_written():
            metadata = msgspec.json.decode(self._site.envelope.unwrap(row.metadata))
            assistant_id = metadata.get("assistant_id", self._assistant.id)
            ending = ending._replace(graph_id=row.graph_id, assistant_id=str(assistant_id))
        return ending, outcome

    async def _has_written(self) -> bool:
        """Whether the thread holds anything of this run, from this process or from one that had it before."""
        if self._run is not None and self._run.stored_input:
            return True
        if self.row.last_event:
            with suppress(StorageError):
                return await self._made_the_head()
        return bool(self.row.last_event)

    async def _made_the_head(self) -> bool:
        head = await self._site.saver.aget_tuple({"configurable": {"thread_id": self.row.thread_id}})
        return head is not None and head.metadata.get("run_id") == self.row.run_id

    def _fail(self, error: BaseException, run: GraphCall | None, outcome: Outcome) -> None:
        problem = None if self._took_input or run is None else refusal(error, self._field())
        if isinstance(error, Problem) and run is None:  # The graph that a factory built cannot take it.
            problem = error
        in_router = run is not None and run.plan.entry.routers and run.stored_input
        if in_router and problem and problem.status_code == 422 and type(error).__name__ != "ValidationError":
            problem = None  # A router from START is the program's code, like a node.
        expose = self._site.expose_errors or problem is not None or isinstance(error, AbandonedRunError)
        outcome.error = describe(error, expose=expose)
        self.log.append(b"error", encode(outcome.error))
        if problem is not None:
            outcome.refusal = problem.status_code, problem.detail
        elif not is_invalid_resume(error):
            logger.error("Run %s on thread %r failed.", self.row.run_id, self.row.thread_id, exc_info=error)

    def _field(self) -> str:
        return "command" if self._order is not None and isinstance(self._order.input, Command) else "input"

    async def _roll_back(self) -> None:
        saver, row = self._site.saver, self.row
        if not self.turn.is_set() and row.last_event <= 1:
            return  # It never ran, and the run before it may still hold the thread.
        try:
            with suppress(ValueError):  # It had stored nothing.
                await saver.arollback_run(row.thread_id, row.run_id)
        except Exception:
            logger.exception(
                "Run %s on thread %r was stopped but not rolled back.", row.run_id, row.thread_id
            )

    async def _record(self, ending: Ending, outcome: Outcome) -> bool:
        """Whether the ending stands. It does not if this process stalled and another has taken the run."""
        site, log, self.is_ending = self._site, self.log, True
        ending = ending._replace(
            outcome=site.envelope.wrap(outcome.dump()),
            block=log.unstored(ending.run_id, site.envelope),
            last_event=log.last_id + ending.last_event,
            expires_at=time.time() + site.limits.keep_seconds,
        )
        while True:
            try:
                return await site.ledger.write_with_others(runs.end, ending)
            except StorageError as error:
                logger.error("The end of run %s cannot be stored yet: %s", ending.run_id, error)
                if self._handing_back:
                    return False
                await asyncio.sleep(1)
