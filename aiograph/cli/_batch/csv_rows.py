"""The rows of a table. The graph's keys tell which line is the header and what separates the cells."""

from __future__ import annotations

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TextIO

from aiograph._suggest import suggest
from aiograph.cli._batch.cells import Habits, read_cell
from aiograph.cli._batch.rows import ROW_LIMIT, Row, numbered_lines, too_long, undecodable
from aiograph.cli._exits import CommandError

_HEAD = 50
"""The header is among this many first lines that are not blank."""
_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"

Lines = Iterable[tuple[int, str]]


def read_table(
    file: TextIO, hints: Mapping[str, Any] | None, habits: Habits, carry: Mapping[str, str], unused: set[str]
) -> Iterator[Row]:
    """`hints` has the type of each key. `carry` has the flag that names each column to carry.

    Columns that are neither are added to `unused`.
    """
    csv.field_size_limit(ROW_LIMIT + 1)
    keys = {_plain(key): key for key in hints or ()}
    head = [*islice((pair for pair in numbered_lines(file) if pair[1].strip(" \n" + _DELIMITERS)), _HEAD)]
    if not head:
        return
    start, delimiter, header = _find_header(file, head, keys)
    if problem := undecodable("".join(header)):
        raise CommandError(f"The header at line {start} of {file.name} cannot be read. {problem}")
    columns = [name if hints is None or name in hints else keys.get(_plain(name)) for name in header]
    for key, count in Counter(filter(None, columns)).items():
        if count > 1:
            raise CommandError(f"{file.name} has {count} columns for the key {key!r}. Rename all but one.")
    places = {name: _place_of(name, flag, header, file) for name, flag in carry.items()}
    unused.update(
        name for at, name in enumerate(header) if name and not columns[at] and at not in places.values()
    )
    width = max(index for index, name in enumerate(header, 1) if name)

    def row(line: int, cells: list[str]) -> Row:
        if problem := undecodable("".join(cells)):
            return Row(line, None, problem)
        if len(cells) < width or any(cells[width:]):
            fix = "Add the missing ones" if len(cells) < width else f"Quote a cell that holds {delimiter!r}"
            return Row(line, None, f"The header has {width} cells, but this row has {len(cells)}. {fix}.")
        input = {}
        for key, text in zip(columns, cells, strict=False):
            try:
                if key:
                    input.update(read_cell(key, text, (hints or {}).get(key, str), habits, delimiter))
            except ValueError as error:
                return Row(line, None, f"The cell {text!r:.60} in the column {key!r} {error}.")
        return Row(line, input)

    def carried(read: Row, cells: list[str], at: int) -> Any:
        if columns[at] and read.problem is None:
            return read.input.get(columns[at])
        return None if at >= len(cells) or undecodable(cells[at]) else cells[at]

    file.seek(0)
    for line, cells in _records(file, islice(numbered_lines(file), start - 1, None), delimiter):
        if cells is None:
            yield Row(line, None, 'Its quotes do not match. Inside a quoted cell, write a quote as "".')
        elif line > start and any(cells) and (width == 1 or cells != header):
            read = row(line, cells)
            yield read._replace(carried={name: carried(read, cells, at) for name, at in places.items()})


def _place_of(name: str, flag: str, header: list[str], file: TextIO) -> int:
    places = [at for at, each in enumerate(header) if each == name]
    places = places or [at for at, each in enumerate(header) if _plain(each) == _plain(name)]
    if len(places) != 1:
        fix = "Rename all but one." if places else suggest(name, filter(None, header))
        count = len(places) or "no"
        raise CommandError(f"{flag} names {name!r}, but {file.name} has {count} such columns. {fix}")
    return places[0]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold() or name


def _find_header(file: TextIO, head: Lines, keys: Mapping[str, str]) -> tuple[int, str, list[str]]:
    """The line that names the most keys or, without keys, the first one that is as wide as most are."""
    candidates = []
    for delimiter in _DELIMITERS:
        records = [(line, cells) for line, cells in _records(file, head, delimiter) if cells and any(cells)]
        widths = Counter(len(cells) for _, cells in records)
        for line, cells in records:
            named = len(keys.keys() & map(_plain, cells))
            rank = (named, len(cells) > 1, widths[len(cells)], sum(map(bool, cells)) > 1, -line)
            candidates.append((rank, line, delimiter, cells))
    if not candidates:
        raise CommandError(f"No header can be read in {file.name}. Check the quotes of its first line.")
    rank, line, delimiter, cells = max(candidates, key=lambda candidate: candidate[0])
    if keys and not rank[0]:
        raise CommandError(
            f"None of the first {_HEAD} lines of {file.name} is a header that names a key of the graph's "
            f"input. Name the columns after these: {', '.join(keys.values())}."
        )
    if not keys and 2 * rank[2] <= len([*head]) and all(len(c[3]) == 1 for c in candidates if c[1] == 1):
        _, line, delimiter, cells = candidates[0]  # One column, with commas in a few of its cells.
    return line, delimiter if len(cells) > 1 else _ONE_COLUMN, cells


def _records(file: TextIO, lines: Lines, delimiter: str) -> Iterator[tuple[int, list[str] | None]]:
    """A record whose quotes do not match is `None`, and reading goes on at its second line."""
    source = iter(lines)
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        size = 0
        while pair := again.popleft() if again else next(source, None):
            size = size + len(pair[1]) if taken else len(pair[1])
            taken.append(pair)
            if size > ROW_LIMIT:
                raise too_long(file, taken[0][0])
            yield pair[1].rstrip(" \n") + "\n" if pair[1].rstrip().endswith('"') else pair[1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                yield taken[0][0], [cell.strip() for cell in cells]
                taken.clear()
            return
        except csv.Error:
            yield taken[0][0], None
            again.extendleft(reversed(taken[1:]))
            taken.clear()
