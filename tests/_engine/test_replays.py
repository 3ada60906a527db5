"""A node that runs again takes its earlier path, and gets new results only where something was changed."""

import asyncio

import pytest

from aiograph import InMemorySaver, Limit
from aiograph.cache.memory import InMemoryCache
from aiograph.config import get_idempotency_key
from aiograph.errors import UnknownInterruptError
from aiograph.func import entrypoint, task
from aiograph.types import CachePolicy, Command, RetryPolicy, interrupt
from tests.support import Counted, line, side_by_side, thread

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False)


@task
def pay(amount):
    return amount, get_idempotency_key()


def amount_asker():
    return line(("amount", lambda state: {"value": interrupt("How much?")})).compile()


def rewound(after, through_task):
    """A graph whose subgraph first gave 5 and was then rewound to give 5000; its two results."""
    child = amount_asker()

    def ask(state):
        return child.invoke(state)["value"]

    def node(state):
        return {"log": [after(task(ask)(state).result() if through_task else ask(state))]}

    graph = line(("node", node)).compile(InMemorySaver())
    graph.invoke({}, thread())
    inner = graph.get_state(thread(), subgraphs=True).tasks[0].state.config
    results = []
    for amount in (5, 5000):
        result = graph.invoke(Command(resume=amount), thread())
        for question in result.get("__interrupt__", ()):
            result = graph.invoke(Command(resume={question.id: f"yes to {question.value}"}), thread())
        results += result["log"]
        graph.invoke(None, inner)
    return results


@pytest.mark.parametrize("through_task", [False, True])
@pytest.mark.parametrize(
    "after",
    [
        lambda amount: pay(amount).result(),
        lambda amount: (int(interrupt(amount).removeprefix("yes to ")), get_idempotency_key()),
        lambda amount: (
            line(("pay", lambda s: {"log": pay.__wrapped__(s["value"])}), schema=dict)
            .compile()
            .invoke({"value": amount})["log"]
        ),
    ],
    ids=["task", "question", "subgraph"],
)
def test_what_a_node_did_after_a_rewound_subgraph_is_done_anew(after, through_task):
    (first, first_key), (second, second_key) = rewound(after, through_task)
    assert (first, second) == (5, 5000) and first_key != second_key


def test_work_after_an_edited_subgraph_is_done_once():
    child, paid = line("a", "b").compile(interrupt_before=["b"]), []

    def node(state):
        child.invoke({})
        task(paid.append)("once").result()
        return {"log": [interrupt(1), interrupt(2)]}

    graph = line(("node", node)).compile(InMemorySaver())
    graph.invoke({}, thread())
    graph.update_state(graph.get_state(thread(), subgraphs=True).tasks[0].state.config, {"value": 1})
    graph.invoke(None, thread())
    graph.invoke(Command(resume="x"), thread())
    assert (graph.invoke(Command(resume="y"), thread())["log"], paid) == (["x", "y"], ["once"])


def test_an_edit_that_finishes_a_subgraphs_task_takes_its_question_away():
    inner = line(("a", lambda state: {"value": interrupt("A?")}), "b").compile()
    graph = line(("outer", line(("inner", inner)).compile())).compile(InMemorySaver())
    (question,) = graph.invoke({}, thread())["__interrupt__"]
    config = graph.get_state(thread(), subgraphs=True).tasks[0].state.tasks[0].state.config
    graph.update_state(config, {"value": "edited"}, as_node="a")
    state = graph.get_state(thread(), subgraphs=True)
    assert state.interrupts == state.tasks[0].state.interrupts == ()
    with pytest.raises(UnknownInterruptError):
        graph.invoke(Command(resume={question.id: 1}), thread())
    assert graph.invoke(None, thread()) == {"value": "edited", "log": ["b"]}


class Declined(Exception):
    def __init__(self, code):
        super().__init__("declined")
        self.code, self.connection = code, object()


@pytest.mark.parametrize("error", [KeyError("card"), Declined(402)], ids=["plain", "unstorable"])
def test_a_caught_failure_comes_again_when_the_node_resumes(error):
    paid, errors, caught = [], [error], []

    @task
    def pay(name):
        if errors:
            raise errors.pop()
        paid.append(name)
        return name

    def insist(name):
        try:
            return pay(name).result()
        except type(error) as raised:
            caught.append((str(raised), getattr(raised, "code", None)))
            return pay(name).result()

    @entrypoint(checkpointer=InMemorySaver())
    def workflow(names):
        return [*map(insist, names), interrupt("Done?")]

    workflow.invoke(["ann", "bob"], thread())
    assert workflow.invoke(Command(resume="yes"), thread()) == ["ann", "bob", "yes"]
    assert paid == ["ann", "bob"] and caught == [(str(error), getattr(error, "code", None))] * 2


@pytest.mark.parametrize("retry", [None, AT_ONCE])
async def test_a_failure_that_was_raised_again_after_cleaning_up_gets_a_new_chance(retry):
    flaky = task(Counted("flaky", failures=1).__call__)

    async def node(state):
        try:
            return await flaky(state)
        except ConnectionError:
            await pay("cleanup")
            raise

    graph = line(("node", node), retry_policy=retry).compile(InMemorySaver())
    if retry is None:
        with pytest.raises(ConnectionError):
            await graph.ainvoke({}, thread())
    assert await graph.ainvoke(None if retry is None else {}, thread()) == {"log": ["flaky"]}


@pytest.mark.parametrize("retry", [None, AT_ONCE])
async def test_a_subgraphs_breakpoint_is_not_passed_before_a_caller_has_seen_it(retry):
    guarded, flaky = Counted("pay"), Counted("flaky", failures=1)
    child = line("a", ("pay", guarded)).compile(interrupt_before=["pay"])
    stopped = asyncio.Event()

    async def run_child(state):
        try:
            return await child.ainvoke(state)
        finally:
            stopped.set()

    async def fail_later(state):
        await stopped.wait()
        return await flaky(state)

    both = side_by_side(("child", run_child), ("flaky", fail_later)).compile()
    graph = line(("both", both), retry_policy=retry).compile(InMemorySaver())
    if retry is None:
        with pytest.raises(ConnectionError):
            await graph.ainvoke({}, thread(), request_key="k")
    await graph.ainvoke({}, thread(), request_key="k")
    assert guarded.calls == 0
    await graph.ainvoke(None, thread())
    assert guarded.calls == 1


def test_a_result_that_rests_on_an_edit_in_a_subgraph_is_not_cached():
    child = line("a", "b").compile(interrupt_before=["b"])
    graph = line(("child", child), cache_policy=CachePolicy()).compile(InMemorySaver(), cache=InMemoryCache())
    graph.invoke({}, thread("ann"))
    graph.update_state(graph.get_state(thread("ann"), subgraphs=True).tasks[0].state.config, {"log": ["ann"]})
    assert "ann" in graph.invoke(None, thread("ann"))["log"]
    assert graph.invoke({}, thread("bob")) == {"log": []}


def test_a_cached_entrypoint_does_not_show_another_threads_previous():
    @entrypoint(checkpointer=InMemorySaver(), cache=InMemoryCache(), cache_policy=CachePolicy())
    def chat(text, *, previous=None):
        return [*(previous or []), text]

    chat.invoke("secret", thread("ann"))
    assert (chat.invoke("hi", thread("ann")), chat.invoke("hi", thread("bob"))) == (["secret", "hi"], ["hi"])


async def test_a_limit_that_a_node_shares_with_its_subgraph_fails_only_where_it_would_hang():
    def nested(limit):
        return line(("outer", line("inner", limit=limit).compile()), limit=limit).compile()

    assert await nested(Limit(concurrency=2)).ainvoke({}) == {"log": ["inner"]}
    with pytest.raises(RuntimeError, match="only on the inner node"):
        await nested(Limit(concurrency=1)).ainvoke({})
