import asyncio
import operator
from typing import Annotated, TypedDict

import pytest

from aiograph.errors import InvalidUpdateError, ThreadBusyError
from aiograph.graph import START, StateGraph
from aiograph.types import Command, Overwrite, Send, interrupt
from tests.support import Counted, Log, add, line, side_by_side, thread

T = thread()
PARALLEL = ["parallel_1", "parallel_2", "parallel_3"]


def child_of(schema, write):
    builder = StateGraph(schema).add_edge(START, "child_start").add_edge(PARALLEL, "child_end")
    for name in ["child_start", *PARALLEL, "child_end"]:
        builder.add_node(name, lambda _, name=name: write(name))
    for name in PARALLEL:
        builder.add_edge("child_start", name)
    return builder.compile()


def parent_of(child, schema=Log, **options):
    builder = add(line("parent_start", schema=schema), [("child", child)], **options)
    return add(builder, ["parent_end"]).add_edge("parent_start", "child").add_edge("child", "parent_end")


@pytest.mark.parametrize(("echo", "starts"), [(True, 2), (False, 1)])
def test_what_a_child_gives_back(echo, starts):
    graph = parent_of(child_of(Log, lambda name: {"log": [name]}), echo=echo).compile()
    expected = [*["parent_start"] * starts, "child_start", *PARALLEL, "child_end", "parent_end"]
    assert graph.invoke({})["log"] == expected


def test_only_shared_keys_pass():
    class Child(TypedDict):
        value: Annotated[list, operator.add]
        private: int

    def write(name):
        return {"value": [int(name[-1]) * 10]} if name in PARALLEL else {"private": 1}

    graph = parent_of(child_of(Child, write)).compile(strict=True)
    assert graph.invoke({}) == {"log": ["parent_start", "parent_end"], "value": [10, 20, 30]}


def test_a_child_that_shares_no_key_is_refused_unless_it_is_sent_to():
    class Child(TypedDict):
        other: int

    child = child_of(Child, lambda _: None)
    with pytest.raises(ValueError, match=r"(?s)No key is shared.*\['log', 'value'\].*\['other'\].*async def"):
        parent_of(child).compile()
    builder = add(StateGraph(Log), [("child", child)])
    builder.add_conditional_edges(START, lambda _: Send("child", {"other": 1}))
    assert builder.compile().invoke({}) == {"log": []}


def test_parallel_children_without_echo_may_read_one_key():
    class State(TypedDict):
        text: str
        upper: str
        size: int

    upper = line(("u", lambda s: {"upper": s["text"].upper()}), schema=State).compile()
    size = line(("s", lambda s: {"size": len(s["text"])}), schema=State).compile()
    graph = side_by_side(("upper", upper), ("size", size), schema=State, echo=False).compile()
    assert graph.invoke({"text": "ab"}) == {"text": "ab", "upper": "AB", "size": 2}


@pytest.mark.parametrize("durability", ["async", "sync", "exit"])
def test_own_writes_survive_a_pause(saver, durability):
    reset = ("reset", lambda _: {"log": Overwrite(["reset"]), "value": 1})
    child = line(reset, "a", ("ask", lambda _: {"log": [interrupt("?")]})).compile()
    graph = parent_of(child, echo=False).compile(saver)
    graph.invoke({}, T, durability=durability)
    result = graph.invoke(Command(resume="yes"), T, durability=durability)
    assert result == {"log": ["reset", "a", "yes", "parent_end"], "value": 1}


@pytest.fixture(params=["node", "sync", "async"])
def paused(saver, request):
    """A grandchild of four nodes, paused in the fourth."""
    nodes = [Counted(name) for name in "abc"]
    inner = line(*((n.name, n) for n in nodes), ("d", lambda _: {"log": [interrupt("?")]})).compile()

    async def call(state):
        return await inner.ainvoke(state)

    action = {"node": inner, "sync": lambda state: inner.invoke(state), "async": call}[request.param]
    graph = line(("outer", line(("inner", action)).compile())).compile(saver)
    assert [q.value for q in graph.invoke({}, T)["__interrupt__"]] == ["?"]
    state = graph.get_state(T, subgraphs=True).tasks[0].state.tasks[0].state
    assert (state.values, state.next) == ({"log": ["a", "b", "c"]}, ("d",))
    return graph, nodes, graph.get_state(graph.get_state(T).tasks[0].state).tasks[0].state


def test_resuming_a_grandchild_repeats_nothing(paused):
    graph, nodes, _ = paused
    assert graph.invoke(Command(resume="d"), T) == {"log": [*"abcd"]}
    assert [node.calls for node in nodes] == [1, 1, 1]


@pytest.mark.parametrize("finished", [False, True])
def test_rewinding_inside_a_grandchild_runs_only_what_follows(paused, finished):
    graph, nodes, inner = paused
    if finished:
        graph.invoke(Command(resume="first"), T)
    past = next(s for s in graph.get_state_history(inner) if s.next == ("c",))
    assert "__interrupt__" in graph.invoke(None, past.config)
    assert [node.calls for node in nodes] == [1, 1, 2]
    assert graph.invoke(Command(resume="second"), T) == {"log": [*"abc", "second"]}


def test_editing_inside_a_grandchild(paused):
    graph, _, inner = paused
    graph.update_state(inner, {"log": ["edit"]})
    assert graph.invoke(Command(resume="d"), T) == {"log": [*"abc", "edit", "d"]}


def test_editing_as_a_grandchilds_node_skips_it(paused):
    graph, _, inner = paused
    config = graph.update_state(inner, {"log": ["instead"]}, as_node="d")
    assert graph.invoke(None, config) == {"log": [*"abc", "instead"]}


def test_a_breakpoint_inside_a_child(saver):
    graph = line(("child", line("a", "b").compile(interrupt_before=["b"])), "after").compile(saver)
    assert graph.invoke({}, T) == {"log": []}
    assert graph.invoke(None, T) == {"log": ["a", "b", "after"]}


@pytest.mark.parametrize(
    ("where", "how"),
    [
        *(("beside", how) for how in ("plain", "by id", "with an update", "repeated")),
        *((where, "plain") for where in ("deeper", "in one node")),
    ],
)
async def test_an_answer_passes_no_breakpoint_of_a_child(saver, where, how):
    guarded, flaky = Counted("b"), Counted("yes", failures=how == "repeated")
    child = line("a", ("b", guarded)).compile(interrupt_before=["b"])

    async def ask(state):
        return await flaky(interrupt("?"))

    async def both(state):
        results = await asyncio.gather(child.ainvoke({}), line(("ask", ask)).compile().ainvoke({}))
        return {"log": [entry for result in results for entry in result["log"]]}

    nodes = {
        "beside": [("child", child), ("ask", ask)],
        "deeper": [("child", line(("child", child)).compile()), ("ask", ask)],
        "in one node": [("both", both)],
    }
    graph = side_by_side(*nodes[where]).compile(saver)
    (question,) = (await graph.ainvoke({}, T))["__interrupt__"]
    update = {"value": 1} if how == "with an update" else None
    answer = Command(resume={question.id: "yes"} if how == "by id" else "yes", update=update)
    if how == "repeated":
        with pytest.raises(ConnectionError):
            await graph.ainvoke(answer, T, request_key="k")
    assert "__interrupt__" not in await graph.ainvoke(answer, T, request_key="k")
    assert (guarded.calls, flaky.calls) == (0, 1 + flaky.failures)
    assert (await graph.ainvoke(None, T))["log"] == ["a", "b", "yes"]


def test_a_resume_passes_a_breakpoint_of_a_child_if_nothing_was_asked(saver):
    graph = line(("child", line("a", "b").compile(interrupt_before=["b"]))).compile(saver)
    graph.invoke({}, T)
    assert graph.invoke(Command(resume="go"), T) == {"log": ["a", "b"]}


@pytest.mark.parametrize(("checkpointer", "expected"), [(True, [1, 2, 3, 4]), (None, [1, 1, 1, 1])])
def test_a_child_can_remember_earlier_calls(saver, checkpointer, expected):
    child = line("turn").compile(checkpointer)

    def twice(state):
        first = len(child.invoke({})["log"])
        second = len(child.invoke({})["log"])
        interrupt("?")
        return {"log": [first, second]}

    graph = line(("twice", twice)).compile(saver)
    for _ in range(2):
        graph.invoke({}, T)
        result = graph.invoke(Command(resume="go"), T)
    assert result["log"] == expected


async def test_a_remembering_child_cannot_overlap_itself(saver):
    child = line("turn").compile(checkpointer=True)

    async def both(state):
        return {"log": await asyncio.gather(child.ainvoke({}), child.ainvoke({}), return_exceptions=True)}

    async def kinds(state):
        return {"log": [type(item).__name__ for item in (await both(state))["log"]]}

    graph = line(("kinds", kinds)).compile(saver)
    assert (await graph.ainvoke({}, T))["log"] == ["dict", ThreadBusyError.__name__]


def test_a_child_that_stores_nothing_starts_over_and_still_gets_its_answer(saver):
    first = Counted("a")
    child = line(("a", first), ("ask", lambda _: {"log": [interrupt("?")]})).compile(checkpointer=False)
    graph = line(("child", child)).compile(saver)
    graph.invoke({}, T)
    assert graph.invoke(Command(resume="yes"), T) == {"log": ["a", "yes"]}
    assert first.calls == 2


def test_commands_from_parallel_tasks_all_reach_the_parent(saver):
    def hand_off(name):
        return name, lambda _: Command(graph=Command.PARENT, update={"log": [name]}, goto=name.upper())

    child = side_by_side(hand_off("a"), hand_off("b")).compile()
    graph = add(line(("child", child)), "AB").compile(saver)
    assert graph.invoke({}, T) == {"log": [*"abAB"]}


def test_two_commands_that_write_one_plain_key_of_the_parent_are_reported():
    tasks = [
        (name, lambda _, name=name: Command(graph=Command.PARENT, update={"value": name})) for name in "ab"
    ]
    builder = line(("child", side_by_side(*tasks).compile()))
    with pytest.warns(RuntimeWarning, match="write the key 'value'"):
        assert builder.compile().invoke({})["value"] == "b"
    with pytest.raises(InvalidUpdateError, match="write the key 'value'"):
        builder.compile(strict=True).invoke({})


def test_a_graph_with_its_own_thread_is_independent_of_the_node_that_calls_it(saver):
    helper = line("helper").compile(saver)
    graph = line(("n", lambda _: {"value": helper.invoke({}, thread("other"))["log"]})).compile(saver)
    graph.invoke({}, T)
    assert graph.invoke({}, T)["value"] == helper.get_state(thread("other")).values["log"] == ["helper"] * 2


def test_values_shows_a_finished_sibling_at_a_subgraphs_breakpoint(saver):
    child = line("x", "y").compile(interrupt_before=["y"])
    graph = side_by_side(("child", child), "sibling").compile(saver)
    assert [*graph.stream({"log": []}, T, stream_mode="values")][-1] == {"log": ["sibling"]}
