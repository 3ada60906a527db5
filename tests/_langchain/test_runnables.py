import subprocess
import sys
from typing import TypedDict

import langgraph.graph
import pytest
from langchain_core.runnables import RunnableLambda
from langchain_core.tracers.context import collect_runs

import aiograph.graph
from aiograph.graph import END, START, StateGraph
from tests._langchain.graphs import HI, chatting, single, tree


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
