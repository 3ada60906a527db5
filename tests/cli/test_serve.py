"""`aiograph serve`, and how it finds graphs."""

import json
import socket
import subprocess
import sys

import pytest

from tests.server.running import Process

AGENT = """
import os
from typing import TypedDict
from aiograph.graph import START, StateGraph

class State(TypedDict):
    text: str

builder = StateGraph(State).add_node("a", lambda state: {"text": os.environ.get("GREETING", "unset")})
graph = builder.add_edge(START, "a").compile()

unwired = StateGraph(State).add_edge(START, "nowhere")

async def make():
    return graph

def per_run(config, other):
    return graph
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    return tmp_path


def fails(folder, *arguments, program=("-m", "aiograph")):
    command = [sys.executable, *program, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    return done.returncode, done.stderr


async def test_a_langgraph_json_gives_names_paths_and_variables(project):
    package = project / "src" / "shop"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "parts.py").write_text(AGENT)
    (package / "graph.py").write_text("from .parts import builder")
    (project / "json.d").mkdir()
    (project / "json.d" / "os.py").write_text(AGENT)  # Its name is taken.
    (project / ".env").write_text("GREETING=hello\n")
    graphs = {
        "shop": "./src/shop/graph.py:builder",
        "made": {"path": "agent:make"},
        "odd": "./json.d/os.py:graph",
    }
    settings = {"dependencies": ["."], "graphs": graphs, "env": ".env", "store": {}}
    (project / "langgraph.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    with Process(project, targets=[]) as server:
        async with server.client() as client:
            for name in graphs:
                assert await client.runs.wait(None, name, input={"text": ""}) == {"text": "hello"}
    assert server.url.startswith("http://127.0.0.1:")
    assert "not used: store" in server.log
    assert (project / "aiograph.db").exists()


async def test_one_graph_of_a_langgraph_json_is_served_by_its_name(project):
    graphs = {"wanted": "agent:graph", "other": "missing:graph"}
    (project / "langgraph.json").write_text(json.dumps({"graphs": graphs}))
    with Process(project, "--limits", "drain_seconds=inf", targets=["wanted"]) as server:
        async with server.client() as client:
            assert [each["graph_id"] for each in await client.assistants.search()] == ["wanted"]
    assert server.process.returncode == 0


@pytest.mark.parametrize(
    ("arguments", "code", "named"),
    [
        ("", 2, "no langgraph.json here"),
        ("agent", 2, "module:variable"),
        ("agnet:graph", 2, "no module 'agnet'"),
        ("missing.py:graph", 2, "no file"),
        ("agent.py:grahp", 2, "Did you mean 'graph'"),
        ("agent:os", 2, "Name a graph"),
        ("agent:per_run", 2, "a config and a runtime"),
        ("agent:graph agent.py:graph", 2, "Two graphs"),
        ("guarded.json", 2, "no file"),
        ("odd.json", 2, "must be a list"),
        ("agent:graph --host 0.0.0.0", 2, "AIOGRAPH_TOKEN"),
        ("agent:graph --prot 1", 2, "--prot"),
        ("agent:graph --limits nestin=3", 2, "Did you mean 'nesting'"),
        ("agent:graph --db :memory: --workers 2", 2, "in memory"),
        ("agent:graph --db no/such/folder.db", 1, "folder must exist"),
        ("agent:graph --db=", 2, "name is empty"),
        ("agent:unwired", 1, "does not compile"),
    ],
)
def test_a_mistake_gets_a_message(project, monkeypatch, capsys, arguments, code, named):
    from aiograph.cli import main

    (project / "guarded.json").write_text('{"graphs": {"a": "agent:graph"}, "auth": {"path": "a.py:auth"}}')
    (project / "odd.json").write_text('{"graphs": {"a": "agent:graph"}, "dependencies": "./src"}')
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", [*sys.path])
    try:
        with pytest.raises(SystemExit) as exit:
            main(["serve", *arguments.split()])
    finally:
        sys.modules.pop("agent", None)
    assert exit.value.code == code
    assert named in capsys.readouterr().err


def test_a_port_that_is_taken(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, error = fails(project, "serve", "agent:graph", "--port", str(taken.getsockname()[1]))
    assert (code, "Cannot listen" in error, "Traceback" in error) == (1, True, False)


def test_a_fault_in_the_users_module_keeps_its_traceback(project):
    (project / "agent.py").write_text("import not_installed")
    code, error = fails(project, "serve", "agent:graph")
    assert (code, "agent.py" in error, "not_installed" in error) == (1, True, True)


@pytest.mark.parametrize("module", ["cyclopts", "uvicorn", "starlette"])
def test_a_missing_extra_gives_the_install_command(project, module):
    program = f"import sys; sys.modules[{module!r}] = None; from aiograph.cli import main; main()"
    code, error = fails(project, "serve", "agent:graph", program=("-c", program))
    assert (code, 'pip install -e ".[server]"' in error, "Traceback" in error) == (2, True, False)


def test_a_server_and_a_worker_drain_equally_long():
    from aiograph.cli._commands.serving import worker
    from aiograph.server import Limits
    from aiograph.temporal import Worker

    for function in (worker, Worker.__init__):
        assert function.__kwdefaults__["drain_seconds"] == Limits().drain_seconds
