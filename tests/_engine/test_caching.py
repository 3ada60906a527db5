"""A cache key covers all that a node has captured."""

import sqlite3
import threading
from decimal import Decimal

import pytest
from langchain_core.prompts import ChatPromptTemplate
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, create_model

from aiograph import CachePolicy, StateGraph
from aiograph.cache.memory import InMemoryCache
from aiograph.func import task
from tests.support import Log, line, run_python


class Holder:
    def __init__(self, setting):
        self.setting, self.lock = setting, threading.Lock()

    def __call__(self, state, runtime):
        return {"value": runtime.context}


def holding(setting, cache, result):
    """`result`, unless the cache has one for a node with this setting."""
    graph = line(("n", Holder(setting)), cache_policy=CachePolicy()).compile(cache=cache)
    return graph.invoke({}, context=result)["value"]


@pytest.mark.parametrize(
    "make",
    [
        lambda text: Decimal(f"0.{len(text)}"),
        lambda text: ChatPromptTemplate([("user", text)]),
        lambda text: ChatOpenAI(model=text, api_key="none"),
        lambda text: ChatOpenAI(model="m", api_key="none").bind(stop=text),
        lambda text: [*range(2000), text],
    ],
)
def test_other_settings_have_their_own_results_and_equal_ones_share(make):
    cache = InMemoryCache()
    assert [holding(make(text), cache, n) for n, text in enumerate(["a", "bb", "a"])] == [0, 1, 0]


def test_what_cannot_be_read_is_named_and_shares_nothing():
    cache = InMemoryCache()
    with pytest.warns(RuntimeWarning, match="holds a Connection"):
        assert [holding(sqlite3.connect(":memory:"), cache, n) for n in range(2)] == [0, 1]


def test_results_of_a_script_are_cleared_after_importing_it(tmp_path):
    (tmp_path / "job.py").write_text(
        "from aiograph import START, CachePolicy, StateGraph\n"
        "from aiograph.cache.sqlite import SqliteCache\n"
        "def node(state): print('ran')\n"
        "builder = StateGraph(dict).add_node(node, cache_policy=CachePolicy()).add_edge(START, 'node')\n"
        "graph = builder.compile(cache=SqliteCache('cache.db'))\n"
        "if __name__ == '__main__': graph.invoke({})\n"
    )
    job, clear = (
        "import runpy; runpy.run_path('job.py', run_name='__main__')",
        "import job; job.graph.clear_cache()",
    )
    assert [run_python(code, cwd=tmp_path) for code in (job, job, clear, job)] == ["ran\n", "", "", "ran\n"]


def _in_a_router(number):
    builder = StateGraph(Log).add_node("low", lambda s: {"value": 1}).add_node("high", lambda s: {"value": 2})
    return builder.add_conditional_edges("__start__", lambda s: "low" if number == 1 else "high").compile()


def _in_a_class(number):
    model = create_model("Model", value=(int, number))
    return lambda state: {"value": model().value}


def _in_a_private_attribute(number):
    class Model(BaseModel):
        _value: int

    model = Model()
    model._value = number
    return lambda state: {"value": model._value}


def _in_a_later_variable(number):
    @task(cache_policy=CachePolicy())
    def read():
        return later

    later = number
    return lambda state: {"value": read().result()}


@pytest.mark.parametrize("make", [_in_a_router, _in_a_class, _in_a_private_attribute, _in_a_later_variable])
def test_a_setting_is_part_of_the_key_wherever_it_is_held(make):
    cache, policy = InMemoryCache(), None if make is _in_a_later_variable else CachePolicy()
    graphs = [line(("node", make(number)), cache_policy=policy).compile(cache=cache) for number in (1, 2)]
    assert [graph.invoke({})["value"] for graph in graphs] == [1, 2]
