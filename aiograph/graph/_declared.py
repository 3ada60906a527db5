"""Compiling what a node has declared with `reads=` and `writes=`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from aiograph._core.access import visible
from aiograph._core.copies import data_apart
from aiograph._core.schema import Reader, Schema, builder_of
from aiograph._core.wiring import Access, Action
from aiograph._hints import defaults_of
from aiograph._suggest import suggest
from aiograph.constants import END
from aiograph.graph._specs import Blueprint, annotations_of, command_targets


def key_names(argument: str, node: str, given: Any) -> Sequence[str] | None:
    if given is None:
        return None
    if not isinstance(given, list | tuple | set | frozenset) or not all(isinstance(k, str) for k in given):
        raise TypeError(f"{argument}= of {node!r} takes a list of keys, such as ['text'], not {given!r}.")
    return [*given]


def access_of(builder: Blueprint, name: str, schema: Schema) -> Access | None:
    spec = builder.nodes[name]
    if spec.reads is None and spec.writes is None:
        return None
    if schema.is_root:
        raise ValueError(f"reads= and writes= of {name!r} need a state with keys, such as a TypedDict.")
    _check_keys("reads", name, spec.reads, [*schema.keys, *schema.computed])
    _check_keys("writes", name, spec.writes, schema.keys)
    reads = schema.writable if spec.reads is None else schema.writable.intersection(spec.reads)
    routers, own = builder.branches.get(name, {}).values(), spec.input_schema or builder.state_schema
    is_fed = any(target == name for _, target in (*builder.edges, *builder._joins))
    for cls in ([own] if is_fed or reads else []) + [router.input_schema or own for router in routers]:
        _check_can_be_built(name, cls, reads, schema)
    handler = spec.policies.over(builder._defaults).handler
    destinations = frozenset((*(spec.ends or ()), *command_targets(annotations_of(handler)[1]))) - {END}
    routes = (builder.nodes if router.ends is None else router.ends.values() for router in routers)
    writes = None if spec.writes is None else frozenset(spec.writes)
    return Access(reads, writes, destinations, destinations.union(*routes) - {END}, handler is not None)


def _check_keys(argument: str, name: str, keys: Sequence[str] | None, known: Collection[str]) -> None:
    for key in keys or ():
        if key not in known:
            raise ValueError(f"{argument}= of {name!r} has the unknown key {key!r}. {suggest(key, known)}")


def _check_can_be_built(name: str, cls: Any, reads: frozenset[str], schema: Schema) -> None:
    if builder_of(cls) is None:
        return
    if lacking := sorted({*schema.keys_of(cls)} - reads - {key for key, _ in defaults_of(cls)}):
        raise ValueError(
            f"Node {name!r} gets a {getattr(cls, '__name__', cls)}, which cannot be made without {lacking}. "
            "Add them to its reads=, or give those fields defaults."
        )


def reading(read: Reader, access: Access | None) -> Reader:
    return read if access is None else lambda values, remaining: read(visible(access, values), remaining)


def on_a_copy(action: Action, access: Access | None) -> Action:
    """A change in place would be a write that nothing orders, so it must reach no other task."""
    invoke = action.invoke
    return (
        action
        if access is None
        else replace(action, invoke=lambda input, task: invoke(data_apart(input), task))
    )
