"""A database with every kind of table that format 1 has. The files in `formats/` are never made again."""

import shutil

import pytest
from starlette.testclient import TestClient

from aiograph import Command, Limit, interrupt
from aiograph.cache.sqlite import SqliteCache
from aiograph.checkpoint import open_saver
from aiograph.server import Server
from tests.checkpoint.test_format import FORMATS
from tests.postgres_server import execute
from tests.support import line, thread
from tests.temporal_server import shared_temporal

THREAD = "00000000-0000-4000-8000-000000000001"
FIRST = {"json": {"assistant_id": "ask", "input": {"log": ["in"]}}, "headers": {"Idempotency-Key": "first"}}
KEY = ("nodes", "costly"), "input"


def asking():
    return line("a", ("ask", lambda _: {"log": [interrupt("colour?")]}))


def serving(where):
    return TestClient(Server({"ask": asking()}, db=where), base_url="http://localhost")


def limited(url):
    return line("a", limit=Limit(rate=100, per=1, name="api", db=url)).compile()


async def on_temporal(url, input):
    from aiograph.temporal import TemporalGraph, Worker

    address = shared_temporal().address
    with open_saver(url) as saver:
        graph = asking().compile(saver)
        async with Worker({"kept": graph}, temporal=address, drain_seconds=0):
            return await TemporalGraph("kept", graph, temporal=address).ainvoke(input, thread("remote"))


async def fill(where):
    """What the stored databases hold."""
    with serving(where) as http:
        http.post("/threads", json={"thread_id": THREAD, "metadata": {"team": "red"}}).raise_for_status()
        http.post(f"/threads/{THREAD}/runs/wait", **FIRST).raise_for_status()
        http.put("/store/items", json={"namespace": ["ann"], "key": "likes", "value": {"tea": 1}})
    if "://" in where:
        limited(where).invoke({})
        await on_temporal(where, {"log": ["far"]})
    else:
        SqliteCache(path=where).set({KEY: ({"kept": (1, 2)}, None)})


def restored(where):
    if "://" in where:
        execute(where, (FORMATS / "1-whole.sql").read_text())
    else:
        shutil.copy(FORMATS / "1-whole.sqlite", where)
    return where


def test_the_servers_threads_runs_and_store(where):
    with serving(restored(where)) as http:
        (found,) = http.post("/threads/search", json={"metadata": {"team": "red"}}).json()
        assert (found["thread_id"], found["status"]) == (THREAD, "interrupted")
        assert http.post(f"/threads/{THREAD}/runs/wait", **FIRST).json()["log"] == ["in", "a"]
        assert len(http.get(f"/threads/{THREAD}/runs").json()) == 1
        answer = {"assistant_id": "ask", "command": {"resume": "red"}}
        assert http.post(f"/threads/{THREAD}/runs/wait", json=answer).json() == {"log": ["in", "a", "red"]}
        assert http.get("/store/items?namespace=ann&key=likes").json()["value"] == {"tea": 1}


def test_the_cache(path):
    assert SqliteCache(path=restored(path)).get([KEY]) == {KEY: {"kept": (1, 2)}}


@pytest.mark.timeout(180)
async def test_a_shared_limit_and_a_thread_on_temporal(url):
    assert await limited(restored(url)).ainvoke({}) == {"log": ["a"]}
    assert await on_temporal(url, Command(resume="red")) == {"log": ["far", "a", "red"]}
