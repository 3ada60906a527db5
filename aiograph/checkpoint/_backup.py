"""A copy of any back end as a SQLite file. It gets its name only once it is whole."""

from __future__ import annotations

import math
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from aiograph.checkpoint._reads import ThreadRows
from aiograph.checkpoint._stored import StoredThreads
from aiograph.checkpoint.backend import Batch
from aiograph.checkpoint.sqlite._backend import SqliteBackend
from aiograph.errors import StorageError


def backup(threads: StoredThreads, path: str | os.PathLike[str]) -> None:
    backend, target = threads.backend, Path(path)
    if target.exists():
        raise FileExistsError(
            f"{target} exists already. A backup needs a new name, so that it destroys nothing."
        )
    partial = target.with_name(f"{target.name}.{os.urandom(4).hex()}.partial")
    try:
        if not backend.backup(partial):
            with closing(SqliteBackend(partial)) as copy, backend.read() as source, copy.write(True) as rows:
                for row in source.all_threads(None):
                    rows.save(ThreadRows(source, threads.envelope, row).whole())
                rows.save(Batch(due=source.due(None, math.inf)))  # Events may come before their thread.
        with closing(sqlite3.connect(partial)) as connection, connection:  # No run holds the copy's threads.
            connection.execute("UPDATE aiograph_threads SET claim = NULL WHERE claim IS NOT NULL")
        partial.replace(target)
    except (sqlite3.Error, OSError) as error:
        raise StorageError(
            f"Cannot write the backup {target}: {error}. Check its folder and the space."
        ) from error
    finally:
        partial.unlink(missing_ok=True)
