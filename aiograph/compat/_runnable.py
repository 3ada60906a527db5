"""A node with a sync and an async body, which packages also use as a base class."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from langchain_core.runnables import Runnable, RunnableLambda

from aiograph._context import current
from aiograph._core.schema import Schema
from aiograph._engine.actions import to_action
from aiograph._engine.perform import call_action
from aiograph._engine.run import Task
from aiograph._marks import for_both_drivers
from aiograph._waits import in_sync_call, in_thread
from aiograph.compat._config import CONF, ensure_config
from aiograph.runtime import Runtime

RunnableLike = Any


class RunnableCallable(Runnable[Any, Any]):
    """The sync calls prefer `func`, and the async calls `afunc`."""

    def __init__(
        self,
        func: Callable[..., Any] | None,
        afunc: Callable[..., Any] | None = None,
        *,
        name: str | None = None,
        tags: Sequence[str] | None = None,
        trace: bool = True,
        recurse: bool = True,
        explode_args: bool = False,
        **kwargs: Any,
    ) -> None:
        if (body := func or afunc) is None:
            raise ValueError("A RunnableCallable needs a sync function, an async one or both.")
        own = getattr(body, "__name__", None)
        self.name = name or (None if own == "<lambda>" else own)
        self.func, self.afunc, self.tags, self.trace, self.kwargs = func, afunc, tags, trace, kwargs
        self.recurse, self.explode_args = recurse, explode_args

    def as_node(self) -> Any:
        """What the builder runs in its place: the bodies themselves, where nothing else would happen."""
        cls = type(self)
        overrides = cls.invoke is not RunnableCallable.invoke or cls.ainvoke is not RunnableCallable.ainvoke
        return self if overrides or self.trace or self.kwargs or self.explode_args else _Bodies(self)

    def _call(self, fn: Callable[..., Any], kwargs: dict[str, Any], input: Any, config: Any) -> Any:
        config = ensure_config(config)
        task = current.get()
        runtime = task.runtime if task else config[CONF].get("__pregel_runtime") or Runtime()
        offered = {
            "config": config,
            "runtime": runtime,
            "store": runtime.store,
            "writer": runtime.stream_writer,
        }
        wanted = offered.keys() & [*inspect.signature(fn).parameters][1:]
        args, more = input if self.explode_args else ((input,), {})
        return fn(*args, **{**{name: offered[name] for name in wanted}, **self.kwargs, **more, **kwargs})

    def invoke(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        if self.func is None:
            raise TypeError(f"{self.get_name()} has only an async function. Use ainvoke.")
        call = partial(self._call, self.func, kwargs)
        if self.trace:
            return self._traced(lambda input, config: call(input, config)).invoke(input, config)
        result = call(input, config)
        return result.invoke(input, config) if self.recurse and isinstance(result, Runnable) else result

    async def ainvoke(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        if (afunc := self.afunc) is None:
            return await in_thread(partial(self.invoke, input, config, **kwargs))

        async def call(input: Any, config: Any) -> Any:
            return await self._call(afunc, kwargs, input, config)

        if self.trace:
            return await self._traced(call).ainvoke(input, config)
        result = await call(input, config)
        return (
            await result.ainvoke(input, config) if self.recurse and isinstance(result, Runnable) else result
        )

    def _traced(self, call: Any) -> Runnable[Any, Any]:
        return RunnableLambda(call, name=self.get_name()).with_config(tags=[*(self.tags or ())])


class _Bodies:
    def __init__(self, runnable: RunnableCallable) -> None:
        self.runnable, self.__name__ = runnable, runnable.get_name()
        self.functions = [body for body in (runnable.func, runnable.afunc) if body is not None]
        self._actions = [to_action(body, Schema([dict])) for body in self.functions]

    @for_both_drivers
    async def __call__(self, input: Any) -> Any:
        task = current.get()
        assert isinstance(task, Task)
        return await call_action(self._actions[0 if in_sync_call() else -1], input, task)
