import asyncio
import json
import operator
import subprocess
import sys
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest

from aiograph import START, Command, InMemorySaver, StateGraph, interrupt
from aiograph.errors import ThreadBusyError, UnknownInterruptError, UnstorableValueError
from tests.postgres_server import execute, free_port
from tests.temporal.running import thread, until
from tests.temporal_server import TemporalServer


class Log(TypedDict):
    log: Annotated[list, operator.add]


@dataclass
class User:
    name: str


class Declined(Exception):
    def __init__(self, card, *, code):
        super().__init__(f"Card {card} was declined")
        self.code = code


class Opaque(Exception):
    def __init__(self):
        self.thing = object()

    def __str__(self):
        return f"Held a {type(self.thing).__name__}"


def chain(*nodes, **schemas):
    return StateGraph(Log, **schemas).add_sequence(nodes).add_edge(START, nodes[0].__name__)


def first(state, writer):
    writer({"progress": (1, 2)})
    return {"log": ["first"]}


def ask(state):
    return {"log": [interrupt("One?"), interrupt("Two?")]}


class Gate:
    def __init__(self):
        self.reached, self.open, self.cancelled = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def wait(self, state):
        self.reached.set()
        try:
            await self.open.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return {"log": ["wait"]}


def jobs(cluster):
    return execute(cluster.url, "SELECT count(*) FROM aiograph_jobs")[0][0]


async def histories(cluster):
    from temporalio.client import Client

    client = await Client.connect(cluster.address)
    listed = [each async for each in client.list_workflows(f"TaskQueue = '{cluster.name}'")]
    return [await client.get_workflow_handle(each.id).fetch_history() for each in listed]


async def test_calls_give_what_the_graph_gives(cluster):
    def greet(state, runtime):
        return {"log": [runtime.context]}

    builder = chain(first, greet, context_schema=User)
    remote, local = await cluster.serve(builder), builder.compile(InMemorySaver())
    for options in (
        {},
        {"version": "v2"},
        {"stream_mode": ["custom", "updates", "values"], "subgraphs": True},
    ):
        calls = [
            g.ainvoke({"log": [1]}, thread(), context={"name": "Ann"}, **options) for g in (remote, local)
        ]
        ours, theirs = await asyncio.gather(*calls)
        assert ours == theirs
    assert (await remote.aget_state(thread())).values["log"] == [1, "first", User("Ann")] * 3
    assert await asyncio.to_thread(
        lambda: [*remote.stream({"log": []}, thread(2), stream_mode="custom")]
    ) == [{"progress": (1, 2)}]
    assert jobs(cluster) == 0


async def test_temporal_carries_no_state(cluster):
    remote = await cluster.serve(chain(first))
    big = "secret" * 1_000_000  # Temporal refuses a payload over 2 MB.
    assert await remote.ainvoke({"log": [big]}, thread()) == {"log": [big, "first"]}
    while not (found := await histories(cluster)):  # The listing lags.
        await asyncio.sleep(0.05)
    assert len(found[0].events) < 15 and len(json.dumps(found[0].to_json_dict())) < 15_000


async def test_a_paused_run_holds_no_worker(cluster):
    graph = chain(ask).compile(cluster.saver)
    await cluster.start(graph, max_runs=1)
    remote = cluster.client(graph)
    for name in "ab":
        assert (await remote.ainvoke({"log": []}, thread(name)))["__interrupt__"][0].value == "One?"
    await remote.ainvoke(Command(resume=1), thread("a"))
    assert await remote.ainvoke(Command(resume=2), thread("a")) == {"log": [1, 2]}


@pytest.mark.parametrize("kind", ["question", "breakpoint", "breakpoint, then question"])
async def test_a_stale_answer_does_not_approve_what_came_later(cluster, kind):
    def second(state):
        return {"log": ["second"]}

    if kind == "question":
        graph, answer = chain(ask).compile(cluster.saver), Command(resume="yes")
    elif kind == "breakpoint":
        graph, answer = chain(first, second).compile(cluster.saver, interrupt_before="*"), None
    else:
        graph, answer = chain(ask).compile(cluster.saver, interrupt_before="*"), Command(resume="yes")
    remote = cluster.client(graph)
    await graph.ainvoke({"log": []}, thread())
    clicks = [await remote.asubmit(answer, thread()) for _ in range(2)]
    await cluster.start(graph, max_runs=1)  # The second click reaches a worker after the next pause.
    results = await asyncio.gather(*map(remote.ajoin, clicks), return_exceptions=True)
    assert sorted(type(result).__name__ for result in results) == [UnknownInterruptError.__name__, "dict"]
    state = await remote.aget_state(thread())
    expected = {"question": ["Two?"], "breakpoint": [], "breakpoint, then question": ["One?"]}[kind]
    assert state.next and [question.value for question in state.interrupts] == expected


async def test_a_request_key_applies_an_input_once(cluster):
    remote = await cluster.serve(chain(first))
    calls = [remote.ainvoke({"log": [0]}, thread(), request_key="k") for _ in range(2)]
    assert await asyncio.gather(*calls) == [{"log": [0, "first"]}] * 2


async def test_a_failure_is_raised_as_itself_and_not_retried(cluster):
    from aiograph.temporal import RemoteError

    errors = [Declined(4242, code=51), FileNotFoundError(2, "No such file", "x.txt"), KeyError("k"), Opaque()]
    calls = []

    def pay(state):
        calls.append(state["log"][-1])
        raise errors[state["log"][-1]]

    remote = await cluster.serve(chain(pay))
    caught = [
        *await asyncio.gather(
            *(remote.ainvoke({"log": [n]}, thread(n)) for n in range(4)), return_exceptions=True
        )
    ]
    assert [(type(e), str(e)) for e in caught[:3]] == [(type(e), str(e)) for e in errors[:3]]
    assert caught[0].code == 51 and "In node 'pay'" in caught[0].__notes__[0]
    assert "raise errors[" in str(caught[0].__cause__)
    assert type(caught[3]) is RemoteError and str(caught[3]) == "Opaque: Held a object"
    assert sorted(calls) == [0, 1, 2, 3]
    chunks = []
    with pytest.raises(Declined):
        async for chunk in remote.astream(
            {"log": [0]}, thread(), stream_mode=["tasks", "debug", "checkpoints"]
        ):
            chunks.append(chunk)
    assert [data["error"].code for mode, data in chunks if mode == "tasks" and "error" in data] == [51]


@pytest.mark.parametrize("how", ["task", "acancel", "stream"])
async def test_cancelling_stops_the_node_and_leaves_the_thread_to_resume(cluster, how):
    from aiograph.temporal import RunCancelledError

    gate = Gate()
    remote = await cluster.serve(chain(first, gate.wait))
    if how == "stream":
        stream = remote.astream({"log": []}, thread())
        assert await anext(stream) == {"first": {"log": ["first"]}}
        await gate.reached.wait()
        await stream.aclose()
    else:
        call = asyncio.create_task(remote.ainvoke({"log": []}, thread()))
        await gate.reached.wait()
        with pytest.raises(ThreadBusyError):
            await remote.ainvoke({"log": []}, thread(), on_busy="reject")
        assert call.cancel() if how == "task" else await remote.acancel(thread()) == 1
        with pytest.raises(asyncio.CancelledError if how == "task" else RunCancelledError):
            await call
    assert gate.cancelled.is_set() and jobs(cluster) == 0
    gate.open.set()
    assert await remote.ainvoke(None, thread(), on_busy="reject") == {"log": ["first", "wait"]}


async def test_a_queued_run_is_cancelled_without_any_worker(cluster):
    from aiograph.temporal import RunCancelledError

    remote = cluster.client(chain(first).compile(cluster.saver))
    joining = asyncio.create_task(remote.ajoin(await remote.asubmit({"log": []}, thread())))
    assert [await remote.acancel(thread()) for _ in range(2)] == [1, 0]
    with pytest.raises(RunCancelledError):
        await joining


async def test_a_rewind_that_changes_workers_forks_once(cluster):
    gate = Gate()
    graph = chain(first, gate.wait).compile(cluster.saver)
    gate.open.set()
    await graph.ainvoke({"log": []}, thread())
    (past,) = [state async for state in graph.aget_state_history(thread()) if state.next == ("first",)]
    gate.open.clear(), gate.reached.clear()
    remote = cluster.client(graph)
    async with cluster.worker(graph):
        run_id = await remote.asubmit(None, past.config)
        await gate.reached.wait()
    gate.open.set()
    await cluster.start(graph)
    assert await remote.ajoin(run_id) == {"log": ["first", "wait"]}
    assert len([s async for s in graph.aget_state_history(thread(), filter={"source": "fork"})]) == 1


async def test_a_run_outlasts_a_restart_of_temporal(cluster):
    gate = Gate()
    graph = chain(first, gate.wait).compile(cluster.saver)
    with TemporalServer(on_disk=True) as server:
        cluster.address = server.address
        async with cluster.worker(graph):
            call = asyncio.create_task(cluster.client(graph).ainvoke({"log": []}, thread()))
            await gate.reached.wait()
            server.stop(crash=True)
            await asyncio.to_thread(server.start)
            gate.open.set()
            assert await call == {"log": ["first", "wait"]}


async def test_a_run_that_keeps_losing_its_worker_is_given_up(cluster):
    from aiograph.temporal import RemoteError

    graph = chain(first).compile(cluster.saver)
    remote = cluster.client(graph)
    run_id = await remote.asubmit({"log": []}, thread())
    execute(cluster.url, "UPDATE aiograph_jobs SET crashes = 4, held = true")
    await cluster.start(graph)
    with pytest.raises(RemoteError, match="5 workers died"):
        await remote.ajoin(run_id)


async def test_old_results_are_removed_and_waiting_runs_are_not(cluster):
    graph = chain(first).compile(cluster.saver)
    remote = cluster.client(graph)
    async with cluster.worker(graph):
        await remote.ajoin(old := await remote.asubmit({"log": []}, thread()))
    waiting = await remote.asubmit({"log": []}, thread())
    execute(cluster.url, "UPDATE aiograph_jobs SET touched_at = now() - interval '25 hours'")
    await cluster.start(graph)
    await until(lambda: jobs(cluster) == 1)
    assert await remote.ajoin(waiting) == {"log": ["first", "first"]}
    with pytest.raises(LookupError, match="kept for a day"):
        await remote.ajoin(old)


async def test_a_worker_on_another_database_says_so(cluster):
    from aiograph.checkpoint.postgres import PostgresSaver
    from aiograph.temporal import RemoteError
    from tests.postgres_server import shared_server

    with PostgresSaver(shared_server().new_database()) as other:
        async with cluster.worker(chain(first).compile(other)):
            with pytest.raises(RemoteError, match="not in its worker's database"):
                await cluster.client(chain(first).compile(cluster.saver)).ainvoke({"log": []}, thread())


async def test_bad_input_is_refused_before_anything_is_queued(cluster):
    from aiograph.temporal import TemporalGraph

    graph = chain(first).compile(cluster.saver)
    remote = cluster.client(graph)
    for error, text, config, options in [
        (ValueError, "thread_id", None, {}),
        (TypeError, "progress= is not supported", thread(), {"progress": True}),
        (TypeError, "durability", thread(), {"durabilty": "sync"}),
        (ValueError, "no stream mode", thread(), {"stream_mode": "value"}),
        (TypeError, "callbacks", {**thread(), "callbacks": [print]}, {}),
        (UnstorableValueError, "context", thread(), {"context": print}),
    ]:
        with pytest.raises(error, match=text):
            await remote.ainvoke({"log": []}, config, **options)
    with pytest.raises(ValueError, match="PostgresSaver"):
        cluster.client(chain(first).compile(InMemorySaver()))
    with pytest.raises(ValueError, match="task queue 'gpu'"):
        cluster.worker(graph, task_queues=["gpu"])
    with pytest.raises(ValueError, match="host:port"):
        TemporalGraph("g", graph, temporal="http://127.0.0.1")
    with pytest.raises(ConnectionError, match="start-dev"):
        await TemporalGraph("g", graph, temporal=f"127.0.0.1:{free_port()}").ainvoke({"log": []}, thread())


def test_the_embedded_default_imports_no_temporal():
    program = (
        "import sys; from aiograph import *\n"
        "graph = StateGraph(dict).add_node('a', lambda s: {'n': 1}, task_queue='q').add_edge(START, 'a')\n"
        "assert graph.compile().invoke({}) == {'n': 1}\n"
        "assert not [name for name in sys.modules if 'temporal' in name or 'psycopg' in name]"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
