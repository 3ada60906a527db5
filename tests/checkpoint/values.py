"""Values of every kind that can be stored, and a comparison that is stricter than `==`."""

import dataclasses
import enum
import ipaddress
import re
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from typing import Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import numpy
import pydantic
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage

from aiograph.types import Command, Interrupt, Send

T = TypeVar("T")


class Color(enum.Enum):
    RED = (1, 2)


class Mode(enum.IntFlag):
    READ = 1
    WRITE = 2


class Size(enum.StrEnum):
    BIG = "big"


class Point(NamedTuple):
    x: int
    y: object = None


@dataclasses.dataclass
class Note:
    body: object
    tags: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class Doubled:
    n: int

    def __post_init__(self):
        object.__setattr__(self, "n", 2 * self.n)


class Box(pydantic.BaseModel, extra="allow"):
    class Kind(enum.Enum):
        SMALL = 1

    user_name: object = pydantic.Field("", alias="userName")
    kind: Kind = Kind.SMALL
    _private: int = 0


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


class Link(pydantic.BaseModel):
    url: pydantic.HttpUrl
    key: pydantic.SecretStr
    at: datetime


class Record(msgspec.Struct, rename="camel"):
    some_field: object


class Name(str):
    pass


NOON = datetime(2025, 3, 29, 12, tzinfo=ZoneInfo("Europe/Berlin"))
_private = Box(userName="ann", more=(1,))
_private._private = 5

SCALARS = [
    *(None, True, 0, 1, 1.0, -0.0, float("nan"), float("inf"), 2**63, -(2**63) - 1, 7**3000, 1 + 2j),
    *(
        "",
        "é🧵\0",
        "lone \ud800",
        b"",
        b"\0\xff",
        Decimal("1.10"),
        Fraction(1, 3),
        UUID(int=7),
        range(1, 9, 2),
    ),
    *(Path("a/b"), PureWindowsPath("c:/a"), date(2025, 1, 2), time(1, 2, tzinfo=UTC), timedelta(-1, 2, 3)),
    *(NOON, datetime(2025, 10, 26, 2, 30, fold=1), NOON.astimezone(timezone(timedelta(hours=5.5), "IST"))),
    *(Color.RED, Mode.READ | Mode.WRITE, Size.BIG, Name("ann"), Doubled(1)),
    *(re.compile("a+", re.I), ipaddress.ip_network("10.0.0.0/8")),
]
# The stored databases in formats/ hold these too, so add new ones at the end.
VALUES = [
    *SCALARS,
    *(
        (),
        (1, [2, (3,)]),
        {("a", 1), ("b", 2)},
        frozenset({1}),
        bytearray(b"ab"),
        "long é" * 2000,
        b"ab" * 9000,
    ),
    *(
        {1: "a", (2, 3): "b", None: "c", Color.RED: "d"},
        {n: (n,) for n in range(300)},
        [1, True, 1.0, None] * 99,
    ),
    *(
        deque([1, 2], 3),
        OrderedDict(b=1, a=2),
        Counter("aab"),
        defaultdict(list, a=[1]),
        SimpleNamespace(a=1),
    ),
    *(
        Point(1, Point(2)),
        Note(Note({1})),
        Record((1, NOON)),
        _private,
        Page[Box](items=[Box(userName="bo")]),
    ),
    Page[dict[str, int | None]](items=[{"a": None}]),
    Link(url="https://example.com/a", key="hidden", at="2025-01-01T00:00:00"),
    numpy.arange(6, dtype=">i2").reshape(2, 3).T,
    *(numpy.zeros((0, 2)), numpy.float32(1.5), numpy.array([(1, "a")], dtype=[("n", "i4"), ("s", "U2")])),
    HumanMessage([{"type": "text", "text": "hi"}], id="1"),
    AIMessage("", tool_calls=[{"name": "f", "args": {"a": (1,)}, "id": "c"}], id="2"),
    *(
        AIMessageChunk("a", id="3"),
        ToolMessage("ok", tool_call_id="c", artifact={1}, id="4"),
        Document("a", metadata={"n": 1}),
    ),
    *(Send("n", (1,)), Interrupt({1}, "id"), Command(update={"a": (1,)}, goto="n")),
]


def picture(value):
    """Equal only for values of the same types throughout, with dicts in the same order."""
    kind = type(value)
    if isinstance(value, dict):
        inner = [(picture(key), picture(item)) for key, item in value.items()]
        return kind, inner, getattr(value, "default_factory", None)
    if isinstance(value, list | tuple | deque):
        return kind, [*map(picture, value)], getattr(value, "maxlen", None)
    if isinstance(value, set | frozenset):
        return kind, sorted(repr(picture(item)) for item in value)
    if isinstance(value, numpy.ndarray):
        return kind, value.dtype, value.shape, value.tolist()
    if isinstance(value, pydantic.BaseModel):
        parts = value.__dict__, value.model_fields_set, value.model_extra, value.__pydantic_private__
        return kind, picture(parts)
    if isinstance(value, pydantic.SecretStr):
        return kind, value.get_secret_value()
    if isinstance(value, Note):
        return kind, picture(vars(value))
    if isinstance(value, Record):
        return kind, picture(value.some_field)
    return kind, value if kind in (int, str, bytes) else repr(value)
