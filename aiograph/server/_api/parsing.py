"""From a request's bytes to checked structs of plain data."""

from __future__ import annotations

import re
from functools import cache
from typing import Annotated, Any, TypeAlias

import msgspec
from starlette.requests import Request

from aiograph._suggest import suggest
from aiograph.server._limits import Limits
from aiograph.server._problems import Problem

Limit: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=1000)]
Offset: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Object: TypeAlias = dict[str, Any]

_UNKNOWN = re.compile(r"Object contains unknown field `(.*)`$")


class Fields(msgspec.Struct, forbid_unknown_fields=True):
    """A body or a query. A field that is `null` counts as left out."""


async def read_bytes(request: Request, limits: Limits) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > limits.body_bytes:
        raise _too_large(limits)
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > limits.body_bytes:
            raise _too_large(limits)
    return bytes(data)


def _too_large(limits: Limits) -> Problem:
    return Problem(413, f"The body is over this server's limit of {limits.body_bytes} bytes.")


def parse_body(data: bytes, kind: Any, limits: Limits) -> Any:
    if len(data) > limits.body_bytes:
        raise _too_large(limits)
    try:
        value = msgspec.json.decode(data) if data else {}
        too_deep = data.count(b"{") + data.count(b"[") > limits.nesting and _is_deeper(value, limits.nesting)
    except RecursionError:
        too_deep = True
    except ValueError as error:
        raise Problem(422, f"The body is not JSON in UTF-8: {error}.") from None
    if too_deep:
        raise Problem(422, f"The body is nested deeper than this server's limit of {limits.nesting} levels.")
    return checked(value, kind, "body")


def _is_deeper(value: Any, limit: int) -> bool:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(limit):
        inside = (item.values() if type(item) is dict else item for item in level)
        level = [item for items in inside for item in items if type(item) in (dict, list)]
        if not level:
            return False
    return True


def read_query(request: Request, kind: Any) -> Any:
    value: Object = {}
    for name, text in request.query_params.multi_items():
        if name not in _lists(kind):
            value[name] = text or None
        elif text:  # One client repeats the name, another sends JSON, and a third uses commas.
            value.setdefault(name, []).extend(re.findall(r'[^\[\]",\s]+', text))
    return checked(value, kind, "query", strict=False)


@cache
def _lists(kind: Any) -> frozenset[str]:
    return frozenset(field.name for field in msgspec.structs.fields(kind) if field.default_factory is list)


def checked(value: Any, kind: Any, place: str, *, strict: bool = True) -> Any:
    if isinstance(value, dict) and hasattr(kind, "__struct_fields__"):
        value = {name: item for name, item in value.items() if item is not None}
    try:
        return msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        problem = f"{error}.".replace("`$.", "`").replace("`$", f"`{place}")
        if (unknown := _UNKNOWN.match(str(error))) and hasattr(kind, "__struct_fields__"):
            problem += f" {suggest(unknown[1], kind.__struct_fields__)}"
        elif problem.startswith("Invalid enum value"):
            problem += " /openapi.json lists the values that this server supports."
        raise Problem(422, f"Invalid {place}: {problem}") from None
