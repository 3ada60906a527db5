"""Each example as a user runs it, against a scripted endpoint on a loopback port."""

import json
import os
import subprocess
import sys
import threading

import pytest

from tests.llm_server import Model
from tests.support import ROOT


def start(name, *arguments, env=None):
    command = [sys.executable, "-m", f"examples.{name}", *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, cwd=ROOT, env={**os.environ, **(env or {})}, text=True, **pipes)


def run(name, *arguments, env=None, typed="", code=0):
    with start(name, *arguments, env=env) as child:
        out, err = child.communicate(typed, timeout=100)
    assert (child.returncode, "Traceback" in err and code == 0) == (code, False), err
    return err if code else out


def test_the_order_pauses_in_one_process_and_ships_in_another():
    lines = run("approval").splitlines()
    assert len({line.split()[1] for line in lines if line.startswith("Process")}) == 2
    assert "  paused: Ship this order for $530?" in lines
    assert lines[-1].endswith("['2 items in stock', 'large order', 'shipped']")


def test_the_chatbot_remembers_across_restarts(tmp_path):
    model = Model("Hello, Ada.", "You are Ada.")
    with model.serving() as env:
        assert run("chatbot", "--db", tmp_path / "c.db", env=env, typed="I am Ada.\n\n") == "Hello, Ada.\n"
        assert run("chatbot", "--db", tmp_path / "c.db", env=env, typed="Who am I?\n") == "You are Ada.\n"
    assert [m["content"] for m in model.requests[1]["messages"]] == ["I am Ada.", "Hello, Ada.", "Who am I?"]


def test_an_example_without_a_model_says_what_to_set():
    assert "Set MODEL" in run("chatbot", env={"MODEL": ""}, code=1)


def test_the_map_reduce_survives_a_kill(tmp_path):
    for number in range(30):
        encoding = ["utf-8", "utf-8-sig", "utf-16", "cp1252"][number % 4]
        (tmp_path / f"{number:02}.txt").write_bytes(f"café {number}\r\n".encode(encoding))
    reached, killed, asked = threading.Event(), threading.Event(), []

    def summarise(messages):
        asked.append(text := messages[-1]["content"])
        if text == "café 20" and not reached.is_set():
            reached.set()
            killed.wait(60)
        return f"<{text}>"

    with Model(rule=summarise).serving() as env:
        arguments = tmp_path, "--db", tmp_path / "s.db", "--concurrency", 1
        with start("map_reduce", *arguments, env=env) as child:
            assert reached.wait(60)
            child.kill()
        killed.set()
        expected = "<" + "\n".join(f"<café {number}>" for number in range(30)) + ">\n"
        assert run("map_reduce", *arguments, env=env) == expected
        assert asked.count("café 20") == 2
        assert all(
            asked.count(f"café {n}") == 1 for n in range(15)
        )  # The last commits may have been in flight.
        paid = len(asked)
        assert run("map_reduce", *arguments, env=env) == expected
        assert len(asked) == paid


def test_the_pipeline_meets_a_budget_a_kill_and_a_changed_prompt(tmp_path):
    for name in "bcde":
        (tmp_path / f"{name}.txt").write_text(name)
    reached, killed = threading.Event(), threading.Event()

    def reply(messages):
        prompt, text = (message["content"] for message in messages)
        if len(model.requests) == 10 and not reached.is_set():  # The documents come in any order.
            reached.set()
            killed.wait(60)
        return f"{prompt.split()[0]}({text})"

    def headlines(*more):
        model.requests.clear()
        lines = run("pipeline", *arguments, *more, env=env).splitlines()
        return sorted(json.loads(line)["headline"] for line in lines)

    model, arguments = Model(rule=reply), (tmp_path, "--db", tmp_path / "d.db", "--concurrency", 1)
    with model.serving() as env:
        assert "The budget is spent" in run("pipeline", *arguments, "--tokens", 1, env=env, code=3)
        assert len(model.requests) == 1
        with start("pipeline", *arguments, env=env) as child:
            assert reached.wait(60)
            child.kill()
        killed.set()
        (tmp_path / "a.txt").write_text("a")
        finished = [request["messages"] for request in model.requests[:5]]
        assert headlines() == [f"Write(Summarise({name}))" for name in "abcde"]
        assert not any(request["messages"] in finished for request in model.requests)
        changed = "--summary-prompt", "Shorten it.", "--rerun-from", "summarise"
        assert headlines(*changed) == [f"Write(Shorten({name}))" for name in "abcde"]


def test_failing_code_is_repaired():
    model = Model("```python\ndef add(a, b): return a - b\n```", "def add(a, b): return a + b")
    with model.serving() as env:
        assert "a + b" in run("code_repair", "Write add.", "assert add(1, 2) == 3", env=env)
    assert "AssertionError" in model.requests[1]["messages"][-1]["content"]


def test_the_supervisor_consults_its_workers():
    model = Model("researcher", "rough facts", "facts", "Writer.", "rough text", "text", "done")
    with model.serving() as env:
        assert run("supervisor", "Why?", env=env) == "researcher: facts\nwriter: text\n"
    assert model.requests[-1]["messages"][-1]["content"] == "Task: Why?\n\nresearcher: facts\n\nwriter: text"


@pytest.mark.parametrize("name", ["refund_agent", "refund_create_agent"])
def test_a_refund_waits_for_approval_across_a_restart(tmp_path, name):
    model = Model([("refund", {"dollars": 5})], "It is on its way.")
    with model.serving() as env:
        assert "Approve" in run(name, "--db", tmp_path / "s.db", env=env, typed="My $5, please.\n")
        assert not (tmp_path / "s.db.payments").exists()
        assert run(name, "--db", tmp_path / "s.db", env=env, typed="yes\n").endswith("It is on its way.\n")
    assert model.requests[1]["messages"][-1]["content"] == "Refunded $5."
