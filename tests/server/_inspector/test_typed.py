"""JSON from the page gets the types that the graph expects."""

import json
import operator
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, HumanMessage
from pydantic import BaseModel, Field, HttpUrl, RootModel, SecretStr, field_validator

from aiograph import START, MessagesState, StateGraph
from aiograph._facade import plan_of
from aiograph._inspection.forms import context_fields, fit_input, fit_update, input_fields
from aiograph._inspection.typed import NOTHING, MisfitError, fit
from aiograph._json import encode
from aiograph.func import entrypoint
from tests.checkpoint.values import picture
from tests.support import line


class Size(Enum):
    S, L = "s", "l"


class Point(NamedTuple):
    x: int
    on: date


@dataclass
class Box:
    price: Decimal
    inside: Any = None


class Card(BaseModel):
    holder: str = Field(alias="Holder")
    box: Box
    pin: str = Field("", exclude=True)


class Row(TypedDict):
    at: datetime


T = TypeVar("T")


@dataclass
class Many(Generic[T]):
    items: list[T]


def card(holder, price):
    return Card(Holder=holder, box=Box(Decimal(price)), pin="1234")


DAY, NEXT = date(2030, 1, 1), date(2030, 1, 2)
CHANGES = [
    (DAY, NEXT),
    (1.5, 2.0),
    (Size.S, Size.L),
    (Path("a"), Path("b")),
    (b"a", b"b"),
    (UUID(int=1), UUID(int=2)),
    (timedelta(1), timedelta(2)),
    ({1, 2}, {2, 3}),
    ((DAY, "a", Size.S), (DAY, "b", Size.L)),
    (Point(1, DAY), Point(2, NEXT)),
    (deque([DAY], 3), deque([DAY, NEXT], 3)),
    (Counter(a=1), Counter(a=2, b=1)),
    (defaultdict(list, {1: [DAY]}), defaultdict(list, {1: [NEXT], 2: []})),
    ([Box(Decimal(1), {DAY}), Box(Decimal(2))], [Box(Decimal(2)), Box(Decimal(3), {NEXT})]),
    (card("ann", "1.10"), card("bob", "2.20")),
    ([float("nan"), float("inf")], [float("nan"), float("inf"), 1.0]),
    ([DAY, "2030-01-01", 1, 1.0], [DAY, "2030-01-01", 1, 1.0, 5]),
    ([Box(Decimal(1), DAY), Box(Decimal(2), Size.S)], [Box(Decimal(2), Size.L)]),
    (np.array([[1, 2]], "int16"), np.array([[1, 3], [5, 8]], "int16")),
    (np.float32(1), np.float32(0.1)),
    (
        datetime(2030, 1, 1, tzinfo=ZoneInfo("Europe/Oslo")),
        datetime(2030, 7, 1, tzinfo=ZoneInfo("Europe/Oslo")),
    ),
    (RootModel[list[date]]([DAY]), RootModel[list[date]]([NEXT])),
    ({"n": 1, "odd": object}, {"n": "one", "odd": object}),
]


def typed(value):
    return json.loads(encode(value))


@pytest.mark.parametrize(("old", "new"), CHANGES, ids=[type(old).__name__ for old, _ in CHANGES])
def test_an_edit_keeps_the_types_of_the_value_that_it_replaces(old, new):
    assert picture(fit(typed(new), Any, old, "key")) == picture(new)
    assert fit(typed(old), Any, old, "key") is old


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (date | None, DAY),
        (int | str, "5"),
        (BaseMessage | str, "hi"),
        (Sequence[Point], [Point(1, DAY)]),
        (dict[int, frozenset[Size]], {1: frozenset([Size.S])}),
        (tuple[int, date], (1, DAY)),
        (list[Row], [{"at": datetime(2030, 1, 1, tzinfo=UTC)}]),
        (Literal["a", "b"], "b"),
        (Many[date], Many([DAY])),
        (Counter[str], Counter(a=1)),
        (Card, Card(Holder="ann", box=Box(Decimal("1.10")))),
    ],
)
def test_a_new_value_gets_the_type_of_its_key(hint, value):
    assert picture(fit(typed(value), hint, NOTHING, "key")) == picture(value)


@pytest.mark.parametrize(
    ("hint", "value", "text"),
    [
        (int, "5", "key: Expected int, got str"),
        (list[Box], [{}], r"key\[0\]: .*'price'"),
        (list[str], "abc", "expected a list"),
        (Row, {"at": "2030"}, "key.at"),
        (Literal["a"], "b", "Invalid enum value"),
    ],
)
def test_what_does_not_fit_is_named(hint, value, text):
    with pytest.raises(MisfitError, match=text):
        fit(value, hint, NOTHING, "key")


def test_replaced_messages_stay_messages():
    plan, old = (
        plan_of(line("a", schema=MessagesState).compile()),
        [HumanMessage("a", id="1"), AIMessage("b", id="2")],
    )
    edited = typed(old)
    edited[1]["content"] = "c"
    first, second = fit_update(plan, {"messages": edited}, {"messages": old}, replaces=True)["messages"]
    assert first is old[0] and second == AIMessage("c", id="2")
    with pytest.raises(MisfitError, match="messages"):
        fit_input(plan, {"messages": [{"text": "hi"}]}, {})


def test_a_reducer_may_take_another_type_and_a_model_needs_its_fields():
    def append(days: list[date], day: date):
        return [*days, day]

    class State(BaseModel):
        name: str
        days: Annotated[list[date], append]

    plan = plan_of(line("a", schema=State).compile())
    assert [field["required"] for field in input_fields(plan)] == [True, False]
    assert fit_input(plan, {"days": "2030-01-01"}, {"name": "ann"}) == {"days": DAY}
    with pytest.raises(MisfitError, match="needs 'name'"):
        fit_input(plan, {}, {})


@pytest.mark.parametrize("value", [[1, 2.5], [1, "2"], [1, 300], 1, [[1], 2]])
def test_an_array_takes_only_what_it_can_hold(value):
    with pytest.raises(MisfitError):
        fit(value, Any, np.array([1], "int8"), "key")


def test_the_fields_of_a_model_that_were_left_stay_as_they_are():
    class Account(BaseModel, serialize_by_alias=True):
        cents: int
        key: SecretStr
        note: str = Field(alias="Note")
        site: HttpUrl | None = None

        @field_validator("cents")
        def from_euros(cls, euros):
            return 100 * euros

    old = Account(cents=2, key="real", Note="a")
    new = fit(typed(old) | {"Note": "b", "site": "https://example.com/"}, Account, old, "key")
    assert (new.cents, new.key.get_secret_value(), new.note) == (200, "real", "b")
    assert new.site == HttpUrl("https://example.com/")


@pytest.mark.parametrize("hint", [list[AnyMessage], Sequence[BaseMessage], list])
def test_a_typed_message_is_a_users_under_any_reducer(hint):
    plan = plan_of(line("a", schema=TypedDict("State", {"chat": Annotated[hint, operator.add]})).compile())
    made = fit_input(plan, {"chat": [{"role": "user", "content": "hi"}]}, {"chat": [AIMessage("a")]})
    assert made == {"chat": [HumanMessage("hi")]}
    assert input_fields(plan)[0]["kind"] == ("json" if hint is list else "message")


def test_an_input_that_is_one_value_gets_its_type():
    @entrypoint()
    def flow(days: list[date]): ...

    for graph in (flow, line("a", schema=Annotated[list[date], operator.add]).compile()):
        assert fit_input(plan_of(graph), ["2030-01-01"], {}) == [DAY]
        with pytest.raises(MisfitError, match="date"):
            fit_input(plan_of(graph), ["soon"], {})


def test_a_key_may_be_optional_by_an_annotation_that_is_a_string():
    class Context(TypedDict):
        user: "str"
        team: "NotRequired[str]"

    graph = StateGraph(Row, Context).add_node("a", lambda _: {}).add_edge(START, "a").compile()
    assert [field["required"] for field in context_fields(plan_of(graph))] == [True, False]
