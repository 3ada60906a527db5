import asyncio
import functools
from dataclasses import dataclass
from typing import Any

import pytest
from langchain_core.runnables import RunnableLambda

from aiograph.config import get_config, get_store
from aiograph.graph import START, StateGraph
from aiograph.runtime import get_runtime
from aiograph.store.memory import InMemoryStore
from tests.support import Counted, Log, line, says, thread


async def async_function(state):
    return {"log": ["n"]}


class SyncObject:
    def __call__(self, state):
        return {"log": ["n"]}


def generator(state):
    yield from ("one", "two", {"log": ["n"]})


async def async_generator(state):
    for item in generator(state):
        yield item


ACTIONS = {
    "function": says("n"),
    "async function": async_function,
    "object": SyncObject(),
    "async object": Counted("n"),
    "partial": functools.partial(async_function),
    "lambda of a coroutine": lambda state: async_function(state),
    "graph": line("n").compile(),
    "runnable": RunnableLambda(says("n")),
    "mapping": {"log": lambda _: ["n"]},
    "generator": generator,
    "async generator": async_generator,
}


@pytest.mark.parametrize("kind", ACTIONS)
async def test_every_kind_of_node_works_with_every_call(saver, kind):
    graph = line(("n", ACTIONS[kind])).compile(saver)
    assert graph.invoke({}, thread(1)) == await graph.ainvoke({}, thread(2)) == {"log": ["n"]}
    assert (
        [*graph.stream({}, thread(3))]
        == [c async for c in graph.astream({}, thread(4))]
        == [{"n": {"log": ["n"]}}]
    )
    assert graph.batch([{}], [thread(5)]) == await graph.abatch([{}], [thread(6)]) == [{"log": ["n"]}]


@pytest.mark.parametrize("action", [generator, async_generator])
def test_a_generators_earlier_items_are_streamed(action):
    assert [*line(("n", action)).compile().stream({}, stream_mode="custom")] == ["one", "two"]


async def test_the_actions_of_a_mapping_run_concurrently():
    both = asyncio.Barrier(2)

    async def meet(state):
        await both.wait()
        return [state["value"]]

    graph = line(("n", {"log": meet, "value": meet})).compile()
    assert await graph.ainvoke({"value": 1}) == {"log": [1], "value": [1]}


def test_parameters_are_injected_by_name_and_reach_subgraphs():
    @dataclass
    class Context:
        user: str

    def node(state, config, *, runtime, store):
        assert (config, store, runtime.context) == (get_config(), get_store(), get_runtime().context)
        return {
            "value": (
                config["configurable"]["model"],
                config["metadata"]["langgraph_node"],
                runtime.context,
                store,
            )
        }

    store = InMemoryStore()
    builder = (
        StateGraph(Log, Context).add_node("child", line(("inner", node)).compile()).add_edge(START, "child")
    )
    graph = builder.compile(store=store).with_config(configurable={"model": "m"})
    assert graph.invoke({}, context={"user": "u"})["value"] == ("m", "inner", Context("u"), store)


def test_helpers_outside_a_run_say_so():
    with pytest.raises(RuntimeError, match="outside a running graph"):
        get_config()


def test_a_parameter_of_another_type_keeps_its_default():
    def node(state, writer: str = "poet", store: int = 5, config: Any = "filled in"):
        return {"value": (writer, store, config["metadata"]["langgraph_node"])}

    assert line(("n", node)).compile(store=InMemoryStore()).invoke({})["value"] == ("poet", 5, "n")
