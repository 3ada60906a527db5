import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from aiograph.checkpoint.sqlite.aio import AsyncSqliteSaver
from aiograph.types import Command, interrupt
from tests.support import ROOT, Counted, line, run_python, side_by_side, thread


def test_a_lone_sync_node_runs_on_the_callers_thread_and_may_run_a_loop():
    def node(state):
        return {"log": [asyncio.run(asyncio.sleep(0, threading.get_ident()))]}

    child = line(("inner", node)).compile()
    graph = line(("child", child), ("outer", node)).compile()
    assert graph.invoke({})["log"] == [*graph.stream({}, stream_mode="values")][-1]["log"]
    assert graph.invoke({})["log"] == [threading.get_ident()] * 2


async def test_sync_calls_work_while_this_threads_loop_is_running(tmp_path):
    me = asyncio.current_task()
    async with AsyncSqliteSaver.from_conn_string(str(tmp_path / "t.db")) as saver:
        graph = line("a", ("b", Counted("b"))).compile(saver)
        assert graph.invoke({}, thread()) == graph.get_state(thread()).values == {"log": ["a", "b"]}
        assert len([*graph.stream({}, thread())]) == 2
    assert asyncio.current_task() is me


def test_sync_calls_work_from_many_threads(saver):
    graph = side_by_side("a", ("b", Counted("b"))).compile(saver)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda n: graph.invoke({}, thread(n % 4)), range(64)))
    assert [len(graph.get_state(thread(n)).values["log"]) for n in range(4)] == [32] * 4


async def test_a_sync_call_works_inside_an_async_node(saver):
    inner = line(("ask", lambda _: {"log": [interrupt("?")]})).compile()

    async def outer(state):
        return inner.invoke(state)

    graph = line(("outer", outer)).compile(saver)
    await graph.ainvoke({}, thread())
    assert await graph.ainvoke(Command(resume="yes"), thread()) == {"log": ["yes"]}


def test_a_sync_stream_may_be_read_from_changing_threads():
    stream = line("a", "b", "c").compile().stream({})
    chunks = []
    for _ in range(4):
        reader = threading.Thread(target=lambda: chunks.append(next(stream, None)))
        reader.start()
        reader.join()
    assert chunks == [*({name: {"log": [name]}} for name in "abc"), None]


INTERRUPTED = """
import asyncio, sys, threading
from aiograph.checkpoint.sqlite import SqliteSaver
from tests.support import add, line, thread

def blocks(state):
    print("started", flush=True)
    threading.Event().wait()

async def waits(state):
    print("started", flush=True)
    await asyncio.Event().wait()

builder = line("first", ("stuck", waits if sys.argv[2] == "async" else blocks))
if sys.argv[2] == "parallel":
    add(builder, [("idle", lambda state: None)]).add_edge("first", "idle")
graph = builder.compile(SqliteSaver(sys.argv[1]))
try:
    graph.invoke({}, thread())
except KeyboardInterrupt:
    graph.update_state(thread(), None, on_busy="reject")
    print(graph.get_state(thread()).values["log"], graph.get_state(thread()).next[0])
"""


@pytest.mark.parametrize("kind", ["sync", "async", "parallel"])
def test_ctrl_c_stops_the_run_and_frees_its_thread(tmp_path, kind):
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + INTERRUPTED
    command = [sys.executable, "-c", code, str(tmp_path / "t.db"), kind]
    with subprocess.Popen(
        command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        assert child.stdout.readline() == "started\n"
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=30) == ("['first'] stuck\n", "")


def test_a_program_exits_with_an_open_stream_and_an_open_saver(tmp_path):
    code = """
        import sys
        from aiograph import AsyncSqliteSaver
        from tests.support import line, thread
        stream = line("a", "b").compile(AsyncSqliteSaver(sys.argv[1])).stream({}, thread())
        print(next(stream))
    """
    assert run_python(code, tmp_path / "t.db") == "{'a': {'log': ['a']}}\n"


def test_building_and_running_a_graph_loads_no_heavy_module():
    code = """
        import sys
        from tests.support import line
        line("a").compile().invoke({})
        print(sorted({"anyio", "langchain_core", "msgspec", "pydantic", "sqlite3"} & sys.modules.keys()))
    """
    assert run_python(code) == "[]\n"
