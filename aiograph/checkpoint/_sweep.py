"""Which rows pruning and rolling back remove. A piece goes only when nothing that stays refers to it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile

from aiograph._ids import task_id
from aiograph.checkpoint import _reads
from aiograph.checkpoint._bodies import ThreadBody, parse
from aiograph.checkpoint._codec.wire import pack
from aiograph.checkpoint._commit import new_epoch
from aiograph.checkpoint._seal import salt_of
from aiograph.checkpoint._store import Store
from aiograph.checkpoint.backend import Batch, CheckpointRow, Rows, TaskRow, ThreadRow


def all_checkpoints(rows: Rows, thread: int) -> list[CheckpointRow]:
    """Oldest first within each namespace."""
    return [
        row for ns in rows.namespaces(thread, "") for page in _reads.scan(rows, thread, ns) for row in page
    ]


def plan_prune(store: Store, rows: Rows, row: ThreadRow, keep_last: int, since: float) -> Batch:
    checkpoints = all_checkpoints(rows, row.thread)
    root = [each for each in checkpoints if not each.ns]
    first = max(0, len(root) - keep_last)
    while first and _reads.open_checkpoint(store.seal, root[first - 1]).created_at >= since:
        first -= 1
    if not first:
        return Batch()
    heads = {each.ns: each.seq for each in checkpoints}
    carried = {id for each in root[first:] for id in _carried_tasks(store, rows, row, each)}

    def stays(each: CheckpointRow) -> bool:
        if each.seq >= root[first].seq:
            return True
        # A subgraph with a memory of its own has no task id in its namespace. Its newest state is current.
        parts = each.ns.split("|")
        own = "|".join(takewhile(lambda part: ":" not in part, parts))
        if own and each.seq >= heads.get(own, _reads.LAST):
            return True
        return any(part.partition(":")[2] in carried for part in parts)

    kept = [each for each in checkpoints if stays(each)]
    ids = {each.id for each in kept}
    tasks = rows.tasks(row.thread, None)
    kept_tasks = [task for task in tasks if task.checkpoint_id in ids]
    needed = {row.last_run, *(each.run for each in kept), *(task.run for task in kept_tasks)}
    remove = _unused_pieces(store, rows, row, kept, kept_tasks)
    remove.checkpoints = [each for each in checkpoints if not stays(each)]
    remove.tasks = [task for task in tasks if task.checkpoint_id not in ids]
    # A run with a request key stays, or a repeat of its request would run again.
    remove.runs = [
        run for run in rows.runs(row.thread, None) if run.run not in needed and not run.request_key
    ]
    return remove


def _carried_tasks(store: Store, rows: Rows, row: ThreadRow, checkpoint: CheckpointRow) -> Iterator[str]:
    """The tasks that an edit carried over: their subgraphs' checkpoints are older than the edit."""
    origin = _reads.open_checkpoint(store.seal, checkpoint).origin
    if origin is not None and (found := _reads.find(rows, row.thread, "", checkpoint.id)):
        (saved,) = store.decode(rows, row, [_reads.unseal(store.seal, found)], (), True)
        sent = (f"{send.node}:{index}" for index, send in enumerate(saved.checkpoint.sends))
        yield from (task_id(origin, key) for key in (*saved.checkpoint.due, *sent, *saved.tasks))


def plan_rollback(
    store: Store, rows: Rows, row: ThreadRow, run_id: str
) -> tuple[ThreadRow | None, Batch | None, Batch]:
    """The thread's new row, and the rows to save and to remove."""
    seal = store.seal
    runs = [(run, _reads.open_run(seal, run)) for run in sorted(rows.runs(row.thread, None))]
    gone = {run.run: body for run, body in runs if body.run_id == run_id}
    if not gone:
        raise ValueError(
            f"Thread {row.thread_id!r} has no run {run_id!r}. list_runs shows those that it has."
        )
    checkpoints, tasks = all_checkpoints(rows, row.thread), rows.tasks(row.thread, None)
    kept = [each for each in checkpoints if each.run not in gone]
    removed = [each for each in checkpoints if each.run in gone]
    parents = {each.id: _reads.open_checkpoint(seal, each).parent_id for each in removed}

    def ancestor(id: str | None) -> str | None:
        while id in parents:
            id = parents[id]
        return id

    namespaces = {each.ns for each in kept}
    if any(each.ns not in namespaces and ancestor(each.id) for each in removed):
        raise ValueError(
            f"Run {run_id!r} cannot be rolled back: the state that it started from has been pruned. Thread "
            f"{row.thread_id!r} is unchanged. Correct it with update_state, or remove it with delete_thread."
        )
    left = [body for run, body in runs if run.run not in gone]
    if not left:
        return None, None, Batch(threads=[row])
    save = Batch()
    for each in kept:
        if each.run > min(gone) and (point := _reads.open_checkpoint(seal, each)).parent_id in parents:
            point.parent_id = ancestor(point.parent_id)
            save.checkpoints.append(each._replace(body=seal.close(pack(point), salt_of(each.id, each.seq))))
    ids = {each.id for each in kept}
    kept_tasks = [task for task in tasks if task.run not in gone and task.checkpoint_id in ids]
    remove = _unused_pieces(store, rows, row, kept, kept_tasks)
    remove.checkpoints = removed
    remove.tasks = [task for task in tasks if task.run in gone or task.checkpoint_id not in ids]
    remove.runs = [run for run, _ in runs if run.run in gone]
    thread = parse(seal.open(row.body or b""), ThreadBody)
    undone = {key for body in gone.values() for key in body.metadata}
    metadata = {key: code for key, code in thread.metadata.items() if key not in undone}
    metadata.update((key, code) for body in left for key, code in body.metadata.items() if key in undone)
    body = seal.close(pack(ThreadBody(metadata, thread.usage, left[-1].error)))
    return row._replace(status=left[-1].status, epoch=new_epoch(), body=body), save, remove


def _unused_pieces(
    store: Store, rows: Rows, row: ThreadRow, checkpoints: list[CheckpointRow], tasks: list[TaskRow]
) -> Batch:
    seal = store.seal
    roots = [seal.open(each.body, salt_of(each.id, each.seq)) for each in checkpoints]
    roots += (seal.open(task.body, salt_of(task.key, task.run)) for task in tasks)
    used = set(_reads.pieces(rows, seal, row.thread, roots, {}))
    return Batch(pieces=[p._replace(body=b"") for p in rows.pieces(row.thread, None) if p.number not in used])
