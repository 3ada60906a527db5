import asyncio
from datetime import timedelta

from aiograph import pause_for, wait_for_event
from aiograph.testing import Clock
from tests.support import line, thread


def waiting(ended, seconds):
    def wait(state, runtime):
        pause_for(seconds)
        return {"log": [wait_for_event("paid"), runtime.context]}

    async def end(state):
        ended.put_nowait(state["log"])

    return line(("wait", wait), ("end", end))


async def test_workers_continue_a_thread_once_with_the_context_of_its_call(cluster):
    ended = asyncio.Queue()
    graph = waiting(ended, timedelta(days=3)).compile(cluster.saver)
    client = cluster.client(graph)
    async with cluster.worker(graph):
        (pause,) = (await client.ainvoke({}, thread(), context="ann"))["__interrupt__"]
    await graph.ainvoke({}, thread("local"))
    for name in ("1", "local"):
        await client.asend_event(thread(name), "paid", 40)
    for _ in range(2):
        await cluster.start(graph)
    with Clock() as clock:
        clock.advance(timedelta(days=3))
        assert await ended.get() == [40, "ann"]
        assert (await client.ainvoke(None, thread()))["log"] == [40, "ann"]  # It waits its turn.
        assert ended.empty()
        assert [*await graph.aresume_due()] == ["local"]
    assert pause.kind == "pause"


async def test_a_deadline_is_a_timer_in_temporal(cluster, monkeypatch):
    monkeypatch.setattr("aiograph._due.POLL_SECONDS", 3600)
    ended = asyncio.Queue()
    client = await cluster.serve(waiting(ended, 1.5))
    await client.asend_event(thread(), "paid", 40)
    await client.ainvoke({}, thread())
    assert await ended.get() == [40, None]
