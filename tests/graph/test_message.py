import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage
from langgraph.graph.message import add_messages as theirs
from openai.types.chat import ChatCompletionMessage

from aiograph._langchain import messages as langchain_dialect
from aiograph.graph import _plain_messages, message
from aiograph.graph.message import (
    REMOVE_ALL_MESSAGES,
    MessageGraph,
    RemoveMessage,
    add_messages,
    close_tool_calls,
)


@pytest.fixture
def plain(monkeypatch):
    monkeypatch.setattr(message, "_dialect", lambda: _plain_messages)


def outcome(reducer, left, right):
    try:
        return reducer(left, right)
    except ValueError:
        return "refused"


@settings(deadline=None)
@given(
    st.lists(st.sampled_from("abcd"), unique=True),
    st.lists(st.tuples(st.sampled_from("abcde"), st.booleans())),
)
def test_edits_as_in_langgraph(ids, edits):
    left = [HumanMessage("old", id=id) for id in ids]
    right = [RemoveMessage(id=id) if gone else AIMessage(str(n), id=id) for n, (id, gone) in enumerate(edits)]
    assert outcome(add_messages, left, right) == outcome(theirs, left, right)
    assert [m.id for m in left] == ids


@pytest.mark.parametrize(
    "new", ["hi", ("ai", "hi"), {"role": "user", "content": "hi"}, [AIMessageChunk("hi"), ("system", "be")]]
)
def test_spellings_as_in_langgraph(new):
    ours, expected = add_messages(["a"], new), theirs(["a"], new)
    assert [(type(m), m.content) for m in ours] == [(type(m), m.content) for m in expected]
    assert all(m.id for m in ours)


def test_the_old_messages_are_left_as_they_were():
    old = HumanMessage("hi")
    old.id = None
    merged = add_messages([old], [])
    assert old.id is None and merged[0].id and merged[0].content == "hi"


def test_remove_all_then_one_id_twice():
    new = [RemoveMessage(id=REMOVE_ALL_MESSAGES), HumanMessage("1", id="a"), HumanMessage("2", id="a")]
    assert add_messages([HumanMessage("0", id="a"), "b"], new) == [new[-1]]


def test_removing_an_unknown_id_is_no_mistake_only_before_removing_all():
    unknown, everything = RemoveMessage(id="unknown"), RemoveMessage(id=REMOVE_ALL_MESSAGES)
    assert add_messages(["hi"], [unknown, everything]) == []
    with pytest.raises(ValueError, match="unknown"):
        add_messages(["hi"], [everything, unknown])


def test_history_is_not_converted_again(monkeypatch):
    history, converted = add_messages([], ["hi"] * 50), []
    convert = langchain_dialect.convert
    monkeypatch.setattr(langchain_dialect, "convert", lambda m: converted.append(m) or convert(m))
    assert len(add_messages(history, "more")) == 51
    assert converted == ["more"]


def test_openai_format_keeps_ids():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    [ours] = add_messages(format="langchain-openai")([], [HumanMessage([image], id="1")])
    [expected] = theirs([], [HumanMessage([image], id="1")], format="langchain-openai")
    assert (ours.content, ours.id) == (expected.content, "1")


def test_a_client_message_is_taken():
    [reply] = add_messages([], ChatCompletionMessage(role="assistant", content="hi"))
    assert (type(reply), reply.content) == (AIMessage, "hi")


def test_plain_dicts(plain):
    given = {"role": "assistant", "content": "b"}
    first, second = add_messages([("human", "a")], given)
    assert first == {"role": "user", "content": "a", "id": first["id"]}
    assert "id" not in given
    edits = [_plain_messages.RemoveMessage(id=first["id"]), {**second, "content": "c"}]
    assert add_messages([first, second], edits) == [edits[1]]
    with pytest.raises(ValueError, match="is not a message"):
        add_messages([], 5)


def test_langchain_is_neither_imported_nor_needed():
    program = """
import sys
from aiograph.graph.message import add_messages, MessagesState
assert "langchain_core" not in sys.modules
sys.modules["langchain_core"] = None
from aiograph.graph.message import RemoveMessage
a, b = add_messages([], ["a", "b"])
assert add_messages([a, b], RemoveMessage(id=a["id"])) == [b]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_close_tool_calls():
    asker = AIMessage("", id="m", tool_calls=[{"name": "pay", "args": {}, "id": id} for id in "abc"])
    a, c, typed = ToolMessage("a", tool_call_id="a"), ToolMessage("c", tool_call_id="c"), HumanMessage("no")
    closed = close_tool_calls([asker, a, typed, c])
    b = closed[3]
    assert closed == [asker, a, c, b, typed]
    assert (b.tool_call_id, b.name, b.status) == ("b", "pay", "error")
    assert close_tool_calls(closed) == closed


def test_close_tool_calls_in_dicts_that_reuse_an_id():
    asker = {"role": "assistant", "tool_calls": [{"id": "0", "function": {"name": "pay"}}]}
    answer = {"role": "tool", "content": "paid", "tool_call_id": "0"}
    assert close_tool_calls([asker, asker, answer], "lost") == [
        asker,
        {**answer, "content": "lost"},
        asker,
        answer,
    ]


_CALLS = st.lists(st.fixed_dictionaries({"id": st.sampled_from(["a", "b", None])}), max_size=2)
_SAID = st.one_of(
    st.just({"role": "user"}),
    st.fixed_dictionaries({"tool_calls": _CALLS}, optional={"invalid_tool_calls": _CALLS}),
    st.fixed_dictionaries({"tool_call_id": st.sampled_from("ab")}),
)


@settings(derandomize=True, max_examples=300)
@given(st.lists(_SAID, max_size=5), st.booleans())
def test_an_open_call_at_the_end_changes_nothing_before_it(messages, invalid):
    ended = close_tool_calls([*messages, {"tool_calls": [{"id": "last"}]}], invalid=invalid)
    assert close_tool_calls(iter(messages), invalid=invalid) == ended[:-2]


def test_message_graph():
    graph = MessageGraph().add_node("n", lambda messages: [("ai", "yo")]).set_entry_point("n").compile()
    assert [message.content for message in graph.invoke("hi")] == ["hi", "yo"]
