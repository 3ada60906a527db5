"""`in_place="never"` gives the default's results if its promise is kept, and `"check"` says if it is not."""

from dataclasses import field, make_dataclass
from functools import cached_property
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from pydantic import BaseModel, Field, PrivateAttr

from aiograph.checkpoint import InMemorySaver, SqliteSaver
from aiograph.checkpoint._codec.watch import Watch
from aiograph.checkpoint.codec import register_type
from aiograph.errors import UnstorableValueError
from aiograph.func import task
from aiograph.graph import MessagesState
from aiograph.types import Command, Send, interrupt
from tests.checkpoint.programs import history, looping, text
from tests.support import line, side_by_side, thread

T = thread()
MODES = pytest.mark.parametrize("in_place", ["store", "never", "check"])


@pytest.mark.parametrize("in_place", ["never", "check"])
def test_a_program_that_keeps_its_promise_gets_the_same_thread(in_place):
    def edit(value, n):
        return [*value[: n * 3], {"edited": n}, *value[n * 3 + 1 :], {"n": n, "text": text(n, 200)}]

    histories = []
    for saver in (InMemorySaver(), InMemorySaver(in_place=in_place)):
        graph = looping(edit, 2, saver)
        results = [graph.invoke({"value": [{"n": n} for n in range(200)], "n": 0}, thread())]
        results += [graph.invoke({}, thread()) for _ in range(20)]
        histories.append((results, history(graph)))
    assert histories[0] == histories[1]


def test_a_broken_promise_is_named():
    def meddle(state):
        if state.get("value"):
            state["log"][0]["n"] = 2

    graph = line(("meddle", meddle)).compile(checkpointer=InMemorySaver(in_place="check"))
    graph.invoke({"log": [{"n": 1, "text": text(0)}]}, thread())["log"][0]["n"] = 3
    with pytest.raises(UnstorableValueError, match=r"state\['log'\] was changed in place in the result"):
        graph.invoke({}, thread())
    with pytest.raises(
        UnstorableValueError, match=r"'meddle'.*state\['log'\] was changed in place by a node"
    ):
        graph.invoke({"value": True}, thread())
    with pytest.raises(ValueError, match="in_place is"):
        InMemorySaver(in_place=False)


@pytest.mark.parametrize("key", ["log", "value"], ids=["added to", "replaced"])
def test_under_a_promise_a_turn_looks_over_only_what_is_new(key, monkeypatch):
    def more(state):
        return {key: [*(state[key] if key == "value" else ()), {"text": text(len(state[key]), 100)}]}

    graph = line(("a", more), ("b", more)).compile(InMemorySaver(in_place="never"))
    graph.invoke({key: [{"text": text(n, 100)} for n in range(1000)]}, T)
    looked, real = [], Watch.is_quiet
    monkeypatch.setattr(Watch, "is_quiet", lambda watch: looked.extend(watch.boxes) or real(watch))
    for _ in range(5):
        result = graph.invoke({}, T)
    assert len(result[key]) == 1012 and len(looked) < 50


def unnamed(count):
    return [AIMessage(str(n)).model_copy(update={"id": None}) for n in range(count)]


def assert_ids_are_stored(graph, result, count):
    ids = [message.id for message in result["messages"]]
    assert len(ids) == count and all(ids)
    assert graph.get_state(T).values == result


@MODES
async def test_the_ids_that_a_large_input_gets_are_stored(in_place):
    graph = line(("a", lambda _: None), schema=MessagesState).compile(InMemorySaver(in_place=in_place))
    assert_ids_are_stored(graph, await graph.ainvoke({"messages": unnamed(1100)}, T), 1100)


@MODES
@pytest.mark.parametrize("remembers", [True, False])
def test_the_ids_that_messages_get_once_they_are_in_the_state_are_stored(in_place, remembers, path):
    class State(MessagesState):
        drafts: list
        send: bool

    def send(state):
        return {"messages": state["drafts"]} if state["send"] else None

    graph = line(("send", send), schema=State).compile(saver := SqliteSaver(path, in_place=in_place))
    for _ in range(2):
        graph.invoke({"drafts": unnamed(20), "send": False}, T)
    graph = graph if remembers else graph.builder.compile(SqliteSaver(path, in_place=in_place))
    with saver:
        assert_ids_are_stored(graph, graph.invoke({"send": True}, T), 20)


@MODES
def test_a_reducer_may_change_an_update_that_is_not_in_the_state_yet(in_place):
    def number(old, new):
        for n, row in enumerate(new, len(old)):
            row["n"] = n
        return old + new

    def rows(_):
        return {"rows": [{"n": None} for _ in range(20)]}

    class State(TypedDict):
        rows: Annotated[list, number]

    graph = side_by_side(("a", rows), ("b", rows), schema=State).compile(InMemorySaver(in_place=in_place))
    assert graph.invoke({}, T) == graph.get_state(T).values == {"rows": [{"n": n} for n in range(40)]}


@MODES
@pytest.mark.parametrize("pauses", [True, False])
def test_a_node_may_change_the_result_of_a_task(in_place, pauses):
    fetch = task(lambda: [{"n": n} for n in range(200)])

    def node(_):
        rows = fetch().result()
        for row in rows:
            row["n"] += 1
        if pauses:
            interrupt("?"), interrupt("sure?")
        return {"value": rows}

    graph = line(("node", node)).compile(InMemorySaver(in_place=in_place))
    for input in [{}, *[Command(resume=1)] * (2 * pauses)]:
        result = graph.invoke(input, T)
    assert result["value"] == graph.get_state(T).values["value"] == [{"n": n + 1} for n in range(200)]


def test_check_catches_a_change_to_a_paused_result():
    graph = line(("ask", lambda _: {"value": interrupt("?")})).compile(InMemorySaver(in_place="check"))
    graph.invoke({"log": [{"n": 1}]}, T)["log"][0]["n"] = 2
    with pytest.raises(UnstorableValueError, match="in the result of an earlier call"):
        graph.invoke(Command(resume=1), T)


def test_check_catches_a_change_to_an_older_result():
    graph = line("a").compile(InMemorySaver(in_place="check"))
    results = [graph.invoke({"log": [{"n": n}]}, T) for n in range(10)]
    results[0]["log"][0]["n"] = 2
    with pytest.raises(UnstorableValueError, match="in the result of an earlier call"):
        graph.invoke({}, T)


def test_check_catches_a_change_to_the_result_of_a_subgraph():
    def node(_):
        (rows := line("inner").compile().invoke({"value": [{"n": 1}]})["value"])[0]["n"] = 2
        return {"value": rows}

    with pytest.raises(UnstorableValueError, match="after it was in the state"):
        line(("node", node)).compile(InMemorySaver(in_place="check")).invoke({}, T)


def test_check_catches_a_change_to_a_value_that_has_left_the_state():
    def work(rows):
        rows[0]["n"] = 2

    builder = line(("hand over", lambda s: Command(update={"value": []}, goto=Send("work", s["value"]))))
    graph = builder.add_node(work).compile(InMemorySaver(in_place="check"))
    with pytest.raises(UnstorableValueError, match=r"state\['value'\] was changed in place after it was in"):
        graph.invoke({"value": [{"n": 1}]}, T)


def test_check_catches_a_change_to_a_subgraphs_state_through_its_question():
    inner = line(("ask", lambda state: {"value": interrupt(state["value"][0])})).compile()
    graph = line(("node", lambda _: inner.invoke({"value": [{"n": 1}]})))
    graph = graph.compile(InMemorySaver(in_place="check"))
    graph.invoke({}, T)["__interrupt__"][0].value["n"] = 2
    with pytest.raises(UnstorableValueError, match="in the result of an earlier call"):
        graph.invoke(Command(resume=1), T)


@MODES
@pytest.mark.parametrize("value", [[[None]] * 1000, [[{"piece": None}] * 10] * 6], ids=["long", "nested"])
def test_equal_parts_of_a_loaded_state_are_separate_objects(in_place, value):
    graph = line(("a", lambda _: None)).compile(InMemorySaver(in_place=in_place))
    graph.invoke({"value": value, "log": value}, T)
    for _ in range(3):
        state = graph.invoke({}, T)
        rows = [*state["value"], *state["log"]]
        parts = [*rows, *(cell for row in rows for cell in row if cell)]
        assert state == {"value": value, "log": value} and len({*map(id, parts)}) == len(parts)


USER = []


class Excluding(BaseModel):
    n: int
    user: str = Field(default_factory=lambda: USER[-1], exclude=True)


class Caching(BaseModel):
    n: int

    @cached_property
    def user(self):
        return USER[-1]


class Private(BaseModel):
    n: int
    _user: str = PrivateAttr(default_factory=lambda: USER[-1])

    def __init__(self, n):
        super().__init__(n=n)
        del self._user  # As if it was stored before the class had that.

    @property
    def user(self):
        return self._user


class Registered:
    def __init__(self, n):
        self.n, self.user = n, USER[-1]


register_type(Registered, encode=lambda value: value.n, decode=Registered)


def users_seen(rows, in_place, before_turns=lambda: None):
    """What two of the rows say in each of four turns, for which the user changes."""
    graph = line(("read", lambda s: {"log": [{getattr(s["value"][at], "user", "") for at in (1, -1)}]}))
    (graph := graph.compile(InMemorySaver(in_place=in_place))).invoke({"value": rows}, T)
    before_turns()
    for user in "abcd":
        USER.append(user)
        log = graph.invoke({}, T)["log"]
    return log[1:]


@MODES
@pytest.mark.parametrize("cls", [Excluding, Caching, Private, Registered])
@pytest.mark.parametrize("count", [10, 200])
def test_what_is_not_stored_of_an_object_never_reaches_a_later_turn(in_place, cls, count):
    USER.append("first")
    rows = [cls(n=n) if n in (1, count - 1) else {"n": n} for n in range(count)]
    assert users_seen(rows, in_place) == [{user} for user in "abcd"]


@MODES
def test_a_field_that_a_class_has_gained_gets_its_default_anew_in_each_turn(in_place, monkeypatch):
    def define(*fields):
        (cls := make_dataclass("Gaining", ["n", *fields])).__module__ = __name__
        monkeypatch.setitem(globals(), "Gaining", cls)
        return cls

    rows = [*map(define(), range(10))]
    seen = users_seen(rows, in_place, lambda: define(("user", str, field(default_factory=lambda: USER[-1]))))
    assert seen == [{user} for user in "abcd"]


@MODES
def test_a_class_that_is_defined_anew_is_used_from_the_next_turn_on(in_place, monkeypatch):
    def define(user):
        (cls := make_dataclass("Anew", ["n"], namespace={"user": user})).__module__ = __name__
        monkeypatch.setitem(globals(), "Anew", cls)
        return cls

    graph = line(("read", lambda state: {"log": [{row.user for row in state["value"]}]}))
    (graph := graph.compile(InMemorySaver(in_place=in_place))).invoke(
        {"value": [*map(define("a"), range(200))]}, T
    )
    for user in "aabb":
        if user != globals()["Anew"].user:
            define(user)
        log = graph.invoke({}, T)["log"]
    assert log == [{user} for user in "aaabb"]
