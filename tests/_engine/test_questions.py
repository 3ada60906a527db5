import asyncio

import pytest
from pydantic import BaseModel, ValidationError

from aiograph.config import get_idempotency_key
from aiograph.errors import NodeInterrupt, UnfinishedThreadError, UnknownInterruptError, is_invalid_resume
from aiograph.func import task
from aiograph.graph import END
from aiograph.types import Command, RetryPolicy, interrupt
from tests.support import Counted, Gate, add, line, quiet, side_by_side, thread

T = thread()


def asks(name):
    return name, lambda _: {"log": [interrupt(name)]}


def values(questions):
    return [question.value for question in questions]


@pytest.mark.parametrize("durability", ["async", "sync", "exit"])
def test_one_node_asks_two_questions(saver, durability):
    graph = line(("ask", lambda _: {"log": [interrupt("one"), interrupt("two")]})).compile(saver)
    graph.invoke({}, T, durability=durability)
    assert values(graph.invoke(Command(resume=1), T, durability=durability)["__interrupt__"]) == ["two"]
    state = graph.get_state(T)
    assert (state.next, values(state.interrupts)) == (("ask",), ["two"])
    assert graph.invoke(Command(resume=2), T, durability=durability) == {"log": [1, 2]}


def test_a_rewound_question_is_asked_again(saver):
    graph = line("n1", asks("colour"), "n3").compile(saver)
    graph.invoke({}, T)
    past = graph.get_state(T).config
    graph.invoke(Command(resume="red"), T)
    with pytest.raises(UnknownInterruptError, match="rewind"):
        graph.invoke(Command(resume="blue"), past)
    assert values(graph.invoke(None, past)["__interrupt__"]) == ["colour"]
    assert graph.invoke(Command(resume="blue"), T) == {"log": ["n1", "blue", "n3"]}


def test_parallel_questions_are_answered_by_id_and_only_answered_tasks_run(saver):
    runs = []

    def counting(name):
        return name, lambda _: runs.append(name) or {"log": [interrupt(name)]}

    graph = side_by_side(counting("tea"), counting("car"), "done").compile(saver)
    result = graph.invoke({}, T)
    tea, car = result.pop("__interrupt__")
    assert result == graph.get_state(T).values == {"log": ["done"]}
    with pytest.raises(UnknownInterruptError, match="by id") as caught:
        graph.invoke(Command(resume="ok"), T)
    assert (caught.value.reason, caught.value.pending_ids) == ("ambiguous", (tea.id, car.id))
    assert graph.invoke(Command(resume={car.id: "ok car"}), T)["__interrupt__"] == [tea]
    assert graph.invoke(Command(resume="ok tea"), T) == {"log": ["ok tea", "ok car", "done"]}
    assert sorted(runs) == ["car", "car", "tea", "tea"]


@pytest.mark.parametrize("answer", [False, 0, "", [], {"any": "dict"}])
def test_any_value_is_an_answer(saver, answer):
    graph = line(asks("ask")).compile(saver)
    graph.invoke({}, T)
    assert graph.invoke(Command(resume=answer), T) == {"log": [answer]}


def test_a_router_may_ask(saver):
    graph = add(line(asks("a")), "b").add_conditional_edges("a", lambda _: interrupt("where")).compile(saver)
    graph.invoke({}, T)
    assert values(graph.invoke(Command(resume="A"), T)["__interrupt__"]) == ["where"]
    assert graph.invoke(Command(resume="b"), T) == {"log": ["A", "b"]}


def test_node_interrupt_pauses_until_the_state_is_edited(saver):
    def check(state):
        if state["value"] > 5:
            raise NodeInterrupt("too big")

    graph = line(("check", check), "after").compile(saver)
    assert values(graph.invoke({"value": 9}, T)["__interrupt__"]) == ["too big"]
    graph.update_state(T, {"value": 1})
    assert graph.invoke(None, T)["log"] == ["after"]


def test_an_invalid_answer_leaves_the_question_pending(saver):
    class Approval(BaseModel):
        amount: int

    graph = line(("ask", lambda _: {"value": interrupt("?", response_schema=Approval).amount})).compile(saver)
    (question,) = graph.invoke({}, T)["__interrupt__"]
    assert question.response_schema["required"] == ["amount"]
    with pytest.raises(ValidationError) as caught:
        graph.invoke(Command(resume={"amount": "lots"}), T)
    assert is_invalid_resume(caught.value)
    assert graph.get_state(T).interrupts == (question,)
    assert graph.invoke(Command(resume={"amount": "5"}), T)["value"] == 5


@pytest.mark.parametrize("one_node", [False, True])
async def test_a_repeated_yes_does_not_approve_the_next_question(saver, one_node):
    nodes = [("both", lambda _: {"log": [interrupt("$5"), interrupt("$5,000")]})]
    graph = line(*(nodes if one_node else [asks("$5"), asks("$5,000")])).compile(saver)
    await graph.ainvoke({}, T)
    first, second = await asyncio.gather(
        graph.ainvoke(Command(resume="yes"), T),
        graph.ainvoke(Command(resume="yes"), T),
        return_exceptions=True,
    )
    assert values(first["__interrupt__"]) == values(graph.get_state(T).interrupts) == ["$5,000"]
    assert isinstance(second, UnknownInterruptError)


@pytest.mark.parametrize("input", [None, Command(resume="yes")])
async def test_a_double_click_does_not_pass_the_next_breakpoint(saver, input):
    graph = line("small", "large").compile(saver, interrupt_before="*")
    await graph.ainvoke({}, T)
    first, second = await asyncio.gather(*(graph.ainvoke(input, T) for _ in "12"), return_exceptions=True)
    assert first == graph.get_state(T).values == {"log": ["small"]}
    assert isinstance(second, UnknownInterruptError)


def test_an_answer_without_its_question_changes_nothing(saver):
    graph = line(asks("a"), asks("b")).compile(saver)
    (old,) = graph.invoke({}, T)["__interrupt__"]
    graph.invoke(Command(resume=1), T)
    graph.invoke({}, thread("done"))
    graph.update_state(thread("done"), None, as_node=END)
    stored = [*graph.get_state_history(T)], saver.list_threads()
    for resume, config in [({old.id: 1}, T), ({"f" * 32: 1}, T), (1, thread("none")), (1, thread("done"))]:
        with pytest.raises(UnknownInterruptError):
            graph.invoke(Command(resume=resume, update={"value": 1}), config)
    assert ([*graph.get_state_history(T)], saver.list_threads()) == stored


def test_an_answer_and_the_idempotency_key_survive_retries_and_a_failure(saver):
    keys = []

    def pay(state):
        keys.append(get_idempotency_key())
        answer = interrupt("?")
        if len(keys) < 5:
            raise ConnectionError
        return {"log": [answer]}

    graph = line(("pay", pay), retry_policy=RetryPolicy(0, max_attempts=2, jitter=False)).compile(saver)
    graph.invoke({}, T)
    graph.update_state(T, {"value": 1})
    with pytest.raises(ConnectionError):
        graph.invoke(Command(resume="yes"), T)
    assert graph.invoke(None, T)["log"] == ["yes"]
    assert len(set(keys)) == 1
    graph.invoke({}, T)
    assert len(set(keys)) == 2


def test_new_input_on_an_unfinished_thread_keeps_finished_work_or_is_refused(saver):
    graph = side_by_side("done", asks("ask")).compile(saver, on_unfinished="reject")
    graph.invoke({}, T)
    with pytest.raises(UnfinishedThreadError, match="'ask'"):
        graph.invoke({"log": ["new"]}, T)
    assert graph.invoke({"log": ["new"]}, T, on_unfinished="restart")["log"] == ["done", "new", "done"]


async def test_a_repeated_request_returns_the_first_result(saver):
    pay = Counted("pay")
    graph = line(("pay", pay), asks("ask")).compile(saver)
    first, second = await asyncio.gather(*(graph.ainvoke({}, T, request_key="k") for _ in "12"))
    answered = await graph.ainvoke(Command(resume="yes"), T, request_key="answer")
    assert first == second == await graph.ainvoke({}, T, request_key="k")
    assert answered == await graph.ainvoke(Command(resume="yes"), T, request_key="answer")
    assert (pay.calls, answered) == (1, {"log": ["pay", "yes"]})
    assert [c async for c in graph.astream({}, T, request_key="k")] == [
        {"__interrupt__": tuple(first["__interrupt__"])}
    ]


async def test_a_repeated_request_continues_a_first_run_that_failed_or_was_cancelled(saver):
    pay, flaky, gate = Counted("pay"), Counted("flaky", failures=2), Gate()
    graph = line(("pay", pay), ("flaky", flaky), ("gate", gate)).compile(saver)
    for _ in range(2):
        with pytest.raises(ConnectionError):
            await graph.ainvoke({"log": ["in"]}, T, request_key="k")
    task = asyncio.create_task(graph.ainvoke({"log": ["in"]}, T, request_key="k"))
    await gate.reached.wait()
    task.cancel()
    gate.open.set()
    assert await graph.ainvoke({"log": ["in"]}, T, request_key="k") == {"log": ["in", "pay", "flaky", "gate"]}
    assert pay.calls == 1


def test_a_repeated_request_does_not_answer_the_next_question(saver):
    fails = [True]

    def node(state):
        first = interrupt("first?")
        if fails and fails.pop():
            raise ConnectionError
        return {"log": [first, interrupt("second?")]}

    graph = line(("n", node)).compile(saver)
    graph.invoke({}, T)
    with pytest.raises(ConnectionError):
        graph.invoke(Command(resume="yes"), T, request_key="k")
    graph.invoke(None, T)
    repeated = graph.invoke(Command(resume="yes"), T, request_key="k")
    assert [question.value for question in repeated["__interrupt__"]] == ["second?"]


@pytest.mark.parametrize("depth", ["nodes", "subgraph", "tasks"])
async def test_a_refused_answer_lets_the_task_beside_it_finish(saver, depth):
    effects = []

    async def strict(state):
        await quiet(5)
        return {"log": [interrupt("number?", response_schema=int)]}

    async def easy(state):
        effects.append(interrupt("text?"))
        await quiet(100)
        return {"log": ["easy"]}

    async def both(state):
        results = await asyncio.gather(task(strict)(state), task(easy)(state))
        return {"log": [result["log"][0] for result in results]}

    builder = side_by_side(("strict", strict), ("easy", easy))
    if depth != "nodes":
        builder = line(("outer", both if depth == "tasks" else builder.compile()))
    graph = builder.compile(saver)
    ids = {question.value: question.id for question in (await graph.ainvoke({}, T))["__interrupt__"]}
    with pytest.raises(ValueError, match="integer"):
        await graph.ainvoke(Command(resume={ids["number?"]: "many", ids["text?"]: "paid"}), T)
    assert await graph.ainvoke(Command(resume=3), T) == {"log": [3, "easy"]}
    assert effects == ["paid"]


@pytest.mark.parametrize("in_subgraph", [False, True])
def test_a_rewind_to_a_half_answered_step_asks_both_questions(saver, in_subgraph):
    builder = side_by_side(*((name, lambda _, name=name: {"log": [interrupt(name)]}) for name in "ab"))
    graph = (line(("child", builder.compile())) if in_subgraph else builder).compile(saver)
    first, _ = graph.invoke({}, T)["__interrupt__"]
    state = graph.get_state(T, subgraphs=True)
    graph.invoke(Command(resume={first.id: "old"}), T)
    asked = graph.invoke(None, state.tasks[0].state.config if in_subgraph else state.config)["__interrupt__"]
    assert graph.invoke(Command(resume={q.id: q.value * 2 for q in asked}), T) == {"log": ["aa", "bb"]}
