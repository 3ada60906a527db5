"""Nodes that declare their keys, and starting them early. The simulator compares random graphs."""

import asyncio
import operator
from collections import deque, namedtuple
from contextlib import aclosing
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, TypedDict

import pytest

from aiograph import START, Command, InMemorySaver, Send, SqliteSaver, StateGraph, inline, interrupt
from aiograph._inspection.history import History, describe_step, parent_of
from aiograph.config import get_idempotency_key
from aiograph.errors import GraphDrained, InvalidUpdateError
from aiograph.runtime import RunControl
from tests.support import Counted, Gate, Log, line, other_tasks, quiet, run_python, thread


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    fast: str
    slow: str
    after: str


class Race:
    """`slow` and `fast` come first. `after` follows `fast`, and `last` follows `after`."""

    def __init__(self, saver=None, *, reads=("fast",), **options):
        self.gate, self.began, self.keys = Gate(), [], []
        self.trouble = {}
        builder = StateGraph(State)
        for name, needs in {"slow": [], "fast": [], "after": reads, "last": ["after"]}.items():
            builder.add_node(name, self._node(name), reads=needs, writes=["log", *({name} - {"last"})])
        builder.add_edge(START, "slow").add_edge(START, "fast")
        builder.add_edge("fast", "after").add_edge("after", "last")
        self.graph = builder.compile(saver or InMemorySaver(), **{"overlap": True, **options})

    def _node(self, name):
        async def node(state):
            self.began.append(name)
            self.keys.append(get_idempotency_key())
            if name == "slow":
                await self.gate(state)
            if name in self.trouble:
                await self.trouble[name]()
            return {"log": [name], **({} if name == "last" else {name: f"{name}{[*state.values()]}"})}

        return node

    async def start(self, **options):
        self.call = asyncio.create_task(self.graph.ainvoke({}, thread(), **options))
        await self.gate.reached.wait()
        await quiet()
        return self

    async def finish(self):
        self.gate.open.set()
        return await self.call

    def history(self):
        return [(s.metadata["step"], s.next, s.values) for s in self.graph.get_state_history(thread())]


async def fail():
    raise ConnectionError


async def ask():
    interrupt("?")


async def test_a_node_starts_early_and_the_history_is_that_of_the_barrier():
    early, plain = await Race().start(), await Race(overlap=False).start()
    assert (early.began, plain.began) == (["slow", "fast", "after", "last"], ["slow", "fast"])
    assert await early.finish() == await plain.finish()
    assert early.history() == plain.history()


@pytest.mark.parametrize("reads", [["fast", "slow"], ["log"], None])
async def test_it_waits_while_an_earlier_node_may_write_what_it_reads(reads):
    race = await Race(reads=reads).start()
    assert race.began == ["slow", "fast"]
    assert "slow" in (await race.finish())["after"]


@pytest.mark.parametrize("pause", [{"interrupt_before": ["last"]}, {"interrupt_after": ["after"]}])
async def test_a_breakpoint_is_never_run_past(pause):
    race = await Race().start(**pause)
    await race.finish()
    assert race.began == ["slow", "fast", "after"]
    assert race.graph.get_state(thread()).next == ("last",)


@pytest.mark.parametrize("trouble", [fail, ask])
async def test_early_work_outlasts_a_failure_or_a_question_in_an_earlier_step(trouble):
    race = await Race().start()
    race.trouble["slow"] = trouble
    await asyncio.gather(race.finish(), return_exceptions=True)
    assert race.graph.get_state(thread()).values["log"] == ["fast"]
    race.trouble.clear()
    result = await race.graph.ainvoke(Command(resume="yes") if trouble is ask else None, thread())
    assert result["log"] == ["slow", "fast", "after", "last"]
    assert race.began == ["slow", "fast", "after", "last", "slow"]


async def test_a_failure_cancels_early_work_which_then_runs_under_the_same_key():
    race, gate = Race(), Gate()
    race.trouble = {"slow": fail, "after": lambda: gate({})}
    with pytest.raises(ConnectionError):
        await (await race.start()).finish()
    assert gate.cancelled and not other_tasks()
    race.trouble.clear()
    await race.graph.ainvoke(None, thread())
    assert len({key for name, key in zip(race.began, race.keys, strict=True) if name == "after"}) == 1


async def test_a_drain_lets_early_work_finish_and_starts_no_more():
    race, gate, control = Race(), Gate(), RunControl()
    race.trouble = {"after": lambda: gate({})}
    await race.start(control=control)
    control.request_drain()
    gate.open.set()
    with pytest.raises(GraphDrained):
        await race.finish()
    assert race.began == ["slow", "fast", "after"]
    assert race.graph.get_state(thread()).values["log"] == ["slow", "fast", "after"]


@pytest.mark.parametrize("trouble", [fail, ask])
async def test_an_early_failure_or_question_waits_for_its_step(trouble):
    race = Race()
    race.trouble["after"] = trouble
    await race.start()
    assert not race.call.done() and not race.graph.get_state(thread()).interrupts
    await asyncio.gather(race.finish(), return_exceptions=True)
    state = race.graph.get_state(thread())
    assert (state.values["log"], state.next) == (["slow", "fast"], ("after",))
    assert state.tasks[0].error if trouble is fail else state.interrupts
    assert race.began == ["slow", "fast", "after"]


async def test_an_edit_makes_early_work_run_again():
    race = await Race().start()
    race.trouble["slow"] = ask
    await race.finish()
    race.graph.update_state(thread(), {"fast": "edited"})
    assert (await race.graph.ainvoke(Command(resume="yes"), thread()))["after"] == "after['edited']"


async def test_early_work_is_dropped_with_the_writes_that_it_read():
    gate, counter = Gate(), iter(range(9))

    async def slow(state):
        await gate(state)
        return {"slow": "slow"}

    async def fast(state):  # At first it also writes a key that `slow` writes, which the barrier refuses.
        number = next(counter)
        return {"fast": f"try {number}", **({} if number else {"slow": "fast"})}

    builder = StateGraph(State).add_node(slow, writes=["slow"]).add_node(fast, writes=["fast", "slow"])
    builder.add_node("after", lambda state: {"after": state["fast"]}, reads=["fast"], writes=["after"])
    builder.add_edge(START, "slow").add_edge(START, "fast").add_edge("fast", "after")
    graph = builder.compile(InMemorySaver(), overlap=True)
    stream = graph.astream({}, thread(), stream_mode="tasks")
    with pytest.raises(InvalidUpdateError):
        async for chunk in stream:
            if chunk["name"] == "after" and "result" in chunk:
                gate.open.set()
    assert (await graph.ainvoke(None, thread()))["after"] == "try 1"


DIES = """
import asyncio, os, sys
from aiograph import SqliteSaver
from tests._engine.test_overlap import Race

async def main():
    race = Race(SqliteSaver(sys.argv[1]))
    async def die():
        os._exit(0)
    race.trouble["last"] = die
    await (await race.start(durability="sync")).call

asyncio.run(main())
"""


async def test_early_work_outlasts_a_crash(tmp_path):
    run_python(DIES, tmp_path / "t.db")
    with SqliteSaver(tmp_path / "t.db") as saver:
        race = Race(saver)
        race.gate.open.set()
        assert (await race.graph.ainvoke(None, thread()))["log"] == ["slow", "fast", "after", "last"]
    assert sorted(race.began) == ["last", "slow"]


async def test_a_checkpoint_is_stored_with_the_early_work_of_its_step():
    race = Race()

    async def open_gate():
        race.gate.open.set()

    race.trouble["last"] = open_gate
    async with aclosing(race.graph.astream({}, thread(), stream_mode="checkpoints")) as stream:
        async for chunk in stream:
            if chunk["next"] == ["after"]:  # The run stands between two steps, as a crash might find it.
                (task,) = (await race.graph.aget_state(thread())).tasks
    assert task.result["log"] == ["after"]


@pytest.mark.parametrize("route", [["x"], []])
async def test_a_join_waits_while_a_source_may_still_make_it_fire_sooner(route):
    """`x` runs in step 3, and if the router says so in step 2 as well, when `y` has run already."""
    gate, steps = Gate(), []
    builder = StateGraph(Log).add_node("slow", gate, writes=["log"])
    for name in ("y", "before", "x"):
        builder.add_node(name, Counted(name), reads=[], writes=["log"])
    builder.add_node("joined", lambda _, config: steps.append(config["metadata"]["langgraph_step"]), reads=[])
    builder.add_edge(START, "slow").add_edge(START, "y").add_edge("y", "before").add_edge("before", "x")
    builder.add_edge(["x", "y"], "joined").add_conditional_edges("slow", lambda _: route, ["x"])
    inline(builder.nodes["joined"].runnable)
    call = asyncio.create_task(builder.compile(overlap=True).ainvoke({}))
    await quiet()
    assert (builder.nodes["x"].runnable.calls, steps) == (1, [])
    gate.open.set()
    await call
    assert steps == [3 if route else 4]


async def test_updates_are_streamed_in_the_order_of_their_steps():
    race = Race()

    async def open_gate():
        race.gate.open.set()

    race.trouble["last"] = open_gate
    chunks = [chunk async for chunk in race.graph.astream({}, thread())]
    assert [[*chunk] for chunk in chunks] == [["fast"], ["slow"], ["after"], ["last"]]


async def test_the_history_tells_what_each_task_waited_for():
    async def task(race, step):
        history = History(race.graph.checkpointer, "1")
        saved = await history.load(await history.find_step(step))
        (found,) = (await describe_step(history, saved, await parent_of(history, saved)))["tasks"]
        return found["early"], found["waited_for"]

    early, late = await Race().start(), await Race(reads=["slow"]).start()
    await early.finish(), await late.finish()
    assert await task(early, 2) == (True, {"task": "fast", "step": 1, "keys": ["fast"]})
    assert await task(late, 2) == (False, {"task": "slow", "step": 1, "keys": ["slow"]})


async def test_a_wide_step_overlaps_with_the_next():
    gate, width = Gate(), 1000

    async def each(number):
        await (gate({}) if number == width - 1 else quiet(number % 7))
        return Command(goto=Send("then", number))

    async def then(number):
        if number == width - 2:
            gate.open.set()
        return {"log": [number]}

    builder = StateGraph(Log).add_node(each, reads=[], writes=[], destinations=["then"])
    builder.add_node(then, reads=[], writes=["log"])
    builder.add_conditional_edges(START, lambda _: [Send("each", number) for number in range(width)])
    assert (await builder.compile(overlap=True).ainvoke({}))["log"] == [*range(width)]


# What holds with and without overlap.


def test_a_node_and_its_routers_get_only_copies_of_the_declared_keys():
    seen = []

    def node(state):
        seen.append({**state})
        state["log"].append("in place")
        return {"fast": "new"}

    builder = line(("a", node), schema=State, reads=["log"], writes=["fast"])
    builder.add_conditional_edges("a", lambda state: seen.append(state) or [])
    graph = builder.compile(InMemorySaver())
    assert graph.invoke({"log": [1], "slow": "x"}, thread())["log"] == [1]
    graph.update_state(thread(), {"fast": "edited"}, as_node="a")
    assert seen == [{"log": [1, "in place"]}, {"log": [1], "fast": "new"}, {"log": [1], "fast": "edited"}]


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: pytest.importorskip("numpy").zeros(2), lambda array: array.fill(1)),
        (lambda: pytest.importorskip("pandas").DataFrame({"a": [1]}), lambda frame: frame.insert(0, "b", 2)),
        (lambda: namedtuple("Row", "cells")([]), lambda row: row.cells.append(1)),
        (lambda: deque([[]]), lambda rows: rows[0].append(1)),
        (lambda: SimpleNamespace(cells=[]), lambda row: row.cells.append(1)),
    ],
)
def test_a_change_in_place_to_any_kind_of_data_stays_with_its_node(make, change):
    client, seen = object(), []

    def node(state):
        change(state["log"][0])
        seen.append(state["log"][1])

    graph = line(("a", node), reads=["log"], writes=[]).compile()
    assert repr(graph.invoke({"log": [make(), client]})["log"][0]) == repr(make())
    assert seen == [client]


@pytest.mark.parametrize(
    ("result", "route", "message"),
    [
        ({"value": 1}, [], r"wrote 'value', but declares writes=\['log'\]"),
        (Command(goto="b"), [], r"destinations=\['b'\]"),
        (Command(graph=Command.PARENT), [], "parent graph"),
        ({}, [Send("b", {})], "keep to its path map"),
    ],
)
def test_what_a_node_has_not_declared_is_an_error(result, route, message):
    builder = line(("a", lambda _: result), writes=["log"]).add_node("b", Counted("b"))
    with pytest.raises(InvalidUpdateError, match=message):
        builder.add_conditional_edges("a", lambda _: route, ["a"]).compile().invoke({})


def test_a_wrong_declaration_says_how():
    @dataclass
    class Record:
        text: str
        size: int = 0

    for schema, declared, message in [
        (Log, {"reads": "log"}, "list of keys"),
        (Log, {"writes": ["lag"]}, "unknown key 'lag'.*'log'"),
        (dict, {"reads": []}, "need a state with keys"),
        (Record, {"reads": ["size"]}, r"cannot be made without \['text'\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            line("a", schema=schema, **declared).compile()
    graph = line(("a", lambda s: {"size": len(s.text)}), schema=Record, reads=["text"]).compile()
    assert graph.invoke({"text": "abc"})["size"] == 3
