"""How a program learns what went wrong."""

import logging

import pytest

from aiograph import START, InMemorySaver, Limit, RetryPolicy, Send, SqliteSaver, StateGraph, interrupt
from tests.support import Counted, Log, line, quiet, run_python, says, side_by_side, thread


def records(caplog):
    return [(r.levelname, r.thread_id, r.node) for r in caplog.records if r.name == "aiograph"]


def test_retries_and_handled_failures_are_logged(caplog):
    caplog.set_level(logging.INFO, "aiograph")
    retry = RetryPolicy(initial_interval=0, max_attempts=2)
    builder = line(("a", Counted("a", failures=5)), retry_policy=retry, error_handler=says("handled"))
    graph = builder.compile(InMemorySaver())
    graph.invoke({}, thread("100%s"))
    assert records(caplog) == [("INFO", "100%s", "a"), ("INFO", "100%s", "a")]
    id = [*graph.get_state_history(thread("100%s"))][1].tasks[0].id
    assert [record.task_id for record in caplog.records] == [id, id]
    assert f"thread '100%s', task {id}) failed in attempt 1 with ConnectionError('a failed')" in caplog.text


async def test_a_wait_for_a_limit_is_logged(caplog):
    caplog.set_level(logging.DEBUG, "aiograph")

    async def work(state):
        await quiet()

    await side_by_side(("a", work), ("b", work), limit=Limit(1, name="gpu")).compile().ainvoke({})
    assert [record[1:] for record in records(caplog)] == [(None, "b")]
    assert "for Limit(name='gpu', concurrency=1)" in caplog.text


def test_an_error_in_a_send_says_which():
    builder = StateGraph(Log).add_node("each", lambda arg: {"log": [1 / arg["n"]]})
    builder.add_conditional_edges(
        START, lambda _: [Send("each", {"n": n, "t": "x" * 999}) for n in (2, 1, 0)]
    )
    with pytest.raises(ZeroDivisionError) as raised:
        builder.compile().invoke({})
    note = raised.value.__notes__[-1]
    assert note.startswith("In Send 2 of that step, whose arg is {'n': 0, 't': 'xxx") and len(note) < 200


@pytest.mark.parametrize(("in_subgraph", "timeout"), [(False, None), (True, None), (False, 60)])
def test_a_node_that_swallows_its_question_is_told(in_subgraph, timeout):
    inner = line(("ask", interrupt)).compile()

    def careless(state):
        try:
            inner.invoke({}) if in_subgraph else interrupt("sure?", timeout=timeout)
        except Exception:
            return {"log": ["went on"]}

    with pytest.warns(RuntimeWarning, match="'careless' caught the GraphInterrupt"):
        assert line(("careless", careless)).compile(InMemorySaver()).invoke({}, thread())["log"] == [
            "went on"
        ]


DIES = """
import os, sys
from aiograph import SqliteSaver
from tests.support import line, thread

graph = line("a", ("b", lambda _: os._exit(0))).compile(SqliteSaver(sys.argv[1]))
graph.invoke({}, thread(), durability="sync")
"""


def test_a_takeover_is_logged(caplog, tmp_path):
    caplog.set_level(logging.INFO, "aiograph")
    run_python(DIES, tmp_path / "t.db")
    with SqliteSaver(tmp_path / "t.db") as saver:
        line("a", "b").compile(saver).invoke(None, thread())
    assert records(caplog) == [("INFO", "1", "b")]
    assert "Took over thread '1'" in caplog.text
