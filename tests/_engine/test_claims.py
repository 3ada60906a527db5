import asyncio

import pytest

from aiograph.errors import ThreadBusyError
from aiograph.types import Command, interrupt
from tests.support import Counted, Gate, line, other_tasks, quiet, side_by_side, thread

T = thread()


async def test_concurrent_runs_on_one_thread_take_turns_in_order(saver):
    graph = line(("n", Counted("n"))).compile(saver)
    await asyncio.gather(*(graph.ainvoke({"log": [n]}, T) for n in range(50)))
    assert graph.get_state(T).values["log"] == [item for n in range(50) for item in (n, "n")]


async def test_a_busy_thread_can_refuse_or_time_out(saver):
    gate = Gate()
    graph = line(("gate", gate)).compile(saver)
    first = asyncio.create_task(graph.ainvoke({}, T))
    await gate.reached.wait()
    with pytest.raises(ThreadBusyError):
        await graph.ainvoke({}, T, on_busy="reject")
    with pytest.raises(ThreadBusyError):
        await graph.aupdate_state(T, {}, busy_timeout=0.01)
    with pytest.raises(ThreadBusyError, match="async call"):
        graph.invoke({}, T)
    gate.open.set()
    assert await first == {"log": ["gate"]}


@pytest.mark.parametrize("write", ["invoke", "update_state"])
def test_a_write_from_inside_the_threads_own_run_is_refused(saver, write):
    def node(state):
        assert graph.get_state(T).values == {"log": ["first"]}
        return graph.invoke({}, T) if write == "invoke" else graph.update_state(T, {})

    graph = line("first", ("node", node)).compile(saver)
    with pytest.raises(ThreadBusyError, match="inside the run"):
        graph.invoke({}, T)


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("how", ["await", "sync call", "child task", "after break"])
async def test_a_consumer_takes_over_from_its_own_stream(saver, how, durability):
    graph = line("a", "b").compile(saver)
    stream, chunks = graph.astream({}, T, durability=durability), []
    async for chunk in stream:
        chunks.append(chunk)
        if how == "after break":
            break
        if how == "sync call":
            graph.update_state(T, {"log": ["edit"]})
        else:
            edit = graph.aupdate_state(T, {"log": ["edit"]})
            await (edit if how == "await" else asyncio.create_task(edit))
    if how == "after break":
        await graph.aupdate_state(T, {"log": ["edit"]})
    assert chunks == [{"a": {"log": ["a"]}}]
    assert await graph.ainvoke(None, T) == {"log": ["a", "edit", "b"]}
    assert not other_tasks()


def test_a_sync_consumer_sees_its_steps_and_takes_over(saver):
    graph = line("a", "b").compile(saver)
    for _ in graph.stream({}, T):
        assert graph.get_state(T).values == {"log": ["a"]}
        graph.update_state(T, {"log": ["edit"]})
    assert graph.invoke(None, T) == {"log": ["a", "edit", "b"]}


async def test_answering_inside_the_loop_lets_a_sibling_finish(saver):
    sibling = Gate("sibling")

    async def ask(state):
        await sibling.reached.wait()
        return {"log": [interrupt("?")]}

    graph = side_by_side(("ask", ask), ("sibling", sibling)).compile(saver)
    async for chunk in graph.astream({}, T):
        assert "__interrupt__" in chunk
        asyncio.get_running_loop().call_soon(sibling.open.set)
        result = await graph.ainvoke(Command(resume="yes"), T)
    assert (result, sibling.calls) == ({"log": ["yes", "sibling"]}, 1)


async def test_the_thread_is_free_when_the_last_chunk_arrives(saver):
    graph = line("a").compile(saver)
    async for _ in graph.astream({}, T):
        assert saver.get_thread("1").status == "done"


async def test_somebody_elses_slow_stream_is_waited_for(saver):
    graph, read_on, reading = line("a", "b").compile(saver), asyncio.Event(), asyncio.Event()

    async def slow_consumer():
        async for _ in graph.astream({}, T):
            reading.set()
            await read_on.wait()

    consumer = asyncio.create_task(slow_consumer())
    await reading.wait()
    second = asyncio.create_task(graph.ainvoke({"log": ["second"]}, T))
    await quiet()
    read_on.set()
    await consumer
    assert await second == {"log": ["a", "b", "second", "a", "b"]}


def test_a_request_whose_result_was_pruned_says_so_and_does_not_run_again(saver):
    graph = line("a").compile(saver)
    graph.invoke({}, thread(), request_key="first")
    graph.invoke({}, thread())
    saver.prune(keep_last=1)
    with pytest.raises(ValueError, match="'first' has already run"):
        graph.invoke({}, thread(), request_key="first")
    with pytest.raises(TypeError, match="request_key must be a string"):
        graph.invoke({}, thread(), request_key=5)
    assert graph.get_state(thread()).values == {"log": ["a", "a"]}


def test_metadata_named_parents_leaves_the_thread_readable(saver):
    graph = line("a").compile(saver)
    graph.invoke({}, thread(metadata={"parents": 2, "team": "red"}))
    metadata = graph.get_state(thread()).metadata
    assert (metadata["parents"], metadata["team"]) == ({}, "red")
