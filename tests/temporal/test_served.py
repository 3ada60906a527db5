"""Replicas of the server that hand their background runs to workers."""

import asyncio
from contextlib import ExitStack

import pytest

from tests.postgres_server import free_port, shared_server
from tests.server.running import GRAPHS, Process, everything, new_thread
from tests.support import ROOT
from tests.temporal import graphs
from tests.temporal.graphs import arrivals
from tests.temporal.running import until
from tests.temporal_server import need_temporal, shared_temporal

TARGET = f"{graphs.__file__}:served"


@pytest.fixture
def url(monkeypatch):

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("DATABASE_URL", url := shared_server().new_database())
    return url


@pytest.fixture
def replica(url, tmp_path):
    with ExitStack() as exits:
        yield lambda address=None: exits.enter_context(
            Process(tmp_path, "--temporal", address or shared_temporal().address, targets=[TARGET])
        )


def start(server, thread, n, folder):
    input = {"n": n, "folder": str(folder), "log": [f"input {n}"]}
    return server.client().runs.create(thread, "served", input=input, stream_mode=["custom", "updates"])


async def test_a_background_run_outlasts_its_replica_and_its_workers(url, replica, spawn, tmp_path):
    first = spawn(url, TARGET)
    accepting, other = replica(), replica()
    client = other.client()
    thread = await new_thread(client)
    run, queued = [await start(accepting, thread, n, tmp_path) for n in (0, 1)]
    assert await until(lambda: arrivals(tmp_path, "one")) == {0: first.pid}
    accepting.kill()
    (tmp_path / "one").touch()
    assert await until(lambda: arrivals(tmp_path, "two")) == {0: first.pid}
    first.process.kill()
    second = spawn(url, TARGET, "--drain-seconds", "0")
    await until(lambda: arrivals(tmp_path, "two") == {0: second.pid})
    second.process.terminate()
    assert await asyncio.to_thread(second.process.wait) == 0
    third = spawn(url, TARGET)
    (tmp_path / "two").touch()
    log = ["input 0", "one after 1", "two after 2"]
    assert (await client.runs.join(thread, run["run_id"]))["log"] == log
    parts = await everything(client.runs.join_stream(thread, queued["run_id"], last_event_id="0"))
    assert [part.data for part in parts if part.event == "custom"] == ["waiting at one", "waiting at two"]
    assert (await client.threads.get(thread))["values"]["log"] == [
        *log,
        "input 1",
        "one after 4",
        "two after 5",
    ]
    assert arrivals(tmp_path, "two") == {0: third.pid, 1: third.pid}


async def test_any_replica_cancels_a_run_whether_or_not_a_worker_has_it(url, replica, spawn, tmp_path):
    connected, cut_off = replica(), replica(f"127.0.0.1:{free_port()}")

    async def cancel(accepting, cancelling, n, wait_for=lambda: True):
        client = cancelling.client()
        run = await start(accepting, thread := await new_thread(client), n, tmp_path)
        await until(wait_for)
        await client.runs.cancel(thread, run["run_id"], wait=True)
        assert (await client.runs.get(thread, run["run_id"]))["status"] == "interrupted"

    await asyncio.gather(cancel(connected, cut_off, 0), cancel(cut_off, connected, 1))
    worker = spawn(url, TARGET)
    await cancel(connected, cut_off, 2, lambda: arrivals(tmp_path, "one"))
    assert arrivals(tmp_path, "one") == {2: worker.pid}
    for gate in ("one", "two"):
        (tmp_path / gate).touch()
    await cut_off.client().runs.wait(None, "served", input={"n": 3, "folder": str(tmp_path), "log": []})
    assert arrivals(tmp_path, "one")[3] == cut_off.process.pid  # A run that is waited for stays.


async def test_a_node_on_a_task_queue_has_its_callers_part_of_the_store(url, spawn, tmp_path):
    target = f"{graphs.__file__}:recalling"
    spawn(url, target, "--db", url)
    flags = ["--db", url, "--temporal", shared_temporal().address, "--auth", f"{GRAPHS}:caller"]
    with Process(tmp_path, *flags, targets=[target]) as server:
        for user in ("ada", "bob"):
            async with server.client(**{"x-user": user}) as client:
                await client.store.put_item(["notes"], user, {})
                run = await client.runs.create(thread := await new_thread(client), "recalling", input={})
                assert await client.runs.join(thread, run["run_id"]) == {"log": [user]}


def test_it_needs_postgresql():
    from aiograph.server import Server

    need_temporal()
    with pytest.raises(ValueError, match="postgresql://"):
        Server({"g": graphs.unsaved}, db=":memory:", temporal="127.0.0.1:1")
