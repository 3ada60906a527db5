"""The output file, which is also the record of which rows are finished."""

from __future__ import annotations

import os
import re
import secrets
import shutil
import sqlite3
import sys
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import msgspec

from aiograph._json import encode
from aiograph.checkpoint.base import BaseCheckpointSaver, threads_of
from aiograph.cli._batch.rows import Row
from aiograph.cli._exits import CommandError, Exit

_START = b'{"row":'
_DEFAULT_DB = "default database"
_TABLES = """
    CREATE TABLE lines (number INTEGER PRIMARY KEY, id UNIQUE, row, line, hash, failed, thread_id, has_row);
    CREATE TABLE kept (row INTEGER PRIMARY KEY, number UNIQUE, line);
    CREATE TABLE retried (row INTEGER PRIMARY KEY);
    CREATE TABLE keys (key PRIMARY KEY, line)"""
"""The lines of the output, by the key or the number of their row; the rows whose lines stay, with their
lines in the input; the rows whose error is dropped; and the keys of the input."""


class _Line(msgspec.Struct):
    row: int
    input_hash: str
    line: int = 0
    key: str | None = None
    thread_id: str | None = None
    error: dict[str, Any] | None = None


class Wanted(NamedTuple):
    """Which rows to run, if not just those without a line."""

    keyed: bool
    retry_failed: bool
    only_failed: bool
    rerun_from: str | None


def is_in_default_db(output: Path) -> bool:
    """Whether an unfinished batch with this output keeps its threads there, though no --db named it."""
    with suppress(OSError, ValueError):
        return output.exists() and _DEFAULT_DB in Path(f"{output.resolve()}.batch").read_text()
    return False


class Results:
    """Beside the file is `FILE.batch`, which is locked while a batch runs and holds the batch's name."""

    def __init__(
        self, path: Path, wanted: Wanted, saver: BaseCheckpointSaver | None, *, in_default_db: bool
    ) -> None:
        self.total = self.done = self.failed = self.to_run = 0
        self.wanted = wanted
        self._path = path.resolve()
        self._marker = Path(f"{self._path}.batch")
        self._saver, self._in_default_db = saver, in_default_db
        self._stack = ExitStack()
        self._file: BinaryIO | None = None

    def __enter__(self) -> Self:
        if self._path.exists() and not self._path.is_file():
            raise CommandError("--output must be an ordinary file, which the batch can read back.")
        with ExitStack() as stack, self._writing():
            marker = self._open_marker = stack.enter_context(self._marker.open("a+"))
            self._lock(marker.fileno())
            marker.seek(0)
            # Without its output it is a new batch, which must not find the threads of an old one.
            self.name = marker.readline(64).strip() if self._path.exists() else ""
            self._index = stack.enter_context(closing(sqlite3.connect("")))  # On disk, to take no memory.
            self._index.executescript(_TABLES)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is None:  # It was refused.
            is_over = not self._path.exists() or not self._marker.stat().st_size
        else:
            is_over = self.done == self.total or self._saver is None
        if sys.platform == "win32":
            self._stack.close()
        if is_over:
            self._marker.unlink(missing_ok=True)
        self._stack.close()

    def _lock(self, descriptor: int) -> None:
        try:
            if sys.platform == "win32":
                import msvcrt

                os.lseek(descriptor, 0, os.SEEK_SET)
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(descriptor), self._marker.stat())
        except (BlockingIOError, PermissionError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise CommandError(f"Another batch is writing {self._path}. Wait for it to end.", Exit.FAILED)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"Cannot write {self._path}: {error.strerror}. Mend that, and run the batch again."
            raise CommandError(message, Exit.FAILED) from None

    def reconcile(self, rows: Iterable[Row]) -> None:
        """Count the rows, and keep the lines that still answer them. A refusal changes nothing."""
        with self._writing():
            is_clean = self._read() if self._path.exists() else True
        for self.total, row in enumerate(rows, 1):
            self._match(self.total, row)
        for id, row in self._index.execute("SELECT id, row FROM lines WHERE NOT failed AND NOT has_row"):
            if self.wanted.keyed:
                raise CommandError(
                    f"{self._path} has a result for the key {id!r}, which no row has. Remove its line (the "
                    f'one with "row":{row}), or choose another --output.'
                )
            raise self._other_input("it has more rows")
        [(retried, dropped, moved)] = self._index.execute(
            """SELECT (SELECT count(*) FROM retried), count(*) - count(kept.row),
                sum(kept.row <> lines.row OR kept.line <> lines.line)
            FROM lines LEFT JOIN kept USING (number)"""
        )
        self.to_run = retried if self.wanted.only_failed else self.total - self.done - self.failed
        self.is_continued = bool(self.name)
        self.name = self.name or f"batch-{secrets.token_hex(4)}"
        with self._writing():
            self._open_marker.truncate(0)
            print(
                self.name, *[_DEFAULT_DB] * self._in_default_db, sep="\n", file=self._open_marker, flush=True
            )
            if not is_clean or dropped or (moved and self.wanted.keyed):
                self._rewrite()
            self._file = self._stack.enter_context(self._path.open("ab", buffering=0))

    def _match(self, place: int, row: Row) -> None:
        """Decide whether the row's line, if it has one, stays."""
        index, wanted = self._index, self.wanted
        if row.key is not None:
            for (line,) in index.execute("SELECT line FROM keys WHERE key = ?", [row.key]):
                raise CommandError(
                    f"The rows at lines {line} and {row.line} both have the key {row.key!r}. Give --key a "
                    "column whose values all differ."
                )
            index.execute("INSERT INTO keys VALUES (?, ?)", [row.key, row.line])
        id = [row.key if wanted.keyed else place]
        if (
            found := index.execute(
                "SELECT number, hash, failed, thread_id FROM lines WHERE id = ?", id
            ).fetchone()
        ) is None:
            return
        number, digest, failed, thread_id = found
        index.execute("UPDATE lines SET has_row = 1 WHERE number = ?", [number])
        is_changed = digest != row.digest
        if is_changed and not failed and not wanted.keyed:
            raise self._other_input(f"row {place}, at line {row.line}, has changed")
        if failed and (is_changed or wanted.retry_failed or wanted.only_failed or wanted.rerun_from):
            index.execute("INSERT INTO retried VALUES (?)", [place])
        elif not is_changed and wanted.rerun_from and not wanted.only_failed:
            self._check_thread(row, thread_id)
        elif not is_changed:
            index.execute("INSERT INTO kept VALUES (?, ?, ?)", [place, number, row.line])
            self.done, self.failed = self.done + (not failed), self.failed + failed

    def _check_thread(self, row: Row, thread_id: str | None) -> None:
        """Without its thread, a row would run from its start and be paid for twice."""
        assert self._saver is not None
        if not (thread_id and thread_id.startswith(f"{self.name}-") and self._saver.get_thread(thread_id)):
            raise CommandError(
                f"--rerun-from needs each finished row's thread, and {threads_of(self._saver).backend.name} "
                f"has none for the row at line {row.line}. Give the --db that the batch ran with, or delete "
                f"{self._path} to run all rows afresh."
            )

    def _other_input(self, why: str) -> CommandError:
        return CommandError(
            f"{self._path} holds the results of another input: {why}. Choose another --output, or delete it."
        )

    def _read(self) -> bool:
        """Whether it can be added to as it is."""
        is_clean = True
        with self._path.open("rb") as file:
            for number, text in enumerate(file):
                is_clean = is_clean and text.endswith(b"\n")
                try:
                    line = msgspec.json.decode(text.removeprefix(BOM_UTF8), type=_Line)
                    self._enter(number, line)
                except (ValueError, OverflowError, sqlite3.IntegrityError):
                    is_cut = not text.endswith(b"\n") and _START.startswith(text[: len(_START)])
                    if text.strip() and not is_cut:
                        raise CommandError(
                            f"Line {number + 1} of {self._path} is not a result that a batch wrote. "
                            "Choose another --output, or remove the line."
                        ) from None
        return is_clean

    def _enter(self, number: int, line: _Line) -> None:
        keyed, failed = self.wanted.keyed, line.error is not None
        if keyed != (line.key is not None) and not (keyed and failed):
            raise CommandError(
                f"{self._path} was written {'without' if keyed else 'with'} --key. Run the batch in the same "
                "way, or choose another --output."
            )
        if not self.name and (named := re.match(r"(batch-[0-9a-f]{8})-", line.thread_id or "")):
            self.name = named[1]  # Of a batch that had finished.
        entry = number, line.key if keyed else line.row, line.row, line.line, line.input_hash, failed
        self._index.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, 0)", (*entry, line.thread_id))

    def _rewrite(self) -> None:
        draft = Path(f"{self._path}.draft")
        kept = self._index.execute("SELECT number, row, line FROM kept ORDER BY number")
        with self._path.open("rb") as old, draft.open("wb") as new:
            shutil.copymode(self._path, draft)
            lines = enumerate(old)
            for wanted, row, line in kept:
                text = next(text for number, text in lines if number == wanted).rstrip()
                if self.wanted.keyed:  # Its row may have moved.
                    fields = msgspec.json.decode(text.removeprefix(BOM_UTF8), type=dict[str, msgspec.Raw])
                    text = msgspec.json.encode({**fields, "row": row, "line": line})
                new.write(text + b"\n")
            new.flush()
            os.fsync(new.fileno())
        draft.replace(self._path)

    def wants(self, place: int) -> bool:
        """Whether this row is to run."""
        table = "retried" if self.wanted.only_failed else "kept"
        is_there = self._index.execute(f"SELECT 1 FROM {table} WHERE row = ?", [place]).fetchone()
        return bool(is_there) == self.wanted.only_failed

    def add(self, line: dict[str, Any]) -> None:
        assert self._file is not None
        data = memoryview(encode(line) + b"\n")
        with self._writing():
            while data:
                data = data[self._file.write(data) :]
        self.failed += "error" in line
        self.done += "error" not in line
