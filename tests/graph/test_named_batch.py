"""Running only what has changed: keys, failed items, changed code, and a cache's version."""

import threading
from collections import Counter
from dataclasses import dataclass
from operator import itemgetter

import pytest

from aiograph import (
    START,
    Budget,
    CachePolicy,
    Command,
    InMemorySaver,
    Send,
    SqliteSaver,
    StateGraph,
    interrupt,
)
from aiograph.cache.memory import InMemoryCache
from aiograph.config import record_usage
from aiograph.errors import BudgetExceededError, StaleResultsWarning
from tests.support import Counted, Log, line, thread

pytestmark = pytest.mark.filterwarnings("error::aiograph.errors.StaleResultsWarning")
PROMPT = "v1"


class Job:
    """Three stages, of which the second has a prompt."""

    def __init__(self, saver):
        self.saver, self.calls, self.broken = saver, Counter(), set()

    def graph(self, prompt="v1", first="read"):
        def stage(name, text):
            def call(state):
                self.calls[name] += 1
                record_usage(calls=1)
                if (name, state["value"]) in self.broken:
                    raise ConnectionError
                return {"log": [text]}

            return name, call

        return line(stage("read", first), stage("sum", prompt), stage("tag", "tag")).compile(self.saver)

    def run(self, values, prompt="v1", first="read", **options):
        self.calls.clear()
        return self.graph(prompt, first).batch([{"value": v} for v in values], name="job", **options)


@pytest.fixture(params=["memory", "sqlite"])
def job(request, tmp_path):
    with InMemorySaver() if request.param == "memory" else SqliteSaver(tmp_path / "t.db") as saver:
        yield Job(saver)


def texts(results):
    return [result and result["log"][1] for result in results]


def test_a_key_finds_an_item_wherever_it_stands(job):
    job.run("bcd", key=itemgetter("value"))
    assert [result["value"] for result in job.run("adcb", key=itemgetter("value"))] == [*"adcb"]
    assert job.calls == {"read": 1, "sum": 1, "tag": 1}
    assert len(job.saver.list_threads(metadata={"batch_key": "c"})) == 1


def test_only_the_failed_items_run(job):
    job.broken = {("sum", "b")}
    job.run("ab", return_exceptions=True)
    job.broken = set()
    assert texts(job.run("abc", only_failed=True)) == ["v1", "v1", None]
    assert job.calls == {"sum": 1, "tag": 1}


def test_changed_code_is_told_and_can_be_rerun_from_its_node(job):
    job.run("ab")
    with pytest.warns(StaleResultsWarning, match="code of 'sum' has changed.*rerun_from='sum'"):
        assert texts(job.run("abc", "v2")) == ["v1", "v1", "v2"]
    for prompt in ("v2", "v3", "v2"):
        assert job.run("abc", prompt, rerun_from="sum")[0] == {"log": ["read", prompt, "tag"], "value": "a"}
        assert job.calls == {"sum": 3, "tag": 3}
        assert (
            texts(job.run("abc", prompt, rerun_from="sum")) == texts(job.run("abc", prompt)) == [prompt] * 3
        )
        assert not job.calls


def test_a_rerun_that_was_stopped_pays_for_nothing_twice(job):
    job.run("abc")
    with pytest.raises(BudgetExceededError):
        job.run("abcd", "v2", rerun_from="sum", budget=Budget(calls=3), max_concurrency=1)
    first = job.calls.copy()
    assert texts(job.run("abcd", "v2", rerun_from="sum")) == ["v2"] * 4
    assert first + job.calls == {"read": 1, "sum": 4, "tag": 4}


def test_only_a_node_that_has_run_is_stale_and_it_stays_so(job):
    with pytest.raises(BudgetExceededError):
        job.run("a", budget=Budget(calls=1))
    assert texts(job.run("a", "v2")) == texts(job.run("a", "v2")) == ["v2"]
    for options in ({"rerun_from": "sum"}, {}):
        with pytest.warns(StaleResultsWarning, match="code of 'read' has"):
            job.run("a", "v2", first="new", **options)


def test_a_global_prompt_counts_and_a_counter_does_not(monkeypatch):
    graph = line(("a", Counted("a")), ("b", lambda state: {"log": [PROMPT]})).compile(InMemorySaver())
    assert graph.batch([{}], name="b") == graph.batch([{}], name="b")
    monkeypatch.setitem(globals(), "PROMPT", "v2")
    with pytest.warns(StaleResultsWarning, match="code of 'b' has"):
        graph.batch([{}], name="b")


def _prompted(state):
    record_usage(calls=1)
    return {"log": [PROMPT]}


def test_a_rerun_takes_nothing_from_the_cache_that_the_old_code_made(monkeypatch):
    policy = CachePolicy(key_func=lambda state: state["value"] % 2)
    builder = line(("a", _prompted), ("b", _prompted), cache_policy=policy)
    graph, items = builder.compile(InMemorySaver(), cache=InMemoryCache()), [{"value": n} for n in range(4)]
    graph.batch(items, name="b")
    monkeypatch.setitem(globals(), "PROMPT", "v2")
    with pytest.raises(BudgetExceededError):
        graph.batch(items, name="b", rerun_from="a", budget=Budget(calls=1), max_concurrency=1)
    results = graph.batch(items, name="b", rerun_from="a", budget=(rest := Budget(calls=99)))
    assert [result["log"] for result in results] == [["v2", "v2"]] * 4 and rest.spent == {"calls": 3}
    assert graph.invoke(items[0], thread())["log"] == ["v2", "v2"]


def _in_a_class(prompt):
    class Stage:
        text = prompt

        def ask(self):
            return self.text

        def __call__(self, state):
            return {"log": [self.ask()]}

    return line(("agent", Stage()))


def _in_an_agent(prompt):
    model = pytest.importorskip("langchain_core.language_models").FakeListChatModel(responses=["ok"])
    from aiograph.prebuilt import create_react_agent

    return create_react_agent(model, [], prompt=prompt).builder


@pytest.mark.parametrize("build", [_in_a_class, _in_an_agent])
def test_a_prompt_counts_in_a_class_and_in_an_agent(build):
    saver, items = InMemorySaver(), [{"messages": ["hi"]} if build is _in_an_agent else {}]
    for _ in range(2):
        build("v1").compile(saver).batch(items, name="b")
    with pytest.warns(StaleResultsWarning, match="code of 'agent' has"):
        build("v2").compile(saver).batch(items, name="b")


def test_a_client_in_the_context_hides_no_change_from_a_rerun(job):
    job.run("a")
    for size, calls in [("small", 1), ("small", 0), ("large", 1)]:
        job.run("a", rerun_from="tag", context=Context({"size": size}, threading.Lock()))
        assert job.calls["tag"] == calls


def test_a_rerun_redoes_the_finished_part_of_a_stopped_step():
    def graph(prompt):
        builder = StateGraph(Log).add_node("each", lambda _: record_usage(calls=1) or {"log": [prompt]})
        return builder.add_conditional_edges(START, lambda _: [Send("each", {})] * 3).compile(saver)

    saver = InMemorySaver()
    with pytest.raises(BudgetExceededError):
        graph("v1").batch([{}], {"max_concurrency": 1}, name="b", budget=Budget(calls=2))
    assert graph("v2").batch([{}], name="b", rerun_from="each") == [{"log": ["v2"] * 3}]


def test_an_item_that_was_answered_after_a_rerun_gives_its_new_result():
    def graph(prompt):
        return line(("a", lambda _: {"log": [prompt, interrupt("?")]})).compile(saver)

    saver = InMemorySaver()
    for prompt in ("v1", "v2"):
        graph(prompt).batch([{}], name="b", rerun_from="a")
        graph(prompt).invoke(Command(resume="yes"), thread(saver.list_threads()[0].thread_id))
        assert graph(prompt).batch([{}], name="b", rerun_from="a") == [{"log": [prompt, "yes"]}]


def test_what_cannot_be_done_says_why(job):
    for options, message in [
        ({"rerun_from": "summ"}, "unknown node 'summ'.*'sum'"),
        ({"key": "value"}, "takes a function"),
        ({"key": lambda item: None}, "must return a string"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            job.run("a", **options)
    with pytest.raises(ValueError, match="Pass name="):
        job.graph().batch([{}], only_failed=True)
    job.run("a", durability="exit")
    with pytest.raises(ValueError, match="pruned or not stored"):
        job.run("a", "v2", rerun_from="sum")


@dataclass
class Context:
    model: str
    user: str = ""


@pytest.mark.parametrize("make", [dict, Context])
def test_a_cached_result_depends_on_its_version_and_the_keys_that_it_names(make):
    cache, calls = InMemoryCache(), []

    def call(version=1, model="small", user="ann", language="en", names=("model",)):
        policy = CachePolicy(version=version, context=names, configurable=["language"])
        graph = line(("a", _count), cache_policy=policy).compile(cache=cache)
        calls.clear()
        graph.invoke({}, {"language": language, "calls": calls}, context=make(model=model, user=user))
        return len(calls)

    assert [call(), call(), call(user="bob")] == [1, 0, 0]
    assert [call(version=2), call(model="large"), call(language="de"), call()] == [1, 1, 1, 0]
    with pytest.raises(TypeError, match="list of names"):
        call(names="model")
    if make is Context:
        with pytest.raises(ValueError, match=r"'modle', which the context lacks.*'model'"):
            call(names=["modle"])


def _count(state, config):
    config["configurable"]["calls"].append(1)
