"""Long namespaces are stored under short keys, and behave as any other."""

import os
import shutil

import pytest

from aiograph.checkpoint import InMemorySaver, open_saver
from aiograph.checkpoint.base import threads_of
from aiograph.types import Command, Send, interrupt
from tests.checkpoint.deep import innermost, nest
from tests.checkpoint.test_format import FORMATS
from tests.support import line, thread


def place_of(snapshot):
    return {"configurable": {"thread_id": "1", "checkpoint_ns": ns_of(snapshot)}}


def ns_of(snapshot):
    return snapshot.config["configurable"]["checkpoint_ns"]


def answer(graph, *answers, config=None):
    return [graph.invoke(Command(resume=each), config or thread()) for each in answers][-1]["value"]


def test_ten_times_the_depth_takes_ten_times_the_space(tmp_path):
    def size(depth):
        with open_saver(path := str(tmp_path / f"{depth}.db")) as saver:
            nest(depth, saver).invoke({"value": []}, thread())
        return os.path.getsize(path)

    assert size(150) < 10 * size(15)


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_the_innermost_of_90_graphs_is_read_edited_and_resumed(saver, durability):
    graph = nest(90, saver)
    graph.invoke({"value": []}, thread(), durability=durability)
    paused = innermost(graph, thread())
    parts = ns_of(paused).split("|")
    assert [*paused.metadata["parents"]] == ["|".join(parts[:depth]) for depth in range(90)]
    stored = {each.config["configurable"]["checkpoint_ns"] for each in saver.list(thread())}
    assert stored == {*paused.metadata["parents"], ns_of(paused)}
    graph.update_state(paused.config, {"value": ["edited"]})
    assert answer(graph, "a", "b") == ["edited", "a", "b"]


def test_a_deep_history_is_filtered_and_rewound(saver):
    graph = nest(20, saver)
    graph.invoke({"value": []}, thread())
    paused = innermost(graph, thread())
    assert answer(graph, "a", "b") == ["a", "b"]
    parents, steps = paused.metadata["parents"], [2, 1, 0, -1]
    for wanted, expected in [(parents, steps), ({**parents, "": "another"}, [])]:
        found = graph.get_state_history(place_of(paused), filter={"parents": wanted})
        assert [each.metadata["step"] for each in found] == expected
    graph.invoke(None, paused.config)
    assert answer(graph, "c", "d") == ["c", "d"]


@pytest.mark.parametrize("remembers", [None, 12])
def test_a_deep_thread_is_pruned_copied_and_rolled_back(saver, remembers):
    graph = nest(20, saver, remembers)
    graph.invoke({"value": []}, thread())
    answer(graph, "a", "b")
    graph.invoke({"value": ["again"]}, thread())
    assert saver.prune(["1"], keep_last=1)
    answer(graph, "undone")
    saver.rollback_run("1", saver.list_runs("1")[0].run_id)
    saver.copy_thread("1", "copy")
    assert answer(graph, "c", "d") == answer(graph, "c", "d", config=thread("copy")) == ["again", "c", "d"]


async def test_namespaces_that_begin_alike_are_told_apart():
    name, saver = "n" * 300, InMemorySaver()
    builder = line("start").add_node(name, line(("ask", lambda state: interrupt(state["value"]))).compile())
    builder.add_conditional_edges("start", lambda _: [Send(name, {"value": n}) for n in range(3)])
    await (graph := builder.compile(saver)).ainvoke({}, thread())
    inner = [task.state for task in (await graph.aget_state(thread(), subgraphs=True)).tasks]
    assert [each.values["value"] for each in inner] == [0, 1, 2]
    assert await threads_of(saver).namespaces("1", ns_of(inner[1])) == [ns_of(inner[1])]


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_history_goes_on(path, version):
    shutil.copy(FORMATS / f"{version}-deep.sqlite", path)
    with open_saver(path) as saver:
        graph = nest(9, saver)
        answer(graph, "a")
        place = place_of(innermost(graph, thread()))
        assert answer(graph, "b") == ["a", "b"]
        history = [*graph.get_state_history(place)]
        assert [each.metadata["step"] for each in history] == [2, 1, 0, -1]
        assert [*graph.get_state_history(place, oldest_first=True)] == history[::-1]
        assert [*graph.get_state_history(place, before=history[1].config)] == history[2:]
        assert [graph.get_state(each.config).values for each in history] == [s.values for s in history]
        assert len([*saver.list(place)]) == 4
