import asyncio
import os
import time
from datetime import timedelta

import pytest

from aiograph.checkpoint import InMemorySaver, SqliteSaver
from aiograph.checkpoint._reads import ThreadRows
from aiograph.checkpoint.base import threads_of
from aiograph.errors import MissingNodeError
from aiograph.types import Command, interrupt
from tests.checkpoint.programs import chat, echo, history
from tests.support import Counted, Gate, line, thread


def ask(state):
    return {"log": [interrupt("?")]}


def ids(infos):
    return [info.thread_id for info in infos]


def test_listing_threads(saver):
    echo(saver).invoke({}, thread("done", metadata={"user": "ann"}))
    line(("ask", ask)).compile(checkpointer=saver, name="asks").invoke(
        {}, thread("paused", metadata={"user": "bo"})
    )
    with pytest.raises(ConnectionError):
        line(("n", Counted("n", 1))).compile(checkpointer=saver).invoke({}, thread("failed"))
    assert [(info.thread_id, info.status) for info in saver.list_threads()] == [
        (name, name) for name in ("failed", "paused", "done")
    ]
    assert ids(saver.list_threads(status=["done", "failed"], limit=1, offset=1)) == ["done"]
    assert (
        ids(saver.list_threads(metadata={"user": "bo"}))
        == ids(saver.list_threads(graph="asks"))
        == ["paused"]
    )
    assert "n failed" in saver.get_thread("failed").error and saver.get_thread("none") is None
    assert [question.value for question in saver.list_runs("paused")[0].interrupts] == ["?"]
    with pytest.raises(ValueError, match="no status 'idle'"):
        saver.list_threads(status="idle")


def test_history_is_filtered_and_read_a_page_at_a_time(saver, monkeypatch):
    graph = echo(saver)
    for n in range(60):
        graph.invoke({}, thread(metadata={"turn": n}))
    whole = [*graph.get_state_history(thread())]
    found = graph.get_state_history(thread(), filter={"source": "input"}, before=whole[2].config, limit=2)
    assert [snapshot.metadata["turn"] for snapshot in found] == [58, 57]
    decoded, real = [], ThreadRows.decode
    monkeypatch.setattr(ThreadRows, "decode", lambda *args: decoded.extend(args[1]) or real(*args))
    assert next(iter(graph.get_state_history(thread()))) == whole[0]
    assert len(whole) == 180 and 0 < len(decoded) < 60


def test_a_copy_of_a_paused_thread_goes_its_own_way(saver):
    graph = line("a", ("inner", line(("ask", ask)).compile())).compile(checkpointer=saver)
    graph.invoke({}, thread())
    saver.copy_thread("1", "2")
    assert history(graph, "2") == history(graph)
    assert [graph.invoke(Command(resume=name), thread(name))["log"][-1] for name in "21"] == ["2", "1"]
    for source, target, message in [("1", "2", "exists already"), ("3", "4", "no thread '3'")]:
        with pytest.raises(ValueError, match=message):
            saver.copy_thread(source, target)
    saver.delete_thread("1")
    assert ids(saver.list_threads()) == ["2"] and graph.invoke({}, thread())["log"] == ["a"]


def test_all_threads_are_copied_to_another_saver(saver, path):
    with SqliteSaver(f"{path}.source") as source:
        for n in range(20):
            line("a", ("ask", ask)).compile(checkpointer=source).invoke({"log": [n]}, thread(n))
        echo(saver).invoke({}, thread(3))
        assert source.copy_threads(to=saver) == [str(n) for n in range(20) if n != 3]
        assert source.copy_threads(to=saver) == []
        with pytest.raises(TypeError, match="open_saver"):
            source.copy_threads(to=path)
    graph = line("a", ("ask", ask)).compile(checkpointer=saver)
    assert graph.invoke(Command(resume="yes"), thread(19)) == {"log": [19, "a", "yes"]}
    assert graph.get_state(thread(3)).values == {"log": ["n"]}


def test_pruning_by_count_and_by_age(saver):
    chat(saver, 10)
    between = time.time()
    chat(saver, 5, start=10)
    before = history(echo(saver))
    assert saver.prune(older_than=timedelta(hours=1)) == 0
    assert saver.prune(keep_last=40, older_than=0) == 5
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: between + 100)
        assert saver.prune(older_than=100) == 25
    assert history(echo(saver)) == before[:15]
    assert saver.prune(["1"], strategy="keep_latest") == 14
    assert chat(saver, 1, start=3)["log"][:30] == before[0]["log"] == history(echo(saver))[-1]["log"]
    for wrong in ({}, {"keep_last": 0}, {"strategy": "delete"}, {"strategy": "all"}):
        with pytest.raises(ValueError):
            saver.prune(**wrong)


@pytest.mark.parametrize("own_memory", [None, True])
@pytest.mark.parametrize("edited", [False, True])
def test_pruning_keeps_a_paused_subgraph_whole(saver, own_memory, edited):
    first = Counted("first")
    inner = line(("first", first), ("ask", ask)).compile(checkpointer=own_memory)
    graph = line("a", ("inner", inner)).compile(checkpointer=saver)
    graph.invoke({}, thread())
    if edited:
        graph.update_state(thread(), {"value": 1})
    assert saver.prune(keep_last=1) > 0
    assert graph.invoke(Command(resume="yes"), thread())["log"][-2:] == ["first", "yes"] and first.calls == 1


def test_pruned_and_deleted_space_is_reused(path):
    sizes = []
    for round in range(6):
        with SqliteSaver(path) as saver:
            for n in range(20):
                echo(saver).invoke({"value": os.urandom(5000)}, thread("kept"))
                echo(saver).invoke({"value": os.urandom(5000)}, thread(f"{round}.{n % 2}"))
            saver.prune(["kept"], keep_last=2)
            saver.prune([f"{round}.0", f"{round}.1"], strategy="delete")
        sizes.append(os.path.getsize(path))
    assert sizes[-1] < 1.2 * sizes[0]


def test_rolling_back_a_resume_asks_the_question_again(saver):
    graph = line("a", ("ask", ask), "b").compile(checkpointer=saver)
    graph.invoke({}, thread())
    paused = graph.get_state(thread())
    graph.invoke(Command(resume="wrong"), thread())
    saver.rollback_run("1", saver.list_runs("1")[0].run_id)
    assert graph.get_state(thread()) == paused and saver.get_thread("1").status == "paused"
    assert graph.invoke(Command(resume="right"), thread()) == {"log": ["a", "right", "b"]}
    with pytest.raises(ValueError, match="no run 'x'"):
        saver.rollback_run("1", "x")
    for run in saver.list_runs("1"):
        saver.rollback_run("1", run.run_id)
    assert saver.list_threads() == []


async def test_a_backup_during_a_run_resumes_and_upkeep_waits_for_the_run(saver, tmp_path):
    gate = Gate()
    builder = line("a", ("gate", gate))
    run = asyncio.ensure_future(builder.compile(checkpointer=saver).ainvoke({}, thread(), durability="sync"))
    await gate.reached.wait()
    await saver.abackup(copy := tmp_path / "copy.db")
    assert await saver.aprune(keep_last=1) == 0
    deletion = asyncio.ensure_future(saver.adelete_thread("1"))
    gate.open.set()
    assert await asyncio.gather(run, deletion) == [{"log": ["a", "gate"]}, None]
    assert await saver.alist_threads() == [] and [file.name for file in tmp_path.glob("copy*")] == ["copy.db"]
    with pytest.raises(FileExistsError):
        await saver.abackup(copy)
    async with SqliteSaver(copy) as restored:
        graph = builder.compile(checkpointer=restored)
        assert await graph.ainvoke(None, thread(), on_busy="reject") == {"log": ["a", "gate"]}


def test_a_paused_thread_meets_a_new_deploy(saver):
    for name in "12":
        line("a", ("ask", ask)).compile(checkpointer=saver).invoke({}, thread(name))
    grown = line("new", "a", ("ask", ask), "z").compile(checkpointer=saver)
    assert grown.invoke(Command(resume="yes"), thread()) == {"log": ["a", "yes", "z"]}
    shrunk = line("a", "z").compile(checkpointer=saver)
    with pytest.raises(MissingNodeError, match=r"'ask'.*update_state"):
        shrunk.invoke(None, thread("2"))
    shrunk.update_state(thread("2"), None, as_node="a")
    assert shrunk.invoke(None, thread("2")) == {"log": ["a", "z"]}


async def test_a_copy_of_a_running_thread_runs_only_when_it_is_resumed(saver, tmp_path):
    gate, pay = Gate(), Counted("pay")
    builder = line(("gate", gate), ("pay", pay))
    graph = builder.compile(checkpointer=saver)
    run = asyncio.ensure_future(graph.ainvoke({}, thread()))
    await gate.reached.wait()
    await saver.acopy_thread("1", "2")
    await saver.acopy_threads(to=(elsewhere := InMemorySaver()))
    await saver.abackup(tmp_path / "backup.db")
    gate.open.set()
    await run
    assert await graph.aresume_orphans() == await builder.compile(elsewhere).aresume_orphans() == {}
    assert (await saver.aget_thread("2")).status == (await saver.alist_runs("2"))[0].status == "paused"
    assert pay.calls == 1 and await graph.ainvoke(None, thread("2")) == {"log": ["gate", "pay"]}
    async with SqliteSaver(tmp_path / "backup.db") as restored:  # An orphan that moves house stays one.
        await restored.acopy_thread("1", "3")
        await restored.acopy_threads(to=(moved := InMemorySaver()))
    assert ids(await moved.alist_threads(status="orphaned")) == ["1"]


@pytest.mark.parametrize(("keep_last", "own_memory"), [(1, None), (3, None), (4, True)])
def test_a_run_whose_starting_point_was_pruned_is_not_rolled_back(saver, keep_last, own_memory):
    graph = line(("inner", line("n").compile(checkpointer=own_memory))).compile(checkpointer=saver)
    results = [graph.invoke({"log": [n]}, thread()) for n in range(3)]
    saver.prune(keep_last=keep_last)
    with pytest.raises(ValueError, match=r"pruned.*delete_thread"):
        saver.rollback_run("1", saver.list_runs("1")[0].run_id)
    assert graph.get_state(thread()).values == results[-1]


def test_a_rollback_after_pruning_keeps_the_earlier_turns_and_their_metadata(saver):
    for metadata in ({"user": "ann"}, {"turn": 1}, {"turn": 2, "last": True}):
        echo(saver).invoke({}, thread(metadata=metadata))
    saver.prune(keep_last=4)
    saver.rollback_run("1", saver.list_runs("1")[0].run_id)
    assert history(echo(saver)) == [{"log": ["n", "n"]}]
    assert saver.get_thread("1").metadata == {"user": "ann", "turn": 1}


def test_runs_are_rolled_back_in_any_order(saver):
    chat(saver, 3)
    last, middle, first = (run.run_id for run in saver.list_runs("1"))
    saver.rollback_run("1", middle)
    snapshots = [*echo(saver).get_state_history(thread())]
    assert [each.parent_config for each in snapshots] == [*(each.config for each in snapshots[1:]), None]
    saver.rollback_run("1", first)
    saver.rollback_run("1", last)
    assert saver.list_threads() == []


async def test_a_copy_has_idempotency_keys_of_its_own_and_a_moved_thread_keeps_them(saver):
    async def key(saver, thread_id):
        log = await threads_of(saver).claim(thread_id, run_id="looks")
        await log.close(None)
        return log.idempotency_key("task")

    echo(saver).invoke({}, thread(metadata={"user": "ann"}))
    saver.copy_thread("1", "2")
    saver.copy_thread("1", "3")
    saver.copy_thread("2", "4")
    keys = [await key(saver, name) for name in "1234"]
    assert keys[0] == "task" and len({*keys}) == 4
    echo(saver).invoke({}, thread("2"))
    saver.rollback_run("2", saver.list_runs("2")[0].run_id)
    saver.copy_threads(to=(moved := InMemorySaver()))
    assert [await key(moved, name) for name in "1234"] == keys
    assert moved.get_thread("2").metadata == {"user": "ann"}


def test_a_copy_forgets_the_request_keys_and_a_moved_thread_does_not(saver):
    echo(saver).invoke({"log": ["old"]}, thread(), request_key="k")
    saver.copy_thread("1", "2")
    saver.copy_threads(to=(moved := InMemorySaver()))
    assert saver.get_thread("2").metadata == {} and saver.list_runs("2")[0].request_key is None
    assert "request_key" not in echo(saver).get_state(thread("2")).metadata
    assert echo(saver).invoke({"log": ["new"]}, thread("2"), request_key="k")["log"][2:] == ["new", "n"]
    assert echo(moved).invoke({"log": ["old"]}, thread(), request_key="k")["log"] == ["old", "n"]
