"""Restarts, kills, and several processes on one database."""

import asyncio
import os
import signal
from contextlib import suppress

import httpx
import pytest
from langgraph_sdk.errors import ConflictError

from aiograph.checkpoint.sqlite import SqliteSaver
from tests.postgres_server import PostgresServer
from tests.server import graphs
from tests.server.running import Process, everything, held_run, new_thread, until

RUN = ["first", "wait", "last"]


async def test_accepted_runs_survive_a_kill(tmp_path, db):
    with Process(tmp_path, "--db", db) as server:
        async with server.client() as client:
            thread = await new_thread(client)
            run, gate = await held_run(server, client, thread, ["a"], durability="sync")
            queued = await client.runs.create(thread, "steps", input={"log": ["b"]})
            server.kill()
            gate.touch()
            server.start()
            assert (await client.runs.join(thread, queued["run_id"]))["log"] == ["a", *RUN, "b", *RUN]
            assert server.calls == RUN * 2
            parts = await everything(client.runs.join_stream(thread, run, last_event_id="3"))
            assert (parts[0].event, parts[-1].data) == ("gap", {"last": {"log": ["last"]}})


async def test_sigterm_drains_at_the_barrier_and_the_client_carries_on_by_itself(tmp_path, db):
    with Process(tmp_path, "--db", db) as server:
        async with server.client() as client:
            thread, gate = await new_thread(client), server.gate()
            stream = client.runs.stream(
                thread, "steps", input={"gate": str(gate)}, stream_mode=["custom", "values"]
            )
            parts = await until(stream, "waiting")
            server.process.terminate()
            parts += await until(stream, "draining")
            gate.touch()
            server.wait()
            assert (server.process.returncode, server.calls) == (0, ["first", "wait"])
            server.start()
            parts += await everything(stream)
    assert [part.data["log"] for part in parts if part.event == "values"] == [RUN[:n] for n in range(4)]
    assert [part.id for part in parts] == [str(number + 1) for number in range(len(parts))]
    assert server.calls == RUN
    assert "ERROR" not in server.log


async def test_a_step_that_outlasts_the_drain_runs_again(tmp_path):
    with Process(tmp_path, "--limits", "drain_seconds=0.05") as server:
        async with server.client() as client:
            thread = await new_thread(client)
            run, gate = await held_run(server, client, thread)
            server.process.terminate()
            server.wait()
            gate.touch()
            server.start()
            assert (await client.runs.join(thread, run))["log"] == server.calls == RUN
            assert "gap" in [part.event for part in await everything(client.runs.join_stream(thread, run))]


async def test_a_run_that_kills_its_process_is_given_up(tmp_path):
    with Process(tmp_path, targets=[f"{graphs.__file__}:deadly"]) as server:
        async with server.client() as client:
            thread = await new_thread(client)
            with suppress(httpx.TransportError):
                await client.runs.create(thread, "deadly", input={})
            for _ in range(3):
                server.wait()
                server.start()
            [run] = await client.runs.list(thread)
            assert "died 3 times" in (await client.runs.join(thread, run["run_id"]))["__error__"]["message"]


async def test_a_run_whose_graph_is_gone_can_be_cancelled(tmp_path):
    with Process(tmp_path) as server:
        async with server.client() as client:
            thread = await new_thread(client)
            run, _ = await held_run(server, client, thread)
            server.kill()
    with Process(tmp_path, targets=[f"{graphs.__file__}:typed"]) as server:
        async with server.client() as client:
            assert (await client.threads.get(thread))["status"] == "busy"
            await client.runs.cancel(thread, run, wait=True)
            assert (await client.runs.get(thread, run))["status"] == "interrupted"
            assert (await client.threads.get(thread))["status"] == "error"  # The saver has it as orphaned.


async def test_a_fork_that_is_killed_forks_once(tmp_path):
    with Process(tmp_path) as server:
        async with server.client() as client:
            thread, gate = await new_thread(client), server.gate()
            await client.runs.wait(thread, "steps", input={"gate": str(gate)}, interrupt_before=["wait"])
            [_, start, _] = await client.threads.get_history(thread)
            stream = client.runs.stream(
                thread, "steps", checkpoint=start["checkpoint"], stream_mode="custom", durability="sync"
            )
            run = (await until(stream, "waiting"))[0].data["run_id"]
            await stream.aclose()
            server.kill()
            gate.touch()
            server.start()
            assert (await client.runs.join(thread, run))["log"] == RUN
            assert server.calls == ["first", *RUN]


async def test_two_processes_are_one_server(tmp_path, db):
    with Process(tmp_path, "--db", db) as one, Process(tmp_path, "--db", db) as two:
        async with one.client() as here, two.client() as there:
            thread = await new_thread(there)
            run, gate = await held_run(one, here, thread, ["a"], input={"count": 3})
            with pytest.raises(ConflictError):
                await there.runs.create(thread, "steps", input={}, multitask_strategy="reject")
            queued = await there.runs.create(thread, "steps", input={"log": ["b"]})
            stream = there.runs.join_stream(thread, run)
            parts = await until(stream, "waiting")
            gate.touch()
            assert parts + await everything(stream) == await everything(here.runs.join_stream(thread, run))
            assert (await here.runs.join(thread, queued["run_id"]))["log"] == ["a", *RUN, "b", *RUN]

            run, _ = await held_run(one, here, thread)
            await there.runs.cancel(thread, run, wait=True)
            assert (await here.runs.get(thread, run))["status"] == "interrupted"

            thread = await new_thread(here)
            run, gate = await held_run(one, here, thread, durability="sync")
            joined = asyncio.ensure_future(there.runs.join(thread, run))
            one.kill()
            gate.touch()
            assert (await joined)["log"] == RUN


async def test_workers_take_over_from_each_other(tmp_path):
    with Process(tmp_path, "--workers", "2") as server:
        async with server.client() as client:
            thread, gate = await new_thread(client), server.gate()
            stream = client.runs.stream(
                thread, "steps", input={"gate": str(gate)}, stream_mode=["custom", "values"]
            )
            pid = (await until(stream, "waiting"))[-1].data["waiting"]
            assert pid != server.process.pid
            os.kill(pid, signal.SIGKILL)
            gate.touch()
            assert (await everything(stream))[-1].data["log"] == RUN


async def test_threads_that_a_program_stored_are_served(tmp_path):
    with SqliteSaver(tmp_path / "aiograph.db") as saver:
        for name in ("one", "two"):
            await graphs.approval.copy({"checkpointer": saver}).ainvoke({}, {"thread_id": name})
    with Process(tmp_path, targets=[f"{graphs.__file__}:approval"]) as server:
        async with server.client() as client:
            assert (await client.runs.wait("one", "approval", command={"resume": "yes"}))["log"] == ["yes"]
            assert [each["thread_id"] for each in await client.threads.search(status="interrupted")] == [
                "two",
                "one",
            ]


async def test_runs_and_streams_outlast_a_restart_of_the_database(tmp_path):
    with PostgresServer() as postgres, Process(tmp_path, "--db", postgres.new_database()) as server:
        async with server.client() as client, server.http() as http:
            thread, gate = await new_thread(client), server.gate()
            stream = client.runs.stream(
                thread, "steps", input={"gate": str(gate)}, stream_mode=["custom", "updates"]
            )
            await until(stream, "waiting")
            queued = await client.runs.create(thread, "steps", input={"log": ["b"]})
            await asyncio.to_thread(postgres.stop, crash=True)
            gate.touch()
            health = await http.get("/ok")
            assert (health.status_code, health.json()["detail"]) == (503, "The database does not answer.")
            await asyncio.to_thread(postgres.start)
            assert (await everything(stream))[-1].data == {"last": {"log": ["last"]}}
            assert (await client.runs.join(thread, queued["run_id"]))["log"] == [*RUN, "b", *RUN]
            assert server.calls == RUN * 2
            assert (await http.get("/ok")).status_code == 200
