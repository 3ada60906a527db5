"""The commands that read a database, keep it, or draw a graph."""

import os
import shutil
import sqlite3
from contextlib import closing
from typing import TypedDict
from xml.etree import ElementTree

import pytest
from starlette.testclient import TestClient

from aiograph.server import Server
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
