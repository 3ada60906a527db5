import pytest

from aiograph._engine.run import Observer
from aiograph.graph import START, MessagesState, StateGraph
from aiograph.graph.message import add_messages
from aiograph.llm import arelay, relay, to_anthropic, to_openai
from tests.llm_server import Model

CALLS = [("add", {"a": 1}), ("add", {"a": 2})]


class Usage(Observer):
    def __init__(self):
        self.seen = []

    def used(self, task, usage):
        self.seen.append(usage)


def request(model, provider, how, is_async, messages):
    if provider == "openai":
        api, arguments = model.openai(is_async).chat.completions, {"messages": to_openai(messages)}
    else:
        api, arguments = model.anthropic(is_async).messages, {**to_anthropic(messages), "max_tokens": 9}
    if how == "helper":
        return api.stream(model="m", **arguments)
    return api.create(model="m", stream=how == "stream", **arguments)


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
@pytest.mark.parametrize("how", ["whole", "stream", "helper"])
@pytest.mark.parametrize("is_async", [False, True])
async def test_tokens_usage_and_tool_calls(provider, how, is_async):
    model, usage = Model("hello", CALLS), Usage()

    def ask(state):
        return {"messages": relay(request(model, provider, how, False, state["messages"]))}

    async def aask(state):
        return {"messages": await arelay(request(model, provider, how, True, state["messages"]))}

    graph = (
        StateGraph(MessagesState).add_node("ask", aask if is_async else ask).add_edge(START, "ask").compile()
    )
    stream = graph.astream({"messages": "hi"}, stream_mode="messages", _observers=(usage,))
    tokens = [(token["content"], metadata["langgraph_node"]) async for token, metadata in stream]
    assert tokens == ([("hello", "ask")] if how == "whole" else [("he", "ask"), ("llo", "ask")])
    assert usage.seen == [{"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}]
    reply = (await graph.ainvoke({"messages": "hi"}))["messages"][-1]
    assert [(call["name"], call["args"]) for call in reply.tool_calls] == CALLS


@pytest.mark.parametrize("convert", [list, lambda messages: add_messages([], messages)])
def test_a_tool_round_trip_in_anthropics_form(convert):
    reply = relay(request(Model(CALLS), "anthropic", "stream", False, ["hi"]))
    thinking = {"type": "thinking", "thinking": "hm", "signature": "s"}
    results = [{"role": "tool", "content": "ok", "tool_call_id": call["id"]} for call in reply["tool_calls"]]
    sent = to_anthropic(convert([("system", "Be."), "hi", {**reply, "content": [thinking]}, *results]))
    assert sent["system"] == [{"type": "text", "text": "Be."}]
    kinds = [[block["type"] for block in turn["content"]] for turn in sent["messages"]]
    assert kinds == [["text"], ["thinking", "tool_use", "tool_use"], ["tool_result", "tool_result"]]
    assert sent["messages"][1]["content"][2]["input"] == {"a": 2}


async def test_the_wrong_twin_is_named():
    with pytest.raises(TypeError, match="sync client"):
        await arelay(request(Model("hi"), "openai", "stream", False, ["hi"]))
    with pytest.raises(TypeError, match="await arelay"):
        relay(await request(Model("hi"), "openai", "stream", True, ["hi"]))
