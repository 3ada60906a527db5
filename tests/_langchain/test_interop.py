import asyncio
import subprocess
import sys
import uuid
from typing import TypedDict

import langgraph.graph
import langgraph.prebuilt
import pytest
from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import collect_runs, tracing_v2_enabled
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler

import aiograph.func
import aiograph.graph
import aiograph.prebuilt
from aiograph._engine.events import Observer
from aiograph.graph import END, START, MessagesState, StateGraph
from aiograph.graph.message import push_message
from aiograph.types import RetryPolicy, TracePolicy, omit_payload
from tests.llm_server import Model

HI = {"messages": "hi"}


def single(node, engine=aiograph, **options):
    graph = engine.graph.StateGraph(engine.graph.MessagesState).add_node("n", node, **options)
    return graph.add_edge(START, "n").compile(name="g")


def chatting(engine, is_async=False, **options):
    chat = Model("secret", "hello").chat(**options)

    def node(state):
        chat.invoke("x", {"tags": ["nostream"]})
        return {"messages": [chat.invoke(state["messages"]), AIMessage("extra")]}

    async def anode(state):
        await chat.ainvoke("x", {"tags": ["nostream"]})
        return {"messages": [await chat.ainvoke(state["messages"]), AIMessage("extra")]}

    return single(anode if is_async else node, engine)


def tree(run):
    return run.name, [tree(child) for child in run.child_runs]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("options", [{}, {"disable_streaming": True}])
async def test_messages_as_in_langgraph(is_async, options):
    async def run(engine):
        graph, config = chatting(engine, is_async, **options), {"tags": ["t"], "metadata": {"m": 1}}
        if is_async:
            chunks = [chunk async for chunk in graph.astream(HI, config, stream_mode="messages")]
        else:
            chunks = graph.stream(HI, config, stream_mode="messages")
        keys = "langgraph_node", "langgraph_step", "m", "ls_provider"
        return [(type(m), m.content, [metadata.get(key) for key in keys]) for m, metadata in chunks]

    assert await run(aiograph) == await run(langgraph)


def test_tokens_of_a_subgraph_come_once():
    chunks = single(chatting(aiograph)).stream(HI, stream_mode="messages", subgraphs=True)
    assert [message.content for _, (message, _) in chunks if message.content] == ["he", "llo", "extra"]


@pytest.mark.parametrize("mode", ["values", "messages"])
def test_usage_is_counted_once_even_under_a_chain_with_its_own_callbacks(mode):
    seen = []

    class Usage(Observer):
        def used(self, task, usage):
            seen.append(usage["total_tokens"])

    chain = RunnableLambda(str) | Model("hello").chat(stream_usage=True)
    graph = single(
        single(lambda state: {"messages": chain.invoke("x", {"callbacks": [BaseCallbackHandler()]})})
    )
    list(graph.stream(HI, stream_mode=mode, _observers=(Usage(),)))
    assert seen == [10]
    assert var_child_runnable_config.get() is None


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


@pytest.mark.filterwarnings("ignore:.*astream_events")
@pytest.mark.parametrize("version", ["v1", "v2"])
async def test_astream_events_as_in_langgraph(version):
    async def run(engine):
        events = chatting(engine, True).astream_events(HI, version=version)
        return [
            (e["event"], e["name"], e["metadata"].get("langgraph_node"), sorted(e["data"]))
            async for e in events
        ]

    assert await run(aiograph) == await run(langgraph)


async def test_piping_on_either_side():
    graph = single(lambda state, config: {"messages": config["configurable"]["word"]})
    config = {"configurable": {"word": "yo"}}
    chain = (
        RunnableLambda(lambda text: {"messages": text})
        | graph
        | (lambda state: state["messages"][-1].content)
    )
    with collect_runs() as collector:
        assert chain.invoke("hi", config) == "yo"
    assert tree(collector.traced_runs[0])[1][1] == ("g", [("n", [])])
    assert await chain.abatch(["a", "b"], config) == ["yo", "yo"]
    assert ({"messages": lambda text: text} | graph | len).invoke("hi", config) == 1
    assert RunnableLambda(lambda text: graph.invoke({"messages": text})).invoke("hi", config)["messages"][1]
    assert len(graph.pick("messages").invoke(HI, config)) == 2


def test_with_retry_and_fallbacks():
    failing = single(lambda state: 1 / 0).with_retry(stop_after_attempt=2, wait_exponential_jitter=False)
    assert len(failing.with_fallbacks([single(lambda state: {"messages": "b"})]).invoke(HI)["messages"]) == 2


def test_push_message():
    def node(state):
        push_message(("ai", "working"))
        push_message(("ai", "unsaved"), state_key=None)
        return {"messages": [("ai", "done")]}

    graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile()
    assert [m.content for m in graph.invoke(HI)["messages"]] == ["hi", "working", "done"]
    assert [m.content for m, _ in graph.stream(HI, stream_mode="messages")][:2] == ["working", "unsaved"]


def test_a_failed_attempt_pushes_nothing():
    attempts = []

    def node(state):
        attempts.append(push_message(f"attempt {len(attempts) + 1}"))
        if len(attempts) == 1:
            raise ConnectionError

    state = single(node, retry_policy=RetryPolicy(initial_interval=0, jitter=False)).invoke(HI)
    assert [message.content for message in state["messages"]] == ["hi", "attempt 2"]


@pytest.mark.filterwarnings("ignore:.*beta")
async def test_a_graph_as_a_tool_and_with_more_steps_than_langchain_allows():
    class Count(TypedDict):
        n: int

    builder = StateGraph(Count).add_node("up", lambda state: {"n": state["n"] + 1}).add_edge(START, "up")
    graph = builder.add_conditional_edges("up", lambda state: "up" if state["n"] < 30 else END).compile()
    assert graph.as_tool(name="count", description="Count.").invoke({"n": 28}) == {"n": 30}
    events = [event async for event in graph.astream_events({"n": 0})]
    assert events[-1]["data"] == {"output": {"n": 30}}


def test_langchain_is_not_loaded_until_the_program_loads_it():
    program = """
import sys
from aiograph.graph import END, START, StateGraph
from aiograph.prebuilt import tools_condition
import aiograph.llm, aiograph.store.sqlite
graph = StateGraph(dict).add_node("n", lambda state: {"b": 1}).add_edge(START, "n").compile()
assert list(graph.stream({}, stream_mode="messages")) == []
assert "langchain_core" not in sys.modules
from langchain_core.runnables import RunnableLambda
assert (RunnableLambda(dict) | graph).invoke({}) == {"b": 1}
"""
    subprocess.run([sys.executable, "-c", program], check=True)
