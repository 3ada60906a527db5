"""What a search's `filter` and a listing's conditions match."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from aiograph._suggest import suggest
from aiograph.store._ops import ListNamespacesOp, MatchCondition


def _ordered(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], bool]:
    def test(value: Any, bound: Any) -> bool:
        try:
            return bool(compare(float(value), float(bound)))
        except (TypeError, ValueError, OverflowError):
            try:
                return bool(compare(value, bound))  # Dates, and dates as text.
            except TypeError:
                return False

    return test


_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "$eq": operator.eq,
    "$ne": operator.ne,
    "$gt": _ordered(operator.gt),
    "$gte": _ordered(operator.ge),
    "$lt": _ordered(operator.lt),
    "$lte": _ordered(operator.le),
    "$in": lambda value, options: value in list(options),
    "$nin": lambda value, options: value not in list(options),
}


def check_filter(wanted: object) -> None:
    """Raise if the filter is wrong, whether or not an item would get as far as the wrong part."""
    if isinstance(wanted, list | tuple):
        for part in wanted:
            check_filter(part)
    for key, part in wanted.items() if isinstance(wanted, Mapping) else ():
        if key in ("$in", "$nin") and not isinstance(part, Iterable):
            raise ValueError(f"In a filter, {key} takes a list of values, not {part!r:.80}.")
        if key not in _OPERATORS:
            if str(key).startswith("$"):
                raise ValueError(f"A filter has no operator {key!r:.80}. {suggest(key, _OPERATORS)}")
            check_filter(part)


def _at(value: Mapping[Any, Any], key: object) -> Any:
    """`"user.role"` is a path, unless the value has that very key."""
    if key in value or not isinstance(key, str):
        return value.get(key)
    found: Any = value
    for step in key.split("."):
        found = found.get(step) if isinstance(found, Mapping) else None
    return found


def matches(value: Any, wanted: Any) -> bool:
    """Whether `value` equals `wanted`, where a dict names only some keys, or holds operators."""
    if isinstance(wanted, list | tuple):
        return (
            isinstance(value, list | tuple) and len(value) == len(wanted) and all(map(matches, value, wanted))
        )
    if not isinstance(wanted, Mapping):
        return bool(value == wanted)
    for key, part in wanted.items():
        if key in _OPERATORS:
            if not _OPERATORS[key](value, part):
                return False
        elif not (isinstance(value, Mapping) and matches(_at(value, key), part)):
            return False
    return True


def _meets(namespace: tuple[str, ...], condition: MatchCondition) -> bool:
    path = condition.path
    if len(namespace) < len(path):
        return False
    labels = namespace if condition.match_type == "prefix" else namespace[len(namespace) - len(path) :]
    return all(wanted in ("*", label) for wanted, label in zip(path, labels, strict=False))


def select_namespaces(namespaces: Iterable[tuple[str, ...]], op: ListNamespacesOp) -> list[tuple[str, ...]]:
    conditions = op.match_conditions or ()
    found = {each[: op.max_depth] for each in namespaces if all(_meets(each, c) for c in conditions)}
    return sorted(found)[op.offset : op.offset + op.limit]
