"""A short program on each package that is built on LangGraph."""

import sys

import pytest
from ag_ui.core import RunAgentInput, UserMessage
from ag_ui_langgraph import LangGraphAgent
from copilotkit import CopilotKitMiddleware, LangGraphAGUIAgent
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain_mcp_adapters.client import MultiServerMCPClient
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import create_react_agent
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm
from langmem import ReflectionExecutor, create_manage_memory_tool, create_memory_store_manager
from langmem.short_term import SummarizationNode
from openinference.instrumentation.langchain import LangChainInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel
from trustcall import create_extractor

from aiograph import Command, InMemorySaver
from aiograph.store.memory import InMemoryStore
from tests.llm_server import Model
from tests.support import thread

T = thread()
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def double(n: int) -> int:
    """Double a number."""
    return 2 * n


def texts(result):
    return [message.text for message in result["messages"] if message.text]


async def test_deepagents_keeps_files_in_the_thread(call, saver):
    write = [("write_file", {"file_path": f"/{name}.txt", "content": name * 3}) for name in "ab"]
    model = Model(write, "Written.", [("read_file", {"file_path": "/a.txt"})], "Read.")
    agent = create_deep_agent(model.chat(), checkpointer=saver)
    first = await call(agent, HELLO, T)
    assert sorted(first["files"]) == ["/a.txt", "/b.txt"]
    assert "aaa" in texts(await call(agent, HELLO, T))[-2]
    ids = [message.id for message in agent.get_state(T).values["messages"]]
    assert all(ids) and ids[: len(first["messages"])] == [message.id for message in first["messages"]]


async def test_deepagents_asks_inside_a_subagent(call, saver):
    delegate = [("task", {"description": "Double 2.", "subagent_type": "maths"})]
    maths = {"name": "maths", "description": "Does sums.", "system_prompt": "Sum.", "tools": [double]}
    maths.update(model=Model([("double", {"n": 2})], "It is 4.").chat(), interrupt_on={"double": True})
    agent = create_deep_agent(Model(delegate, "Four.").chat(), subagents=[maths], checkpointer=saver)
    (question,) = (await call(agent, HELLO, T))["__interrupt__"]
    assert question.value["action_requests"][0]["name"] == "double"
    result = await call(agent, Command(resume={"decisions": [{"type": "approve"}]}), T)
    assert texts(result) == ["Hello", "It is 4.", "Four."]


def test_deepagents_streams_a_subagent_under_its_tool():
    delegate = [("task", {"description": "Greet.", "subagent_type": "general-purpose"})]
    agent = create_deep_agent(Model(delegate, "inner", "outer").chat())
    said = {}
    for ns, (token, _) in agent.stream(HELLO, stream_mode="messages", subgraphs=True):
        if token.type != "tool":
            names = tuple(part.partition(":")[0] for part in ns)
            said[names] = said.get(names, "") + token.text
    assert said == {("tools",): "inner", (): "outer"}


async def test_supervisor(call, saver):
    maths = create_react_agent(Model([("double", {"n": 2})], "It is 4.").chat(), [double], name="maths")
    model = Model([("transfer_to_maths", {})], "Four.").chat()
    result = await call(create_supervisor([maths], model=model).compile(saver), HELLO, T)
    assert "It is 4." in texts(result) and texts(result)[-1] == "Four."


async def test_swarm(call, saver):
    hand_over = [create_handoff_tool(agent_name="bob")]
    ann = create_agent(Model([("transfer_to_bob", {})]).chat(), hand_over, name="ann")
    bob = create_agent(Model("Bob here.", "Still Bob.").chat(), [double], name="bob")
    swarm = create_swarm([ann, bob], default_active_agent="ann").compile(saver)
    assert "ann -.-> bob" in swarm.get_graph().draw_mermaid()
    assert (await call(swarm, HELLO, T))["active_agent"] == "bob"
    assert texts(await call(swarm, HELLO, T))[-1] == "Still Bob."


async def test_langmem_remembers_through_a_tool(call):
    store, remember = InMemoryStore(), create_manage_memory_tool(("memories", "{user}"))
    agent = create_agent(
        Model([("manage_memory", {"content": "Likes tea"})], "Noted.").chat(), [remember], store=store
    )
    await call(agent, HELLO, {"configurable": {"user": "ann"}})
    assert [item.value for item in store.search(("memories", "ann"))] == [{"content": "Likes tea"}]


def test_langmem_reflects_in_the_background():
    store, futures = InMemoryStore(), []
    manager = create_memory_store_manager(
        Model([("Memory", {"content": "Says hello"})]).chat(), namespace=("m",)
    )
    with ReflectionExecutor(manager, store=store) as executor:
        builder = StateGraph(MessagesState).add_node(
            "n", lambda state: futures.append(executor.submit(state))
        )
        builder.add_edge(START, "n").compile(store=store).invoke(HELLO)
        futures[0].result(60)
    assert "Says hello" in str(store.search(("m",)))


async def test_langmem_summarises(call):
    class State(MessagesState):
        summarized_messages: list

    node = SummarizationNode(model=Model("In short.").chat(), max_tokens=60, max_summary_tokens=20)
    graph = StateGraph(State).add_node(node).add_edge(START, "summarization").compile()
    result = await call(graph, {"messages": [("user", "word " * 20), ("ai", "word " * 20)] * 2})
    assert "In short." in result["summarized_messages"][0].text


async def test_trustcall_patches_an_invalid_extraction(call):
    class Person(BaseModel):
        """Somebody."""

        age: int

    def patch(messages):
        fix = {"json_doc_id": messages[-1]["tool_call_id"], "planned_edits": "Use a number."}
        return [("PatchFunctionErrors", {**fix, "patches": [{"op": "replace", "path": "/age", "value": 7}]})]

    extractor = create_extractor(Model([("Person", {"age": "seven"})], rule=patch).chat(), tools=[Person])
    assert (await call(extractor, "Ann is seven."))["responses"] == [Person(age=7)]


async def test_mcp_adapters(tmp_path):
    (server := tmp_path / "server.py").write_text(
        "from mcp.server.fastmcp import FastMCP\n"
        "server = FastMCP('maths')\n"
        "@server.tool()\n"
        "def triple(n: int) -> int:\n"
        "    return 3 * n\n"
        "server.run()\n"
    )
    client = MultiServerMCPClient(
        {"maths": {"transport": "stdio", "command": sys.executable, "args": [str(server)]}}
    )
    agent = create_agent(Model([("triple", {"n": 2})], "Six.").chat(), await client.get_tools())
    assert texts(await agent.ainvoke(HELLO)) == ["Hello", "6", "Six."]


@pytest.mark.parametrize("kind", [LangGraphAgent, LangGraphAGUIAgent])
async def test_ag_ui_and_copilotkit(kind):
    middleware = [CopilotKitMiddleware()] if kind is LangGraphAGUIAgent else []
    model = Model([("double", {"n": 2})], "Four.").chat()
    graph = create_agent(model, [double], middleware=middleware, checkpointer=InMemorySaver())
    messages = [UserMessage(id="1", content="Hello")]
    order = RunAgentInput(
        thread_id="t", run_id="r", state={}, messages=messages, tools=[], context=[], forwarded_props={}
    )
    events = [event async for event in kind(name="agent", graph=graph).run(order)]
    by_type = {event.type.value: event for event in events}
    assert "".join(event.delta for event in events if event.type.value == "TEXT_MESSAGE_CONTENT") == "Four."
    assert (by_type["TOOL_CALL_START"].tool_call_name, by_type["TOOL_CALL_RESULT"].content) == ("double", "4")
    assert events[-1].type.value == "RUN_FINISHED"


async def test_a_tracer_that_installs_itself_gets_one_tree(call):
    provider, exporter, instrumentor = TracerProvider(), InMemorySpanExporter(), LangChainInstrumentor()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    agent = create_agent(Model([("double", {"n": 2})], "Four.").chat(), [double], name="agent")
    instrumentor.instrument(tracer_provider=provider)
    try:
        await call(agent, HELLO, T)
    finally:
        instrumentor.uninstrument()
    spans = {span.context.span_id: span for span in exporter.get_finished_spans()}
    parents = {span.name: span.parent and spans[span.parent.span_id].name for span in spans.values()}
    assert parents == {
        "agent": None,
        "model": "agent",
        "tools": "agent",
        "ChatOpenAI": "model",
        "double": "tools",
    }
    assert {span.attributes["session.id"] for span in spans.values()} == {"1"}
