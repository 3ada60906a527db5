"""Holding a node to what it has declared with `reads=` and `writes=`. That holds with and without overlap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aiograph._core.copies import apart, data_apart
from aiograph._core.position import Outcome, Target, Write
from aiograph._core.schema import Schema, Values
from aiograph._core.step import reduce
from aiograph._core.wiring import Access, Due, Node, Router
from aiograph.errors import InvalidUpdateError
from aiograph.types import Command, Send


def visible(access: Access, values: Values) -> Values:
    return {key: value for key, value in values.items() if key in access.reads}


def routers_view(schema: Schema, access: Access, values: Values, due: Due, outcome: Outcome) -> Values:
    """The keys that the node reads, and its own writes to those and to keys without a reducer."""
    writes = [(k, v) for k, v in outcome.writes or () if k in access.reads or k not in schema.reducers]
    view: Values = data_apart(
        reduce(schema, visible(access, values), [(due, Outcome(writes=writes))], apart)[0]
    )
    return view


def check_update(
    node: Node, writes: Sequence[Write], goto: Sequence[Target], upward: Sequence[Command[Any]]
) -> None:
    access = node.access
    if access is None or access.writes is None:
        return
    if strays := sorted({key for key, _ in writes} - access.writes):
        raise InvalidUpdateError(
            f"Node {node.name!r} wrote {', '.join(map(repr, strays))}, but declares "
            f"writes={sorted(access.writes)}. Add that to writes=, or return only the keys that it changes. "
            "A subgraph does so with echo=False."
        )
    if upward:
        raise InvalidUpdateError(
            f"Node {node.name!r} declares writes=, so it cannot send a Command to the parent graph. "
            "Leave writes= out."
        )
    for name in map(name_of, goto):
        if name not in access.destinations:
            raise InvalidUpdateError(
                f"Node {node.name!r} declares writes=, so it must also declare where its commands lead. "
                f"Give it destinations={sorted({*access.destinations, name})}."
            )


def check_routes(node: Node, router: Router, routes: Sequence[Target]) -> None:
    """Only a `Send` can get past a path map."""
    if node.access is not None and node.access.writes is not None and router.ends is not None:
        for name in {*map(name_of, routes)}.difference(router.ends.values()):
            raise InvalidUpdateError(
                f"Node {node.name!r} declares writes=, so its router {router.name!r} must keep to its path "
                f"map. Add {name!r} to that."
            )


def name_of(target: Target) -> str:
    return target.node if isinstance(target, Send) else target
