"""Paths that pick the text to embed out of a value: `a.b`, `a[0]`, `a[*].b`, `*`, `{a,b.c}` and `$`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any


def tokenize_path(path: str) -> list[str]:
    """The steps of `path`."""
    return re.findall(r"\[[^\]]*\]|\{[^}]*\}|[^.\[{]+", path)


def get_text_at_path(obj: Any, path: str | list[str]) -> list[str]:
    """The text of each value at `path` in `obj`. What is not a string or a number is given as JSON."""
    return [
        str(value)
        if isinstance(value, str | int | float)
        else json.dumps(value, sort_keys=True, ensure_ascii=False, default=str)
        for value in _follow(obj, tokenize_path(path) if isinstance(path, str) else path)
        if value is not None
    ]


def _follow(value: Any, steps: list[str]) -> Iterator[Any]:
    if not steps:
        yield value
        return
    step, *rest = steps
    found: Any = ()
    if step == "$":
        found = [value]
    elif step.startswith("{"):
        found = (
            part for path in step[1:-1].split(",") for part in _follow(value, tokenize_path(path.strip()))
        )
    elif isinstance(value, Mapping):
        found = value.values() if step == "*" else [value.get(step)]
    elif isinstance(value, list | tuple):
        if step in ("*", "[*]"):
            found = value
        elif re.fullmatch(r"\[-?\d+\]", step) and -len(value) <= int(step[1:-1]) < len(value):
            found = [value[int(step[1:-1])]]
    for part in found:
        yield from _follow(part, rest)
