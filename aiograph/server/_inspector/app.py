"""The inspector's routes: its files, which anyone may load, and its data, which passes the guard."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import cache
from importlib.resources import files
from typing import get_type_hints

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from aiograph.checkpoint.base import BaseCheckpointSaver
from aiograph.server._api.parsing import read_query
from aiograph.server._guard import Guard
from aiograph.server._inspector.data import ROUTES
from aiograph.server._inspector.view import View
from aiograph.server._problems import Problem, explained
from aiograph.server._responses import Json

_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@cache
def _files() -> dict[str, bytes]:
    page = files("aiograph.server._inspector") / "page"
    return {file.name: file.read_bytes() for file in page.iterdir() if file.name.rpartition(".")[2] in _TYPES}


def inspector_routes(admit: Callable[[Request], Awaitable[View]]) -> list[Route]:
    """All addresses are relative, so they hold wherever the server is mounted."""

    async def enter(request: Request) -> Response:
        return RedirectResponse("inspector/")

    async def file(request: Request) -> Response:
        if (name := request.path_params["name"] or "index.html") not in _files():
            return Json({"detail": f"The inspector has no {name!r:.80}."}, 404)
        return Response(_files()[name], headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])

    async def data(request: Request) -> Response:
        try:
            view = await admit(request)
            if (route := ROUTES.get(request.path_params["name"])) is None:
                raise Problem(404, "The inspector has no such data. Load its page again.")
            query = read_query(request, get_type_hints(route)["query"])
            return Json(await route(view, query), headers=_HEADERS)
        except Exception as error:
            problem = explained(error, request)
            return Json({"detail": problem.detail}, problem.status_code, problem.headers)

    return [
        Route("/inspector", enter),
        Route("/inspector/data/{name}", data),
        Route("/inspector/{name:path}", file),
    ]


def looking_only(saver: BaseCheckpointSaver) -> Starlette:
    """The inspector alone, for this machine. It has no route that changes anything."""
    guard = Guard(None, None, ())

    async def admit(request: Request) -> View:
        await guard.admit(request)
        return View(saver)

    return Starlette(routes=inspector_routes(admit))
