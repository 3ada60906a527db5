import asyncio

import pytest

from aiograph.cache.memory import InMemoryCache
from aiograph.func import entrypoint, task
from aiograph.types import CachePolicy, Command, RetryPolicy, interrupt
from tests.support import Gate, line, other_tasks, thread

T = thread()


@pytest.mark.parametrize("call", ["invoke", "ainvoke", "stream"])
async def test_finished_tasks_do_not_run_again_on_resume(saver, call):
    made = []

    @task
    def double(number):
        made.append(number)
        return number * 2

    @task
    def approve(number):
        return f"{interrupt(number)} {double(number).result()}"

    @entrypoint(checkpointer=saver)
    def workflow(numbers):
        return [future.result() for future in [*map(double, numbers), approve(10), approve(20)]]

    async def run(input):
        if call == "stream":
            return [*workflow.stream(input, T, stream_mode="values")][-1]
        return workflow.invoke(input, T) if call == "invoke" else await workflow.ainvoke(input, T)

    questions = (await run([1, 2]))["__interrupt__"]
    assert [question.value for question in questions] == [10, 20]
    assert await run(Command(resume={q.id: f"ok{q.value}" for q in questions})) == [
        2,
        4,
        "ok10 20",
        "ok20 40",
    ]
    assert sorted(made) == [1, 2, 10, 20]


def test_previous_is_what_the_last_run_saved(saver):
    @entrypoint(checkpointer=saver)
    def total(number, *, previous=None):
        return entrypoint.final(value=previous, save=(previous or 0) + number)

    assert [total.invoke(number, T) for number in (1, 2, 3)] == [None, 1, 3]


async def test_a_failed_task_cancels_its_siblings_and_a_finished_one_is_kept(saver):
    gate, made, failures = Gate(), [], [OSError()]

    @task
    async def step(name):
        made.append(name)
        if name == "wait":
            await gate(None)
        elif name == "fail" and failures:
            await gate.reached.wait()
            raise failures.pop()
        return name

    @entrypoint(checkpointer=saver)
    async def workflow(names):
        return await asyncio.gather(*map(step, names))

    with pytest.raises(OSError):
        await workflow.ainvoke(["done", "wait", "fail"], T)
    assert gate.cancelled
    assert not other_tasks()
    gate.open.set()
    assert await workflow.ainvoke(None, T) == ["done", "wait", "fail"]
    assert made.count("done") == 1


@pytest.mark.parametrize("look", [True, False])
def test_a_tasks_failure_is_raised_unless_the_caller_has_seen_it(look):
    broken = task(lambda: 1 / 0)

    @entrypoint()
    def workflow(_):
        future = broken()
        return type(future.exception()).__name__ if look else "done"

    (result,) = workflow.batch([0], return_exceptions=True)
    assert result == "ZeroDivisionError" if look else isinstance(result, ZeroDivisionError)


def test_tasks_have_policies_and_work_inside_a_graphs_node():
    attempts = []

    @task(retry_policy=RetryPolicy(0, jitter=False), cache_policy=CachePolicy())
    def flaky(number):
        attempts.append(number)
        if len(attempts) == 1:
            raise ConnectionError
        return number

    graph = line(("n", lambda _: {"log": [flaky(1).result(), flaky(1).result()]})).compile(
        cache=InMemoryCache()
    )
    assert (graph.invoke({}), attempts) == ({"log": [1, 1]}, [1, 1])
