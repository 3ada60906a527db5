"""Group commit, and how far a run may get ahead of the disk."""

import asyncio
import sqlite3
import threading
from contextlib import closing, contextmanager, suppress

import pytest

from aiograph.checkpoint import BaseCheckpointSaver, SqliteSaver, _committer
from aiograph.checkpoint._records import Checkpoint, CheckpointEntry, ViewEntry
from aiograph.checkpoint.base import threads_of
from aiograph.checkpoint.codec import register_type
from aiograph.checkpoint.sqlite._backend import SqliteBackend
from aiograph.errors import StorageError, UnfinishedThreadError
from aiograph.graph import END, START, StateGraph
from aiograph.types import Send
from tests.checkpoint.programs import echo, text
from tests.support import Gate, Log, line, quiet, side_by_side, thread


class Disk(SqliteBackend):
    """Counts its commits, and holds them back while `open` is clear."""

    def __init__(self, path):
        super().__init__(path)
        self.commits, self.open = 0, threading.Event()
        self.open.set()

    @contextmanager
    def write(self, durable):
        with super().write(durable) as rows:
            yield rows
            self.open.wait(20)
            self.commits += 1


@pytest.fixture
def disk(path):
    made = Disk(path)
    yield made
    made.open.set()


def spinning(disk, steps, calls, size=0):
    """A loop whose first step stalls the disk."""
    started = asyncio.Event()

    async def step(state):
        if not calls:
            disk.open.clear()
            started.set()
        calls.append(None)
        return {"value": text(len(calls), size)}

    builder = StateGraph(Log).add_node(step).add_edge(START, "step")
    builder.add_conditional_edges("step", lambda state: END if len(calls) >= steps else "step")
    return builder.compile(checkpointer=BaseCheckpointSaver(disk)), started


async def test_concurrent_runs_share_commits(disk):
    gate = Gate()
    graph = line(("a", gate), ("b", gate)).compile(checkpointer=BaseCheckpointSaver(disk))
    gate.open.set()
    await asyncio.gather(*(graph.ainvoke({"log": []}, thread(n)) for n in range(300)))
    assert disk.commits < 150


@pytest.mark.parametrize(("durability", "ahead"), [("sync", 1), ("async", 32), ("exit", 100)])
async def test_how_far_a_run_gets_ahead_of_the_disk(disk, durability, ahead):
    calls = []
    graph, started = spinning(disk, 100, calls)
    run = asyncio.ensure_future(graph.ainvoke({"log": ["in"]}, thread(), durability=durability))
    await started.wait()
    while len(calls) < ahead:
        await quiet(1)
    await quiet(500)
    assert len(calls) == ahead and not run.done()
    # The writer is in the middle of a transaction, and a read does not wait for it.
    assert (await graph.aget_state(thread())).values == ({} if durability == "exit" else {"log": ["in"]})
    disk.open.set()
    await run
    assert len([*graph.get_state_history(thread())]) == (1 if durability == "exit" else 102)


async def test_the_queue_is_bounded_in_bytes(disk, monkeypatch):
    monkeypatch.setattr(_committer, "MAX_BACKLOG", 50_000)
    calls = []
    graph, started = spinning(disk, 20, calls, size=20_000)
    run = asyncio.ensure_future(graph.ainvoke({}, thread()))
    await started.wait()
    await quiet(500)
    assert len(calls) <= 3
    disk.open.set()
    await run


async def test_every_commit_leaves_a_thread_that_another_run_can_number_on_from(path):
    seen = []

    class Watched(Disk):
        @contextmanager
        def write(self, durable):
            with super().write(durable) as rows:
                yield rows
                [row] = rows.threads(["1"])
                seqs = [checkpoint.seq for checkpoint in rows.checkpoints(row.thread, "", 0, 999, 1, False)]
                numbers = [piece.number for piece in rows.pieces(row.thread, None)]
                seen.append((row.last_seq, row.last_piece, max(seqs, default=0), max(numbers, default=0)))

    graph, _ = spinning(Watched(path), 60, [None], 3000)
    await graph.ainvoke({}, thread(), durability="sync")
    assert len(seen) > 60 and all(each[:2] == each[2:] for each in seen)


async def test_a_parallel_tasks_result_is_committed_while_its_sibling_runs(saver):
    gate = Gate()
    graph = side_by_side("quick", ("gate", gate)).compile(checkpointer=saver)
    run = asyncio.ensure_future(graph.ainvoke({"log": []}, thread()))
    await gate.reached.wait()
    while not (await saver.aget_tuple(thread())).pending_writes:
        await quiet(1)
    assert (await saver.aget_tuple(thread())).pending_writes[0][1:] == ("log", ["quick"])
    gate.open.set()
    await run


async def test_a_run_that_the_database_refuses_fails_alone(path):
    async with SqliteSaver(path) as saver:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(
                "CREATE TRIGGER refuse BEFORE INSERT ON aiograph_pieces BEGIN SELECT raise(ABORT, 'no'); END"
            )
        logs = [["x" * (999 if n == 7 else 1)] for n in range(20)]
        runs = (echo(saver).ainvoke({"log": log}, thread(n)) for n, log in enumerate(logs))
        results = await asyncio.gather(*runs, return_exceptions=True)
        assert isinstance(results.pop(7), StorageError) and results == [{"log": ["x", "n"]}] * 19


async def test_fifty_runs_on_one_thread_lose_nothing_and_keep_their_order(saver):
    graph = echo(saver)
    await asyncio.gather(*(graph.ainvoke({"log": [n]}, thread()) for n in range(50)))
    assert (await graph.aget_state(thread())).values["log"][::2] == list(range(50))


async def test_a_run_that_stored_something_and_gave_no_outcome_is_not_done(saver):
    echo(saver).invoke({}, thread())
    log = await threads_of(saver).claim("1", run_id="stopped", request_key="k")
    saved = await log.load("", None)
    log.journal("", saved, None).append(ViewEntry(saved.checkpoint.id, {"log": ["half"]}))
    await log.close(None)
    assert saver.get_thread("1").status == saver.list_runs("1")[0].status == "failed"


@pytest.mark.parametrize(("count", "on_loop"), [(1, True), (2, False), (20_000, False)])
async def test_a_large_thread_is_decoded_off_the_loop(path, count, on_loop):
    class Probe:
        pass

    def note(value):
        seen.append(threading.current_thread() is threading.main_thread())
        return Probe() if value is None else None

    seen = []
    register_type(Probe, encode=note, decode=note)
    items = [text(n, 2**20 if count == 2 else 60) for n in range(count)]
    for stores in (True, False):
        async with SqliteSaver(path) as saver:
            log = await threads_of(saver).claim("1", run_id="run")
            if stores:
                checkpoint = Checkpoint("id", None, -1, "input", {}, sends=[Send(START, [Probe(), items])])
                log.journal("", None, None).append(CheckpointEntry(checkpoint))
            else:
                assert (await log.load("", None)).checkpoint.sends[0].arg[1] == items
            await log.close("paused")
    assert seen == [True, on_loop]


@pytest.mark.parametrize("applied", [False, True])
def test_a_keyed_input_whose_commit_reported_a_failure_is_taken_once(path, applied):
    class Unsure(SqliteBackend):
        fails = True

        def save_if(self, expected, batch, durable):
            if not (self.fails and batch.checkpoints):
                return super().save_if(expected, batch, durable)
            self.fails = False
            assert not applied or super().save_if(expected, batch, durable)
            raise StorageError("The connection broke.")

    graph = line("a").compile(BaseCheckpointSaver(Unsure(path)))
    with pytest.raises(StorageError):
        graph.invoke({"log": ["in"]}, thread(), request_key="k")
    graph.invoke({"log": ["other"]}, thread())
    with suppress(UnfinishedThreadError):
        graph.invoke({"log": ["in"]}, thread(), request_key="k")
    assert graph.get_state(thread()).values["log"].count("in") == 1
