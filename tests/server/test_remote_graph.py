"""LangGraph's `RemoteGraph` as a node, in LangGraph itself and under `compat.install()`."""

import pytest

from tests.support import run_python

PROGRAM = """
import asyncio, operator, uuid
from typing import Annotated, TypedDict
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.pregel.remote import RemoteGraph
from langgraph.types import Command

class Log(TypedDict):
    log: list

def around(name, schema):
    builder = StateGraph(schema).add_node("remote", RemoteGraph(name, url=URL, api_key=None))
    return builder.add_edge(START, "remote").compile(InMemorySaver())

def thread():
    return {"configurable": {"thread_id": str(uuid.uuid4())}}

chat, hello = around("chat", MessagesState), {"messages": [{"role": "user", "content": "hello"}]}
assert chat.invoke(hello, thread())["messages"][-1].content == "you said hello"

async def tokens():
    chunks = [chunk async for chunk in chat.astream(hello, thread(), stream_mode="messages", subgraphs=True)]
    assert all(ns[0].startswith("remote:") for ns, _ in chunks), chunks
    return [message["content"] for _, (message, _) in chunks]

assert len(pieces := asyncio.run(tokens())) > 2 and "".join(pieces) == "you said hello", pieces

for name in ("approval", "nested"):
    graph, config = around(name, Log), thread()
    [first] = graph.invoke({"log": []}, config)["__interrupt__"]
    assert (again := graph.invoke(None, config))["__interrupt__"] == [first], again
    [second] = graph.invoke(Command(resume={first.id: "yes"}), config)["__interrupt__"]
    assert (first.value, second.value) == ("send it?", "really?"), second
    answer = "sure" if ANSWERS_NEED_NO_ID else {second.id: "sure"}
    assert (result := graph.invoke(Command(resume=answer), config)) == {"log": ["yes", "sure"]}, result

remote, config = RemoteGraph("reminder", url=URL, api_key=None), thread()
remote.invoke({"log": []}, config)
assert remote.get_state(config).interrupts[0].value == "send it?"
assert len([*remote.get_state_history(config)]) == 2 and "approve" in remote.get_graph().nodes
"""


@pytest.mark.parametrize("compat", [False, True])
def test_tokens_questions_and_answers_pass_through(server, compat):
    install = "import aiograph.compat; aiograph.compat.install()" * compat
    run_python(f"{install}\nURL, ANSWERS_NEED_NO_ID = {server.url!r}, {compat}\n{PROGRAM}")
