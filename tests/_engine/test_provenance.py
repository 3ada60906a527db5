import pytest

from aiograph import interrupt
from tests.support import line, side_by_side, thread

T = thread()


def told(graph, config=T, key="log"):
    return [(w.step, w.node, w.update, w.value) for w in graph.get_key_history(config, key)][::-1]


def test_writes_edits_and_forks(saver):
    graph = line("a", ("quiet", lambda _: {"value": 1}), "b").compile(saver)
    graph.invoke({"log": ["in"]}, T)
    end = graph.get_state(T).config
    first = [(0, "__start__", ["in"], ["in"]), (1, "a", ["a"], ["in", "a"])]
    assert told(graph) == [*first, (3, "b", ["b"], ["in", "a", "b"])]
    assert told(graph, key="value") == [(2, "quiet", 1, 1)]
    past = next(s.config for s in graph.get_state_history(T) if s.next == ("b",))
    graph.update_state(past, {"log": ["edit"]})
    assert told(graph) == [*first, (3, None, None, ["in", "a", "edit"])]
    assert told(graph, end)[-1][1] == "b"
    newest = next(graph.get_key_history(T, "log"))
    assert (newest.source, newest.config) == ("update", graph.get_state(T).config)


def test_work_that_finished_beside_an_abandoned_question_is_credited(saver):
    graph = side_by_side("a", ("ask", lambda _: interrupt("?")), "b").compile(saver)
    graph.invoke({}, T)
    graph.invoke({}, T, interrupt_before="*")
    assert [(node, update) for _, node, update, _ in told(graph)] == [("a", ["a"]), ("b", ["b"])]


def test_an_unknown_key_and_an_unknown_thread(saver):
    graph = line("a").compile(saver)
    assert told(graph) == []
    graph.invoke({}, T)
    with pytest.raises(ValueError, match="'log'"):
        told(graph, key="lgo")
