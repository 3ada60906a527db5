"""Worker processes that are stopped, killed and frozen."""

import asyncio
import signal
import subprocess
import sys
from collections import Counter

import pytest

from aiograph import Command, InMemorySaver
from tests.postgres_server import PostgresServer, execute, free_port, shared_server
from tests.support import ROOT, Gate, add, line, side_by_side
from tests.temporal import graphs
from tests.temporal.graphs import arrivals
from tests.temporal.running import thread, until
from tests.temporal_server import need_temporal, shared_temporal

RUNS = 200


def client_of(name, url, monkeypatch):
    from aiograph.temporal import TemporalGraph

    monkeypatch.setenv("DATABASE_URL", url)
    return TemporalGraph(name, getattr(graphs, name)(), temporal=shared_temporal().address)


async def conversation(graph, n, folder):
    result = await graph.ainvoke({"n": n, "folder": str(folder), "log": [f"input {n}"]}, thread(n))
    return await graph.ainvoke(Command(resume=-n), thread(n)) if "__interrupt__" in result else result


@pytest.mark.timeout(300)
async def test_200_runs_outlast_killed_and_frozen_workers_and_a_database_crash(spawn, tmp_path, monkeypatch):
    with PostgresServer() as database:
        url = database.new_database()
        workers = {}

        async def add_worker():
            worker = await spawn(url, "tests.temporal.graphs:ordeal", "--max-runs", str(RUNS)).ready()
            workers[worker.pid] = worker.process

        async def all_at(gate, but=None):
            """The busiest worker, once every run stands at `gate`, and none of them on the worker `but`."""

            def there():
                assert not runs.done(), runs.result()
                found = arrivals(tmp_path, gate)
                return len(found) == RUNS and but not in found.values() and found

            return Counter((await until(there)).values()).most_common(1)[0][0]

        await asyncio.gather(*(add_worker() for _ in range(3)))
        remote = client_of("ordeal", url, monkeypatch)
        runs = asyncio.gather(*(conversation(remote, n, tmp_path) for n in range(RUNS)))

        workers[killed := await all_at("one")].kill()
        await add_worker()
        await all_at("one", but=killed)
        (tmp_path / "one").touch()

        workers[frozen := await all_at("two")].send_signal(signal.SIGSTOP)
        await all_at("two", but=frozen)  # Its leases have run out.
        (tmp_path / "two").touch()
        workers[frozen].send_signal(signal.SIGCONT)  # It finds the gate open, and tries to write.

        busiest = await all_at("three")
        (tmp_path / "three").touch()
        await until(lambda: execute(url, "SELECT 1 FROM aiograph_threads WHERE status = 'done'"))
        workers[busiest].kill()
        await asyncio.gather(asyncio.to_thread(database.restart, crash=True), add_worker())

        local = graphs.ordeal_builder(None).compile(InMemorySaver())
        results = await runs
        assert results == [await conversation(local, n, tmp_path) for n in range(RUNS)]
        assert results == [(await remote.aget_state(thread(n))).values for n in range(RUNS)]


async def test_sigterm_lets_the_step_end_and_passes_the_run_on(spawn, tmp_path, monkeypatch):
    url = shared_server().new_database()
    old = await spawn(url, "tests.temporal.graphs:draining").ready()
    remote = client_of("draining", url, monkeypatch)
    stream = remote.astream({"n": 0, "folder": str(tmp_path), "log": []}, thread(), stream_mode="custom")
    assert await anext(stream) == "waiting at one"
    old.process.terminate()
    new = await spawn(url, "tests.temporal.graphs:draining").ready()
    (tmp_path / "one").touch()
    assert await anext(stream) == "waiting at two"
    assert await asyncio.to_thread(old.process.wait) == 0
    (tmp_path / "two").touch()
    assert [chunk async for chunk in stream] == []
    assert [arrivals(tmp_path, gate) for gate in ("one", "two")] == [{0: old.pid}, {0: new.pid}]


async def test_a_batch_outlasts_its_worker(spawn, tmp_path, monkeypatch):
    url = shared_server().new_database()
    home, stage = await asyncio.gather(
        *(spawn(url, "tests.temporal.graphs:staged", "--task-queue", q).ready() for q in ("staged", "stage"))
    )
    remote = client_of("staged", url, monkeypatch)
    run_id = await remote.asubmit({"n": 0, "folder": str(tmp_path), "log": []}, thread())
    assert await until(lambda: arrivals(tmp_path, "one")) == {0: stage.pid}
    stage.process.kill()
    spare = spawn(url, "tests.temporal.graphs:staged", "--task-queue", "stage")
    for gate in ("one", "two"):
        (tmp_path / gate).touch()
    assert (await remote.ajoin(run_id))["log"] == ["one after 0", "two after 1"]
    assert [arrivals(tmp_path, gate) for gate in ("one", "two")] == [{0: spare.pid}, {0: home.pid}]


def test_a_worker_that_temporal_refuses_exits(spawn, tmp_path, monkeypatch):
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "absent")
    assert spawn(shared_server().new_database(), "tests.temporal.graphs:draining").process.wait(60) == 1
    assert "Check its namespace" in (tmp_path / "workers.log").read_text()


@pytest.mark.parametrize(
    ("flags", "code", "text"),
    [
        ([], 2, "--db URL"),
        (["--db", "threads.db"], 2, "postgresql:// URL"),
        (["--db", "URL", "--task-queue", "unsave"], 2, "'unsaved'"),
        (["--db", "URL"], 1, "Cannot connect to Temporal"),
    ],
)
def test_the_command_explains_what_is_wrong(flags, code, text):
    need_temporal()
    flags = [shared_server().url() if flag == "URL" else flag for flag in flags]
    command = ["worker", "tests.temporal.graphs:unsaved", "--temporal", f"127.0.0.1:{free_port()}", *flags]
    done = subprocess.run(
        [sys.executable, "-m", "aiograph", *command], cwd=ROOT, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, text in done.stderr, "Traceback" in done.stderr) == (code, True, False), (
        done.stderr
    )


async def test_a_run_finishes_after_two_changes_of_worker_during_one_long_step(cluster):
    gate = Gate()
    builder = add(side_by_side("quick", ("slow", gate)), ["pay"]).add_edge(["quick", "slow"], "pay")
    remote = cluster.client(graph := builder.compile(cluster.saver))
    run = await remote.asubmit({"log": ["in"]}, thread())
    for _ in range(2):
        async with cluster.worker(graph):
            await gate.reached.wait()
        gate.reached.clear()
    gate.open.set()
    await cluster.start(graph)
    assert (await remote.ajoin(run))["log"] == ["in", "quick", "gate", "pay"]


async def test_a_run_goes_on_after_a_change_of_worker_and_a_reset_of_its_workflow(cluster):
    gate = Gate()
    remote = cluster.client(graph := line("a", ("gate", gate)).compile(cluster.saver))
    run = await remote.asubmit({"log": []}, thread())
    joined = asyncio.ensure_future(remote.ajoin(run))
    for _ in range(2):
        async with cluster.worker(graph):
            await gate.reached.wait()
        gate.reached.clear()
    reset = [
        "workflow",
        "reset",
        "-w",
        f"aiograph-{run}",
        "--type",
        "FirstWorkflowTask",
        "--reason",
        "a test",
    ]
    command = await asyncio.create_subprocess_exec("temporal", *reset, "--address", cluster.address)
    assert await command.wait() == 0
    gate.open.set()
    await cluster.start(graph)
    assert await joined == {"log": ["a", "gate"]}


async def test_a_worker_whose_calls_to_temporal_hang_lets_go_of_a_cancelled_run(cluster):
    from temporalio.client import Client, Interceptor, OutboundInterceptor

    from aiograph.temporal import Worker

    jammed = Gate()

    class Jam(Interceptor):
        def intercept_client(self, next):
            return Unanswered(next)

    class Unanswered(OutboundInterceptor):
        async def start_workflow(self, input):
            await jammed(input)

        terminate_workflow = start_workflow

    builder = add(line("a"), ["far"], task_queue=f"far-{cluster.name}").add_edge("a", "far")
    remote = cluster.client(graph := builder.compile(cluster.saver, busy_timeout=20))
    client = await Client.connect(cluster.address, interceptors=[Jam()])
    async with Worker({cluster.name: graph}, temporal=client, drain_seconds=0):
        try:
            await remote.asubmit({"log": []}, thread())
            await jammed.reached.wait()
            assert await remote.acancel(thread()) == 1
            assert await graph.ainvoke(None, thread()) == {"log": ["a", "far"]}
        finally:
            jammed.open.set()
