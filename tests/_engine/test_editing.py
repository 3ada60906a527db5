import operator
from typing import Annotated, TypedDict

import pytest

from aiograph.errors import CheckpointNotFoundError, InvalidUpdateError
from aiograph.graph import END, START
from aiograph.types import Command, StateUpdate, interrupt
from tests.support import Counted, add, line, side_by_side, thread

T = thread()


class Crew(TypedDict):
    crew: Annotated[list, operator.add]


@pytest.fixture
def graph(saver):
    nodes = [(f"n{i}", lambda _, i=i: {"crew": [i]}) for i in range(1, 7)]
    graph = line(*nodes, schema=Crew).compile(saver, interrupt_after=["n3"])
    assert graph.invoke({"crew": []}, T) == {"crew": [1, 2, 3]}
    return graph


def before(graph, *names):
    return next(s.config for s in graph.get_state_history(T) if s.next == names)


def test_the_snapshot_of_a_pause(graph):
    state = graph.get_state(T)
    assert (state.values, state.next, state.interrupts) == ({"crew": [1, 2, 3]}, ("n4",), ())
    assert [state.metadata[key] for key in ("step", "source", "nodes")] == [3, "loop", ["n3"]]
    assert [task.name for task in state.tasks] == ["n4"]
    assert state.parent_config == before(graph, "n3")


def test_history_is_newest_first_and_can_be_reversed_filtered_and_limited(graph):
    def steps(**options):
        return [s.metadata["step"] for s in graph.get_state_history(T, **options)]

    history = [*graph.get_state_history(T)]
    assert steps() == [3, 2, 1, 0, -1]
    assert [s.created_at for s in history] == sorted((s.created_at for s in history), reverse=True)
    assert [s.tasks[0].result for s in history[1:3]] == [{"crew": [3]}, {"crew": [2]}]
    assert steps(oldest_first=True) == [-1, 0, 1, 2, 3]
    assert steps(limit=2) == [3, 2]
    assert steps(before=before(graph, "n2")) == [0, -1]
    assert steps(before=before(graph, "n2"), oldest_first=True) == [-1, 0]
    assert steps(filter={"source": "input"}) == [-1]


def test_resume(graph):
    assert graph.invoke(None, T) == {"crew": [1, 2, 3, 4, 5, 6]}
    assert graph.get_state(T).next == ()


def test_new_input_starts_again_at_the_entry(graph):
    assert graph.invoke({"crew": [66, 77]}, T) == {"crew": [1, 2, 3, 66, 77, 1, 2, 3]}


def test_rewinding_keeps_every_older_snapshot(graph):
    older = [*graph.get_state_history(T)]
    chunks = [*graph.stream(None, before(graph, "n2"), stream_mode="values")]
    assert chunks[-2:] == [{"crew": [1, 2]}, {"crew": [1, 2, 3]}]
    assert [*graph.get_state_history(T)][-len(older) :] == older


def test_an_edit_is_a_step_that_leaves_next_alone(graph):
    config = graph.update_state(T, {"crew": [66, 77]})
    state = graph.get_state(T)
    assert (state.config, state.metadata["step"], state.metadata["source"]) == (config, 4, "update")
    assert state.next == ("n4",)


@pytest.mark.parametrize(
    ("past", "as_node", "expected"),
    [
        (False, None, [1, 2, 3, 66, 77, 4, 5, 6]),
        (True, None, [1, 66, 77, 2, 3]),
        (False, "n1", [1, 2, 3, 66, 77, 2, 3]),
        (True, "n4", [1, 66, 77, 5, 6]),
    ],
)
async def test_edit_then_resume(graph, past, as_node, expected):
    config = before(graph, "n2") if past else T
    await graph.aupdate_state(config=config, values={"crew": [66, 77]}, as_node=as_node)
    assert await graph.ainvoke(input=None, config=T) == {"crew": expected}


def test_early_spellings_and_integer_thread_ids(graph):
    from aiograph.checkpoint import MemorySaver
    from aiograph.checkpoint.memory import InMemorySaver

    assert MemorySaver is InMemorySaver
    checkpoint_id = before(graph, "n2")["configurable"]["checkpoint_id"]
    state = graph.get_state({"configurable": {"thread_id": 1, "thread_ts": checkpoint_id}})
    assert state.values == {"crew": [1]}


def test_mistakes_are_explained_and_change_nothing(graph):
    history = [*graph.get_state_history(T)]
    unknown = {"configurable": {"thread_id": "1", "checkpoint_id": "nope"}}
    for call in (graph.get_state, lambda c: graph.invoke(None, c), lambda c: graph.update_state(c, {})):
        with pytest.raises(CheckpointNotFoundError, match=r"'nope'.*get_state_history"):
            call(unknown)
        with pytest.raises(ValueError, match="needs a thread_id"):
            call({})
    with pytest.raises(InvalidUpdateError, match=r"'n33'.*Did you mean 'n3'"):
        graph.bulk_update_state(T, [[StateUpdate({"crew": [9]}, "n1")], [StateUpdate({}, "n33")]])
    with pytest.raises(InvalidUpdateError, match="the edit, got int"):
        graph.update_state(T, 5)
    assert [*graph.get_state_history(T)] == history


def test_a_router_that_raised_runs_again_but_its_node_does_not(saver):
    node, answers = Counted("n1"), ["after", None]

    def route(state):
        return answers.pop() or 1 / 0

    graph = add(line(("n1", node)), ["after"]).add_conditional_edges("n1", route).compile(saver)
    with pytest.raises(ZeroDivisionError):
        graph.invoke({}, T)
    assert graph.invoke(None, T)["log"] == ["n1", "after"]
    assert node.calls == 1


def test_an_edit_keeps_a_goto(saver):
    graph = add(line(("n1", lambda _: Command(goto="b"))), "b").compile(saver, interrupt_before=["b"])
    graph.invoke({}, T)
    graph.update_state(T, {"value": 1})
    assert graph.get_state(T).next == ("b",)


def test_an_edit_asks_the_last_router_again_and_keeps_the_rest(saver):
    builder = add(line(("n", lambda _: Command(goto="c"))), "abc")
    graph = builder.add_conditional_edges("n", lambda s: s["value"]).compile(saver, interrupt_after=["n"])
    graph.invoke({"value": "a"}, T)
    for value, expected in (("b", ("b", "c")), ("c", ("c",)), (END, ("c",)), ("a", ("a", "c"))):
        graph.update_state(T, {"value": value})
        assert graph.get_state(T).next == expected


def asks(name):
    return name, lambda _: {"log": [interrupt(name)]}


def test_an_edit_keeps_a_question_and_its_finished_sibling(saver):
    sibling = Counted("sibling")
    builder = add(side_by_side(("sibling", sibling), asks("ask")), ["after"]).add_edge("sibling", "after")
    graph = builder.compile(saver)
    (question,) = graph.invoke({}, T)["__interrupt__"]
    edited = graph.update_state(T, {"log": ["edit"]})
    state = graph.get_state(T)
    assert (state.values["log"], state.next, state.interrupts) == (["sibling", "edit"], ("ask",), (question,))
    assert graph.invoke(Command(resume={question.id: "yes"}), T)["log"] == ["sibling", "edit", "yes", "after"]
    assert graph.invoke(None, edited)["log"] == ["sibling", "edit"]
    assert graph.invoke(Command(resume="no"), T)["log"] == ["sibling", "edit", "no", "after"]
    assert sibling.calls == 1


def test_an_edit_as_one_due_node_leaves_the_others_due(saver):
    graph = add(side_by_side(asks("a"), asks("b")), "c").add_edge(["a", "b"], "c").compile(saver)
    graph.invoke({}, T)
    graph.update_state(T, {"log": ["for a"]}, as_node="a")
    assert graph.get_state(T).next == ("b",)
    assert graph.invoke(Command(resume="for b"), T)["log"] == ["for a", "for b", "c"]


def test_an_edit_can_start_a_thread_and_end_one(saver):
    graph = line("a", "b").compile(saver)
    graph.update_state(T, {"log": ["in"]})
    assert (graph.get_state(T).next, graph.get_state(T).metadata["nodes"]) == (("a",), [START])
    graph.update_state(T, None, as_node=END)
    assert graph.invoke(None, T) == {"log": ["in"]}
