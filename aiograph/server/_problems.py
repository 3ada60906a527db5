"""Refusals: what a client did wrong, or why it should come back later."""

from __future__ import annotations

import logging

from starlette.exceptions import HTTPException
from starlette.requests import Request

from aiograph import errors
from aiograph._db.errors import TooLongError

logger = logging.getLogger("aiograph.server")

_CONFLICTS = (
    errors.UnknownInterruptError,
    errors.UnfinishedThreadError,
    errors.ThreadBusyError,
    errors.MissingNodeError,
)
_BAD_VALUES = (
    errors.EmptyInputError,
    errors.InvalidUpdateError,
    ValueError,
    TypeError,
    LookupError,
    NotImplementedError,
)
_CLIENTS_FAULT = (errors.CheckpointNotFoundError, errors.ThreadBusyError, errors.UnstorableValueError)
_EXPLAINED = (*_CONFLICTS, errors.GraphRecursionError, errors.NodeTimeoutError)


class Problem(HTTPException):
    """Starlette and FastAPI turn one that leaves a handler into its response."""

    def __init__(self, status: int, detail: str) -> None:
        headers = {
            401: {"WWW-Authenticate": "Bearer"},
            429: {"Retry-After": "1"},
            503: {"Retry-After": "1"},
        }.get(status)
        super().__init__(status, detail, headers)


def no_thread(thread_id: str) -> Problem:
    """The same for a thread that does not exist and for another caller's."""
    return Problem(404, f"There is no thread {thread_id!r}. Create it with POST /threads, or check the id.")


def no_run(thread_id: str, run_id: str) -> Problem:
    return Problem(404, f"Thread {thread_id!r} has no run {run_id!r}. Check both ids.")


def refusal(error: BaseException, field: str) -> Problem | None:
    """The response to an error that the engine raised over the request's `field`, if that caused it."""
    if isinstance(error, Problem):
        return error
    if isinstance(error, errors.CheckpointNotFoundError):
        return Problem(404, f"checkpoint: {error}")
    if isinstance(error, _CONFLICTS):
        return Problem(409, str(error))
    if isinstance(error, _BAD_VALUES):
        return Problem(422, f"{field}: {error}")
    return None


def explained(error: Exception, request: Request) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, TooLongError):
        return Problem(422, "An id or a key is too long for the database. Keep them under 2,000 bytes.")
    if isinstance(error, _CLIENTS_FAULT) and (problem := refusal(error, "body")):
        return problem
    logger.error("%s %r failed.", request.method, request.scope["path"], exc_info=error)
    if isinstance(error, errors.StorageError):
        return Problem(503, "The server cannot use its database. Its log has the details.")
    return Problem(500, "The server failed. Its log has the details.")


def describe(error: BaseException, *, expose: bool) -> dict[str, str]:
    """What a client learns of a failure. The text of a node's exception may hold secrets."""
    shown = expose or isinstance(error, _EXPLAINED) or errors.is_invalid_resume(error)
    message = str(error) if shown else "The run failed. The server's log has the details."
    if isinstance(error, Problem):
        message = error.detail
    return {"error": type(error).__name__, "message": message}


def check_id(field: str, text: str) -> str:
    if not 0 < len(text) <= 255 or not text.isprintable() or "/" in text or text in (".", ".."):
        raise Problem(422, f"{field} must be 1 to 255 printable characters without '/', not {text!r:.80}.")
    return text
