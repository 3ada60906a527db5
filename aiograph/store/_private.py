"""One caller's part of a store."""

from __future__ import annotations

from collections.abc import Iterable
from copy import copy
from typing import Any

from aiograph.store.base import BaseStore, Item, ListNamespacesOp, MatchCondition, Op


class PrivateStore(BaseStore):
    """Keeps every namespace under a first label that stands for the caller, who never sees it."""

    def __init__(self, store: BaseStore, owner: str) -> None:
        self._store = store
        self._label = "@" + owner.replace("%", "%25").replace(".", "%2E")
        self.supports_ttl = store.supports_ttl
        self.ttl_config = store.ttl_config

    def batch(self, ops: Iterable[Op]) -> list[Any]:
        return [*map(_outside, self._store.batch([*map(self._inside, ops)]))]

    async def abatch(self, ops: Iterable[Op]) -> list[Any]:
        return [*map(_outside, await self._store.abatch([*map(self._inside, ops)]))]

    def _inside(self, op: Any) -> Any:
        if not isinstance(op, ListNamespacesOp):
            return op._replace(**{op._fields[0]: (self._label, *op[0])})
        conditions = [MatchCondition("prefix", (self._label,))]
        for kind, path in op.match_conditions or ():
            # A suffix gets a wildcard before it, so that it cannot match the label itself.
            conditions.append(MatchCondition(kind, (self._label if kind == "prefix" else "*", *path)))
        depth = None if op.max_depth is None else op.max_depth + 1
        return op._replace(match_conditions=tuple(conditions), max_depth=depth)


def _outside(result: Any) -> Any:
    if isinstance(result, list):
        return [*map(_outside, result)]
    if isinstance(result, tuple):
        return result[1:]
    if result is None:
        return None
    item: Item = copy(result)
    item.namespace = item.namespace[1:]
    return item


def store_for(owner: str, store: BaseStore) -> BaseStore:
    """A node may pass its own store on to a graph that it compiles. That one is private already."""
    return PrivateStore(store, owner) if owner and not isinstance(store, PrivateStore) else store
