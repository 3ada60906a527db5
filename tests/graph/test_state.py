import enum
import subprocess
import sys
from typing import Literal, get_origin

import pytest

from aiograph.checkpoint.base import BaseCheckpointSaver
from aiograph.checkpoint.sqlite import SqliteSaver
from aiograph.graph import END, START, StateGraph
from aiograph.types import Command
from tests.support import ROOT, Log, add, line, says


def test_builders_chain_and_name_nodes_after_their_functions():
    def first(state):
        return {"log": ["first"]}

    def last(state):
        return {"log": ["last"]}

    builder = StateGraph(Log).add_sequence([first, ("second", says("second"))]).add_node(last)
    builder.set_entry_point("first").add_conditional_edges(
        "second", lambda _: True, {True: "last", False: "__end__"}
    )
    assert builder.set_finish_point("last").compile().invoke({})["log"] == ["first", "second", "last"]


def test_a_conditional_entry_and_names_that_are_enums(saver):
    class Name(enum.StrEnum):
        A = "a"

    builder = StateGraph(Log).add_node(Name.A, says("a")).set_conditional_entry_point(lambda _: Name.A)
    assert [*builder.compile(saver).stream({}, {"thread_id": 1})] == [{"a": {"log": ["a"]}}]


def test_a_compiled_graph_ignores_later_changes_to_its_builder():
    builder = line("a")
    graph = builder.compile()
    add(builder, "b").add_edge("a", "b")
    assert graph.invoke({}) == {"log": ["a"]}
    assert "b" not in graph.get_graph().nodes


def hands_off(state) -> Command[Literal["agnet"]]:
    return Command()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b: b.add_edge("agent", "tols").compile(), "unknown node 'tols'. Did you mean 'tools'"),
        (lambda b: b.add_edge(["agnet", "tools"], END).compile(), "'agnet'. Did you mean 'agent'"),
        (lambda b: b.add_conditional_edges("agent", len, ["tols"]).compile(), "Did you mean 'tools'"),
        (lambda b: b.add_node(hands_off).compile(), "Did you mean 'agent'"),
        (lambda b: b.compile(interrupt_before=["tols"]), "interrupt_before.*Did you mean 'tools'"),
        (lambda b: b.compile().invoke({}, interrupt_after=["tols"]), "interrupt_after.*'tools'"),
        (lambda b: b.add_node("agent", len), "already present"),
        (lambda b: b.add_node(END, len), "reserved"),
        (lambda b: b.add_node("a:b", len), "reserved.*'a_b'"),
        (lambda b: b.add_edge("agent", ["tools"]), "one node's name"),
        (lambda b: b.add_edge("agent", START), "lead to START"),
        (lambda b: add(StateGraph(Log), "a").compile(), r"no entrypoint.*add_edge\(START, 'a'\)"),
        (lambda b: b.add_node("sub", line("a")), r"compile\(\) first"),
        (lambda b: b.add_node("n", len, retry_polcy=1), "'retry_polcy'.*'retry_policy'"),
        (lambda b: b.compile(SqliteSaver), "Pass an instance"),
        (lambda b: b.compile().get_state({"configurable": {"thread_id": 1}}), "No checkpointer"),
    ],
)
def test_a_mistake_names_the_fix(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake(line("agent", "tools"))


def test_xray_draws_a_subgraph_as_a_box():
    graph = line("before", ("child", line("x", "y").compile())).compile()
    assert "subgraph" not in graph.get_graph().draw_mermaid()
    box = graph.get_graph(xray=True).draw_mermaid().partition("subgraph ")[2].partition("\tend")[0]
    assert all(name in box for name in ("child", "x", "y"))
    assert "before" not in box
    assert [name for name, _ in graph.get_subgraphs()] == ["child"]


TYPED = """
from typing import TypedDict
from aiograph.graph import StateGraph
from aiograph.runtime import Runtime

class State(TypedDict):
    text: str

class Other(TypedDict):
    number: int

def right(state: State, runtime: Runtime[None]) -> State: return state
async def wrong(state: Other) -> Other: return state

builder = StateGraph(State).add_node(right).add_node("own", wrong, input_schema=Other)
builder.add_node("wrong", wrong)

from langchain_core.runnables import RunnableConfig
from aiograph.checkpoint.base import BaseCheckpointSaver

def rewind(saver: BaseCheckpointSaver[str], config: RunnableConfig) -> None:
    saver.get_tuple(config)
    graph = builder.add_node("short", lambda state: {"text": state["text"]}).compile(saver)
    newest: RunnableConfig = graph.get_state(config).config
    graph.invoke(None, newest)
"""


def test_a_type_checker_catches_a_node_of_another_state(tmp_path):
    (tmp_path / "program.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(tmp_path / "program.py")]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert {line.split(":")[1] for line in output.splitlines() if ": error:" in line} == {"16"}


def test_an_attribute_that_would_have_no_effect_is_refused():
    with pytest.raises(AttributeError, match="set_node_defaults"):
        line("a").compile().step_timeout = 5


def test_a_saver_can_be_annotated_with_a_type_argument():
    assert get_origin(BaseCheckpointSaver[str]) is BaseCheckpointSaver
