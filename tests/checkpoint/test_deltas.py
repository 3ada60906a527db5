"""A step stores what changed, and whatever changed is stored."""

import gc
import operator
import os
import random
import sqlite3
import tracemalloc
import weakref
from collections import defaultdict, deque
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass
from typing import Annotated, TypedDict

import numpy
import pytest
from langchain_core.messages import AIMessage, HumanMessage

from aiograph.checkpoint import InMemorySaver, SqliteSaver
from aiograph.checkpoint._codec.decode import Decoder
from aiograph.checkpoint.sqlite._backend import SqliteRows
from aiograph.graph import START, MessagesState, StateGraph
from aiograph.types import Command, interrupt
from tests.checkpoint.programs import chat, echo, history, looping, text
from tests.checkpoint.values import SCALARS, Box, Note, Point, Record, picture
from tests.support import line, thread


def any_value(chance, depth=2):
    if not depth or chance.random() < 0.3:
        return chance.choice([chance.choice(SCALARS[:9]), chance.choice(SCALARS), text(chance.random(), 200)])
    items = [any_value(chance, depth - 1) for _ in range(chance.choice([0, 1, 2, 3, 14]))]
    return chance.choice(
        [
            *(list, list, tuple, deque, Note, Record),
            lambda items: {f"k{n}": item for n, item in enumerate(items)},
            lambda items: {f"k{n}": item for n, item in enumerate(items[:2])},
            lambda items: Point(1, items),
            lambda items: Box(userName=items),
            lambda items: numpy.arange(len(items) + 1),
            lambda items: set(range(len(items))),
        ]
    )(items)


def disturb(value, chance):
    """Change something somewhere inside `value`, in place. False if it cannot be changed."""
    field = {Note: "body", Record: "some_field", Box: "user_name"}.get(type(value))
    if field:
        if chance.random() < 0.3 or not disturb(getattr(value, field), chance):
            setattr(value, field, any_value(chance, 1))
    elif isinstance(value, numpy.ndarray):
        value[0] += 1
    elif isinstance(value, set):
        value ^= {chance.randrange(20)}
    elif isinstance(value, list | dict | deque | tuple):
        key = chance.choice([*value] if isinstance(value, dict) else range(len(value))) if value else None
        if value and chance.random() < 0.7 and disturb(value[key], chance):
            return True
        if isinstance(value, tuple):
            return False
        move = chance.randrange(5) if value else 0
        if move == 0 and isinstance(value, dict):
            value[f"new{chance.random()}"] = any_value(chance, 1)
        elif move == 0:
            value.insert(chance.choice([key or 0, len(value)]), any_value(chance, 1))
        elif move == 1:
            del value[key]
        elif move == 2 and isinstance(value, dict):
            value[chance.choice([key, f"{key}!"])] = value.pop(key)
        elif move == 2:
            value.append(value[key])
        else:  # Values that are equal, and not the same.
            value[key] = chance.choice([1, True, 1.0])
    else:
        return False
    return True


@pytest.mark.parametrize("seed", range(12))
async def test_random_changes_in_place_are_all_stored(seed):
    chance, expected = random.Random(seed), {}
    items = [any_value(chance, 1 + seed % 2) for _ in range(chance.choice([10, 70, 140]))]
    if seed % 3 == 0:  # Plain data takes the quickest paths.
        items = [{"role": 1, "text": text(n, 150), "parts": [n] if seed % 2 else n} for n in range(200)]

    def change(value, n):
        for _ in range(chance.randrange(3)):
            disturb(value, chance)
        expected[n + 1] = picture(value)
        return value.copy() if chance.random() < 0.5 else value

    graph = looping(change, 4, InMemorySaver())
    await graph.ainvoke({"value": dict(enumerate(items)) if seed % 4 == 1 else items, "n": 0}, thread())
    for _ in range(7):
        disturb((await graph.ainvoke({}, thread()))["value"], chance)  # What a call returns is the caller's.
    snapshots = [values for values in history(graph) if values.get("n")]
    assert len(snapshots) > 32
    for values in snapshots:
        assert picture(values["value"]) == expected[values["n"]]


@pytest.mark.parametrize(
    "edit",
    [
        lambda item: item.update(n=True),
        lambda item: item.update(n=item.pop("n")),
        lambda item: item.update(words=item.pop("text")),
        dict.clear,
    ],
)
@pytest.mark.parametrize("twice", [False, True])
async def test_an_old_item_is_changed_after_many_loads_of_it(edit, twice):
    items = [{"n": 1, "text": 1 if twice else text(n, 150)} for n in range(200)]
    graph = looping(lambda value, n: (n == 6 and edit(value[70])) or value, 1, InMemorySaver())
    await graph.ainvoke({"value": deepcopy(items), "n": 0}, thread())
    for n in range(1, 12):
        if n == 6:
            edit(items[70])
        assert picture((await graph.ainvoke({}, thread()))["value"]) == picture(items)
    assert picture(history(graph)[0]["value"]) == picture(items)


@pytest.mark.parametrize(
    "edit",
    [
        lambda message: setattr(message, "content", "changed"),
        lambda message: setattr(message, "name", None),
        lambda message: setattr(message, "unknown", 1),
        lambda message: setattr(message, "__class__", HumanMessage),
        lambda message: message.additional_kwargs.update(a=1),
        lambda message: message.response_metadata.update(tokens=True),
        lambda message: message.response_metadata.update(used=message.response_metadata.pop("tokens")),
        lambda message: message.tool_calls[0]["args"]["n"].append(2),
    ],
)
@pytest.mark.parametrize("turn", [1, 6])
def test_a_change_in_place_to_an_old_message_is_stored(edit, turn):
    def shown(messages):
        return [(type(m), repr(m.response_metadata), m.model_fields_set, m.model_extra) for m in messages]

    call = {"name": "f", "args": {"n": [1]}, "id": "c"}
    items = [AIMessage(text(n, 20), tool_calls=[call], response_metadata={"tokens": 1}) for n in range(100)]
    items = [*map(deepcopy, items)]
    graph = looping(lambda value, n: (n == turn and edit(value[70])) or value, 1, InMemorySaver())
    graph.invoke({"value": deepcopy(items), "n": 0}, thread())
    for _ in range(8):
        graph.invoke({}, thread())
    edit(items[70])
    stored = graph.get_state(thread()).values["value"]
    assert shown(stored) == shown(items)
    assert [(m.content, m.additional_kwargs) for m in stored] == [
        (m.content, m.additional_kwargs) for m in items
    ]
    assert getattr(stored[70], "tool_calls", None) in (None, items[70].tool_calls)


@pytest.mark.parametrize("seed", range(4))
def test_any_value_in_a_message_loads_as_it_was(seed):
    chance, graph = random.Random(seed), echo(InMemorySaver())
    odd = [
        2**64,
        "\ud800",
        {1: 2, None: b"x"},
        {(1,): 2},
        [(1,)],
        bytearray(b"x"),
        "x" * 2000,
        [[]] * 2000,
        -0.0,
    ]
    values = [*odd, *(any_value(chance, 2) for _ in range(100))]
    graph.invoke({"log": [AIMessage("", response_metadata={"x": value}) for value in values]}, thread())
    loaded = graph.get_state(thread()).values["log"][:-1]
    assert picture([message.response_metadata["x"] for message in loaded]) == picture(values)


@pytest.mark.parametrize("meddler", ["reducer", "operator", "router", "class"])
def test_a_change_in_place_while_the_input_is_taken_is_stored(meddler):
    def meddle(log, who):
        if who == meddler and len(log) > 100:
            log[7]["n"] = "changed"
        return log

    reducer = (lambda old, new: meddle(old + new, "reducer")) if meddler == "reducer" else operator.add

    @dataclass
    class Entry:
        n: int

        def __radd__(self, log):
            return meddle([*log, {"n": self.n}], "operator")

    class Plain(TypedDict):
        log: Annotated[list, reducer]

    @dataclass
    class Checked:
        log: Annotated[list, reducer]

        def __post_init__(self):
            meddle(self.log, "class")

    builder = StateGraph(Checked if meddler == "class" else Plain).add_node("n", lambda _: None)
    if meddler == "router":
        builder.add_conditional_edges(START, lambda state: meddle(state["log"], "router") and "n")
    else:
        builder.add_edge(START, "n")
    graph = builder.compile(checkpointer=InMemorySaver())
    graph.invoke({"log": [{"n": n} for n in range(100)]}, thread())
    graph.invoke({"log": Entry(100) if meddler == "operator" else [{"n": 100}]}, thread())
    assert [values["log"][7]["n"] for values in history(graph)[:4]] == ["changed", "changed", 7, 7]


@pytest.mark.parametrize("seed", range(6))
async def test_random_edits_of_long_text_bytes_and_numbers(seed):
    chance = random.Random(seed)
    kind = [lambda t: t.replace("a", "é"), str.encode, lambda t: list(t.encode())][seed % 3]
    versions = [kind(text(seed, 20_000))]

    def change(value, n):
        at = chance.choice([0, len(value), chance.randrange(len(value) + 1)])
        new = kind(chance.choice([text(n, chance.randrange(3000)), "0" * 3000]))
        versions.append(value[:at] + new + value[at + chance.randrange(2000) :])
        return deepcopy(versions[-1])

    graph = looping(change, 10, InMemorySaver())
    for input in ({"value": versions[0], "n": 0}, {}, {}):
        await graph.ainvoke(input, thread())
    assert {values["n"]: values["value"] for values in history(graph) if values} == dict(enumerate(versions))


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_the_stored_state_is_what_the_call_returned(saver, durability):
    def meddle(state):  # It writes no key.
        state["value"]["items"][7]["n"] = True

    def ask(state):
        state["value"]["items"].append("asked")
        interrupt("?")

    graph = line(("meddle", meddle), ("ask", ask)).compile(checkpointer=saver)
    items = [{"n": 1, "text": text(n)} for n in range(100)]
    for input in ({"value": {"items": items}}, Command(resume=1)):
        result = graph.invoke(input, thread(), durability=durability)
        assert picture(graph.get_state(thread()).values["value"]) == picture(result["value"])
    if durability != "exit":
        assert history(graph)[-2]["value"]["items"][7]["n"] is not True


GROWTH = {
    "list": ([], lambda value, n: [*value, text(n)]),
    "prepended": ([], lambda value, n: [text(n), *value]),
    "window": ([], lambda value, n: [*value[-50:], text(n)]),
    "dict": ({}, lambda value, n: {**value, n: text(n)}),
    "string": ("", lambda value, n: value + text(n)),
    "edited string": ("", lambda value, n: value[: len(value) // 2] + text(n) + value[len(value) // 2 :]),
    "nested": (Note({"a": []}), lambda value, n: Note({"a": [*value.body["a"], text(n)]})),
    "edited list": ([], lambda value, n: [*value[: n // 3], text(n), *value[n // 3 :]]),
}


@pytest.mark.parametrize("shape", GROWTH)
async def test_the_file_grows_with_the_changes(shape, tmp_path):
    start, change = GROWTH[shape]
    sizes = []
    for steps in (40, 400):
        async with SqliteSaver(path := tmp_path / f"{steps}.db") as saver:
            await looping(change, steps, saver).ainvoke({"value": start, "n": 0}, thread())
        sizes.append(os.path.getsize(path))
    assert sizes[1] < min(10 * sizes[0], 400 * 4000)


def test_a_chat_takes_little_more_than_its_text_at_any_length(tmp_path):
    for turns in (60, 600):
        with SqliteSaver(path := tmp_path / f"{turns}.db", synchronous="OFF") as saver:
            chat(saver, turns)
        assert os.path.getsize(path) < 40_000 + turns * 2000 * 2.2


def test_memory_grows_with_the_changes():
    used = []
    for turns in (15, 150):
        graph = line(
            ("reply", lambda s: {"messages": [AIMessage(text(len(s["messages"])))]}), schema=MessagesState
        )
        graph = graph.compile(checkpointer=InMemorySaver())
        graph.invoke({"messages": ["warm"]}, thread("other"))
        tracemalloc.start()
        for n in range(turns):
            graph.invoke({"messages": [text(-n)]}, thread())
        gc.collect()
        used.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert used[1] < 13 * used[0]


async def test_loading_reads_the_state_and_not_the_history_and_calls_no_reducer(path, monkeypatch):
    reduced, read = [], []

    class State(TypedDict):
        value: Annotated[object, lambda old, new: reduced.append(1) or new]

    async with SqliteSaver(path) as saver:
        await looping(GROWTH["window"][1], 1000, saver).ainvoke({"value": [], "n": 0}, thread())
    real = SqliteRows.pieces
    monkeypatch.setattr(SqliteRows, "pieces", lambda *args: read.extend(found := real(*args)) or found)
    async with SqliteSaver(path) as saver:
        state = await line("step", schema=State).compile(checkpointer=saver).aget_state(thread())
    assert len(state.values["value"]) == 51 and 51 <= len(read) < 70 and not reduced


async def test_a_list_of_small_appends_loads_from_few_rows_and_is_still_edited_cheaply(path, monkeypatch):
    def change(value, n):
        if n < 1000:
            return [*value, {"n": n, "text": text(n, 20)}]
        value[500]["n"] = -n
        return value

    def stored():
        with closing(sqlite3.connect(path)) as connection:
            return connection.execute("SELECT sum(length(body)) FROM aiograph_pieces").fetchone()[0]

    async with SqliteSaver(path) as saver:
        await looping(change, 1000, saver).ainvoke({"value": [], "n": 0}, thread())
    sizes = [stored()]
    for _ in range(3):
        async with SqliteSaver(path) as saver:
            result = await looping(change, 1, saver).ainvoke({}, thread())
        sizes.append(stored())
    assert sizes[1] - sizes[0] < 4000 and sizes[3] - sizes[2] < 1000
    read, real = [], SqliteRows.pieces
    monkeypatch.setattr(SqliteRows, "pieces", lambda *args: read.extend(found := real(*args)) or found)
    async with SqliteSaver(path) as saver:
        assert (await looping(change, 1, saver).aget_state(thread())).values == result
    assert result["value"][500]["n"] == -1002 and len(read) < 80


@pytest.mark.parametrize("length", [64, 127, 128, 192, 256, 319])
@pytest.mark.parametrize("cut", [slice(1, None), slice(-1)], ids=["oldest", "newest"])
async def test_a_list_that_grows_and_is_cut_in_turn_stores_little(path, length, cut):
    def change(value, n):
        return value[cut] if n % 2 else [*value, text(-n - 1, 90)]

    async with SqliteSaver(path, synchronous="OFF") as saver:
        graph = looping(change, 2, saver)
        await graph.ainvoke({"value": [text(n, 90) for n in range(length)], "n": 0}, thread())
        for _ in range(100):
            await graph.ainvoke({}, thread())
    with closing(sqlite3.connect(path)) as connection:
        [stored] = connection.execute("SELECT sum(length(body)) FROM aiograph_pieces").fetchone()
    assert stored < 100 * length + 100 * 900


@pytest.mark.parametrize("kind", [list, tuple, lambda rows: {"rows": rows, "scores": numpy.zeros(20_000)}])
def test_a_change_in_place_to_a_large_value_is_stored_with_its_step(kind):
    def first_row(value):
        return (value["rows"] if isinstance(value, dict) else value)[0]

    def mark(state):
        first_row(state["value"])["done"] = True

    def ask(state):
        return {"log": [interrupt("?"), first_row(state["value"])["done"]]}

    graph = line("a", "b", ("mark", mark), ("ask", ask)).compile(checkpointer=InMemorySaver())
    graph.invoke({"value": kind([{"done": False, "text": text(n)} for n in range(100)])}, thread())
    assert graph.invoke(Command(resume="yes"), thread())["log"] == ["a", "b", "yes", True]


PARTS = {
    "the list": lambda log: log,
    "a message": lambda log: log[70],
    "its attributes": lambda log: vars(log[70]),
    "the names of its fields that were set": lambda log: log[70].model_fields_set,
    "an empty dict": lambda log: log[70].additional_kwargs,
    "a dict deep inside": lambda log: log[70].tool_calls[0]["args"],
    "a long list inside": lambda log: log[70].tool_calls[0]["args"]["many"],
}


@pytest.mark.parametrize("part", PARTS)
def test_a_part_of_a_result_that_the_caller_keeps_is_shared_with_no_later_turn(part):
    def message(n):
        call = {"name": "f", "args": {"many": [[k] for k in range(20)]}, "id": "c"}
        return AIMessage(text(n, 150), tool_calls=[call])

    def look(state):
        assert not any(PARTS[part](state["log"]) is each for each in kept)
        for each in kept:
            each.clear() if isinstance(each, list | dict | set) else setattr(each, "content", "changed")
        assert state["log"] == expected

    kept, expected = [], [*map(message, range(150))]
    graph = line(("look", look)).compile(checkpointer=InMemorySaver())
    graph.invoke({"log": deepcopy(expected)}, thread())
    for turn in range(9):
        kept[:] = [*kept[-(turn % 4) :], PARTS[part](graph.invoke({}, thread())["log"])]
    assert graph.get_state(thread()).values["log"] == expected


def test_a_turn_decodes_only_what_the_last_turns_added(monkeypatch):
    graph = line(("reply", lambda _: {"log": [Note(text(-1))]})).compile(checkpointer=InMemorySaver())
    result = graph.invoke({"log": [Note(text(n, 200)) for n in range(1000)]}, thread())
    for _ in range(3):
        result = graph.invoke({}, thread())
    decoded, real = [], Decoder._piece
    monkeypatch.setattr(Decoder, "_piece", lambda *args: decoded.append(args[1]) or real(*args))
    for _ in range(5):
        result = graph.invoke({}, thread())
    assert len(result["log"]) == 1009 and len(decoded) < 100


def test_a_subgraphs_checkpoint_does_not_spell_out_the_namespace_of_each_parent(path):
    builder = line(("ask", lambda _: {"value": interrupt("?")}))
    for depth in range(30):
        builder = line(("sub", builder.compile(checkpointer=depth == 10 or None)))
    with SqliteSaver(path) as saver:
        builder.compile(checkpointer=saver).invoke({}, thread())
        newest = {
            each.config["configurable"]["checkpoint_ns"]: each for each in [*saver.list(thread())][::-1]
        }
        ids = {ns: each.checkpoint["id"] for ns, each in newest.items()}
        assert sorted(len(each.metadata["parents"]) for each in newest.values()) == [*range(31)]
        assert all(each.metadata["parents"].items() <= ids.items() for each in newest.values())
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT max(length(body)) FROM aiograph_checkpoints").fetchone()[0] < 10_000


@pytest.mark.parametrize("seed", range(8))
def test_many_turns_that_add_cut_and_meddle_while_the_caller_keeps_parts_of_results(seed):
    chance, kept = random.Random(seed), []

    def item():
        plain = {"n": chance.random(), "text": text(chance.random(), chance.choice([2, 150])), "parts": []}
        return any_value(chance, 2) if chance.random() < seed % 4 / 100 else plain

    def change(value, n):
        for each in kept:
            disturb(each, chance)
        assert picture(value) == expected[n]
        value = value[chance.choice([*[0] * 12, 1, 9]) : chance.choice([*[None] * 12, -1, -9])]
        value += (item() for _ in range(chance.choice([0, 1, 2, 4, 20])))
        if chance.random() < 0.15:
            disturb(value, chance)
        expected[n + 1] = picture(value)
        return value

    expected = {0: picture([])}
    graph = looping(change, 1 + seed % 2, InMemorySaver())
    graph.invoke({"value": [], "n": 0}, thread())
    for _ in range(40):
        result = graph.invoke({}, thread(), durability=chance.choice(["async", "async", "exit"]))["value"]
        kept[:] = chance.choice([[], [], kept, [result], chance.choices(result or [[]], k=2)])
        del result
    assert all(picture(values["value"]) == expected[values["n"]] for values in history(graph) if values)


def test_a_result_that_its_caller_refers_to_weakly_does_not_come_back_in_a_later_turn():
    def meddle(_):
        for message in kept.values():
            message.content = "changed"

    kept = weakref.WeakValueDictionary()
    graph = line(("meddle", meddle), schema=MessagesState).compile(InMemorySaver())
    graph.invoke({"messages": [HumanMessage(str(n)) for n in range(20)]}, thread())
    kept[0] = graph.invoke({}, thread())["messages"][0]
    graph.invoke({}, thread())
    assert graph.get_state(thread()).values["messages"][0].content == "0"


@dataclass
class Draft:
    def __post_init__(self):
        self.draft = "text"


def rename(item):
    item.final = item.draft
    del item.draft


@pytest.mark.parametrize(
    ("make", "change", "show"),
    [
        (Draft, rename, vars),
        (lambda: defaultdict(list), lambda item: setattr(item, "default_factory", set), repr),
    ],
    ids=["an attribute's name", "an empty dict's factory"],
)
def test_a_change_in_place_that_keeps_every_value_is_stored(make, change, show):
    graph = line(("change", lambda state: change(state["value"][0]))).compile(InMemorySaver())
    graph.update_state(thread(), {"value": [make() for _ in range(20)]}, as_node="change")
    changed = graph.invoke({}, thread())["value"][0]
    assert show(graph.get_state(thread()).values["value"][0]) == show(changed) != show(make())
