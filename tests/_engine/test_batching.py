import asyncio
import itertools
from contextlib import aclosing

import pytest
from langchain_core.messages import HumanMessage

from aiograph import Command, interrupt
from tests.support import Counted, Gate, line, other_tasks, thread


async def invert(state):
    await asyncio.sleep(0)
    return {"value": 1 / state["value"]}


def test_results_keep_their_order_and_errors_can_be_returned():
    graph, inputs = line(("n", invert)).compile(), [{"value": n} for n in (1, 0, 2)]
    one, error, half = graph.batch(inputs, return_exceptions=True)
    assert (one["value"], type(error), half["value"]) == (1, ZeroDivisionError, 0.5)
    assert sorted(index for index, _ in graph.batch_as_completed(inputs, return_exceptions=True)) == [0, 1, 2]
    assert graph.batch([]) == []
    with pytest.raises(ValueError, match="3 inputs but 1 configs"):
        graph.batch(inputs, [{}])


async def test_a_failure_names_its_item_and_cancels_the_others():
    gate = Gate()

    async def node(state):
        return await (gate(state) if state["value"] else invert(state))

    with pytest.raises(ZeroDivisionError, match="item 1 of the batch"):
        await line(("n", node)).compile().abatch([{"value": 1}, {"value": 0}])
    assert gate.cancelled
    assert not other_tasks()


@pytest.mark.parametrize("lazy", ["sync", "async"])
async def test_endless_inputs_are_read_only_as_there_is_room(lazy):
    counter = itertools.count(1)
    inputs = ({"value": n} for n in counter)

    async def async_inputs():
        for input in inputs:
            yield input

    source = inputs if lazy == "sync" else async_inputs()
    async with aclosing(
        line(("n", invert)).compile().abatch_as_completed(source, {"max_concurrency": 5})
    ) as results:
        for _ in range(100):
            index, result = await anext(results)
            assert result["value"] == 1 / (index + 1)
    assert next(counter) <= 106


def test_a_named_batch_pays_only_for_what_had_not_finished(saver):
    paid, broken = [], {2}

    def pay(state):
        paid.append(state["value"])

    def check(state):
        assert state["value"] not in broken

    graph, inputs = line(("pay", pay), ("check", check)).compile(saver), [{"value": n} for n in range(5)]
    with pytest.raises(AssertionError, match="item 2 of the batch 'job'"):
        graph.batch(inputs, name="job", max_concurrency=1)
    assert paid == [0, 1, 2, 3, 4]
    broken.clear()
    inputs[4] = {"value": 40}
    assert [result["value"] for result in graph.batch(inputs, name="job")] == [0, 1, 2, 3, 40]
    assert paid == [0, 1, 2, 3, 4, 40]


def test_a_named_batch_knows_messages_that_the_script_made_anew(saver):
    pay = Counted("pay")
    graph = line(("pay", pay)).compile(saver)
    for text, calls in (("a", 1), ("a", 1), ("b", 2)):
        graph.batch([{"value": HumanMessage(text)}], name="job")
        assert pay.calls == calls


def test_a_named_batch_follows_an_item_that_was_answered_since(saver):
    graph = line(("ask", lambda _: {"log": [interrupt("First?"), interrupt("Second?")]})).compile(saver)
    for question in ("First?", "Second?"):
        for _ in range(2):
            assert graph.batch([{}], name="job")[0]["__interrupt__"][0].value == question
        graph.invoke(Command(resume="yes"), thread(saver.list_threads()[0].thread_id))
    assert graph.batch([{}], name="job") == [{"log": ["yes", "yes"]}]


def test_a_named_batch_passes_no_breakpoint_but_follows_an_item_that_did(saver):
    graph = line("a", "b").compile(saver, interrupt_before=["b"])
    assert graph.batch([{}], name="job") == graph.batch([{}], name="job") == [{"log": ["a"]}]
    graph.invoke(None, thread(saver.list_threads()[0].thread_id))
    assert graph.batch([{}], name="job") == [{"log": ["a", "b"]}]
    with pytest.raises(TypeError, match="Leave request_key out"):
        graph.batch([{}], name="job", request_key="mine")
