"""The saver's tables."""

from __future__ import annotations

from collections.abc import Sequence

from aiograph._db.base import Schema, Sql
from aiograph.checkpoint._sql import DUE_INDEXES, INDEXES
from aiograph.errors import FormatVersionError

MIGRATIONS: list[Sequence[str]] = [
    (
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
    (  # Version 2 also has kinds of value that version 1 cannot read.
        """CREATE TABLE aiograph_due (
            thread_id TEXT, key TEXT, kind TEXT NOT NULL, at REAL, body BLOB NOT NULL,
            PRIMARY KEY (thread_id, key))""",
        *DUE_INDEXES,
    ),
]


def _refuse_langgraph(sql: Sql, name: str) -> None:
    if {"thread_id", "checkpoint"} <= {row[1] for row in sql.all("PRAGMA table_info(checkpoints)")}:
        raise FormatVersionError(
            f"{name} holds LangGraph's checkpoints, in another format. Copy them to a new file: "
            f'SqliteSaver("new.db").import_langgraph({name!r})'
        )


SCHEMA = Schema("aiograph_format", MIGRATIONS, _refuse_langgraph, INDEXES, only_add=frozenset([1]))
