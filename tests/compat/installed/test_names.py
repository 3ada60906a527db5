"""What exists only under compat: channels, config keys, and attributes of a graph."""

import asyncio
import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.channels import AnyValue, BaseChannel, BinaryOperatorAggregate, DeltaChannel, LastValue, Topic
from langgraph.errors import ErrorCode, create_error_message
from langgraph.graph import START, StateGraph
from langgraph.pregel import Pregel
from langgraph.types import Command, RetryPolicy, interrupt
from langgraph.utils.runnable import RunnableCallable

from aiograph.func import task
from tests.support import Counted, Log, line, side_by_side, thread

T = thread()


def test_channels_are_reducers_and_markers():
    class State(TypedDict, total=False):
        delta: Annotated[
            list, DeltaChannel(lambda old, writes: old + [item for write in writes for item in write])
        ]
        total: Annotated[int, BinaryOperatorAggregate(int, operator.add)]
        topic: Annotated[list, Topic(str)]
        any: Annotated[int, AnyValue(int)]
        last: Annotated[int, LastValue(int)]

    nodes = [(n, lambda _, n=n: {"delta": [n], "total": 1, "topic": n, "any": 7}) for n in "ab"]
    result = side_by_side(*nodes, schema=State).compile().invoke({"topic": "in", "last": 1})
    assert result == {"delta": ["a", "b"], "total": 2, "topic": ["a", "b"], "any": 7, "last": 1}
    with pytest.raises(TypeError, match="reducer instead"):
        type("Own", (BaseChannel,), {})


def test_what_a_finished_call_sent_survives_a_pause(saver):
    def send_and_read(config):
        keys = config["configurable"]
        keys["__pregel_send"]([("log", ["sent"])])
        return keys["__pregel_read"]("log"), keys["__pregel_read"](["log"], True)

    def node(state, config):
        seen = task(send_and_read)(config).result()
        interrupt("?")
        return {"value": seen}

    graph = line(("n", node)).compile(saver)
    graph.invoke({"log": ["in"]}, T)
    result = graph.invoke(Command(resume=1), T)
    assert result == {"log": ["in", "sent"], "value": (["in"], {"log": ["in", "sent"]})}


async def test_step_timeout(call):
    async def stuck(state):
        await asyncio.Event().wait()

    graph = line("a", ("stuck", stuck)).compile()
    graph.step_timeout = 0.05
    with pytest.raises(TimeoutError, match="step_timeout"):
        await call(graph, {})


def test_settings_can_be_assigned():
    graph = line(("a", Counted("a", failures=1)), "b").compile()
    graph.retry_policy = RetryPolicy(initial_interval=0, jitter=False)
    graph.interrupt_before_nodes, graph.stream_channels = ["b"], ["log"]
    assert [*graph.stream({"value": 1}, stream_mode="values")][-1] == {"log": ["a"]}


def test_a_graph_describes_itself():
    child = line("inner").compile()
    builder = side_by_side("a", ("child", child)).add_node("c", print).add_edge(["a", "child"], "c")
    graph = builder.compile()
    assert isinstance(graph, Pregel) and graph.nodes["child"].bound is child
    assert graph.get_graph().nodes["c"].data is print
    assert (builder.waiting_edges, [*builder.schemas[Log]]) == ({(("a", "child"), "c")}, ["log", "value"])
    assert graph.channels["log"].operator is operator.add and graph.stream_channels == ["log", "value"]


def test_a_subgraph_that_shares_no_key_runs_with_a_warning():
    ran = []
    child = (
        StateGraph(TypedDict("Other", {"x": int})).add_node("n", ran.append).add_edge(START, "n").compile()
    )
    with pytest.warns(RuntimeWarning, match="No key is shared"):
        graph = StateGraph(Log).add_node("child", child).add_edge(START, "child").compile()
    assert (graph.invoke({"log": ["in"]}), ran) == ({"log": ["in"]}, [{}])


@pytest.mark.parametrize("trace", [False, True])
async def test_a_runnable_callable_is_a_runnable(call, trace):
    node = RunnableCallable(lambda state, config: {"log": [config["configurable"]["word"]]}, trace=trace)
    config = {"configurable": {"word": "hi"}}
    graph = StateGraph(Log).add_node("n", node).add_edge(START, "n").compile()
    assert await call(node, {}, config) == await call(graph, {}, config) == {"log": ["hi"]}


def test_a_memory_saver_uses_the_serde_that_it_is_given():
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

    dumped = []

    class Noting(JsonPlusSerializer):
        def dumps_typed(self, value):
            dumped.append(value)
            return super().dumps_typed(value)

    graph = line("a").compile(InMemorySaver(serde=Noting()))
    assert graph.invoke({}, T) == graph.get_state(T).values == {"log": ["a"]} and ["a"] in dumped


def test_a_program_can_word_an_error_with_a_code():
    code = ErrorCode("INVALID_CHAT_HISTORY")
    text = create_error_message(message="A call has no result.", error_code=code)
    assert text == "A call has no result.\nError code: INVALID_CHAT_HISTORY"
