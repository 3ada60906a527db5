"""A row of an input file, and the rows of JSON Lines, of a JSON array, or of objects one after another."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any, NamedTuple, TextIO

from aiograph.cli._exits import CommandError
from aiograph.cli._values import parse_json
from aiograph.graph._named_batch import digest_of

ROW_LIMIT = 16_000_000
"""In characters."""


class Row(NamedTuple):
    line: int
    """Where it starts in the file, from 1."""
    input: Any
    problem: str | None = None
    """Why it cannot be run."""
    carried: dict[str, Any] | None = None
    """The columns that its line in the output repeats."""
    written: Any = None
    """For JSON, the input as it identifies the row: before its values were given their keys' types."""
    key: str | None = None
    """What identifies it wherever it stands, if a column for that is named."""

    @property
    def digest(self) -> str:
        if self.problem is None:
            return digest_of(self.input if self.written is None else self.written)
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


_CHUNK = 1 << 16
_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.?)*+"?|[][{},]')


def read_lines(file: TextIO) -> Iterator[Row]:
    for number, line in numbered_lines(file):
        if text := line.strip().removesuffix("\x1a"):
            yield _row(number, text.removesuffix(","))


def read_document(file: TextIO) -> Iterator[Row]:
    """Only brackets and commas are followed here, so a mistake inside one row spoils no other."""
    depth, floor, line, size = 0, 0, 1, 0
    parts: list[str] = []

    def take() -> Iterator[Row]:
        nonlocal line, size
        text = "".join(parts)
        if stripped := text.strip():
            yield _row(line + text.count("\n", 0, len(text) - len(text.lstrip())), stripped)
        line, size = line + text.count("\n"), 0
        parts.clear()

    for token in _tokens(file):
        if depth == floor and (token == "," or token == ("]" if floor else "[")):
            yield from take()
            depth = floor = floor if token == "," else 1 - floor
            continue
        parts.append(token)
        if (size := size + len(token)) > ROW_LIMIT:
            raise too_long(file, line)
        if token in ("{", "["):
            depth += 1
        elif token in ("}", "]"):
            if (depth := depth - 1) < floor:
                break
            if depth == floor:
                yield from take()
    if depth or floor:
        line = next((row.line for row in take()), line)
        raise CommandError(
            f"The brackets of {file.name} do not match, from line {line} on. Check whether it is cut short."
        )
    yield from take()


def _tokens(file: TextIO) -> Iterator[str]:
    """Strings, brackets, commas, and the text between them."""
    rest = ""
    while chunk := file.read(max(_CHUNK, len(rest))):
        text, start, rest = rest + chunk, 0, ""
        for found in _TOKEN.finditer(text):
            if found.start() > start:
                yield text[start : found.start()]
            start = found.end()
            if start == len(text) and len(found[0]) <= ROW_LIMIT:
                rest = found[0]  # It may go on in the next chunk.
            else:
                yield found[0]
        yield text[start:]
    yield rest


def _row(line: int, text: str) -> Row:
    if problem := undecodable(text):
        return Row(line, None, problem)
    try:
        return Row(line, parse_json(text))
    except json.JSONDecodeError as error:
        return Row(line, None, f"It is not JSON: {error.msg}, near {text[max(error.pos - 20, 0) :][:40]!r}.")
    except ValueError as error:
        return Row(line, None, f"It cannot be read: {error}.")
