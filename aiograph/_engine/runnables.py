"""Calling a LangChain runnable by the path that fits the call: `invoke` under the sync calls, else `ainvoke`.

It looks only at the runnable's attributes, and so imports nothing of LangChain's.
"""

from __future__ import annotations

from collections.abc import Awaitable, Iterator
from typing import Any

from aiograph._engine.perform import NodeCall, async_code, sync_code
from aiograph._engine.run import Task
from aiograph._waits import in_sync_call


class OwnRunnable:
    """A runnable of ours. Where it is a node, the engine calls this method and builds no config for it."""

    def _as_node(self, input: Any, task: Task) -> Awaitable[Any]:
        raise NotImplementedError


def runnable_call(runnable: Any) -> NodeCall:
    if isinstance(runnable, OwnRunnable):
        return runnable._as_node
    return lambda input, task: call_runnable(runnable, input, task.config)


def is_runnable(action: Any) -> bool:
    return hasattr(action, "ainvoke") and any(cls.__name__ == "Runnable" for cls in type(action).__mro__)


async def call_runnable(runnable: Any, input: Any, config: Any = None) -> Any:
    if in_sync_call():
        if not any(map(_is_only_async, _parts(runnable))):
            try:
                return await sync_code(runnable.invoke, input, config)
            except NotImplementedError as error:
                if not _raised_by(error, getattr(runnable.invoke, "__code__", None)):
                    raise
    elif _is_only_sync(runnable):  # LangChain would run it in the loop's small default pool.
        return await sync_code(runnable.invoke, input, config)
    return await _call_async(runnable, input, config)


def _call_async(runnable: Any, input: Any, config: Any) -> Awaitable[Any]:
    return async_code(lambda: runnable.ainvoke(input, config), [*_in_turn(runnable)])


def _raised_by(error: BaseException, code: object) -> bool:
    """Whether `invoke` itself raised it: a class must define that method even if it only works async."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return trace is not None and trace.tb_frame.f_code is code


def _fields(runnable: Any) -> dict[str, Any]:
    fields: dict[str, Any] = getattr(runnable, "__dict__", {})
    return fields


def _is_only_sync(runnable: Any) -> bool:
    fields = _fields(runnable)
    is_plain = type(runnable).__name__ in ("RunnableLambda", "StructuredTool", "Tool")
    return is_plain and not (fields.get("afunc") or fields.get("coroutine"))


def _is_only_async(runnable: Any) -> bool:
    fields = _fields(runnable)
    pairs = (("afunc", "func"), ("coroutine", "func"), ("_atransform", "_transform"))
    return any(fields.get(asynchronous) and not fields.get(sync) for asynchronous, sync in pairs)


def _parts(value: Any, depth: int = 12) -> Iterator[Any]:
    """A runnable, and those that it is made of."""
    inner: Any = ()
    if type(value) in (list, tuple):
        inner = value
    elif type(value) is dict:
        inner = value.values()
    elif hasattr(type(value), "ainvoke"):
        yield value
        inner = _fields(value).values()
    for part in inner if depth else ():
        yield from _parts(part, depth - 1)


def _in_turn(runnable: Any) -> Iterator[Any]:
    """A runnable, and the parts of it that run one after another."""
    yield runnable
    fields = _fields(runnable)
    for part in (fields.get("bound"), fields.get("first"), *(fields.get("middle") or ()), fields.get("last")):
        if part is not None:
            yield from _in_turn(part)
