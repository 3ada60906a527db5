import langgraph.prebuilt
import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from pydantic import BaseModel

import aiograph.prebuilt
from aiograph.checkpoint.memory import InMemorySaver
from aiograph.prebuilt import create_react_agent
from aiograph.prebuilt.chat_agent_executor import AgentStatePydantic
from aiograph.types import Command, interrupt
from tests.llm_server import Model

pytestmark = pytest.mark.filterwarnings("ignore:create_react_agent has been moved")

THREAD = {"configurable": {"thread_id": "1"}}
TWO_CALLS = [("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 4})]


def add(a: int, b: int):
    """Add."""
    return a + b


@tool(return_direct=True)
def done():
    """Stop."""
    return "stopped"


class Total(BaseModel):
    total: int


def veto_first_call(state):
    calls = state["messages"][-1].tool_calls
    return {"messages": [ToolMessage("vetoed", tool_call_id=call["id"]) for call in calls[:1]]}


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": "Be brief.", "name": "adder"},
        {
            "version": "v1",
            "prompt": lambda state, config: [("system", config["tags"][0]), *state["messages"]],
        },
        {"prompt": ChatPromptTemplate([("system", "Hi"), ("placeholder", "{messages}")])},
        {"pre_model_hook": lambda state: {"llm_input_messages": state["messages"][:1]}},
        {"post_model_hook": veto_first_call},
        {"response_format": ("Sum up.", Total)},
    ],
)
def test_as_in_langgraph(options):
    def run(engine):
        model = Model(TWO_CALLS, "ten", '{"total": 10}')
        agent = engine.prebuilt.create_react_agent(model.chat(), [add], **options)
        *chunks, (_, state) = agent.stream(
            {"messages": "hi"}, {"tags": ["t"]}, stream_mode=["updates", "values"]
        )
        nodes = [name for mode, chunk in chunks if mode == "updates" for name in chunk]
        for key in {"messages", "llm_input_messages"} & set(state):
            state[key] = [(m.type, m.name, m.content) for m in state[key]]
        edges = {(edge.source, edge.target) for edge in agent.get_graph().edges}
        return nodes, state, model.requests, edges

    assert run(aiograph) == run(langgraph)


@pytest.mark.parametrize(("replies", "limit"), [([TWO_CALLS] * 2, 4), ([[("done", {})]], 25)])
async def test_endings_as_in_langgraph(replies, limit):
    async def run(engine):
        agent = engine.prebuilt.create_react_agent(Model(*replies).chat(), [add, done])
        state = await agent.ainvoke({"messages": "hi"}, {"recursion_limit": limit})
        return [message.content for message in state["messages"]]

    assert await run(aiograph) == await run(langgraph)


def test_a_pydantic_state_and_a_model_chosen_at_run_time():
    model = Model(TWO_CALLS, "ten")
    agent = create_react_agent(
        lambda state, runtime: runtime.context["model"],
        [add],
        state_schema=AgentStatePydantic,
        prompt=lambda state: state.messages,
        pre_model_hook=lambda state: {"llm_input_messages": state.messages[:1]},
    )
    state = agent.invoke({"messages": ["hi"]}, context={"model": model.chat()})
    assert [message.content for message in state["messages"]] == ["hi", "", "3", "7", "ten"]
    assert len(model.requests[1]["messages"]) == 1


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("approve", [True, False])
def test_a_pause_is_answered_or_abandoned(version, approve):
    refunds = []

    def refund(amount: int):
        """Refund."""
        if interrupt(amount):
            refunds.append(amount)

    model = Model([("refund", {"amount": 5}), TWO_CALLS[0]], "fine")
    agent = create_react_agent(model.chat(), [refund, add], checkpointer=InMemorySaver(), version=version)
    assert agent.invoke({"messages": "refund me"}, THREAD)["__interrupt__"][0].value == 5
    state = agent.invoke(Command(resume=True) if approve else {"messages": "never mind"}, THREAD)
    assert state["messages"][-1].content == "fine"
    assert refunds == ([5] if approve else [])
    roles = [message["role"] for message in model.requests[-1]["messages"]]
    assert roles == ["user", "assistant", "tool", "tool", *([] if approve else ["user"])]


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"not bound: \['add'\]"):
        create_react_agent(Model().chat().bind_tools([done]), [add])
    with pytest.raises(ValueError, match="remaining_steps"):
        create_react_agent(Model().chat(), [], state_schema=Total)


def test_a_named_agent_does_not_change_a_message_of_its_input_that_the_model_returns():
    given = AIMessage("Hello", id="1")
    agent = create_react_agent(lambda _state, _runtime: RunnableLambda(lambda said: said[0]), [], name="bot")
    assert [message.name for message in agent.invoke({"messages": [given]})["messages"]] == ["bot"]
    assert given.name is None
