import operator
import threading
from dataclasses import dataclass, field
from typing import Annotated, NotRequired, Optional, TypedDict

import pytest
from pydantic import BaseModel, Field, ValidationError

from aiograph.channels import UntrackedValue
from aiograph.errors import InvalidUpdateError, UnknownKeyWarning
from aiograph.graph import END, START, StateGraph
from aiograph.managed import IsLastStep, RemainingSteps
from aiograph.types import Command, Overwrite, Send, interrupt
from tests.support import Log, line, run_python, side_by_side, thread


def writes(*updates, schema):
    return line(*((f"n{i}", lambda _, u=u: u) for i, u in enumerate(updates)), schema=schema).compile()


class Typed(TypedDict):
    plain: list
    summed: NotRequired[Annotated[list, operator.add]]


@dataclass
class Data:
    plain: list
    summed: Annotated[list, operator.add]


class Model(BaseModel):
    plain: list
    summed: Annotated[list, operator.add]


@pytest.mark.parametrize("schema", [Typed, Data, Model])
def test_a_key_is_overwritten_unless_it_has_a_reducer(schema):
    seen = []
    graph = line(("n", lambda s: seen.append(s) or {"plain": [4], "summed": [4]}), schema=schema).compile()
    result = graph.invoke({"plain": [1, 2, 3], "summed": [1, 2, 3]})
    assert type(result) is dict
    assert result == {"plain": [4], "summed": [1, 2, 3, 4]}
    assert seen == [schema(plain=[1, 2, 3], summed=[1, 2, 3])]


def test_only_the_reduced_key_is_summed():
    class State(TypedDict):
        v: int
        total: Annotated[int, operator.add]

    graph = writes({"v": 89, "total": 89}, None, {"v": 64, "total": 64}, schema=State)
    assert graph.invoke({}) == {"v": 64, "total": 153}


def test_a_declared_default_starts_a_reduced_key_that_the_input_leaves_out():
    @dataclass
    class State:
        log: Annotated[list, operator.add] = field(default_factory=lambda: ["default"])

    graph = line("n", schema=State).compile()
    assert graph.invoke({}) == graph.invoke({}) == {"log": ["default", "n"]}
    assert graph.invoke({"log": ["given"]}) == {"log": ["given", "n"]}


def test_with_plain_dict_a_write_is_the_whole_state():
    assert writes({"b": 1}, None, schema=dict).invoke({"a": 1}) == {"b": 1}


def test_a_model_as_update_leaves_unset_none_fields_alone():
    class State(BaseModel):
        a: int | None = None
        b: int | None = None
        c: int | None = None

    graph = writes(State(a=5, c=None), schema=State)
    assert graph.invoke({"a": 1, "b": 2, "c": 3}) == {"a": 5, "b": 2, "c": None}


@pytest.mark.parametrize("schema", [Log, dict])
def test_assigning_to_the_state_changes_nothing(schema):
    def assign(state):
        state["value"] = "node"

    def route(state):
        state["value"] = "router"
        return END

    graph = line(("n", assign), schema=schema).add_conditional_edges("n", route).compile()
    assert graph.invoke({"value": "input"})["value"] == "input"


def test_a_change_in_place_is_seen_later_and_stored(saver):
    def look(state):
        interrupt("pause")
        return {"log": [*state["value"]]}

    graph = line(("change", lambda s: s["value"].append(4)), ("look", look)).compile(saver)
    assert (
        graph.invoke({"value": [3]}, thread())["value"] == graph.get_state(thread()).values["value"] == [3, 4]
    )
    assert graph.invoke(Command(resume=1), thread()) == {"value": [3, 4], "log": [3, 4]}


def test_a_change_in_place_before_a_question_is_not_applied_twice(saver):
    def ask(state):
        state["value"].append("asked")
        return {"value": [*state["value"], interrupt("?")]}

    graph = line(("ask", ask)).compile(saver)
    assert graph.invoke({"value": []}, thread())["value"] == graph.get_state(thread()).values["value"]
    assert graph.invoke(Command(resume="yes"), thread())["value"] == ["asked", "yes"]


def test_overwrite_bypasses_the_reducer_once():
    graph = writes({"log": Overwrite(["a"])}, {"log": ["b"]}, schema=Log)
    assert graph.invoke({"log": ["in"]}) == {"log": ["a", "b"]}


def test_overwrite_as_a_first_write_is_unwrapped():
    class State(TypedDict):
        items: Annotated[Optional[list], operator.add]  # noqa: UP045

    assert writes({"items": Overwrite(["a"])}, schema=State).invoke({}) == {"items": ["a"]}


def test_two_overwrites_in_a_step_conflict():
    graph = side_by_side(*((n, lambda _: {"log": Overwrite([])}) for n in "ab")).compile()
    with pytest.raises(InvalidUpdateError, match=r"'log'.*'a'.*'b'.*Overwrite"):
        graph.invoke({})


def test_an_unknown_key_is_dropped_with_a_warning_or_refused():
    class State(TypedDict):
        crew: list

    builder = line(("hire", lambda _: {"crwe": [1]}), schema=State)
    with pytest.warns(UnknownKeyWarning, match=r"'crwe'.*'hire'.*Did you mean 'crew'"):
        assert builder.compile().invoke({"crew": []}) == {"crew": []}
    with pytest.raises(InvalidUpdateError, match=r"'crwe'.*'hire'.*'crew'"):
        builder.compile(strict=True).invoke({"crew": []})


def test_aliased_fields_work_by_name_by_alias_and_as_an_instance():
    class State(BaseModel):
        user_name: str = Field(alias="userName")

    graph = line(("n", lambda s: {"user_name": s.user_name + "!"}), schema=State).compile()
    for input in (State(userName="a"), {"userName": "a"}, {"user_name": "a"}):
        assert graph.invoke(input) == {"user_name": "a!"}


def test_an_invalid_write_raises_and_the_history_still_reads(saver):
    class State(BaseModel):
        numbers: list[int]

    bad = [[1, 2], [1, None]]
    graph = line(("write", lambda _: {"numbers": bad.pop()}), ("read", lambda _: None), schema=State).compile(
        saver
    )
    with pytest.raises(ValidationError):
        graph.invoke({"numbers": []}, thread())
    assert [s.next for s in graph.get_state_history(thread())] == [("write",), (START,)]
    assert graph.invoke(None, thread()) == {"numbers": [1, 2]}


def test_a_refused_input_stores_nothing(saver):
    graph = line(("n", lambda _: None), schema=Model).compile(saver)
    with pytest.raises(ValidationError):
        graph.invoke({"plain": 5}, thread())
    with pytest.raises(InvalidUpdateError, match="the input, got str"):
        graph.invoke("hello", thread())
    assert [*graph.get_state_history(thread())] == []
    assert saver.list_threads() == []


@pytest.mark.parametrize("parallel", [False, True])
def test_a_reducer_that_extends_in_place_applies_each_write_once(parallel):
    def extend(old, new):
        old.extend(new)
        return old

    class State(TypedDict):
        log: Annotated[list, extend]

    seen = []
    builder = side_by_side("n1", *([("idle", lambda _: None)] * parallel), schema=State)
    graph = builder.add_conditional_edges("n1", lambda s: seen.append([*s["log"]]) or END).compile()
    assert graph.invoke({"log": ["in"]})["log"] == seen[0] == ["in", "n1"]
    assert [*graph.stream({"log": ["in"]}, stream_mode="values")] == [{"log": ["in"]}, {"log": ["in", "n1"]}]


def test_remaining_steps_let_a_loop_end_in_time():
    class State(TypedDict):
        left: RemainingSteps
        last: IsLastStep
        log: Annotated[list, operator.add]

    builder = line(("n", lambda s: {"log": [(s["left"], s["last"])]}), schema=State)
    graph = builder.add_conditional_edges("n", lambda s: END if s["last"] else "n").compile()
    assert graph.invoke({}, {"recursion_limit": 4}) == {"log": [(3, False), (2, False), (1, True)]}


def test_a_bad_reducer_is_reported_at_compile_time():
    class State(TypedDict):
        log: Annotated[list, lambda only: only]

    with pytest.raises(ValueError, match=r"Invalid reducer for the key 'log'.*\(old, new\)"):
        line("n", schema=State).compile()


def test_string_annotations_may_name_local_types():
    class Local:
        pass

    class State(TypedDict):
        thing: "Local | None"
        log: "Annotated[list[Local], operator.add]"

    assert StateGraph(State).add_node("n", lambda _: {"log": [1]}).add_edge(START, "n").compile().invoke(
        {"log": [0]}
    ) == {"log": [0, 1]}


def test_warnings_about_ever_new_keys_are_not_remembered_for_ever():
    code = """
        import gc, tracemalloc, warnings
        from tests.support import line
        warnings.showwarning = lambda *_: None
        graph, sizes = line("a").compile(), []
        tracemalloc.start()
        for batch in range(2):
            for n in range(1200):
                graph.invoke({f"{batch}-{n}-{'k' * 500}": 1})
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        print(sizes[1] - sizes[0] < 400_000)
    """
    assert run_python(code) == "True\n"


@pytest.mark.parametrize("wrap", [dict, lambda state: {"__type": "tool_call_with_context", "state": state}])
def test_an_untracked_value_is_not_stored_with_a_send(wrap, saver):
    class State(TypedDict, total=False):
        client: Annotated[object, UntrackedValue]
        used: bool

    client = threading.Lock()
    builder = StateGraph(State).add_node("open", lambda _: {"client": client}).add_edge(START, "open")
    builder.add_node("use", lambda sent: {"used": sent.get("state", sent)["client"] is client})
    builder.add_conditional_edges("open", lambda state: [Send("use", wrap(state))])
    assert builder.compile(saver).invoke({}, thread())["used"]
