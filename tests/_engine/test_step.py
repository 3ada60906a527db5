import asyncio
import operator
import threading
from typing import Annotated, Literal, TypedDict

import pytest

from aiograph.errors import GraphRecursionError, InvalidUpdateError
from aiograph.graph import END, START, StateGraph
from aiograph.types import Command, Send
from tests.support import Counted, Log, add, line, side_by_side, thread


class Trail(TypedDict):
    trail: Annotated[str, lambda old, new: f"{old}+{new}"]


def trail(names, edges, **actions):
    builder = StateGraph(Trail).add_edge(START, names[0])
    for name in names:
        builder.add_node(name, actions.get(f"n{name}", lambda _, name=name: {"trail": name}))
    for source, target in edges:
        builder.add_edge(source, target)
    return builder


DIAMOND = ["12", "13", "24", "34"]
UNEVEN = [("s", "L1"), ("s", "R1"), ("R1", "R2"), ("R2", "R3")]


@pytest.mark.parametrize("call", ["invoke", "ainvoke"])
async def test_writes_reduce_in_add_order_although_sync_nodes_overlap(saver, call):
    both, third_done = threading.Barrier(2, timeout=30), threading.Event()

    def slow(state):
        both.wait()
        third_done.wait(30)
        return {"trail": "2"}

    def quick(state):
        both.wait()
        third_done.set()
        return {"trail": "3"}

    graph = trail("1234", DIAMOND, n2=slow, n3=quick).compile(saver)
    result = getattr(graph, call)({"trail": ""}, thread())
    assert (await result if call == "ainvoke" else result) == {"trail": "++1+2+3+4"}
    assert graph.get_state(thread()).metadata["step"] == 3


@pytest.mark.parametrize(
    ("names", "edges", "expected"),
    [
        ("1324", DIAMOND, "++1+3+2+4"),
        (["s", "L1", "R1", "R2", "R3", "m"], [*UNEVEN, ("L1", "m"), ("R3", "m")], "++s+L1+R1+R2+m+R3+m"),
        (["s", "L1", "R1", "R2", "R3", "m"], [*UNEVEN, (["L1", "R3"], "m")], "++s+L1+R1+R2+R3+m"),
    ],
)
def test_order_and_joins(names, edges, expected):
    assert trail(names, edges).compile().invoke({"trail": ""}) == {"trail": expected}


def test_nothing_is_visible_before_the_barrier_but_to_a_nodes_own_router():
    seen = {}
    builder = side_by_side("a", "b", ("c", lambda s: seen.update(c=s["log"])))
    builder.add_conditional_edges("b", lambda s: seen.update(router=s["log"]) or END)
    assert builder.compile().invoke({"log": ["in"]})["log"] == ["in", "a", "b"]
    assert seen == {"c": ["in"], "router": ["in", "b"]}


def test_two_writes_to_a_plain_key_conflict_and_only_one_node_runs_again(saver):
    first, keys = Counted("a"), ["log", "value"]

    async def a(state):
        return {**await first(state), "value": 1}

    graph = side_by_side(("a", a), ("b", lambda _: {keys.pop(): ["b"]})).compile(saver)
    with pytest.raises(InvalidUpdateError, match=r"'value'.*'a'.*'b'"):
        graph.invoke({}, thread())
    assert graph.invoke(None, thread()) == {"log": ["a", "b"], "value": 1}
    assert first.calls == 1


def test_a_join_rearms():
    builder = add(line("s"), "abc").add_edge("s", "a").add_edge("s", "b").add_edge(["a", "b"], "c")
    builder.add_conditional_edges("c", lambda s: "s" if len(s["log"]) < 5 else END)
    assert "".join(builder.compile().invoke({})["log"]) == "sabcsabc"


async def test_sends_reduce_after_nodes_in_the_order_sent():
    async def work(number):
        for _ in range(5 - number):
            await asyncio.sleep(0)
        return {"log": [number]}

    builder = add(StateGraph(Log), [("work", work), "plain", "after"]).add_edge("work", "after")
    builder.add_conditional_edges(START, lambda _: [*(Send("work", n) for n in range(5)), "plain"])
    assert (await builder.compile().ainvoke({}))["log"] == ["plain", 0, 1, 2, 3, 4, "after"]


@pytest.mark.parametrize("empty", [[], (), "", {}, set()], ids=repr)
def test_a_wide_fold_equals_reducing_one_by_one(empty):
    kind = type(empty)
    reducer = operator.or_ if kind in (dict, set) else operator.add

    class State(TypedDict):
        items: Annotated[kind, reducer]

    parts = [{c: c} if kind is dict else kind(c) for c in "abc"]
    builder = StateGraph(State).add_node("w", lambda part: {"items": part})
    graph = builder.add_conditional_edges(START, lambda _: [Send("w", part) for part in parts]).compile()
    assert graph.invoke({"items": empty})["items"] == reducer(reducer(parts[0], parts[1]), parts[2])
    assert not empty


def test_an_endless_loop_stops_at_the_limit_and_can_go_on(saver):
    graph = line("n").add_edge("n", "n").compile(saver)
    for total in (3, 8):
        with pytest.raises(GraphRecursionError, match=r"limit of 3.*'n'.*recursion_limit"):
            graph.invoke({} if total == 3 else None, thread(recursion_limit=3))
        assert len(graph.get_state(thread()).values["log"]) == total


def test_a_deferred_node_waits_for_everything_else():
    builder = add(line("a", "b", "c"), ["last"], defer=True).add_edge("a", "last").add_edge("b", "last")
    assert builder.compile().invoke({})["log"] == ["a", "b", "c", "last"]


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [(["a"], "sam"), (["b1"], "sbBm"), (["a", "b1"], "sabBm"), ([], "s")],
)
def test_a_taken_join_waits_only_for_branches_that_can_still_come(chosen, expected):
    builder = add(line("s"), ["a", ("b1", lambda _: {"log": ["b"]}), "B", "m"]).add_edge("b1", "B")
    builder.add_conditional_edges("s", lambda _: chosen, ["a", "b1"]).add_edge(["a", "B"], "m", wait="taken")
    assert "".join(builder.compile().invoke({})["log"]) == expected


def test_a_taken_join_fires_once_a_branch_turns_away_and_again_in_a_loop():
    def turn(state) -> Literal["b", "__end__"]:
        return "b" if "m" in state["log"] else END

    builder = add(line("s"), "axbm").add_edge("s", "a").add_edge("s", "x").add_conditional_edges("x", turn)
    builder.add_edge(["a", "b"], "m", wait="taken")
    builder.add_conditional_edges("m", lambda s: END if "b" in s["log"] else "s", ["s", END])
    assert "".join(builder.compile().invoke({})["log"]) == "saxmsaxbm"


@pytest.mark.parametrize(
    ("action", "router", "error", "message"),
    [
        (lambda _: None, lambda _: "aftr", ValueError, r"router.*'n'.*'aftr'.*Did you mean 'after'"),
        (lambda _: None, lambda _: None, ValueError, "gave None"),
        (lambda _: None, lambda _: Send("aftr", 1), ValueError, "Did you mean 'after'"),
        (lambda _: Command(goto="aftr"), None, ValueError, r"Command from node 'n'.*'after'"),
        (lambda _: "text", None, InvalidUpdateError, "Expected a dict.*node 'n', got str"),
        (lambda _: [Send("after", 1)], None, InvalidUpdateError, r"Command\(goto"),
        (lambda _: {"log": "text"}, None, TypeError, "reducer of the key 'log', on writes from node 'n'"),
    ],
)
def test_mistakes_at_run_time_are_explained_and_store_no_step(saver, action, router, error, message):
    builder = add(line(("n", action)), ["after"])
    if router:
        builder.add_conditional_edges("n", router)
    graph = builder.compile(saver)
    with pytest.raises(error, match=message):
        graph.invoke({"log": ["in"]}, thread())
    state = graph.get_state(thread())
    assert (state.values, state.next) == ({"log": ["in"]}, ("n",))
    assert error.__name__ in state.tasks[0].error


def test_an_answer_outside_the_path_map_names_the_nearest():
    graph = line("n").add_conditional_edges("n", lambda _: "stpo", {"stop": END}).compile()
    with pytest.raises(KeyError, match=r"'stpo'.*path map.*Did you mean 'stop'"):
        graph.invoke({})


def test_a_source_that_runs_twice_in_one_step_does_not_rearm_its_join():
    builder = add(StateGraph(Log), ["b", "a", "c"]).add_edge(["a", "b"], "c")
    builder.add_conditional_edges(START, lambda _: ["b", Send("a", {}), Send("a", {})])
    builder.add_conditional_edges("c", lambda state: "b" if state["log"].count("c") == 1 else [])
    assert builder.compile().invoke({})["log"] == ["b", "a", "a", "c", "b"]
