import asyncio
import sys
import threading
from contextlib import aclosing

import pytest

from aiograph import inline
from aiograph._engine.channel import CAPACITY
from aiograph._engine.stream import Stream
from aiograph.config import get_stream_writer
from aiograph.types import RetryPolicy
from tests.support import Counted, Gate, line, other_tasks, quiet, side_by_side


def test_updates_is_the_default_and_values_begin_with_the_input():
    graph = line("n1", "n2").compile()
    assert [*graph.stream({})] == [{"n1": {"log": ["n1"]}}, {"n2": {"log": ["n2"]}}]
    assert [chunk["log"] for chunk in graph.stream({"log": [0]}, stream_mode="values")] == [
        [0],
        [0, "n1"],
        [0, "n1", "n2"],
    ]


async def test_an_update_arrives_while_its_sibling_runs_and_closing_cancels_that():
    gate = Gate()
    stream = side_by_side(("gate", gate), "quick").compile().astream({})
    assert await anext(stream) == {"quick": {"log": ["quick"]}}
    await stream.aclose()
    assert gate.cancelled
    assert not other_tasks()


def test_a_sync_nodes_chunk_reaches_a_sync_consumer_while_the_node_runs():
    seen = threading.Event()

    def node(state, writer):
        writer("token")
        assert seen.wait(30)

    for chunk in line(("node", node)).compile().stream({}, stream_mode="custom"):
        assert chunk == "token"
        seen.set()
    assert seen.is_set()


def test_chunks_before_a_failure_are_delivered():
    stream = line("a", ("b", Counted("b", failures=1))).compile().stream({})
    assert next(stream) == {"a": {"log": ["a"]}}
    with pytest.raises(ConnectionError):
        next(stream)


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_a_writer_waits_for_a_slow_consumer(kind):
    total, written = CAPACITY * 5, [0]

    def sync_node(state, writer):
        for number in range(total):
            writer(number)
            written[0] += 1

    async def async_node(state, writer):
        for number in range(total):
            await writer(number)
            written[0] += 1

    graph = line(("node", sync_node if kind == "sync" else async_node)).compile()
    read = 0
    async for number in graph.astream({}, stream_mode="custom"):
        assert number == read
        assert written[0] - read <= CAPACITY + 1
        read += 1
        await quiet(1)
    assert read == total


async def test_closing_frees_a_blocked_writer():
    ended = threading.Event()

    def node(state, writer):
        for number in range(CAPACITY * 3):
            writer(number)
        ended.set()

    stream = line(("node", node)).compile().astream({}, stream_mode="custom")
    await anext(stream)
    await stream.aclose()
    assert await asyncio.to_thread(ended.wait, 30)


def test_a_node_may_stream_its_own_subgraph():
    inner = line(("speak", lambda _: get_stream_writer()("hi") and None)).compile()
    graph = line(("relay", lambda s: {"log": [*inner.stream(s, stream_mode="custom")]})).compile()
    chunks = [*graph.stream({}, stream_mode=["custom", "updates"], subgraphs=True)]
    assert [(len(ns), mode, data) for ns, mode, data in chunks] == [
        (1, "custom", "hi"),
        (1, "updates", {"speak": None}),
        (0, "updates", {"relay": {"log": ["hi"]}}),
    ]


def test_a_retry_tells_the_consumer_what_to_discard():
    from aiograph.graph.message import push_message

    def node(state, runtime):
        attempt = runtime.execution_info.node_attempt
        runtime.stream_writer(f"try {attempt}")
        push_message({"role": "ai", "content": "half", "id": f"m{attempt}"}, state_key=None)
        if attempt == 1:
            raise ConnectionError

    graph = line(("node", node), retry_policy=RetryPolicy(0, jitter=False)).compile()
    first, notice, second = graph.stream({}, stream_mode="custom")
    assert (first, second) == ("try 1", "try 2")
    assert {"node": "node", "attempt": 1, "discard": 1}.items() <= notice["__retry__"].items()
    messages = [(m.type, m.id, "__retry__" in meta) for m, meta in graph.stream({}, stream_mode="messages")]
    assert messages == [("ai", "m1", False), ("remove", "m1", True), ("ai", "m2", False)]


def test_an_unknown_mode_or_argument_is_refused_by_name():
    graph = line("a").compile()
    with pytest.raises(ValueError, match="Did you mean 'values'"):
        next(graph.stream({}, stream_mode="value"))
    with pytest.raises(TypeError, match=r"'durabilty'.*'durability'"):
        graph.invoke({}, durabilty="sync")


TRACE = """\
[0:tasks] Starting step 0 with 1 task:
- __start__ -> {'log': []}
[0:writes] Finished step 0 with writes to 1 channel:
- log -> []
[1:tasks] Starting step 1 with 2 tasks:
- a -> {'log': []}
- b -> {'log': []}
[1:writes] Finished step 1 with writes to 2 channels:
- log -> ['a'], ['b']
- value -> 1
"""


def test_the_debug_trace_is_plain_unless_it_goes_to_a_terminal(capsys, monkeypatch):
    builder = side_by_side("a", ("b", lambda _: {"log": ["b"], "value": 1}))
    builder.compile(debug=True).invoke({"log": []})
    builder.compile().invoke({"log": []}, debug=True)
    builder.compile(debug=True).invoke({"log": []}, debug=False)
    assert capsys.readouterr().out == TRACE * 2
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    builder.compile(debug=True).invoke({"log": []})
    assert "\033[" in capsys.readouterr().out


def test_print_mode_prints_beside_the_stream(capsys):
    chunks = [*line("a").compile().stream({}, stream_mode="values", print_mode="updates")]
    assert chunks[-1] == {"log": ["a"]}
    assert capsys.readouterr().out == "[updates] {'a': {'log': ['a']}}\n"


def chatty():
    """Each step writes more chunks than the buffer holds: first from worker threads, then awaited."""

    def on_worker(state):
        for n in range(2 * CAPACITY):
            get_stream_writer()(n)

    async def awaiting(state):
        for n in range(2 * CAPACITY):
            await get_stream_writer()(n)

    builder = side_by_side(("a", on_worker), ("b", on_worker))
    return builder.add_node(awaiting).add_edge(["a", "b"], "awaiting").compile()


@pytest.mark.parametrize("is_sync", [False, True])
@pytest.mark.parametrize("caller", ["async node", "inline node", "in a subgraph", "through a worker"])
async def test_a_sync_call_that_blocks_the_consumer_does_not_wait_for_it(caller, is_sync):
    def call(state):
        get_stream_writer()("unread")
        return chatty().invoke(state)

    async def node(state):
        return (side_by_side(("call", call), "other").compile().invoke if "worker" in caller else call)(state)

    action = {"inline node": inline(lambda s: call(s)), "in a subgraph": line(("node", node)).compile()}
    graph, how = (
        line(("outer", action.get(caller, node))).compile(),
        {"stream_mode": "custom", "subgraphs": True},
    )
    chunks = [*graph.stream({}, **how)] if is_sync else [chunk async for chunk in graph.astream({}, **how)]
    assert len(chunks) == 1 + 6 * CAPACITY


async def test_a_sync_call_on_a_worker_thread_waits_for_the_consumer(monkeypatch):
    def must_wait(stream, run):
        answer = real(stream, run)
        if run.parent is not None and run.tasks[0].node.name == "b":
            loop.call_soon_threadsafe(before_b.set_result, answer)
        return answer

    loop, real, inner = asyncio.get_running_loop(), Stream.must_wait, line("a", "b").compile()
    before_b = loop.create_future()
    monkeypatch.setattr(Stream, "must_wait", must_wait)
    graph = line(("outer", lambda state: inner.invoke(state))).compile()
    async with aclosing(graph.astream({}, subgraphs=True)) as chunks:
        assert (await anext(chunks))[1] == {"a": {"log": ["a"]}}
        assert await before_b
