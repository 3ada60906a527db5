import asyncio
import contextvars
import gc
import threading
import weakref
from dataclasses import dataclass

import anyio
import pytest
import uvloop
from blockbuster import blockbuster_ctx

from aiograph import finish_on_cancel, inline
from aiograph.errors import GraphDrained, NodeCancelledError, UnstorableValueError
from aiograph.graph import END, START, StateGraph
from aiograph.runtime import RunControl
from aiograph.types import Send
from tests.support import Counted, Gate, Log, add, line, other_tasks, quiet, side_by_side, thread

T = thread()
variable = contextvars.ContextVar("variable", default="unset")


def eager_loop():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(getattr(asyncio, "eager_task_factory", None))
    return loop


@pytest.mark.parametrize("make_loop", [asyncio.new_event_loop, uvloop.new_event_loop, eager_loop])
def test_thousands_of_runs_share_one_graph(make_loop):
    async def echo(state):
        await asyncio.sleep(0)
        return {"log": [state["value"]]}

    graph = side_by_side(("a", echo), ("b", echo)).compile()

    async def main():
        return await asyncio.gather(*(graph.ainvoke({"value": n}) for n in range(2000)))

    with asyncio.Runner(loop_factory=make_loop) as runner:
        assert [result["log"] for result in runner.run(main())] == [[n, n] for n in range(2000)]


async def test_two_hundred_blocking_nodes_run_at_once():
    everyone = threading.Barrier(200, timeout=60)
    builder = StateGraph(Log).add_node("block", lambda _: {"log": [everyone.wait()]})
    graph = builder.add_conditional_edges(START, lambda _: [Send("block", 0)] * 200).compile()
    assert sorted((await graph.ainvoke({}))["log"]) == [*range(200)]


async def test_sync_code_runs_off_the_loop_unless_it_is_marked_inline():
    seen = {}

    def noting(name, answer=None):
        return lambda _: seen.update({name: threading.get_ident()}) or answer

    builder = line(("node", noting("node")), ("async", Counted("async")), ("cheap", inline(noting("cheap"))))
    await builder.add_conditional_edges("async", noting("router", END)).compile().ainvoke({})
    assert threading.get_ident() == seen.pop("cheap")
    assert len(seen) == 2
    assert threading.get_ident() not in seen.values()


async def test_nothing_blocks_the_loop(saver):
    graph = side_by_side("a", ("b", Counted("b"))).compile(saver)
    await graph.ainvoke({}, thread("warm"))
    with blockbuster_ctx() as guard:
        guard.functions["threading.Lock.acquire"].deactivate()  # Short critical sections are no I/O.
        await graph.ainvoke({}, T)
        await graph.aupdate_state(T, {"value": 1})
        assert len([s async for s in graph.aget_state_history(T)]) == 4


@pytest.mark.parametrize("call", ["invoke", "ainvoke"])
@pytest.mark.parametrize("limit", [None, 1])
async def test_context_variables_reach_a_node_and_do_not_leave_it(call, limit):
    def sync_node(state):
        seen = variable.get()
        variable.set("leaked")
        return {"log": [seen]}

    async def async_node(state):
        return sync_node(state)

    builder = line(("a", sync_node), ("b", async_node), ("c", sync_node), ("d", async_node))
    graph = add(builder, [("e", async_node)]).add_edge("c", "e").compile()
    variable.set("caller")
    result = getattr(graph, call)({}, {"max_concurrency": limit})
    assert (await result if call == "ainvoke" else result)["log"] == ["caller"] * 5
    assert variable.get() == "caller"


async def test_a_failure_cancels_siblings_and_keeps_finished_ones(saver):
    slow, done = Gate("slow"), Counted("done")
    errors = {"first": KeyError("first"), "second": OSError("second")}

    def failing(name):
        async def fail(state):
            await slow.reached.wait()
            if name in errors:
                raise errors.pop(name)

        return name, fail

    first, second = errors.values()
    graph = side_by_side(("done", done), failing("first"), failing("second"), ("slow", slow)).compile(saver)
    with pytest.raises(KeyError) as caught:
        await graph.ainvoke({}, T)
    assert caught.value is first
    assert first.__notes__[0] == "In node 'first', step 1, thread '1'"
    assert first.other_errors == (second,)
    assert "'second' also failed" in first.__notes__[1]
    assert slow.cancelled
    assert not other_tasks()
    state = await graph.aget_state(T)
    assert (state.values, state.next) == ({"log": ["done"]}, ("first", "second", "slow"))
    slow.open.set()
    assert await graph.ainvoke(None, T) == {"log": ["done", "slow"]}
    assert done.calls == 1


async def consume(stream):
    return [chunk async for chunk in stream]


@pytest.mark.parametrize("through", ["asyncio", "anyio"])
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("durability", ["async", "exit"])
async def test_cancelling_leaves_no_task_and_starts_no_later_node(saver, through, streaming, durability):
    gate, first, later = Gate(), Counted("first"), Counted("later")
    inner = line(("first", first), ("gate", gate), ("later", later)).compile()

    async def outer(state):
        return await inner.ainvoke(state)

    graph = line(("outer", outer)).compile(saver)

    async def call():
        options = {"durability": durability}
        await (consume(graph.astream({}, T, **options)) if streaming else graph.ainvoke({}, T, **options))

    if through == "asyncio":
        task = asyncio.create_task(call())
        await gate.reached.wait()
        while task.cancel():
            await asyncio.sleep(0)
        assert task.cancelled()
    else:
        async with anyio.create_task_group() as group:
            group.start_soon(call)
            await gate.reached.wait()
            group.cancel_scope.cancel()
    assert gate.cancelled
    assert not other_tasks()
    assert later.calls == 0
    gate.open.set()
    assert await graph.ainvoke(None, T, on_busy="reject") == {"log": ["first", "gate", "later"]}
    assert first.calls == 1


async def test_a_cancelled_sync_node_is_abandoned_with_its_inner_graph(saver):
    started, release, ended, later = asyncio.Event(), threading.Event(), threading.Event(), Counted("later")
    loop = asyncio.get_running_loop()

    def block(state):
        loop.call_soon_threadsafe(started.set)
        release.wait(30)

    inner = line(("block", block), ("later", later)).compile(checkpointer=False)

    def outer(state):
        try:
            return inner.invoke({"log": ["dropped"]})
        finally:
            ended.set()

    graph = line(("outer", outer)).compile(saver)
    task = asyncio.create_task(graph.ainvoke({}, T))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    release.set()
    assert await asyncio.to_thread(ended.wait, 30)
    assert (later.calls, graph.get_state(T).values) == (0, {"log": []})


async def test_an_abandoned_stream_starts_no_further_step():
    second = Counted("second")
    graph = line("first", ("second", second)).compile()
    stream = graph.astream({})
    assert await anext(stream) == {"first": {"log": ["first"]}}
    await quiet()
    del stream
    gc.collect()
    await quiet()
    assert second.calls == 0
    assert not other_tasks()


@pytest.mark.parametrize("sibling", [False, True])
async def test_a_node_marked_to_finish_commits_although_its_run_is_cancelled(saver, sibling):
    pay, other, after = finish_on_cancel(Gate("paid")), Gate("other"), Counted("after")
    builder = side_by_side(("pay", pay), *[("other", other)] * sibling)
    graph = add(builder, [("after", after)]).add_edge("pay", "after").compile(saver)
    task = asyncio.create_task(graph.ainvoke({}, T))
    await pay.reached.wait()
    task.cancel()
    await quiet()
    assert not task.done()
    pay.open.set()
    await asyncio.wait([task])
    assert task.cancelled()
    assert (graph.get_state(T).values["log"], after.calls, other.cancelled) == (["paid"], 0, sibling)
    other.open.set()
    assert (await graph.ainvoke(None, T))["log"] == ["paid", *["other"] * sibling, "after"]
    assert pay.calls == 1


async def test_a_node_that_raises_cancelled_has_failed():
    graph = line(("n", Counted("n", 1, asyncio.CancelledError))).compile()
    with pytest.raises(NodeCancelledError, match="'n'"):
        await graph.ainvoke({})


def test_draining_stops_at_a_barrier_at_any_depth(saver):
    control = RunControl()
    child = line(("a", lambda _: control.request_drain("deploy") or {"log": ["a"]}), "b").compile()
    graph = line(("child", child), "c").compile(saver)
    with pytest.raises(GraphDrained) as caught:
        graph.invoke({}, T, control=control)
    assert caught.value.reason == "deploy"
    assert graph.invoke(None, T) == {"log": [*"abc"]}


@pytest.mark.parametrize("parallel", [False, True])
def test_an_unstorable_write_names_its_node_and_the_thread_goes_on(saver, parallel):
    values = ["fine", {"lock": threading.Lock()}]
    graph = side_by_side(("bad", lambda _: {"value": values.pop()}), *"x" * parallel).compile(saver)
    with pytest.raises(UnstorableValueError, match=r"(?s)(?=.*bad)(?=.*value)(?=.*lock)"):
        graph.invoke({}, T)
    assert graph.invoke(None, T) == {"log": ["x"] * parallel, "value": "fine"}


@pytest.mark.parametrize(("durability", "seen", "kept"), [("sync", 3, 4), ("exit", 0, 1)])
def test_durability_says_when_checkpoints_are_written(saver, durability, seen, kept):
    def count(state):
        # From a thread without the node's context, as another process would look.
        found = []
        looker = threading.Thread(target=lambda: found.extend(graph.get_state_history(T)))
        looker.start()
        looker.join()
        return {"value": len(found)}

    graph = line("a", ("count", count)).compile(saver)
    assert (
        graph.invoke({}, T, durability=durability)
        == graph.get_state(T).values
        == {"log": ["a"], "value": seen}
    )
    assert len([*graph.get_state_history(T)]) == kept


def test_secrets_in_the_config_are_not_stored(saver):
    graph = line("a").compile(saver)
    graph.invoke({}, {"configurable": {"thread_id": 1, "api_key": "secret"}, "metadata": {"user": "u"}})
    assert "secret" not in repr([*graph.get_state_history(T)])
    assert graph.get_state(T).metadata["user"] == "u"


@pytest.mark.parametrize("mode", ["values", "updates"])
@pytest.mark.parametrize("stored", [False, True])
async def test_states_are_freed_without_the_garbage_collector(saver, stored, mode):
    @dataclass
    class Payload:
        step: int

    made = []

    async def node(state):
        made.append(weakref.ref(payload := Payload(len(made))))
        return {"value": payload}

    builder = line(("a", node)).add_conditional_edges("a", inline(lambda _: "a" if len(made) < 5 else []))
    gc.disable()
    try:
        await builder.compile(saver if stored else None).ainvoke({}, T, stream_mode=mode)
        await quiet()
        assert [ref() for ref in made] == [None] * 5
    finally:
        gc.enable()
