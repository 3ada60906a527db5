"""An input file: its encoding, its format, and its rows as inputs of one graph."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from aiograph._facade import plan_of
from aiograph._suggest import suggest
from aiograph.cli._batch import csv_rows
from aiograph.cli._batch.cells import Habits, is_scalar, read_value
from aiograph.cli._batch.rows import Row, read_document, read_lines
from aiograph.cli._exits import CommandError
from aiograph.cli._loading import Graph
from aiograph.cli._printing import tell
from aiograph.cli._values import input_keys

_PEEK = 1 << 16
_NAMED = 12
_DEPTH = 100
_LONGEST_KEY = 200
_BINARY = {
    b"PK\3\4": "a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "compressed",
    b"PAR1": "Parquet",
}


class Source:
    def __init__(
        self,
        path: Path,
        graph: Graph,
        encoding: str | None,
        habits: Habits,
        carry: Sequence[str] = (),
        key: str | None = None,
    ) -> None:
        if not path.is_file():
            raise CommandError(f"There is no file {path}. A batch reads its input twice, so not from a pipe.")
        self._path, self._habits, self._shown, self._key = path, habits, carry, key
        self._carry = dict.fromkeys(carry, "--carry") | ({} if key is None else {key: "--key"})
        """The columns to read whether or not the graph takes them, each with the flag that names it."""
        self._absent = {*self._carry}
        """The names to carry that no row has had so far."""
        schema, keys = plan_of(graph).schema, input_keys(graph)
        self._hints = None if keys is None else {k: schema.keys[schema.aliases.get(k, k)] for k in keys}
        self._unused: set[str] = set()
        self._last = Row(0, None)
        try:
            with path.open("rb") as file:
                start = file.read(4)
            self._encoding = encoding or json.detect_encoding(start)
            io.TextIOWrapper(io.BytesIO(), self._encoding)
        except OSError as error:
            raise CommandError(f"Cannot read {path}: {error.strerror}.") from None
        except LookupError:
            raise CommandError(f"There is no encoding {encoding!r}. Try cp1252 or utf-8.") from None
        for magic, what in _BINARY.items():
            if start.startswith(magic):
                raise CommandError(f"{path} is {what}, not text. Save it as CSV or JSON Lines.")

    def rows(self) -> Iterator[Row]:
        try:
            with self._path.open(encoding=self._encoding, errors="surrogateescape") as file:
                for row in self._read(file):
                    self._last = row
                    yield self._keyed(self._finished(row))
                if self._absent and self._last.line:
                    name = min(self._absent)
                    raise CommandError(
                        f"{self._carry[name]} names {name!r}, which no row of {self._path} has."
                    )
        except UnicodeError:
            raise CommandError(
                f"{self._path} is not {self._encoding} throughout. Save it as UTF-8, or give --encoding."
            ) from None

    def _read(self, file: TextIO) -> Iterator[Row]:
        start, suffix = file.read(_PEEK).lstrip(), self._path.suffix.lower()
        file.seek(0)
        by_line = suffix in (".jsonl", ".ndjson")
        if suffix in (".csv", ".tsv") or not (by_line or suffix == ".json" or start.startswith(("{", "["))):
            return csv_rows.read_table(file, self._hints, self._habits, self._carry, self._unused)
        first = start.partition("\n")[0].rstrip()
        is_array = first.startswith("[") and (not by_line or self._hints is not None)
        if is_array or first in ("{", "[") or not (by_line or first.endswith("}")):
            return read_document(file)
        return read_lines(file)

    def _finished(self, row: Row) -> Row:
        if row.carried is not None:  # A table's cells have their types already.
            self._absent.clear()
            return row if not _is_deep(row.input) else self._checked(row)._replace(carried=row.carried)
        checked, given = self._checked(row), row.input if isinstance(row.input, dict) else {}
        self._absent -= given.keys()
        values = {**given, **checked.input} if isinstance(checked.input, dict) else given
        carried = {name: values.get(name) for name in self._carry}
        return checked._replace(carried=None if _is_deep(carried) else carried)

    def _keyed(self, row: Row) -> Row:
        """A key is text, so that 7 in JSON and 7 in a table are the same."""
        if self._key is None:
            return row
        read = row.carried or {}
        value, row = read.get(self._key), row._replace(carried=read and {n: read[n] for n in self._shown})
        key = "" if value is None or isinstance(value, list | dict) else str(value)
        if key and key.isprintable() and len(key) <= _LONGEST_KEY:
            return row._replace(key=key)
        problem = (
            f"Its {self._key!r} is {value!r:.60}, but --key needs a number, or printable text of 1 to "
            f"{_LONGEST_KEY} characters."
        )
        return row._replace(input=None, problem=row.problem or problem)

    def _checked(self, row: Row) -> Row:
        keys = self._hints
        if row.problem is not None:
            return row
        if _is_deep(row.input):
            return Row(row.line, None, f"It is nested deeper than the limit of {_DEPTH} levels.")
        if keys is None:
            return row
        if not isinstance(row.input, dict):
            return Row(row.line, None, f"It is not a JSON object. The graph's keys are: {', '.join(keys)}.")
        unknown = [key for key in row.input if key not in keys]
        if unknown and len(unknown) == len(row.input):
            hint = suggest(unknown[0], keys)
            return Row(
                row.line, None, f"The graph takes none of its keys, such as {unknown[0]!r:.60}. {hint}"
            )
        if len(self._unused) < _NAMED:
            self._unused.update(key for key in unknown if key not in self._carry)
        input: dict[str, Any] = {}
        written: dict[str, Any] = {}
        for key, value in row.input.items():
            if key not in keys:
                continue
            try:
                input.update(read := read_value(key, value, keys[key], self._habits))
            except ValueError as error:
                return Row(row.line, None, f"The value {value!r:.60} of {key!r} {error}.")
            # Output files depend on this formula for their hashes.
            written.update(read if isinstance(value, str) and is_scalar(keys[key]) else {key: value})
        return row._replace(input=input, written=written)

    def remark(self) -> None:
        """After a reading, say what the user may not expect."""
        first = next(iter(self._last.input.values()), "") if isinstance(self._last.input, dict) else ""
        if isinstance(first, str) and first.lower().rstrip(":") in ("total", "totals", "grand total", "sum"):
            tell(f"Line {self._last.line} looks like a total, but runs as a row. Remove it if it is one.")
        if self._unused:
            names = ", ".join(f"{name!r:.60}" for name in sorted(self._unused)[:_NAMED])
            tell(f"Left out, as the graph's input has no such key: {names}.")


def _is_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_DEPTH + 1):
        inside = (
            item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)
        )
        if not (level := [item for items in inside for item in items]):
            return False
    return True
