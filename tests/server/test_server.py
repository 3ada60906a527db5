"""A server inside the test's own process."""

import asyncio
import json
import sqlite3
import threading
from collections import deque
from dataclasses import dataclass

import pytest
from langchain_core.messages import AIMessage
from langgraph_sdk.errors import NotFoundError
from pydantic import BaseModel, SecretStr
from starlette.testclient import TestClient

from aiograph import _threads, func
from aiograph._db.base import Database
from aiograph._json import encode
from aiograph.checkpoint.codec import AESCipher
from aiograph.checkpoint.sqlite import SqliteSaver
from aiograph.cli._databases import saver_for
from aiograph.cli._exits import CommandError
from aiograph.config import get_stream_writer
from aiograph.errors import StorageError
from aiograph.graph import START, StateGraph
from aiograph.server import Limits, Server
from aiograph.server._log import Cursor, EventLog, Pacer
from aiograph.types import Send, interrupt
from tests.postgres_server import execute, shared_server
from tests.server import graphs
from tests.server.running import everything, in_process, new_thread
from tests.support import Log, line, other_tasks


def serving(graph, db=":memory:", **options):
    return in_process({"graph": graph}, db, **options)


async def test_many_streams_at_once_lose_nothing_and_leave_no_task(tmp_path):
    async def talk(state):
        for number in range(30):
            get_stream_writer()([state["value"], number])
            await asyncio.sleep(0)

    def from_a_thread(state):
        get_stream_writer()("sync")

    async def chat(name):
        stream = client.runs.stream(
            str(name), "graph", input={"value": name}, stream_mode="custom", if_not_exists="create"
        )
        assert [part.data for part in await everything(stream)][1:] == [
            *([name, n] for n in range(30)),
            "sync",
        ]

    async with serving(line(("talk", talk), ("sync", from_a_thread)), tmp_path / "db") as client:
        await asyncio.gather(*map(chat, range(100)))
    assert not other_tasks()


def test_a_programs_thread_is_read_with_the_graph_that_it_fits():
    with SqliteSaver(":memory:") as saver:
        served = {"one": line("a", "b"), "two": line("a", "c")}
        served["two"].compile(saver).invoke({}, {"configurable": {"thread_id": "t"}})
        with TestClient(Server(served, db=saver), base_url="http://localhost") as http:
            assert http.get("/inspector/data/thread?thread=t").json()["served_as"] == "two"
            assert http.get("/threads/t").json()["metadata"]["graph_id"] == "two"


async def test_a_graphs_cipher_holds_in_another_database(tmp_path):
    with SqliteSaver(tmp_path / "own.db", cipher=AESCipher(b"k" * 32)) as saver:
        async with serving(line("a").compile(checkpointer=saver), db=tmp_path / "other.db") as client:
            await client.runs.wait(await new_thread(client), "graph", input={"value": "PRIVATE"})
    assert not any(b"PRIVATE" in path.read_bytes() for path in tmp_path.iterdir())


async def test_a_commit_that_is_repeated_gives_the_same_answer(monkeypatch):
    """As when the connection to PostgreSQL breaks before a commit is confirmed."""
    write = Database.write
    monkeypatch.setattr(Database, "write", lambda *call: [write(*call), write(*call)][1])
    with SqliteSaver(":memory:") as saver:
        async with serving(line("a"), db=saver) as client:
            await new_thread(client)
            assert await client.runs.wait(None, "graph", input={}) == {"log": ["a"]}
        assert saver.list_threads() == []


async def test_a_graphs_own_saver_is_used_and_its_cipher_covers_runs_and_events(tmp_path):
    with SqliteSaver(tmp_path / "own.db", cipher=AESCipher(b"k" * 32)) as saver:
        async with serving(line("a").compile(checkpointer=saver), db=None) as client:
            thread = await new_thread(client, metadata={"title": "PRIVATE"})
            await everything(
                client.runs.stream(thread, "graph", input={"value": "PRIVATE"}, metadata={"m": "PRIVATE"})
            )
        assert saver.get_thread(thread).status == "done"
    assert not any(b"PRIVATE" in path.read_bytes() for path in tmp_path.iterdir())


async def test_events_and_runs_without_a_thread_expire():
    async with serving(line("a"), limits=Limits(keep_seconds=0.01)) as client:
        thread = await new_thread(client)
        parts = await everything(client.runs.stream(thread, "graph", input={}))
        run = await client.runs.create(None, "graph", input={})
        with pytest.raises(NotFoundError):
            while True:
                await client.runs.get(run["thread_id"], run["run_id"])
        [gap] = await everything(client.runs.join_stream(thread, parts[0].data["run_id"]))
        assert gap.data == {"reason": "expired"}
        assert await client.runs.join(thread, parts[0].data["run_id"]) == {"log": ["a"]}


async def test_a_reader_that_stalls_is_left_behind():
    log, stalled = EventLog(0, Limits(buffered_bytes=100, stall_seconds=0.01), Pacer()), Cursor(0)
    log.attach(stalled)
    while not log.overflows:
        log.append(b"custom", b"1")
    await log.trim()
    assert 1 < log.first_id < log.last_id
    assert sum(map(len, log.take(stalled))) <= 100


async def test_a_router_from_start_that_fails_is_the_programs_fault():
    def route(state):
        raise KeyError("hunter2")

    builder = StateGraph(Log).add_node("a", lambda state: None).add_conditional_edges(START, route, ["a"])
    async with serving(builder) as client:
        result = await client.runs.wait(None, "graph", input={}, raise_error=False)
    assert result["__error__"]["error"] == "KeyError"
    assert "hunter2" not in str(result)


async def test_errors_can_be_exposed():
    async def fail(state):
        raise ValueError("the cause")

    async with serving(line(("fail", fail)), expose_errors=True) as client:
        with pytest.raises(Exception, match="ValueError: the cause"):
            await client.runs.wait(None, "graph", input={})


async def test_an_entrypoint_takes_any_input():
    @func.entrypoint()
    async def add(number):
        return number + interrupt("how much?")

    async with serving(add) as client:
        thread = await new_thread(client)
        await client.runs.wait(thread, "graph", input=2)
        run = await client.runs.create(thread, "graph", command={"resume": 3})
        assert await client.runs.join(thread, run["run_id"]) == 5
        assert await client.runs.join(thread, run["run_id"]) == 5
        assert (await client.assistants.get_schemas("graph"))["graph_id"] == "graph"


def test_a_test_client_without_a_lifespan_works():
    http = TestClient(Server({"graph": line("a")}, db=":memory:"), base_url="http://localhost")
    body = {"assistant_id": "graph", "input": {}, "if_not_exists": "create"}
    results = [http.post("/threads/1/runs/wait", json=body).json() for _ in range(2)]
    assert results == [{"log": ["a"]}, {"log": ["a", "a"]}]


def test_any_value_becomes_json():
    class Login(BaseModel):
        password: SecretStr

    @dataclass
    class Odd:
        keyed: dict

    loop = []
    loop.append(loop)
    value = [
        Login(password="x"),
        Odd({(1, 2): "\ud800"}),
        deque([{1}]),
        Send("a", 1),
        object(),
        loop,
        float("nan"),
    ]
    assert json.loads(encode(value)) == [
        {"password": "**********"},
        {"keyed": {"(1, 2)": "?"}},
        [[1]],
        {"node": "a", "input": 1},
        "<object>",
        ["<list>"],
        None,
    ]
    message = AIMessage("hi", tool_calls=[{"name": "t", "args": {}, "id": "1"}])
    assert json.loads(encode(message)) == message.model_dump()


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Server(graphs.steps), "by name"),
        (lambda: Server({"a": object()}), "not a graph"),
        (lambda: Server({"a": graphs.steps}, token=" "), "token is empty"),
        (lambda: Server({"a": graphs.steps}, allow_origins=["*"]), "not an origin"),
        (lambda: Limits(nesting=0), "nesting"),
    ],
)
def test_bad_settings(make, named):
    with pytest.raises((TypeError, ValueError), match=named):
        make()


def test_an_old_sqlite_is_refused_at_the_start(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    with pytest.raises(StorageError, match=r"SQLite 3\.33"):
        Server({"a": graphs.steps}, db=":memory:")


async def test_requests_are_answered_while_sync_nodes_fill_their_pool(tmp_path, monkeypatch):
    def block(state):
        entered.release()
        go_on.wait()

    monkeypatch.setattr(_threads, "MAX_THREADS", 3)
    monkeypatch.setattr(_threads, "_pool", _threads._Pool())
    entered, go_on = threading.Semaphore(0), threading.Event()
    async with serving(line(("block", block)), tmp_path / "db", auth=lambda request: "ann") as client:
        try:
            async with asyncio.timeout(20):
                runs = [
                    await client.runs.create(await new_thread(client), "graph", input={}) for _ in range(5)
                ]
                for _ in range(3):
                    await asyncio.to_thread(entered.acquire)
                assert await client.http.get("/ok") == {"ok": True}
                await client.store.put_item(["a"], "k", {})
                assert (await client.threads.get(runs[0]["thread_id"]))["status"] == "busy"
                await client.runs.cancel(runs[4]["thread_id"], runs[4]["run_id"], wait=True)
        finally:
            go_on.set()


def test_a_database_that_takes_no_writes_is_not_healthy():
    url = shared_server().new_database()
    name = url.rpartition("/")[2]
    with TestClient(Server({"graph": line("a")}, db=url), base_url="http://localhost") as http:
        for read_only, code in (("on", 503), ("off", 200)):
            execute(
                shared_server().url(),
                f"ALTER DATABASE {name} SET default_transaction_read_only = {read_only}",
            )
            if read_only == "on":
                ours = f"FROM pg_stat_activity WHERE datname = '{name}'"
                execute(shared_server().url(), f"SELECT pg_terminate_backend(pid, 5000) {ours}")
            assert http.get("/ok").status_code == code


def test_a_saver_that_was_written_for_langgraph_is_not_passed_by_in_silence(caplog):
    from langgraph.checkpoint.memory import InMemorySaver

    served = {"graph": line("a").compile(InMemorySaver())}
    with pytest.raises(ValueError, match="written for LangGraph"):
        Server(served)
    with pytest.raises(CommandError, match="written for LangGraph"):
        saver_for(served["graph"], None)
    Server(served, db=":memory:")
    assert "written for LangGraph" in caplog.text
