"""JSON as the server sends and matches it."""

from __future__ import annotations

from typing import Any

from aiograph._json import encode

__all__ = ["contains", "encode"]


def contains(value: Any, part: Any) -> bool:
    """Whether `value` has all that `part` has, at any depth."""
    if isinstance(part, dict):
        return isinstance(value, dict) and all(k in value and contains(value[k], part[k]) for k in part)
    if isinstance(part, list):
        return isinstance(value, list) and all(any(contains(item, each) for item in value) for each in part)
    return bool(value == part) and isinstance(value, bool) == isinstance(part, bool)
