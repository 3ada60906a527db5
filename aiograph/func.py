"""The functional API: a workflow as a plain function, whose `@task` calls are stored as they finish."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Generator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    get_args,
    get_origin,
    overload,
)

from aiograph._context import require
from aiograph._core.schema import Schema
from aiograph._core.wiring import Action, Node
from aiograph._engine.actions import (
    NODE_PARAMETERS,
    Policies,
    function_action,
    function_of,
    make_body,
    to_action,
)
from aiograph._engine.calls import Calls
from aiograph._engine.plan import Plan
from aiograph._engine.run import PREVIOUS, Task
from aiograph._waits import run_blocking
from aiograph.graph._compiled import CompiledStateGraph
from aiograph.graph._specs import annotations_of, name_of
from aiograph.types import CachePolicy, Command, RetryPolicy, TimeoutPolicy

if TYPE_CHECKING:
    from aiograph.cache.base import BaseCache
    from aiograph.checkpoint.base import BaseCheckpointSaver
    from aiograph.limits import Limit
    from aiograph.store.base import BaseStore

__all__ = ["entrypoint", "task"]

_P = ParamSpec("_P")
_T = TypeVar("_T")
_S = TypeVar("_S")
_T_co = TypeVar("_T_co", covariant=True)
_Retry = RetryPolicy | Sequence[RetryPolicy] | None
_Timeout = float | timedelta | TimeoutPolicy | None


class _Future(Protocol[_T_co]):
    def result(self) -> _T_co: ...

    def __await__(self) -> Generator[Any, None, _T_co]: ...


class _TaskFunction(Generic[_P, _T]):
    def __init__(self, fn: Callable[..., Any], name: str | None, rules: Policies) -> None:
        functools.update_wrapper(self, fn)
        name = (name or name_of(fn) or "task").replace("|", "_").replace(":", "_")
        action = function_action(fn, lambda arguments, _task: fn(*arguments[0], **arguments[1]))
        self._node = Node(name, make_body(name, fn, action, rules, spread=True), gives_result=True)

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _Future[_T]:
        owner = require(self._node.name)
        assert isinstance(owner, Task)
        return Calls.of(owner).spawn(self._node, (args, kwargs), (self._node.name, args, kwargs))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)  # type: ignore[arg-type]

    async def aclear_cache(self, cache: BaseCache) -> None:
        """Forget this task's results in `cache`."""
        if self._node.body.cache_namespace is not None:
            await cache.aclear([self._node.body.cache_namespace])

    def clear_cache(self, cache: BaseCache) -> None:
        """`aclear_cache` for sync code."""
        run_blocking(self.aclear_cache(cache))


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: Callable[_P, Awaitable[_T]], /) -> _TaskFunction[_P, _T]: ...

    @overload
    def __call__(self, fn: Callable[_P, _T], /) -> _TaskFunction[_P, _T]: ...


@overload
def task(fn: Callable[_P, Awaitable[_T]], /) -> _TaskFunction[_P, _T]: ...


@overload
def task(fn: Callable[_P, _T], /) -> _TaskFunction[_P, _T]: ...


@overload
def task(
    *,
    name: str | None = None,
    retry_policy: _Retry = None,
    cache_policy: CachePolicy | None = None,
    timeout: _Timeout = None,
    limit: Limit | Sequence[Limit] | None = None,
) -> _Decorator: ...


def task(
    fn: Any = None,
    /,
    *,
    name: str | None = None,
    retry_policy: _Retry = None,
    cache_policy: CachePolicy | None = None,
    timeout: _Timeout = None,
    limit: Limit | Sequence[Limit] | None = None,
) -> Any:
    """Make a function start a child task of the calling node or entrypoint, and return its future.

    On resume, a call that had finished returns its stored result. Calls of one function are told apart by the
    order in which they are made.

    Args:
        fn: A sync or async function. With a saver, its result must be storable.
        name: What streams and traces call it. The default is the function's name.
        retry_policy: When to run it again after an error. Of several, the first that matches counts.
        cache_policy: Reuse its result for an equal input. The graph needs a `cache`.
        timeout: Seconds for one attempt, or a `TimeoutPolicy`. Only async code can have one.
        limit: One or more `Limit`s on how many attempts run at once, or how often.

    Returns:
        A function with the same parameters that returns a future. Await that, or call its `result()` in sync
        code. Called outside a node or an entrypoint, it raises `RuntimeError`.

    Example:
        @task(retry_policy=RetryPolicy())
        def double(number):
            return 2 * number

        @entrypoint()
        def total(numbers):
            futures = [double(number) for number in numbers]  # They run concurrently.
            return sum(future.result() for future in futures)

        assert total.invoke([1, 2]) == 6
    """
    rules = Policies.of(retry_policy, cache_policy, timeout, None, limit)
    if fn is None:
        return lambda fn: _TaskFunction(fn, name, rules)
    return _TaskFunction(fn, name, rules)


_State = TypedDict("_State", {"__result__": Any, "__previous__": Any})
_RESULT = "__result__"


class entrypoint:
    """Make a function of one input into a graph, with every call of a compiled graph.

    The function may also take `previous`, what the thread's last run returned or saved, and `config`,
    `runtime`, `writer` and `store`. On resume it starts again, and its finished `task`s return their stored
    results.

    Args:
        checkpointer: A saver, so that threads can pause, go on and remember `previous`.
        store: Long-term memory that all threads share.
        cache: Where it and its tasks keep their results, if they have a `CachePolicy`.
        context_schema: The class of the `context` that a call passes.
        cache_policy: Reuse its result for an equal input.
        retry_policy: When to run it again after an error. Of several, the first that matches counts.
        timeout: Seconds for one attempt, or a `TimeoutPolicy`. Only async code can have one.

    Raises:
        ValueError: The function has no parameter for its input.
        NotImplementedError: The function is a generator. Stream through its `writer` instead.

    Example:
        @entrypoint(checkpointer=InMemorySaver())
        def total(number, *, previous=None):
            return (previous or 0) + number

        assert [total.invoke(1, config), total.invoke(2, config)] == [1, 3]
    """

    @dataclass(frozen=True, kw_only=True)
    class final(Generic[_T, _S]):
        """Return `value` to the caller, and keep `save` as the next run's `previous`."""

        value: _T
        save: _S

    def __init__(
        self,
        checkpointer: BaseCheckpointSaver | bool | None = None,
        store: BaseStore | None = None,
        cache: BaseCache | None = None,
        context_schema: type | None = None,
        cache_policy: CachePolicy | None = None,
        retry_policy: _Retry = None,
        timeout: _Timeout = None,
    ) -> None:
        self._parts = {"checkpointer": checkpointer, "store": store, "cache": cache}
        self._context_schema = context_schema
        self._rules = Policies.of(retry_policy, cache_policy, timeout)

    def __call__(self, fn: Callable[..., Any]) -> CompiledStateGraph[Any, Any, Any, Any]:
        name, code = name_of(fn) or "entrypoint", function_of(fn)
        if inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code):
            raise NotImplementedError(f"The entrypoint {name!r} is a generator. Stream through its `writer`.")
        if not (parameters := [*inspect.signature(fn).parameters.values()]):
            raise ValueError(f"The entrypoint {name!r} needs one parameter for its input.")
        schema = Schema([_State])
        action = _saving(to_action(fn, schema, parameters=(*NODE_PARAMETERS, "previous")))
        node = Node(name, make_body(name, fn, action, self._rules))
        plan = Plan(
            name=name,
            schema=schema,
            nodes={name: node},
            entry=node,
            input_keys=frozenset(),
            output_keys=_RESULT,
            stream_keys=_RESULT,
            input_schema=Any if parameters[0].annotation is parameters[0].empty else parameters[0].annotation,
            output_schema=_result_type(fn),
            context_schema=self._context_schema,
        )
        return CompiledStateGraph[Any, Any, Any, Any](plan).copy(self._parts)


def _result_type(fn: Callable[..., Any]) -> Any:
    returns = annotations_of(fn)[1]
    return (
        get_args(returns)[0]
        if get_origin(returns) is entrypoint.final
        else Any
        if returns in (None, entrypoint.final)
        else returns
    )


def _saving(action: Action) -> Action:
    def to_update(result: Any) -> Any:
        if isinstance(result, Command) and result.graph == Command.PARENT:
            return result
        if isinstance(result, entrypoint.final):
            return {_RESULT: result.value, PREVIOUS: result.save}
        return {_RESULT: result, PREVIOUS: result}

    async def invoke(input: Any, task: Task) -> Any:
        return to_update(await action.invoke(input, task))

    if action.is_async:
        return Action(invoke, is_async=True, needs_asyncio=action.needs_asyncio)
    return Action(lambda input, task: to_update(action.invoke(input, task)), is_async=False)
