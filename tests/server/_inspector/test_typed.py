"""JSON from the page gets the types that the graph expects."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from pydantic import BaseModel, Field

from aiograph import MessagesState
from aiograph._facade import plan_of
from aiograph._inspection.forms import fit_input, fit_update, input_fields
from aiograph._inspection.typed import NOTHING, MisfitError, fit
from aiograph._json import encode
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
        (Sequence[Point], [Point(1, DAY)]),
        (dict[int, frozenset[Size]], {1: frozenset([Size.S])}),
        (tuple[int, date], (1, DAY)),
        (list[Row], [{"at": datetime(2030, 1, 1, tzinfo=UTC)}]),
        (Literal["a", "b"], "b"),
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
