"""Assistants that callers make, and graphs that a factory builds for each run."""

import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError, UnprocessableEntityError

from aiograph.types import interrupt
from tests.server import graphs
from tests.server.running import Process, in_process, new_thread
from tests.support import ROOT, Gate, line


def settings(state, config, runtime):
    return {
        "log": [config["configurable"].get("model"), runtime.context.tone, runtime.server_info.assistant_id]
    }


async def test_versions_outlast_a_restart_and_a_run_overrides_its_assistant(db):
    served = {"g": graphs.line(settings, context_schema=graphs.Style)}
    async with in_process(served, db) as client:
        config = {"configurable": {"model": "small"}}
        made = await client.assistants.create("g", config, context={"tone": "dry"}, metadata={"a": 1})
        id = made["assistant_id"]
        with pytest.raises(ConflictError):
            await client.assistants.create("g", assistant_id=id)
        assert await client.assistants.create("g", assistant_id=id, if_exists="do_nothing") == made
        changed = await client.assistants.update(
            id, config={"configurable": {"model": "big"}}, metadata={"b": 2}
        )
        assert (changed["version"], changed["metadata"]) == (2, {"a": 1, "b": 2})
    async with in_process(served, db) as client:
        thread = await new_thread(client)
        assert await client.runs.wait(thread, id, input={}) == {"log": ["big", "dry", id]}
        assert (await client.runs.list(thread))[0]["metadata"] == {"assistant_id": id, "assistant_version": 2}
        assert await client.assistants.set_latest(id, 1) == made
        assert (await client.runs.wait(None, id, input={}, context={"tone": "warm"}))["log"][:2] == [
            "small",
            "warm",
        ]
        assert (await client.assistants.update(id, name="third"))["config"] == config
        assert [each["version"] for each in await client.assistants.get_versions(id)] == [3, 2, 1]
        with pytest.raises(NotFoundError, match="no version 9"):
            await client.assistants.set_latest(id, 9)
        await client.runs.wait(other := await new_thread(client), id, input={})
        await client.runs.wait(other, "g", input={})
        await client.assistants.delete(id, delete_threads=True)
        assert [each["thread_id"] for each in await client.threads.search()] == [other]
        assert await client.assistants.count() == 1


async def test_a_factory_builds_each_runs_graph_and_that_which_reads_its_thread():
    open_for = []

    @asynccontextmanager
    async def build(config, runtime):
        name = config["configurable"].get("node", "plain")
        open_for.append(runtime.access_context)
        yield graphs.line((name, lambda state: {"log": [interrupt(name), *open_for]}))
        open_for.pop()

    async with in_process({"g": build}, ":memory:") as client:
        id = (await client.assistants.create("g", {"configurable": {"node": "own"}}))["assistant_id"]
        assert "own" in [node["id"] for node in (await client.assistants.get_graph(id))["nodes"]]
        await client.runs.wait(thread := await new_thread(client), id, input={})
        assert (await client.threads.get_state(thread))["next"] == ["own"]
        assert await client.runs.wait(thread, id, command={"resume": "yes"}) == {
            "log": ["yes", "threads.create_run"]
        }
        assert open_for == []
        with pytest.raises(UnprocessableEntityError, match="Did you mean 'plain'"):
            await client.runs.create(None, "g", input={}, interrupt_before=["plan"])


AGENT = """
import os
from tests.server.graphs import line

def graph(config):
    log = [{word!r}, config["configurable"]["name"], os.environ["MOOD"]]
    return line(("say", lambda state: {{"log": log}}))
"""


async def test_reload_serves_changed_code_and_outlasts_a_mistake(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "langgraph.json").write_text('{"graphs": {"g": "./agent.py:graph"}, "env": ".env"}')
    (tmp_path / ".env").write_text("MOOD=calm")
    (agent := tmp_path / "agent.py").write_text(AGENT.format(word="hello"))
    with Process(tmp_path, "--reload", targets=[]) as server:

        async def ask():
            async with server.client() as client:
                return (
                    await client.runs.wait(None, "g", input={}, config={"configurable": {"name": "ada"}})
                )["log"]

        assert await ask() == ["hello", "ada", "calm"]
        agent.write_text("def graph(")
        while "SyntaxError" not in server.log:
            await asyncio.sleep(0.05)
        (tmp_path / ".env").write_text("MOOD=glad")
        agent.write_text(AGENT.format(word="goodbye"))
        assert await ask() == ["goodbye", "ada", "glad"]
    assert server.process.returncode == 0


@pytest.mark.parametrize(
    "other", ["refused", "refused in the queue", "cancelled in the queue", "rolled back"]
)
async def test_a_run_that_leaves_nothing_in_a_thread_does_not_change_its_graph(db, other):
    gate, held = Gate(), Gate()
    served = {"first": line(("wait", gate), ("ask", lambda _: interrupt("ok?"))), "other": line(("a", held))}

    async def shown():
        metadata = (await client.threads.get("t"))["metadata"]
        return metadata["graph_id"], metadata["assistant_id"], (await client.threads.get_state("t"))["next"]

    async with in_process(served, db) as client:
        mine, theirs = [(await client.assistants.create(name))["assistant_id"] for name in served]
        first = await client.runs.create("t", mine, input={}, if_not_exists="create")
        await gate.reached.wait()
        if "queue" in other:
            second = await client.runs.create("t", theirs, input={"log": 5})
            assert (await shown())[:2] == ("first", mine)
        if other == "cancelled in the queue":
            await client.runs.cancel("t", second["run_id"], wait=True)
        gate.open.set()
        await client.runs.join("t", first["run_id"])
        if other == "refused":
            with pytest.raises(httpx.HTTPStatusError, match="input: "):
                await client.runs.create("t", theirs, input={"log": 5})
        elif other == "refused in the queue":
            await client.http.client.get(f"/threads/t/runs/{second['run_id']}/join")
        elif other == "rolled back":
            second = await client.runs.create("t", "other", input={})
            await held.reached.wait()
            assert await shown() == ("other", (await client.assistants.get("other"))["assistant_id"], ["a"])
            await client.runs.cancel("t", second["run_id"], wait=True, action="rollback")
        assert await shown() == ("first", mine, ["ask"])
        held.open.set()
        await client.runs.wait("t", theirs, input={})
        assert await shown() == ("other", theirs, [])
