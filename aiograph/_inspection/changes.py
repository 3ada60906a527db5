"""How two states differ, as far as their JSON shows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from aiograph._json import encode

Change = dict[str, Any]
"""A `path` of keys and indexes, with `before`, `after` or both."""


def changes(before: Any, after: Any) -> list[Change]:
    return [*_between(msgspec.json.decode(encode(before)), msgspec.json.decode(encode(after)), ())]


def _between(old: Any, new: Any, path: tuple[str | int, ...]) -> Iterator[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            if key not in new:
                yield {"path": (*path, key), "before": old[key]}
            elif key not in old:
                yield {"path": (*path, key), "after": new[key]}
            else:
                yield from _between(old[key], new[key], (*path, key))
    elif isinstance(old, list) and isinstance(new, list):
        yield from _between_lists(old, new, path)
    elif type(old) is not type(new) or old != new:
        yield {"path": path, "before": old, "after": new}


def _between_lists(old: list[Any], new: list[Any], path: tuple[str | int, ...]) -> Iterator[Change]:
    """What the two begin and end with is left out. The items between are compared by position."""
    start, old_end, new_end = 0, len(old), len(new)
    while start < min(old_end, new_end) and encode(old[start]) == encode(new[start]):
        start += 1
    while start < min(old_end, new_end) and encode(old[old_end - 1]) == encode(new[new_end - 1]):
        old_end, new_end = old_end - 1, new_end - 1
    for index in range(start, max(old_end, new_end)):
        if index >= new_end:
            yield {"path": (*path, index), "before": old[index]}
        elif index >= old_end:
            yield {"path": (*path, index), "after": new[index]}
        else:
            yield from _between(old[index], new[index], (*path, index))
