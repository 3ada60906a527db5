"""Every kind of node becomes an `Action`, and then a call inside its policies. This happens once."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from aiograph import _foreign
from aiograph._context import current
from aiograph._core.schema import Schema
from aiograph._core.wiring import Action, Body
from aiograph._engine import policies
from aiograph._engine.calls import Call, gather_calls
from aiograph._engine.perform import NodeCall, call_action
from aiograph._engine.plan import HasPlan, plan_of
from aiograph._engine.run import PREVIOUS, Task
from aiograph._engine.runnables import is_runnable, runnable_call
from aiograph._engine.subgraphs import subgraph_action
from aiograph._marks import finishes_on_cancel, runs_inline, serves_both_drivers
from aiograph.types import CachePolicy, RetryPolicy, TimeoutPolicy

if TYPE_CHECKING:
    from aiograph.limits import Limit

Invoke = Callable[[Any, Task], Any]
_RATE_WINDOW = 10_000
"""How many tasks of a node start at once when its limits only set a rate."""

_INJECTED: dict[str, Callable[[Task], Any]] = {
    "config": lambda task: task.config,
    "runtime": lambda task: task.runtime,
    "writer": lambda task: task.writer,
    "store": lambda task: task.run.settings.store,
    "previous": lambda task: task.position.values.get(PREVIOUS),
    "error": lambda task: task.outcome.result,
}
_INJECTED_TYPES = {
    "config": r"RunnableConfig|\bAny\b",
    "runtime": r"Runtime|\bAny\b",
    "writer": r"StreamWriter|Callable|\bAny\b",
    "store": r"(Base|InMemory|Sqlite|Postgres)Store|\bAny\b",
}
"""How annotations spell what is filled in, whether they are strings or not."""
NODE_PARAMETERS = ("config", "runtime", "writer", "store")
_NOTHING = object()


def check_action(action: Any, role: str) -> None:
    _foreign.refuse(action, role)
    if isinstance(action, Mapping):
        for key, part in action.items():
            check_action(part, f"{role}, under the key {key!r},")
    elif not (callable(action) or isinstance(action, HasPlan) or is_runnable(action)):
        fix = (
            "Call its compile() first."
            if hasattr(action, "compile")
            else "Pass the function, not its result."
        )
        raise TypeError(
            f"{role} must be a function, a compiled graph or a Runnable, not {action!r:.100}. {fix}"
        )


def to_action(
    action: Any, schema: Schema, *, echo: bool = True, parameters: Sequence[str] = NODE_PARAMETERS
) -> Action:
    if isinstance(action, HasPlan):
        return subgraph_action(plan_of(action), schema, echo=echo)
    if is_runnable(action):
        return Action(runnable_call(action), is_async=True)
    if isinstance(action, Mapping):
        return _mapping_action(action)
    return function_action(action, _injecting(action, parameters))


def function_action(fn: Any, invoke: Invoke) -> Action:
    code = function_of(fn)
    if inspect.isasyncgenfunction(code):
        return Action(functools.partial(_drain_async, invoke), is_async=True, needs_asyncio=True)
    if inspect.isgeneratorfunction(code):
        invoke = functools.partial(_drain, invoke)
    is_async = inspect.iscoroutinefunction(code)
    return Action(
        invoke, is_async, runs_inline(fn) or runs_inline(code), is_async and not serves_both_drivers(code)
    )


def function_of(action: Any) -> Any:
    """The function whose code runs when `action` is called."""
    while isinstance(action, functools.partial):
        action = action.func
    if inspect.isroutine(action) or isinstance(action, type) or inspect.iscoroutinefunction(action):
        return action
    return getattr(action, "__call__", action)  # noqa: B004


def _injecting(fn: Any, parameters: Sequence[str]) -> Invoke:
    try:
        declared = [*inspect.signature(fn).parameters.values()]
    except (TypeError, ValueError):
        declared = []
    bound = fn.keywords if isinstance(fn, functools.partial) else ()
    wanted = [
        (p.name, _INJECTED[p.name], p.default is not p.empty)
        for p in declared[1:]
        if p.name in parameters
        and p.name not in bound
        and not _is_the_users_own(p)
        and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    ]
    if not wanted:
        return lambda input, _task: fn(input)

    def invoke(input: Any, task: Task) -> Any:
        given = {name: v for name, get, optional in wanted if (v := get(task)) is not None or not optional}
        return fn(input, **given)

    return invoke


def _is_the_users_own(parameter: inspect.Parameter) -> bool:
    """Whether it only shares a name with what is filled in, as `writer: Agent = poet` does."""
    default, hint, ours = parameter.default, parameter.annotation, _INJECTED_TYPES.get(parameter.name)
    if ours is None or default is None or default is parameter.empty or hint is parameter.empty:
        return False
    return not re.search(ours, str(hint))


def _drain(invoke: Invoke, input: Any, task: Task) -> Any:
    """A generator's last item is its update. Each earlier one is streamed once the next shows that it is."""
    write, last = task.writer, _NOTHING
    for item in invoke(input, task):
        if task.ended:
            break
        if last is not _NOTHING:
            write(last)
        last = item
    return None if last is _NOTHING else last


async def _drain_async(invoke: Invoke, input: Any, task: Task) -> Any:
    write, last = task.writer, _NOTHING
    items = invoke(input, task)
    try:
        async for item in items:
            if last is not _NOTHING:
                await write(last)
            last = item
    finally:
        await items.aclose()
    return None if last is _NOTHING else last


def _mapping_action(mapping: Mapping[str, Any]) -> Action:
    whole_output = Schema([dict])
    parts = {key: to_action(part, whole_output) for key, part in mapping.items()}

    def start(key: str, input: Any) -> Any:
        task = current.get()
        assert isinstance(task, Task)
        return call_action(parts[key], input.copy() if type(input) is dict else input, task)

    async def invoke(input: Any, _task: Task) -> dict[str, Any]:
        calls = [Call("", key, functools.partial(start, key, input)) for key in parts]
        return dict(zip(parts, await gather_calls(calls), strict=True))

    return Action(invoke, is_async=True)


@dataclass(frozen=True)
class Policies:
    retry: Sequence[RetryPolicy] | None = None
    cache: CachePolicy | None = None
    timeout: TimeoutPolicy | None = None
    handler: Any = None
    limits: Sequence[Limit] | None = None

    @staticmethod
    def of(
        retry: Any = None,
        cache: CachePolicy | None = None,
        timeout: Any = None,
        handler: Any = None,
        limit: Any = None,
    ) -> Policies:
        """Check the policy arguments of a node or a task."""
        if retry is not None:
            retry = [retry] if hasattr(retry, "max_attempts") or not isinstance(retry, Sequence) else [*retry]
            for policy in retry:
                _expect("retry_policy", policy, RetryPolicy)
        if cache is not None:
            _expect("cache_policy", cache, CachePolicy)
        if handler is not None:
            check_action(handler, "An error_handler")
        if limit is not None:
            from aiograph.limits import Limit

            limit = [*dict.fromkeys(limit)] if isinstance(limit, Sequence) else [limit]
            for item in limit:
                _expect("limit", item, Limit)
        return Policies(retry, cache, TimeoutPolicy.coerce(_foreign.adopt(timeout)), handler, limit)

    def over(self, defaults: Policies) -> Policies:
        pairs = ((getattr(self, f.name), getattr(defaults, f.name)) for f in fields(self))
        return Policies(*(default if own is None else own for own, default in pairs))


def _expect(argument: str, value: Any, cls: type) -> None:
    _foreign.refuse(value, argument)
    if not isinstance(value, cls):
        raise TypeError(f"{argument} must be a {cls.__name__}, not {value!r}.")


NO_POLICIES = Policies()


def make_body(
    name: str,
    source: Any,
    action: Action,
    rules: Policies = NO_POLICIES,
    *,
    handler: tuple[str, Body] | None = None,
    spread: bool = False,
    task_queue: str | None = None,
) -> Body:
    """From the outside in: handler, cache, task queue, retries, limits, finishing, timeout, action."""
    if rules.timeout is not None and not action.is_async:
        raise ValueError(
            f"{name!r} has a timeout, but it is sync, and a running sync function cannot be stopped. "
            "Make it async, or use the timeout of the client that it calls."
        )
    call: NodeCall = policies.with_timeout(action, rules.timeout)
    finishes = finishes_on_cancel(source)
    if rules == NO_POLICIES and not finishes and task_queue is None:
        return Body(action, call, source, is_bare=action.is_async)
    window = queue = namespace = None
    if finishes:
        call = policies.finishing(call)
    if rules.limits:
        call = policies.with_limits(call, rules.limits)
        window = min(limit.concurrency or _RATE_WINDOW for limit in rules.limits)
    if rules.retry:
        call = policies.with_retries(call, rules.retry)
    if task_queue is not None:
        from aiograph._engine.remote import WINDOW, dispatching

        queue, window, call = (task_queue, call), WINDOW, dispatching(call)
        call = policies.finishing(call) if finishes else call
    if rules.cache is not None:
        from aiograph._engine.caching import with_cache

        call, namespace = with_cache(call, rules.cache, name, source, spread)
    if handler is not None:
        call = policies.with_handler(call, handler[1].call, handler[0])
    version = None if rules.cache is None else rules.cache.version
    return Body(action, call, source, True, bool(rules.retry), window, queue, namespace, version)
