"""The "did you mean" part of error messages."""

from __future__ import annotations

from collections.abc import Iterable

_LISTED = 12


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence that gives the valid name nearest to `name`, or the valid names if none is near."""
    from difflib import get_close_matches

    names = list(valid)
    if near := get_close_matches(str(name), names, n=1, cutoff=0.5):
        return f"Did you mean {near[0]!r}?"
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return f"Valid names: {', '.join(map(repr, names[:_LISTED])) or 'none'}{more}."
