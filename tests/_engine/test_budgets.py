"""Budgets, drains inside a step, and which items a limit serves first."""

import asyncio
import pickle
import random
from collections import Counter
from itertools import count

import pytest

from aiograph import START, Budget, InMemorySaver, Limit, RetryPolicy, Send, StateGraph
from aiograph.config import record_usage
from aiograph.errors import BudgetExceededError, GraphDrained
from aiograph.func import entrypoint, task
from aiograph.runtime import RunControl
from tests.support import Gate, Log, line, quiet, thread

STAGES = "abcde"


class Model:
    """Each call takes some turns of the loop, and costs 100 tokens."""

    def __init__(self, turns=lambda: 20):
        self.calls, self.turns = Counter(), turns

    def stage(self, name):
        async def call(state):
            self.calls[state["value"], name] += 1
            await quiet(self.turns())
            record_usage(total_tokens=100)
            return {"log": [name]}

        return name, call

    def stages(self, **options):
        return line(*map(self.stage, STAGES), **options)

    @property
    def finished(self):
        return sum(name == STAGES[-1] for _, name in self.calls)


def fan_out(action, width, **options):
    builder = StateGraph(Log).add_node("each", action, **options)
    builder.add_conditional_edges(START, lambda _: [Send("each", {"value": n}) for n in range(width)])
    return builder.compile(InMemorySaver())


@pytest.mark.parametrize("spread", [0, 0.1, 1])
@pytest.mark.parametrize("shape", ["batch", "sends"])
async def test_a_budget_buys_finished_documents_and_a_resume_pays_for_nothing_twice(shape, spread):
    luck = random.Random(1)
    model = Model(lambda: round(20 * luck.lognormvariate(0, spread)))
    stages = model.stages(limit=Limit(concurrency=10))
    budget, documents = Budget(total_tokens=30_000), [{"value": n} for n in range(200)]
    if shape == "batch":
        graph = stages.compile(InMemorySaver())
        first, again = (
            graph.abatch(documents, name="b", budget=budget),
            lambda: graph.abatch(documents, name="b"),
        )
    else:
        inner = stages.compile()

        async def each(state):
            return {"log": (await inner.ainvoke(state))["log"]}

        graph = fan_out(each, 200)
        first, again = graph.ainvoke({}, thread(), budget=budget), lambda: graph.ainvoke(None, thread())
    with pytest.raises(BudgetExceededError, match="30,000 total_tokens"):
        await first
    assert model.finished >= 50
    assert 30_000 <= budget.spent["total_tokens"] == 100 * model.calls.total() < 31_000
    assert {info.status for info in graph.checkpointer.list_threads()} <= {"paused", "done"}
    await again()
    assert (model.finished, model.calls.total()) == (200, 1000)


@pytest.mark.parametrize("limit", [Limit(4), Limit(rate=4, per=3600), None])
@pytest.mark.parametrize("how", ["budget", "drain"])
async def test_a_wide_step_stops_when_its_running_tasks_have_finished(how, limit):
    control, budget, calls = RunControl(), Budget(cost=0.1), []

    async def each(state):
        calls.append(state["value"])
        await quiet()
        record_usage(cost=0.1)
        control.request_drain()
        return {"log": [state["value"]]}

    limit = limit and Limit(limit.concurrency, rate=limit.rate, per=limit.per)
    graph, config = fan_out(each, 1000, limit=limit), thread(max_concurrency=None if limit else 4)
    with pytest.raises(BudgetExceededError if how == "budget" else GraphDrained):
        await graph.ainvoke({}, config, **({"budget": budget} if how == "budget" else {"control": control}))
    assert calls == graph.get_state(config).values["log"] == [0, 1, 2, 3]
    assert graph.checkpointer.get_thread("1").status == "paused"
    resumed = fan_out(lambda state: {"log": [-1]}, 1000).copy({"checkpointer": graph.checkpointer})
    assert (await resumed.ainvoke(None, thread()))["log"] == [0, 1, 2, 3] + [-1] * 996


def test_a_budget_stops_the_tasks_of_an_entrypoint():
    calls = []

    @task
    def pay(number):
        calls.append(number)
        record_usage(cost=0.1)
        return number

    @entrypoint(checkpointer=InMemorySaver())
    def job(size):
        return [pay(number).result() for number in range(size)]

    with pytest.raises(BudgetExceededError) as raised:
        job.invoke(12, thread(), budget=Budget(cost=1))
    error = pickle.loads(pickle.dumps(raised.value))
    assert (len(calls), error.key, error.amount) == (10, "cost", 1)
    assert job.invoke(None, thread(), budget=Budget(cost=1)) == calls == [*range(12)]


@pytest.mark.parametrize("through", ["subgraph", "task", "own budget"])
async def test_a_node_that_catches_the_runs_budget_error_is_stopped_all_the_same(through):
    model = Model()
    inner = model.stages().compile()

    async def careless(state):
        try:
            if through == "task":
                return {"log": [(await task(model.stage(name)[1])(state))["log"][0] for name in STAGES]}
            return await inner.ainvoke(
                state, budget=Budget(total_tokens=1) if through == "own budget" else None
            )
        except Exception:
            return {"log": ["gave up"]}

    graph = line(("careless", careless)).compile(InMemorySaver())
    first = graph.ainvoke({"value": 1}, thread(), budget=Budget(total_tokens=200))
    if through == "own budget":
        assert (await first)["log"] == ["gave up"]
        return
    with pytest.raises(BudgetExceededError):
        await first
    assert ((await graph.ainvoke(None, thread()))["log"], model.calls.total()) == ([*STAGES], 5)


@pytest.mark.parametrize("halt", [BudgetExceededError, GraphDrained])
@pytest.mark.parametrize("handled", [False, True])
@pytest.mark.parametrize("style", ["swallows", "wraps", "groups"])
async def test_what_a_node_makes_of_a_halt_counts_for_nothing(style, handled, halt):
    paid, control = [], RunControl()

    @task(limit=Limit(concurrency=2))
    async def call(n):
        paid.append(n)
        await quiet(20 + 100 * n)
        record_usage(total_tokens=1)
        control.request_drain()
        return n

    async def one(n):
        return await call(n)

    async def node(_):
        if style == "groups":
            async with asyncio.TaskGroup() as group:
                calls = [group.create_task(one(n)) for n in range(4)]
            return {"log": [each.result() for each in calls]}
        try:
            return {"log": await asyncio.gather(*map(one, range(4)))}
        except Exception as error:
            if style == "wraps":
                raise RuntimeError("The model failed.") from error
            return {"log": ["gave up"]}

    handler = (lambda _: {"log": ["handled"]}) if handled else None
    graph = line(("node", node), error_handler=handler).compile(InMemorySaver())
    options = {"control": control} if halt is GraphDrained else {"budget": Budget(total_tokens=1)}
    with pytest.raises(halt):
        await graph.ainvoke({}, thread(), **options)
    assert (await graph.ainvoke(None, thread()))["log"] == sorted(paid) == [0, 1, 2, 3]


def test_no_retry_starts_once_the_budget_is_spent():
    calls = count()

    def flaky(_):
        record_usage(total_tokens=100)
        if (number := next(calls)) < 3:
            raise ConnectionError
        return {"log": [number]}

    retries = RetryPolicy(max_attempts=9, initial_interval=0, jitter=False)
    graph, budget = (
        line(("a", flaky), retry_policy=retries).compile(InMemorySaver()),
        Budget(total_tokens=200),
    )
    with pytest.raises(BudgetExceededError):
        graph.invoke({}, thread(), budget=budget)
    assert budget.spent == {"total_tokens": 200}
    assert graph.invoke(None, thread())["log"] == [3]


@pytest.mark.parametrize("response", ["can be stored", object()])
def test_no_error_handler_starts_once_the_budget_is_spent(saver, response):
    calls = []

    def fails(_):
        calls.append("node")
        record_usage(total_tokens=100)
        error = LookupError("no such order")
        error.response = response
        raise error

    def handler(_, error):
        calls.append("handler")
        return {"log": [str(error.error)]}

    graph = line(("a", fails), error_handler=handler).compile(saver)
    with pytest.raises(BudgetExceededError):
        graph.invoke({}, thread(), budget=Budget(total_tokens=100))
    assert (calls, saver.get_thread("1").status) == (["node"], "paused")
    assert (graph.invoke(None, thread())["log"], calls) == (["no such order"], ["node", "handler"])


@pytest.mark.parametrize("halt", [BudgetExceededError, GraphDrained])
@pytest.mark.parametrize("quick", ["subgraph", "task"])
async def test_a_halt_in_a_task_group_lets_its_subgraphs_finish_what_they_began(saver, quick, halt):
    slow, control, stops = Gate("slow"), RunControl(), asyncio.Event()

    async def spend(_):
        await slow.reached.wait()
        record_usage(total_tokens=1)
        control.request_drain()
        stops.set()
        return {"log": ["spent"]}

    async def first():
        if quick == "subgraph":
            return await line(("spend", spend), "end").compile().ainvoke({})
        limited = task(spend, limit=Limit(1))
        await limited(0)
        return await limited(1)

    async def node(_):
        async with asyncio.TaskGroup() as group:
            group.create_task(first())
            second = group.create_task(line(("slow", slow), "end").compile().ainvoke({}))
        return second.result()

    graph = line(("node", node)).compile(saver)
    options = {"control": control} if halt is GraphDrained else {"budget": Budget(total_tokens=1)}
    run = asyncio.create_task(graph.ainvoke({}, thread(), **options))
    await stops.wait()
    await quiet(200)
    slow.open.set()
    with pytest.raises(halt):
        await run
    assert ((await graph.ainvoke(None, thread()))["log"], slow.calls) == (["slow", "end"], 1)


async def test_a_budget_that_the_last_call_spends_raises_nothing():
    budget = Budget(total_tokens=450)
    assert (await Model().stages().compile().ainvoke({"value": 1}, budget=budget))["log"] == [*STAGES]
    assert (budget.exceeded, budget.spent) == ("total_tokens", {"total_tokens": 500})


async def test_an_inner_budget_counts_toward_the_outer_one():
    inner, small, large = Model().stages().compile(), Budget(total_tokens=900), Budget(total_tokens=200)

    async def outer(state):
        return await inner.ainvoke(state, budget=small)

    with pytest.raises(BudgetExceededError, match="of 200"):
        await line(("outer", outer)).compile().ainvoke({"value": 1}, budget=large)
    assert small.spent == large.spent == {"total_tokens": 200}


async def test_a_batch_gives_what_has_finished_and_stops_reading_endless_inputs():
    graph, seen = Model().stages().compile(), []
    options = {"max_concurrency": 2, "return_exceptions": True}
    endless = ({"value": n} for n in count())
    with pytest.raises(BudgetExceededError):
        async for index, _ in graph.abatch_as_completed(endless, budget=Budget(total_tokens=1200), **options):
            seen.append(index)
    assert seen == [0, 1]
    results = await graph.abatch(
        [{"value": n} for n in range(6)], budget=Budget(total_tokens=1200), **options
    )
    assert [*map(type, results)] == [dict] * 2 + [BudgetExceededError] * 4


async def test_a_separate_run_takes_turns_with_a_whole_batch():
    order, gate = [], Gate()

    async def call(state):
        order.append(state["value"])
        await gate(state)

    graph = line(("call", call), limit=Limit(1)).compile()
    batch = asyncio.create_task(graph.abatch([{"value": n} for n in range(5)]))
    await quiet()
    single = asyncio.create_task(graph.ainvoke({"value": "single"}))
    await quiet()
    gate.open.set()
    await asyncio.gather(batch, single)
    assert order == [0, 1, "single", 2, 3, 4]


def test_a_budget_that_is_wrong_says_how():
    for amounts in ({}, {"cost": -1}, {"cost": "5"}, {"cost": float("nan")}):
        with pytest.raises(ValueError, match=r"needs an amount|number of 0 or more"):
            Budget(**amounts)
    graph = Model().stages().compile()
    with pytest.raises(TypeError, match="must be a Budget"):
        graph.invoke({}, budget=500)
    with pytest.warns(RuntimeWarning, match="No node has reported 'total_token'.*'total_tokens'"):
        graph.batch([{"value": n} for n in range(4)], budget=Budget(total_token=100))
