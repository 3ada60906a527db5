"""However a run stops, its status and what a resume repeats follow from what is stored."""

import asyncio
from dataclasses import dataclass

import pytest

from aiograph import Command, InMemorySaver, SqliteSaver, interrupt
from aiograph.errors import GraphDrained, NodeError, UnstorableValueError
from aiograph.func import task
from aiograph.runtime import RunControl
from aiograph.types import StateUpdate
from tests.support import Counted, Gate, add, line, quiet, run_python, side_by_side, thread

T = thread()


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
async def test_a_request_that_is_cancelled_twice_is_finished_by_its_repeat(saver, durability):
    slow = Gate("slow")
    builder = add(side_by_side(("quick", Counted("quick")), ("slow", slow)), ["pay"])
    graph = builder.add_edge(["quick", "slow"], "pay").compile(saver)

    def call():
        return graph.ainvoke({"log": ["in"]}, T, request_key="k", durability=durability)

    for _ in range(2):
        running = asyncio.create_task(call())
        await slow.reached.wait()
        await quiet()
        slow.reached.clear()
        running.cancel()
        await asyncio.wait([running])
        assert (await saver.aget_thread("1")).status == "failed"
    slow.open.set()
    assert await call() == {"log": ["in", "quick", "slow", "pay"]}


def test_edits_of_which_one_cannot_be_stored_change_nothing(saver):
    graph = line("a").compile(saver)
    graph.invoke({}, T)
    before = graph.get_state(T)
    with pytest.raises(UnstorableValueError):
        graph.bulk_update_state(T, [[StateUpdate({"log": ["one"]})], [StateUpdate({"value": lambda: 1})]])
    assert (graph.get_state(T), saver.get_thread("1").status) == (before, "done")


def test_an_edit_in_a_subgraph_leaves_a_finished_thread_finished(saver):
    graph = line(("child", line("a").compile(checkpointer=True))).compile(saver)
    graph.invoke({}, T)
    graph.update_state({"configurable": {"thread_id": "1", "checkpoint_ns": "child"}}, {"value": 1})
    assert saver.get_thread("1").status == "done"


DIES = """
    import asyncio, os, sys
    from aiograph import SqliteSaver
    from aiograph.config import get_idempotency_key
    from aiograph.func import task
    from tests.support import line, thread

    path, kind, durability, life = sys.argv[1:]

    async def effect(state):
        print(get_idempotency_key(), flush=True)
        return {"log": ["effect"]}

    child = line("first", ("effect", effect)).compile()

    async def node(state):
        result = await {"subgraph": child.ainvoke, "task": task(effect), "node": effect}[kind](state)
        return os._exit(0) if life == "first" else result

    async def before(state):
        return None

    graph = line(("before", before), ("node", node)).compile(SqliteSaver(path))
    asyncio.run(graph.ainvoke({}, thread(), durability=durability, request_key="k"))
"""


@pytest.mark.parametrize("kind", ["subgraph", "task"])
def test_with_sync_durability_a_result_is_stored_before_its_caller_has_it(tmp_path, kind):
    keys = [run_python(DIES, tmp_path / "t.db", kind, "sync", life) for life in ("first", "second")]
    assert [len(each.split()) for each in keys] == [1, 0]


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("kind", ["node", "subgraph", "task"])
def test_an_idempotency_key_outlives_the_checkpoints_that_a_crash_loses(tmp_path, kind, durability):
    keys = [run_python(DIES, tmp_path / "t.db", kind, durability, life) for life in ("first", "second")]
    assert len(set("".join(keys).split())) == 1
    with SqliteSaver(tmp_path / "t.db") as saver:
        assert saver.get_thread("1").status == "done"


async def test_an_answer_that_is_stopped_at_once_shows_the_work_that_a_crash_left():
    slow, saver, left = Gate("slow"), InMemorySaver(), thread("left")

    async def asks(state):
        return {"log": [interrupt("?")]}

    graph = side_by_side(("quick", Counted("quick")), ("asks", asks), ("slow", slow)).compile(saver)
    running = asyncio.create_task(graph.ainvoke({"log": ["in"]}, T))
    await slow.reached.wait()
    await quiet()
    await saver.acopy_thread("1", "left")  # In the middle of a step, as a crash would leave it.
    slow.open.set()
    await running
    control = RunControl()
    control.request_drain()
    with pytest.raises(GraphDrained):
        await graph.ainvoke(Command(resume="yes"), left, control=control)
    assert (await graph.aget_state(left)).values == {"log": ["in", "quick"]}
    assert await graph.ainvoke(None, left) == {"log": ["in", "quick", "yes", "slow"]}


class DeclinedError(Exception):
    def __init__(self, card, *, code):
        super().__init__(f"{card} was declined")
        self.code = code


def test_after_its_handler_fails_only_the_handler_runs_again(saver):
    calls = []

    def node(state):
        calls.append("node")
        raise DeclinedError("visa", code=51)

    def handler(state, error: NodeError):
        calls.append("handler")
        if calls.count("handler") == 1:
            raise ConnectionError
        return {"log": [type(error.error).__name__, str(error.error), error.error.code]}

    graph = line(("n", node), error_handler=handler).compile(saver)
    with pytest.raises(ConnectionError):
        graph.invoke({}, T)
    assert graph.invoke(None, T) == {"log": ["DeclinedError", "visa was declined", 51]}
    assert calls == ["node", "handler", "handler"]


def test_a_handler_and_a_router_do_not_get_the_results_of_their_nodes_calls(saver):
    echo, fails = task(lambda text: text), [True]

    def node(state):
        raise ValueError(echo("node").result())

    def handler(state):
        return {"log": [echo("handler").result(), interrupt("?")]}

    def router(state):
        if fails and fails.pop():
            raise ConnectionError
        return [] if echo("router").result() == "router" else "unknown"

    builder = side_by_side(("n", node), ("m", lambda _: echo("m").result() and None), error_handler=handler)
    graph = (
        builder.add_conditional_edges("m", router).add_conditional_edges("n", lambda _: "m").compile(saver)
    )
    with pytest.raises(ConnectionError):
        graph.invoke({}, T)
    graph.invoke(None, T)
    assert graph.invoke(Command(resume="yes"), T) == {"log": ["handler", "yes"]}


def test_a_subgraph_that_stores_nothing_finishes_before_a_drain(saver):
    control, second = RunControl(), Counted("second")
    child = line(("first", lambda _: control.request_drain()), ("second", second)).compile(checkpointer=False)
    graph = line(("child", child), "after").compile(saver)
    with pytest.raises(GraphDrained):
        graph.invoke({}, T, control=control)
    assert (second.calls, graph.get_state(T).next) == (1, ("after",))


def test_a_frozen_exception_reaches_the_caller():
    @dataclass(frozen=True)
    class FrozenError(Exception):
        code: int

    def node(state):
        raise FrozenError(3)

    with pytest.raises(FrozenError):
        line(("n", node)).compile().invoke({})
