import asyncio
import uuid

import langgraph.graph
import langgraph.prebuilt
import pytest
from langchain_core.callbacks import AsyncCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tracers.context import collect_runs, tracing_v2_enabled
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler

import aiograph.func
import aiograph.graph
import aiograph.prebuilt
from aiograph.types import TracePolicy, omit_payload
from tests._langchain.graphs import HI, chatting, single, tree


def test_the_run_tree_as_in_langgraph():
    def run(engine):
        def look():
            """Look."""
            return chatting(engine).invoke(HI)["messages"][-1].content

        asking = {"messages": AIMessage("", tool_calls=[{"name": "look", "args": {}, "id": "1"}])}
        collector = RunCollectorCallbackHandler()
        config = {"run_name": "outer", "callbacks": [collector]}
        single(engine.prebuilt.ToolNode([look]), engine).invoke(asking, config)
        return [tree(run) for run in collector.traced_runs]

    inner = ("g", [("n", [("ChatOpenAI", []), ("ChatOpenAI", [])])])
    assert run(aiograph) == run(langgraph) == [("outer", [("n", [("look", [inner])])])]


def test_tasks_of_an_entrypoint_are_its_children():
    @aiograph.func.task
    def double(n):
        return RunnableLambda(lambda n: n * 2, name="twice").invoke(n)

    @aiograph.func.entrypoint()
    def flow(n):
        return double(n).result()

    with collect_runs() as collector:
        assert flow.invoke(2) == 4
    assert tree(collector.traced_runs[0])[1] == [("flow", [("double", [("twice", [])])])]


def test_langsmith_gets_the_tree_without_callbacks():
    created = []

    class Client:
        def create_run(self, **run):
            created.append((run["name"], run["dotted_order"].count(".")))

        def update_run(self, *args, **run):
            pass

    with tracing_v2_enabled(client=Client()):
        chatting(aiograph).invoke(HI)
    assert created == [("g", 0), ("n", 1), ("ChatOpenAI", 2), ("ChatOpenAI", 2)]


async def test_async_callbacks_run_on_the_callers_loop_and_hear_errors():
    heard, loop, run_id = [], asyncio.get_running_loop(), uuid.uuid4()

    class Handler(AsyncCallbackHandler):
        async def on_chain_error(self, error, **details):
            await asyncio.sleep(0)
            heard.append((type(error), details["run_id"] == run_id, asyncio.get_running_loop() is loop))

    with pytest.raises(ZeroDivisionError):
        await single(lambda state: 1 / 0).ainvoke(HI, {"callbacks": [Handler()], "run_id": run_id})
    assert heard == [(ZeroDivisionError, False, True), (ZeroDivisionError, True, True)]


def test_trace_policy():
    policy = TracePolicy(process_inputs=omit_payload, process_outputs=lambda update: {"keys": list(update)})
    with collect_runs() as collector:
        state = single(lambda state: {"messages": "yo"}, trace_policy=policy).invoke(HI)
    [node] = collector.traced_runs[0].child_runs
    assert (node.inputs, node.outputs, len(state["messages"])) == ({}, {"keys": ["messages"]}, 2)
