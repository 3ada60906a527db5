"""Reporting an error that came out of a graph: with a traceback only if the user's code raised it."""

from __future__ import annotations

import sys
import traceback
from types import TracebackType

from aiograph import errors
from aiograph.cli._exits import CommandError, Exit
from aiograph.cli._printing import tell

_NOT_THE_USERS = {"aiograph", "pydantic", "msgspec", "psycopg", "uvloop", *sys.stdlib_module_names}
_MISTAKES = (errors.UnknownInterruptError, errors.CheckpointNotFoundError, errors.EmptyInputError)


def users_frames(error: BaseException) -> TracebackType | None:
    """The traceback from the first frame of the user's code on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frames = frames.tb_next
    return frames


def print_traceback(error: BaseException) -> None:
    if (frames := users_frames(error)) is not None:
        tell("".join(traceback.format_exception(type(error), error, frames)).rstrip())


def explain(error: Exception, then: str = "") -> CommandError:
    """The error that ends the command. `then` says how to go on after a failure."""
    if errors.is_invalid_resume(error):
        return CommandError(f"The answer does not fit the question, which still waits: {error}")
    if users_frames(error) is None and isinstance(error, _MISTAKES):
        return CommandError(str(error))
    print_traceback(error)
    notes = () if users_frames(error) else getattr(error, "__notes__", ())
    return CommandError("\n".join([f"{type(error).__name__}: {error}", *notes, then]).rstrip(), Exit.FAILED)
