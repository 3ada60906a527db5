"""Assistants that callers make, and graphs that a factory builds for each run."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError, UnprocessableEntityError

from aiograph.types import interrupt
from tests.server import graphs
from tests.server.running import Process, in_process, new_thread
from tests.support import ROOT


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
