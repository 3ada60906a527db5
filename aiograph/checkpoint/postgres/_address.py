"""Which PostgreSQL database is meant, and what to call it without showing a password."""

from __future__ import annotations

from typing import Any

from aiograph._lazy import import_extra

# Without these, a server that vanishes from the network holds a call for hours.
_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
    "fallback_application_name": "aiograph",
}
_PSYCOPG_ONLY = ("autocommit", "context", "cursor_factory", "prepare_threshold", "row_factory")


def parameters_of(source: Any) -> dict[str, Any]:
    """libpq's parameters for a URL, or for the database behind a psycopg connection or pool."""
    psycopg = import_extra("psycopg", "postgres")
    more: dict[str, Any] = {}
    if isinstance(source, str):
        text = source
    elif isinstance(source, psycopg.Connection | psycopg.AsyncConnection):
        text, more = source.info.dsn, {"password": source.info.password or None}
    elif hasattr(source, "conninfo") and hasattr(source, "getconn"):
        text, more = source.conninfo, source.kwargs or {}
        if callable(text) or callable(more):
            raise TypeError("A pool whose conninfo or kwargs is a function is not supported. Pass a URL.")
    else:
        raise TypeError(
            f"Expected a postgresql:// URL, or a psycopg 3 connection or pool, not a {type(source).__name__}."
        )
    try:
        given = psycopg.conninfo.conninfo_to_dict(
            text, **{name: value for name, value in more.items() if name not in _PSYCOPG_ONLY}
        )
    except psycopg.Error:  # Its message may quote the password.
        raise ValueError(
            "This is not a PostgreSQL address. Write it as postgresql://user:password@host:5432/database."
        ) from None
    return {**_DEFAULTS, **given, "client_encoding": "UTF8"}


def name_of(parameters: dict[str, Any]) -> str:
    port = f":{parameters['port']}" if "port" in parameters else ""
    return f"postgresql://{parameters.get('host', '')}{port}/{parameters.get('dbname', '')}"


def refuse_pipeline(pipe: object) -> None:
    if pipe is not None:
        raise TypeError("`pipe` is not supported: aiograph uses connections of its own. Leave it out.")
