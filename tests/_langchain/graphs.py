"""One-node graphs, on either engine."""

from langchain_core.messages import AIMessage

import aiograph.graph
from aiograph.graph import START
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
