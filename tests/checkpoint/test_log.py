"""What the engine relies on in a `ThreadLog`."""

import asyncio
import threading

import pytest

from aiograph.checkpoint import InMemorySaver, _log
from aiograph.checkpoint._records import Checkpoint, CheckpointEntry, TaskEntry, TaskRecord, ViewEntry
from aiograph.checkpoint.base import threads_of
from aiograph.errors import ClaimLostError, UnstorableValueError
from tests.checkpoint.programs import text
from tests.checkpoint.values import Note
from tests.support import run_python


def step(number, values):
    parent = f"c{number - 1}" if number else None
    return CheckpointEntry(Checkpoint(f"c{number}", parent, number, "loop", values), written=values)


async def stored(saver):
    return await threads_of(saver).page("1", "", limit=1000, oldest_first=True)


async def stored_bytes(saver):
    whole = await threads_of(saver).read_thread("1", lambda thread: thread.whole(), None)
    return sum(len(piece.body) for piece in whole.pieces)


@pytest.mark.parametrize("hold", [False, True])
@pytest.mark.parametrize(
    "bad",
    [
        step(2, {"log": threading.Lock()}),
        TaskEntry("c1", TaskRecord("n", "done", [("log", threading.Lock())])),
        ViewEntry("c1", {"log": threading.Lock()}),
    ],
)
async def test_an_append_stores_all_of_its_entries_or_none(saver, bad, hold):
    log = await threads_of(saver).claim("1", run_id="run", hold=hold)
    journal, items = log.journal("", None, None), [text(n, 200) for n in range(50)]
    journal.append(step(0, {"log": items[:20]}))
    with pytest.raises(UnstorableValueError):
        journal.append(
            TaskEntry("c0", TaskRecord("n", "done", [("log", items)])), step(1, {"log": items}), bad
        )
    assert journal.recorded() == {"log": items[:20]}
    journal.append(TaskEntry("c0", TaskRecord("m", "done", [("log", items[:30])])))
    await log.close("failed")
    (saved,) = await stored(saver)
    assert [*saved.tasks] == ["m"] and saved.tasks["m"].writes == [("log", items[:30])]
    assert await stored_bytes(saver) < 35 * 220
    with pytest.raises(ClaimLostError):
        journal.append(step(1, {}))


async def test_a_held_log_stores_each_journals_last_checkpoint_and_nothing_of_the_others(saver):
    log = await threads_of(saver).claim("1", run_id="first")
    log.journal("", None, None).append(step(0, {"value": 0}))
    await log.close("paused")
    log = await threads_of(saver).claim("1", run_id="second", hold=True)
    journal = log.journal("", await log.load("", None), None)
    journal.append(TaskEntry("c0", TaskRecord("n", "done")))
    for number in range(1, 20):
        journal.append(
            step(number, {"value": text(number)}), TaskEntry(f"c{number}", TaskRecord("n", "failed"))
        )
    await log.flush()
    assert len(await stored(saver)) == 1 and (await log.load("", None)).checkpoint.id == "c19"
    await log.close("failed")
    first, last = await stored(saver)
    assert (last.checkpoint.parent_id, last.checkpoint.values) == ("c0", {"value": text(19)})
    assert [each.tasks["n"].status for each in (first, last)] == ["done", "failed"]
    assert await stored_bytes(saver) < 1100


@pytest.mark.parametrize("hold", [False, True])
async def test_a_long_run_forgets_old_pieces_and_keeps_those_of_every_live_journal(monkeypatch, hold):
    monkeypatch.setattr(_log, "_MEMORY", 0)
    log = await threads_of(saver := InMemorySaver()).claim("1", run_id="run", hold=hold)
    root, inner, items = log.journal("", None, None), log.journal("inner", None, None), []
    inner.append(CheckpointEntry(Checkpoint("i", None, 0, "loop", {"value": Note(text(-1))})))
    for number in range(300):
        items = [*items[-20:], Note(text(number))]
        root.append(step(number, {"log": items}))
        assert root.recorded() == {"log": items}
    assert inner.recorded() == {"value": Note(text(-1))} and len(log._known.pieces.codes) < 300
    await log.close("done")
    assert (await stored(saver))[-1].checkpoint.values == {"log": items}


@pytest.mark.parametrize("turns", range(4))
async def test_a_claim_that_is_cancelled_leaves_nothing_held(saver, turns):
    claiming = asyncio.ensure_future(threads_of(saver).claim("1", run_id="cancelled"))
    for _ in range(turns):
        await asyncio.sleep(0)
    if not claiming.cancel():
        await claiming.result().close(None)
    await asyncio.wait([claiming])
    log = await threads_of(saver).claim("1", run_id="next", wait=False)
    await log.close(None)
    assert log.is_new and await saver.alist_threads() == []


def test_greenlets_share_a_saver_with_no_event_loop(path):
    pytest.importorskip("gevent")
    program = """
        from gevent import monkey
        monkey.patch_all()
        import asyncio, gevent, sys
        from aiograph._waits import run_blocking
        from aiograph.checkpoint import SqliteSaver
        from aiograph.checkpoint.conformance import _append
        asyncio.BaseEventLoop.run_forever = None
        saver = SqliteSaver(sys.argv[1])
        def work(n):
            for name in ("shared", str(n), "shared"):
                run_blocking(_append(saver, name))
            saver.copy_thread(n, f"copy {n}")
            saver.delete_thread(n)
        gevent.joinall([gevent.spawn(work, n) for n in range(8)], raise_error=True)
        print(len(saver.list_threads()), len(saver.list_runs("shared")), saver.prune(keep_last=1))
    """
    assert run_python(program, path) == "9 16 15\n"
