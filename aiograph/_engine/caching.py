"""The cache policy: reusing a result for an equal input, and running identical calls only once."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextvars import ContextVar
from functools import cache as once
from typing import Any

from aiograph._core.position import EMPTY
from aiograph._engine.fingerprints import Code, fingerprint
from aiograph._engine.perform import NodeCall
from aiograph._engine.run import PREVIOUS, Task
from aiograph._suggest import suggest
from aiograph._waits import Signal
from aiograph.types import CachePolicy, Command

_in_flight: dict[tuple[int, Any], Signal] = {}
renewed: ContextVar[Mapping[Any, str | None]] = ContextVar("aiograph_renewed", default=EMPTY)
"""The namespaces whose results a batch's rerun replaces, each with the name of that rerun."""


def with_cache(
    call: NodeCall, policy: CachePolicy, name: str, source: Any, spread: bool
) -> tuple[NodeCall, tuple[str, ...]]:
    """The cached call, and its namespace. Other code, or the same code with other settings, has its own.

    With `spread`, the input is the positional and keyword arguments of a function.
    """
    code = Code(source)
    namespace, modules = ("aiograph", name, code.digest()), sorted(code.modules)
    if code.unreadable:
        warnings.warn(
            f"The cached node {name!r} holds a {min(code.unreadable)}, whose content cannot be read. Its "
            "results are reused only by this compiled graph. To share them, refer to that object by a global "
            "name or pass it in the call's context.",
            RuntimeWarning,
            stacklevel=1,
        )

    takes_previous = not spread and "previous" in getattr(
        getattr(source, "__code__", None), "co_varnames", ()
    )
    bound_later = once(code.bound_later)

    async def cached(input: Any, task: Task) -> Any:
        cache, user = task.run.settings.cache, task.run.settings.user
        if cache is None:
            return await call(input, task)
        subject = input
        if policy.key_func is not None:
            subject = policy.key_func(*input[0], **input[1]) if spread else policy.key_func(input)
        if takes_previous:
            subject = subject, task.position.values.get(PREVIOUS)
        if policy.version is not None or policy.context or policy.configurable:
            subject = subject, _settings_named(policy, task)
        try:
            key = usual = (namespace, fingerprint((modules, user, subject, *bound_later())))
        except (TypeError, RecursionError) as error:
            raise TypeError(
                f"The input of {task.node.name!r} cannot be a cache key ({error}). "
                "Give its CachePolicy a key_func that returns a string."
            ) from error
        if (rerun := renewed.get().get(namespace)) is not None:
            key = (namespace, key[1] + rerun)
        flight, landed = (id(cache), key), Signal()
        while (other := _in_flight.setdefault(flight, landed)) is not landed:
            await other.wait()
            if found := await cache.aget([key]):
                task.attempt.cached = True
                return found[key]
        try:
            if found := await cache.aget([key]):
                task.attempt.cached = True
                return found[key]
            result = await call(input, task)
            if not _rests_on_thread(task):
                await cache.aset(dict.fromkeys((key, usual), (_with_pushed(task, result), policy.ttl)))
            return result
        finally:
            del _in_flight[flight]
            landed.set()

    return cached, namespace


def _settings_named(policy: CachePolicy, task: Task) -> str:
    context, configurable = task.run.settings.context, task.run.config["configurable"]
    named = {("configurable", key): configurable[key] for key in policy.configurable if key in configurable}
    for key in () if context is None else policy.context:
        if isinstance(context, Mapping):
            named.update({("context", key): context[key]} if key in context else {})
        elif hasattr(context, key):
            named["context", key] = getattr(context, key)
        else:
            nearest = suggest(key, (name for name in dir(context) if not name.startswith("_")))
            raise ValueError(
                f"The CachePolicy of {task.node.name!r} names {key!r}, which the context lacks. {nearest}"
            )
    try:
        return fingerprint((policy.version, named))
    except (TypeError, RecursionError) as error:
        raise ValueError(
            f"A value that the CachePolicy of {task.node.name!r} names cannot be a cache key ({error}). "
            "Name a plain value instead, such as the model's name and not its client."
        ) from error


def _rests_on_thread(task: Task) -> bool:
    """Whether its result can rest on more than its input: on an answer, an edit, a budget or earlier work."""
    is_resumed = task.position.origin == task.run.loaded_origin
    return task.attempt.asked or task.attempt.starved or (task.attempt.counts is not None and is_resumed)


def _with_pushed(task: Task, result: Any) -> Any:
    """A result that also makes the writes which the node pushed before it returned."""
    if not task.pushed or task.node.gives_result:
        return result
    return [Command(update=[*task.pushed]), *(result if type(result) in (list, tuple) else [result])]
