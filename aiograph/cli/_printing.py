"""Writing for people and for scripts. No stored text reaches a terminal as a control sequence."""

from __future__ import annotations

import shutil
import sys
import traceback
from collections.abc import Iterable, Sequence
from datetime import datetime
from types import TracebackType
from typing import Any

from aiograph import errors
from aiograph._json import encode
from aiograph.cli._exits import CommandError, Exit
from aiograph.graph._graphviz import width
from aiograph.graph._shapes import printable

_BRIEF = 160


def print_json(value: Any) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(encode(value) + b"\n")


def lines(text: str) -> str:
    """`text` with its line breaks, and its other control characters spelled out."""
    return "\n".join(map(printable, text.split("\n")))


def tell(text: str) -> None:
    """A remark, which is no part of a command's result."""
    print(lines(text), file=sys.stderr, flush=True)


def whole(value: Any) -> str:
    return encode(value).decode()


def brief(value: Any) -> str:
    text = whole(value)
    return text if len(text) <= _BRIEF else text[: _BRIEF - 3] + "..."


def when(timestamp: str) -> str:
    return f"{datetime.fromisoformat(timestamp).astimezone():%Y-%m-%d %H:%M:%S}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, cut: bool = False) -> None:
    """With `cut`, the last column ends at the edge of a terminal."""
    table = [[printable(cell) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(width, column)) for column in zip(*(row[:-1] for row in table), strict=True)]
    room = max(shutil.get_terminal_size().columns - sum(widths) - 2 * len(widths), 20)
    for *cells, last in table:
        if cut and sys.stdout.isatty() and len(last) > room:
            last = last[: room - 3] + "..."
        padded = (cell + " " * (size - width(cell)) for cell, size in zip(cells, widths, strict=True))
        print("  ".join((*padded, last)).rstrip())


def print_state(values: Any) -> None:
    if isinstance(values, dict):
        print_table(("KEY", "VALUE"), ((key, whole(value)) for key, value in values.items()))
    else:
        print(printable(whole(values)))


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
