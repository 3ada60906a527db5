"""What a saver remembers of a thread never hides what another saver has done to it."""

import gc
import sqlite3
import threading
import tracemalloc
from contextlib import closing

import pytest
from langchain_core.messages import AIMessage

from aiograph.checkpoint import InMemorySaver, SqliteSaver, _recent, open_saver
from aiograph.checkpoint.sqlite._backend import SqliteRows
from aiograph.errors import ClaimLostError
from aiograph.types import Command, interrupt
from tests.checkpoint.programs import chat, echo, text
from tests.support import line, thread


def rerun(saver):
    saver.delete_thread("1")
    chat(saver, 2, start=7)


CHANGES = {
    "run": lambda saver: chat(saver, 1, start=5),
    "edit": lambda saver: echo(saver).update_state(thread(), {"log": ["edit"]}, as_node="n"),
    "rollback": lambda saver: saver.rollback_run("1", saver.list_runs("1")[0].run_id),
    "prune": lambda saver: saver.prune(keep_last=1),
    "the same number of runs on a new thread": rerun,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_run_starts_from_what_another_saver_left(where, change):
    with open_saver(where) as ours, open_saver(where) as theirs:
        chat(ours, 2)
        CHANGES[change](theirs)
        log = echo(theirs).get_state(thread()).values["log"]
        assert echo(ours).invoke({"log": ["in"]}, thread())["log"] == [*log, "in", "n"]
        assert echo(theirs).get_state(thread()).values["log"] == [*log, "in", "n"]


def test_an_answer_that_made_no_checkpoint_is_seen(where):
    def asking(saver):
        return line(("ask", lambda _: {"log": [interrupt(1), interrupt(2)]})).compile(checkpointer=saver)

    with open_saver(where) as ours, open_saver(where) as theirs:
        asking(ours).invoke({"log": [text(0)]}, thread(), interrupt_before=["ask"])
        asking(theirs).invoke(None, thread())
        asking(ours).invoke(Command(resume="a"), thread())
        assert asking(ours).invoke(Command(resume="b"), thread())["log"][1:] == ["a", "b"]


def test_the_next_turn_reads_no_checkpoint(path, monkeypatch):
    with SqliteSaver(path) as saver:
        chat(saver, 1)
        for name in ("checkpoints", "runs", "tasks", "pieces"):
            monkeypatch.setattr(SqliteRows, name, None)
        assert len(chat(saver, 2, start=1)["log"]) == 6


def test_what_is_remembered_stays_within_its_bound(path, monkeypatch):
    monkeypatch.setattr(_recent, "_CACHE_BYTES", 100_000)
    with SqliteSaver(path, synchronous="OFF") as saver:
        graph = line("n").compile(checkpointer=saver, interrupt_before=["n"])
        graph.invoke({"log": []}, thread())
        tracemalloc.start()
        for n in range(200):
            graph.invoke({"log": [text(n, 200)]}, {**thread(f"t{n}"), "metadata": {"note": text(n, 5000)}})
            graph.invoke(Command(update={}), thread(f"t{n}"), interrupt_before=["n"])
        gc.collect()
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert used < 250_000


def copy_of(path):
    """A function that puts the database back as it is now, as a restore or a lagging replica would."""
    backup = sqlite3.connect(":memory:", check_same_thread=False)
    with closing(sqlite3.connect(path)) as connection:
        connection.backup(backup)

    def restore():
        with closing(backup), closing(sqlite3.connect(path)) as connection:
            backup.backup(connection)

    return restore


@pytest.mark.parametrize("others", [0, 1, 2])
def test_a_restore_under_a_live_saver(path, others):
    with SqliteSaver(path) as ours, SqliteSaver(path) as theirs:
        chat(ours, 1)
        restore = copy_of(path)
        chat(ours, 1, start=1)
        restore()
        for n in range(others):
            chat(theirs, 1, start=10 + n)
        result = chat(ours, 1, start=1)
        assert result["log"][::2] == [{"text": text(n)} for n in (0, *range(10, 10 + others), 1)]
        assert echo(theirs).get_state(thread()).values == result


def test_a_run_whose_commits_a_restore_has_undone_writes_no_more(path):
    restores = []

    def back_up(state):
        restores.append(copy_of(path))
        return {"log": [text(1)]}

    with SqliteSaver(path) as saver:
        graph = line(("back_up", back_up), ("undo", lambda _: restores[0]()), "z").compile(checkpointer=saver)
        with pytest.raises(ClaimLostError, match="restored"):
            graph.invoke({"log": ["in"]}, thread(), durability="sync")
        assert graph.get_state(thread()).values == {"log": ["in"]}
        assert saver.get_thread("1").status == "orphaned"


def test_a_run_that_lost_its_thread_reads_no_other_under_the_same_number(path):
    def remembering(saver, first):
        inner = line(("look", lambda state: seen.append(state["log"]))).compile(checkpointer=True)
        return line(("first", first), ("inner", inner)).compile(checkpointer=saver)

    def freeze(state):
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("UPDATE aiograph_threads SET expires_at = 0")
        theirs.delete_thread("1")
        other = threading.Thread(
            target=remembering(theirs, lambda _: None).invoke, args=({"log": ["secret"]}, thread("2"))
        )
        other.start()
        other.join()
        seen.clear()

    seen = []
    with SqliteSaver(path) as ours, SqliteSaver(path) as theirs:
        remembering(ours, lambda _: None).invoke({}, thread())
        with pytest.raises(ClaimLostError):
            remembering(ours, freeze).invoke({}, thread(), durability="exit")
    assert seen == []


def memory_kept_by(work):
    tracemalloc.start()
    try:
        work()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("remove", ["delete_thread", "prune", "rollback_run"])
def test_a_removed_thread_leaves_memory(remove):
    def work():
        for n in range(10):
            echo(saver).invoke({"value": text(n, 200_000)}, thread(n))
            match remove:
                case "delete_thread":
                    saver.delete_thread(n)
                case "prune":
                    saver.prune([n], strategy="delete")
                case "rollback_run":
                    saver.rollback_run(n, saver.list_runs(n)[0].run_id)

    chat(saver := InMemorySaver(), 1, "warm")
    assert memory_kept_by(work) < 200_000


@pytest.mark.parametrize(
    "item",
    [
        lambda n: {"a": {"b": [{"c": [k, n]} for k in range(20)]}},
        lambda n: {f"key {k}": f"{n} {k}" for k in range(40)},
        lambda n: AIMessage(text(n, 300), tool_calls=[{"name": "f", "args": {"n": [n]}, "id": "c"}]),
        lambda n: [text(n, 600) + "🧵"],
    ],
)
def test_the_bound_counts_values_as_they_are_in_memory(path, monkeypatch, item):
    def work():
        for name in range(8):
            graph.invoke({"log": [*map(item, range(100))]}, thread(name))
            for _ in range(3):
                graph.invoke({}, thread(name))

    monkeypatch.setattr(_recent, "_CACHE_BYTES", 2_000_000)
    with SqliteSaver(path, synchronous="OFF") as saver:
        graph = echo(saver)
        graph.invoke({"log": [item(0)]}, thread("warm"))
        assert memory_kept_by(work) < 2_500_000
