"""The checks that every saver passes. Run them on a back end of your own, with any test runner:

@pytest.mark.parametrize("check", CHECKS)
def test_conformance(check):
    with BaseCheckpointSaver(MyBackend(an_empty_database())) as saver:
        check(saver)
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import wraps
from typing import Any

from aiograph._waits import run_sync
from aiograph.checkpoint._records import Checkpoint, CheckpointEntry, TaskRecord, new_id
from aiograph.checkpoint.backend import (
    Backend,
    Batch,
    CheckpointRow,
    DueRow,
    PieceRow,
    Rows,
    RunRow,
    TaskRow,
    ThreadRow,
)
from aiograph.checkpoint.base import BaseCheckpointSaver, threads_of
from aiograph.checkpoint.memory import InMemorySaver
from aiograph.errors import ClaimLostError, ThreadBusyError

__all__ = ["CHECKS"]

_checks: list[Callable[[BaseCheckpointSaver], None]] = []
_LAST = 2**62
_BYTES = bytes(range(256))


def _expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"{what}: expected {wanted!r:.500}, but found {found!r:.500}")


@contextmanager
def _expect_error(what: str, kind: type[BaseException]) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise AssertionError(f"{what}: expected {kind.__name__}, but nothing was raised")


def _check(body: Callable[[Backend], None]) -> None:
    _checks.append(wraps(body)(lambda saver: body(threads_of(saver).backend)))


def _threads(backend: Backend, *ids: str) -> list[ThreadRow]:
    with backend.write(True) as rows:
        rows.add_threads(ids)
        found = {row.thread_id: row for row in rows.threads(ids)}
    _expect("the threads that were added", sorted(found), sorted(ids))
    return [found[id] for id in ids]


def _save(backend: Backend, batch: Batch) -> None:
    with backend.write(True) as rows:
        rows.save(batch)


def _sample(thread: int, count: int = 3, body: bytes = _BYTES) -> Batch:
    numbers = range(1, count + 1)
    return Batch(
        [],
        [RunRow(thread, n, None, body) for n in numbers],
        [CheckpointRow(thread, "", n, f"c{-n}", n, body) for n in numbers],
        sorted(TaskRow(thread, f"c{-n}", "node", n, body) for n in numbers),
        [PieceRow(thread, n, body) for n in numbers],
    )


def _stored(rows: Rows, thread: int) -> Batch:
    return Batch(
        [],
        sorted(rows.runs(thread, None)),
        rows.checkpoints(thread, "", 0, _LAST, _LAST, True),
        sorted(rows.tasks(thread, None)),
        sorted(rows.pieces(thread, None)),
    )


# A back end alone: each sentence of `aiograph.checkpoint.backend`.


@_check
def threads_are_added_once_under_any_id(backend: Backend) -> None:
    ids = (
        "a",
        "A",
        "a ",
        "",
        "1",
        "01",
        "é",
        "e\u0301",
        "🧵",
        "'; --",
        "%_\\",
        '{"a",NULL}',
        "NULL",
        "x" * 1000,
    )
    added = _threads(backend, *ids)
    _expect("the number of distinct thread numbers", len({row.thread for row in added}), len(ids))
    _expect("new threads", added, [ThreadRow(row.thread, row.thread_id) for row in added])
    full = ThreadRow(
        added[0].thread, "a", "done", "g", 1e9 + 1e-6, 2e9 + 0.1, 2**40, 2**31, 7, 2**48, "c", 3.5, _BYTES
    )
    _save(backend, Batch(threads=[full]))
    _expect("a thread that was added again", _threads(backend, "a", "b")[0], full)
    with backend.read() as rows:
        _expect("threads that do not exist", rows.threads(["c"]), [])
        _expect("the claims", rows.claims([*ids, "c"]), {**dict.fromkeys(ids), "a": "c"})


@_check
def threads_are_listed_newest_first(backend: Backend) -> None:
    added = _threads(backend, *map(str, range(600)))
    saved = [row._replace(updated_at=float(n % 7), graph="xy"[n % 2]) for n, row in enumerate(added)]
    _save(backend, Batch(threads=saved))
    saved.sort(key=lambda row: (row.updated_at, row.thread), reverse=True)
    with backend.read() as rows:
        _expect("all threads", list(rows.all_threads(None)), saved)
        _expect(
            "one graph's threads", list(rows.all_threads("y")), [row for row in saved if row.graph == "y"]
        )


@_check
def rows_come_back_as_they_were_saved(backend: Backend) -> None:
    one, other = (row.thread for row in _threads(backend, "one", "other"))
    batch, large = _sample(one, 1500), _BYTES * 8192
    batch.pieces.append(PieceRow(one, 2**32 - 1, large))
    _save(backend, batch)
    _save(backend, _sample(other, body=b"other"))
    with backend.read() as rows:
        _expect("a thread's rows", _stored(rows, one), batch)
        _expect("the type of a body", type(rows.pieces(one, [1])[0].body), bytes)
        _expect("chosen runs", sorted(rows.runs(one, {2, 3, 9999})), batch.runs[1:3])
        _expect("chosen pieces", sorted(rows.pieces(one, set(range(2, 9999)))), batch.pieces[1:-1])
        _expect(
            "chosen tasks", rows.tasks(other, ["c-2", "c-9"]), [TaskRow(other, "c-2", "node", 2, b"other")]
        )
        _expect("an empty choice", [*rows.runs(one, ()), *rows.tasks(one, ()), *rows.pieces(one, ())], [])


@_check
def a_row_replaces_one_with_its_key(backend: Backend) -> None:
    (row,) = _threads(backend, "t")
    _save(backend, _sample(row.thread, body=b"first"))
    batch = _sample(row.thread, body=b"second")
    batch.extend(_sample(row.thread, body=b"third"))
    _save(backend, batch)
    with backend.read() as rows:
        _expect("the rows", _stored(rows, row.thread), _sample(row.thread, body=b"third"))


@_check
def checkpoints_are_found_by_id_range_and_namespace(backend: Backend) -> None:
    thread = _threads(backend, "t")[0].thread
    root = _sample(thread, 6).checkpoints
    names = ["a", "a%", "a:1", "a:1|b:2", "a_", "ab", "aé", "B", "b"]
    inner = [CheckpointRow(thread, ns, seq, "c-1", 1, b"x") for seq, ns in enumerate(names, 7)]
    _save(backend, Batch(checkpoints=root + inner))
    with backend.read() as rows:
        _expect("by id", rows.checkpoint(thread, "a:1", "c-1"), inner[2])
        _expect("an id of another namespace", rows.checkpoint(thread, "a", "c-2"), None)
        _expect("oldest first", rows.checkpoints(thread, "", 1, 6, 3, True), root[1:4])
        _expect("newest first", rows.checkpoints(thread, "", 1, 6, 3, False), root[2:5][::-1])
        for prefix in ("", "a", "a%", "a_", "a:1|", "b", "c"):
            wanted = sorted(ns for ns in ["", *names] if ns.startswith(prefix))
            _expect(f"the namespaces under {prefix!r}", sorted(rows.namespaces(thread, prefix)), wanted)


@_check
def the_last_run_with_a_request_key_is_found(backend: Backend) -> None:
    one, other = (row.thread for row in _threads(backend, "one", "other"))
    runs = [RunRow(one, run, key, b"x") for run, key in enumerate(["k", None, "k", "K"], 1)]
    _save(backend, Batch(runs=runs))
    with backend.read() as rows:
        _expect("the keyed run", rows.keyed_run(one, "k"), runs[2])
        _expect("another thread's key", rows.keyed_run(other, "k"), None)


@_check
def removing_takes_just_the_rows_named(backend: Backend) -> None:
    one, other = _threads(backend, "one", "other")
    _save(backend, _sample(one.thread))
    _save(backend, _sample(other.thread))
    whole = _sample(one.thread)
    with backend.write(True) as rows:
        rows.remove(Batch([], whole.runs[2:], whole.checkpoints[2:], whole.tasks[2:], whole.pieces[2:]))
    with backend.write(True) as rows:
        _expect("what is left", _stored(rows, one.thread), _sample(one.thread, 2))
        _expect("another thread", _stored(rows, other.thread), _sample(other.thread))
        rows.remove(Batch(threads=[other]))
    with backend.read() as rows:
        _expect("the threads left", list(rows.all_threads(None)), [one])
    (again,) = _threads(backend, "other")
    with backend.read() as rows:
        _expect("a thread that was removed and added", _stored(rows, again.thread), Batch())


@_check
def transactions_are_whole_and_isolated(backend: Backend) -> None:
    if backend.in_memory:
        return
    thread = _threads(backend, "t")[0].thread
    with _expect_error("an error in a transaction", ZeroDivisionError), backend.write(True) as rows:
        rows.add_threads(["undone"])
        rows.save(_sample(thread))
        raise ZeroDivisionError

    with ThreadPoolExecutor() as elsewhere, backend.read() as rows:
        _expect(
            "after a failed transaction", (rows.threads(["undone"]), _stored(rows, thread)), ([], Batch())
        )
        elsewhere.submit(_save, backend, _sample(thread)).result()
        _expect("a read that began before a write", _stored(rows, thread), Batch())


@_check
def only_free_threads_are_claimable(backend: Backend) -> None:
    _save(backend, Batch([_threads(backend, "free", "held")[1]._replace(claim="another")]))
    with backend.write(False) as rows:
        found = rows.claimable(["free", "held", "new"], lambda row: row.claim is None)
    _expect("the claimable threads", sorted(row.thread_id for row in found), ["free", "new"])


@_check
def save_if_changes_nothing_unless_every_thread_is_as_expected(backend: Backend) -> None:
    one, other = _threads(backend, "one", "other")
    for stale in (other._replace(claim="c"), other._replace(epoch=1), other._replace(last_run=1)):
        batch = _sample(one.thread)
        batch.threads = [one._replace(epoch=2), other._replace(epoch=2)]
        _expect("a save over a changed thread", backend.save_if([one, stale], batch, True), False)
    is_saved = backend.save_if([one, other], batch, True)
    with backend.read() as rows:
        _expect(
            "the threads",
            sorted(rows.threads(["one", "other"])),
            sorted(batch.threads if is_saved else [one, other]),
        )
        _expect("the rows", _stored(rows, one.thread), _sample(one.thread) if is_saved else Batch())


@_check
def due_rows_are_found_and_swapped_if_it_keeps_any(backend: Backend) -> None:
    late, soon = DueRow("t", "a", "kind", 2.5, _BYTES), DueRow("t", "b", "kind", 1.5, b"")
    never, other = DueRow("u", "a", "kind", None, b""), DueRow("t", "c", "other", 0.0, b"")
    with backend.write(True) as rows:
        if type(rows).swap_due is Rows.swap_due:
            return
        rows.save(Batch(due=[late._replace(at=9.0), late, soon, never, other]))
    with backend.read() as rows:
        _expect("the due rows", [rows.due(["kind"], at) for at in (2.0, 2.5)], [[soon], [soon, late]])
        _expect("the due rows of all kinds", rows.due(None, 2.0), [other, soon])
        _expect("a thread's due rows", sorted(rows.due_of("t")), [late, soon, other])
        _expect(
            "the first and last", [rows.due_of("t", "kind", 1, r) for r in (False, True)], [[soon], [late]]
        )
    with backend.write(True) as rows:
        stale = [(None, late), (late._replace(at=None), None), (late._replace(body=b""), late)]
        _expect("swaps from other rows", [rows.swap_due(*pair) for pair in stale], [False] * 3)
        swaps = [(never, new := never._replace(at=1.0)), (late, None), (None, late._replace(body=b"x"))]
        _expect("swaps", [rows.swap_due(*pair) for pair in swaps], [True] * 3)
        rows.remove(Batch(due=[soon, other]))
    with backend.read() as rows:
        _expect("the due rows that are left", rows.due(None, 9.0), [new, late._replace(body=b"x")])


# A saver as the engine uses it: claims, history and upkeep.


def _async_check(body: Callable[[BaseCheckpointSaver], Coroutine[Any, Any, None]]) -> None:
    _checks.append(wraps(body)(lambda saver: run_sync(body(saver))))


def _entries(count: int) -> list[str]:
    return [f"{n} " * 100 for n in range(count)]


async def _append(saver: BaseCheckpointSaver, thread_id: str, run_id: str = "run", **metadata: Any) -> None:
    """One run, which adds an entry to the thread's log."""
    held = await threads_of(saver).claim(thread_id, run_id=run_id, metadata=metadata)
    try:
        base = await held.load("", None)
        log = [] if base is None else base.checkpoint.values["log"]
        parent_id = None if base is None else base.checkpoint.id
        entry = _entries(len(log) + 1)[-1]
        checkpoint = Checkpoint(new_id(), parent_id, len(log), "loop", {"log": [*log, entry]})
        held.journal("", base, None).append(
            CheckpointEntry(checkpoint, None, [TaskRecord("n", "done", [("log", entry)])])
        )
    finally:
        await held.close("done")


async def _history(saver: BaseCheckpointSaver, thread_id: str, **options: Any) -> list[list[str]]:
    listing = saver.alist({"configurable": {"thread_id": thread_id}}, **options)
    return [found.checkpoint["channel_values"]["log"] async for found in listing]


@_async_check
async def history_is_whole_paged_and_filtered(saver: BaseCheckpointSaver) -> None:
    for n in range(40):
        await _append(saver, "t", even=n % 2 == 0)
    _expect("the history", await _history(saver, "t"), [_entries(n) for n in range(40, 0, -1)])
    newest = await saver.aget_tuple({"configurable": {"thread_id": "t"}})
    assert newest is not None and newest.parent_config is not None
    found = await _history(saver, "t", filter={"even": False}, before=newest.config, limit=2)
    _expect("a filtered page", found, [_entries(38), _entries(36)])
    parent = await saver.aget_tuple(newest.parent_config)
    _expect("a task's write", parent and (parent.pending_writes or [])[0][1:], ("log", _entries(40)[-1]))


@_async_check
async def concurrent_runs_lose_nothing(saver: BaseCheckpointSaver) -> None:
    await asyncio.gather(*(_append(saver, id) for n in range(50) for id in ("shared", f"own {n}")))
    _expect("the shared thread", await _history(saver, "shared", limit=1), [_entries(50)])
    _expect("the threads that are done", len(await saver.alist_threads(status="done")), 51)


@_async_check
async def a_thread_has_one_writer(saver: BaseCheckpointSaver) -> None:
    threads = threads_of(saver)
    held = await threads.claim("t", run_id="stalls")
    with _expect_error("a second claim", ThreadBusyError):
        await threads.claim("t", run_id="second", wait=False)
    with threads.committer.committing, threads.backend.write(True) as rows:
        rows.save(Batch(threads=[rows.threads(["t"])[0]._replace(claim="another process", expires_at=4e9)]))
    held.journal("", None, None).append(CheckpointEntry(Checkpoint(new_id(), None, 0, "loop", {"log": []})))
    with _expect_error("a write after the claim was taken", ClaimLostError):
        await held.close("done")
    _expect("what the stalled run stored", await _history(saver, "t"), [])
    with _expect_error("a claim against another process", ThreadBusyError):
        await threads.claim("t", run_id="third", wait=False)


@_async_check
async def upkeep_leaves_the_rest_whole(saver: BaseCheckpointSaver) -> None:
    for n in range(20):
        await _append(saver, "t", f"run {n}")
    await saver.acopy_thread("t", "copy")
    await saver.arollback_run("t", "run 19")
    _expect("the number pruned", await saver.aprune(["t"], keep_last=2), 17)
    await _append(saver, "t")
    _expect("a pruned thread", await _history(saver, "t"), [_entries(20), _entries(19), _entries(18)])
    await saver.adelete_thread("t")
    elsewhere = InMemorySaver()
    _expect("the threads copied out", await saver.acopy_threads(to=elsewhere), ["copy"])
    await elsewhere.acopy_thread("copy", "back", to=saver)
    _expect("a copy", await _history(saver, "back"), [_entries(n) for n in range(20, 0, -1)])
    _expect("a deleted thread", await saver.aget_thread("t"), None)


CHECKS: tuple[Callable[[BaseCheckpointSaver], None], ...] = tuple(_checks)
"""Each takes a saver on an empty database, and raises `AssertionError` if it misbehaves."""
