from dataclasses import dataclass
from unittest.mock import Mock

import pytest

from aiograph import InMemorySaver, Runtime, interrupt
from aiograph.graph import END
from aiograph.testing import arun_node, run_between, run_node
from tests.support import Counted, line


@dataclass
class Shop:
    currency: str


def ask(state, runtime: Runtime[Shop], writer):
    writer("asking")
    return {"log": [interrupt(f"{state['value']} {runtime.context.currency}?"), interrupt("Sure?")]}


def test_one_node_with_state_context_and_answers():
    before, saver = Counted("before"), InMemorySaver()
    graph = line(("before", before), ("ask", ask), "after").compile(saver, interrupt_before=["ask"])
    trial = run_node(graph, "ask", {"value": 5, "log": ["x"]}, context=Shop("EUR"), answers=["yes", "very"])
    assert trial.updates == [("ask", {"log": ["yes", "very"]})]
    assert trial.state == {"value": 5, "log": ["x", "yes", "very"]}
    assert (trial.questions, trial.unanswered, trial.next) == (["5 EUR?", "Sure?"], [], ("after",))
    assert trial.custom == ["asking"] * 3
    assert (before.calls, saver.list_threads()) == (0, [])


@pytest.mark.parametrize("answers", [[], ["yes"]])
async def test_it_stops_on_a_question_that_has_no_answer(answers):
    trial = await arun_node(
        line(("ask", ask)).compile(), "ask", {"value": 5}, context=Shop("$"), answers=answers
    )
    assert (trial.updates, trial.next) == ([], ("ask",))
    assert trial.unanswered == [["5 $?", "Sure?"][len(answers)]]


def test_a_stretch_follows_routers_and_takes_mocks():
    builder = line("a", "b", "c").add_node("d", Counted("d"))
    graph = builder.add_conditional_edges("c", lambda state: "d" if state["value"].ok() else END).compile()
    trial = run_between(graph, "b", "c", {"value": Mock()})
    assert ([name for name, _ in trial.updates], trial.next) == (["b", "c"], ("d",))


def test_a_node_that_a_send_feeds():
    graph = line(("work", lambda number: {"log": [number * 2]})).compile()
    assert run_node(graph, "work", {}, send=21).state == {"log": [42]}


def test_mistakes_are_named():
    graph = line("first").compile()
    with pytest.raises(ValueError, match="'first'"):
        run_node(graph, "frist", {})
    with pytest.raises(ValueError, match="No question came"):
        run_node(graph, "first", {}, answers=["yes"])
    with pytest.raises(TypeError, match="'answer'"):
        run_node(graph, "first", {}, answer="yes")
    with pytest.raises(TypeError, match=r"answers=\['yes'\]"):
        run_node(graph, "first", {}, answers="yes")
    with pytest.raises(TypeError, match="compile"):
        run_node(line("first"), "first", {})
