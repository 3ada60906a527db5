"""Listing, copying and removing. A change holds the thread, plans from a read, and commits the plan whole."""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import islice, takewhile
from typing import cast, get_args

from aiograph._ids import task_id
from aiograph.checkpoint import _bodies, _due
from aiograph.checkpoint._bodies import COPY_ID, NOTHING, RunBody, open_row, parse_row, thread_body, with_body
from aiograph.checkpoint._codec.wire import pack
from aiograph.checkpoint._lease import Lease, Work, new_epoch
from aiograph.checkpoint._reads import LAST, Reading, ThreadRows
from aiograph.checkpoint._records import RunRecord, ThreadInfo, ThreadStatus, new_id
from aiograph.checkpoint._stored import StoredThreads, check_text
from aiograph.checkpoint.backend import Batch, CheckpointRow, Rows, TaskRow, ThreadRow
from aiograph.errors import ThreadBusyError

_COPIES = 8
"""This many copies share a commit."""


def _status(threads: StoredThreads, row: ThreadRow) -> ThreadStatus | None:
    if threads.is_held(row):
        return "running"
    return "orphaned" if row.status == "running" else cast("ThreadStatus | None", row.status)


def _info(threads: StoredThreads, row: ThreadRow, status: ThreadStatus) -> ThreadInfo:
    with Reading(threads.backend.name, row.thread_id):
        body = thread_body(threads.envelope, row)
        body.metadata.pop(COPY_ID, None)
        metadata = _bodies.load_metadata(body.metadata)
    error = {"orphaned": _bodies.ABANDONED, "running": None}.get(status, body.error)
    created_at = row.created_at or time.time()  # Its first run has yet to commit.
    updated_at = row.updated_at or created_at
    return ThreadInfo(row.thread_id, status, row.graph, metadata, created_at, updated_at, body.usage, error)


async def get_threads(threads: StoredThreads, thread_ids: Collection[str]) -> dict[str, ThreadInfo]:
    """Where each of these threads stands, if it exists."""

    def job(rows: Rows) -> dict[str, ThreadInfo]:
        found = ((row, _status(threads, row)) for row in rows.threads(thread_ids))
        return {row.thread_id: _info(threads, row, status) for row, status in found if status}

    for thread_id in thread_ids:
        check_text(thread_id, "thread_id")
    return await threads.read(job)


async def list_threads(
    threads: StoredThreads,
    status: str | Sequence[str] | None,
    metadata: Mapping[str, object] | None,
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
            if (now := _status(threads, row)) is not None and now in wanted:
                info = _info(threads, row, now)
                if not metadata or _bodies.matches(info.metadata, metadata):
                    yield info

    end = None if limit is None else offset + limit
    return await threads.read(lambda rows: list(islice(matching(rows), offset, end)))


async def list_runs(threads: StoredThreads, thread_id: str) -> list[RunRecord]:
    def job(thread: ThreadRows) -> list[RunRecord]:
        alive = thread.row.last_run if threads.is_held(thread.row) else None
        runs = [
            _bodies.run_record(thread_id, row.request_key, body, row.run == alive, ())
            for row, body in reversed(thread.runs())
        ]
        head = thread.head("")
        if runs and runs[0].finished_at is None and head is not None and head.run == thread.row.last_run:
            runs[0].checkpoint_id = head.id  # A run's row is not written again at every step.
        return runs

    return await threads.read_thread(thread_id, job, [])


async def all_ids(threads: StoredThreads) -> list[str]:
    """The last updated first."""
    return await threads.read(lambda rows: [row.thread_id for row in rows.all_threads(None)])


async def _change(
    threads: StoredThreads, thread_id: str, plan: Callable[[Lease], Awaitable[Work | None]], wait: bool = True
) -> tuple[Lease, Work | None]:
    """Hold a thread and submit what `plan` gives. Awaiting the lease waits for that commit."""
    lease = await threads.acquire(thread_id, wait)
    try:
        with Reading(threads.backend.name, thread_id):
            work = await plan(lease)
    except BaseException:
        with suppress(Exception):
            await threads.committer.release(lease)
        raise
    return threads.committer.release(lease, work), work


async def _rewrite(
    threads: StoredThreads, thread_id: str, plan: Callable[[ThreadRows], Work | None], wait: bool = True
) -> int:
    """Change a thread by a plan that is made from its rows. Returns how many checkpoints it removes."""
    lease, work = await _change(threads, thread_id, lambda lease: lease.read(plan), wait)
    await lease
    return len(work.remove.checkpoints) if work and work.remove else 0


async def delete_thread(threads: StoredThreads, thread_id: str) -> None:
    await _rewrite(threads, thread_id, lambda thread: Work("release", remove=_all_of(thread)))


def _all_of(thread: ThreadRows) -> Batch:
    return Batch([thread.row], due=thread.rows.due_of(thread.row.thread_id))


async def copy_thread(source: StoredThreads, source_id: str, target: StoredThreads, target_id: str) -> None:
    lease, work = await _change(target, target_id, partial(_copy, source, source_id))
    await lease
    if work is None and lease.row is not None and lease.row.status is not None:
        raise ValueError(f"Thread {target_id!r} exists already. Delete it first, or copy to another id.")
    if work is None:
        raise ValueError(f"There is no thread {source_id!r} in {source.backend.name} to copy.")


async def copy_threads(source: StoredThreads, target: StoredThreads) -> list[str]:
    ids, copied = (await all_ids(source))[::-1], []
    for at in range(0, len(ids), _COPIES):
        group = [await _change(target, id, partial(_copy, source, id)) for id in ids[at : at + _COPIES]]
        for lease, work in group:
            await lease
            copied += [lease.thread_id] if work else []
    known, due = {*ids}, await source.read(lambda rows: rows.due(None, math.inf))
    early = _due.copied(
        (row for row in due if row.thread_id not in known), source.envelope, target.envelope, None
    )
    if early:  # Events for threads that have yet to begin.
        await target.write(lambda rows: [rows.swap_due(None, row) for row in early])
    return copied


async def _copy(source: StoredThreads, source_id: str, target: Lease) -> Work | None:
    """Under its own id in another saver it is the same thread. Under another id it is a new one."""
    new, envelope, is_same = target.row, target.envelope, source_id == target.thread_id
    assert new is not None

    def plan(thread: ThreadRows) -> Work | None:
        if (old := thread.row).body is None:
            return None
        found, body, status = thread.whole(), thread_body(source.envelope, old), old.status
        runs = [(row, parse_row(source.envelope, row, RunBody)) for row in sorted(found.runs)]
        if status == "running" and (not is_same or source.is_held(old)):  # Or it would pass for an orphan.
            head, run = thread.head(""), runs[-1][1]
            is_done = head and not (point := thread.body(head)).due and point.sends == NOTHING
            status = run.status = "done" if is_done else "paused"
            run.finished_at, run.checkpoint_id = time.time(), head and head.id
        if not is_same:
            runs = [(row._replace(request_key=None), run) for row, run in runs]
            for metadata in (body.metadata, *(run.metadata for _, run in runs)):
                metadata.pop("request_key", None)
            body.metadata[COPY_ID] = pack(new_id())
        save = Batch(
            runs=[with_body(envelope, row._replace(thread=new.thread), pack(run)) for row, run in runs]
        )
        for name in ("checkpoints", "tasks", "pieces"):
            for row in getattr(found, name):
                data = open_row(source.envelope, row)
                getattr(save, name).append(with_body(envelope, row._replace(thread=new.thread), data))
        save.due = _due.copied(found.due, source.envelope, envelope, new.thread_id)
        row = old._replace(thread=new.thread, thread_id=new.thread_id, status=status, epoch=new_epoch())
        row = row if is_same else row._replace(created_at=time.time())
        return Work("release", save, row=row._replace(body=envelope.wrap(pack(body))))

    return None if new.status is not None else await source.read_thread(source_id, plan, None)


async def rollback_run(threads: StoredThreads, thread_id: str, run_id: str) -> None:
    await _rewrite(threads, thread_id, partial(_plan_rollback, run_id))


def _plan_rollback(run_id: str, thread: ThreadRows) -> Work:
    row, envelope, runs = thread.row, thread.envelope, thread.runs()
    gone = {run.run: body for run, body in runs if body.run_id == run_id}
    if not gone:
        raise ValueError(
            f"Thread {row.thread_id!r} has no run {run_id!r}. list_runs shows those that it has."
        )
    checkpoints = thread.checkpoints()
    kept = [each for each in checkpoints if each.run not in gone]
    parents = {each.id: thread.body(each).parent_id for each in checkpoints if each.run in gone}

    def ancestor(id: str | None) -> str | None:
        for _ in parents:
            if id not in parents:
                break
            id = parents[id]
        return id

    oldest = {thread.ns_of(each.ns): each for each in reversed(checkpoints)}
    if any(ancestor(oldest[ns].id) for ns in oldest.keys() - {thread.ns_of(each.ns) for each in kept}):
        raise ValueError(
            f"Run {run_id!r} cannot be rolled back: the state that it started from has been pruned. Thread "
            f"{row.thread_id!r} is unchanged. Correct it with update_state, or remove it with delete_thread."
        )
    save = Batch(due=_due.given_back(thread.rows, envelope, row.thread_id, gone))
    if not (left := [body for run, body in runs if run.run not in gone]):
        return Work("release", save, Batch([row]))
    row = row._replace(graph=next((run.graph for run in reversed(left) if run.graph), row.graph))
    if any(map(_due.is_alarm, thread.rows.due_of(row.thread_id))):
        save.due.append(_due.alarm(envelope, row.thread_id, _due.TIMER, row.graph, 0.0))  # It may wait again.
    for each in kept:
        if each.run > min(gone) and (point := thread.body(each)).parent_id in parents:
            point.parent_id = ancestor(point.parent_id)
            save.checkpoints.append(with_body(envelope, each, pack(point)))
    remove, _ = _all_but(thread, checkpoints, kept, gone)
    remove.runs = [run for run, _ in runs if run.run in gone]
    body, undone = thread_body(envelope, row), {key for run in gone.values() for key in run.metadata}
    body.metadata = {key: code for key, code in body.metadata.items() if key not in undone}
    body.metadata.update((key, code) for run in left for key, code in run.metadata.items() if key in undone)
    body.error = left[-1].error
    row = row._replace(status=left[-1].status, epoch=new_epoch(), body=envelope.wrap(pack(body)))
    return Work("release", save, remove, row)


def _all_but(
    thread: ThreadRows, checkpoints: list[CheckpointRow], kept: list[CheckpointRow], gone: Collection[int]
) -> tuple[Batch, list[TaskRow]]:
    """What goes if only `kept` stay, less the tasks of the runs that are `gone`; and the tasks that stay."""
    ids, numbers = {each.id for each in kept}, {each.seq for each in kept}
    remove, tasks = (
        Batch(checkpoints=[each for each in checkpoints if each.seq not in numbers]),
        list[TaskRow](),
    )
    for task in thread.rows.tasks(thread.number, None):
        (tasks if task.checkpoint_id in ids and task.run not in gone else remove.tasks).append(task)
    used = set(thread.pieces([open_row(thread.envelope, row) for rows in (kept, tasks) for row in rows]))
    pieces = thread.rows.pieces(thread.number, None)
    remove.pieces = [piece._replace(body=b"") for piece in pieces if piece.number not in used]
    return remove, tasks


async def prune(
    threads: StoredThreads,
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

    def plan(thread: ThreadRows) -> Work | None:
        if strategy == "delete":
            (remove := _all_of(thread)).checkpoints = thread.checkpoints()
            return Work("release", remove=remove)
        return _plan_prune(thread, keep_last or 1, since)

    if thread_ids is not None:
        return sum([await _rewrite(threads, str(thread_id), plan) for thread_id in thread_ids])
    removed = 0
    for thread_id in await all_ids(threads):
        with suppress(ThreadBusyError):  # A running thread is left for next time.
            removed += await _rewrite(threads, thread_id, plan, wait=False)
    return removed


def _plan_prune(thread: ThreadRows, keep_last: int, since: float) -> Work | None:
    checkpoints = thread.checkpoints()
    root = [each for each in checkpoints if not each.ns]
    first = max(0, len(root) - keep_last)
    while first and thread.body(root[first - 1]).created_at >= since:
        first -= 1
    if not first:
        return None
    heads = {thread.ns_of(each.ns): each.seq for each in checkpoints}
    due = {id for each in root[first:] for id in _task_ids(thread, each, each is root[-1])}

    def stays(each: CheckpointRow) -> bool:
        # A subgraph with a memory of its own has no task id in its namespace. Its newest state is current.
        parts = thread.ns_of(each.ns).split("|")
        own = "|".join(takewhile(lambda part: ":" not in part, parts))
        is_current = each.seq >= root[first].seq or (bool(own) and each.seq >= heads.get(own, LAST))
        return is_current or any(part.partition(":")[2] in due for part in parts)

    kept = [each for each in checkpoints if stays(each)]
    remove, tasks = _all_but(thread, checkpoints, kept, ())
    needed = {thread.row.last_run, *(each.run for each in kept), *(task.run for task in tasks)}
    # A run with a request key stays, or a repeat of its request would run again.
    runs = thread.rows.runs(thread.number, None)
    remove.runs = [run for run in runs if run.run not in needed and not run.request_key]
    remove.due = _due.spent(thread.rows, thread.envelope, thread.row.thread_id, root[first].run)
    return Work("release", remove=remove, row=thread.row._replace(epoch=new_epoch()))


def _task_ids(thread: ThreadRows, row: CheckpointRow, is_head: bool) -> Iterator[str]:
    """The tasks whose subgraphs may be older than their checkpoint: after an edit, or `durability="exit"`."""
    body = thread.body(row)
    if (is_head or body.source in ("update", "fork")) and (body.due or body.sends != NOTHING):
        saved = thread.load("", row.id, (), True)
        assert saved is not None
        sent = (f"{send.node}:{index}" for index, send in enumerate(saved.checkpoint.sends))
        yield from (task_id(body.origin or row.id, key) for key in (*body.due, *sent, *saved.tasks))
