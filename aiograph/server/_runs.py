"""Starting, finding and cancelling runs, wherever they execute."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from hashlib import blake2b
from typing import Any, Literal, TypeAlias
from uuid import NAMESPACE_URL, uuid5

from aiograph._facade import is_by_id, is_for_a_person
from aiograph._json import encode
from aiograph.checkpoint._records import new_id
from aiograph.checkpoint.base import threads_of
from aiograph.errors import UnstorableValueError
from aiograph.server._access import Caller
from aiograph.server._execution import Execution
from aiograph.server._ledger import admission, runs
from aiograph.server._ledger.admission import Admission, Application
from aiograph.server._ledger.runs import ServedRun
from aiograph.server._ledger.threads import ServedThread
from aiograph.server._log import Cursor
from aiograph.server._orders import Order, Outcome
from aiograph.server._problems import Problem, check_id, describe, no_run, no_thread, refusal
from aiograph.server._site import Assistant, Site
from aiograph.server._threads import Threads
from aiograph.server._worker import Worker
from aiograph.types import Command

Strategy: TypeAlias = Literal["enqueue", "reject", "interrupt", "rollback"]

_OPENING_SECONDS = 5.0
"""How long a response is held back, so that input which the graph refuses can still get a 4xx."""


@dataclass(slots=True)
class RunHandle:
    """A run that a request may use."""

    row: ServedRun
    execution: Execution | None
    cursor: Cursor


@dataclass(frozen=True, kw_only=True, slots=True)
class Terms:
    """How a run is to be accepted."""

    caller: Caller
    thread_id: str | None
    create_thread: bool
    strategy: Strategy
    request_key: str | None
    streamed: bool = False
    """Whether the request reads the run's events from the start."""
    background: bool = False
    """Whether the request ends without waiting for the run."""
    must_recover: bool = True
    """Whether to refuse an order that cannot be stored."""
    delay: float = 0.0
    """The seconds until it may enter its thread's queue. Something else has to `release` it then."""
    before_accepting: Callable[[ServedRun], Awaitable[None]] | None = None


class Runs:
    def __init__(self, site: Site, threads: Threads, worker: Worker) -> None:
        self._site = site
        self._ledger = site.ledger
        self._threads = threads
        self._worker = worker
        self._cancelling: set[asyncio.Future[None]] = set()
        self.on_dropped: Callable[[str, str], Awaitable[None]] | None = None
        """Gets the id and the webhook of a delayed run that is cancelled. No worker sees such a run end."""

    async def start(self, assistant: Assistant, order: Order, terms: Terms) -> RunHandle:
        """Accept a run. It is in the ledger when this returns, and goes on whatever the caller does."""
        self._worker.check_room()
        row = self._row(assistant, order.given_by(terms.caller), terms)
        thread = None if terms.thread_id is None else await self._threads.lookup(row.thread_id)
        metadata = await self.permit(assistant, order, terms, thread)
        if assistant.graph is not None:
            order.fit(assistant.graph)
        row = row._replace(
            owner=row.owner if thread is None else thread.owner,
            metadata=self._site.envelope.wrap(encode(order.config.get("metadata", {}))),
        )
        if row.request_key and thread is not None:
            await self._check_key(row)
        if isinstance(order.input, Command) and order.input.resume is not None:
            row, earlier = await self._bind_answer(row, thread, order)
            if earlier is not None:
                return self.handle(earlier)
        try:
            row = row._replace(body=self._site.envelope.wrap(order.dump()))
        except UnstorableValueError as error:
            if terms.must_recover:
                error.add_note("A run that outlives its connection is stored, so that it survives a restart.")
                raise
        new = None
        if terms.thread_id is None or terms.create_thread:
            new = self._threads.new(row.owner, row.thread_id, metadata, row.graph_id, order.discard)
        if terms.delay:
            row = row._replace(place=runs.DELAYED, worker="")
        if terms.before_accepting is not None:
            await terms.before_accepting(row)
        handle = await self._admit(row, order, terms, new)
        if handle.execution is not None and handle.row.status == "running":
            await _opening(handle.execution)
        return handle

    async def permit(
        self, assistant: Assistant, order: Order, terms: Terms, thread: ServedThread | None
    ) -> dict[str, Any]:
        """Raise if the caller may not start this run. Returns the metadata of a thread that it creates."""
        caller, thread_id = terms.caller, terms.thread_id
        made = order.config.get("metadata", {}).get("assistant_id")
        metadata = {} if made is None else {"assistant_id": made}
        value = {} if caller.rules is None else _described(assistant, order, terms)
        scope = await caller.scope("threads", "create_run", value)
        if not self._threads.is_in(scope, thread) if thread else thread_id and not terms.create_thread:
            raise no_thread(thread_id or "")
        if caller.rules is None:
            return metadata
        order.config = {**(value["kwargs"].get("config") or {}), "metadata": value["metadata"]}
        order.options.pop("context", None)
        if (context := value["kwargs"].get("context")) is not None:
            order.options["context"] = context
        if thread is None:
            value = {"thread_id": thread_id, "metadata": {**value["metadata"]}, "if_exists": "do_nothing"}
            if not order.discard:
                await caller.scope("threads", "create", value)
            metadata = {**value["metadata"], **scope.stamp()}
        return metadata

    def _row(self, assistant: Assistant, order: Order, terms: Terms) -> ServedRun:
        key, thread_id, fingerprint = terms.request_key, terms.thread_id, ""
        if key is not None:
            if not 0 < len(key) <= 255 or not key.isprintable():
                raise Problem(422, "Idempotency-Key must be 1 to 255 printable characters.")
            request = encode([assistant.name, order.input, order.checkpoint])
            fingerprint = blake2b(request, digest_size=12).hexdigest()
        if thread_id is None:  # A repeated request has to find the thread that the first one made.
            thread_id = new_id() if key is None else str(uuid5(NAMESPACE_URL, repr((terms.caller.name, key))))
        now = time.time()
        return ServedRun(
            new_id(),
            check_id("thread_id", thread_id),
            terms.caller.name,
            assistant.name,
            worker=self._worker.name,
            strategy=terms.strategy,
            request_key=key or "",
            fingerprint=fingerprint,
            created_at=now,
            updated_at=now,
        )

    async def _check_key(self, row: ServedRun) -> None:
        """The graph answers a key that it knows with that run's result, so the request must be the same.

        Only the ledger can tell. It is read second, because a run is there before it is in the saver.
        """
        if await threads_of(self._site.saver).has_request_key(
            row.thread_id, row.request_key
        ) and not await self._ledger.aread(runs.with_key, row.thread_id, row.owner, row.request_key):
            raise Problem(
                422,
                "This Idempotency-Key was used on this thread by a run that the server does not have: it was "
                "deleted, copied, or made by a program. Use a new key.",
            )

    async def _bind_answer(
        self, row: ServedRun, thread: ServedThread | None, order: Order
    ) -> tuple[ServedRun, ServedRun | None]:
        """Tie an answer to the question that is pending now, so that it cannot reach a later one.

        Also returns the run that this request repeats, if any.
        """
        if thread is None:
            raise no_thread(row.thread_id)
        try:
            state = await self._threads.state(thread._replace(graph_id=row.graph_id), {})
        except Exception as error:
            raise refusal(error, "command") or error from None
        if row.request_key:  # Read after the state, so that a twin which has used up the question is seen.
            earlier = await self._ledger.aread(runs.with_key, row.thread_id, row.owner, row.request_key)
            if earlier is not None:  # If it failed, the engine knows whether it took the answer.
                return row, earlier if admission.repeats(earlier, row) else None
        pending, resume = [question.id for question in state.interrupts], order.input.resume
        if not is_by_id(resume):
            if not pending and state.next and thread.status == "interrupted":
                return row._replace(
                    answers=state.config["configurable"]["checkpoint_id"]
                ), None  # A breakpoint.
            if len(asked := [question.id for question in state.interrupts if is_for_a_person(question)]) != 1:
                problem = "Several questions are pending" if asked else "It waits for a time or an event"
                raise _stale(pending, f"{problem}: answer by id, as {{id: answer}}.")
            resume = {asked[0]: resume}
            order.input = replace(order.input, resume=resume)
        for id in resume.keys() - pending:
            raise _stale(pending, f"No pending question has the id {id!r}.")
        return row._replace(answers=" ".join(resume)), None

    async def _admit(
        self, row: ServedRun, order: Order, terms: Terms, thread: ServedThread | None
    ) -> RunHandle:
        application = Application(row, thread, self._site.limits.queued_runs)
        taken: asyncio.Future[RunHandle] = asyncio.get_running_loop().create_future()

        def take(decided: asyncio.Future[Admission]) -> None:
            # A callback, because the run must start even if its request has been cancelled meanwhile.
            if (error := decided.exception()) is not None:
                if not taken.done():
                    taken.set_exception(error)
                return
            run, is_new = decided.result()
            if is_new:
                handle = RunHandle(run, self._worker.take(run, order, background=terms.background), Cursor(0))
                self._worker.arrivals.note(run.thread_id)
            else:
                handle = self.handle(run)
            if not taken.done():
                if terms.streamed and handle.execution is not None:
                    handle.execution.log.attach(handle.cursor)
                taken.set_result(handle)

        self._ledger.write_with_others(admission.admit, application).add_done_callback(take)
        return await taken

    async def release(self, run_id: str) -> bool | None:
        """Start a delayed run. It returns False if that has to wait, and `None` if there is no such run."""
        row = await self._ledger.aread(runs.get, run_id)
        if row is None or row.place != runs.DELAYED:
            return None if row is None else True
        if self._site.assistants.get(row.graph_id) is None:
            return False
        limit = self._site.limits.queued_runs
        released = await self._ledger.awrite(admission.release, run_id, self._worker.name, limit)
        if isinstance(released, Problem):
            if released.status_code == 429:
                return False
            outcome = Outcome(
                error=describe(released, expose=True), refusal=(released.status_code, released.detail)
            )
            await self._ledger.awrite(
                runs.end_unstarted, run_id, "error", self._site.envelope.wrap(outcome.dump())
            )
        elif released is not None:
            self._worker.take(released, None, background=True)
            self._worker.arrivals.note(released.thread_id)
        return True

    def handle(self, row: ServedRun) -> RunHandle:
        return RunHandle(row, self._worker.find(row.run_id), Cursor(0))

    async def get(
        self, caller: Caller, thread_id: str, run_id: str, action: str = "read", value: Mapping[str, Any] = {}
    ) -> ServedRun:
        """`action` and `value` are for the handlers of an `Auth`."""
        row = await self._ledger.aread(runs.get, check_id("run_id", run_id))
        if caller.rules is not None:
            await self._threads.get(caller, thread_id, action, {"run_id": run_id, **value})
        if row is None or row.thread_id != thread_id or (caller.rules is None and row.owner != caller.name):
            raise no_run(thread_id, run_id)
        if not row.place and caller.rules is None:
            await self._threads.get(caller, thread_id)  # A program may have deleted it through the saver.
        return row

    async def cancel(self, rows: Sequence[ServedRun], action: str) -> None:
        await self._ledger.awrite(runs.cancel, [row.run_id for row in rows], action)
        for row in rows:
            if (execution := self._worker.find(row.run_id)) is not None:
                execution.stop(action)
        self._worker.nudge()
        for row in (row for row in rows if row.place == runs.DELAYED):
            order = Order.stored(self._site, row.place, row.graph_id, row.body)
            if order is not None and order.webhook is not None and self.on_dropped is not None:
                await self.on_dropped(row.run_id, order.webhook)

    def cancel_soon(self, row: ServedRun) -> None:
        """`cancel`, for a caller that may itself be cancelled."""
        self._cancelling.add(task := asyncio.ensure_future(self.cancel([row], "interrupt")))
        task.add_done_callback(self._cancelling.discard)


def _described(assistant: Assistant, order: Order, terms: Terms) -> dict[str, Any]:
    """A run as the handlers of an `Auth` expect it. They may change its metadata, config and context."""
    metadata, is_command = order.config.setdefault("metadata", {}), isinstance(order.input, Command)
    order.config.setdefault("configurable", {})
    return {
        "assistant_id": metadata.get("assistant_id", assistant.id),
        "thread_id": terms.thread_id,
        "run_id": None,
        "status": "pending",
        "metadata": metadata,
        "multitask_strategy": terms.strategy,
        "prevent_insert_if_inflight": terms.strategy == "reject",
        "if_not_exists": "create" if terms.create_thread else "reject",
        "after_seconds": terms.delay,
        "kwargs": {
            "input": None if is_command else order.input,
            "command": asdict(order.input) if is_command else None,
            "config": order.config,
            "context": order.options.get("context"),
        },
    }


async def _opening(execution: Execution) -> None:
    timer = asyncio.get_running_loop().call_later(_OPENING_SECONDS, execution.open)
    try:
        await asyncio.shield(execution.opened)
    finally:
        timer.cancel()
    if execution.outcome is not None and execution.outcome.refusal is not None:
        raise Problem(*execution.outcome.refusal)


def _stale(pending: Sequence[str], problem: str) -> Problem:
    detail = f"{problem} Pending ids: {', '.join(pending)}." if pending else "No question is pending."
    return Problem(409, f"command.resume: {detail} The thread is unchanged; its state shows where it stands.")
