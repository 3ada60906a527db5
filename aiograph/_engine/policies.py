"""Policies that wrap a node's action at compile time, so that a node without one pays nothing for it."""

from __future__ import annotations

import asyncio
import logging
import random
import sys
import time
from collections.abc import Awaitable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from aiograph import _threads
from aiograph._core.waits import takers
from aiograph._core.wiring import Action
from aiograph._engine import batching, logs, tracebacks
from aiograph._engine.attempt import Attempt, begun
from aiograph._engine.halting import halt_of, halt_of_task, halt_within
from aiograph._engine.perform import NodeCall, call_action, call_async, save
from aiograph._engine.run import Task
from aiograph._sync_loop import SyncLoop
from aiograph._waits import sleep
from aiograph.checkpoint._records import WakeEntry
from aiograph.errors import GraphBubbleUp, NodeError, NodeTimeoutError, StorageError, is_invalid_resume
from aiograph.types import RetryPolicy, TimeoutPolicy

if TYPE_CHECKING:
    from aiograph.limits import Limit, _Grant

_nested_waits: set[tuple[Limit, Task, Task]] = set()
"""A limit, a task that waits for it, and a task around that one which holds it."""
_SPARED_ATTEMPTS = 10
"""How often a task may be crowded out at its provider without using up an attempt."""
_LONG_WAIT = 1.0


def finishing(call: NodeCall) -> NodeCall:
    """From its start to its commit, a stopping run waits for the task instead of cancelling it."""

    async def finish(input: Any, task: Task) -> Any:
        task.shielded = True
        try:
            return await call(input, task)
        except BaseException:
            task.shielded = False
            raise

    return finish


async def _timed(call: NodeCall, policy: TimeoutPolicy, input: Any, task: Task) -> Any:
    loop = asyncio.get_running_loop()
    clock = task.loop.time_running if isinstance(task.loop, SyncLoop) else time.monotonic
    started = progressed = clock()
    run_timeout: Any = policy.run_timeout
    idle_timeout: Any = policy.idle_timeout
    expired = None
    timer: asyncio.Handle

    def progress() -> None:
        nonlocal progressed
        progressed = clock()

    def check() -> None:
        nonlocal timer, expired
        now = clock()
        left = [(started + run_timeout - now, "run")] if run_timeout else []
        left += [(progressed + idle_timeout - now, "idle")] if idle_timeout else []
        seconds, kind = min(left)
        if seconds > 0:
            timer = loop.call_later(seconds, check)
        else:
            expired = kind
            scope.reschedule(loop.time())

    if idle_timeout:
        task.attempt.on_heartbeat = progress
        task.attempt.on_progress = progress if policy.refresh_on == "auto" else None
    timer = loop.call_soon(check)
    try:
        async with asyncio.timeout(None) as scope:
            return await call(input, task)
    except TimeoutError as error:
        if expired is None or not scope.expired():
            raise
        raise NodeTimeoutError(
            task.node.name,
            clock() - started,
            kind="run" if expired == "run" else "idle",
            run_timeout=run_timeout,
            idle_timeout=idle_timeout,
        ) from error.__cause__
    finally:
        timer.cancel()


def with_timeout(action: Action, default: TimeoutPolicy | None) -> NodeCall:
    """The innermost part of every node's call. The timeout of a task's `Send` goes before its node's."""
    call, invoke, is_async = partial(call_action, action), action.invoke, action.is_async

    def start(input: Any, task: Task) -> Awaitable[Any]:
        send = task.due.send
        if (policy := default if send is None else send.timeout or default) is not None:
            return call_async(task, partial(_timed, call, policy, input, task))
        return invoke(input, task) if is_async and type(task.loop) is not SyncLoop else call(input, task)

    return start


def with_limits(call: NodeCall, limits: Sequence[Limit]) -> NodeCall:
    """An attempt keeps its places until its code, its calls and its worker threads have all ended."""
    from aiograph._retryable import slowdown_asked
    from aiograph.limits import acquire

    ordered = sorted(limits, key=id)  # One order for all nodes, so that no two wait for each other.

    async def limited(input: Any, task: Task) -> Any:
        def release() -> None:
            attempt.holds = ()
            for grant in grants:
                grant.release(usage or None)

        grants: list[_Grant] = []
        attempt, hold = task.attempt, _threads.Hold(release)
        usage = attempt.usage = {}
        settings, (owner, rank) = task.run.settings, _turn_of(task)
        refusal = partial(halt_of_task, task) if settings.control or settings.budgets else None
        token = _threads.holds.set((*_threads.holds.get(), hold))
        try:
            for limit in ordered:
                if refusal is not None and (halt := refusal()) is not None:
                    raise halt
                with _waiting_for(limit, task):
                    grants.append(grant := await acquire(limit, owner, input, rank, refusal))
                attempt.holds = ordered[: len(grants)]
                if grant.waited:
                    seconds = task.outcome.notes.get("limit_wait", 0.0) + grant.waited
                    task.outcome = task.outcome.noting("limit_wait", seconds)
                    level = logging.INFO if grant.waited >= _LONG_WAIT else logging.DEBUG
                    logs.about_task(level, task, "waited %.3f s for %r.", grant.waited, limit)
            return await call(input, task)
        except Exception as error:
            if (pause := slowdown_asked(error)) is not None:
                for grant in grants:
                    attempt.crowded_out |= grant.slow_down(pause)
                    logs.about_task(logging.INFO, task, "was told to slow down, so %r does.", grant.limit)
            raise
        finally:
            is_closed = isinstance(sys.exception(), GeneratorExit)  # That comes in another context.
            if not is_closed:
                _threads.holds.reset(token)
            if task.calls is None or is_closed:
                hold.let_go()
            else:
                task.calls.once_ended(hold.let_go)

    return limited


def _turn_of(task: Task) -> tuple[Hashable, tuple[int, ...]]:
    """Who takes turns with others under a limit, and where `task` stands among its own: older items first."""
    rank: tuple[int, ...] = ()
    for each in task.enclosing():
        rank = (each.run.place.number or 0, each.position.step, each.due.number, *rank)
    if (item := batching.item.get()) is None:
        return id(task.run.root), rank
    return item[0], (item[1], *rank)


@contextmanager
def _waiting_for(limit: Limit, task: Task) -> Iterator[None]:
    """Refuse a wait that would never end: each place in `limit` is held by a task that waits for another."""
    waits = [(limit, task, outer) for outer in task.enclosing() if limit in outer.attempt.holds]
    _nested_waits.update(waits)
    try:
        if (
            waits
            and len({outer for each, _, outer in [*_nested_waits] if each is limit}) == limit.concurrency
        ):
            raise RuntimeError(
                f"{task.node.name!r} runs inside {waits[0][2].node.name!r}, and both name one Limit. "
                "Such outer nodes hold all of its places, so this one would wait for ever. "
                "Put that Limit only on the inner node."
            )
        yield
    finally:
        _nested_waits.difference_update(waits)


def with_retries(call: NodeCall, policies: Sequence[RetryPolicy]) -> NodeCall:
    async def retrying(input: Any, task: Task) -> Any:
        task.first_attempt_time()
        spared = 0
        while True:
            try:
                return await _attempt(call, input, task)
            except Exception as error:
                policy, number = next((p for p in policies if _matches(p, error)), None), task.attempt.number
                spared += task.attempt.crowded_out and spared < _SPARED_ATTEMPTS
                if policy is None or number - spared >= policy.max_attempts or not _may_recover(task, error):
                    raise
                await _end_attempt(task, error)
                for observer in task.run.observers:
                    observer.task_retried(task, error)
                delay = retry_delay(policy, max(number - spared, 1), error)
                text = "failed in attempt %d with %.300r. The next begins in %.2f s."
                logs.about_task(logging.INFO, task, text, number, error, delay)
                await sleep(delay)
            task.attempt = Attempt()  # The same questions, calls and subgraphs come again.
            task.attempt.number = number + 1
            if (halt := halt_of(task.run, drains=False)) is not None:
                raise halt

    return retrying


async def _attempt(call: NodeCall, input: Any, task: Task) -> Any:
    token = begun.set(task.attempt)
    try:
        # Each attempt gets its own dict: what a failed one assigned must not reach the next.
        return await call(input.copy() if type(input) is dict else input, task)
    finally:
        if not isinstance(sys.exception(), GeneratorExit):  # That comes in another context.
            begun.reset(token)


def retry_delay(policy: RetryPolicy, attempt: int, error: Exception) -> float:
    """Seconds to wait after attempt number `attempt` failed with `error`."""
    from aiograph._retryable import retry_after

    try:
        delay = min(policy.max_interval, policy.initial_interval * policy.backoff_factor ** (attempt - 1))
    except OverflowError:
        delay = policy.max_interval
    if policy.jitter:
        low = min(delay, policy.max_interval / 2)
        delay = random.uniform(low, min(policy.max_interval, delay + min(delay, 1.0)))
    return max(delay, retry_after(error) or 0.0)


def _matches(policy: RetryPolicy, error: Exception) -> bool:
    rule = policy.retry_on
    if isinstance(rule, type):
        return isinstance(error, rule)
    return isinstance(error, tuple(rule)) if isinstance(rule, Sequence) else bool(rule(error))


def _may_recover(task: Task, error: Exception) -> bool:
    return not (
        isinstance(error, GraphBubbleUp) or task.stopping or is_invalid_resume(error) or halt_within(task)
    )


async def _end_attempt(task: Task, error: Exception) -> None:
    if task.calls is not None:
        outcome, task.calls = await task.calls.wind_up(error), None
        if outcome is not error:
            raise outcome
    task.attempt.over = True
    failed = task.outcome._replace(errors=[*task.outcome.errors, repr(error)])
    task.outcome = tracebacks.noted(task, failed, error)


def with_handler(call: NodeCall, handler: NodeCall, handler_name: str) -> NodeCall:
    """If `call` fails, the handler's result stands for it, and the node's own edges are not followed.

    The failure is stored before the handler starts, so a resume runs only the handler again.
    """

    async def handled(input: Any, task: Task) -> Any:
        error = recall(task.outcome.notes.get("failure"))
        if error is None:
            _forget_failure(task)
            try:
                return await _attempt(call, input, task)
            except Exception as raised:
                if not _may_recover(task, error := raised):
                    raise
            await _end_attempt(task, error)
            logs.about_task(logging.INFO, task, "failed with %.300r. Its error handler runs.", error)
            failed, task.attempt = task.attempt, Attempt()
            task.attempt.counts = failed.counts if task.is_format_1 else None
            task.outcome = task.outcome.noting("failure", None)
            await _store_failure(task, error)
        if (halt := halt_of(task.run, drains=False)) is not None:
            raise halt
        task.outcome = task.outcome._replace(result=NodeError(task.node.name, error))
        result = await handler(input, task)
        _forget_failure(task)
        task.outcome = task.outcome.noting("handler", handler_name)
        return result

    return handled


async def _store_failure(task: Task, error: Exception) -> None:
    """The events that the node took go back to the inbox in the same commit."""
    if (recorder := task.run.recorder) is None or (log := task.run.log) is None:
        return
    may_have_taken = task.outcome.answers or not task.outcome.notes.keys().isdisjoint(("awaited", "subgraph"))
    events = await log.inbox.returning(takers(task.id, task.outcome)) if may_have_taken else []
    # Part of the error is better than a second run, if the node has lost its events or a budget stops it now.
    partly = bool(events) or halt_of(task.run, drains=False) is not None
    failure = None if task.is_format_1 else remember(error, partly=partly)
    task.outcome = task.outcome.noting("failure", failure)
    if events:
        with log.inbox.lock:
            recorder.save_outcomes({task.due.key: task.outcome}, WakeEntry(events))
            log.inbox.moved(events)
    save(task)
    if task.run.settings.durability == "sync":
        await log.flush()


def _forget_failure(task: Task) -> None:
    if "failure" in (notes := task.outcome.notes):
        task.outcome = task.outcome._replace(
            notes={name: v for name, v in notes.items() if name != "failure"}
        )


def remember(error: Exception, *, partly: bool = False) -> bytes | None:
    """An error's class, arguments and attributes, if all of them can be stored.

    With `partly`, its class, its text and its plain attributes will do.
    """
    from aiograph.checkpoint._codec.encode import dumps

    cls, attributes = type(error), {k: v for k, v in vars(error).items() if k != "other_errors"}
    args = error.__reduce__()[1] if isinstance(error, OSError) else error.args  # With its file's name.
    with suppress(StorageError):
        code = dumps([cls.__module__, cls.__qualname__, args, attributes])
        if str(recall(code)) == str(error):
            return code
    if not partly:
        return None
    plain = {k: v if isinstance(v, str | int | float) else None for k, v in attributes.items()}
    with suppress(StorageError):
        return dumps([cls.__module__, cls.__qualname__, (str(error),), plain])
    return None


def recall(code: bytes | None) -> Exception | None:
    """A remembered error, if its class is loaded. It imports nothing and runs none of the program's code."""
    if code is None:
        return None
    from aiograph.checkpoint._codec.decode import loads

    try:
        module, name, args, attributes = loads(code)
        cls: Any = sys.modules[module]
        for part in name.split("."):
            cls = vars(cls)[part]
        if not issubclass(cls, Exception):
            return None
        error: Exception = cls(*args) if module == "builtins" else Exception.__new__(cls, *args)
    except (StorageError, KeyError, TypeError):
        return None
    vars(error).update(attributes)
    return error
