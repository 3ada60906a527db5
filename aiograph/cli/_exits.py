"""How a command ends."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

KEY_VARIABLE = "AIOGRAPH_ENCRYPTION_KEY"


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    """The work failed: the user's code raised, or the database or the port cannot be used."""
    USAGE = 2
    """The command line, or something that it names, is wrong."""
    PAUSED = 3
    """The run waits at a question or a breakpoint, or has spent its budget."""
    INTERRUPTED = 130


class CommandError(Exception):
    """Ends the command with its message and no traceback."""

    def __init__(self, message: str, code: Exit = Exit.USAGE) -> None:
        super().__init__(message)
        self.code = code


@contextmanager
def need_extra() -> Iterator[None]:
    """Around imports that go through `import_extra`, whose error has the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise CommandError(str(error)) from None
