"""The key under which a namespace's checkpoints are stored.

A namespace names every graph around its own. Spelled out in each row, nested graphs would take space that
grows with the square of their depth, and PostgreSQL cannot index a very long one. So a long namespace gets a
short key, and its checkpoints keep the whole name as a value, which shares pieces with those around it.
"""

from __future__ import annotations

from hashlib import blake2b

KEPT = 256
"""A key begins with this many characters of its namespace, so that namespaces can be found by prefix."""
_KEY_LENGTH = KEPT + 33


def is_long(ns: str) -> bool:
    return len(ns) >= _KEY_LENGTH


def key_of(ns: str) -> str:
    if not is_long(ns):
        return ns
    return f"{ns[:KEPT]}#{blake2b(ns.encode('utf-8', 'surrogatepass'), digest_size=16).hexdigest()}"


def keys_of(ns: str) -> list[str]:
    """Where its checkpoints may be, the newer ones first. Format 1 spelled every namespace out."""
    return [key_of(ns), ns] if is_long(ns) else [ns]
