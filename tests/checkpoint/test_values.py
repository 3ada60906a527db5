"""What programs keep in their state besides plain data: other libraries' values, exceptions and models."""

import dataclasses
import json
import threading
from collections import defaultdict
from datetime import datetime, timedelta
from functools import partial
from itertools import count
from typing import Annotated

import msgspec
import numpy
import pydantic
import pytest
from dateutil import tz
from pydantic import v1

from aiograph.checkpoint import InMemorySaver
from aiograph.checkpoint._codec import wire
from aiograph.checkpoint._codec.decode import loads
from aiograph.checkpoint._codec.encode import dumps
from aiograph.errors import UnknownClassError, UnstorableValueError
from tests.checkpoint.programs import echo, history
from tests.checkpoint.test_codec import stored
from tests.checkpoint.values import Note
from tests.support import line, run_python, thread


def twice(value):
    """What was loaded can be stored again."""
    return stored(stored(value))


class Declined(Exception):
    def __init__(self, code, *, connection):
        super().__init__(f"declined with {code}")
        self.code, self.connection = code, connection


@dataclasses.dataclass(frozen=True)
class Short(ValueError):
    missing: int


def caught(action):
    with pytest.raises(Exception) as raised:
        action()
    return raised.value


@pytest.mark.parametrize(
    ("make", "attributes"),
    [
        (lambda: caught(lambda: {}["key"]), "args"),
        (lambda: caught(lambda: open("no such file")), "args errno filename"),  # noqa: SIM115
        (lambda: caught(lambda: b"\xff".decode()), "args start reason"),
        (lambda: caught(lambda: json.loads("{")), "args pos"),
        (lambda: ModuleNotFoundError("no x", name="x"), "name"),
        (lambda: ExceptionGroup("both", [KeyError(1), ValueError(2)]), "message"),
        (lambda: Declined(402, connection=threading.Lock()), "args code"),
        (lambda: Short(3), "missing"),
    ],
)
def test_an_exception(make, attributes):
    loaded = twice(error := make())
    assert (type(loaded), str(loaded), repr(loaded)) == (type(error), str(error), repr(error))
    assert all(getattr(loaded, name) == getattr(error, name) for name in attributes.split())


def test_a_validation_error():
    error = caught(lambda: pydantic.TypeAdapter(list[int]).validate_python([1, "{two}"]))
    assert twice(error).errors(include_url=False) == error.errors(include_url=False)


def test_a_time_in_another_librarys_zone():
    noon = datetime(2025, 3, 29, 12, tzinfo=tz.gettz("Europe/Berlin"))
    assert (twice(noon) + timedelta(days=1)).isoformat() == "2025-03-30T12:00:00+02:00"
    late = datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=noon.tzinfo)
    zones = tz.UTC, tz.tzoffset("x", 3600), tz.tzlocal(), tz.tzstr("EST5EDT")
    for moment in (late, *map(noon.astimezone, zones)):
        assert twice(moment).isoformat() == moment.isoformat()
    berlin = pytest.importorskip("pytz").timezone("Europe/Berlin")
    for summer in (True, False):
        moment = berlin.localize(datetime(2025, 10, 26, 2, 30), is_dst=summer)
        assert twice(moment).isoformat() == moment.isoformat()


@pytest.mark.parametrize(
    "factory",
    [
        lambda: 0,
        lambda: {"seen": [], "n": set()},
        lambda: defaultdict(lambda: [1]),
        partial(defaultdict, int),
    ],
)
def test_a_defaultdict_with_a_factory_of_its_own(factory):
    loaded = twice(defaultdict(factory, a=1))
    assert loaded == {"a": 1} and loaded["b"] == factory()
    assert loaded["b"] is not loaded["c"] or loaded["b"] == 0
    if isinstance(factory(), defaultdict):
        assert loaded["b"]["x"] == factory()["x"]


def test_a_factory_that_may_give_anything_is_refused_and_not_called():
    numbers = count()
    for factory in (lambda: next(numbers), numbers.__next__, lambda: datetime.now()):
        with pytest.raises(UnstorableValueError, match="another value each time"):
            stored(defaultdict(factory))
    assert next(numbers) == 0


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"dict": True}, {"gc": False}, {"kw_only": True}])
def test_a_struct_is_not_initialised_again(options):
    class Price(msgspec.Struct, **options):
        cents: int

        def __post_init__(self):
            msgspec.structs.force_setattr(self, "cents", self.cents * 100)

    loaded = twice(Price(cents=5))
    assert type(loaded) is Price and loaded.cents == 500


class Client(pydantic.BaseModel):
    hosts: list[str]
    _calls: int = 0
    _lock: object = pydantic.PrivateAttr(default_factory=threading.Lock)
    _gate: object
    _owner: object = None

    def model_post_init(self, context):
        self.hosts.append("fallback")
        self._gate = threading.Event()


def test_private_attributes_that_cannot_be_stored_are_made_again():
    client = Client(hosts=["a"])
    client._calls, client._owner = 3, [client, client]
    loaded = twice(client)
    assert (loaded.hosts, loaded._calls, loaded._owner) == (["a", "fallback"], 3, None)
    assert not loaded._lock.locked() and not loaded._gate.is_set()


class Money:
    def __init__(self, cents):
        self.cents = getattr(cents, "cents", cents)


class ByMethod(pydantic.BaseModel, arbitrary_types_allowed=True):
    price: Annotated[Money, pydantic.BeforeValidator(Money)]

    @pydantic.field_serializer("price", when_used="json")
    def as_cents(self, price):
        return price.cents


class ByMark(pydantic.BaseModel):
    price: Annotated[object, pydantic.PlainValidator(Money), pydantic.PlainSerializer(lambda it: it.cents)]


class OneWay(pydantic.BaseModel, arbitrary_types_allowed=True):
    price: Annotated[Money, pydantic.PlainSerializer(lambda it: it.cents)]


def test_a_model_that_says_how_to_serialize_it():
    for cls in (ByMethod, ByMark):
        loaded = twice([cls(price=Money(5))])[0]
        assert (type(loaded), type(loaded.price), loaded.price.cents) == (cls, Money, 5)
    with pytest.raises(UnstorableValueError, match=r"\.price is of type .*Money"):
        stored(OneWay(price=Money(5)))
    masking = pydantic.create_model("Masking", __base__=ByMethod, key=(pydantic.SecretStr, ...))
    with pytest.raises(UnstorableValueError):  # Its JSON has asterisks for the key.
        stored(masking(price=Money(5), key="k"))


def test_stored_bytes_cannot_have_any_other_model_validated():
    shape = wire.tagged(wire.CLASS, wire.pack(["dumped", f"{__name__}:Client", ["value"], []]))
    with pytest.raises(UnknownClassError):
        loads(wire.tagged(wire.OBJECT, b"\x92" + wire.pack({"hosts": []}) + shape))


class Old(v1.BaseModel, extra="allow"):
    cents: int
    key: v1.SecretStr = v1.SecretStr("")
    password: str = v1.Field("", exclude=True)
    _calls: int = v1.PrivateAttr(0)
    _lock: object = v1.PrivateAttr(default_factory=threading.Lock)

    @v1.validator("cents")
    def scale(cls, cents):
        return cents * 100


def test_a_model_of_pydantic_1():
    old = Old(cents=5, key="k", password="hush", more=(1,))
    old._calls = 2
    loaded = twice(old)
    assert loaded == old and (loaded.cents, loaded.more, loaded._calls, loaded.password) == (500, (1,), 2, "")
    assert loaded.__fields_set__ == {"cents", "key", "more"} and not loaded._lock.locked()
    assert b"hush" not in dumps(old)


def test_arrays_of_objects_and_strings():
    objects = numpy.array([[Note(1), [1, 2]], [None, "a"]], dtype=object)
    for array in (objects, numpy.array(["a", "bc"], dtype="T"), numpy.zeros((2, 0), dtype="U1")):
        loaded = twice(array)
        assert (loaded.dtype, loaded.shape, loaded.tolist()) == (array.dtype, array.shape, array.tolist())


def test_a_change_in_place_to_an_array_at_rest_is_stored():
    def bump(state):
        state["value"]["scores"][1] += 1

    graph = line("a", "b", ("bump", bump), "c").compile(checkpointer=InMemorySaver())
    graph.invoke({"value": {"scores": numpy.zeros(2)}}, thread())
    assert [values["value"]["scores"][1] for values in history(graph)[:5]] == [1, 1, 0, 0, 0]


def test_pandas():
    pandas = pytest.importorskip("pandas")
    days = pandas.date_range("2025-03-29", periods=3, tz="Europe/Berlin", name="day")
    frame = pandas.DataFrame(
        {
            "number": [1.5, None, 3],
            "text": ["a", None, "c"],
            "anything": [[1], {"a": 1}, None],
            "optional": pandas.array([1, None, 3], dtype="Int64"),
            "string": pandas.array(["a", None, "c"], dtype="string"),
            "kind": pandas.Categorical(["b", "a", None], categories=["b", "a"], ordered=True),
            "when": days,
            "naive": days.tz_localize(None),
            "wait": pandas.to_timedelta([1, None, 3], unit="s"),
            "month": pandas.period_range("2025-01", periods=3, freq="M"),
            "band": pandas.cut([1, 5, 9], 2),
        }
    )
    frame.attrs["source"] = "test"
    indexed = [frame.set_index(key) for key in (*frame.columns.drop("anything"), ["text", "when"])]
    texts = frame[["text"]].astype(object)
    for each in (frame, frame[:0], frame[[]], frame[["text", "text"]], frame.set_axis(days), texts, *indexed):
        pandas.testing.assert_frame_equal(twice(each), each, check_index_type=True, check_column_type=True)
    pandas.testing.assert_series_equal(twice(frame["kind"]), frame["kind"])
    assert twice(frame).attrs == frame.attrs
    scalars = [*frame.iloc[0], *frame.iloc[1], pandas.Timestamp(1, tz="UTC")]
    assert repr(twice(scalars)) == repr(scalars)


@pytest.mark.parametrize(
    ("library", "make"),
    [
        ("langchain_core.documents", "Document('text')"),
        ("langchain_core.messages", "AIMessage('text')"),
        ("numpy", "arange(3)"),
        ("pandas", "DataFrame({'a': [1]})"),
    ],
)
def test_a_new_process_loads_a_value_of_a_library_that_a_node_imported(path, library, make):
    pytest.importorskip(library)
    program = f"""
        import sys
        from aiograph.checkpoint import SqliteSaver
        from tests.support import line, thread
        def node(state):
            import {library} as library
            return {{"value": state.get("value", library.{make}), "log": ["n"]}}
        print(repr(line(("n", node)).compile(SqliteSaver(sys.argv[1])).invoke({{}}, thread())["value"]))
    """
    assert run_python(program, path) == run_python(program, path)


def test_an_object_in_the_metadata_is_left_out():
    saver = InMemorySaver()
    echo(saver).invoke({}, thread(metadata={"user": "ann", "client": threading.Lock()}))
    assert saver.get_thread("1").metadata == {"user": "ann"}
