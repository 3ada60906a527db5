"""Graphs on savers that were written for LangGraph."""

import asyncio
import operator
import os
import threading
from contextlib import contextmanager
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver as TheirMemory
from langgraph.checkpoint.postgres import PostgresSaver as TheirPostgres
from langgraph.checkpoint.sqlite import SqliteSaver as TheirSqlite
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver as TheirAsyncSqlite

from aiograph.checkpoint import InMemorySaver
from aiograph.errors import DamagedDataError, FormatVersionError, StorageError, ThreadBusyError
from aiograph.types import Command, interrupt
from tests.checkpoint import paused
from tests.checkpoint.programs import echo, history, tangle, text
from tests.checkpoint.test_moving_in import SCENES, Kit, advance
from tests.mongo_server import shared_mongo
from tests.postgres_server import shared_server
from tests.support import Counted, Gate, line, quiet, side_by_side, thread


@contextmanager
def opened(kind, path):
    if kind == "mongodb":
        url = shared_mongo().url
        from langgraph.checkpoint.mongodb import MongoDBSaver

        with MongoDBSaver.from_conn_string(url, os.urandom(6).hex()) as saver:
            yield saver
    elif kind == "postgres":
        with TheirPostgres.from_conn_string(shared_server().new_database()) as saver:
            saver.setup()
            yield saver
    else:
        with TheirMemory() if kind == "memory" else TheirSqlite.from_conn_string(path) as saver:
            yield saver


@pytest.fixture(params=["memory", "sqlite", "postgres", "mongodb"])
def theirs(request, path):
    with opened(request.param, path) as saver:
        yield saver


def compiled(scene, kit, saver):
    return SCENES[scene](kit).compile(saver, interrupt_before=["stop"] if scene == "breakpoint" else [])


def begin(scene, library, saver):
    graph = compiled(scene, kit := Kit(library, broken=True), saver)
    # LangGraph sometimes loses the writes of a node that ends just after its sibling has failed.
    in_turn = {"max_concurrency": 1} if scene == "failure" else {}
    try:
        graph.invoke({"log": ["in"]}, thread(metadata={"user": "ann"}, **in_turn), durability="sync")
    except ConnectionError:
        assert scene == "failure"
    if "second" in scene:
        advance(kit, graph)


def rest_of(scene, library, saver):
    """What happens from here on: results, the nodes that run, and the history."""
    graph = compiled(scene, kit := Kit(library), saver)
    results = [advance(kit, graph), sorted(kit.calls), graph.invoke({"log": ["more"]}, thread())["log"][:9]]
    past = [(s.values, sorted(s.next), s.metadata["step"]) for s in graph.get_state_history(thread())]
    return results, [each for each in past if "more" not in each[0].get("log", ())]


@pytest.mark.parametrize("scene", SCENES)
def test_a_thread_that_langgraph_paused_goes_on_as_it_would_have(scene, theirs):
    for saver in (theirs, intact := TheirMemory()):
        begin(scene, "langgraph", saver)
    assert rest_of(scene, "aiograph", theirs) == rest_of(scene, "langgraph", intact)


def test_subgraphs_side_by_side_do_not_call_the_saver_in_the_middle_of_a_listing():
    listing, intruded = threading.Event(), threading.Event()

    class Watched(TheirMemory):
        def list(self, *arguments, **options):
            listing.set()
            intruded.wait(0.02)
            yield from super().list(*arguments, **options)
            listing.clear()

        def get_tuple(self, config):
            if listing.is_set():
                intruded.set()
            return super().get_tuple(config)

    begin("sent subgraphs", "langgraph", saver := Watched())
    result = advance(kit := Kit("aiograph"), compiled("sent subgraphs", kit, saver))
    assert (result["log"][-1], intruded.is_set()) == ("yes to 11", False)


async def test_a_run_outlasts_its_reads_and_its_abandoned_threads_make_no_more():
    """The caller may close the saver's connection as soon as the call has ended."""
    reading, answer, ended, reads = threading.Event(), threading.Event(), threading.Event(), []

    class Slow(TheirMemory):
        async def aget_tuple(self, config):
            if config["configurable"]["checkpoint_ns"]:
                reading.set()
                await asyncio.to_thread(answer.wait)
                reads.append("late" if ended.is_set() else "in time")
            return self.get_tuple(config)

    child = line("a").compile(checkpointer=True)
    graph = side_by_side(("one", child), ("two", child)).compile(Slow())
    running = asyncio.create_task(graph.ainvoke({}, thread()))
    running.add_done_callback(lambda _: ended.set())
    await asyncio.to_thread(reading.wait)
    running.cancel()
    await asyncio.wait([running], timeout=0.05)  # It must not end by itself.
    answer.set()
    await asyncio.wait([running])
    assert reads == ["in time"]


def test_two_answers_to_a_subgraph_that_langgraph_paused(theirs):
    begin("subgraph", "langgraph", theirs)
    kit = Kit("aiograph")
    inner = kit.graph(["x", "y?", "z"], **{"y?": lambda _: {"log": [interrupt("a"), interrupt("b")]}})
    graph = kit.graph(["a", "sub", "c"], sub=inner.compile()).compile(theirs)
    graph.invoke(Command(resume=1), thread())
    assert graph.get_state(thread(), subgraphs=True).tasks[0].state.next == ("y?",)
    assert graph.invoke(Command(resume=2), thread())["log"][-5:] == ["x", 1, 2, "z", "c"]
    assert kit.calls == ["z", "c"]


@pytest.mark.parametrize("durability", ["async", "exit"])
async def test_pauses_tasks_and_subgraphs_behave_as_on_our_savers(theirs, durability):
    async def life(saver):
        ran, seen = [], []
        for name, graph in paused.graphs(saver, ran).items():
            await graph.ainvoke({"log": []}, config := thread(name), durability=durability)
            if name == "edited":
                await graph.aupdate_state(config, {"log": ["edit"]})
            seen.append((await paused.finish(graph, config), len(ran), len({*map(tuple, ran)})))
            for options in ({}, {"oldest_first": True}, {"limit": 2}, {"filter": {"source": "input"}}):
                seen.append([(s.values, s.next) async for s in graph.aget_state_history(config, **options)])
        return seen

    assert await life(theirs) == await life(InMemorySaver())


def test_a_rewind_and_a_wide_graph(theirs):
    def life(saver):
        graph = tangle(saver, rounds=2)
        graph.invoke({"round": 0}, thread())
        past = [*graph.get_state_history(thread())][5].config
        graph.invoke(None, graph.update_state(past, {"log": ["fork"]}))
        return history(graph)

    assert life(theirs) == life(InMemorySaver())


def test_langgraph_reads_and_continues_a_thread_that_ended_here(theirs):
    keys = {"log": Annotated[list, operator.add], **dict.fromkeys("abcdefghijklmn", str)}
    wide = TypedDict("wide", keys)
    here = line("n", schema=wide).compile(theirs)
    here.invoke({"log": ["in"], **dict.fromkeys("nmlkjihgfedcba", text(0))}, thread(metadata={"user": "ann"}))
    assert [*here.get_state(thread()).values.items()] == [*here.invoke(None, thread()).items()]
    found = theirs.get_tuple(here.get_state(thread()).config)
    assert found.checkpoint["channel_values"]["log"] == ["in", "n"] and found.metadata["user"] == "ann"
    assert len([*theirs.list(thread(), filter={"source": "input"})]) == 1
    there = Kit("langgraph").graph(["a"]).compile(theirs)
    assert there.invoke({"log": ["back"]}, thread()) == {"log": ["in", "n", "back", "a"]}
    assert echo(theirs).invoke({}, thread()) == {"log": ["in", "n", "back", "a", "n"]}
    steps = [each.metadata["step"] for each in echo(theirs).get_state_history(thread())]
    assert steps == [*range(7, -2, -1)]


def test_a_key_that_does_not_change_is_stored_once():
    graph = line("a", "b", "c").compile(saver := TheirMemory())
    for input in ({"value": text(0)}, {}):
        graph.invoke(input, thread())
    (key,) = [key for key in saver.blobs if key[2] == "value"]
    del saver.blobs[key]
    with pytest.raises(DamagedDataError, match="lost the value of 'value'"):
        graph.get_state(thread())


async def test_the_runs_of_one_process_take_turns_on_an_async_saver(path):
    async with TheirAsyncSqlite.from_conn_string(path) as saver:
        await asyncio.gather(*(echo(saver).ainvoke({"log": [n]}, thread()) for n in range(10)))
        assert (await echo(saver).aget_state(thread())).values["log"][::2] == [*range(10)]
        gate, quick = Gate(), Counted("quick")
        graph = side_by_side(("quick", quick), ("gate", gate)).compile(saver)
        run = asyncio.ensure_future(graph.ainvoke({}, thread("2")))
        await gate.reached.wait()
        with pytest.raises(ThreadBusyError):
            await echo(saver).ainvoke({}, thread("2"), on_busy="reject")
        while not (await graph.aget_state(thread("2"))).tasks[0].result:  # Stored while its sibling runs.
            await quiet(1)
        run.cancel()
        await asyncio.wait([run])
        gate.open.set()
        assert await graph.ainvoke(None, thread("2")) == {"log": ["quick", "gate"]} and quick.calls == 1


@pytest.mark.parametrize("has", ["sync", "async"])
async def test_a_saver_with_one_kind_of_method_serves_both_kinds_of_call(has):
    def absent(*_, **__):
        raise NotImplementedError

    inner, names = TheirMemory(), ["get_tuple", "list", "put", "put_writes"]
    methods = {"get_next_version": inner.get_next_version}
    for name in names:
        there, gone = (name, f"a{name}") if has == "sync" else (f"a{name}", name)
        methods |= {there: getattr(inner, there), gone: absent}
    graph = echo(type("Half", (), methods)())
    await graph.ainvoke({}, thread())
    assert graph.invoke({}, thread()) == {"log": ["n", "n"]} == history(graph)[0]


def test_a_failed_write_stops_the_run_and_nothing_later_is_stored():
    class Failing(TheirMemory):
        def put(self, config, checkpoint, metadata, versions):
            if metadata["step"] == 2 and broken:
                raise ConnectionError("down")
            return super().put(config, checkpoint, metadata, versions)

    broken, graph = True, line("a", "b", "c").compile(Failing())
    with pytest.raises(StorageError, match=r"the Failing.*down"):
        graph.invoke({}, thread())
    assert history(graph)[0] == {"log": ["a"]}
    broken = False
    assert graph.invoke(None, thread()) == {"log": ["a", "b", "c"]}


def test_what_such_a_saver_cannot_do_is_refused():
    graph, ours = echo(TheirMemory()), InMemorySaver()
    echo(ours).invoke({}, thread())
    for call in (
        lambda: graph.invoke({}, thread(), request_key="k"),
        lambda: ours.copy_threads(to=graph.checkpointer),
        graph.resume_orphans,
        graph.check_threads,
    ):
        with pytest.raises(TypeError, match="needs one of aiograph's savers"):
            call()
    graph.invoke({}, thread("2"))
    with pytest.raises(FormatVersionError, match="aiograph has run thread '2'"):
        ours.import_langgraph(graph.checkpointer)


@pytest.mark.parametrize("scene", ["finished", "finished sibling", "join", "two levels", "sent subgraphs"])
async def test_threads_are_imported_from_any_saver(scene, theirs, monkeypatch):
    monkeypatch.setattr("aiograph.checkpoint._langgraph_saver._PAGE", 5)
    for saver in (theirs, intact := TheirMemory()):
        begin(scene, "langgraph", saver)
    for name in "234":
        Kit("langgraph").graph(["a"]).compile(theirs).invoke({"log": []}, thread(name))
    ours = InMemorySaver()
    assert sorted(await ours.aimport_langgraph(theirs)) == ["1", "2", "3", "4"]
    assert ours.get_thread("1").metadata == {"user": "ann"}
    assert rest_of(scene, "aiograph", ours) == rest_of(scene, "langgraph", intact)


def test_threads_are_imported_from_a_postgres_url(url):
    with TheirPostgres.from_conn_string(url) as saver:
        saver.setup()
        begin("question", "langgraph", saver)
    ours = InMemorySaver()
    assert ours.import_langgraph(url) == ["1"]
    assert rest_of("question", "aiograph", ours)[0][0] == {"log": ["in", "a", "yes to b? 0", "c"]}
    with pytest.raises(ValueError, match="no thread '2'"):
        ours.import_langgraph(url, thread_ids=[2])
