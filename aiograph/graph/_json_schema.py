"""A schema class as JSON Schema: by Pydantic where it is installed, and by msgspec otherwise."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

import typing_extensions

from aiograph._hints import fields_of, unwrap


def json_schema(schema: Any) -> dict[str, Any]:
    if typing_extensions.is_typeddict(schema):
        # Pydantic refuses typing.TypedDict before Python 3.12, and one odd key should not hide the others.
        required = schema.__required_keys__
        keys = {
            name: bare if name in required else typing_extensions.NotRequired[bare]
            for name, hint in (fields_of(schema) or {}).items()
            for bare in [unwrap(hint)[0] if _describe(unwrap(hint)[0]) is not None else Any]
        }
        define: Any = typing_extensions.TypedDict
        schema = define(schema.__name__, keys)
    return _describe(schema) or {"title": getattr(schema, "__name__", "State")}


def _describe(hint: Any) -> dict[str, Any] | None:
    try:
        if find_spec("pydantic") is not None:
            from pydantic import TypeAdapter

            return TypeAdapter(hint).json_schema()
        import msgspec

        return msgspec.json.schema(hint)
    except Exception:  # Each library has errors of its own for a type that JSON cannot express.
        return None
