"""Who may call, and under what name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from hmac import compare_digest
from ipaddress import ip_address
from typing import Any, TypeAlias
from urllib.parse import urlsplit

import msgspec
from anyio import to_thread
from starlette.requests import Request

from aiograph.server._access import Caller, Rules, refusals, user_from
from aiograph.server._problems import Problem

AuthHook: TypeAlias = Callable[[Request], Any]
"""It gives a name, a mapping with that name under "identity", or `None`. It may be async."""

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
    def __init__(self, token: str | None, auth: AuthHook | object | None, origins: Sequence[str]) -> None:
        if token is not None and not token.strip():
            raise ValueError("The token is empty. Give a long random one, or none.")
        self.rules = Rules.of(auth)
        if auth is not None and self.rules is None and not callable(auth):
            raise TypeError(f"auth takes a function from a request to the caller's name, not {auth!r:.80}.")
        if isinstance(origins, str):
            raise TypeError(f"allow_origins takes a list, such as [{origins!r}].")
        for origin in origins:
            parts = urlsplit(origin)
            if not parts.netloc or origin != f"{parts.scheme}://{parts.netloc}":
                raise ValueError(f"{origin!r} is not an origin. Write one like 'https://app.example.com'.")
        self._token = None if token is None else token.encode()
        self._auth: Any = auth
        self.origins = tuple(origins)

    async def admit(self, request: Request) -> Caller:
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

    async def caller(self, request: Request) -> Caller:
        if self._token is not None:
            scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
            offered = [request.headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
            if not any(compare_digest(text.encode("latin-1"), self._token) for text in offered):
                raise Problem(401, "Send the server's token as `Authorization: Bearer` or as `X-Api-Key`.")
        if self._auth is None:
            return Caller()
        if self.rules is None:
            found = await _call(self._auth, request)
        else:
            arguments = await _arguments(self.rules, request)
            with refusals(401):
                found = await _call(self.rules.authenticate, **arguments)
        is_name = isinstance(found, str) and self.rules is None
        user = None if is_name or not found else user_from(found)
        if not found or (user is not None and not user.is_authenticated):
            raise Problem(401, "The server does not know this caller. Check the request's credentials.")
        name = found if user is None else user.identity
        if not name.isprintable():
            raise TypeError(f"An auth hook returns the caller's name as printable text, not {name!r:.80}.")
        return Caller(name, user, self.rules)


async def _call(function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    call = partial(function, *arguments, **named)
    if inspect.iscoroutinefunction(function):
        found = call()
    else:  # Not on the nodes' threads, which may all be busy.
        found = await to_thread.run_sync(call, abandon_on_cancel=True)
    return await found if inspect.isawaitable(found) else found


async def _arguments(rules: Rules, request: Request) -> dict[str, Any]:
    """What an `Auth`'s function asks for, by name."""
    offered: dict[str, Any] = {
        "request": request,
        "scope": request.scope,
        "path": request.scope["path"],
        "method": request.method,
        "path_params": request.path_params,
        "query_params": dict(request.query_params),
        "headers": dict(request.headers.raw),
        "authorization": request.headers.get("authorization"),
    }
    if "body" in rules.parameters:
        offered["body"] = {}
        with suppress(ValueError, RecursionError):  # The route says what is wrong with it.
            offered["body"] = msgspec.json.decode(await request.body())
    return {name: offered[name] for name in rules.parameters if name in offered}


def _require_local(request: Request, host: str) -> None:
    """A web page can point a name of its own at 127.0.0.1, so the name has to be local too."""
    fix = "Without a token or an auth hook, this server answers only its own machine, at localhost."
    if not _names_loopback(f"//{host}"):
        raise Problem(403, f"The Host {host!r} is not local. {fix}")
    client = request.client
    if client is not None and client.host not in ("", "testclient") and not is_loopback(client.host):
        raise Problem(403, f"This request comes from {client.host}. {fix}")
