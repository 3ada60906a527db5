"""Declaring routes. One declaration gives the route, the checks of its input and its OpenAPI entry."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints

from starlette.requests import Request

from aiograph.server._service import Service

_Handler = TypeVar("_Handler", bound=Callable[..., Awaitable[Any]])


@dataclass(slots=True)
class ApiCall:
    """A request that has been let in."""

    request: Request
    service: Service
    owner: str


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
