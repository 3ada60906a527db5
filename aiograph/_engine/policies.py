"""Policies that wrap a node's action at compile time, so that a node without one pays nothing for it."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aiograph._engine.plan import AsyncInvoke
from aiograph._engine.task import Task
from aiograph.errors import GraphBubbleUp, NodeError, NodeTimeoutError, is_invalid_resume
from aiograph.types import RetryPolicy, TimeoutPolicy

if TYPE_CHECKING:
    from aiograph.limits import Limit


def finishing(call: AsyncInvoke) -> AsyncInvoke:
    """From its start to its commit, a stopping run waits for the task instead of cancelling it."""

    async def finish(input: Any, task: Task) -> Any:
        task.shielded = True
        try:
            return await call(input, task)
        except BaseException:
            task.shielded = False
            raise

    return finish


async def _timed(call: AsyncInvoke, policy: TimeoutPolicy, input: Any, task: Task) -> Any:
    loop = asyncio.get_running_loop()
    started = progressed = time.monotonic()
    run_timeout: Any = policy.run_timeout
    idle_timeout: Any = policy.idle_timeout
    expired = None
    timer: asyncio.Handle

    def progress() -> None:
        nonlocal progressed
        progressed = time.monotonic()

    def check() -> None:
        nonlocal timer, expired
        now = time.monotonic()
        left = [(started + run_timeout - now, "run")] if run_timeout else []
        left += [(progressed + idle_timeout - now, "idle")] if idle_timeout else []
        seconds, kind = min(left)
        if seconds > 0:
            timer = loop.call_later(seconds, check)
        else:
            expired = kind
            scope.reschedule(loop.time())

    if idle_timeout:
        task.on_heartbeat = progress
        task.on_progress = progress if policy.refresh_on == "auto" else None
    timer = loop.call_soon(check)
    try:
        async with asyncio.timeout(None) as scope:
            return await call(input, task)
    except TimeoutError as error:
        if expired is None or not scope.expired():
            raise
        raise NodeTimeoutError(
            task.node.name,
            time.monotonic() - started,
            kind="run" if expired == "run" else "idle",
            run_timeout=run_timeout,
            idle_timeout=idle_timeout,
        ) from error.__cause__
    finally:
        timer.cancel()


def with_timeout(call: AsyncInvoke, default: TimeoutPolicy | None) -> AsyncInvoke:
    """The timeout of a task's `Send` goes before its node's."""

    def start(input: Any, task: Task) -> Any:
        policy = (task.send and task.send.timeout) or default
        return call(input, task) if policy is None else _timed(call, policy, input, task)

    return start


def with_limits(call: AsyncInvoke, limits: Sequence[Limit]) -> AsyncInvoke:
    ordered = sorted(limits, key=id)  # One order for all nodes, so that no two wait for each other.

    async def limited(input: Any, task: Task) -> Any:
        grants = []
        task.usage = {}
        try:
            for limit in ordered:
                grants.append(await limit._acquire(id(task.run.root), input))
            return await call(input, task)
        finally:
            for grant in grants:
                grant.release(task.usage or None)

    return limited


def with_retries(call: AsyncInvoke, policies: Sequence[RetryPolicy]) -> AsyncInvoke:
    async def retrying(input: Any, task: Task) -> Any:
        task.started_at = task.started_at or time.time()
        while True:
            try:
                # Each attempt gets its own dict: what a failed one assigned must not reach the next.
                return await call(input.copy() if type(input) is dict else input, task)
            except Exception as error:
                policy = next((p for p in policies if _matches(p, error)), None)
                if policy is None or task.attempt >= policy.max_attempts or not _may_recover(task, error):
                    raise
                await _forget_attempt(task, error)
                await asyncio.sleep(retry_delay(policy, task.attempt, error))
            task.attempt += 1

    return retrying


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
    return not (isinstance(error, GraphBubbleUp) or task.stopping or is_invalid_resume(error))


async def _forget_attempt(task: Task, error: Exception, *, again: bool = True) -> None:
    task.pushed = ()
    if task.calls is not None:
        outcome, task.calls = await task.calls.wind_up(error), None
        if outcome is not error:
            raise outcome
    task.errors = [*task.errors, repr(error)]
    if again:  # The same questions and subgraphs come again, in the same order.
        task.asked, task.subgraphs, task.raced = 0, None, None
        for observer in task.run.observers:
            observer.task_retried(task, error)


def with_handler(call: AsyncInvoke, handler: AsyncInvoke, handler_name: str) -> AsyncInvoke:
    """If `call` fails, the handler's result stands for it, and the node's own edges are not followed."""

    async def handled(input: Any, task: Task) -> Any:
        try:
            return await call(input.copy() if type(input) is dict else input, task)
        except Exception as error:
            if not _may_recover(task, error):
                raise
            await _forget_attempt(task, error, again=False)
            task.result, task.attempt = NodeError(task.node.name, error), 1
            result = await handler(input, task)
            task.note("handler", handler_name)
            return result

    return handled
