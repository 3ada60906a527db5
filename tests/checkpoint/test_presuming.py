"""New input on a remembered thread claims it in the input's own commit. A wrong guess never shows."""

import asyncio
import threading
from contextlib import contextmanager
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage

from aiograph.checkpoint import BaseCheckpointSaver, SqliteSaver, open_saver
from aiograph.checkpoint.backend import UnavailableError
from aiograph.checkpoint.sqlite._backend import SqliteBackend
from aiograph.errors import ClaimLostError, ThreadBusyError, UnstorableValueError
from aiograph.graph import MessagesState
from tests.checkpoint.programs import echo, history, text
from tests.support import Gate, line, quiet, thread

FIRST = text(0)  # A thread with no long value is not remembered.


class Disk(SqliteBackend):
    """Counts its commits. `before` and `after` are called once each, around the next one."""

    def __init__(self, path):
        super().__init__(path)
        self.commits, self.before, self.after, self.tries = 0, [], [], 1

    @contextmanager
    def write(self, durable):
        while self.before:
            self.before.pop()()
        with super().write(durable) as rows:
            yield rows
        self.commits += 1
        while self.after:
            self.after.pop()()

    def attempt(self, job):
        for _ in range(self.tries - 1):
            try:
                return job()
            except UnavailableError:
                continue
        return job()


@pytest.fixture
def disk(path):
    return Disk(path)


@pytest.fixture
def ours(disk):
    with BaseCheckpointSaver(disk) as saver:
        echo(saver).invoke({"log": [FIRST]}, thread())
        disk.commits = 0
        yield saver


@pytest.fixture
def theirs(path):
    with SqliteSaver(path) as saver:
        yield saver


def log_of(saver):
    return echo(saver).get_state(thread()).values["log"][2:]


def break_off():
    raise UnavailableError("The connection broke.")


@pytest.mark.parametrize("mode", [None, "values", "updates", "messages"])
async def test_a_turn_waits_for_two_commits(disk, ours, mode):
    def reply(state):
        seen.append(disk.commits)

    seen, graph = [], line(("reply", reply)).compile(checkpointer=ours)
    if mode is None:
        graph.invoke({"log": ["in"]}, thread())
    else:
        await graph.ainvoke({"log": ["in"]}, thread(), stream_mode=mode)
    assert (seen, disk.commits) == ([1], 2)


@pytest.mark.parametrize("mode", ["values", "updates", "checkpoints", "tasks", "debug"])
@pytest.mark.parametrize("is_stale", [False, True])
async def test_a_call_shows_and_stores_the_same_as_on_a_new_saver(where, mode, is_stale):
    def without_ids(chunk):
        chunk = chunk.get("payload", chunk)
        return {key: chunk[key] for key in chunk.keys() & {"log", "n", "values", "next", "input", "result"}}

    seen = []
    with open_saver(where) as warm, open_saver(where) as other, open_saver(where) as new:
        for name, saver in (("1", warm), ("2", new)):
            await echo(warm).ainvoke({"log": [FIRST]}, thread(name))
            if is_stale:
                await echo(other).ainvoke({"log": ["theirs"]}, thread(name))
            chunks = await echo(saver).ainvoke({"log": ["in"]}, thread(name), stream_mode=[mode])
            runs = [run.status for run in other.list_runs(name)]
            seen.append(([without_ids(chunk) for _, chunk in chunks], history(echo(other), name), runs))
    assert seen[0] == seen[1] and seen[0][0]


def test_input_is_judged_by_the_stored_state_and_not_by_the_remembered_one(path, theirs):
    def graph(saver):
        return line(("n", lambda _: None), schema=MessagesState).compile(checkpointer=saver)

    with SqliteSaver(path) as ours:
        graph(ours).invoke({"messages": [HumanMessage(FIRST, id="old")]}, thread())
        graph(theirs).invoke({"messages": [HumanMessage("Hi", id="new")]}, thread())
        assert len(graph(ours).invoke({"messages": [RemoveMessage("new")]}, thread())["messages"]) == 1
        graph(ours).invoke({}, thread())
        graph(theirs).invoke({"messages": [RemoveMessage("old")]}, thread())
        with pytest.raises(ValueError, match="doesn't exist"):
            graph(ours).invoke({"messages": [RemoveMessage("old")]}, thread())


def test_a_reducer_that_changes_the_input_sees_only_the_stored_state(path, theirs):
    def running_total(old, new):
        new[0].additional_kwargs["total"] += old[-1].additional_kwargs["total"] if old else 0
        return old + new

    class State(TypedDict):
        log: Annotated[list, running_total]

    def add(saver, amount):
        graph = line(("n", lambda _: None), schema=State).compile(checkpointer=saver)
        state = graph.invoke({"log": [HumanMessage(FIRST, additional_kwargs={"total": amount})]}, thread())
        return state["log"][-1].additional_kwargs["total"]

    with SqliteSaver(path) as ours:
        assert [add(ours, 100), add(theirs, 10), add(ours, 1)] == [100, 110, 111]


def test_refused_input_leaves_no_trace(ours):
    with pytest.raises(UnstorableValueError, match="input"):
        echo(ours).invoke({"log": [object()]}, thread())
    assert [run.status for run in ours.list_runs("1")] == ["done"]
    assert echo(ours).invoke({"log": ["in"]}, thread())["log"][2:] == ["in", "n"]


async def test_a_thread_that_another_process_holds_is_busy(ours, theirs):
    gate = Gate()
    running = asyncio.create_task(line(("gate", gate)).compile(checkpointer=theirs).ainvoke({}, thread()))
    await gate.reached.wait()
    with pytest.raises(ThreadBusyError):
        await echo(ours).ainvoke({"log": ["refused"]}, thread(), on_busy="reject")
    gate.open.set()
    await running
    assert (await echo(ours).ainvoke({"log": ["in"]}, thread()))["log"][2:] == ["gate", "in", "n"]


async def test_a_wrong_guess_keeps_its_turn(ours, theirs):
    echo(theirs).invoke({"log": ["theirs"]}, thread())
    await asyncio.gather(*(echo(ours).ainvoke({"log": [n]}, thread()) for n in range(3)))
    assert log_of(theirs)[::2] == ["theirs", 0, 1, 2]


def test_a_thread_that_moves_between_processes_is_not_guessed_at(disk, ours, theirs):
    for _ in range(3):
        echo(theirs).invoke({}, thread())
        disk.commits = 0
        echo(ours).invoke({}, thread())
    assert disk.commits == 4  # The claim takes two transactions, since the first finds the thread changed.


@pytest.mark.parametrize("is_stale", [False, True])
async def test_a_call_that_is_cancelled_during_its_first_commit(disk, ours, theirs, is_stale):
    if is_stale:
        echo(theirs).invoke({}, thread())
    before, reached, go_on = log_of(theirs), threading.Event(), threading.Event()
    disk.before.append(lambda: (reached.set(), go_on.wait(20)))
    call = asyncio.create_task(echo(ours).ainvoke({"log": ["in"]}, thread()))
    await asyncio.to_thread(reached.wait)
    call.cancel()
    await quiet()
    go_on.set()
    with pytest.raises(asyncio.CancelledError):
        await call
    expected = (before, "done") if is_stale else (["in"], "failed")
    assert (log_of(theirs), theirs.get_thread("1").status) == expected
    echo(theirs).invoke({}, thread(), on_busy="reject")


def test_a_lost_reply_applies_the_input_once(disk, ours):
    disk.tries, disk.after = 2, [break_off]
    assert echo(ours).invoke({"log": ["in"]}, thread())["log"][2:] == ["in", "n"] == log_of(ours)


def test_a_lost_reply_and_a_takeover_apply_the_input_once(disk, ours, theirs):
    def take_over():
        with disk.database.transaction(True) as sql:
            sql.run("UPDATE aiograph_threads SET expires_at = 0")
        echo(theirs).invoke(None, thread())
        break_off()

    disk.tries, disk.after = 2, [take_over]
    with pytest.raises(ClaimLostError):
        echo(ours).invoke({"log": ["in"]}, thread())
    assert log_of(theirs) == ["in", "n"]


def test_a_commit_that_fails_gives_the_thread_back(disk, ours, theirs):
    disk.after = [break_off]
    with pytest.raises(UnavailableError):
        echo(ours).invoke({"log": ["in"]}, thread())
    assert theirs.get_thread("1").status == "failed"
    assert echo(theirs).invoke(None, thread(), on_busy="reject")["log"][2:] == ["in", "n"]
