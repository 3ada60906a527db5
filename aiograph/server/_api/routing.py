"""Declaring routes. One declaration gives the route, the checks of its input and its OpenAPI entry."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, TypeVar, get_type_hints

import msgspec
from starlette.requests import Request

from aiograph.server._access import Caller
from aiograph.server._api.parsing import Object
from aiograph.server._service import Service

_Handler = TypeVar("_Handler", bound=Callable[..., Awaitable[Any]])


@dataclass(slots=True)
class ApiCall:
    """A request that has been let in."""

    request: Request
    service: Service
    caller: Caller


@dataclass(frozen=True, slots=True)
class Endpoint:
    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    body: Any
    query: Any
    media_type: str | None
    """What it returns, or `None` for a 204."""
    guarded: bool


class Routes(list[Endpoint]):
    def add(
        self, method: str, path: str, *, returns: str | None = "application/json", guarded: bool = True
    ) -> Callable[[_Handler], _Handler]:
        """A handler takes an `ApiCall`, the path's parameters, and optional structs `body` and `query`.

        It returns a response, or a value to send as JSON.
        """

        def declare(handler: _Handler) -> _Handler:
            hints = get_type_hints(handler)
            self.append(
                Endpoint(method, path, handler, hints.get("body"), hints.get("query"), returns, guarded)
            )
            return handler

        return declare


_REFUSAL = {
    "description": "Refused. `detail` names the cause.",
    "content": {
        "application/json": {"schema": {"type": "object", "properties": {"detail": {"type": "string"}}}}
    },
}


def document(endpoints: Sequence[Endpoint], root_path: str) -> Object:
    kinds = [*dict.fromkeys(kind for each in endpoints for kind in (each.body, each.query) if kind)]
    references, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    paths: Object = {}
    for endpoint in endpoints:
        operation = _operation(endpoint, dict(zip(kinds, references, strict=True)), schemas)
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "aiograph", "version": version("aiograph")},
        "servers": [{"url": root_path or "/"}],
        "security": [{}, {"bearer": []}, {"key": []}],
        "paths": dict(sorted(paths.items())),
        "components": {
            "schemas": schemas,
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "key": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
            },
        },
    }


def _operation(endpoint: Endpoint, references: dict[Any, Object], schemas: Object) -> Object:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", endpoint.path)
    ]
    if endpoint.query is not None:
        query = schemas[endpoint.query.__name__]
        parameters += (
            {"name": name, "in": "query", "required": name in query["required"], "schema": schema}
            for name, schema in query["properties"].items()
        )
    success: Object = {"204": {"description": "Done."}}
    if endpoint.media_type is not None:
        success = {"200": {"description": "Done.", "content": {endpoint.media_type: {}}}}
    operation: Object = {
        "summary": endpoint.handler.__doc__,
        "tags": [endpoint.handler.__module__.rpartition(".")[2]],
        "parameters": parameters,
        "responses": {**success, "4XX": _REFUSAL},
    }
    if endpoint.body is not None:
        operation["requestBody"] = {"content": {"application/json": {"schema": references[endpoint.body]}}}
    return operation
