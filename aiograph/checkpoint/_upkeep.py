"""Listing, copying and removing. A change holds the thread, plans from a read, and commits the plan whole."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any, Literal, cast, get_args

from aiograph.checkpoint import _reads, _sweep
from aiograph.checkpoint._bodies import (
    ABANDONED,
    COPY_ID,
    NOTHING,
    ThreadBody,
    load_metadata,
    matches,
    parse,
    run_record,
)
from aiograph.checkpoint._claim import Claim
from aiograph.checkpoint._codec.wire import pack
from aiograph.checkpoint._commit import new_epoch
from aiograph.checkpoint._records import RunRecord, RunStatus, ThreadInfo, ThreadStatus, new_id
from aiograph.checkpoint._seal import salt_of
from aiograph.checkpoint._store import Store
from aiograph.checkpoint.backend import Batch, Rows, RunRow, ThreadRow
from aiograph.errors import ThreadBusyError

_COPIES = 8


def _status(store: Store, row: ThreadRow) -> ThreadStatus | None:
    if store.is_held(row):
        return "running"
    return "orphaned" if row.status == "running" else cast("ThreadStatus | None", row.status)


def _info(store: Store, row: ThreadRow, status: ThreadStatus) -> ThreadInfo:
    with store.reading(row.thread_id):
        body = ThreadBody() if row.body is None else parse(store.seal.open(row.body), ThreadBody)
        body.metadata.pop(COPY_ID, None)
        metadata = load_metadata(body.metadata)
    error = {"orphaned": ABANDONED, "running": None}.get(status, body.error)
    created_at = row.created_at or time.time()  # Its first run has yet to commit.
    updated_at = row.updated_at or created_at
    return ThreadInfo(row.thread_id, status, row.graph, metadata, created_at, updated_at, body.usage, error)


async def get_thread(store: Store, thread_id: str) -> ThreadInfo | None:
    def job(rows: Rows, row: ThreadRow) -> ThreadInfo | None:
        status = _status(store, row)
        return status and _info(store, row, status)

    return await store.read_thread(thread_id, job, None)


async def list_threads(
    store: Store,
    status: str | Sequence[str] | None,
    metadata: Mapping[str, Any] | None,
    graph: str | None,
    limit: int | None,
    offset: int,
) -> list[ThreadInfo]:
    known = get_args(ThreadStatus)
    wanted = known if status is None else [status] if isinstance(status, str) else status
    for each in wanted:
        if each not in known:
            raise ValueError(f"There is no status {each!r}. A thread is one of: {', '.join(known)}.")
    if offset < 0 or (limit or 0) < 0:
        raise ValueError("limit and offset cannot be negative.")

    def matching(rows: Rows) -> Iterator[ThreadInfo]:
        for row in rows.all_threads(graph):
            if (now := _status(store, row)) is not None and now in wanted:
                info = _info(store, row, now)
                if not metadata or matches(info.metadata, metadata):
                    yield info

    end = None if limit is None else offset + limit
    return await store.read(lambda rows: list(islice(matching(rows), offset, end)))


async def list_runs(store: Store, thread_id: str) -> list[RunRecord]:
    def job(rows: Rows, row: ThreadRow) -> list[RunRecord]:
        alive = row.last_run if store.is_held(row) else None
        runs = [
            run_record(thread_id, run.request_key, _reads.open_run(store.seal, run), run.run == alive, ())
            for run in sorted(rows.runs(row.thread, None), key=lambda run: -run.run)
        ]
        head = _reads.head(rows, row.thread, "")
        if runs and runs[0].finished_at is None and head is not None and head.run == row.last_run:
            runs[0].checkpoint_id = head.id  # A run's row is not written again at every step.
        return runs

    return await store.read_thread(thread_id, job, [])


@asynccontextmanager
async def _holding(store: Store, thread_id: str, wait: bool = True) -> AsyncIterator[tuple[Claim, ThreadRow]]:
    claim = Claim(store, thread_id)
    await store.acquire(claim, wait)
    store.recent.forget(thread_id)
    try:
        assert claim.row is not None
        with store.reading(thread_id):
            yield claim, claim.row
    finally:
        await claim.release()


async def delete_thread(store: Store, thread_id: str) -> None:
    async with _holding(store, thread_id) as (claim, row):
        claim.rewrite(None, None, Batch(threads=[row]))


def whole_thread(rows: Rows, row: ThreadRow) -> Batch:
    thread = row.thread
    checkpoints = _sweep.all_checkpoints(rows, thread)
    return Batch(
        [row], rows.runs(thread, None), checkpoints, rows.tasks(thread, None), rows.pieces(thread, None)
    )


async def copy_thread(source: Store, source_id: str, target: Store, target_id: str) -> None:
    outcome = await _copy(source, source_id, target, target_id)
    if outcome == "exists":
        raise ValueError(f"Thread {target_id!r} exists already. Delete it first, or copy to another id.")
    if outcome == "missing":
        raise ValueError(f"There is no thread {source_id!r} in {source.backend.name} to copy.")


async def copy_threads(source: Store, target: Store) -> list[str]:
    ids = await source.read(lambda rows: [row.thread_id for row in rows.all_threads(None)][::-1])
    copied: list[str] = []
    for at in range(0, len(ids), _COPIES):  # Several at once share their commits.
        group = ids[at : at + _COPIES]
        outcomes = await asyncio.gather(
            *(_copy(source, id, target, id) for id in group), return_exceptions=True
        )
        for id, outcome in zip(group, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                raise outcome
            if outcome == "copied":
                copied.append(id)
    return copied


def _stopped(store: Store, rows: Rows, row: ThreadRow, found: Batch) -> ThreadRow:
    """End the last run in a copy, which would otherwise pass for an orphan and be resumed."""
    head = _reads.head(rows, row.thread, "")
    point = head and _reads.open_checkpoint(store.seal, head)
    status: RunStatus = "done" if point and not point.due and point.sends == NOTHING else "paused"
    last = max(found.runs)
    run = _reads.open_run(store.seal, last)
    run.status, run.finished_at, run.checkpoint_id = status, time.time(), head and head.id
    found.runs[found.runs.index(last)] = last._replace(body=store.seal.close(pack(run), last.run))
    return row._replace(status=status)


def _without_key(store: Store, row: RunRow) -> RunRow:
    run = _reads.open_run(store.seal, row)
    run.metadata.pop("request_key", None)
    return row._replace(request_key=None, body=store.seal.close(pack(run), row.run))


async def _copy(
    source: Store, source_id: str, target: Store, target_id: str
) -> Literal["copied", "exists", "missing"]:
    def reseal(body: bytes, salt: int = 0) -> bytes:
        return target.seal.close(source.seal.open(body, salt), salt)

    def read(thread: int, rows: Rows, old: ThreadRow) -> tuple[ThreadRow, Batch] | None:
        if old.body is None:
            return None
        found = whole_thread(rows, old)
        if old.status == "running" and (source_id != target_id or source.is_held(old)):
            old = _stopped(source, rows, old, found)
        body = parse(source.seal.open(old.body or b""), ThreadBody)
        if source_id != target_id:  # Under its own id in another saver, it is the same thread.
            body.metadata[COPY_ID] = pack(new_id())
            body.metadata.pop("request_key", None)
            found.runs = [_without_key(source, run) for run in found.runs]
        new = old._replace(
            thread=thread, thread_id=target_id, epoch=new_epoch(), body=target.seal.close(pack(body))
        )
        return new, Batch(
            [],
            [r._replace(thread=thread, body=reseal(r.body, r.run)) for r in found.runs],
            [r._replace(thread=thread, body=reseal(r.body, salt_of(r.id, r.seq))) for r in found.checkpoints],
            [r._replace(thread=thread, body=reseal(r.body, salt_of(r.key, r.run))) for r in found.tasks],
            [r._replace(thread=thread, body=reseal(r.body, r.number)) for r in found.pieces],
        )

    async with _holding(target, target_id) as (claim, row):
        if row.status is not None:
            return "exists"
        copy = await source.read_thread(source_id, partial(read, row.thread), None)
        if copy is None:
            return "missing"
        claim.rewrite(*copy, None)
    return "copied"


async def rollback_run(store: Store, thread_id: str, run_id: str) -> None:
    async with _holding(store, thread_id) as (claim, row):
        claim.rewrite(*await claim.read(lambda rows: _sweep.plan_rollback(store, rows, row, run_id)))


async def prune(
    store: Store,
    thread_ids: Sequence[object] | None,
    keep_last: int | None,
    older_than: float | timedelta | None,
    strategy: str | None,
) -> int:
    if isinstance(thread_ids, str):
        raise TypeError(f"prune takes a list of thread ids, such as [{thread_ids!r}].")
    limited = keep_last is not None or older_than is not None
    if strategy not in (None, "keep_latest", "delete") or (strategy and limited):
        raise ValueError('strategy is "keep_latest" or "delete", and goes without keep_last and older_than.')
    if thread_ids is None and not limited and strategy != "keep_latest":
        raise ValueError("Say what to prune: pass thread ids, keep_last or older_than.")
    age = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
    if (keep_last is not None and keep_last < 1) or (age is not None and age < 0):
        raise ValueError(
            "keep_last must be 1 or more, and older_than 0 or more. delete_thread removes it all."
        )
    since = float("inf") if age is None else time.time() - age

    async def prune_one(thread_id: str, wait: bool) -> int:
        async with _holding(store, thread_id, wait) as (claim, row):
            if strategy == "delete":
                count = await claim.read(lambda rows: len(_sweep.all_checkpoints(rows, row.thread)))
                claim.rewrite(None, None, Batch(threads=[row]))
                return count
            remove = await claim.read(lambda rows: _sweep.plan_prune(store, rows, row, keep_last or 1, since))
            if remove.checkpoints:
                claim.rewrite(row._replace(epoch=new_epoch()), None, remove)
            return len(remove.checkpoints)

    if thread_ids is not None:
        return sum([await prune_one(str(thread_id), True) for thread_id in thread_ids])
    removed = 0
    for thread_id in await store.read(lambda rows: [row.thread_id for row in rows.all_threads(None)]):
        try:
            removed += await prune_one(thread_id, False)
        except ThreadBusyError:  # A sweep of all threads leaves a running one for next time.
            continue
    return removed
