import asyncio

import pytest

from tests.comparison.programs import chain, on_both, outcome
from tests.support import Counted, Log, thread

T = thread()


async def ended(call):
    return (await asyncio.gather(call, return_exceptions=True))[0]


@pytest.mark.parametrize("error", [ConnectionError, ValueError])
@pytest.mark.parametrize("failures", [2, 3])
@on_both
async def test_retries(e, error, failures):
    node, policy = Counted("n", failures, error), e.RetryPolicy(initial_interval=0.001, jitter=False)
    yield await ended(chain(e, ("n", node), retry_policy=policy).compile().ainvoke({"log": []})), node.calls


@on_both
async def test_a_timeout(e):
    async def hangs(state):
        await asyncio.Event().wait()

    error = await ended(chain(e, ("n", hangs), timeout=0.01).compile().ainvoke({"log": []}))
    yield error, error.node, error.kind, error.run_timeout


@on_both
async def test_a_handler_as_a_default(e):
    def handle(state, error: e.NodeError):
        return e.Command(update={"log": [f"{error.node}: {error.error}"]}, goto="sorry")

    builder = chain(e, ("n", Counted("n", 1)), "after").add_node("sorry", Counted("sorry"))
    graph = builder.set_node_defaults(error_handler=handle).compile()
    yield await graph.ainvoke({"log": []})


@on_both
async def test_a_cache(e):
    node = Counted("n")
    graph = chain(e, ("n", node), cache_policy=e.CachePolicy(ttl=60)).compile(cache=e.InMemoryCache())
    for value in (1, 1, 2):
        yield [chunk async for chunk in graph.astream({"value": value})], node.calls
    await graph.aclear_cache()
    yield await graph.ainvoke({"value": 1}), node.calls


@on_both
async def test_max_concurrency(e):
    live, most = set(), []

    async def work(number):
        live.add(number)
        for _ in range(20):
            await asyncio.sleep(0)
        most.append(len(live))
        live.remove(number)
        return {"log": [number]}

    builder = e.StateGraph(Log).add_node(work)
    builder.add_conditional_edges(e.START, lambda _: [e.Send("work", n) for n in range(9)])
    yield await builder.compile().ainvoke({"log": []}, {"max_concurrency": 3}), max(most)


@on_both
async def test_batches(e):
    graph = chain(e, ("n", lambda state: {"log": [6 // state["value"]]})).compile()
    inputs = [{"value": value} for value in (1, 0, 3)]
    yield await graph.abatch(inputs, {"max_concurrency": 2}, return_exceptions=True)
    yield await ended(graph.abatch(inputs))
    yield outcome(graph.batch, inputs[::2])
    completed = [pair async for pair in graph.abatch_as_completed(inputs, return_exceptions=True)]
    yield sorted(completed, key=lambda pair: pair[0])


@on_both
def test_the_functional_api(e):
    calls = []

    @e.task
    def square(number):
        calls.append(number)
        return number * number

    @e.entrypoint(checkpointer=e.InMemorySaver())
    def flow(numbers, *, previous=None):
        total = sum(square(number).result() for number in numbers)
        return e.entrypoint.final(value=[total, e.interrupt(total), previous], save=total)

    yield [*flow.stream([1, 2], T)]
    yield flow.invoke(e.Command(resume="ok"), T), [*calls]
    yield flow.invoke([3], T)
    yield flow.invoke(e.Command(resume="again"), T), flow.get_state(T).values


@on_both
def test_the_store(e):
    def embed(texts):
        return [[text.count(letter) + 0.1 for letter in "abc"] for text in texts]

    store = e.InMemoryStore(index={"embed": embed, "dims": 3, "fields": ["text"]})
    for key, text in enumerate(["aaa", "bbb", "abc"]):
        store.put(("users", f"u{key % 2}"), str(key), {"text": text, "rank": key})
    yield [(item.key, round(item.score, 4)) for item in store.search(("users",), query="aab")]
    yield sorted(item.key for item in store.search(("users",), filter={"rank": {"$gte": 1}}))
    yield store.list_namespaces(), store.list_namespaces(max_depth=1)
    store.delete(("users", "u0"), "0")
    yield store.get(("users", "u0"), "0"), store.get(("users", "u0"), "2").value
