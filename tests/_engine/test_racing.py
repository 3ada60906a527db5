"""Coroutines inside one node reach their calls in another order on resume."""

import asyncio
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool

from aiograph import Command, MessagesState, RetryPolicy, interrupt
from aiograph.func import task
from aiograph.prebuilt import ToolNode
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


@pytest.mark.parametrize("ask", [in_a_subgraph, directly, task(directly)])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda work: asyncio.wait_for(work, 60),
        asyncio.shield,
        asyncio.create_task,
    ],
)
async def test_however_the_coroutines_are_started(saver, wrap, ask):
    turns = [0, 30]

    async def one(item, wait):
        await quiet(wait)
        return await ask(item)

    async def node(state):
        return {
            "log": await with_gather([wrap(one(*pair)) for pair in zip(("tea", "car"), turns, strict=True)])
        }

    result = await answer_all(line(("node", node)).compile(saver), turns.reverse)
    assert result == {"log": ["tea: ok tea", "car: ok car"]}


async def test_a_subgraph_that_a_racing_coroutine_moves_to_a_task_of_its_own(saver):
    turns = [0, 30]

    async def one(item, wait):
        await quiet(wait)
        return (await asyncio.create_task(SUBGRAPH.ainvoke({"value": item})))["log"][0]

    async def node(state):
        return {"log": await with_gather(map(one, ("tea", "car"), turns))}

    result = await answer_all(line(("node", node)).compile(saver), turns.reverse)
    assert result == {"log": ["tea: ok tea", "car: ok car"]}


async def test_approving_one_refund_does_not_pay_another(saver):
    waits, paid = {"Ann": 0, "Bob": 40}, []

    @tool
    async def refund(who: str) -> str:
        """Refund a customer."""
        await quiet(waits[who])
        if interrupt(f"Refund {who}?"):
            paid.append(who)
        return who

    async def node(state):
        return {"log": await asyncio.gather(*(refund.ainvoke({"who": who}) for who in waits))}

    graph = line(("node", node)).compile(saver)
    (ann,) = (await graph.ainvoke({}, T))["__interrupt__"]
    waits.update(Ann=40, Bob=0)
    result = await graph.ainvoke(Command(resume={ann.id: True}), T)
    assert (ann.value, [question.value for question in result["__interrupt__"]]) == (
        "Refund Ann?",
        ["Refund Bob?"],
    )
    assert await graph.ainvoke(Command(resume=False), T) == {"log": ["Ann", "Bob"]}
    await quiet(200)
    assert set(paid) == {"Ann"}


def test_threads_of_the_nodes_own_race_too(saver):
    order = ["tea", "car"]

    def node(state):
        with ThreadPoolExecutor(1) as pool:
            futures = {item: pool.submit(copy_context().run, interrupt, item) for item in order}
        return {"log": [f"{item}: {futures[item].result()}" for item in ("tea", "car")]}

    graph = line(("node", node)).compile(saver)
    result = graph.invoke({}, T)
    while "__interrupt__" in result:
        order.reverse()
        result = graph.invoke(Command(resume=f"ok {result['__interrupt__'][0].value}"), T)
    assert result == {"log": ["tea: ok tea", "car: ok car"]}


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Eager tasks came with Python 3.12.")
async def test_chains_of_tasks_under_an_eager_factory(saver):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    made = []

    @task
    async def work(name):
        await quiet(3)
        made.append(name)

    async def chain(name):
        await work(f"{name}1")
        await work(f"{name}2")

    async def node(state):
        await asyncio.gather(chain("a"), chain("b"))
        return {"log": [interrupt("?")]}

    assert await answer_all(line(("node", node)).compile(saver)) == {"log": ["ok ?"]}
    assert sorted(made) == ["a1", "a2", "b1", "b2"]


async def test_what_a_failed_attempt_left_running_makes_no_call():
    paid, go, attempts = [], asyncio.Event(), []
    pay = task(paid.append)

    async def payer():
        await go.wait()
        await pay("Ann")

    async def flaky():
        attempts.append(1)
        if len(attempts) == 1:
            raise ConnectionError
        go.set()

    async def node(state):
        await asyncio.gather(payer(), flaky())

    await line(("n", node), retry_policy=RetryPolicy(initial_interval=0, jitter=False)).compile().ainvoke({})
    assert paid == ["Ann"]


async def test_a_question_waits_for_the_subgraphs_beside_it(saver):
    ran = []

    async def slow(state):
        await quiet(100)
        ran.append("slow")

    other = line(("slow", slow), "last").compile()

    async def node(state):
        results = await asyncio.gather(SUBGRAPH.ainvoke({"value": "tea"}), other.ainvoke({}))
        return {"log": [result["log"][0] for result in results]}

    assert await answer_all(line(("node", node)).compile(saver)) == {"log": ["tea: ok tea", "last"]}
    await quiet(200)
    assert ran == ["slow"]


async def test_questions_from_a_task_group_pause(saver):
    async def node(state):
        async with asyncio.TaskGroup() as group:
            handles = [group.create_task(directly(item)) for item in ("tea", "car")]
        return {"log": [handle.result() for handle in handles]}

    assert await answer_all(line(("node", node)).compile(saver)) == {"log": ["tea: ok tea", "car: ok car"]}


@pytest.mark.parametrize("call", ["invoke", "ainvoke"])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("kind", ["tool", "wrapped tool", "runnable"])
async def test_a_tool_or_a_runnable_that_the_engine_calls_may_ask_with_fresh_values(
    saver, kind, is_async, call
):
    def ask(state: object = None) -> dict:
        """Ask."""
        return {"messages": [("ai", interrupt(uuid.uuid4()))]}

    async def aask(state: object = None) -> dict:
        """Ask."""
        return ask()

    fn = aask if is_async else ask
    wrap = (lambda request, execute: execute(request)) if kind == "wrapped tool" else None
    node = RunnableLambda(fn) if kind == "runnable" else ToolNode([tool("ask")(fn)], wrap_tool_call=wrap)
    graph = line(("n", node), schema=MessagesState).compile(saver)
    for input in (
        {"messages": [AIMessage("", tool_calls=[{"name": "ask", "args": {}, "id": "1"}])]},
        Command(resume="yes"),
    ):
        result = getattr(graph, call)(input, T)
        result = await result if call == "ainvoke" else result
    assert "yes" in result["messages"][-1].content
