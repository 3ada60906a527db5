"""Threads that one version of a graph paused, and the next has to continue."""

import operator
from dataclasses import dataclass, field
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from pydantic import BaseModel

from aiograph import START, Command, Formerly, SqliteSaver, StateGraph, interrupt
from aiograph.errors import MissingNodeError
from aiograph.graph import MessagesState
from aiograph.prebuilt import ToolNode
from tests.support import Counted, Log, add, line, run_python, thread

T = thread()


def ask(state):
    return {"log": [interrupt("?")]}


def problems(graph):
    return [(problem.thread_id, problem.reason) for problem in graph.check_threads()]


def test_a_node_that_is_gone(saver):
    line("a", ("pay", ask), "z").compile(saver).invoke({}, T)
    line("a").compile(saver).invoke({}, thread("finished"))
    graph = line("a", "pay_out", "z").compile(saver)
    assert problems(graph) == [("1", "missing_node")]
    assert "'pay_out'" in graph.check_threads()[0].message
    for input in (None, Command(resume="yes")):
        with pytest.raises(MissingNodeError, match="update_state"):
            graph.invoke(input, T)
    graph.update_state(T, None, as_node="pay_out")
    assert graph.invoke(None, T) == {"log": ["a", "z"]}


def test_former_names_keep_the_question_the_join_and_the_subgraphs_progress(saver):
    def build(side, child, question, **former):
        inner = add(StateGraph(Log), [("first", first)]).add_edge(START, "first")
        inner.add_node(question, ask, former_names=former.get(question, ())).add_edge("first", question)
        builder = StateGraph(Log).add_node(side, Counted(side), former_names=former.get(side, ()))
        builder.add_node(child, inner.compile(), echo=False, former_names=former.get(child, ()))
        add(builder, ["wait", "end"]).add_edge(START, side).add_edge(START, "wait").add_edge("wait", child)
        return builder.add_edge([side, child], "end").compile(saver)

    first = Counted("first")
    (question,) = build("side", "child", "q").invoke({}, T)["__interrupt__"]
    assert problems(build("side", "child", "q2")) == [("1", "missing_node")]
    graph = build("side2", "child2", "q2", side2=["side"], child2=["child"], q2=["q"])
    assert problems(graph) == []
    assert graph.invoke(Command(resume={question.id: "yes"}), T)["log"] == [
        "side",
        "wait",
        "first",
        "yes",
        "end",
    ]
    assert first.calls == 1


def test_a_renamed_key_and_an_added_one(saver):
    @dataclass
    class Later:
        trail: Annotated[list, operator.add, Formerly("log")] = field(default_factory=list)
        tags: Annotated[list, operator.add] = field(default_factory=lambda: ["new"])
        tier: str = "basic"

    class Forgetful(TypedDict):
        trail: list

    line("a", "b").compile(saver, interrupt_before=["b"]).invoke({}, T)
    assert problems(line("a", "b", schema=Forgetful).compile(saver)) == [("1", "missing_key")]
    graph = line("a", ("b", lambda state: {"trail": [state.tier]}), schema=Later).compile(saver)
    assert problems(graph) == []
    assert graph.invoke(None, T) == {"trail": ["a", "basic"], "tags": ["new"], "tier": "basic"}
    assert [write.node for write in graph.get_key_history(T, "trail")] == ["b", "a"]


def test_state_that_no_longer_fits(saver):
    class Stricter(BaseModel):
        log: list
        account: int

    line("a", "b").compile(saver, interrupt_before=["b"]).invoke({}, T)
    assert problems(line("a", "b", schema=Stricter).compile(saver)) == [("1", "invalid_state")]


def test_a_class_that_is_gone_and_a_graph_of_another_name(tmp_path):
    code = """
        import dataclasses, sys, aiograph
        from tests.support import line, thread
        @dataclasses.dataclass
        class Vanished:
            n: int
        graph = line("a").compile(aiograph.SqliteSaver(sys.argv[1]), name="old")
        graph.invoke({"value": Vanished(1)}, thread())
    """
    run_python(code, tmp_path / "t.db")
    with SqliteSaver(tmp_path / "t.db") as saver:
        graph = line("a").compile(saver)
        assert problems(graph) == []
        assert [problem.reason for problem in graph.check_threads(every_graph=True)] == ["unknown_class"]


def test_a_graph_that_is_paused_inside_a_tool_is_checked_and_can_be_edited(saver):
    def agent(name):
        child = line((name, ask)).compile()

        def delegate() -> str:
            """Ask the child."""
            return str(child.invoke({})["log"])

        return line(("tools", ToolNode([delegate])), schema=MessagesState).compile(saver)

    graph = agent("ask")
    graph.invoke({"messages": AIMessage("", tool_calls=[{"name": "delegate", "args": {}, "id": "1"}])}, T)
    assert graph.check_threads() == []
    assert ["'ask' is due" in problem.message for problem in agent("renamed").check_threads()] == [True]
    graph.update_state(graph.get_state(T, subgraphs=True).tasks[0].state.config, {"log": ["edit"]})
    assert graph.invoke(Command(resume="yes"), T)["messages"][-1].content == "['edit', 'yes']"
