"""A database that a server wrote in format 1 opens whole. The files in `formats/` are never made again."""

import shutil
from pathlib import Path

import pytest
from langgraph_sdk.errors import NotFoundError

from aiograph.cache.sqlite import SqliteCache
from aiograph.checkpoint import open_saver
from tests.cli.commands import Shell
from tests.postgres_server import execute, shared_server
from tests.server import graphs
from tests.server.running import everything, in_process

FORMATS = Path(__file__).parent / "formats"
RUN = ["first", "wait", "last"]


@pytest.fixture
def old_file(tmp_path):
    return shutil.copy(FORMATS / "1.sqlite", tmp_path)


@pytest.fixture
def old_url():
    execute(url := shared_server().new_database(), (FORMATS / "1.sql").read_text())
    return url


@pytest.fixture
def old_copied(old_file, tmp_path):
    Shell(tmp_path)("copy", "--db", old_file, "--to", url := shared_server().new_database())
    return url


@pytest.mark.parametrize("old", ["old_file", "old_url", "old_copied"])
async def test_threads_runs_events_and_the_store(old, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gate").touch()
    served = {"steps": graphs.steps, "approval": graphs.approval}
    async with in_process(served, request.getfixturevalue(old), auth=lambda _: "ann") as client:
        [run] = await client.runs.list("unfinished")
        assert (await client.runs.join("unfinished", run["run_id"]))["log"] == RUN
        found = {each["metadata"]["title"]: each["status"] for each in await client.threads.search()}
        assert found == {"empty": "idle", "done": "idle", "paused": "interrupted", "unfinished": "idle"}
        with pytest.raises(NotFoundError):
            await client.threads.get("deleted")
        [run] = await client.runs.list("done")
        assert (await everything(client.runs.join_stream("done", run["run_id"])))[-1].data == {"log": RUN}
        assert await client.runs.wait("done", "steps", input={}, headers={"idempotency-key": "k"}) == {
            "log": RUN
        }
        assert (await client.runs.wait("paused", "approval", command={"resume": "yes"}))["log"] == ["yes"]
        assert (await client.store.get_item(["notes"], "k"))["value"] == {"n": 1}


def test_the_cache(old_file):
    assert SqliteCache(old_file).get([key := (("node",), "key")]) == {key: {"n": 2}}


def test_the_result_of_a_run_on_temporal(old_url):
    pytest.importorskip("temporalio")
    from aiograph.temporal import TemporalGraph

    graph = graphs.steps.copy({"checkpointer": open_saver(old_url)})
    assert TemporalGraph("steps", graph).join("job") == {"log": ["kept"]}
