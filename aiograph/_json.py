"""Any value as JSON. Nothing here goes the other way: a request is only ever plain data."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import msgspec

from aiograph.types import Send

_DEPTH = 100


def _plain(value: Any) -> Any:
    """One level of a value that msgspec does not know."""
    if hasattr(value, "content_blocks") and hasattr(value, "__pydantic_extra__"):
        return {**value.__dict__, **(value.__pydantic_extra__ or {})}  # A message, without a slow dump.
    if hasattr(value, "model_dump") and not isinstance(value, type):
        try:
            return value.model_dump(mode="json")
        except ValueError:
            return value.model_dump()
    if isinstance(value, Send):
        return {"node": value.node, "input": value.arg}
    if isinstance(value, BaseException):
        return type(value).__name__
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, deque | range):
        return list(value)
    if isinstance(value, PurePath):
        return str(value)
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, str):
        return str.__str__(value)
    for base in (int, float):
        if isinstance(value, base):
            return base(value)
    return f"<{type(value).__name__}>"  # Its repr may hold a secret.


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def encode(value: Any) -> bytes:
    try:
        return _encode(value)
    except (TypeError, ValueError, RecursionError):
        return _encode(_mended(value, ()))


def _mended(value: Any, above: tuple[int, ...]) -> Any:
    """`value` without what JSON cannot hold: odd keys, lone surrogates and cycles."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    try:
        return msgspec.Raw(_encode(value))
    except (TypeError, ValueError, RecursionError):
        if id(value) in above or len(above) > _DEPTH:
            return f"<{type(value).__name__}>"
    above += (id(value),)
    if isinstance(value, dict):
        return {_mended(str(key), above): _mended(item, above) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_mended(item, above) for item in value]
    if dataclasses.is_dataclass(value):
        return {field.name: _mended(getattr(value, field.name), above) for field in dataclasses.fields(value)}
    return _mended(_plain(value), above)
