"""The key under which a namespace's checkpoints are stored.

A namespace names every graph around its own. Spelled out in each row, nested graphs would take space that
grows with the square of their depth, and PostgreSQL cannot index a very long one. So a long namespace gets a
short key, and its checkpoints keep the whole name as a value, which shares pieces with those around it.
"""

from __future__ import annotations

from aiograph._ids import digest

KEPT = 256
"""A key begins with this many characters of its namespace, so that namespaces can be found by prefix."""
_KEY_LENGTH = KEPT + 33


def is_long(ns: str) -> bool:
    return len(ns) >= _KEY_LENGTH


def key_of(ns: str) -> str:
    return f"{ns[:KEPT]}#{digest(ns)}" if is_long(ns) else ns


def keys_of(ns: str) -> list[str]:
    """Where its checkpoints may be, the newer ones first. Format 1 spelled every namespace out."""
    return [key_of(ns), ns] if is_long(ns) else [ns]
