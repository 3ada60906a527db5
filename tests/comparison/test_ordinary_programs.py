"""Programs that LangGraph runs, in ways that a stricter engine might refuse or get wrong."""

import copy
import operator
import pickle
import threading
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tools import tool

from aiograph import START, Command, InMemorySaver, MessagesState, StateGraph, interrupt
from aiograph.channels import EphemeralValue, UntrackedValue
from aiograph.func import entrypoint
from aiograph.prebuilt import ToolNode, create_react_agent
from aiograph.types import StateUpdate
from tests.llm_server import Model
from tests.support import Counted, line, run_python, side_by_side, thread

T = thread()


def test_an_outer_reducer_overrides_that_of_an_alias():
    class State(TypedDict):
        log: Annotated[Annotated[list, operator.add], lambda old, new: new]

    assert line("a", "b", schema=State).compile().invoke({})["log"] == ["b"]


def test_a_subagent_may_be_given_its_parents_saver_and_thread(saver):
    child = line(("ask", lambda _: {"log": [interrupt("?")]})).compile(saver)
    graph = line(("n", lambda _: child.invoke({}, thread()))).compile(saver)
    graph.invoke({}, T)
    assert graph.invoke(Command(resume="yes"), T) == {"log": ["yes"]}


def test_an_answer_may_have_a_key_that_looks_like_an_id(saver):
    graph, answer = line(("n", lambda _: {"value": interrupt("?")})).compile(saver), {"ab" * 16: 1, "name": 2}
    graph.invoke({}, T)
    assert graph.invoke(Command(resume=answer), T)["value"] == answer


def test_invoke_takes_subgraphs():
    assert line("a").compile().invoke({}, subgraphs=True) == {"log": ["a"]}


def test_a_copy_may_carry_updates(saver):
    graph = line("a", "b").compile(saver)
    graph.invoke({}, T)
    graph.update_state(T, [StateUpdate({"log": ["edit"]}, "a")], as_node="__copy__")
    assert [state.metadata["source"] for state in graph.get_state_history(T, limit=2)] == ["update", "fork"]
    assert graph.invoke(None, T) == {"log": ["a", "b", "edit", "b"]}


def test_an_entrypoint_has_its_result_type_and_an_edit_sets_previous(saver):
    @entrypoint(checkpointer=saver)
    def total(number: int, *, previous=None) -> int:
        return number + (previous or 0)

    total.invoke(1, T)
    total.update_state(T, 10)
    assert (total.invoke(2, T), total.get_output_jsonschema()["type"]) == (12, "integer")


def test_a_prompt_function_may_return_a_template():
    model = Model("Hi.")
    prompt = ChatPromptTemplate([("system", "Be brief."), ("placeholder", "{messages}")])
    create_react_agent(model.chat(), [], prompt=lambda state: prompt).invoke({"messages": "Hello"})
    assert [message["content"] for message in model.requests[0]["messages"]] == ["Be brief.", "Hello"]


@pytest.mark.parametrize("hint", [Any, None])
def test_a_tool_gets_a_parameter_that_is_only_named_runtime(hint):
    def where(runtime):
        """Say which call this is."""
        return runtime.tool_call_id

    where.__annotations__ = {"runtime": hint} if hint else {}
    graph = line(("tools", ToolNode([tool(where)])), schema=MessagesState).compile()
    asking = AIMessage("", tool_calls=[{"name": "where", "args": {}, "id": "c1"}])
    assert graph.invoke({"messages": [asking]})["messages"][-1].content == "c1"


def test_streams_show_every_write(saver):
    builder = StateGraph(Annotated[list, operator.add]).add_edge(START, "a")
    graph = builder.add_node("a", lambda _: [Command(update=[1]), Command(update=[2])]).compile()
    assert [*graph.stream([0])] == [{"a": [[1], [2]]}]
    paused = side_by_side("a", ("b", lambda _: interrupt("?"))).compile(saver)
    assert {"log": ["a"]} in paused.stream({}, T, stream_mode="values")


def test_a_node_may_be_the_first_to_import_langchain():
    code = """
        from tests.support import line
        def node(state):
            from langchain_core.language_models import FakeListChatModel
            FakeListChatModel(responses=["hi"]).invoke("x")
        print([token.content for token, _ in line(("n", node)).compile().stream({}, stream_mode="messages")])
    """
    assert run_python(code) == "['h', 'i']\n"


def test_a_graph_is_pickled_and_deep_copied():
    builder = line(("a", Counted("a")), ("b", Counted("b")))
    loaded = pickle.loads(pickle.dumps(builder.compile(name="g", interrupt_before=["b"])))
    assert (loaded.name, loaded.invoke({})) == ("g", {"log": ["a"]})
    assert copy.deepcopy(builder.compile(InMemorySaver())).invoke({}, T) == {"log": ["a", "b"]}


def test_keys_that_do_not_last(saver):
    class State(TypedDict, total=False):
        lock: Annotated[object, UntrackedValue]
        hint: Annotated[str, EphemeralValue]
        log: Annotated[list, operator.add]

    def look(state):
        return {"log": [sorted(state.keys() - {"log"})]}

    nodes = ("a", lambda _: {"lock": threading.Lock(), "hint": "x"}), ("b", look), ("c", look)
    graph = line(*nodes, schema=State).compile(saver)
    graph.invoke({}, T)
    assert graph.get_state(T).values == {"log": [["hint", "lock"], ["lock"]]}
