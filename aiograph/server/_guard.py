"""Who may call, and under what name."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from hmac import compare_digest
from ipaddress import ip_address
from typing import TypeAlias
from urllib.parse import urlsplit

from anyio import to_thread
from starlette.requests import Request

from aiograph.server._problems import Problem

AuthHook: TypeAlias = Callable[[Request], str | Awaitable[str | None] | None]

LOOPBACK_ORIGINS = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"


@lru_cache(maxsize=256)
def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@lru_cache(maxsize=256)
def _names_loopback(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return "@" not in parts.netloc and is_loopback(parts.hostname or "")


class Guard:
    def __init__(self, token: str | None, auth: AuthHook | None, origins: Sequence[str]) -> None:
        if token is not None and not token.strip():
            raise ValueError("The token is empty. Give a long random one, or none.")
        if auth is not None and not callable(auth):
            raise TypeError(f"auth takes a function from a request to the caller's name, not {auth!r:.80}.")
        if isinstance(origins, str):
            raise TypeError(f"allow_origins takes a list, such as [{origins!r}].")
        for origin in origins:
            parts = urlsplit(origin)
            if not parts.netloc or origin != f"{parts.scheme}://{parts.netloc}":
                raise ValueError(f"{origin!r} is not an origin. Write one like 'https://app.example.com'.")
        self._token = None if token is None else token.encode()
        self._auth = auth
        self.origins = tuple(origins)

    async def admit(self, request: Request) -> str:
        """Check a request to the API, and return its caller."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if self._token is None and self._auth is None:
            _require_local(request, host)
        if origin is not None and not (
            origin in self.origins or _names_loopback(origin) or origin.partition("://")[2] == host
        ):
            raise Problem(
                403, f"The Origin {origin!r} may not call this server. Add it to the allowed origins."
            )
        return await self.caller(request)

    async def caller(self, request: Request) -> str:
        """The name that the auth hook gives, or "" where there is no hook."""
        if self._token is not None:
            scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
            offered = [request.headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
            if not any(compare_digest(text.encode("latin-1"), self._token) for text in offered):
                raise Problem(401, "Send the server's token as `Authorization: Bearer` or as `X-Api-Key`.")
        if self._auth is None:
            return ""
        is_async = inspect.iscoroutinefunction(self._auth)
        if is_async:
            name = self._auth(request)
        else:  # Not on the nodes' threads, which may all be busy.
            name = await to_thread.run_sync(self._auth, request, abandon_on_cancel=True)
        if inspect.isawaitable(name):
            name = await name
        if not name:
            raise Problem(401, "The server does not know this caller. Check the request's credentials.")
        if not isinstance(name, str) or not name.isprintable():
            raise TypeError(
                f"An auth hook returns the caller's name as printable text, or None; not {name!r:.80}."
            )
        return name


def _require_local(request: Request, host: str) -> None:
    """A web page can point a name of its own at 127.0.0.1, so the name has to be local too."""
    fix = "Without a token or an auth hook, this server answers only its own machine, at localhost."
    if not _names_loopback(f"//{host}"):
        raise Problem(403, f"The Host {host!r} is not local. {fix}")
    client = request.client
    if client is not None and client.host not in ("", "testclient") and not is_loopback(client.host):
        raise Problem(403, f"This request comes from {client.host}. {fix}")
