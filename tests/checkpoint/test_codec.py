import dataclasses
import os
import random
import sys
import threading
from datetime import timedelta
from pathlib import Path
from typing import Annotated, NamedTuple, TypedDict

import numpy
import pydantic
import pytest

from aiograph.checkpoint import InMemorySaver, SqliteSaver
from aiograph.checkpoint._codec import wire
from aiograph.checkpoint._codec.decode import Decoder, loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.checkpoint._codec.pieces import Pieces
from aiograph.checkpoint.codec import AESCipher, Placeholder, register_type
from aiograph.errors import DamagedDataError, StorageError, UnknownClassError, UnstorableValueError
from aiograph.types import interrupt
from tests.checkpoint.programs import echo, history
from tests.checkpoint.values import NOON, VALUES, Note, picture
from tests.support import Log, line, run_python, thread


def writes(value, saver):
    return line(("maker", lambda state: {"value": value})).compile(checkpointer=saver)


def stored(value):
    graph = writes(value, InMemorySaver())
    graph.invoke({}, thread())
    return graph.get_state(thread()).values["value"]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_what_went_in_comes_back(value):
    assert picture(stored(value)) == picture(loads(dumps(value))) == picture(value)


def test_every_kind_survives_many_turns_on_every_saver(saver):
    graph = echo(saver)
    graph.invoke({"log": VALUES * 2}, thread())
    for turn in range(2, 7):  # Later loads copy what earlier ones decoded.
        assert picture(graph.invoke({"log": []}, thread())["log"]) == picture(VALUES * 2 + ["n"] * turn)


def test_a_time_keeps_its_zone_and_an_array_can_be_written():
    assert (stored(NOON) + timedelta(days=1)).isoformat() == "2025-03-30T12:00:00+02:00"
    assert stored(numpy.zeros(2)).flags.writeable


def test_history_reads_after_a_write_that_fails_validation(saver):
    class State(pydantic.BaseModel):
        numbers: list[int] = []

    graph = line(("bad", lambda state: {"numbers": [1, None]}), ("next", lambda state: None), schema=State)
    graph = graph.compile(checkpointer=saver)
    with pytest.raises(pydantic.ValidationError):
        graph.invoke({"numbers": [5]}, thread())
    assert {"numbers": [5]} in history(graph)


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def cyclic():
    value = {"a": []}
    value["a"].append(value)
    return value


def doubling(times):
    value = ["x" * 100]
    for _ in range(times):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: {"a": [1, Note(threading.Lock())]},
            r"\['value'\]\['a'\]\[1\]\.body is of type _thread.lock.*context",
        ),
        (lambda: [print], r"\['value'\]\[0\] is of type builtins.builtin_function.*register_type"),
        (cyclic, r"\['value'\]\['a'\]\[0\] is a dict that contains itself"),
        (lambda: nested(101), "more than 100 levels"),
        (lambda: nested(100_000), "more than 100 levels"),
        (lambda: bytes(256 * 2**20 + 1), "limit of 256 MiB"),
        (lambda: doubling(60), "limit of 256 MiB"),
        (lambda: numpy.array([object()]), "is of type builtins.object"),
    ],
)
def test_an_unstorable_value_stops_the_run_and_says_why(make, message):
    saver = InMemorySaver()
    with pytest.raises(UnstorableValueError, match=f"'maker'.*{message}"):
        writes(make(), saver).invoke({"log": ["in"]}, thread())
    assert writes(nested(100), saver).invoke(None, thread()) == {"log": ["in"], "value": nested(100)}
    assert writes(None, saver).get_state(thread()).values["value"] == nested(100)


def test_a_registered_type():
    class Money:
        def __init__(self, cents):
            self.cents = cents

    register_type(Money, encode=lambda money: (money.cents,), decode=lambda parts: Money(*parts))
    assert stored([Money(5)])[0].cents == 5
    with pytest.raises(ValueError, match="stored already"):
        register_type(dict, encode=list, decode=dict)


def test_classes_that_change_between_deploys(path):
    def deploy(classes, action):
        return run_python(
            "import sys, pydantic\nfrom dataclasses import dataclass\n"
            "from aiograph.checkpoint import SqliteSaver\n"
            "from aiograph.checkpoint.codec import former_names\n"
            f"from tests.checkpoint.programs import echo, thread\n{classes}\n"
            "graph = echo(SqliteSaver(sys.argv[1]))\n"
            f"try: print(graph.invoke({action}, thread())['value'])\n"
            "except Exception as error: print(repr(error))",
            path,
        )

    deploy("@dataclass\nclass Basket:\n item: str\n old: int", "{'value': Basket('tea', 1)}")
    lost = deploy("", "{}")
    assert lost.startswith("UnknownClassError") and path in lost and "former_names" in lost
    renamed = "@former_names('Basket')\nclass Cart(pydantic.BaseModel):\n item: str\n count: int"
    assert "Give that field a default" in deploy(renamed, "{}")
    assert deploy(f"{renamed} = 2", "{}") == "item='tea' count=2\n"
    with SqliteSaver(path, read_only=True) as saver:
        value = saver.get(thread())["channel_values"]["value"]
    assert (type(value), value.class_name, value.fields) == (
        Placeholder,
        "__main__:Cart",
        {"item": "tea", "count": 2},
    )


def test_of_two_classes_with_one_name_the_schemas_is_used():
    def make():
        @dataclasses.dataclass
        class Local:
            n: int

        State = TypedDict("State", {"value": Local})  # noqa: UP013
        return Local, line(("n", lambda state: None), schema=State).compile(checkpointer=InMemorySaver())

    pairs = [make(), make()]
    for cls, graph in pairs:
        graph.invoke({"value": cls(1)}, thread())
    assert [graph.get_state(thread()).values["value"] for _, graph in pairs] == [cls(1) for cls, _ in pairs]


CALLS = []


class Eager:
    def __init__(self, *_, **__):
        CALLS.append("constructed")

    def __class_getitem__(cls, item):
        CALLS.append("subscripted")


def function(*_, **__):
    CALLS.append("called")


KINDS = [
    "registered",
    "flag",
    "enum",
    "struct",
    "model",
    "url",
    "secret",
    "numpy",
    "dataclass",
    "namedtuple",
    "subclass",
]


@pytest.mark.parametrize(
    "spelling", ["this:s", f"{__name__}:function", f"{__name__}:Eager", [f"{__name__}:Eager", "builtins:int"]]
)
def test_stored_bytes_import_nothing_and_call_nothing(spelling):
    for kind in [*KINDS, None]:
        shape = wire.tagged(wire.CLASS, wire.pack([kind, spelling, ["value"], []]))
        code = wire.tagged(wire.OBJECT, b"\x92" + wire.pack("argument") + shape)
        with pytest.raises(UnknownClassError):
            loads(code)
        assert loads(code, lenient=True).fields == {"value": "argument"}
    assert CALLS == [] and "this" not in sys.modules


def test_pieces_that_refer_to_themselves_are_damage():
    pieces = Pieces()
    pieces.learn({1: b"\x91" + wire.ref(1), 2: wire.tagged(wire.PIECES, wire.pack([-2]))})
    for code in (wire.ref(1), wire.tagged(wire.LIST, b"\x92" + pieces.codes[2] + b"\x90"), b"\x91" * 100_000):
        with pytest.raises(DamagedDataError):
            Decoder(pieces).decode(code)


def test_any_bytes_give_a_value_or_a_storage_error():
    chance, refused = random.Random(1), 0
    for value in VALUES * 25:
        code = bytearray(dumps(value))
        at = chance.randrange(len(code))
        code[at : at + chance.choice([0, 1, 1, 1, 9])] = chance.randbytes(1)
        try:
            loads(bytes(code))
        except StorageError:
            refused += 1
    assert refused > 500


def bytes_of(path):
    return b"".join(file.read_bytes() for file in Path(path).parent.iterdir())


def test_only_metadata_and_listed_keys_are_stored(path):
    config = {
        "configurable": {"thread_id": "1", "api_key": "sk-one", "user": "ann"},
        "metadata": {"team": "red"},
    }
    with SqliteSaver(path, listed_keys=["user"]) as saver:
        graph = line(("inner", line("n").compile())).compile(checkpointer=saver)
        graph.invoke({"log": ["plain"]}, config, context={"token": "sk-two"})
        assert saver.get_thread("1").metadata == {"user": "ann", "team": "red"}
    assert b"plain" in bytes_of(path) and b"sk-" not in bytes_of(path)


def test_encryption_hides_every_value_and_keys_rotate(path):
    def ask(state: Log):
        return {"log": [interrupt("hush question")]}

    def graph(*keys):
        return line(("ask", ask)).compile(
            checkpointer=SqliteSaver(path, cipher=AESCipher(*keys) if keys else None)
        )

    old, new = os.urandom(32), os.urandom(16)
    graph(old).invoke({"log": ["hush" * 999]}, thread(metadata={"who": "hush"}))
    assert b"hush" not in bytes_of(path)
    with pytest.raises(StorageError, match=r"threads\.db.*is encrypted"):
        graph().get_state(thread())
    with pytest.raises(StorageError, match="key that it was written with"):
        graph(new).invoke({"log": []}, thread())
    plain = InMemorySaver()
    graph(new, old).checkpointer.copy_threads(to=plain)
    assert echo(plain).get_state(thread()).values == {"log": ["hush" * 999]}
    with pytest.raises(ValueError, match="32 bytes"):
        AESCipher(b"short")
    with pytest.raises(TypeError, match="cipher="):
        InMemorySaver(serde=object())


class Login(pydantic.BaseModel):
    user: str
    password: str = pydantic.Field("", exclude=True)


class Inherited(Login):
    password: Annotated[str, pydantic.Field(exclude=True)] = ""


class Sometimes(pydantic.BaseModel):
    user: str
    password: str = pydantic.Field("", exclude_if=lambda text: text.startswith("hush"))


@pydantic.dataclasses.dataclass
class CheckedLogin:
    user: str
    password: str = pydantic.Field("", exclude=True)


@dataclasses.dataclass(slots=True)
class PlainLogin:
    user: str
    password: Annotated[str, pydantic.Field(exclude=True)] = ""


@dataclasses.dataclass
class QuotedLogin:
    user: "str"
    password: "Annotated[str, pydantic.Field(exclude=True)]" = ""


class TupleLogin(NamedTuple):
    user: str
    password: Annotated[str, pydantic.Field(exclude=True)] = ""


@pytest.mark.parametrize(
    "cls", [Login, Inherited, Sometimes, CheckedLogin, PlainLogin, QuotedLogin, TupleLogin]
)
def test_an_excluded_field_is_not_stored_and_loads_as_its_default(path, cls):
    with SqliteSaver(path) as saver:
        logins = [cls(user=f"u{n}", password="hush") for n in range(20)]
        assert echo(saver).invoke({"value": logins}, thread())["value"][0].password == "hush"
        for _ in range(3):
            assert echo(saver).invoke({}, thread())["value"] == [cls(user=f"u{n}") for n in range(20)]
    assert b"u19" in bytes_of(path) and b"hush" not in bytes_of(path)


def test_an_excluded_field_without_a_default_is_refused():
    class Required(pydantic.BaseModel):
        password: str = pydantic.Field(exclude=True)

    with pytest.raises(UnstorableValueError, match=r"'password'.*exclude.*default"):
        stored(Required(password="hush"))
    assert stored(Sometimes(user="ann", password="public")).password == "public"
