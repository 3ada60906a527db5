import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from aiograph import SqliteSaver, interrupt
from aiograph.errors import UnfinishedThreadError
from tests.support import ROOT, Counted, line, run_python, thread

DIES = """
import asyncio, os, sys
from aiograph import SqliteSaver
from tests.support import Gate, line, thread

async def main():
    graph = line("a", ("b", gate := Gate()), "c").compile(SqliteSaver(sys.argv[1]), name="shop")
    options = {"durability": "sync", "request_key": "order"}
    calls = [asyncio.create_task(graph.ainvoke({"value": n}, thread(n), **options)) for n in range(3)]
    while gate.calls < 3:
        gate.reached.clear()
        await gate.reached.wait()
    os._exit(0)

asyncio.run(main())
"""


async def test_each_orphan_is_resumed_once_and_no_pause_is_passed(tmp_path):
    subprocess.run([sys.executable, "-c", DIES, tmp_path / "t.db"], cwd=ROOT, check=True, timeout=60)
    seen, first = [], Counted("a")

    async def b(state, runtime):
        seen.append(runtime.context)
        return {"log": [interrupt("?") if state["value"] == 1 else f"{1 // (2 - state['value'])}"]}

    with SqliteSaver(tmp_path / "t.db") as saver:
        builder = line(("a", first), ("b", b), "c")
        graph = builder.compile(saver, name="shop", interrupt_before=["c"])
        assert [t.status for t in await saver.alist_threads()] == ["orphaned"] * 3
        assert await builder.compile(saver, name="other").aresume_orphans() == {}
        calls = await asyncio.gather(*(graph.aresume_orphans(context_for="user {}".format) for _ in range(3)))
        results = {id: result for call in calls for id, result in call.items()}
        assert sum(map(len, calls)) == 3
        assert results["0"] == {"log": ["a", "0"], "value": 0}
        assert isinstance(results["2"], ZeroDivisionError)
        statuses = {t.thread_id: t.status for t in await saver.alist_threads()}
        assert statuses == {"0": "paused", "1": "paused", "2": "failed"}
        assert (sorted(seen), first.calls) == (["user 0", "user 1", "user 2"], 0)
        assert await graph.aresume_orphans() == {}
        assert await graph.ainvoke({"value": 0}, thread(0), request_key="order") == results["0"]
        assert (await graph.aget_state(thread(0))).next == ("c",)


async def test_an_orphan_keeps_its_request_key_when_a_later_run_is_rolled_back(tmp_path):
    subprocess.run([sys.executable, "-c", DIES, tmp_path / "t.db"], cwd=ROOT, check=True, timeout=60)
    with SqliteSaver(tmp_path / "t.db") as saver:
        graph = line("a", "b", "c").compile(saver, name="shop")
        await graph.aupdate_state(thread(0), {"log": ["oops"]})
        saver.rollback_run("0", saver.list_runs("0")[0].run_id)
        result = (await graph.aresume_orphans())["0"]
        assert result == {"log": ["a", "b", "c"], "value": 0}
        assert await graph.ainvoke({"value": 0}, thread(0), request_key="order") == result


async def test_a_dead_request_is_not_applied_again_if_its_first_commit_was_a_subgraphs(tmp_path):
    program = """
        import os, sys
        from aiograph.checkpoint import SqliteSaver
        from tests.support import line, thread
        inner = line("x").compile()
        builder = line("a", ("b", lambda _: os._exit(0)))
        builder.add_conditional_edges("__start__", lambda _: inner.invoke({}) and "a")
        builder.compile(SqliteSaver(sys.argv[1])).invoke({}, thread(), request_key="k", durability="sync")
    """
    run_python(program, tmp_path / "t.db")
    with SqliteSaver(tmp_path / "t.db") as saver:
        graph = line("a", "b").compile(saver)
        last = (await graph.aget_state(thread())).config["configurable"]["checkpoint_id"]
        assert await graph.ainvoke(None, thread()) == {"log": ["a", "b"]}
        assert saver.list_runs("1")[1].checkpoint_id == last
        with pytest.raises(UnfinishedThreadError, match="moved on"):
            await graph.ainvoke({}, thread(), request_key="k")


async def test_resuming_reads_only_the_newest_run(tmp_path):
    graph = line("a", "b", "c")
    with SqliteSaver(tmp_path / "t.db") as saver:
        for key in ("first", "second"):
            await graph.compile(saver, name="shop").ainvoke({"value": 0}, thread(0), request_key=key)
    subprocess.run([sys.executable, "-c", DIES, tmp_path / "t.db"], cwd=ROOT, check=True, timeout=60)
    with closing(sqlite3.connect(tmp_path / "t.db")) as connection, connection:
        damage = "UPDATE aiograph_runs SET body = x'00' WHERE request_key = 'first'"
        assert connection.execute(damage).rowcount == 1
    with SqliteSaver(tmp_path / "t.db") as saver:
        graph = graph.compile(saver, name="shop")
        result = (await graph.aresume_orphans())["0"]
        assert result == {"log": ["a", "b", "c"] * 3, "value": 0}
        assert await graph.ainvoke({"value": 0}, thread(0), request_key="order") == result
