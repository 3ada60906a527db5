"""LangChain's agent and its middleware on this engine."""

import sys
from dataclasses import dataclass

import pytest
from langchain.agents import create_agent
from langchain.agents import middleware as m
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import ToolMessage
from pydantic import BaseModel

from aiograph import START, Command, CompiledStateGraph, MessagesState, StateGraph
from aiograph.store.memory import InMemoryStore
from tests.llm_server import Model
from tests.support import thread

T = thread()
HELLO = {"messages": [("user", "Hello")]}
DOUBLE = [("double", {"n": 2})]


@tool
def double(n: int) -> int:
    """Double a number."""
    return 2 * n


def texts(result):
    return [message.text for message in result["messages"]]


async def test_it_runs_on_our_engine_and_saver(call, saver):
    agent = create_agent(Model(DOUBLE * 2, "Four.").chat(), [double], checkpointer=saver)
    assert isinstance(agent, CompiledStateGraph)
    assert texts(await call(agent, HELLO, T)) == ["Hello", "", "4", "4", "Four."]
    assert (await saver.aget_thread("1")).usage["total_tokens"] == 20
    assert "langgraph.pregel.main" not in sys.modules
    assert "model -.-> tools" in agent.get_graph().draw_mermaid()


async def test_tool_runtime(call, saver):
    @dataclass
    class User:
        name: str

    @tool
    def greet(runtime: ToolRuntime[User]) -> Command:
        """Greet the user."""
        runtime.store.put(("seen",), runtime.context.name, {"after": len(runtime.state["messages"])})
        return Command(update={"messages": [ToolMessage("Hi", tool_call_id=runtime.tool_call_id)]})

    model, store = Model([("greet", {})], "Done."), InMemoryStore()
    agent = create_agent(model.chat(), [greet], context_schema=User, store=store, checkpointer=saver)
    assert texts(await call(agent, HELLO, T, context=User("Ada")))[2:] == ["Hi", "Done."]
    assert store.get(("seen",), "Ada").value == {"after": 2}
    assert model.requests[0]["tools"][0]["function"]["parameters"]["properties"] == {}


async def test_approval_with_an_edit_inside_a_subgraph(call, saver):
    approval = m.HumanInTheLoopMiddleware({"double": True})
    agent = create_agent(Model(DOUBLE, "Done.").chat(), [double], middleware=[approval])
    graph = StateGraph(MessagesState).add_node("agent", agent).add_edge(START, "agent").compile(saver)
    (question,) = (await call(graph, HELLO, T))["__interrupt__"]
    assert question.value["action_requests"][0]["args"] == {"n": 2}
    edit = {"type": "edit", "edited_action": {"name": "double", "args": {"n": 21}}}
    answer, last = texts(await call(graph, Command(resume={"decisions": [edit]}), T))[-2:]
    assert (answer.endswith("42"), last) == (True, "Done.")


async def test_summarising(call, saver):
    summary = m.SummarizationMiddleware(
        Model("In short.").chat(), trigger=("messages", 5), keep=("messages", 1)
    )
    agent = create_agent(Model("One.", "Two.", "Three.").chat(), middleware=[summary], checkpointer=saver)
    for _ in range(3):
        result = await call(agent, HELLO, T)
    assert "In short." in texts(result)[0]
    assert texts(result)[1:] == ["Hello", "Three."]
    assert (await agent.aget_state(T)).values["messages"] == result["messages"]


async def test_retries(call):
    failures = [ConnectionError(), ConnectionError()]

    @tool
    def flaky() -> str:
        """Fail twice."""
        if failures:
            raise failures.pop()
        return "ok"

    retry = m.ToolRetryMiddleware(max_retries=2, initial_delay=0, jitter=False)
    agent = create_agent(Model([("flaky", {})], "Done.").chat(), [flaky], middleware=[retry])
    assert texts(await call(agent, HELLO))[2:] == ["ok", "Done."]


async def test_limits_for_a_run_start_anew_and_those_for_a_thread_do_not(call, saver):
    model = Model(rule=lambda _: DOUBLE)
    limit = m.ModelCallLimitMiddleware(run_limit=2, thread_limit=5)
    agent = create_agent(model.chat(), [double], middleware=[limit], checkpointer=saver)
    counts = []
    for _ in range(4):
        assert "limit" in texts(await call(agent, HELLO, T))[-1]
        counts.append(len(model.requests))
    assert counts == [2, 4, 5, 5]


async def test_a_tool_call_limit_and_structured_output(call):
    class Answer(BaseModel):
        value: int

    model = Model(DOUBLE * 2, [("Answer", {"value": 4})])
    limit = m.ToolCallLimitMiddleware(tool_name="double", run_limit=1)
    agent = create_agent(model.chat(), [double], middleware=[limit], response_format=ToolStrategy(Answer))
    result = await call(agent, HELLO)
    assert result["structured_response"] == Answer(value=4)
    assert texts(result).count("4") == 1


async def test_tokens_stream_and_v3_events_are_refused():
    agent = create_agent(Model("Hi there").chat(), middleware=[m.PIIMiddleware("email")])
    chunks = [
        (token.text, meta["langgraph_node"])
        async for token, meta in agent.astream(HELLO, stream_mode="messages")
    ]
    assert [chunk for chunk in chunks if chunk[0]] == [("Hi", "model"), (" there", "model")]
    with pytest.raises(ValueError, match="'v3'"):
        agent.astream_events(HELLO, version="v3")


def test_a_redacted_tool_result_is_in_no_chunk():
    @tool
    def lookup() -> str:
        """Find the customer."""
        return "ann@example.com"

    guard = m.PIIMiddleware("email", apply_to_tool_results=True)
    agent = create_agent(Model([("lookup", {})], "Done.").chat(), [lookup], middleware=[guard])
    chunks = repr([*agent.stream(HELLO, stream_mode=["tools", "updates", "messages"])])
    assert "REDACTED" in chunks and "ann@example.com" not in chunks
