"""An answer, a result and a checkpoint are fixed when they are recorded, whatever changes in place later."""

import operator
from dataclasses import dataclass, field
from typing import Annotated, Literal, NotRequired

import pytest
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from aiograph import START, Command, Overwrite, RetryPolicy, Send, SqliteSaver, StateGraph, interrupt
from aiograph.errors import UnstorableValueError
from aiograph.func import task
from tests.support import line, side_by_side, thread

T = thread()
DURABILITIES = pytest.mark.parametrize("durability", ["sync", "async", "exit"])


@DURABILITIES
def test_an_answer_is_given_afresh_each_time(saver, durability):
    def node(state):
        items = interrupt("items?")
        items.append("fee")
        interrupt("sure?")
        return {"log": items}

    graph, answer = line(("n", node)).compile(saver), ["book"]
    for input in ({}, Command(resume=answer), Command(resume=True)):
        result = graph.invoke(input, T, durability=durability)
    assert (result, answer) == ({"log": ["book", "fee"]}, ["book"])


@pytest.mark.parametrize("stored", [True, False])
def test_a_tasks_result_is_given_afresh_to_each_attempt(saver, stored):
    fetch, attempts = task(lambda: ["book"]), []

    def node(state):
        attempts.append(items := fetch().result())
        items.append("fee")
        if len(attempts) < 3:
            raise ConnectionError
        return {"log": items}

    builder = line(("n", node), retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    assert builder.compile(saver if stored else None).invoke({}, T) == {"log": ["book", "fee"]}


@DURABILITIES
def test_what_a_paused_task_changed_in_place_is_changed_once(saver, durability):
    fetch = task(lambda: ["book"])

    def node(state):
        state["value"].append("node")
        (items := fetch().result()).append("fee")
        interrupt("?")
        return {"log": items}

    graph = line("first", ("n", node)).compile(saver)
    with pytest.warns(RuntimeWarning, match="'value' was changed in place"):  # The task may have done it.
        assert graph.invoke({"value": []}, T, durability=durability)["value"] == []
    assert graph.get_state(T).values["value"] == []
    assert graph.invoke(Command(resume=1), T) == {"log": ["first", "book", "fee"], "value": ["node"]}


def test_a_change_in_place_that_a_pause_drops_is_not_shown_and_is_warned_of(saver):
    nodes = ("a", lambda state: state["value"].append("a") or {"log": ["a"]}), ("b", lambda _: interrupt("?"))
    graph = side_by_side(*nodes).compile(saver)
    with pytest.warns(RuntimeWarning, match="'value' was changed in place"):
        graph.invoke({"value": []}, T)
    assert (
        graph.get_state(T).values
        == graph.invoke(Command(resume={"log": []}), T)
        == {"log": ["a"], "value": []}
    )


@pytest.mark.parametrize("by", ["task", "subgraph"])
def test_a_change_in_place_by_finished_work_inside_the_node_that_pauses_is_warned_of(saver, by):
    def change(state):
        state["value"].append("a")

    def node(state):
        task(change)(state).result() if by == "task" else line(("change", change)).compile().invoke(state)
        interrupt("?")

    with pytest.warns(RuntimeWarning, match="'value' was changed in place"):
        line(("node", node)).compile(saver).invoke({"value": []}, T)


@pytest.mark.filterwarnings("error")
def test_a_change_in_place_that_is_also_returned_is_not_warned_of(saver):
    nodes = ("a", lambda s: s["value"].append("a") or {"value": s["value"]}), ("b", lambda _: interrupt("?"))
    assert side_by_side(*nodes).compile(saver).invoke({"value": []}, T)["value"] == ["a"]


def merge(left, right):
    for key, items in right.items():
        left.setdefault(key, []).extend(items)
    return left


@dataclass
class Basket:
    items: list = field(default_factory=list)


def fill(left, right):
    left.items.extend(right.items)
    return left


class Nested(TypedDict, total=False):
    groups: Annotated[dict, merge]
    basket: Annotated[Basket, fill]


def test_a_router_does_not_apply_a_write_to_the_state_that_the_barrier_reduces():
    nodes = [
        (name, lambda _, name=name: {"groups": {"k": [name]}, "basket": Basket([name])}) for name in "ab"
    ]
    graph = side_by_side(*nodes, schema=Nested).add_conditional_edges("a", lambda _: []).compile()
    result = graph.invoke({"groups": {"k": ["in"]}, "basket": Basket(["in"])})
    assert result == {"groups": {"k": ["in", "a", "b"]}, "basket": Basket(["in", "a", "b"])}


def test_a_streamed_state_is_not_changed_by_a_later_reducer():
    graph = line(*((name, lambda _, name=name: {"groups": {"k": [name]}}) for name in "ab"), schema=Nested)
    states = [*graph.compile().stream({"groups": {"k": []}}, stream_mode="values")]
    assert [state["groups"]["k"] for state in states] == [[], ["a"], ["a", "b"]]


def test_a_write_is_shown_once_when_another_reducer_fails(saver):
    def refuse(left, right):
        raise ValueError("no")

    class State(TypedDict, total=False):
        log: Annotated[list, operator.iadd]
        other: Annotated[list, refuse]

    graph = side_by_side("a", ("b", lambda _: {"other": [1]}), schema=State).compile(saver)
    with pytest.raises(ValueError, match="no"):
        graph.invoke({"log": ["in"]}, T)
    assert graph.get_state(T).values["log"] == ["in", "a"]


def test_an_excluded_field_of_the_state_is_not_stored(saver):
    class Login(BaseModel):
        name: str = ""
        password: str = Field("", exclude=True)

    graph = line(("n", lambda state: {"name": state.password[0], "password": "new-secret"}), schema=Login)
    assert graph.compile(saver).invoke({"password": "old-secret"}, T)["name"] == "o"
    assert "secret" not in repr([*graph.compile(saver).get_state_history(T)])

    class Required(BaseModel):
        password: str = Field(exclude=True)

    with pytest.raises(UnstorableValueError, match="'password' has exclude=True"):
        line(("n", lambda _: None), schema=Required).compile(saver).invoke({"password": "x"}, thread("2"))


Hidden = Annotated[str, Field(exclude=True)]


class Account(TypedDict):
    user: str
    password: NotRequired[Hidden]
    others: NotRequired["list[Account]"]


class Defaulted(TypedDict):
    password: Annotated[str, Field(default="none", exclude=True)]


class Public(TypedDict):
    kind: Literal["public"]
    password: str


class Private(TypedDict):
    kind: Literal["private"]
    password: NotRequired[Hidden]


class Member(BaseModel):
    user: str
    password: str = Field("", exclude=True, alias="pass")


class Holder(BaseModel):
    account: Account


@dataclass
class Box:
    accounts: dict[str, Account]


ANN, SAFE = {"user": "ann", "password": "hush"}, {"user": "ann"}
EXCLUDED = {
    "typed dict": (Account, ANN, SAFE),
    "with a default": (Defaulted, {"password": "hush"}, {"password": "none"}),
    "recursive": (Account | None, {**ANN, "others": [ANN]}, {**SAFE, "others": [SAFE]}),
    "collections": (dict[str, tuple[int, list[Account]]], {"a": (1, [ANN])}, {"a": (1, [SAFE])}),
    "reduced": (Annotated[list[Account], operator.add], [ANN], [SAFE]),
    "union": (
        list[Public | Private],
        [{"kind": "public", "password": "open"}, {"kind": "private", "password": "hush"}],
        [{"kind": "public", "password": "open"}, {"kind": "private"}],
    ),
    "model as a dict": (Member, {"user": "ann", "pass": "hush"}, SAFE),
    "in a model": (Holder, Holder(account=ANN), Holder(account=SAFE)),
    "in a dataclass": (Box, Box({"a": ANN}), Box({"a": SAFE})),
    "key": (Hidden, "hush", None),
    "key, if": (Annotated[str, Field(exclude_if=lambda text: text == "hush")], "hush", None),
}


@pytest.mark.parametrize("case", EXCLUDED)
def test_an_excluded_field_is_not_stored_at_any_depth(tmp_path, case):
    hint, value, loaded = EXCLUDED[case]
    schema, seen = TypedDict("State", {"value": hint}), []

    def write(state):
        seen.append(state["value"] == value)
        return {"value": Overwrite(value)}

    child = side_by_side(("up", lambda _: Command(graph=Command.PARENT, update=write(_))), schema=schema)
    builder = StateGraph(schema).add_node("child", child.compile()).add_node("ask", lambda _: interrupt("?"))
    builder.add_conditional_edges(START, lambda state: [Send("child", state), "ask"])
    with SqliteSaver(tmp_path / "threads.db") as saver:
        graph = builder.compile(saver)
        graph.invoke({"value": value}, T)
        assert (seen, graph.get_state(T).values.get("value")) == ([True], loaded)
    assert b"hush" not in b"".join(file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", ["typed dict", "in a model"])
def test_a_pause_takes_no_excluded_field_for_a_change_in_place(saver, case):
    hint, value, _ = EXCLUDED[case]
    nodes = ("done", lambda _: None), ("ask", lambda _: interrupt("?"))
    graph = side_by_side(*nodes, schema=TypedDict("State", {"value": hint})).compile(saver)
    assert graph.invoke({"value": value}, T)["value"] == value


@pytest.mark.filterwarnings("error")
def test_a_pause_takes_no_excluded_field_of_an_unnamed_class_for_a_change(saver):
    nodes = ("done", lambda _: None), ("ask", lambda _: interrupt("?"))
    graph = side_by_side(*nodes, schema=TypedDict("State", {"value": list})).compile(saver)
    paused = graph.invoke({"value": [Member(**{"user": "ann", "pass": "hush"})]}, T)
    assert [member.user for member in paused["value"]] == ["ann"]


def test_an_excluded_key_that_is_required_is_refused(saver):
    class Required(TypedDict):
        password: Hidden

    graph = line(("n", lambda _: None), schema=TypedDict("State", {"value": Required})).compile(saver)
    with pytest.raises(UnstorableValueError, match=r"'password' of Required.*NotRequired"):
        graph.invoke({"value": {"password": "hush"}}, T)
