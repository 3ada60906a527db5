"""The commands that read a database, keep it, or draw a graph."""

import os
import shutil
import sqlite3
from contextlib import ExitStack, closing
from typing import TypedDict
from xml.etree import ElementTree

import pytest
from starlette.testclient import TestClient

from aiograph import wait_for_event
from aiograph.checkpoint import open_saver
from aiograph.checkpoint.codec import AESCipher
from aiograph.server import Server
from aiograph.testing import Clock
from tests.cli.commands import ORDER, Shell, graph
from tests.cli.graphs import ODD
from tests.postgres_server import shared_server
from tests.server import graphs

SPELLED = ODD.replace("\x1b", "\\x1b")


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("stored"))
    shell("run", graph("odd"), "--thread", "odd")
    shell("run", graph("orders"), "--input", ORDER, "--thread", "order", code=3)
    return shell.folder / "aiograph.db"


@pytest.fixture
def stored(shell, database):
    shutil.copy(database, shell.folder)
    return shell


def test_reading_needs_no_graph_and_changes_nothing(stored, database):
    threads = stored.json("threads")
    assert [(each["thread_id"], each["status"]) for each in threads] == [("order", "paused"), ("odd", "done")]
    assert "odd" not in stored("threads", "--status", "paused")

    step = stored.json("show", "order")
    assert step["values"]["parcel"]["fields"] == {"kilos": 2}
    assert step["joins"] == [{"node": "ship", "arrived": ["stock"], "waiting_for": ["approve"]}]
    tasks = {task["node"]: task for task in step["tasks"]}
    assert "warehouse" in tasks["stock"]["errors"][0]
    assert "ship waits for approve" in stored("show", "order")
    inner = stored.json("history", "order", "--subgraph", tasks["fraud"]["subgraph"], "--limit", "2")
    assert [each["nodes"] for each in inner] == [["verdict"], ["score"]]

    writes = stored.json("history", "order", "--key", "notes")
    assert [(each["node"], each["update"]) for each in writes] == [("stock", ["in stock"])]
    assert stored.json("diff", "order") == [{"path": ["notes", 0], "after": "in stock"}]
    assert stored("diff", "order", "0", "-1").split()[:2] == ["-", "items"]

    assert os.listdir(stored.folder) == ["aiograph.db"]
    assert (stored.folder / "aiograph.db").read_bytes() == database.read_bytes()


def test_stored_text_cannot_control_the_terminal(stored):
    for command in ("history", "show"):
        assert SPELLED in stored(command, "odd")
        assert "\x1b" not in stored.out


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("show ordr", "Did you mean 'order'"),
        ("show order --at 9", "no step 9"),
        ("history order --key ntoes", "Did you mean 'notes'"),
        ("threads --db other.db", "no database"),
        ("prune", "--keep-last"),
        ("prune --older-than 30", "30d"),
    ],
)
def test_a_mistake_gets_a_message(stored, arguments, named):
    assert named in stored.refused(*arguments.split())
    assert os.listdir(stored.folder) == ["aiograph.db"]


def test_check_names_the_threads_that_would_break(stored):
    assert stored.json("check", graph("orders")) == []
    problems = stored.json("check", graph("renamed"), code=1)
    assert {(each["thread_id"], each["reason"]) for each in problems} == {("order", "missing_node")}


def test_a_pruned_thread_goes_on(stored):
    assert stored.json("prune", "--older-than", "1d") == {"removed": 0}
    assert stored.json("prune", "order", "--keep-last", "1")["removed"] >= 3
    assert stored.json("show", "order")["step"] == 2
    assert "shipped for 530" in stored("resume", graph("orders"), "order", "--answer", "yes")


def test_copy_to_postgres_and_go_on_there(stored):
    url = shared_server().new_database()
    assert stored.json("copy", "--to", url) == ["odd", "order"]
    assert "answer: yes" in stored("resume", graph("orders"), "order", "--answer", "yes", "--db", url)
    assert [each["status"] for each in stored.json("threads", "--db", url)] == ["done", "done"]


def test_copy_keeps_a_servers_threads_with_their_callers(shell):
    def serving(db):
        served = {"steps": graphs.steps, "approval": graphs.approval}
        return TestClient(Server(served, db=db, auth=graphs.caller), headers={"x-user": "ada"})

    with serving(shell.folder / "aiograph.db") as http:
        for thread in ("asks", "empty"):
            http.post("/threads", json={"thread_id": thread, "metadata": {"title": thread}})
        http.post("/threads/asks/runs/wait", json={"assistant_id": "approval", "input": {"log": []}})
        before = http.post("/threads/search").json()
    assert [each["status"] for each in before] == ["idle", "interrupted"]
    url = shared_server().new_database()
    assert shell.json("copy", "--to", url) == ["asks", "empty"]
    assert shell.json("copy", "--to", url) == []
    shell("copy", "--db", url, "--to", "back.db")
    for db in (url, shell.folder / "back.db"):
        with serving(db) as http:
            assert http.post("/threads/search").json() == before
            assert http.get("/threads/asks", headers={"x-user": "bob"}).status_code == 404

    with serving(shell.folder / "taken.db") as http:
        http.post("/threads", json={"thread_id": "asks"}, headers={"x-user": "bob"})
    assert "Another caller" in shell.refused("copy", "--to", "taken.db", code=1)
    assert shell.json("threads", "--db", "taken.db") == []


def test_copy_moves_all_that_a_server_keeps(shell, monkeypatch):
    def serving(db, key):
        saver = stack.enter_context(open_saver(db, cipher=AESCipher(key)))
        served = {"typed": graphs.typed, "waits": graphs.line(wait)}
        return TestClient(Server(served, db=saver, auth=graphs.caller), headers={"x-user": "ada"})

    async def wait(state, config):
        return {"log": [wait_for_event("go"), config["configurable"]["model"]]}

    def shown():
        crons = [{**cron, "now": None} for cron in http.post("/runs/crons/search", json={}).json()]
        return {
            "assistant": http.get(f"/assistants/{made}").json(),
            "versions": http.post(f"/assistants/{made}/versions", json={}).json(),
            "crons": crons,
            "by id": [http.get(f"/runs/crons/{cron['cron_id']}").status_code for cron in crons],
            "thread": http.get("/threads/t", params={"include": "ttl"}).json(),
            "runs": http.get("/threads/t/runs").json(),
            "items": http.post("/store/items/search", json={"namespace_prefix": []}).json(),
            "threads": http.post("/threads/count", json={}).json(),
        }

    old, new, url = b"o" * 16, b"n" * 16, shared_server().new_database()
    monkeypatch.setenv("AIOGRAPH_ENCRYPTION_KEY", f"{new.hex()},{old.hex()}")
    with ExitStack() as stack:
        with serving(shell.folder / "aiograph.db", old) as http:
            made = http.post("/assistants", json={"graph_id": "typed"}).json()["assistant_id"]
            http.patch(f"/assistants/{made}", json={"name": "second"})
            run = {"assistant_id": made, "input": {"amount": 1}}
            for thread in ("t", "waits", "deleted"):
                http.post("/threads", json={"thread_id": thread, "ttl": {"ttl": 10**6}})
            for path in ("/runs/crons", "/threads/t/runs/crons", "/threads/deleted/runs/crons"):
                http.post(path, json={**run, "schedule": "0 0 29 2 *"}).raise_for_status()
            for thread in ("t", "deleted"):
                http.post(f"/threads/{thread}/runs/wait", json=run)
            later = {**run, "input": {"amount": 5}, "after_seconds": 3600}
            later = http.post("/threads/t/runs", json=later).json()["run_id"]
            waits = {"assistant_id": "waits", "input": {}, "config": {"configurable": {"model": "small"}}}
            http.post("/threads/waits/runs/wait", json=waits)
            http.put("/store/items", json={"namespace": ["notes"], "key": "k", "value": {"n": 1}})
            http.app.saver.delete_thread("deleted")
            http.app.saver.backup(shell.folder / "same.db")
        with serving(shell.folder / "same.db", old) as http:
            before = shown()
        assert [len(before[name]) for name in ("versions", "crons", "runs")] == [2, 2, 2]
        assert shell("copy", "--to", url) == "Copied 2 threads, 1 assistant, 2 crons and 1 store item.\n"
        assert shell("copy", "--to", url) == "Copied 0 threads.\n"
        shell("copy", "--db", url, "--to", "back.db")
        for db in (url, shell.folder / "back.db"):
            with serving(db, new) as http, Clock() as clock:
                assert shown() == before
                assert http.get(f"/assistants/{made}", headers={"x-user": "bob"}).status_code == 404
                clock.advance(7200)
                assert http.get(f"/threads/t/runs/{later}/join").json() == {"amount": 10}
                http.post("/threads/waits/events", json={"name": "go", "value": "went"})
                while len(found := http.get("/threads/waits/runs").json()) < 2:
                    pass
                woken = http.get(f"/threads/waits/runs/{found[0]['run_id']}/join")
                assert woken.json() == {"log": ["went", "small"]}
        with serving(shell.folder / "taken.db", new) as http:
            http.post(
                "/assistants", json={"graph_id": "typed", "assistant_id": made}, headers={"x-user": "bob"}
            )
    assert "Another caller" in shell.refused("copy", "--to", "taken.db", code=1)
    assert shell.json("threads", "--db", "taken.db") == []


def test_import_from_langgraph(shell):
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import START, StateGraph

    class State(TypedDict):
        text: str

    with closing(sqlite3.connect(shell.folder / "old.db", check_same_thread=False)) as connection:
        old = StateGraph(State).add_node("finish", lambda _: None).add_edge(START, "finish")
        old = old.compile(SqliteSaver(connection), interrupt_before=["finish"])
        old.invoke({"text": "kept"}, {"configurable": {"thread_id": "t"}})
    assert "import" in shell.refused("threads", "--db", "old.db", code=1)
    assert shell.json("import", "old.db") == ["t"]
    assert shell.json("resume", graph("items"), "t") == {"text": "kept"}


def test_any_name_is_drawn(shell):
    assert f"| {SPELLED} |" in shell("draw", graph("odd"))
    assert "<img" not in shell("draw", graph("odd"), "--format", "mermaid")
    assert "at least 0" in shell.refused("draw", graph("odd"), "--depth", "-1")
    shell("draw", graph("odd"), "--output", "odd.svg")
    assert SPELLED in ElementTree.parse(shell.folder / "odd.svg").getroot().itertext()
    shell("draw", graph("orders"), "--output", "orders.png")
    assert (shell.folder / "orders.png").read_bytes().startswith(b"\x89PNG")
