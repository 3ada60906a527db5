"""The server beside programs that use its saver directly."""

import asyncio
import sqlite3
from contextlib import closing

import httpx
import pytest

from aiograph.checkpoint import InMemorySaver, open_saver
from aiograph.server import Limits
from aiograph.types import Command
from tests.postgres_server import execute, shared_server
from tests.server import graphs
from tests.server.running import in_process, new_thread
from tests.support import Gate, add, line, side_by_side, thread


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def saver(request, tmp_path):
    where = shared_server().new_database() if request.param == "postgres" else tmp_path / "db"
    with InMemorySaver() if request.param == "memory" else open_saver(where) as opened:
        yield opened


async def test_a_threads_status_follows_runs_outside_the_server(saver):
    async def status():
        shown = (await client.threads.get("t"))["status"]
        assert [each["status"] for each in await client.threads.search(status=shown)] == [shown]
        assert await client.threads.count(status=shown) == 1
        return shown

    local, gate = graphs.approval.copy({"checkpointer": saver}), Gate()
    async with in_process({"graph": graphs.approval}, saver) as client:
        await client.runs.wait("t", "graph", input={}, if_not_exists="create")
        assert await status() == "interrupted"
        for answer in "ab":
            await local.ainvoke(Command(resume=answer), thread("t"))
        assert await status() == "idle"
        run = asyncio.ensure_future(line(("ask", gate)).compile(saver).ainvoke({}, thread("t")))
        await gate.reached.wait()
        assert await status() == "busy"
        run.cancel()
        await asyncio.wait([run])
        assert await status() == "idle"
        with pytest.raises(ConnectionError):
            await line(("ask", graphs.fail)).compile(saver).ainvoke(None, thread("t"))
        assert await status() == "error"


@pytest.mark.parametrize("made_again", [False, True])
@pytest.mark.parametrize(
    "ask",
    [
        lambda client, run: client.threads.get("t"),
        lambda client, run: client.runs.join("t", run),
        lambda client, run: anext(client.runs.join_stream("t", run)),
        lambda client, run: client.runs.wait("t", "graph", input={}),
        lambda client, run: client.http.get("/inspector/data/thread", params={"thread": "t"}),
    ],
)
async def test_a_thread_that_is_deleted_through_the_saver_is_gone(saver, ask, made_again):
    graph = line("a").compile(saver)
    async with in_process({"graph": graph}, saver, auth=lambda _: "ann") as client:
        empty = await new_thread(client)
        await client.runs.wait("t", "graph", input={"log": ["Ann's"]}, if_not_exists="create")
        [run] = await saver.alist_runs("t")
        await saver.adelete_thread("t")
        if made_again:
            await graph.ainvoke({"log": ["somebody else's"]}, thread("t"))
        with pytest.raises(httpx.HTTPStatusError) as refusal:
            await ask(client, run.run_id)
        assert refusal.value.response.status_code == 404
        assert [each["thread_id"] for each in await client.threads.search()] == [empty]


async def test_an_idempotency_key_never_gives_another_requests_result(saver):
    def send(thread_id, text, key):
        return client.runs.wait(thread_id, "graph", input={"log": [text]}, headers={"idempotency-key": key})

    graph = line("a").compile(saver)
    async with in_process({"graph": graph}, saver) as client:
        await send(original := await new_thread(client), "old", "k")
        copy = (await client.threads.copy(original))["thread_id"]
        assert (await send(copy, "new", "k"))["log"] == ["old", "a", "new", "a"]
        await graph.ainvoke({}, thread(original), request_key="the program's")
        await client.runs.delete(original, (await client.runs.list(original))[0]["run_id"])
        for key in ("k", "the program's"):
            with pytest.raises(httpx.HTTPStatusError, match="422"):
                await send(original, "new", key)


@pytest.mark.parametrize("saver", ["sqlite", "postgres"], indirect=True)
async def test_a_run_finishes_after_two_restarts_during_one_long_step(saver):
    gate = Gate()
    builder = add(side_by_side("quick", ("slow", gate)), ["pay"]).add_edge(["quick", "slow"], "pay")
    for start in range(3):
        async with in_process({"graph": builder}, saver, limits=Limits(drain_seconds=0.01)) as client:
            if not start:
                run = await client.runs.create("t", "graph", input={"log": ["in"]}, if_not_exists="create")
            await gate.reached.wait()
            gate.reached.clear()
            if start == 2:
                gate.open.set()
                assert (await client.runs.join("t", run["run_id"]))["log"] == ["in", "quick", "gate", "pay"]
                assert (await client.runs.get("t", run["run_id"]))["status"] == "success"


async def test_a_damaged_thread_can_be_deleted_and_spoils_no_other_request(tmp_path):
    async with in_process({"graph": line("a")}, path := tmp_path / "db", auth=lambda _: "ann") as client:
        for name in ("damaged", "whole"):
            await client.runs.wait(name, "graph", input={}, if_not_exists="create")
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("UPDATE aiograph_threads SET body = x'00' WHERE thread_id = 'damaged'")
        found = await client.threads.search(select=["thread_id", "status"])
        assert {each["thread_id"]: each["status"] for each in found} == {"damaged": "error", "whole": "idle"}
        await client.threads.delete("damaged")
        assert await client.threads.count() == 1


@pytest.mark.parametrize("saver", [InMemorySaver, lambda: open_saver(":memory:")], ids=["dicts", "sqlite"])
async def test_a_thread_that_only_the_server_has_is_deleted_through_a_saver_in_memory(saver):
    saver = saver()
    async with in_process({"typed": graphs.typed}, saver) as client:
        deleted, blocking, pruned, kept = [await new_thread(client) for _ in range(4)]
        await saver.adelete_thread(deleted)
        await asyncio.to_thread(saver.delete_thread, blocking)
        await saver.aprune([pruned], strategy="delete")
        assert [each["thread_id"] for each in await client.threads.search()] == [kept]
    await saver.adelete_thread(kept)


async def test_a_thread_that_only_the_server_has_is_deleted_through_the_saver(db):
    async with in_process({"typed": graphs.typed}, db) as client, open_saver(db) as saver:
        deleted, pruned, kept = [await new_thread(client, metadata={"n": n}) for n in range(3)]
        await saver.adelete_thread(deleted)
        await saver.aprune([pruned], strategy="delete")
        assert [each["thread_id"] for each in await client.threads.search()] == [kept]


async def test_a_restore_from_before_the_servers_tables_makes_them_again(db):
    async with in_process({"typed": graphs.typed}, db) as client:
        await client.runs.wait(old := await new_thread(client), "typed", input={"amount": 1})
        names = ("threads", "runs", "events", "workers", "turns", "assistants", "version")
        script = "".join(f"DROP TABLE aiograph_server_{name};" for name in names)
        if db.startswith("postgres"):
            execute(db, script)
        else:
            with closing(sqlite3.connect(db)) as file:
                file.executescript(f"BEGIN IMMEDIATE; {script} COMMIT;")
        assert (await client.threads.get(old))["values"] == {"amount": 2}
        assert await client.runs.wait(old, "typed", input={"amount": 3}) == {"amount": 6}
