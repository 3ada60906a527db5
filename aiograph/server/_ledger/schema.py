"""The ledger's tables. No column is ever NULL: an empty value stands for none."""

from __future__ import annotations

from aiograph._db.base import Schema


def schema(blob: str) -> Schema:
    """`blob` is the database's type for bytes."""
    migrations = [
        [
            f"""CREATE TABLE aiograph_server_threads (
                thread_id TEXT PRIMARY KEY,
                owner TEXT NOT NULL,
                graph_id TEXT NOT NULL,
                status TEXT NOT NULL,
                transient INTEGER NOT NULL,
                created_at DOUBLE PRECISION NOT NULL,
                updated_at DOUBLE PRECISION NOT NULL,
                metadata {blob} NOT NULL
            )""",
            "CREATE INDEX aiograph_server_threads_owner ON aiograph_server_threads (owner, created_at)",
            f"""CREATE TABLE aiograph_server_runs (
                run_id TEXT PRIMARY KEY,
                thread_id TEXT NOT NULL,
                owner TEXT NOT NULL,
                graph_id TEXT NOT NULL,
                status TEXT NOT NULL,
                place INTEGER NOT NULL,
                worker TEXT NOT NULL,
                strategy TEXT NOT NULL,
                cancel TEXT NOT NULL,
                watched INTEGER NOT NULL,
                request_key TEXT NOT NULL,
                fingerprint TEXT NOT NULL,
                answers TEXT NOT NULL,
                crashes INTEGER NOT NULL,
                drained INTEGER NOT NULL,
                last_event BIGINT NOT NULL,
                created_at DOUBLE PRECISION NOT NULL,
                updated_at DOUBLE PRECISION NOT NULL,
                expires_at DOUBLE PRECISION NOT NULL,
                metadata {blob} NOT NULL,
                body {blob} NOT NULL
            )""",
            "CREATE INDEX aiograph_server_runs_thread ON aiograph_server_runs (thread_id, place)",
            "CREATE INDEX aiograph_server_runs_active ON aiograph_server_runs (worker) WHERE place > 0",
            """CREATE INDEX aiograph_server_runs_asked ON aiograph_server_runs (worker)
                WHERE place > 0 AND (cancel <> '' OR watched = 1)""",
            """CREATE INDEX aiograph_server_runs_expiring ON aiograph_server_runs (expires_at)
                WHERE expires_at > 0""",
            f"""CREATE TABLE aiograph_server_events (
                run_id TEXT NOT NULL,
                last_id BIGINT NOT NULL,
                frames {blob} NOT NULL,
                PRIMARY KEY (run_id, last_id)
            )""",
            """CREATE TABLE aiograph_server_workers (
                worker TEXT PRIMARY KEY,
                expires_at DOUBLE PRECISION NOT NULL
            )""",
        ],
        [  # A thread's status is the saver's. `stored_at` takes the place of a second record of it.
            "DROP INDEX aiograph_server_threads_owner",
            "ALTER TABLE aiograph_server_threads RENAME TO aiograph_server_threads_1",
            f"""CREATE TABLE aiograph_server_threads (
                thread_id TEXT NOT NULL CONSTRAINT aiograph_server_threads_id PRIMARY KEY,
                owner TEXT NOT NULL,
                graph_id TEXT NOT NULL,
                transient INTEGER NOT NULL,
                created_at DOUBLE PRECISION NOT NULL,
                updated_at DOUBLE PRECISION NOT NULL,
                metadata {blob} NOT NULL,
                stored_at DOUBLE PRECISION NOT NULL
            )""",
            """INSERT INTO aiograph_server_threads
            SELECT thread_id, owner, graph_id, transient, created_at, updated_at, metadata,
                CASE WHEN transient = 0 AND EXISTS (
                    SELECT 1 FROM aiograph_server_runs r
                    WHERE r.thread_id = t.thread_id AND status = 'success'
                ) THEN -1 ELSE 0 END
            FROM aiograph_server_threads_1 t""",
            "DROP TABLE aiograph_server_threads_1",
            "CREATE INDEX aiograph_server_threads_owner ON aiograph_server_threads (owner, created_at)",
            f"""CREATE TABLE aiograph_server_turns (
                thread_id TEXT NOT NULL,
                number BIGINT NOT NULL,
                run_id TEXT NOT NULL,
                heard INTEGER NOT NULL,
                PRIMARY KEY (thread_id, number)
            ){" WITHOUT ROWID" if blob == "BLOB" else ""}""",
            """INSERT INTO aiograph_server_turns
            SELECT thread_id, place, run_id, 0 FROM aiograph_server_runs WHERE place > 0""",
            f"""CREATE TABLE aiograph_server_assistants (
                assistant_id TEXT NOT NULL,
                version INTEGER NOT NULL,
                owner TEXT NOT NULL,
                in_use INTEGER NOT NULL,
                created_at DOUBLE PRECISION NOT NULL,
                body {blob} NOT NULL,
                PRIMARY KEY (assistant_id, version)
            )""",
            "CREATE INDEX aiograph_server_assistants_owner ON aiograph_server_assistants (owner)",
        ],
        ["ALTER TABLE aiograph_server_threads ADD COLUMN assistant_id TEXT NOT NULL DEFAULT ''"],
    ]
    return Schema("aiograph_server_version", migrations)
