"""Coroutines inside one node reach their calls in another order on resume."""

import asyncio
import uuid

import pytest

from aiograph import Command, interrupt
from aiograph.func import task
from tests.support import line, quiet, thread

T = thread()
SUBGRAPH = line(("ask", lambda state: {"log": [f"{state['value']}: {interrupt(state['value'])}"]})).compile()


async def in_a_subgraph(item):
    return (await SUBGRAPH.ainvoke({"value": item}))["log"][0]


async def in_a_stream(item):
    return [chunk async for chunk in SUBGRAPH.astream({"value": item}, stream_mode="values")][-1]["log"][0]


async def directly(item):
    return f"{item}: {interrupt(item)}"


async def with_gather(coroutines):
    results = await asyncio.gather(*coroutines, return_exceptions=True)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


async def with_a_group(coroutines):
    try:
        async with asyncio.TaskGroup() as group:
            handles = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [handle.result() for handle in handles]


async def answer_all(graph, after_each=lambda: None):
    result = await graph.ainvoke({}, T)
    for _ in range(4):
        after_each()
        if questions := result.get("__interrupt__"):
            result = await graph.ainvoke(Command(resume={q.id: f"ok {q.value}" for q in questions}), T)
    return result


@pytest.mark.parametrize("together", [with_gather, with_a_group])
@pytest.mark.parametrize("ask", [in_a_subgraph, in_a_stream, directly, task(directly)])
async def test_each_gets_its_own_answer(saver, ask, together):
    turns = [0, 30]

    async def one(item, wait):
        await quiet(wait)
        return await ask(item)

    async def node(state):
        return {"log": await together(map(one, ("tea", "car"), turns))}

    result = await answer_all(line(("node", node)).compile(saver), turns.reverse)
    assert result == {"log": ["tea: ok tea", "car: ok car"]}


async def test_calls_that_start_in_order_may_have_fresh_inputs(saver):
    async def node(state):
        inputs = [{"value": item, "log": [uuid.uuid4()]} for item in ("tea", "car")]
        return {"log": [result["log"][1] for result in await with_gather(map(SUBGRAPH.ainvoke, inputs))]}

    assert await answer_all(line(("node", node)).compile(saver)) == {"log": ["tea: ok tea", "car: ok car"]}
