"""Large values are encoded and decoded away from the event loop, and are stored like any other."""

import asyncio
import itertools
import random
import sqlite3
import threading
from collections import OrderedDict, deque
from contextlib import asynccontextmanager, closing, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
import typing_extensions
from pydantic import Field

from aiograph.channels import UntrackedValue
from aiograph.checkpoint import InMemorySaver, SqliteSaver, _slices
from aiograph.checkpoint._codec.decode import Decoder
from aiograph.checkpoint._codec.encode import Encoder, are_large
from aiograph.checkpoint._codec.pieces import Memo, Pieces, Segment
from aiograph.checkpoint.codec import register_type
from aiograph.errors import UnstorableValueError
from aiograph.func import task
from aiograph.graph import START, StateGraph
from aiograph.types import Command, Overwrite, Send, interrupt
from tests.checkpoint.programs import echo, history, text
from tests.support import Gate, Log, line, quiet, side_by_side, thread


def rows(count):
    return [{"n": n, "text": text(n, 80)} for n in range(count)]


def pieces(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("SELECT count(*), total(length(body)) FROM aiograph_pieces").fetchone()


def test_what_counts_as_large():
    @dataclass
    class Page:
        body: object

    cycle = []
    cycle.append(cycle)
    for value in [
        "x" * 2**20,
        {"a": [Page(b"x" * 2**20)]},
        rows(2000),
        cycle,
        deque(rows(2000)),
        OrderedDict(a=rows(2000)),
    ]:
        assert are_large([value], Memo())
    for value in [None, "x" * 2**19, rows(100), Page([1]), threading.Lock()]:
        assert not are_large([value], Memo())


async def test_a_large_input_is_cut_up_and_loaded_on_a_worker_thread(monkeypatch):
    def noting(real):
        return lambda *args: threads.append(threading.current_thread()) or real(*args)

    threads, graph, value = [], echo(InMemorySaver()), text(0, 9 * 2**20)
    monkeypatch.setattr(Encoder, "_chunks", noting(Encoder._chunks))
    monkeypatch.setattr(Decoder, "_string", noting(Decoder._string))
    await graph.ainvoke({"value": value}, thread())
    assert (await graph.ainvoke({}, thread()))["value"] == value
    assert len(threads) == 2 and threading.current_thread() not in threads


def test_what_was_encoded_before_is_not_large_again():
    encoder, old = (
        Encoder(Pieces()),
        {"text": "x" * 2**21, "rows": rows(2000), "by id": dict(enumerate(rows(2000)))},
    )
    encoder.encode(old, "state")
    assert not are_large([{**old, "rows": old["rows"] + rows(5)}], encoder.memo)
    assert are_large([old["rows"] + rows(2000)], encoder.memo)


async def test_a_nodes_large_result_is_cut_up_on_a_worker_thread_unless_it_is_untracked(monkeypatch, path):
    class State(TypedDict):
        value: str
        secret: Annotated[str, UntrackedValue]

    async def fetch(state):
        return {"value": text(0, 2**21), "secret": text(1, 2**21)}

    threads, real = [], Encoder._chunks
    monkeypatch.setattr(Encoder, "_chunks", lambda *a: threads.append(threading.current_thread()) or real(*a))
    async with SqliteSaver(path) as saver:
        graph = StateGraph(State).add_node(fetch).add_edge(START, "fetch").compile(checkpointer=saver)
        await graph.ainvoke({}, thread())
        assert graph.get_state(thread()).values == {"value": text(0, 2**21)}
    assert len(threads) == 1 and threading.current_thread() not in threads


async def test_a_step_counts_if_its_call_is_cancelled_while_its_result_is_encoded(monkeypatch):
    def cancelling(*args):
        loop.call_soon_threadsafe(call.cancel)
        return real(*args)

    async def fetch(state):
        return {"value": text(0, 2**21)}

    graph = line(("fetch", fetch), ("gate", Gate())).compile(checkpointer=InMemorySaver())
    loop, real = asyncio.get_running_loop(), Encoder._chunks
    monkeypatch.setattr(Encoder, "_chunks", cancelling)
    with pytest.raises(asyncio.CancelledError):
        await (call := asyncio.ensure_future(graph.ainvoke({"log": []}, thread())))
    state = graph.get_state(thread())
    assert (state.next, state.values["value"]) == (("gate",), text(0, 2**21))


async def test_a_long_input_takes_few_rows_and_a_change_to_it_is_stored(path):
    def meddle(state):
        state["value"][5]["n"] = "changed"

    class State(TypedDict):
        value: list

    async with SqliteSaver(path) as saver:
        graph = StateGraph(State).add_node(meddle).add_edge(START, "meddle").compile(checkpointer=saver)
        await graph.ainvoke({"value": rows(24_000)}, thread())
        assert [values["value"][5]["n"] for values in history(graph)[:2]] == ["changed", 5]
        assert graph.get_state(thread()).values["value"][6:] == rows(24_000)[6:]
    assert pieces(path)[0] < 12_000


async def test_a_large_input_that_is_refused_or_untracked_leaves_nothing(path):
    class State(TypedDict):
        value: object
        secret: Annotated[str, UntrackedValue]

    async with SqliteSaver(path) as saver:
        builder = StateGraph(State).add_node("n", lambda _: None).add_edge(START, "n")
        graph = builder.compile(checkpointer=saver)
        await graph.ainvoke({"value": text(0), "secret": text(1, 2**21)}, thread())
        with pytest.raises(UnstorableValueError, match=r"\['value'\]\[1\]"):
            await graph.ainvoke({"value": [text(2, 2**21), threading.Lock()]}, thread())
        await graph.ainvoke({"value": text(3)}, thread())
        assert [values.get("value") for values in history(graph)] == [text(3)] * 2 + [text(0)] * 3 + [None]
    assert pieces(path)[1] < 10_000


async def test_a_call_that_is_cancelled_while_its_input_is_encoded_leaves_nothing(monkeypatch):
    def slow(*args):
        loop.call_soon_threadsafe(call.cancel)
        return real(*args)

    graph, loop, real = echo(InMemorySaver()), asyncio.get_running_loop(), Encoder._chunks
    await graph.ainvoke({"value": text(0)}, thread())
    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "_chunks", slow)
        call = asyncio.create_task(graph.ainvoke({"value": text(1, 2**21)}, thread()))
        with pytest.raises(asyncio.CancelledError):
            await call
    await graph.ainvoke({"value": text(1, 2**21)}, thread())
    assert [len(values.get("value", "")) for values in history(graph)] == [2**21] * 2 + [1000] * 3 + [0]


@pytest.mark.parametrize("item", [lambda n: {"n": n, "text": text(n, 50)}, lambda n: {"n": n, "in": [n]}])
def test_the_snapshots_of_a_history_share_nothing(item):
    graph = echo(InMemorySaver())
    for value in [[*map(item, range(200))], *[None] * 5]:
        graph.invoke({"value": value} if value else {}, thread())
    for values in history(graph)[:-1]:
        assert values["value"] == [*map(item, range(200))]
        for each in values["value"]:
            each.get("in", []).clear()
            each.clear()


def in_shape(shape, fetch):
    if shape == "subgraph":
        return line(("inner", line(("fetch", fetch)).compile()))
    if shape == "task":

        async def call(state):
            return await task(fetch)(state)

        return line(("call", call))

    async def overwrite(state):
        return {"value": Overwrite((await fetch(state))["value"])}

    async def to_parent(state):
        return Command(graph=Command.PARENT, update=await fetch(state))

    async def give(state):
        return await line("inner").compile().ainvoke(await fetch(state))

    if shape == "to parent":
        return line(("inner", line(("fetch", to_parent)).compile()))
    if shape in ("overwrite", "input"):
        return line(("fetch", overwrite if shape == "overwrite" else give))

    async def wait(state):
        await quiet(2000)

    return side_by_side(("fetch", fetch), ("wait", wait))


@asynccontextmanager
async def spread_over_turns(monkeypatch):
    """Checks that the block's pieces are made in many turns of the loop, and not most of them in one."""

    async def count():
        while True:
            turns.append(None)
            await asyncio.sleep(0)

    def add(pieces, code):
        if len(code) > 300 and code not in pieces.numbers:
            made.append(len(turns))
        return real(pieces, code)

    turns, made, real = [], [], Pieces.add
    monkeypatch.setattr(_slices, "_SECONDS", 0)
    monkeypatch.setattr(Pieces, "add", add)
    counting = asyncio.create_task(count())
    yield
    counting.cancel()
    assert len({*made}) > 5 and max(map(made.count, {*made})) < len(made) / 3


large = pytest.mark.parametrize("make", [lambda: text(0, 2**21), lambda: rows(3000)], ids=["text", "rows"])


@pytest.mark.parametrize("shape", ["subgraph", "task", "beside another", "overwrite", "to parent", "input"])
@large
async def test_any_tasks_large_result_is_encoded_while_the_loop_turns(monkeypatch, shape, make):
    async def fetch(state):
        return {"value": value}

    value, graph = make(), in_shape(shape, fetch).compile(checkpointer=InMemorySaver())
    async with spread_over_turns(monkeypatch):
        await graph.ainvoke({}, thread())
    assert graph.get_state(thread()).values["value"] == value


@pytest.mark.parametrize("way", ["edit", "first edit", "answer", "update", "send", "goto"])
@large
async def test_a_large_value_from_outside_a_node_is_encoded_while_the_loop_turns(monkeypatch, way, make):
    async def ask(state):
        answer = interrupt("?")
        return {"value": answer} if way == "answer" else None

    value, builder = make(), line(("ask", ask)).add_node("keep", lambda arg: {"value": arg["sent"]})
    builder.add_conditional_edges("ask", lambda _: [Send("keep", {"sent": value})] if way == "send" else [])
    await (graph := builder.compile(checkpointer=InMemorySaver())).ainvoke({}, thread())
    async with spread_over_turns(monkeypatch):
        if way == "edit":
            await graph.aupdate_state(thread(), {"value": value})
        elif way == "first edit":
            await graph.abulk_update_state(thread(), [[({"value": each}, "keep")] for each in (value, None)])
        elif way == "goto":
            await graph.ainvoke(Command(resume=1, goto=Send("keep", {"sent": value})), thread())
        else:
            update = {"value": value} if way == "update" else None
            await graph.ainvoke(Command(resume=value if way == "answer" else 1, update=update), thread())
    assert history(graph)[way == "first edit"]["value"] == value


@pytest.mark.parametrize("way", ["answer", "send from the start"])
async def test_large_rows_are_not_encoded_again_on_the_loop(monkeypatch, way):
    """Equal rows make no new pieces, so this counts the rows themselves."""
    value, builder = (
        rows(3000),
        line(("ask", lambda _: interrupt("?") and None)).add_node("b", lambda _: None),
    )
    builder.add_conditional_edges(START, lambda state: [Send("b", value)] if state.get("value") else [])
    await (graph := builder.compile(checkpointer=InMemorySaver())).ainvoke({}, thread())
    threads, real = [], Encoder._dict
    monkeypatch.setattr(Encoder, "_dict", lambda *a: threads.append(threading.current_thread()) or real(*a))
    await graph.ainvoke(Command(resume=value) if way == "answer" else {"value": 1}, thread())
    assert threads.count(threading.current_thread()) < 100 < 3000 <= len(threads)


async def test_a_dict_may_be_filled_anew_while_a_subgraph_encodes_it_as_its_input():
    async def call(state):
        input, calls = {}, []
        for n in range(3):
            input["value"] = [n, *rows(3000)]
            calls.append(asyncio.ensure_future(inner.ainvoke(input)))
            await asyncio.sleep(0)
        return {"log": [result["value"][0] for result in await asyncio.gather(*calls)]}

    inner = line("a").compile()
    assert await line(("call", call)).compile(InMemorySaver()).ainvoke({}, thread()) == {"log": [0, 1, 2]}


def growing(calls):
    """A graph whose reducer makes a large value of a small write, in place."""

    def grow(old, count):
        calls.append(count)
        old += rows(count)
        return old

    class State(TypedDict):
        value: Annotated[list, grow]

    async def write(state):
        return {"value": 3000}

    return line(("write", write), ("after", lambda _: None), schema=State).compile(InMemorySaver())


async def test_a_large_value_that_a_reducer_makes_is_encoded_while_the_loop_turns(monkeypatch):
    graph = growing(calls := [])
    async with spread_over_turns(monkeypatch):
        await graph.ainvoke({}, thread())
    assert (graph.get_state(thread()).values["value"], calls) == (rows(3000), [3000])


async def test_a_step_counts_once_if_its_call_is_cancelled_while_its_reduced_value_is_encoded(monkeypatch):
    def cancelling(*args):
        loop.call_soon_threadsafe(call.cancel)
        monkeypatch.undo()
        return real(*args)

    graph, loop, real = growing(calls := []), asyncio.get_running_loop(), Encoder._grow
    monkeypatch.setattr(Encoder, "_grow", cancelling)
    with pytest.raises(asyncio.CancelledError):
        await (call := asyncio.ensure_future(graph.ainvoke({}, thread())))
    state = graph.get_state(thread())
    assert (state.next, state.values["value"], calls) == (("after",), rows(3000), [3000])


async def test_the_results_of_a_wide_step_are_joined_on_a_worker_thread(monkeypatch):
    async def one(start):
        return {"log": value[start : start + 5]}

    value, builder = rows(3000), StateGraph(Log).add_node(one)
    builder.add_conditional_edges(START, lambda _: [Send("one", start) for start in range(0, 3000, 5)])
    graph, threads, real = builder.compile(InMemorySaver()), [], Encoder._grow
    monkeypatch.setattr(Encoder, "_grow", lambda *a: threads.append(threading.current_thread()) or real(*a))
    await graph.ainvoke({}, thread())
    assert graph.get_state(thread()).values["log"] == value
    assert threads.count(threading.current_thread()) < len(threads) / 3


@pytest.mark.parametrize("way", ["edit", "update", "send"])
async def test_an_untracked_value_beside_a_large_one_from_outside_a_node_is_not_stored(path, way):
    class State(TypedDict):
        value: str
        secret: Annotated[str, UntrackedValue]

    both = {"value": text(0, 2**21), "secret": "secret" * 50}
    builder = line(("ask", lambda _: interrupt("?") and None), schema=State).add_node("b", lambda _: None)
    builder.add_conditional_edges("ask", lambda _: [Send("b", both)] if way == "send" else [])
    async with SqliteSaver(path) as saver:
        await (graph := builder.compile(saver)).ainvoke({}, thread())
        if way == "edit":
            await graph.aupdate_state(thread(), both)
        await graph.ainvoke(Command(resume=1, update=both if way == "update" else None), thread())
    assert b"secretsecret" not in Path(path).read_bytes() and Path(path).stat().st_size > 2**20


async def test_a_large_result_with_an_old_part_that_was_changed_in_place(monkeypatch):
    async def first(state):
        return {"value": [{"inner": rows(20)}]}

    async def second(state):
        state["value"][0]["inner"][3]["n"] = "changed"
        return {"value": [{}, *state["value"], *rows(3000)]}

    monkeypatch.setattr(_slices, "_SECONDS", 60)
    graph = line(("first", first), ("second", second)).compile(checkpointer=InMemorySaver())
    result = await graph.ainvoke({}, thread())
    assert graph.get_state(thread()).values == result


@pytest.mark.parametrize("when", range(1, 12))
def test_a_change_during_a_pause_leaves_no_stale_code(when):
    def pause():
        if has_paused := next(chances) == when:
            value[1]["n"] = shared[0]["n"] = "changed"
        return has_paused

    chances, shared = itertools.count(1), rows(70)
    value = [{"n": 0, "in": shared if n % 40 == 2 else text(n, 600)} for n in range(200)]
    encoder = Encoder(Pieces())
    Encoder(encoder.pieces, encoder.memo, pause).encode(value, "")
    encoder.rest()
    assert Decoder(encoder.pieces).decode(encoder.encode(value, "")) == value


@pytest.mark.parametrize("seed", range(6))
async def test_a_result_that_another_node_changes_while_it_is_encoded(monkeypatch, seed):
    async def fetch(state):
        return {"value": value}

    async def meddle(state):
        for n in range(150):
            await asyncio.sleep(0)
            for row in chance.sample(value[:40], 3):
                chance.choice([row, row["inner"][chance.randrange(20)], shared[0]])["n"] = chance.choice(
                    [0, n]
                )

    async def refused(state):
        await quiet(chance.randrange(100))
        with suppress(UnstorableValueError):
            await task(unstorable)()

    async def unstorable():
        return [*rows(100), threading.Lock()]

    chance, shared = random.Random(seed), rows(20)
    value = [{"n": 0, "inner": rows(20), "shared": shared if n % 3 else None} for n in range(40)] + rows(2000)
    monkeypatch.setattr(_slices, "_SECONDS", 0)
    nodes = ("fetch", fetch), ("meddle", meddle), ("refused", refused)
    graph = side_by_side(*nodes[: 2 + seed % 2]).compile(checkpointer=InMemorySaver())
    await graph.ainvoke({}, thread())
    assert graph.get_state(thread()).values["value"] == value


async def test_an_excluded_field_beside_a_large_value_is_not_stored(path):
    class Page(typing_extensions.TypedDict, total=False):
        body: str
        token: Annotated[str, Field(exclude=True)]

    class State(TypedDict):
        page: Page

    async def fetch(state):
        return {"page": {"body": text(0, 2**21), "token": "secret" * 50}}

    async with SqliteSaver(path) as saver:
        graph = line(("fetch", fetch), schema=State).compile(checkpointer=saver)
        await graph.ainvoke({}, thread())
        assert graph.get_state(thread()).values == {"page": {"body": text(0, 2**21)}}
    assert b"secretsecret" not in Path(path).read_bytes()


@pytest.mark.parametrize("count", [20, 3000])
async def test_a_sync_node_changes_a_row_between_its_encoding_and_its_watch(monkeypatch, count):
    def add(segment, items, *args):
        if items[0] is value[0] and not changed.is_set():
            now.set()
            changed.wait(20)
        return real(segment, items, *args)

    async def fetch(state):
        return {"value": value}

    def meddle(state):
        now.wait(20)
        value[0]["n"] = "changed"
        changed.set()

    value, now, changed, real = rows(count), threading.Event(), threading.Event(), Segment.add
    monkeypatch.setattr(Segment, "add", add)
    graph = side_by_side(("meddle", meddle), ("fetch", fetch)).compile(checkpointer=InMemorySaver())
    await graph.ainvoke({}, thread())
    assert graph.get_state(thread()).values["value"][0]["n"] == "changed"


async def test_large_results_are_encoded_one_at_a_time_and_in_their_tasks_context(monkeypatch):
    class Mark:
        def __init__(self, _):
            pass

    def encode(_):
        if threading.current_thread() is not threading.main_thread():
            seen.append(name.get())

    def fetch(own):
        async def node(state):
            name.set(own)
            return {"log": [Mark(0), *rows(2000), Mark(0)]}

        return own, node

    name, seen = ContextVar("name", default=None), []
    register_type(Mark, encode=encode, decode=Mark)
    monkeypatch.setattr(_slices, "_SECONDS", 0)
    await side_by_side(*map(fetch, "abc")).compile(checkpointer=InMemorySaver()).ainvoke({}, thread())
    assert seen == [*"aabbcc", *[None] * 6]  # The joined list is encoded in the context of the run.
