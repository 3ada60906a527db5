"""`run`, `resume` and `edit`."""

import json
import os
import signal

import pytest

from tests.cli.commands import ORDER, graph


def test_pause_edit_resume_and_fork(shell):
    paused = shell.json("run", graph("orders"), "--input", ORDER, "--thread", "t", code=3)
    assert [question["value"] for question in paused["__interrupt__"]] == ["Ship for $530?"]
    assert 'fraud > score  {"risk":"high"}' in shell.err
    assert "t --answer ANSWER" in shell.err
    assert shell.json("edit", graph("orders"), "t", "--values", '{"total": 7}')["next"] == ["approve"]
    done = shell.json("resume", graph("orders"), "t", "--answer", "false")
    assert done["notes"] == ["in stock", "answer: False", "shipped for 7"]
    assert "No question waits" in shell.refused("resume", graph("orders"), "t", "--answer", "again")

    assert "530" in shell("resume", graph("orders"), "t", "--at", "1", code=3)
    steps = shell.json("history", "t")
    fork = next(step for step in steps if step["source"] == "fork")
    assert [step["nodes"] for step in steps if step["checkpoint_id"] == fork["parent_id"]] == [["price"]]
    assert shell("history", "t").count(fork["parent_id"]) == 2
    assert shell.json("show", "t", "--at", "2")["checkpoint_id"] == fork["checkpoint_id"]


def test_a_subgraph_is_edited_and_run_again(shell):
    shell("run", graph("orders"), "--input", ORDER, "--thread", "t", code=3)
    (ns,) = (task["subgraph"] for task in shell.json("show", "t")["tasks"] if task["subgraph"])
    shell("edit", graph("orders"), "t", "--subgraph", ns, "--at", "0", "--values", '{"total": 1}')
    assert shell.json("resume", graph("orders"), "t", "--subgraph", ns, code=3)["total"] == 1


def test_input_from_a_file_or_a_pipe(shell):
    (shell.folder / "in.json").write_text('{"text": "é"}\r\n', encoding="utf-16")
    assert shell.json("run", graph("items"), "--input", "in.json", "--progress") == {"text": "é"}
    assert "5 tokens" in shell.err
    assert shell.json("run", graph("items"), "--input", "-", stdin='\ufeff{"count": 2}') == {"count": 2}


def test_input_keeps_its_json_types(shell):
    assert shell.json("run", graph("items"), "--input", '{"count": "2"}') == {"count": "2"}


def test_a_terminal_is_asked_and_asked_again(shell):
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    with shell.start("run", graph("survey"), "--json", stdin=theirs, stderr=theirs) as process:
        os.close(theirs)
        for awaited, answer in [(b"A number?", b"many"), (b"Anything?", b"sure"), (b"not fit", b"3")]:
            screen = b""
            while awaited not in screen or not screen.endswith(b"> "):
                screen += os.read(ours, 4096)
            os.write(ours, answer + b"\n")
        os.write(ours, b"\x04")
        assert json.loads(process.stdout.read()) == {"seen": [3, "sure"]}
    os.close(ours)
    assert process.returncode == 0


def test_several_questions_are_answered_by_id(shell):
    _, second = shell.json("run", graph("survey"), "--thread", "t", code=3)["__interrupt__"]
    resume = ("resume", graph("survey"), "t")
    assert second["id"] in shell.refused(*resume, "--answer", "1")
    shell(*resume, "--question", second["id"], "--answer", "null", code=3)
    assert "does not fit" in shell.refused(*resume, "--answer", "many")
    assert shell.json(*resume, "--answer", "-4") == {"seen": [-4, None]}


def test_only_a_fault_in_a_node_has_a_traceback(shell):
    shell("run", graph("items"), "--input", '{"text": "boom"}', "--thread", "t", code=1)
    assert 'raise KeyError("the secret")' in shell.err
    assert "_engine" not in shell.err
    (shell.folder / "mended").touch()
    assert shell.json("resume", graph("items"), "t") == {"text": "boom"}
    assert (shell.folder / "calls.txt").read_text().count("boom") == 1
    endless = ("--input", '{"n": 0, "until": 9}', "--config", '{"recursion_limit": 3}')
    assert "GraphRecursionError" in shell.refused("run", graph("counter"), *endless, code=1)


def test_an_input_that_the_schema_refuses(shell):
    assert "--input does not fit" in shell.refused("run", graph("checked"), "--input", '{"kilos": "many"}')


def test_ctrl_c_leaves_the_thread_ready_to_resume(shell):
    with shell.start("run", graph("items"), "--input", '{"text": "slow"}', "--thread", "t") as process:
        assert "held\n" in process.stderr
        process.send_signal(signal.SIGINT)
        assert "aiograph resume" in process.stderr.read()
    assert process.returncode == 130
    (shell.folder / "gate").touch()
    assert shell.json("resume", graph("items"), "t") == {"text": "slow"}


CHAT = """
from langgraph.graph import START, MessagesState, StateGraph
from langchain_core.language_models import GenericFakeChatModel

def reply(state, runtime):
    model = GenericFakeChatModel(messages=iter([f"Hello there {runtime.context['name']}"]))
    return {"messages": [model.invoke(state["messages"])]}

graph = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply").compile()
"""


def test_compat_runs_a_langgraph_project_and_shows_its_tokens(shell):
    (shell.folder / "chat.py").write_text(CHAT)
    (shell.folder / "langgraph.json").write_text('{"graphs": {"chat": "chat.py:graph", "b": "gone:graph"}}')
    call = ("--input", '{"messages": ["hi"]}', "--context", '{"name": "Ada"}', "--thread", "t")
    state = shell.json("run", "chat", *call, "--compat")
    assert [message["content"] for message in state["messages"]] == ["hi", "Hello there Ada"]
    assert "reply: Hello there Ada\n" in shell.err
    assert "Hello there Ada" in shell("show", "t")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--input", "{text: 1}"], "neither a file nor JSON"),
        (["--input", '{"txet": 1}'], "Did you mean 'text'"),
        (["--input", '{"text": 1, "text": 2}'], "twice"),
        (["--input", "[1]"], "must be a JSON object"),
        (["--config", '{"recursion_limit": 0}'], "recursion_limit"),
        (["--db", "mysql://db"], "postgresql://"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(shell, arguments, named):
    assert named in shell.refused("run", graph("items"), *arguments)
    assert os.listdir(shell.folder) == []


ENCRYPTED = """
from aiograph import START, SqliteSaver, StateGraph, interrupt
from aiograph.checkpoint.codec import AESCipher

builder = StateGraph(dict).add_node("ask", lambda state: {**state, "answer": interrupt("Go on?")})
graph = builder.add_edge(START, "ask").compile(SqliteSaver("own.db", cipher=AESCipher(b"k" * 32)))
"""


def test_a_graphs_cipher_holds_in_another_database(shell):
    (shell.folder / "app.py").write_text(ENCRYPTED)
    shell("run", "app:graph", "--db", "other.db", "--thread", "t", "--input", '{"a": "PRIVATE"}', code=3)
    assert shell.json("resume", "app:graph", "t", "--db", "other.db", "--answer", "yes")["a"] == "PRIVATE"
    assert not any(b"PRIVATE" in path.read_bytes() for path in shell.folder.glob("*.db*"))
    for command in ("run", "serve"):
        assert "is encrypted" in shell.refused(command, "app:builder", "--db", "other.db", code=1)


def test_commands_without_a_graph_take_the_key_from_the_environment(shell, monkeypatch):
    (shell.folder / "app.py").write_text(ENCRYPTED)
    shell("run", "app:graph", "--thread", "t", "--input", '{"a": "PRIVATE"}', code=3)
    variable, old, new = "AIOGRAPH_ENCRYPTION_KEY", (b"k" * 32).hex(), (b"n" * 16).hex()
    for key, code in [("", 1), (new, 1), (old[:-2], 2), ("k" * 32, 2)]:
        monkeypatch.setenv(variable, key)
        assert variable in shell.refused("threads", "--db", "own.db", code=code)
        assert not key or key not in shell.err

    monkeypatch.setenv(variable, f"{new},{old}")
    assert "PRIVATE" in shell("show", "t", "--db", "own.db")
    assert shell.json("copy", "--db", "own.db", "--to", "new.db") == ["t"]
    assert not any(b"PRIVATE" in path.read_bytes() for path in shell.folder.glob("*.db*"))
    shell("run", graph("items"), "--thread", "plain")
    assert "not encrypted" in shell.refused("copy", "--db", "own.db", "--to", "aiograph.db", code=1)
    monkeypatch.setenv(variable, new)
    assert "PRIVATE" in shell("show", "t", "--db", "new.db")

    monkeypatch.delenv(variable)
    assert [each["thread_id"] for each in shell.json("threads")] == ["plain"]
    assert variable in shell.refused("import", "aiograph.db", "--db", "new.db", code=1)
