"""A request's caller, and what that caller may use.

A plain hook keeps callers apart: each has only what they made. With a `langgraph_sdk.Auth`, its handlers
decide instead, so callers can share.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from uuid import UUID

import msgspec
from starlette.exceptions import HTTPException

from aiograph._json import encode
from aiograph.server._problems import Problem


@dataclass(frozen=True, slots=True, eq=False)
class User(Mapping[str, Any]):
    """What an auth hook returned about a caller. Each key is also an attribute, as in `user.roles`."""

    claims: dict[str, Any]

    @property
    def identity(self) -> str:
        """The caller's name."""
        return str(self.claims["identity"])

    @property
    def display_name(self) -> str:
        """A name to show. The default is `identity`."""
        return str(self.claims.get("display_name") or self.identity)

    @property
    def permissions(self) -> Sequence[str]:
        """What the hook gave as `permissions`, or none."""
        return self.claims.get("permissions") or []

    @property
    def is_authenticated(self) -> bool:
        """True unless the hook said otherwise."""
        return bool(self.claims.get("is_authenticated", True))

    def __getattr__(self, name: str) -> Any:
        if name == "claims" or name not in self.claims:
            raise AttributeError(f"The auth hook gave this user no {name!r}.")
        return self.claims[name]

    def __getitem__(self, key: str) -> Any:
        return self.claims[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.claims)

    def __len__(self) -> int:
        return len(self.claims)

    def __repr__(self) -> str:
        return f"User({self.identity!r})"  # The rest may hold a token.


def user_from(found: object) -> User:
    """From a name, a mapping or an object with `identity`. Runs store it, so it becomes plain JSON."""
    if isinstance(found, str):
        return User({"identity": found})
    if isinstance(found, Mapping):
        claims = dict(found)
    else:
        names = [*getattr(found, "__dict__", ()), "identity", "display_name", "permissions"]
        names.append("is_authenticated")
        claims = {name: getattr(found, name) for name in names if name[0] != "_" and hasattr(found, name)}
    claims = msgspec.json.decode(encode(claims))
    if not isinstance(name := claims.get("identity"), str) or not name:
        raise TypeError(
            "An auth hook returns the caller's name, a dict with that name under 'identity', or None. This "
            f"one returned a {type(found).__name__} without such a name."
        )
    return User(claims)


class Scope(NamedTuple):
    """The threads, assistants or crons that one request may touch."""

    owner: str | None
    """Who must have made them, or `None` for anybody."""
    filter: Mapping[str, Any] = {}
    """What their metadata must match."""

    def admits(self, owner: str, metadata: Callable[[], Mapping[str, Any]]) -> bool:
        return self.owner in (None, owner) and (not self.filter or _matches(metadata(), self.filter))

    def stamp(self) -> dict[str, Any]:
        """Metadata that matches the filter, for a thread that a run makes for itself."""
        stamp = {}
        for key, wanted in self.filter.items():
            if not isinstance(wanted, dict):
                stamp[key] = wanted
            elif "$eq" in wanted:
                stamp[key] = wanted["$eq"]
            elif "$contains" in wanted:
                stamp[key] = _listed(wanted["$contains"])
        return {key: value for key, value in stamp.items() if not key.startswith("$")}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _matches(metadata: Mapping[str, Any], filter: Mapping[str, Any]) -> bool:
    def holds(key: str, wanted: Any) -> bool:
        if key in ("$and", "$or"):
            return (all if key == "$and" else any)(_matches(metadata, part) for part in wanted)
        if key not in metadata:
            return False
        value = metadata[key]
        if not isinstance(wanted, dict):
            return bool(value == wanted)
        if wanted.keys() == {"$eq"}:
            return bool(value == wanted["$eq"])
        if wanted.keys() == {"$contains"}:
            return isinstance(value, list) and all(each in value for each in _listed(wanted["$contains"]))
        raise TypeError(f"An auth handler's filter for {key!r} takes $eq or $contains, not {wanted!r:.80}.")

    return all(holds(key, wanted) for key, wanted in filter.items())


class Rules:
    """A `langgraph_sdk.Auth`. It has no public way to read its handlers."""

    def __init__(self, auth: Any) -> None:
        if auth._authenticate_handler is None:
            raise ValueError("This Auth cannot tell who calls. Give it a function with @auth.authenticate.")
        self.authenticate: Callable[..., Any] = auth._authenticate_handler
        self.parameters = inspect.signature(self.authenticate).parameters
        self._handlers: dict[tuple[str, str], list[Callable[..., Awaitable[Any]]]] = {
            **auth._handlers,
            ("*", "*"): auth._global_handlers,
        }
        self._context = auth.types.AuthContext

    @staticmethod
    def of(auth: object) -> Rules | None:
        sdk = sys.modules.get("langgraph_sdk.auth")
        return Rules(auth) if sdk is not None and isinstance(auth, sdk.Auth) else None

    async def filter(self, user: User, resource: str, action: str, value: dict[str, Any]) -> dict[str, Any]:
        """Ask the most specific handler, which may change `value`."""
        keys = (resource, action), (resource, "*"), ("*", action), ("*", "*")
        if (handler := next((found[-1] for key in keys if (found := self._handlers.get(key))), None)) is None:
            return {}
        for key in value.keys() & {"thread_id", "run_id", "assistant_id", "cron_id"}:
            with suppress(ValueError):  # Handlers expect UUIDs, but an id here may be any text.
                value[key] = value[key] and UUID(str(value[key]))
        context = self._context(permissions=user.permissions, user=user, resource=resource, action=action)
        with refusals(403):
            verdict = await handler(ctx=context, value=value)
        if verdict is False:
            raise Problem(403, f"This caller may not do {resource}.{action}.")
        if verdict is None or verdict is True:
            return {}
        if not isinstance(verdict, Mapping):
            raise TypeError(f"An auth handler returns None, True, False or a filter, not {verdict!r:.80}.")
        plain: dict[str, Any] = msgspec.json.decode(encode(verdict))
        return plain


@contextmanager
def refusals(status: int) -> Iterator[None]:
    """An `Auth`'s functions refuse with its own `HTTPException`, or with an `assert`, which gets `status`."""
    try:
        yield
    except sys.modules["langgraph_sdk.auth"].exceptions.HTTPException as error:
        raise HTTPException(error.status_code, error.detail, error.headers) from None
    except AssertionError as error:
        raise Problem(status, str(error) or "The request is refused.") from None


class Caller(NamedTuple):
    name: str = ""
    """Empty where the server has no auth."""
    user: User | None = None
    """`None` if the hook gave only a name."""
    rules: Rules | None = None

    @property
    def private_name(self) -> str:
        """Whose private part of the store it has. Under an `Auth` there is one store for all."""
        return "" if self.rules else self.name

    async def scope(self, resource: str, action: str, value: dict[str, Any]) -> Scope:
        """What it may do `action` to. It raises if the answer is nothing. A handler may change `value`."""
        if self.rules is None:
            return Scope(self.name)
        assert self.user is not None
        return Scope(None, await self.rules.filter(self.user, resource, action, value))
