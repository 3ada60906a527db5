"""Which errors may pass by themselves, and when to try again.

Clients are recognised by the names of their classes, so that none of them has to be imported.
"""

from __future__ import annotations

import math
import time
from typing import Any

_CLIENTS = frozenset(
    {"aiohttp", "anthropic", "httpcore", "httpcore2", "httpx", "httpx2", "openai", "requests", "urllib"}
)
_BUGS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    OSError,
    ReferenceError,
    RuntimeError,
    StopAsyncIteration,
    StopIteration,
    SyntaxError,
    TypeError,
    ValueError,
)
# Most of these are also an OSError, which would otherwise count as a bug.
_LOST_CONNECTIONS = frozenset(
    {
        ("aiohttp", "ClientConnectionError"),
        ("requests", "ChunkedEncodingError"),
        ("requests", "ConnectionError"),
        ("requests", "Timeout"),
    }
)
_REFUSALS = frozenset({("openai", "ContentFilterFinishReasonError"), ("openai", "LengthFinishReasonError")})
_OUR_FAULTS = (
    "authentication_error",
    "billing_error",
    "invalid_request_error",
    "not_found_error",
    "permission_error",
)


def _lineage(error: BaseException) -> set[tuple[str, str]]:
    return {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(error).__mro__}


def _status(error: BaseException, lineage: set[tuple[str, str]]) -> int | None:
    candidates = [
        getattr(error, "status_code", None),
        getattr(getattr(error, "response", None), "status_code", None),
    ]
    if any(package in _CLIENTS for package, _ in lineage):  # Elsewhere, "status" may mean anything.
        candidates.append(getattr(error, "status", None))
    return next((code for code in candidates if isinstance(code, int) and 300 <= code < 600), None)


def _type_in_stream(error: BaseException, lineage: set[tuple[str, str]]) -> object:
    """An error in the middle of a model's stream comes after a 200, so only its type tells what it is."""
    body = getattr(error, "body", None)
    if lineage.isdisjoint({("anthropic", "APIError"), ("openai", "APIError")}) or not isinstance(body, dict):
        return None
    return (inner if isinstance(inner := body.get("error"), dict) else body).get("type")


def _headers(error: BaseException) -> dict[str, str]:
    found: Any = getattr(getattr(error, "response", None), "headers", None) or getattr(error, "headers", None)
    return {str(name).lower(): str(value) for name, value in found.items()} if hasattr(found, "items") else {}


def is_retryable(error: BaseException) -> bool:
    """Whether `error` is a lost connection, a 408, a 429, a 5xx, or anything else not known to be a bug.

    If the error or its response says whether to try again, that decides.
    """
    lineage = _lineage(error)
    if ("langchain_core", "ModelError") in lineage:
        return bool(getattr(error, "is_retryable", False))
    if (verdict := _headers(error).get("x-should-retry")) in ("true", "false"):
        return verdict == "true"
    if (status := _status(error, lineage)) is not None:
        return status in (408, 429) or status >= 500
    if not lineage.isdisjoint(_REFUSALS) or _type_in_stream(error, lineage) in _OUR_FAULTS:
        return False
    if isinstance(error, ConnectionError) or not lineage.isdisjoint(_LOST_CONNECTIONS):
        return True
    if ("requests", "HTTPError") in lineage:  # Without a response, nothing says that it was our fault.
        return True
    if ("urllib", "URLError") in lineage:
        return isinstance(getattr(error, "reason", None), ConnectionError | TimeoutError)
    return not isinstance(error, _BUGS)


def retry_after(error: BaseException) -> float | None:
    """The seconds that the server asked for in the response behind `error`, if it asked."""
    headers = _headers(error)
    if (milliseconds := _number(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    text = headers.get("retry-after", "")
    return seconds if (seconds := _number(text)) is not None else _seconds_until(text)


def slowdown_asked(error: BaseException) -> float | None:
    """If `error` says "too many requests", the seconds to pause for, which may be 0."""
    if getattr(error, "code", None) == "insufficient_quota":  # OpenAI's 429 for an empty account.
        return None
    if (seconds := retry_after(error)) is None and _status(error, _lineage(error)) != 429:
        return None
    return (seconds or 0.0) if is_retryable(error) else None


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return max(number, 0.0) if math.isfinite(number) else None


def _seconds_until(date: str) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    try:
        parts = parsedate_tz(date)
        return None if parts is None else max(mktime_tz(parts) - time.time(), 0.0)
    except (ValueError, OverflowError):
        return None
