import asyncio
import operator
from typing import Annotated, TypedDict
from uuid import uuid4

import pytest

from aiograph import START, Command, InMemorySaver, RetryPolicy, Send, StateGraph, interrupt
from aiograph.config import get_idempotency_key, record_usage
from aiograph.errors import NodeTimeoutError, UnstorableValueError
from tests.temporal.running import thread


class Log(TypedDict):
    log: Annotated[list, operator.add]


def queue_here():
    from temporalio import activity

    return activity.info().task_queue


@pytest.fixture
def queue():
    return f"queue-{uuid4()}"


def single(node, queue, **options):
    return StateGraph(Log).add_node("work", node, task_queue=queue, **options).add_edge(START, "work")


def fan_out(node, queue, count, **options):
    builder = StateGraph(Log).add_node("work", node, task_queue=queue, **options)
    return builder.add_conditional_edges(START, lambda _: [Send("work", n) for n in range(count)])


async def test_a_wide_step_goes_out_in_bounded_batches_and_reduces_in_order(cluster, queue):
    from temporalio import activity

    batches = {}

    async def work(n):
        assert queue_here() == queue
        batches.setdefault(activity.info().workflow_id, []).append(n)
        return {"log": [n]}

    graph = fan_out(work, queue, 2500).compile(cluster.saver)
    await cluster.start(graph, task_queues=[cluster.name])
    await cluster.start(graph, task_queues=[queue])
    assert await cluster.client(graph).ainvoke({"log": []}, thread()) == {"log": [*range(2500)]}
    assert max(map(len, batches.values())) == 64 and len(batches) < 100
    assert sum(map(len, batches.values())) == 2500


async def test_a_task_sees_what_it_would_in_place(cluster, queue):
    def work(state, config, runtime, writer):
        writer("hello")
        record_usage(total_tokens=7)
        info, metadata = runtime.execution_info, config["metadata"]
        seen = [runtime.context, info.thread_id, metadata["langgraph_step"], metadata["langgraph_path"]]
        keys.append(get_idempotency_key())
        return Command(update={"log": [*seen, config["configurable"]["model"]]}, goto="after")

    keys = []
    builder = single(work, queue).add_node("after", lambda _: {"log": ["after"]})
    graphs = await cluster.serve(builder), builder.compile(InMemorySaver())
    config, options = {"thread_id": "t", "model": "m"}, {"context": "c", "stream_mode": ["custom", "updates"]}
    ours, theirs = [await graph.ainvoke({"log": []}, config, **options) for graph in graphs]
    assert ours == theirs and ours[0] == ("custom", "hello")
    assert (await cluster.saver.aget_thread("t")).usage == {"total_tokens": 7}
    tasks = [task async for state in graphs[0].aget_state_history(config) for task in state.tasks]
    assert [task.id for task in tasks if task.name == "work"] == keys[:1]


async def test_questions_from_a_queue_and_from_a_subgraph_there(cluster, queue):
    inner = StateGraph(Log).add_node("ask", lambda _: {"log": [interrupt("Inner?")]}).add_edge(START, "ask")
    inner = inner.compile()

    async def work(n):
        number = interrupt(f"Number {n}?", response_schema=int)
        return {"log": [number, *(await inner.ainvoke({"log": []}))["log"]]}

    remote = await cluster.serve(fan_out(work, queue, 2))
    asked = (await remote.ainvoke({"log": []}, thread()))["__interrupt__"]
    with pytest.raises(Exception, match="valid integer"):
        await remote.ainvoke(Command(resume={asked[0].id: "x"}), thread())
    result = await remote.ainvoke(Command(resume={q.id: n for n, q in enumerate(asked)}), thread())
    answers = {question.id: name for question, name in zip(result["__interrupt__"], "ab", strict=True)}
    assert await remote.ainvoke(Command(resume=answers), thread()) == {"log": [0, "a", 1, "b"]}


async def test_a_node_of_a_subgraph_goes_to_its_queue_also_from_sync_code(cluster, queue):
    inner = single(lambda _: {"log": [queue_here()]}, queue).compile()
    builder = StateGraph(Log).add_node("inner", inner).add_node("sync", lambda _: inner.invoke({"log": []}))
    remote = await cluster.serve(builder.add_edge(START, "inner").add_edge("inner", "sync"))
    assert await remote.ainvoke({"log": []}, thread()) == {"log": [queue, queue]}


async def test_tools_on_a_queue_get_the_state(cluster, queue):
    from langchain_core.messages import AIMessage

    from aiograph.graph import MessagesState
    from aiograph.prebuilt import InjectedState, ToolNode

    def count(state: Annotated[dict, InjectedState]) -> str:
        """Count the messages."""
        return f"{len(state['messages'])} on {queue_here()}"

    builder = StateGraph(MessagesState).add_node("tools", ToolNode([count]), task_queue=queue)
    builder.add_conditional_edges(START, lambda state: Send("tools", state["messages"][-1].tool_calls))
    message = AIMessage("", tool_calls=[{"name": "count", "args": {}, "id": "1"}])
    result = await (await cluster.serve(builder)).ainvoke({"messages": [message]}, thread())
    assert result["messages"][-1].content == f"1 on {queue}"


async def test_policies_apply(cluster, queue):
    attempts = []

    async def work(state, runtime):
        attempts.append(runtime.execution_info.node_attempt)
        await asyncio.Event().wait()

    def handle(state, error):
        return {"log": [type(error.error).__name__, queue_here()]}

    retry = RetryPolicy(initial_interval=0, max_attempts=2, retry_on=NodeTimeoutError)
    remote = await cluster.serve(single(work, queue, timeout=0.01, retry_policy=retry, error_handler=handle))
    assert await remote.ainvoke({"log": []}, thread()) == {"log": ["NodeTimeoutError", cluster.name]}
    assert attempts == [1, 2]


async def test_a_failure_cancels_the_other_batches_and_finished_tasks_stay(cluster, queue):
    calls, waiting, cancelled, fail = [], asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def work(n):
        calls.append(n)
        if n and not cancelled.is_set():
            if n == 1:
                await fail.wait()
                raise ValueError("bad item")
            waiting.set()
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()
        return {"log": [n]}

    remote = await cluster.serve(fan_out(work, queue, 3))
    stream = remote.astream({"log": []}, thread())
    assert await anext(stream) == {"work": {"log": [0]}}
    await waiting.wait()
    fail.set()
    with pytest.raises(ValueError, match="bad item"):
        await anext(stream)
    assert cancelled.is_set()
    assert await remote.ainvoke(None, thread()) == {"log": [0, 1, 2]}
    assert sorted(calls) == [0, 1, 1, 2, 2]


async def test_a_result_that_cannot_travel_names_its_node(cluster, queue):
    remote = await cluster.serve(single(lambda _: {"log": [print]}, queue))
    with pytest.raises(UnstorableValueError, match="node 'work'"):
        await remote.ainvoke({"log": []}, thread())


async def test_a_node_cannot_share_the_queue_of_runs(cluster):
    with pytest.raises(ValueError, match="carries that graph's runs"):
        cluster.worker(single(print, cluster.name).compile(cluster.saver))


def test_without_temporal_it_runs_in_place():
    assert fan_out(lambda n: {"log": [n]}, "gpu", 3).compile().invoke({"log": []}) == {"log": [0, 1, 2]}
    with pytest.raises(TypeError, match="task_queue of 'work'"):
        single(print, "")
