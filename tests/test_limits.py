import asyncio
import threading

import pytest

from aiograph import finish_on_cancel
from aiograph.errors import NodeTimeoutError
from aiograph.func import task
from aiograph.graph import START, MessagesState, StateGraph
from aiograph.limits import Limit
from aiograph.prebuilt import ToolNode
from aiograph.types import RetryPolicy, interrupt
from tests.llm_server import Model
from tests.support import Gate, line, quiet


class Clock:
    def __init__(self):
        self.time, self.alarms = 0.0, {}

    def now(self):
        return self.time

    def call_at(self, when, fn):
        key = object()
        self.alarms[key] = when, fn
        return lambda: self.alarms.pop(key, None)

    async def sleep(self, seconds):
        woken = asyncio.Event()
        stop = self.call_at(self.time + seconds, woken.set)
        await woken.wait()
        stop()

    async def advance(self, seconds):
        self.time += seconds
        for when, fn in list(self.alarms.values()):
            if when <= self.time:
                fn()
        await settle()


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


def clocked(**options):
    limit = Limit(**options)
    limit._clock = Clock()
    return limit, limit._clock


async def waiting(limit, node_input=None, owner="run"):
    task = asyncio.create_task(limit._acquire(owner, node_input))
    await settle()
    return task


async def test_runs_take_turns():
    limit, order = Limit(1), []

    async def call(owner):
        grant = await limit._acquire(owner, None)
        order.append(owner)
        grant.release(None)

    first = await limit._acquire("a", None)
    tasks = [asyncio.create_task(call(owner)) for owner in "aaaabbc"]
    await settle()
    assert order == []
    first.release(None)
    await asyncio.gather(*tasks)
    assert "".join(order) == "abcabaa"


async def test_no_period_holds_more_than_the_rate():
    limit, clock = clocked(rate=2, per=10)
    await limit._acquire("run", None)
    await clock.advance(6)
    tasks = [await waiting(limit) for _ in range(3)]
    for seconds, started in [(0, 1), (3.9, 1), (0.1, 2), (5, 2), (1, 3)]:
        await clock.advance(seconds)
        assert sum(task.done() for task in tasks) == started
    assert not clock.alarms


async def test_usage_corrects_the_estimate_both_ways():
    limit, clock = clocked(rate=100, weight=lambda size: size, usage="total_tokens")
    first = await limit._acquire("run", 90)
    second = await waiting(limit, 50)
    assert not second.done()
    first.release({"total_tokens": 10})
    (await second).release({"total_tokens": 500})
    third = await waiting(limit, 1)
    assert not third.done()
    await clock.advance(60)
    assert third.done()


async def test_a_heavy_waiter_is_not_overtaken_until_it_is_cancelled():
    limit, _ = clocked(rate=10, weight=lambda size: size)
    await limit._acquire("a", 5)
    heavy, light = await waiting(limit, 10, "a"), await waiting(limit, 1, "b")
    assert not light.done()
    heavy.cancel()
    await light


async def test_a_cancel_that_meets_the_grant_gives_everything_back():
    limit, _ = clocked(concurrency=1, rate=2)
    first = await limit._acquire("run", None)
    second = await waiting(limit)
    first.release(None)
    first.release(None)
    second.cancel()
    await settle()
    assert second.cancelled()
    assert (await waiting(limit)).done()
    assert limit._running == 1


def test_threads_with_their_own_loops_share_it():
    limit, live, seen = Limit(2, rate=20, per=0.002), [], []

    async def call(owner):
        grant = await limit._acquire(owner, None)
        live.append(1)
        await asyncio.sleep(0)
        seen.append(len(live))
        live.pop()
        grant.release(None)

    async def run(owner):
        await asyncio.gather(*(call(owner) for _ in range(50)))

    threads = [threading.Thread(target=asyncio.run, args=[run(owner)]) for owner in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(seen), max(seen)) == (200, 2)


async def test_a_weight_that_can_never_fit():
    with pytest.raises(ValueError, match=r"11 can never fit Limit\(name='tpm'"):
        await Limit(rate=10, weight=len, name="tpm")._acquire("run", "x" * 11)


@pytest.mark.parametrize(
    "options",
    [{}, {"concurrency": 0}, {"rate": -1}, {"rate": 1, "per": 0}, {"concurrency": 1, "usage": "tokens"}],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=r"concurrency|rate|per"):
        Limit(**options)


async def test_a_models_usage_corrects_its_nodes_estimate():
    limit, _ = clocked(rate=100, weight=80, usage="total_tokens")
    chat = Model("a", "b", "c").chat()
    builder = StateGraph(MessagesState).add_edge(START, "ask")
    graph = builder.add_node("ask", lambda state: {"messages": chat.invoke("x")}, limit=limit).compile()
    await graph.abatch([{"messages": []}] * 3)  # The clock stands still: only refunds make room.
    assert limit._window._spent == 30


class TooMany(Exception):
    status_code = 429

    def __init__(self, headers):
        self.headers = headers


class Provider:
    """It takes `rate` calls in any second, and each takes a tenth of one."""

    def __init__(self, clock, rate, headers):
        self.clock, self.rate, self.headers = clock, rate, headers
        self.taken, self.refused = [], 0

    async def __call__(self, state):
        now = self.clock.now()
        if sum(at > now - 1 for at in self.taken[-200:]) >= self.rate:
            self.refused += 1
            await self.clock.sleep(0.05)
            raise TooMany(self.headers)
        self.taken.append(now)
        await self.clock.sleep(0.1)


async def documents(monkeypatch, limit, provider, count=200, stages="abcde"):
    """How many documents fail, on the limit's clock."""
    monkeypatch.setattr("aiograph._engine.policies.sleep", provider.clock.sleep)
    graph = line(*((name, provider) for name in stages), limit=limit, retry_policy=RetryPolicy()).compile()
    batch = asyncio.create_task(graph.abatch([{}] * count, return_exceptions=True))
    while not batch.done():
        await provider.clock.advance(0.02)
    return sum(isinstance(result, TooMany) for result in await batch)


@pytest.mark.parametrize("headers", [{}, {"Retry-After": "1"}])
async def test_a_limit_that_is_too_high_learns_the_providers_rate_and_recovers(monkeypatch, headers):
    limit, clock = clocked(rate=200, per=1)
    provider = Provider(clock, 40, headers)
    assert await documents(monkeypatch, limit, provider) == 0
    assert (len(provider.taken), provider.refused < 300, clock.time < 40) == (1000, True, True)
    await clock.advance(40)
    provider.rate, provider.taken = 200, []
    assert await documents(monkeypatch, limit, provider, stages="a") == 0
    assert provider.taken[-1] - provider.taken[0] < 0.1


async def test_a_provider_that_takes_nothing_uses_up_the_attempts(monkeypatch):
    limit, clock = clocked(concurrency=5)
    provider = Provider(clock, 0, {})
    assert (await documents(monkeypatch, limit, provider, count=1), provider.refused) == (1, 3)
    assert await documents(monkeypatch, limit, provider, count=8) == 8


async def test_a_retry_after_holds_back_every_user_of_the_limit():
    limit, clock = clocked(concurrency=5)

    async def refused(state):
        raise TooMany({"Retry-After": "7"})

    with pytest.raises(TooMany):
        await line(("a", refused), limit=limit).compile().ainvoke({})
    other = await waiting(limit)
    await clock.advance(6.9)
    assert not other.done()
    await clock.advance(0.2)
    assert other.done()


async def takes_a_place(limit, free):
    """Another run gets a place only after `free` has been called."""
    other = Gate()
    other.open.set()
    run = asyncio.create_task(line(("other", other), limit=limit).compile().ainvoke({}))
    try:
        await quiet()
        assert other.calls == 0
    finally:
        free()
    assert await run == {"log": ["gate"]}


@pytest.mark.parametrize("inside", ["node", "tool", "task", "subgraph"])
async def test_a_thread_that_is_abandoned_keeps_its_place_until_it_ends(inside):
    limit, loop, began, may_end = Limit(1), asyncio.get_running_loop(), asyncio.Event(), threading.Event()

    def block(state=None):
        """Block."""
        loop.call_soon_threadsafe(began.set)
        may_end.wait()

    async def node(state):
        if inside == "tool":
            await ToolNode([block]).ainvoke([{"type": "tool_call", "id": "1", "name": "block", "args": {}}])
        else:
            await (task(block)() if inside == "task" else line(("block", block)).compile().ainvoke({}))

    graph = line(("n", block if inside == "node" else node), limit=limit).compile()
    run = asyncio.create_task(graph.ainvoke({}))
    await began.wait()
    run.cancel()
    await asyncio.wait([run])
    await takes_a_place(limit, may_end.set)


async def test_a_sync_call_that_timed_out_keeps_its_place_until_it_ends():
    limit, began, may_end = Limit(1), threading.Event(), threading.Event()

    @task
    def block():
        began.set()
        may_end.wait()

    async def node(state):
        result = block()
        while not began.is_set():
            await asyncio.sleep(0)
        await result

    while not began.is_set():  # On a busy machine, the time can be up before the thread starts.
        with pytest.raises(NodeTimeoutError):
            await line(("n", node), limit=limit, timeout=0.05).compile().ainvoke({})
    await takes_a_place(limit, may_end.set)


@pytest.mark.parametrize("ending", ["returns", "asks", "fails"])
async def test_a_node_keeps_its_place_until_its_calls_have_ended(ending):
    limit, gate = Limit(1), Gate()

    @task
    @finish_on_cancel
    async def call():
        await gate(None)

    async def node(state):
        call()
        await gate.reached.wait()
        if ending == "fails":
            raise LookupError
        return {"value": interrupt("?") if ending == "asks" else 1}

    run = asyncio.create_task(line(("n", node), limit=limit).compile().ainvoke({}))
    await gate.reached.wait()
    await takes_a_place(limit, gate.open.set)
    (result,) = await asyncio.gather(run, return_exceptions=True)
    assert isinstance(result, LookupError if ending == "fails" else dict)
