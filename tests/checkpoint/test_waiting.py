"""Deadlines, pauses and events, on every saver."""

import asyncio
import logging
import threading
from datetime import UTC, datetime, timedelta

import pytest

from aiograph import START, atake_events, pause_for, pause_until, take_events, wait_for_event
from aiograph.checkpoint import InMemorySaver, open_saver
from aiograph.checkpoint.base import threads_of
from aiograph.checkpoint.codec import AESCipher
from aiograph.errors import UnknownInterruptError, UnstorableValueError, WaitTimeoutError
from aiograph.func import entrypoint, task
from aiograph.runtime import RunControl
from aiograph.testing import Clock, run_node
from aiograph.types import Command, RetryPolicy, Send, interrupt
from tests.support import Counted, Gate, Log, line, run_python, side_by_side, thread

DAY = timedelta(days=1)


@pytest.fixture
def clock():
    with Clock() as moved:
        yield moved


def approval(state):
    return {"log": [interrupt("ok?", timeout=DAY, default="expired")]}


def later(state):
    pause_for(3 * DAY)
    return {"log": ["later"]}


def paid(state):
    return {"log": [wait_for_event("paid")]}


def due_rows(saver, thread_id="1"):
    return threads_of(saver).backend.read_now(lambda rows: rows.due_of(thread_id))


def test_a_question_expires_with_its_default(saver, clock):
    graph = line(("ask", approval), "z").compile(saver)
    (question,) = graph.invoke({}, thread())["__interrupt__"]
    assert (question.value, question.kind) == ("ok?", "question")
    assert abs(question.deadline - clock.now() - DAY) < timedelta(minutes=5)
    clock.advance(DAY / 2)
    assert graph.resume_due() == {}
    assert graph.invoke(None, thread())["__interrupt__"] == [question]  # Asking again keeps the deadline.
    assert graph.get_state(thread()).interrupts == (question,)
    clock.advance(DAY / 2)
    assert graph.resume_due() == {"1": {"log": ["expired", "z"]}}
    assert graph.resume_due() == {}


def test_an_answer_and_the_deadline_never_both_win(saver, clock):
    graph = line(("ask", approval)).compile(saver)
    for name in ("early", "late"):
        graph.invoke({}, thread(name))
    assert graph.invoke(Command(resume="yes"), thread("early")) == {"log": ["yes"]}
    clock.advance(DAY)
    with pytest.raises(UnknownInterruptError, match="after its deadline") as refused:
        graph.invoke(Command(resume="yes"), thread("late"))
    assert refused.value.reason == "expired"
    assert graph.resume_due() == {"late": {"log": ["expired"]}}
    assert graph.get_state(thread("early")).values == {"log": ["yes"]}
    assert [row.at for name in ("early", "late") for row in due_rows(saver, name)] == [None, None]


def test_without_a_default_the_deadline_raises_once(saver, clock):
    asked = []

    def ask(state):
        asked.append(1)
        interrupt("ok?", timeout=5)

    graph = line(("ask", ask), retry_policy=RetryPolicy(initial_interval=0)).compile(saver)
    graph.invoke({}, thread())
    clock.advance(5)
    assert isinstance(graph.resume_due()["1"], WaitTimeoutError)
    assert (graph.resume_due(), len(asked), saver.get_thread("1").status) == ({}, 2, "failed")


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_pauses_in_a_row(saver, clock, durability):
    until = clock.now() + 2 * DAY

    def wait(state):
        pause_for(0)
        pause_for(DAY)
        pause_until(until)
        return {"log": [interrupt("ok?")]}

    graph = line(("wait", wait)).compile(saver)
    graph.invoke({}, thread(), durability=durability)
    with pytest.raises(UnknownInterruptError, match="waits for a time"):
        graph.invoke(Command(resume="yes"), thread())
    clock.advance(DAY)
    assert [*graph.resume_due()] == ["1"]
    assert [wait.deadline for wait in graph.get_state(thread()).interrupts] == [until]
    clock.advance(DAY)
    assert [*graph.resume_due()] == ["1"]
    assert graph.invoke(Command(resume="yes"), thread()) == {"log": ["yes"]}


def test_new_input_drops_a_pause_and_its_id_ends_it_early(saver, clock):
    graph = line(("later", later)).compile(saver)
    graph.invoke({}, thread())
    clock.advance(2 * DAY)
    (pause,) = graph.invoke({}, thread())["__interrupt__"]
    clock.advance(2 * DAY)
    assert graph.resume_due() == {}
    assert graph.invoke(Command(resume={pause.id: None}), thread()) == {"log": ["later"]}


def test_an_event_wakes_its_thread_and_a_repeated_key_counts_once(saver):
    graph = line(("a", paid), ("b", paid)).compile(saver)
    (wait,) = graph.invoke({}, thread())["__interrupt__"]
    assert (wait.kind, wait.value, wait.deadline) == ("event", "paid", None)
    assert graph.send_event(thread(), "other", 0, key="k")
    assert graph.resume_due() == {}
    assert [graph.send_event(thread(), "paid", n, key="k") for n in (1, 2)] == [True, False]
    assert graph.resume_due() == {"1": {"log": [1]}}
    assert not graph.send_event(thread(), "paid", 3, key="k")
    assert graph.resume_due() == {}
    graph.send_event(thread(), "paid", {"n": 4})
    assert graph.resume_due() == {"1": {"log": [1, {"n": 4}]}}


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_early_events_are_taken_in_order_in_the_same_call(saver, durability):
    inner = line(("a", paid), ("b", paid)).compile()
    graph = line(("first", paid), ("inner", lambda state: inner.invoke({})), "z").compile(saver)
    for n in range(4):
        graph.send_event(thread(), "paid", n)
    assert (graph.resume_due(), saver.list_threads()) == ({}, [])
    assert graph.invoke({}, thread(), durability=durability) == {"log": [0, 1, 2, "z"]}
    assert graph.get_state(thread()).values == {"log": [0, 1, 2, "z"]}
    assert graph.invoke({}, thread())["log"][4:] == [3]


def test_a_stream_shows_no_pause_for_an_early_event(saver):
    graph = side_by_side("a", ("paid", paid), ("ask", lambda state: interrupt("ok?"))).compile(saver)
    graph.send_event(thread(), "paid", 1)
    chunks = [*graph.stream({}, thread())]
    assert sorted(name for chunk in chunks for name in chunk) == ["__interrupt__", "a", "paid"]
    chunks = [*graph.stream({}, thread("2"))]
    assert sorted(q.value for chunk in chunks for q in chunk.get("__interrupt__", ())) == ["ok?", "paid"]


def test_a_change_in_place_before_an_early_event_is_made_once(saver):
    def change(state):
        state["value"].append("x")
        return {"value": state["value"], "log": [wait_for_event("paid")]}

    graph = line(("change", change)).compile(saver)
    graph.send_event(thread(), "paid", 1)
    assert graph.invoke({"value": []}, thread()) == {"log": [1], "value": ["x"]}


async def test_an_event_sent_while_the_thread_runs_is_kept(saver):
    gate = Gate()
    graph = side_by_side(("gate", gate), ("paid", paid)).compile(saver)
    run = asyncio.create_task(graph.ainvoke({}, thread()))
    await gate.reached.wait()
    await graph.asend_event(thread(), "paid", 1)
    assert await graph.aresume_due() == {}
    gate.open.set()
    assert (await run, gate.calls) == ({"log": ["gate", 1]}, 1)


def test_an_event_counts_if_it_was_sent_by_the_deadline(saver, clock):
    wait = line(("wait", lambda state: {"log": [wait_for_event("paid", timeout=DAY, default=None)]}))
    graph = wait.compile(saver)
    for name in ("early", "late"):
        graph.invoke({}, thread(name))
    graph.send_event(thread("early"), "paid", 1)
    clock.advance(2 * DAY)
    graph.send_event(thread("late"), "paid", 2)
    assert graph.resume_due() == {"early": {"log": [1]}, "late": {"log": [None]}}
    assert graph.invoke({}, thread("late")) == {"log": [None, 2]}


def test_each_of_many_tasks_gets_one_event(saver):
    builder = line("a").add_node("paid", paid)
    graph = builder.add_conditional_edges("a", lambda _: [Send("paid", {})] * 3).compile(saver)
    graph.invoke({}, thread())
    for n in range(3):
        graph.send_event(thread(), "paid", n)
        assert graph.resume_due() == {"1": {"log": ["a", *range(n + 1)]}}


@pytest.mark.parametrize("nested", [False, True])
def test_taken_events_come_again_on_a_retry_and_on_a_resume(saver, nested):
    seen = []

    async def steer(state):
        seen.append([await atake_events("steer"), take_events("other")])
        seen[-1][0].append("changed")
        await graph.asend_event(thread(), "other", len(seen))
        if len(seen) == 1:
            raise ConnectionError
        interrupt("ok?")

    builder = line(("steer", steer), retry_policy=RetryPolicy(initial_interval=0))
    builder = line(("outer", builder.compile())) if nested else builder
    builder.add_node("end", lambda state: {"log": take_events("other") + take_events("steer")})
    graph = builder.add_edge("outer" if nested else "steer", "end").compile(saver)
    for text in "ab":
        graph.send_event(thread(), "steer", text)
    graph.invoke({}, thread())
    assert graph.invoke(Command(resume="yes"), thread()) == {"log": [1, 2, 3]}
    assert seen == [[["a", "b", "changed"], []]] * 3


def steered(state):
    return {"log": take_events("paid")}


def taking(take, depth, then):
    """A node that takes an event and never finishes. In a subgraph, an earlier node has taken it."""
    if not depth:
        return lambda state: then(take(state))
    inner = line(("take", take), ("then", then)).compile()
    return inner if depth == 1 else line(("deeper", inner)).compile()


def fails(state):
    raise LookupError


TAKERS = pytest.mark.parametrize(("take", "depth"), [(t, n) for t in (paid, steered) for n in range(3)])


@TAKERS
@pytest.mark.parametrize("by", ["input", "input that is rolled back", "edit"])
def test_the_events_of_a_node_that_is_replaced_can_be_taken_again(saver, take, depth, by):
    first = taking(take, depth, lambda _: interrupt("ok?"))
    builder = line(("first", first)).add_node("kept", lambda _: {"value": take_events("other")})
    builder.add_edge(START, "kept").add_node("turn", lambda _: None).add_node("second", steered)
    builder.add_edge("turn", "second")
    before = builder.compile(saver)
    after = line(("turn", lambda _: None), ("second", steered)).compile(saver)
    for name, value in (("paid", 1), ("other", 0)):
        before.send_event(thread(), name, value, key="k")
    before.invoke({}, thread())
    before.send_event(thread(), "paid", 2)
    if by == "edit":
        before.update_state(thread(), None, as_node="turn")
        assert before.invoke(None, thread())["log"] == [1, 2]
    else:
        assert after.invoke({}, thread())["log"] == [1, 2]
    if by == "input that is rolled back":
        saver.rollback_run("1", saver.list_runs("1")[0].run_id)
        untaken = [row.kind for row in due_rows(saver) if row.kind.startswith("event")]
        assert (untaken, len(before.get_state(thread()).interrupts)) == (["event:paid"], 1)
    assert after.invoke({}, thread())["log"] == [1, 2]
    assert not [row for row in due_rows(saver) if row.kind.startswith("event")]
    assert not before.send_event(thread(), "paid", 1, key="k")


@TAKERS
@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("taker", ["handler", "next turn"])
def test_the_events_of_a_node_that_failed_go_back_before_its_handler(saver, take, depth, taker, durability):
    def handler(state):
        got = paid(state) if taker == "handler" else None
        interrupt("ok?")
        return got

    graph = line(("first", taking(take, depth, fails)), error_handler=handler)
    graph = (line(("outer", graph.compile())) if depth == 2 else graph).compile(saver)
    graph.send_event(thread(), "paid", 1)
    graph.invoke({}, thread(), durability=durability)
    assert graph.invoke(Command(resume="yes"), thread(), durability=durability)["log"] == [1] * (
        taker == "handler"
    )
    assert line(("next", steered)).compile(saver).invoke({}, thread())["log"] == [1]


@pytest.mark.parametrize("take", [paid, steered])
def test_an_event_stays_taken_if_its_effect_is_kept(saver, take):
    remembering = line(("take", take), ("ask", lambda _: interrupt("ok?"))).compile(checkpointer=True)
    graph, later_turn = line(("child", remembering)).compile(saver), line(("next", steered)).compile(saver)
    graph.send_event(thread(), "paid", 1)
    graph.invoke({}, thread())
    assert later_turn.invoke({}, thread())["log"] == []

    graph = line(("first", taking(take, 0, lambda _: interrupt("ok?")))).compile(saver)
    graph.send_event(thread(), "paid", 2)
    graph.invoke({}, thread())
    graph.update_state(thread(), {"log": ["by hand"]}, as_node="first")
    assert later_turn.invoke({}, thread())["log"] == ["by hand"]


def test_an_input_that_is_refused_gives_no_event_back(saver):
    graph = line(("first", lambda state: {"log": [*steered(state)["log"], interrupt("ok?")]})).compile(saver)
    graph.send_event(thread(), "paid", 1)
    graph.invoke({}, thread())
    with pytest.raises(TypeError):
        graph.invoke({"log": 5}, thread())
    assert not [row for row in due_rows(saver) if row.kind.startswith("event")]
    assert graph.invoke(Command(resume="yes"), thread())["log"] == [1, "yes"]


def test_waits_in_the_functional_api_and_in_racing_code(saver, clock):
    calls = []

    @task
    async def once():
        calls.append(1)

    async def nap(days):
        pause_for(days * DAY)
        return days

    @entrypoint(checkpointer=saver)
    async def flow(_):
        await once()
        return [await task(nap)(1), *await asyncio.gather(nap(3), nap(2))]

    flow.invoke(0, thread())
    results = []
    for _ in range(4):
        clock.advance(DAY)
        results += flow.resume_due().values()
    assert (results[-1], calls) == ([1, 3, 2], [1])


def test_a_deadline_passes_no_breakpoint_and_leaves_other_questions_alone(saver, clock):
    asked = []

    def ask(state):
        asked.append(1)
        return {"log": [interrupt("name?")]}

    inner = line("x", "y").compile(interrupt_before=["y"])
    graph = side_by_side(("later", later), ("ask", ask), ("inner", inner)).compile(saver)
    graph.invoke({}, thread())
    clock.advance(3 * DAY)
    assert (graph.resume_due(), asked) == ({"1": {"log": ["later"]}}, [1])
    assert graph.invoke(Command(resume="ann"), thread()) == {"log": ["later", "ann"]}
    assert graph.invoke(None, thread()) == {"log": ["later", "ann", "x", "y"]}


def test_a_failed_thread_is_left_to_its_owner(saver, clock):
    graph = side_by_side(("later", later), ("flaky", Counted("flaky", 1))).compile(saver)
    with pytest.raises(ConnectionError):
        graph.invoke({}, thread())
    clock.advance(3 * DAY)
    assert graph.resume_due() == {}
    graph.invoke(None, thread())
    clock.advance(3 * DAY)
    graph.resume_due()
    assert graph.get_state(thread()).values == {"log": ["later", "flaky"]}


def test_only_threads_of_the_graphs_name_are_continued(saver, clock):
    ours, theirs = (line(("a", paid), ("later", later)).compile(saver, name=name) for name in "ab")
    ours.invoke({}, thread())
    theirs.send_event(thread(), "paid", 1)
    assert (theirs.resume_due(), ours.resume_due()) == ({}, {"1": {"log": [1]}})
    clock.advance(3 * DAY)
    assert (theirs.resume_due(), ours.resume_due()) == ({}, {"1": {"log": [1, "later"]}})


async def test_a_woken_run_that_is_cancelled_is_finished_later(saver, clock):
    gate = Gate()
    graph = line(("later", later), ("gate", gate)).compile(saver)
    await graph.ainvoke({}, thread())
    clock.advance(3 * DAY)
    for _ in range(2):
        waker = asyncio.create_task(graph.akeep_resuming(every=0.01))
        await gate.reached.wait()
        gate.reached.clear()
        waker.cancel()
        await asyncio.gather(waker, return_exceptions=True)
    gate.open.set()
    assert await graph.aresume_due() == {"1": {"log": ["later", "gate"]}}


async def test_the_loop_is_held_up_by_no_slow_or_failing_thread(saver, caplog):
    gate, control = Gate(), RunControl()

    async def work(state):
        if (how := wait_for_event("go")) == "slow":
            return await gate(state)
        assert how == "quick"
        gate.open.set()
        control.request_drain()

    graph = line(("work", work)).compile(saver)
    for name in ("bad", "slow", "quick"):
        await graph.ainvoke({}, thread(name))
    waker = asyncio.create_task(graph.akeep_resuming(every=0.01, control=control))
    for name in ("bad", "slow"):
        await graph.asend_event(thread(name), "go", name)
    await gate.reached.wait()
    await graph.asend_event(thread("quick"), "go", "quick")
    await waker
    statuses = {info.thread_id: info.status for info in await saver.alist_threads()}
    assert statuses == {"bad": "failed", "slow": "done", "quick": "done"}
    assert [record.args for record in caplog.records if record.levelno == logging.ERROR] == [("bad",)]


def test_the_sync_loop_gives_each_thread_its_context(saver):
    control = RunControl()

    def work(state, runtime):
        wait_for_event("go")
        control.request_drain()
        return {"log": [runtime.context]}

    graph = line(("work", work)).compile(saver)
    graph.invoke({}, thread())
    options = {"every": 0.01, "control": control, "context_for": "for {}".format}
    (waker := threading.Thread(target=graph.keep_resuming, kwargs=options)).start()
    graph.send_event(thread(), "go")
    waker.join()
    assert graph.get_state(thread()).values == {"log": ["for 1"]}


async def test_of_many_savers_one_continues_each_thread(where, clock):
    after, savers = Counted("after"), [open_saver(where) for _ in range(3)]
    graphs = [line(("later", later), ("after", after)).compile(saver) for saver in savers]
    await graphs[0].abatch([{}] * 20, [thread(str(n)) for n in range(20)])
    clock.advance(3 * DAY)
    results = await asyncio.gather(*(graph.aresume_due() for graph in graphs * 2))
    assert (sorted(int(id) for each in results for id in each), after.calls) == ([*range(20)], 20)
    for saver in savers:
        await saver.aclose()


def test_a_woken_run_whose_process_dies_is_finished_by_another(path):
    program = """
        import os, sys
        from tests.checkpoint.test_waiting import *

        def send(state):
            if sys.argv[2] == "die":
                os._exit(0)

        graph = line(("paid", paid), ("send", send)).compile(open_saver(sys.argv[1]))
        if sys.argv[2] == "die":
            graph.invoke({}, thread())
            graph.send_event(thread(), "paid", 1)
        print(graph.resume_due(), graph.resume_due())
    """
    assert run_python(program, path, "die") + run_python(program, path, "live") == "{'1': {'log': [1]}} {}\n"


def test_an_edit_keeps_a_wait_and_a_rewind_begins_it_anew(saver, clock):
    graph = line(("later", later)).compile(saver)
    graph.invoke({}, thread())
    before = graph.get_state(thread()).config
    graph.update_state(thread(), {"log": ["edit"]})
    clock.advance(3 * DAY)
    assert graph.resume_due() == {"1": {"log": ["edit", "later"]}}
    graph.invoke(None, before)
    assert graph.resume_due() == {}
    clock.advance(3 * DAY)
    assert graph.resume_due() == {"1": {"log": ["later"]}}


def test_copies_and_backups_keep_timers_events_and_keys(saver, clock, tmp_path):
    def graph(on):
        return line(("later", later), ("paid", paid)).compile(on)

    graph(saver).invoke({}, thread())
    for name in ("1", "unborn"):
        graph(saver).send_event(thread(name), "paid", name, key="k")
    saver.copy_thread("1", "copy")
    saver.backup(tmp_path / "backup.db")
    other = open_saver(str(tmp_path / "other.db"), cipher=AESCipher(b"k" * 32))
    saver.copy_threads(to=other)
    with other, open_saver(str(tmp_path / "backup.db")) as backup:
        for each in map(graph, (saver, other, backup)):
            each.invoke({}, thread("unborn"))
            assert not each.send_event(thread("copy"), "paid", key="k")
            clock.advance(3 * DAY)
            logs = {id: state["log"][1] for id, state in each.resume_due().items()}
            assert logs == {"1": "1", "copy": "1", "unborn": "unborn"}


def test_a_rollback_gives_events_back_and_a_delete_removes_them(saver):
    graph = line(("paid", paid)).compile(saver)
    graph.invoke({}, thread())
    for key in (None, "k"):
        graph.send_event(thread(), "paid", key, key=key)
    graph.resume_due()
    saver.rollback_run("1", saver.list_runs("1")[0].run_id)
    assert graph.resume_due() == {"1": {"log": [None]}}
    assert graph.invoke({}, thread()) == {"log": [None, "k"]}
    saver.prune(keep_last=1)
    assert sorted(row.kind for row in due_rows(saver)) == ["taken", "wake:LangGraph", "wake:LangGraph"]
    graph.send_event(thread("unborn"), "paid")
    for name in ("1", "unborn"):
        saver.delete_thread(name)
        assert due_rows(saver, name) == []


def test_due_threads_are_found_through_an_index(path):
    with open_saver(path) as saver, threads_of(saver).backend.read() as rows:
        read, plans = rows.sql.all, []
        rows.sql.all = lambda text, *values: plans.extend(read(f"EXPLAIN QUERY PLAN {text}", *values)) or []
        rows.due(["wake:a"], 0.0), rows.due_of("1", "event:paid", 1)
        del rows.sql.all
    assert [plan[3].split(" (")[0] for plan in plans] == [
        f"SEARCH aiograph_due USING INDEX aiograph_due_by_{name}" for name in ("time", "thread")
    ]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: pause_for("3 days"), TypeError, "seconds or a timedelta"),
        (lambda: pause_for(float("inf")), ValueError, "years 1 and 9999"),
        (lambda: pause_for(float("nan")), ValueError, "years 1 and 9999"),
        (lambda: pause_until(datetime(2030, 1, 1)), ValueError, "no time zone"),
        (lambda: pause_until(5), TypeError, "use pause_for"),
        (lambda: interrupt("ok?", default=1), TypeError, "Give timeout= too"),
        (lambda: wait_for_event(""), ValueError, "1 to 255 printable"),
        (lambda: pause_until(datetime(9000, 1, 1, tzinfo=UTC)), RuntimeError, "has to be stored"),
    ],
)
def test_a_wait_that_cannot_work_is_refused(call, error, text):
    with pytest.raises(error, match=text):
        line(("a", lambda state: call())).compile().invoke({})


def test_an_event_that_cannot_be_sent_is_refused():
    with pytest.raises(ValueError, match="No checkpointer"):
        line("a").compile().send_event(thread(), "paid")
    graph = line("a", schema=Log).compile(InMemorySaver())
    with pytest.raises(UnstorableValueError, match="event's value"):
        graph.send_event(thread(), "paid", threading.Lock())
    with pytest.raises(TypeError, match="Did you mean 'context'"):
        graph.resume_due(contxt=1)


def test_a_trial_answers_waits_as_it_does_questions():
    graph = line(("paid", paid)).compile()
    assert run_node(graph, "paid", {}).unanswered == ["paid"]
    assert run_node(graph, "paid", {}, answers=[5]).state == {"log": [5]}


@pytest.mark.parametrize("early", [False, True])
async def test_waits_under_overlap(saver, early):
    class State(Log, total=False):
        first: str
        hints: list

    began, after = asyncio.Event(), Counted("after")

    async def slow(state):
        await began.wait()
        await graph.asend_event(thread(), "steer", "late")
        return {"value": wait_for_event("paid")}

    async def steer(state):
        began.set()
        return {"hints": await atake_events("steer")}

    builder = line(("slow", slow), schema=State, reads=[], writes=["value"])
    builder.add_node("quick", lambda state: {"first": "x"}, reads=[], writes=["first"]).add_edge(
        "__start__", "quick"
    )
    builder.add_node(steer, reads=["first"], writes=["hints"]).add_edge("quick", "steer")
    builder.add_node("after", after, reads=["first"], writes=["log"]).add_edge("quick", "after")
    graph = builder.compile(saver, overlap=True)
    for name in ("steer", "paid")[: 1 + early]:
        await graph.asend_event(thread(), name, "soon")
    result = await graph.ainvoke({}, thread())
    if not early:
        await graph.asend_event(thread(), "paid", "soon")
        result = (await graph.aresume_due())["1"]
    assert result == {"log": ["after"], "value": "soon", "first": "x", "hints": ["soon", "late", "late"]}
    assert after.calls == 1


def test_an_event_wakes_a_thread_whichever_graph_sent_it(saver):
    graph = line(("paid", paid)).compile(saver, name="orders")
    graph.invoke({}, thread())
    line("a").compile(saver, name="payments").send_event(thread(), "paid", 5)
    assert graph.resume_due() == {"1": {"log": [5]}}


def test_a_thread_waits_again_once_the_run_of_another_graph_is_rolled_back(saver, clock):
    graph = line(("later", later)).compile(saver, name="orders")
    graph.invoke({}, thread())
    line(("ask", approval)).compile(saver, name="other").invoke({}, {**thread(), "run_id": "mistake"})
    saver.rollback_run("1", "mistake")
    clock.advance(3 * DAY)
    assert graph.resume_due() == {"1": {"log": ["later"]}}
