import asyncio
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Annotated, TypedDict

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool

from aiograph.checkpoint.sqlite.aio import AsyncSqliteSaver
from aiograph.prebuilt import ToolNode
from aiograph.types import Command, interrupt
from tests.llm_server import Model
from tests.postgres_server import missing
from tests.support import ROOT, Counted, Gate, add, line, run_python, side_by_side, thread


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
        heavy = {"anyio", "aiograph.checkpoint._codec", "langchain_core", "pydantic", "sqlite3"}
        print(sorted(heavy & sys.modules.keys()))
    """
    assert run_python(code) == "[]\n"


def on_a_loop():
    try:
        return asyncio.get_running_loop() is not None
    except RuntimeError:
        return False


def test_a_runnable_takes_its_sync_path_unless_it_has_none():
    async def other(state):
        return {"log": ["async"]}

    both = RunnableLambda(lambda _: {"log": [threading.get_ident()]}, afunc=other)
    graph = line(
        ("both", both), ("chain", RunnableLambda(dict) | both), ("only", RunnableLambda(dict) | other)
    )
    assert graph.compile().invoke({})["log"] == [threading.get_ident(), threading.get_ident(), "async"]


def test_a_models_sync_client_is_used_from_any_thread():
    chat = Model("one", "two").chat()
    chat.async_client = None
    graph = line(("n", RunnableLambda(str) | chat | (lambda reply: {"log": [reply.content]}))).compile()
    with ThreadPoolExecutor() as pool:
        assert [graph.invoke({}), pool.submit(graph.invoke, {}).result()] == [
            {"log": ["one"]},
            {"log": ["two"]},
        ]


def test_callbacks_run_on_the_callers_thread_and_in_the_nodes_context():
    span, threads = ContextVar("span"), set()

    class Tracer(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, *, name, **_):
            threads.add(threading.get_ident())
            span.set(name)

    builder = side_by_side(*((name, lambda _: {"log": [span.get()]}) for name in "ab"))
    graph = add(builder, [("c", lambda _: {"log": [span.get()]})]).add_edge("a", "c").compile()
    assert graph.invoke({}, {"callbacks": [Tracer()]}) == {"log": ["a", "b", "c"]}
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize("call", ["invoke", "stream", "batch", "update_state"])
def test_reducers_routers_and_nodes_see_no_running_loop(saver, call):
    seen = []

    class State(TypedDict):
        log: Annotated[list, lambda old, new: seen.append(on_a_loop()) or old + new]

    builder = side_by_side("a", ("b", lambda _: seen.append(on_a_loop())), ("c", Counted("c")), schema=State)
    graph = builder.add_conditional_edges("a", lambda _: seen.append(on_a_loop()) or []).compile(saver)
    if call == "update_state":
        graph.update_state(thread(), {"log": ["edit"]}, as_node="a")
    else:
        [*getattr(graph, call)([{}] if call == "batch" else {}, thread())]
    assert seen and not any(seen)


def test_greenlets_call_at_once(tmp_path):
    code = """
        from gevent import monkey; monkey.patch_all()
        import sys, time, gevent
        from aiograph import RetryPolicy, SqliteSaver
        from aiograph.func import task
        from tests.support import side_by_side, thread

        nap = task(lambda name: time.sleep(0.01) or name)
        nodes = [(name, lambda _, name=name: {"log": [nap(name).result()]}) for name in "ab"]
        graph = side_by_side(*nodes, retry_policy=RetryPolicy()).compile(SqliteSaver(sys.argv[1]))
        calls = [gevent.spawn(graph.invoke, {}, thread(n)) for n in range(8)]
        calls.append(gevent.spawn(lambda: [*graph.stream({}, thread(8), stream_mode="values")][-1]))
        print([call.get() for call in calls] == [{"log": ["a", "b"]}] * 9)
    """
    assert run_python(code, tmp_path / "t.db") == "True\n"


def test_playwrights_sync_api_is_shared_by_nodes(tmp_path):
    if (program := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        missing("Chromium (the package chromium)")
    code = """
        import sys
        from playwright.sync_api import sync_playwright
        from aiograph import SqliteSaver
        from tests.support import line, thread

        with sync_playwright() as playwright:
            flags = ["--disable-background-networking", "--disable-component-update"]
            page = playwright.chromium.launch(executable_path=sys.argv[2], args=flags).new_page()
            fill = "fill", lambda _: page.set_content("<p>hi")
            nodes = fill, ("read", lambda _: {"log": [page.inner_text("p")]})
            print(line(*nodes).compile(SqliteSaver(sys.argv[1])).invoke({}, thread()))
    """
    assert run_python(code, tmp_path / "t.db", program) == "{'log': ['hi']}\n"


def test_calls_that_an_async_node_leaves_on_its_loop_are_wound_up():
    gate = Gate()

    async def node(state):
        running = asyncio.ensure_future(ToolNode([tool("wait", description="Wait.")(wait)]).ainvoke(calls))
        await gate.reached.wait()
        raise ValueError(running.done())

    async def wait():
        await gate(None)

    calls = [{"name": "wait", "args": {}, "id": "1", "type": "tool_call"}]
    with pytest.raises(ValueError, match="False"):
        line(("n", node)).compile().invoke({})
    assert gate.cancelled


async def test_a_tool_that_fails_beside_a_running_one_ends_a_sync_call_under_an_async_run():
    began, over = threading.Event(), threading.Event()

    @tool
    def work(fails: bool) -> str:
        """Fail once the other call has begun, or work until the test is over."""
        if fails:
            began.wait()
            raise KeyError("price")
        began.set()
        return str(over.wait())

    def node(state):
        calls = [{"type": "tool_call", "name": "work", "id": str(n), "args": {"fails": n}} for n in (0, 1)]
        ToolNode([work]).invoke(calls)

    try:
        with pytest.raises(KeyError, match="price"):
            await line(("node", node)).compile().ainvoke({})
    finally:
        over.set()


def test_async_nodes_in_two_greenlets_run_side_by_side():
    pytest.importorskip("gevent")
    code = """
        from gevent import monkey; monkey.patch_all()
        import asyncio, socket, gevent
        from tests.support import line

        def talker(end, word):
            async def node(_):
                end.setblocking(False)
                loop = asyncio.get_running_loop()
                await loop.sock_sendall(end, word)
                return {"log": [await loop.sock_recv(end, 4)]}
            return gevent.spawn(line(("node", node)).compile().invoke, {})

        print([call.get()["log"] for call in [*map(talker, socket.socketpair(), (b"ping", b"pong"))]])
    """
    assert run_python(code) == "[[b'pong'], [b'ping']]\n"


def test_a_handler_is_called_in_a_program_that_imports_nothing_else_of_langchain():
    code = """
        from langchain_core.callbacks import BaseCallbackHandler
        from tests.support import line

        class Names(BaseCallbackHandler):
            def on_chain_start(self, serialized, inputs, *, name, **more):
                print(name)

        line("a").compile(name="graph").invoke({}, {"callbacks": [Names()]})
    """
    assert run_python(code) == "graph\na\n"


def test_a_timeout_does_not_count_the_time_in_which_a_stream_is_not_read(monkeypatch):
    began, read, real, skipped = threading.Event(), threading.Event(), time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: real() + skipped[0])

    async def slow(state):
        began.set()
        await asyncio.to_thread(read.wait)
        return {"log": ["slow"]}

    builder = side_by_side(("quick", lambda state: began.wait() and None))
    chunks = builder.add_node(slow, timeout=3600).add_edge("__start__", "slow").compile().stream({})
    assert next(chunks) == {"quick": None}
    skipped[0] = 7200
    read.set()
    assert [*chunks] == [{"slow": {"log": ["slow"]}}]
