"""The cache policy: keys for actions and inputs, and running identical calls only once."""

from __future__ import annotations

import asyncio
import functools
import inspect
import re
import threading
from collections.abc import Mapping
from hashlib import blake2b
from types import CodeType
from typing import Any

from aiograph._engine.plan import AsyncInvoke, HasPlan
from aiograph._engine.task import Task
from aiograph._threads import wake
from aiograph.types import CachePolicy, Command

_PLAIN = (str, bytes, int, float, bool, type(None))
_SETTINGS = (*_PLAIN, tuple, list, dict, set, frozenset)
_GENERATED_ID = re.compile(r"'lc_[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}'")
"""The random id that LangChain gives to each message and content block that is made without one."""
_in_flight: dict[tuple[int, Any], list[asyncio.Future[None]]] = {}
_lock = threading.Lock()


def cache_namespace(name: str, action: Any) -> tuple[str, ...]:
    """Where a node's results are cached. Other code, or the same code with other settings, has its own."""
    return ("aiograph", name, _digest(_identity(action, set()), generated_ids=False))


def with_cache(
    call: AsyncInvoke, policy: CachePolicy, namespace: tuple[str, ...], *, spread: bool
) -> AsyncInvoke:
    """With `spread`, the input is the positional and keyword arguments of a function."""

    async def cached(input: Any, task: Task) -> Any:
        cache = task.run.cache
        if cache is None:
            return await call(input, task)
        subject = input
        if policy.key_func is not None:
            subject = policy.key_func(*input[0], **input[1]) if spread else policy.key_func(input)
        try:
            key = (namespace, fingerprint((task.run.user, subject) if task.run.user else subject))
        except (TypeError, RecursionError) as error:
            raise TypeError(
                f"The input of {task.node.name!r} cannot be a cache key ({error}). "
                "Give its CachePolicy a key_func that returns a string."
            ) from error
        flight = (id(cache), key)
        while not await _take_turn(flight):
            if found := await cache.aget([key]):
                task.cached = True
                return found[key]
        try:
            if found := await cache.aget([key]):
                task.cached = True
                return found[key]
            result = await call(input, task)
            if not _was_answered(task):  # An answer belongs to its question, not to an equal input.
                await cache.aset({key: (_with_pushed(task, result), policy.ttl)})
            return result
        finally:
            with _lock:
                waiters = _in_flight.pop(flight)
            for waiter in waiters:
                wake(waiter)

    return cached


def _was_answered(task: Task) -> bool:
    """Whether its result can rest on an answer, also to a subgraph or a call that an earlier run finished."""
    return bool(task.asked or ((task.subgraphs or task.calls is not None) and task.top.answers))


def _with_pushed(task: Task, result: Any) -> Any:
    """A result that also makes the writes which the node pushed before it returned."""
    if not task.pushed:
        return result
    return [Command(update=[*task.pushed]), *(result if type(result) in (list, tuple) else [result])]


async def _take_turn(flight: tuple[int, Any]) -> bool:
    """Become the one who makes this call, or wait for the one who does and return False."""
    with _lock:
        if flight not in _in_flight:
            _in_flight[flight] = []
            return True
        landed = asyncio.get_running_loop().create_future()
        _in_flight[flight].append(landed)
    await landed
    return False


def fingerprint(value: Any, *, generated_ids: bool = True) -> str:
    """The same text, in any process, for equal values of equal types.

    Without `generated_ids`, it is also the same for messages that the same code makes anew.
    """
    return _digest(_canonical(value), generated_ids=generated_ids)


def _digest(value: Any, *, generated_ids: bool) -> str:
    text = ascii(value) if generated_ids else _GENERATED_ID.sub("id", ascii(value))
    return blake2b(text.encode(), digest_size=16).hexdigest()


def _name(value: Any) -> str:
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"


def _canonical(value: Any) -> Any:
    cls = type(value)
    if cls in _PLAIN:
        return value
    if isinstance(value, Mapping):
        return _name(cls), sorted(((_canonical(k), _canonical(v)) for k, v in value.items()), key=ascii)
    if isinstance(value, set | frozenset):
        return _name(cls), sorted(map(_canonical, value), key=ascii)
    if isinstance(value, list | tuple):
        return _name(cls), [*map(_canonical, value)]
    if isinstance(value, type) or inspect.isroutine(value):
        return _identity(value, set())
    parts = value.__reduce_ex__(2)
    if isinstance(parts, str):
        return parts
    return _name(cls), _canonical(parts[1:3]), [_canonical([*items]) for items in parts[3:5] if items]


def _identity(action: Any, seen: set[int], depth: int = 0) -> Any:
    """An action's code, and the settings that it has captured as they are when its graph is compiled."""
    if type(action) in _PLAIN:
        return action
    if id(action) in seen or len(seen) > 1000 or depth > 50:
        return None
    seen.add(id(action))

    def each(values: Any) -> list[Any]:
        return [_identity(value, seen, depth + 1) for value in values]

    if isinstance(action, tuple | list):
        return each(action)
    if isinstance(action, frozenset | set):
        return sorted(each(action), key=ascii)
    if isinstance(action, CodeType):
        return action.co_code, action.co_names, each(action.co_consts)
    if isinstance(action, functools.partial):
        return each((action.func, *action.args, *action.keywords, *action.keywords.values()))
    if inspect.ismethod(action):
        return each((action.__func__, action.__self__))
    if inspect.isfunction(action):
        cells = [c.cell_contents for c in action.__closure__ or () if "empty" not in repr(c)]
        defaults = (*(action.__defaults__ or ()), *(action.__kwdefaults__ or {}).values())
        return _name(action), each((action.__code__, *cells, *defaults))
    if isinstance(action, HasPlan):
        return [(name, _identity(node.source, seen)) for name, node in action._plan.nodes.items()]
    if isinstance(action, type) or inspect.isroutine(action) or inspect.ismodule(action):
        return _name(action)
    if isinstance(action, dict):
        return each((*action, *action.values()))
    code = inspect.getattr_static(type(action), "__call__", None)
    settings = [v for v in getattr(action, "__dict__", {}).values() if type(v) in _SETTINGS or callable(v)]
    return _name(type(action)), each((code, *settings))
