import pytest

from aiograph._engine.run import Observer
from aiograph.checkpoint.memory import InMemorySaver
from aiograph.graph import START, MessagesState, StateGraph
from aiograph.graph.message import add_messages
from aiograph.llm import arelay, relay, to_anthropic, to_openai
from tests.llm_server import Model, Raw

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


def chunk(finish=None, usage=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {"object": "chat.completion.chunk", "id": "r", "choices": [choice], "usage": usage}


def call_chunk(arguments, id="c", index=0, **more):
    function = {"name": "delete_rows", "arguments": arguments}
    return chunk(tool_calls=[{"index": index, "id": id, "type": "function", "function": function, **more}])


def anthropic_events(block, *deltas, stop):
    start = {"id": "r", "type": "message", "role": "assistant", "content": [], "usage": {"input_tokens": 1}}
    end = {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 1}}
    return [
        {"type": "message_start", "message": start},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        *([{"type": "content_block_stop", "index": 0}, end] if stop else []),
    ]


def relayed(provider, events, how="stream"):
    return relay(request(Model(Raw(events)), provider, how, False, ["hi"]))


TOOL_USE = {"type": "tool_use", "id": "c", "name": "delete_rows", "input": {}}
HALF = {"type": "input_json_delta", "partial_json": '{"where": "id ='}
TEXT = {"type": "text", "text": ""}
BOTH_KINDS = pytest.mark.parametrize("convert", [list, lambda messages: add_messages([], messages)])


@pytest.mark.parametrize(
    ("provider", "events", "how"),
    [
        ("openai", [call_chunk(""), chunk("length")], "stream"),
        ("openai", [call_chunk(""), chunk("content_filter")], "stream"),
        ("openai", [call_chunk('{"where": "id ='), chunk("length")], "stream"),
        ("openai", [call_chunk('{"where": "id ='), chunk("tool_calls")], "stream"),
        ("openai", [call_chunk("[1]"), chunk("tool_calls")], "stream"),
        ("anthropic", anthropic_events(TOOL_USE, stop="max_tokens"), "stream"),
        ("anthropic", anthropic_events(TOOL_USE, stop="refusal"), "helper"),
        ("anthropic", anthropic_events(TOOL_USE, HALF, stop="max_tokens"), "stream"),
        ("anthropic", {"type": "message", "content": [TOOL_USE], "stop_reason": "max_tokens"}, "whole"),
    ],
)
def test_a_call_that_is_not_whole_cannot_run(provider, events, how):
    reply = relayed(provider, events, how)
    assert [(call["id"], call["name"]) for call in reply["invalid_tool_calls"]] == [("c", "delete_rows")]
    assert "tool_calls" not in reply
    assert add_messages([], reply)[0].tool_calls == []


@BOTH_KINDS
def test_an_invalid_call_is_sent_back_only_with_its_answer(convert):
    reply = relayed("openai", [call_chunk('{"a": 1}', "whole"), call_chunk("{", index=1), chunk("length")])
    for ids in (["whole"], ["whole", "c"]):
        messages = convert([reply, *({"role": "tool", "content": "", "tool_call_id": id} for id in ids)])
        sent = to_openai(messages)[0]
        assert (sent.keys(), [c["id"] for c in sent["tool_calls"]]) == (
            {"role", "content", "tool_calls"},
            ids,
        )
        assert [block["id"] for block in to_anthropic(messages)["messages"][0]["content"]] == ids


def test_calls_with_no_arguments_and_one_index_stay_apart():
    reply = relayed("openai", [call_chunk("", "a"), call_chunk("", "b"), chunk("tool_calls")])
    assert [(c["id"], c["function"]["arguments"]) for c in reply["tool_calls"]] == [("a", "{}"), ("b", "{}")]


@pytest.mark.parametrize(
    ("provider", "events"),
    [
        ("openai", []),
        ("openai", [chunk(content="Half an")]),
        ("anthropic", anthropic_events(TEXT, {"type": "text_delta", "text": "Half an"}, stop=None)),
    ],
)
def test_a_stream_that_breaks_off_is_an_error_to_retry(provider, events):
    with pytest.raises(ConnectionError, match="before the model had finished"):
        relayed(provider, events)


@BOTH_KINDS
def test_reasoning_and_signatures_are_sent_back(convert):
    signature = {"google": {"thought_signature": "s"}}
    thoughts = [chunk(reasoning_content="Let me "), chunk(reasoning_content="see.")]
    reply = relayed("openai", [*thoughts, call_chunk("{}", extra_content=signature), chunk("tool_calls")])
    [sent] = to_openai(convert([reply]))
    assert sent.keys() == {"role", "content", "tool_calls", "reasoning_content"}
    assert (sent["reasoning_content"], sent["tool_calls"][0]["extra_content"]) == ("Let me see.", signature)


def test_a_gateways_cached_tokens_count_once():
    counts = {
        "prompt_tokens": 1010,
        "cache_read_input_tokens": 1000,
        "completion_tokens": 5,
        "output_tokens": 5,
    }
    builder = StateGraph(MessagesState).add_edge(START, "ask")
    builder.add_node("ask", lambda state: {"messages": relayed("openai", [chunk("stop", counts)])})
    graph = builder.compile(InMemorySaver())
    graph.invoke({"messages": "hi"}, {"configurable": {"thread_id": "1"}})
    usage = graph.checkpointer.get_thread("1").usage
    assert usage == {"input_tokens": 1010, "output_tokens": 5, "total_tokens": 1015}


@BOTH_KINDS
def test_anthropic_gets_its_own_blocks_as_they_were(convert):
    citation = {"type": "char_location", "cited_text": "x", "document_index": 0}
    deltas = {"type": "citations_delta", "citation": citation}, {"type": "text_delta", "text": "So."}
    reply = relayed("anthropic", anthropic_events(TEXT, *deltas, stop="end_turn"))
    cached = {"type": "text", "text": "Be.", "cache_control": {"type": "ephemeral"}}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    messages = [
        {"role": "system", "content": [cached]},
        {"role": "user", "content": [image, cached]},
        reply,
        {"role": "assistant", "content": [TOOL_USE]},
        {"role": "tool", "content": [image], "tool_call_id": "c", "status": "error"},
    ]
    sent = to_anthropic(convert(messages))
    assert sent["system"] == [cached]
    assert [turn["content"] for turn in sent["messages"]] == [
        [image, cached],
        [{"type": "text", "text": "So.", "citations": [citation]}, TOOL_USE],
        [{"type": "tool_result", "tool_use_id": "c", "content": [image], "is_error": True}],
    ]


@BOTH_KINDS
@pytest.mark.parametrize(
    "block",
    [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}},
        {"type": "image", "base64": "AA==", "mime_type": "image/png"},
    ],
)
def test_an_image_in_another_form_becomes_anthropics(convert, block):
    [turn] = to_anthropic(convert([{"role": "user", "content": [block]}]))["messages"]
    source = {"type": "base64", "media_type": "image/png", "data": "AA=="}
    assert turn["content"] == [{"type": "image", "source": source}]
