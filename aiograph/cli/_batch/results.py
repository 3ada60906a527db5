"""The output file, which is also the record of which rows are finished."""

from __future__ import annotations

import os
import secrets
import shutil
import sqlite3
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Self

import msgspec

from aiograph._json import encode
from aiograph.cli._batch.rows import Row
from aiograph.cli._exits import CommandError, Exit

_START = b'{"row":'


class _Line(msgspec.Struct):
    row: int
    input_hash: str
    error: dict[str, Any] | None = None


class Results:
    """Beside the file is `FILE.batch`, which is locked while a batch runs and holds the batch's name."""

    def __init__(self, path: Path, *, keeps_threads: bool) -> None:
        self.total = self.done = self.failed = 0
        self._path = path.resolve()
        self._marker = Path(f"{self._path}.batch")
        self._keeps_threads = keeps_threads
        self._stack = ExitStack()
        self._file: BinaryIO | None = None

    def __enter__(self) -> Self:
        if self._path.exists() and not self._path.is_file():
            raise CommandError("--output must be an ordinary file, which the batch can read back.")
        with ExitStack() as stack, self._writing():
            marker = stack.enter_context(self._marker.open("a+"))
            self._lock(marker.fileno())
            marker.seek(0)
            # Without its output it is a new batch, which must not find the threads of an old one.
            earlier = marker.read(64).strip() if self._path.exists() else ""
            self.name, self.is_continued = earlier or f"batch-{secrets.token_hex(4)}", bool(earlier)
            marker.truncate(0)
            print(self.name, file=marker, flush=True)
            self._index = stack.enter_context(closing(sqlite3.connect("")))  # On disk, to take no memory.
            self._index.execute("CREATE TABLE finished (row INTEGER PRIMARY KEY, hash, failed, line)")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        is_over = self.done == self.total if self._file is not None else not self._path.exists()
        if sys.platform == "win32":
            self._stack.close()
        if is_over or not self._keeps_threads:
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

    def reconcile(self, rows: Iterable[Row], *, retry_failed: bool) -> None:
        """Count the rows, and keep the lines that still answer them. A refusal changes nothing."""
        with self._writing():
            is_clean = self._read() if self._path.exists() else True
        for self.total, row in enumerate(rows, 1):
            found = self._index.execute("SELECT hash, failed FROM finished WHERE row = ?", [self.total])
            for digest, failed in found.fetchall():
                if failed and (retry_failed or digest != row.digest):
                    self._index.execute("DELETE FROM finished WHERE row = ?", [self.total])
                    is_clean = False
                elif digest != row.digest:
                    raise self._other_input(f"row {self.total}, at line {row.line}, has changed")
                else:
                    self.done, self.failed = self.done + (not failed), self.failed + failed
        if self._index.execute(
            "SELECT 1 FROM finished WHERE row > ? AND NOT failed", [self.total]
        ).fetchone():
            raise self._other_input("it has more rows")
        if self._index.execute("DELETE FROM finished WHERE row > ?", [self.total]).rowcount:
            is_clean = False
        with self._writing():
            if not is_clean:
                self._rewrite()
            self._file = self._stack.enter_context(self._path.open("ab", buffering=0))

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
                    line = msgspec.json.decode(text.removeprefix(b"\xef\xbb\xbf"), type=_Line)
                    entry = line.row, line.input_hash, line.error is not None, number
                    self._index.execute("INSERT INTO finished VALUES (?, ?, ?, ?)", entry)
                except (ValueError, OverflowError, sqlite3.IntegrityError):
                    is_cut = not text.endswith(b"\n") and _START.startswith(text[: len(_START)])
                    if text.strip() and not is_cut:
                        raise CommandError(
                            f"Line {number + 1} of {self._path} is not a result that a batch wrote. "
                            "Choose another --output, or remove the line."
                        ) from None
        return is_clean

    def _rewrite(self) -> None:
        draft = Path(f"{self._path}.draft")
        kept = self._index.execute("SELECT line FROM finished ORDER BY line")
        with self._path.open("rb") as old, draft.open("wb") as new:
            shutil.copymode(self._path, draft)
            lines = enumerate(old)
            for (wanted,) in kept:
                new.write(next(text for number, text in lines if number == wanted).rstrip() + b"\n")
            new.flush()
            os.fsync(new.fileno())
        draft.replace(self._path)

    def has(self, number: int) -> bool:
        """Whether an earlier run finished this row."""
        return bool(self._index.execute("SELECT 1 FROM finished WHERE row = ?", [number]).fetchone())

    def add(self, line: dict[str, Any]) -> None:
        assert self._file is not None
        data = memoryview(encode(line) + b"\n")
        with self._writing():
            while data:
                data = data[self._file.write(data) :]
        self.failed += "error" in line
        self.done += "error" not in line
