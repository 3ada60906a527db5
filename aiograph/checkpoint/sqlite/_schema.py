"""The tables, and bringing a file's up to this version."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence

from aiograph.errors import DamagedDataError, FormatVersionError

MIGRATIONS: list[Sequence[str]] = [
    (
        "CREATE TABLE aiograph_format (version INTEGER NOT NULL)",
        "INSERT INTO aiograph_format VALUES (0)",
        """CREATE TABLE aiograph_threads (
            thread INTEGER PRIMARY KEY, thread_id TEXT NOT NULL UNIQUE, status TEXT, graph TEXT,
            created_at REAL NOT NULL DEFAULT 0, updated_at REAL NOT NULL DEFAULT 0,
            last_seq INTEGER NOT NULL DEFAULT 0, last_piece INTEGER NOT NULL DEFAULT 0,
            last_run INTEGER NOT NULL DEFAULT 0, epoch INTEGER NOT NULL DEFAULT 0,
            claim TEXT, expires_at REAL NOT NULL DEFAULT 0, body BLOB)""",
        """CREATE TABLE aiograph_runs (
            thread INTEGER, run INTEGER, request_key TEXT, body BLOB NOT NULL,
            PRIMARY KEY (thread, run)) WITHOUT ROWID""",
        """CREATE INDEX aiograph_runs_by_key ON aiograph_runs (thread, request_key, run)
            WHERE request_key IS NOT NULL""",
        """CREATE TABLE aiograph_checkpoints (
            thread INTEGER, ns TEXT, seq INTEGER, id TEXT NOT NULL, run INTEGER NOT NULL, body BLOB NOT NULL,
            PRIMARY KEY (thread, ns, seq)) WITHOUT ROWID""",
        "CREATE UNIQUE INDEX aiograph_checkpoints_by_id ON aiograph_checkpoints (thread, ns, id)",
        """CREATE TABLE aiograph_tasks (
            thread INTEGER, checkpoint_id TEXT, key TEXT, run INTEGER, body BLOB NOT NULL,
            PRIMARY KEY (thread, checkpoint_id, key, run)) WITHOUT ROWID""",
        # The id is `thread << 32 | number`: only a rowid table keeps a row of a kilobyte or more on its page.
        "CREATE TABLE aiograph_pieces (id INTEGER PRIMARY KEY, body BLOB NOT NULL)",
    ),
]
"""Entry n takes a file from version n to n + 1. Append to this list; never edit an entry."""


def version_of(cursor: sqlite3.Cursor, name: str) -> int:
    """Raises if the file is one that this version must not touch."""
    tables = {table for (table,) in cursor.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    if "aiograph_format" not in tables:
        columns = {row[1] for row in cursor.execute("PRAGMA table_info(checkpoints)")}
        if {"thread_id", "checkpoint"} <= columns:
            raise FormatVersionError(
                f"{name} holds LangGraph's checkpoints, in another format. Copy them to a new file: "
                f'SqliteSaver("new.db").import_langgraph({name!r})'
            )
        return 0
    found = cursor.execute("SELECT version FROM aiograph_format").fetchall()
    if len(found) != 1 or not isinstance(found[0][0], int):
        raise DamagedDataError(f"{name} has lost its format version. Restore a backup.")
    version: int = found[0][0]
    if version > len(MIGRATIONS):
        raise FormatVersionError(
            f"{name} is in format {version}; this aiograph reads up to {len(MIGRATIONS)}. Upgrade aiograph."
        )
    return version


def migrate(cursor: sqlite3.Cursor, name: str) -> None:
    """Inside a write transaction, so that of several processes one does it, and does all or none."""
    for statements in MIGRATIONS[version_of(cursor, name) :]:
        for statement in statements:
            cursor.execute(statement)
    cursor.execute("UPDATE aiograph_format SET version = ?", [len(MIGRATIONS)])
