"""Checks of a saver as the engine uses it: claims, history and upkeep."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any

from aiograph._waits import run_sync
from aiograph.checkpoint._records import Checkpoint, CheckpointEntry, TaskRecord, new_id
from aiograph.checkpoint.backend import Batch
from aiograph.checkpoint.base import BaseCheckpointSaver, threads_of
from aiograph.checkpoint.conformance._expect import expect, expect_error
from aiograph.checkpoint.memory import InMemorySaver
from aiograph.errors import ClaimLostError, ThreadBusyError

CHECKS: list[Callable[[BaseCheckpointSaver], None]] = []


def _check(body: Callable[[BaseCheckpointSaver], Coroutine[Any, Any, None]]) -> None:
    CHECKS.append(wraps(body)(lambda saver: run_sync(body(saver))))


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


@_check
async def history_is_whole_paged_and_filtered(saver: BaseCheckpointSaver) -> None:
    for n in range(40):
        await _append(saver, "t", even=n % 2 == 0)
    expect("the history", await _history(saver, "t"), [_entries(n) for n in range(40, 0, -1)])
    newest = await saver.aget_tuple({"configurable": {"thread_id": "t"}})
    assert newest is not None and newest.parent_config is not None
    found = await _history(saver, "t", filter={"even": False}, before=newest.config, limit=2)
    expect("a filtered page", found, [_entries(38), _entries(36)])
    parent = await saver.aget_tuple(newest.parent_config)
    expect("a task's write", parent and parent.pending_writes[0][1:], ("log", _entries(40)[-1]))


@_check
async def concurrent_runs_lose_nothing(saver: BaseCheckpointSaver) -> None:
    await asyncio.gather(*(_append(saver, id) for n in range(50) for id in ("shared", f"own {n}")))
    expect("the shared thread", await _history(saver, "shared", limit=1), [_entries(50)])
    expect("the threads that are done", len(await saver.alist_threads(status="done")), 51)


@_check
async def a_thread_has_one_writer(saver: BaseCheckpointSaver) -> None:
    threads = threads_of(saver)
    held = await threads.claim("t", run_id="stalls")
    with expect_error("a second claim", ThreadBusyError):
        await threads.claim("t", run_id="second", wait=False)
    with threads.committer.committing, threads.backend.write(True) as rows:
        rows.save(Batch(threads=[rows.threads(["t"])[0]._replace(claim="another process", expires_at=4e9)]))
    held.journal("", None, None).append(CheckpointEntry(Checkpoint(new_id(), None, 0, "loop", {"log": []})))
    with expect_error("a write after the claim was taken", ClaimLostError):
        await held.close("done")
    expect("what the stalled run stored", await _history(saver, "t"), [])
    with expect_error("a claim against another process", ThreadBusyError):
        await threads.claim("t", run_id="third", wait=False)


@_check
async def upkeep_leaves_the_rest_whole(saver: BaseCheckpointSaver) -> None:
    for n in range(20):
        await _append(saver, "t", f"run {n}")
    await saver.acopy_thread("t", "copy")
    await saver.arollback_run("t", "run 19")
    expect("the number pruned", await saver.aprune(["t"], keep_last=2), 17)
    await _append(saver, "t")
    expect("a pruned thread", await _history(saver, "t"), [_entries(20), _entries(19), _entries(18)])
    await saver.adelete_thread("t")
    elsewhere = InMemorySaver()
    expect("the threads copied out", await saver.acopy_threads(to=elsewhere), ["copy"])
    await elsewhere.acopy_thread("copy", "back", to=saver)
    expect("a copy", await _history(saver, "back"), [_entries(n) for n in range(20, 0, -1)])
    expect("a deleted thread", await saver.aget_thread("t"), None)
