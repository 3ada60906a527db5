"""A row of an input file, and the lines that rows are made from."""

from __future__ import annotations

from collections.abc import Iterator
from hashlib import blake2b
from typing import Any, NamedTuple, TextIO

from aiograph.cli._exits import CommandError
from aiograph.graph._named_batch import digest_of

ROW_LIMIT = 16_000_000
"""In characters."""


class Row(NamedTuple):
    line: int
    """Where it starts in the file, from 1."""
    input: Any
    problem: str | None = None
    """Why it cannot be run."""

    @property
    def digest(self) -> str:
        if self.problem is None:
            return digest_of(self.input)
        return blake2b(ascii(self.problem).encode(), digest_size=8).hexdigest()


def too_long(file: TextIO, line: int) -> CommandError:
    return CommandError(
        f"The row at line {line} of {file.name} is over the limit of {ROW_LIMIT:,} characters. Check it for "
        "an open quote or bracket, or pass large data as a path that a node reads."
    )


def numbered_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    number = 0
    while line := file.readline(ROW_LIMIT + 1):
        number += 1
        if len(line) > ROW_LIMIT:
            raise too_long(file, number)
        yield number, line.lstrip("\ufeff")  # Files that were joined have a mark each.


def undecodable(text: str) -> str | None:
    """The problem with text that was read with `surrogateescape`, if it has one."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return "It is not UTF-8. Save the file as UTF-8, or name its encoding, as in --encoding cp1252."
    return None
