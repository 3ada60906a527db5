import asyncio
import signal
import subprocess
import sys
import threading

import pytest

from aiograph import Limit, inline
from aiograph._engine.policies import retry_delay
from aiograph.cache.memory import InMemoryCache
from aiograph.config import record_usage
from aiograph.errors import NodeError, NodeTimeoutError
from aiograph.graph import START, MessagesState, StateGraph
from aiograph.graph.message import push_message
from aiograph.types import CachePolicy, Command, RetryPolicy, Send, TimeoutPolicy, interrupt
from tests.support import ROOT, Counted, Gate, Log, add, line, other_tasks, quiet, run_python, thread

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False)


@pytest.mark.parametrize(
    ("failures", "error", "policy", "calls", "succeeds"),
    [
        (2, ConnectionError, AT_ONCE, 3, True),
        (3, ConnectionError, AT_ONCE, 3, False),
        (1, ValueError, AT_ONCE, 1, False),
        (1, ValueError, [AT_ONCE, AT_ONCE._replace(retry_on=ValueError)], 2, True),
        (1, ValueError, AT_ONCE._replace(retry_on=lambda error: "n failed" in str(error)), 2, True),
    ],
)
def test_retries(failures, error, policy, calls, succeeds):
    node = Counted("n", failures, error)
    (result,) = line(("n", node), retry_policy=policy).compile().batch([{}], return_exceptions=True)
    assert (node.calls, result == {"log": ["n"]}) == (calls, succeeds)


def test_waits_grow_and_jitter_stays_under_the_maximum():
    steady = RetryPolicy(1, 2, max_interval=5, jitter=False)
    assert [retry_delay(steady, n, OSError()) for n in (1, 2, 3, 4, 5000)] == [1, 2, 4, 5, 5]
    waits = {retry_delay(RetryPolicy(max_interval=0.005), n % 9 + 1, OSError()) for n in range(500)}
    assert len(waits) > 1
    assert max(waits) <= 0.005


def test_retry_after_sets_the_wait():
    import httpx

    request = httpx.Request("GET", "http://127.0.0.1/")
    response = httpx.Response(429, headers={"Retry-After": "7"}, request=request)
    assert retry_delay(AT_ONCE, 1, httpx.HTTPStatusError("", request=request, response=response)) == 7


def test_usage_counts_failed_attempts_and_survives_a_resume(saver):
    flaky = Counted("n", failures=1)

    async def spend(state):
        record_usage(total_tokens=10)
        await flaky(state)
        interrupt("?")

    graph = line(("n", spend), retry_policy=AT_ONCE).compile(saver)
    graph.invoke({}, thread())
    graph.invoke(Command(resume=1), thread())
    assert saver.get_thread("1").usage == {"total_tokens": 30}
    assert sorted(run.usage["total_tokens"] for run in saver.list_runs("1")) == [10, 20]


@pytest.mark.parametrize(("timeout", "kind"), [(0.01, "run"), (TimeoutPolicy(idle_timeout=0.01), "idle")])
async def test_each_attempt_has_its_timeout(timeout, kind):
    gate = Gate()
    with pytest.raises(NodeTimeoutError) as caught:
        await line(("n", gate), timeout=timeout, retry_policy=AT_ONCE).compile().ainvoke({})
    assert (caught.value.node, caught.value.kind, gate.calls) == ("n", kind, 3)


async def test_progress_holds_off_the_idle_timeout_but_not_the_run_timeout():
    async def busy(state, runtime):
        while True:
            runtime.heartbeat()
            await asyncio.sleep(0)

    graph = line(("n", busy), timeout=TimeoutPolicy(run_timeout=0.2, idle_timeout=0.1)).compile()
    with pytest.raises(NodeTimeoutError, match="run timeout"):
        await graph.ainvoke({})


async def test_a_send_has_a_timeout_of_its_own_and_a_sync_node_none():
    builder = add(StateGraph(Log), [("n", Gate())])
    with pytest.raises(NodeTimeoutError):
        await builder.add_conditional_edges(START, lambda _: Send("n", 1, timeout=0.01)).compile().ainvoke({})
    with pytest.raises(ValueError, match="sync"):
        line("n", timeout=1).compile()


def test_a_handler_replaces_a_node_whose_retries_ran_out(saver):
    def handle(state, error: NodeError):
        return Command(update={"log": [f"{error.node}: {error.error}"]}, goto="undo")

    node = Counted("n", failures=9)
    builder = add(line(("n", node), "after"), ["undo"])
    graph = builder.set_node_defaults(retry_policy=AT_ONCE, error_handler=handle).compile(saver)
    assert (graph.invoke({}, thread()), node.calls) == ({"log": ["n: n failed", "undo"]}, 3)


def cached(action, cache, **policy):
    return line(("n", action), cache_policy=CachePolicy(**policy)).compile(cache=cache)


def test_a_cached_result_is_reused_for_an_equal_input_until_it_is_cleared():
    node = Counted("n")
    graph = cached(node, InMemoryCache())
    for value in ({"a": 1, "b": 2}, {"b": 2, "a": 1}, 1, True):
        assert graph.invoke({"value": value})["log"] == ["n"]
    assert node.calls == 3
    graph.clear_cache()
    graph.invoke({"value": 1})
    assert node.calls == 4


def test_different_actions_of_one_name_do_not_share_results():
    class One:
        def __call__(self, state):
            return {"value": 1}

    class Two:
        def __call__(self, state):
            return {"value": 2}

    def giving(number):
        return lambda _: {"value": number}

    cache, actions = InMemoryCache(), [One(), Two(), giving(3), giving(4), lambda _: {"value": 5}]
    assert [cached(action, cache).invoke({})["value"] for action in actions] == [1, 2, 3, 4, 5]


def test_actions_with_other_settings_do_not_share_results():
    class Configured:
        def __init__(self, settings):
            self.settings = settings

        def __call__(self, state):
            return {"value": self.settings}

    def giving(settings):
        return lambda _: {"value": settings}

    cache, settings = InMemoryCache(), [{"model": "a"}, {"model": "b"}, ["a"], ["b"], ("c",), ("d",)]
    for make in (Configured, giving):
        assert [cached(make(each), cache).invoke({})["value"] for each in settings] == settings


def test_an_answer_inside_a_subgraph_is_not_cached_for_another_thread(saver):
    child = line(("ask", lambda _: {"log": [interrupt("Pay?")]})).compile()
    graph = cached(child, InMemoryCache()).copy({"checkpointer": saver})
    graph.invoke({}, thread("1"))
    assert graph.invoke(Command(resume="yes"), thread("1")) == {"log": ["yes"]}
    assert [question.value for question in graph.invoke({}, thread("2"))["__interrupt__"]] == ["Pay?"]


def test_a_cached_result_includes_pushed_messages():
    def node(state):
        push_message({"role": "assistant", "content": "pushed", "id": "1"})
        return {"messages": "returned"}

    builder = line(("n", node), schema=MessagesState, cache_policy=CachePolicy())
    graph = builder.compile(cache=InMemoryCache())
    for _ in range(2):
        assert [m.content for m in graph.invoke({"messages": []})["messages"]] == ["pushed", "returned"]


async def test_identical_calls_in_flight_run_once_and_outlive_a_cancelled_leader():
    gate = Gate()
    graph = cached(gate, InMemoryCache())
    leader, *rest = (asyncio.create_task(graph.ainvoke({})) for _ in range(20))
    await gate.reached.wait()
    await quiet()
    assert gate.calls == 1
    leader.cancel()
    await quiet()
    gate.open.set()
    assert await asyncio.gather(*rest) == [{"log": ["gate"]}] * 19
    assert gate.calls == 2


def test_an_input_that_is_no_key_says_what_to_do():
    with pytest.raises(TypeError, match="key_func"):
        cached(Counted("n"), InMemoryCache()).invoke({"value": threading.Lock()})


class Crowd:
    def __init__(self):
        self.now = self.most = self.most_tasks = 0

    async def __call__(self, number):
        self.now += 1
        self.most = max(self.most, self.now)
        if number % 500 == 0:
            self.most_tasks = max(self.most_tasks, len(other_tasks()))
        await asyncio.sleep(0)
        self.now -= 1
        return {"log": [number]}


def fan_out(action, width, **options):
    builder = StateGraph(Log).add_node("work", action, **options)
    spread = inline(lambda _: [Send("work", n) for n in range(width)])
    return builder.add_conditional_edges(START, spread).compile()


@pytest.mark.parametrize("how", ["limit", "max_concurrency"])
async def test_a_wide_fan_out_under_a_limit_holds_few_tasks(how):
    crowd = Crowd()
    graph = fan_out(crowd, 5000, limit=Limit(concurrency=100) if how == "limit" else None)
    result = await graph.ainvoke({}, {"max_concurrency": None if how == "limit" else 100})
    assert result["log"] == [*range(5000)]
    assert crowd.most == 100
    assert crowd.most_tasks <= 102


async def test_a_limit_is_shared_by_runs_and_fair_between_them():
    crowd, limit = Crowd(), Limit(concurrency=3)
    wide = asyncio.create_task(fan_out(crowd, 500, limit=limit).ainvoke({}))
    await quiet(10)
    await fan_out(crowd, 5, limit=limit).ainvoke({})
    assert not wide.done()
    await wide
    assert crowd.most == 3


WIDE = """
import asyncio, os, signal, sys
from aiograph import START, Limit, Send, SqliteSaver, StateGraph
from tests.support import ROOT, run_python, Log, thread

ran, most = [], 0

async def work(number):
    global most
    ran.append(number)
    if number % 5000 == 0:
        most = max(most, len(asyncio.all_tasks()))
    if sys.argv[2] == "start" and number == 60_000:
        os.kill(os.getpid(), signal.SIGKILL)
    await asyncio.sleep(0)
    return {"log": [number]}

builder = StateGraph(Log).add_node(work, limit=Limit(concurrency=100))
builder.add_conditional_edges(START, lambda _: [Send("work", n) for n in range(100_000)])
graph = builder.compile(SqliteSaver(sys.argv[1]))
if sys.argv[2] == "resume":
    finished = {task.result["log"][0] for task in graph.get_state(thread()).tasks if task.result}
result = asyncio.run(graph.ainvoke({} if sys.argv[2] == "start" else None, thread()))
assert result["log"] == [*range(100_000)] == sorted([*finished, *ran])
print(len(finished), most)
"""


def test_a_hundred_thousand_sends_resume_after_a_kill(tmp_path):
    killed = subprocess.run([sys.executable, "-c", WIDE, tmp_path / "t.db", "start"], cwd=ROOT, timeout=100)
    assert killed.returncode == -signal.SIGKILL
    finished, most_tasks = map(int, run_python(WIDE, tmp_path / "t.db", "resume").split())
    assert finished >= 60_000 - 256 - 100  # Those that may be uncommitted, and those that were running.
    assert most_tasks <= 102
