"""What passes between a job's caller and its worker, in the saver's database and under its cipher.

Each of Temporal's attempts at a job is a *turn*, which the database numbers: a reset of a workflow makes
Temporal count from 1 again. Writes from an earlier turn are dropped, so a worker that stalled cannot
undo its successor's work. Each change can be repeated after a commit that broke off.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from aiograph._db.base import Schema, Sql
from aiograph._db.postgres import PostgresDatabase
from aiograph.checkpoint._envelope import salt_of
from aiograph.checkpoint.base import BaseCheckpointSaver, threads_of
from aiograph.checkpoint.postgres._backend import PostgresBackend

_SCHEMA = Schema(
    "aiograph_jobs_version",
    [
        [
            """CREATE TABLE aiograph_jobs (
                id text COLLATE "C" PRIMARY KEY, namespace text NOT NULL, thread_id text COLLATE "C",
                parent text COLLATE "C", turn integer NOT NULL DEFAULT 0, held boolean NOT NULL DEFAULT false,
                crashes integer NOT NULL DEFAULT 0, cancelled boolean NOT NULL DEFAULT false,
                touched_at timestamptz NOT NULL DEFAULT now(), body bytea, outcome bytea)""",
            "CREATE INDEX aiograph_jobs_by_thread ON aiograph_jobs (thread_id) WHERE thread_id IS NOT NULL",
            "CREATE INDEX aiograph_jobs_by_parent ON aiograph_jobs (parent) WHERE parent IS NOT NULL",
            """CREATE TABLE aiograph_job_chunks (
                job text COLLATE "C" REFERENCES aiograph_jobs ON DELETE CASCADE, number bigint,
                body bytea NOT NULL, PRIMARY KEY (job, number))""",
        ]
    ],
)
_PAGE = 64
_MINE = "id = $1 AND turn = $2 AND outcome IS NULL"


class Turn(NamedTuple):
    id: str
    number: int
    crashes: int
    """How many workers took the job and neither finished it nor gave it back."""
    body: bytes | None
    """`None` if there is nothing to do, as the job has ended or was cancelled."""


class Standing(NamedTuple):
    cancelled: bool
    outcome: bytes | None


class Mailbox:
    def __init__(self, saver: object) -> None:
        threads = threads_of(saver) if isinstance(saver, BaseCheckpointSaver) else None
        if threads is None or not isinstance(threads.backend, PostgresBackend):
            raise ValueError(
                f"Workers share their threads through PostgreSQL, but this graph's saver is {saver!r}. "
                "Compile it with checkpointer=PostgresSaver(url), or give `aiograph worker` a --db URL."
            )
        self.name: str = threads.backend.name
        self.lease: float = threads.lease
        self._envelope = threads.envelope
        beside = threads.backend.database
        self._database = PostgresDatabase(
            beside.address, _SCHEMA, beside.readers, beside.patience, own_writer=True, stall=self.lease
        )

    def close(self) -> None:
        self._database.close()

    async def _read(self, statement: str, *parameters: object) -> list[Any]:
        return await self._database.aread(lambda sql: sql.all(statement, *parameters))

    async def _change(self, statement: str, *parameters: object) -> None:
        await self._database.awrite(lambda sql: sql.run(statement, *parameters))

    def _close(self, id: str, part: int, data: bytes) -> bytes:
        return bytes(self._envelope.wrap(data, salt_of(id, part)))

    def _open(self, id: str, part: int, wrapped: bytes | None) -> bytes | None:
        return None if wrapped is None else self._envelope.unwrap(wrapped, salt_of(id, part))

    # The caller's side.

    async def post(
        self, id: str, namespace: str, body: bytes, thread_id: str | None, parent: str | None
    ) -> None:
        await self._change(
            """INSERT INTO aiograph_jobs (id, namespace, thread_id, parent, body) VALUES ($1, $2, $3, $4, $5)
            ON CONFLICT DO NOTHING""",
            *(id, namespace, thread_id, parent, self._close(id, 0, body)),
        )

    async def look(self, id: str) -> Standing | None:
        statement = "SELECT cancelled, outcome FROM aiograph_jobs WHERE id = $1"
        rows = await self._read(statement, id)
        return Standing(rows[0][0], self._open(id, 1, rows[0][1])) if rows else None

    async def chunks(self, id: str, after: int) -> list[tuple[int, bytes]]:
        statement = "SELECT number, body FROM aiograph_job_chunks WHERE job = $1 AND number > $2 ORDER BY 1"
        rows = await self._read(f"{statement} LIMIT {_PAGE}", id, after)
        return [(number, self._envelope.unwrap(body, salt_of(id, number))) for number, body in rows]

    async def unfinished(self, thread_id: str) -> list[str]:
        statement = "SELECT id FROM aiograph_jobs WHERE thread_id = $1 AND outcome IS NULL AND NOT cancelled"
        return [id for (id,) in await self._read(statement, thread_id)]

    async def cancel(self, ids: Sequence[str]) -> None:
        statement = "UPDATE aiograph_jobs SET cancelled = true WHERE id = ANY ($1) AND outcome IS NULL"
        await self._change(statement, [*ids])

    async def any_held(self, ids: Sequence[str]) -> bool:
        statement = "SELECT 1 FROM aiograph_jobs WHERE id = ANY ($1) AND held"
        return bool(await self._read(statement, [*ids]))

    async def remove(self, id: str) -> None:
        await self._change("DELETE FROM aiograph_jobs WHERE id = $1", id)

    # The worker's side.

    async def take(self, id: str) -> Turn | None:
        rows = await self._database.awrite(
            lambda sql: sql.all(
                """UPDATE aiograph_jobs SET turn = turn + 1, crashes = crashes + held::integer,
                    held = outcome IS NULL AND NOT cancelled
                WHERE id = $1 RETURNING turn, crashes, CASE WHEN held THEN body END""",
                id,
            ),
        )
        return Turn(id, rows[0][0], rows[0][1], self._open(id, 0, rows[0][2])) if rows else None

    async def drop_batches(self, parent: str) -> None:
        """Stop the batches that an earlier worker of a run sent out. Nobody will read their outcomes."""
        await self._change("UPDATE aiograph_jobs SET cancelled = true WHERE parent = $1", parent)

    async def wanted(self, ids: Sequence[str]) -> set[tuple[str, int]]:
        """The turns of these jobs that should go on."""
        statement = "SELECT id, turn FROM aiograph_jobs WHERE id = ANY ($1) AND NOT cancelled"
        return {*await self._read(statement, [*ids])}

    async def send(self, turn: Turn, serial: int, chunks: bytes) -> None:
        number = turn.number << 32 | serial
        await self._change(
            f"""INSERT INTO aiograph_job_chunks
            SELECT id, $3, $4 FROM aiograph_jobs WHERE {_MINE} FOR SHARE ON CONFLICT DO NOTHING""",
            *(turn.id, turn.number, number, self._close(turn.id, number, chunks)),
        )

    async def finish(self, turn: Turn, outcome: bytes) -> None:
        await self._change(
            f"""UPDATE aiograph_jobs SET held = false, body = NULL, outcome = $3, touched_at = now()
            WHERE {_MINE}""",
            *(turn.id, turn.number, self._close(turn.id, 1, outcome)),
        )

    async def give_back(self, turn: Turn) -> None:
        await self._change(f"UPDATE aiograph_jobs SET held = false WHERE {_MINE}", turn.id, turn.number)

    async def expire(self, namespace: str, seconds: float) -> list[str]:
        """Remove the jobs that ended that long ago, and return some of the unfinished ones as old."""
        old = "namespace = $1 AND touched_at < now() - make_interval(secs => $2)"

        def job(sql: Sql) -> list[str]:
            ended = "(outcome IS NOT NULL OR cancelled)"
            sql.run(f"DELETE FROM aiograph_jobs WHERE {old} AND {ended}", namespace, seconds)
            some = f"SELECT id FROM aiograph_jobs WHERE {old} LIMIT 1000"
            statement = f"UPDATE aiograph_jobs SET touched_at = now() WHERE id IN ({some}) RETURNING id"
            return [id for (id,) in sql.all(statement, namespace, seconds)]

        return await self._database.awrite(job)
