"""A store's row as the columns of a table, the same in every database."""

from __future__ import annotations

import sys
from array import array
from typing import Any

from aiograph.store._rows import Row

COLUMNS = "namespace, key, value, created_at, updated_at, ttl, expires_at"
"""`dims` and `vectors` follow these."""


def joined(namespace: tuple[str, ...]) -> str:
    return "".join(f"{label}." for label in namespace)


def split(text: str) -> tuple[str, ...]:
    return tuple(text.split(".")[:-1])


def bounds(prefix: tuple[str, ...]) -> tuple[str, str]:
    """The namespaces under `prefix` are from the first of these up to the second."""
    start = joined(prefix)
    return start, start[:-1] + "/"  # "/" is the character after ".".


def _little_endian(data: bytes) -> array[float]:
    numbers = array("f", data)
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers


def to_row(record: Any) -> Row:
    namespace, key, data, created_at, updated_at, ttl, expires_at, dims, packed = record
    numbers = _little_endian(packed)
    vectors = [numbers[at : at + dims] for at in range(0, len(numbers), dims or 1)]
    return Row(split(namespace), key, data, created_at, updated_at, ttl, expires_at, vectors)


def to_record(row: Row) -> tuple[Any, ...]:
    packed = _little_endian(b"".join(vector.tobytes() for vector in row.vectors)).tobytes()
    dims = len(row.vectors[0]) if row.vectors else 0
    times = row.created_at, row.updated_at, row.ttl, row.expires_at
    return joined(row.namespace), row.key, row.data, *times, dims, packed
