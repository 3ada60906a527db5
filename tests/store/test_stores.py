import asyncio
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import aiosqlite
import pytest
from langchain_core.embeddings import Embeddings
from langgraph.store import base as their_base
from langgraph.store.memory import InMemoryStore as TheirStore

from aiograph.cache.sqlite import SqliteCache
from aiograph.checkpoint.sqlite import SqliteSaver
from aiograph.errors import FormatVersionError, StorageError
from aiograph.graph import START, StateGraph
from aiograph.store.base import BaseStore, GetOp, InvalidNamespaceError, PutOp, get_text_at_path
from aiograph.store.memory import InMemoryStore
from aiograph.store.postgres import PostgresStore
from aiograph.store.sqlite import AsyncSqliteStore, SqliteStore
from aiograph.types import CachePolicy
from tests.postgres_server import shared_server

ITEMS = {
    (("u", "ann"), "1"): {"text": "aab", "n": 1, "tags": ["x"], "who": {"age": 3, "cat": True}},
    (("u", "ann"), "2"): {"text": "bbb", "n": 2, "tags": ["x", "y"]},
    (("u", "anna", "old"), "1"): {"text": "abcc", "n": 3.5},
    (("v%", "old"), "1"): {"text": "c", "n": 4},
}


def letters(texts):
    return [[text.count(letter) for letter in "abc"] for text in texts]


async def aletters(texts):
    return letters(texts)


class Letters(Embeddings):
    def embed_documents(self, texts):
        return letters(texts)

    def embed_query(self, text):
        return letters([text])[0]


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def make(request, tmp_path):
    if request.param == "postgres":
        url = shared_server().new_database()
        return lambda **kw: PostgresStore(url, **kw)
    return InMemoryStore if request.param == "memory" else lambda **kw: SqliteStore(tmp_path / "db", **kw)


def filled(store):
    for (namespace, key), value in ITEMS.items():
        store.put(namespace, key, value)
    return store


def test_searches_and_listings_as_in_langgraph(make):
    ours, theirs = filled(make()), filled(TheirStore())
    filters = [
        None,
        {"n": 2},
        {"n": {"$gt": 1, "$lte": 3.5}},
        {"tags": ["x"]},
        {"who": {"age": 3}},
        {"n": {"$ne": 1}},
    ]
    for prefix in [(), ("u",), ("u", "ann"), ("v%",), ("v",)]:
        for filter in filters:
            a, b = (
                {(i.namespace, i.key): i.value for i in s.search(prefix, filter=filter)}
                for s in (ours, theirs)
            )
            assert a == b
    for options in [
        {},
        {"prefix": ("u", "*")},
        {"suffix": ("old",)},
        {"max_depth": 1},
        {"limit": 1, "offset": 1},
    ]:
        assert ours.list_namespaces(**options) == theirs.list_namespaces(**options)


@pytest.mark.parametrize("embed", [letters, aletters, Letters()])
async def test_semantic_search_as_in_langgraph(make, embed):
    ours = filled(make(index={"embed": embed, "dims": 3, "fields": ["text"]}))
    theirs = filled(TheirStore(index={"embed": letters, "dims": 3, "fields": ["text"]}))
    for store in (ours, theirs):
        await store.aput(("u",), "hidden", {"text": "a"}, index=False)
        await store.aput(("u",), "parts", {"parts": ["c", "aaaab"]}, index=["parts[*]"])
    expected = [(i.value, pytest.approx(i.score, abs=1e-6)) for i in theirs.search(("u",), query="a")]
    assert [(i.value, i.score) for i in ours.search(("u",), query="a")] == expected
    assert [(i.value, i.score) for i in await ours.asearch(("u",), query="a", offset=1, limit=2)] == expected[
        1:3
    ]


@pytest.mark.parametrize(
    "path", ["$", "a", "a.b", "l[*].x", "l[0]", "l[-1].x", "l[5]", "{a.b,c}", "*", "no.b"]
)
def test_paths_as_in_langgraph(path):
    value = {"a": {"b": "é"}, "c": 1, "l": [{"x": "1"}, {"x": "2"}]}
    assert get_text_at_path(value, path) == their_base.get_text_at_path(value, path)


async def test_values_come_back_equal_and_independent(make):
    store, value = make(), {"pairs": {("a", 1)}, "day": date(2025, 1, 2), "list": [1]}
    await store.aput(("a",), "k", value)
    first = store.get(("a",), "k")
    assert first.value == value
    value["list"].append(2)
    first.value["list"].append(3)
    assert (await store.aget(("a",), "k")).value["list"] == [1]
    store.put(("a",), "k", {})
    assert store.get(("a",), "k").created_at == first.created_at
    assert store.batch([PutOp(("a",), "k", None), GetOp(("a",), "k")]) == [None, None]
    assert await store.alist_namespaces() == []


def test_expiry(make):
    store, minutes = make(ttl={"default_ttl": 10}), 0
    store._now = lambda: 1e9 + minutes * 60
    for key in ("read", "peeked"):
        store.put(("a",), key, {})
    store.put(("a",), "kept", {}, ttl=None)
    minutes = 9
    assert store.get(("a",), "read")
    assert store.get(("a",), "peeked", refresh_ttl=False)
    minutes = 11
    assert {item.key for item in store.search(("a",), refresh_ttl=False)} == {"read", "kept"}
    minutes = 20
    assert store.sweep_ttl() == 2


@pytest.mark.parametrize("namespace", [(), ("a.b",), ("",), (1,), "users"])
def test_bad_namespaces(make, namespace):
    with pytest.raises(InvalidNamespaceError):
        make().put(namespace, "k", {})


def test_mistakes_are_named(make):
    with pytest.raises(ValueError, match="Did you mean 'fields'"):
        make(index={"embed": letters, "field": ["text"]})
    with pytest.raises(ValueError, match="has 3 numbers"):
        make(index={"embed": letters, "dims": 4}).put(("a",), "k", {"a": 1})
    with pytest.raises(ValueError, match=r"no operator '\$gth'"):
        filled(make()).search((), filter={"n": {"$gth": 1}})


def test_threads_and_loops_share_a_store(make):
    store = make()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: asyncio.run(store.aput(("a",), n, {"n": n})), range(20)))
    assert len(store.search(("a",), limit=99)) == 20


async def test_a_subclass_needs_only_the_batches():
    class Echo(BaseStore):
        def batch(self, ops):
            return list(ops)

        async def abatch(self, ops):
            return list(ops)

    assert Echo().get(("a",), 1) == await Echo().aget(("a",), "1") == GetOp(("a",), "1", True)
    with pytest.raises(NotImplementedError, match="Echo does not expire"):
        Echo().put(("a",), "k", {}, ttl=1)


async def test_a_file_outlives_a_program_that_does_not_close_it(tmp_path):
    path = tmp_path / "db"
    program = f"""
import asyncio
from aiograph.store.sqlite.aio import AsyncSqliteStore
store = AsyncSqliteStore({str(path)!r})
asyncio.run(store.aput(("a",), "k", {{"n": 1}}))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    async with aiosqlite.connect(path) as connection, AsyncSqliteStore(connection) as store:
        assert store.get(("a",), "k").value == {"n": 1}
    connection = sqlite3.connect(path, isolation_level=None)
    assert (await SqliteStore(connection).aget(("a",), "k")).value == {"n": 1}
    connection.execute("INSERT INTO aiograph_store_version VALUES (99)")
    connection.close()
    with pytest.raises(FormatVersionError, match="Upgrade aiograph"):
        SqliteStore(path).setup()


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(StorageError, match="nowhere"):
        SqliteStore(tmp_path / "nowhere" / "db").setup()


def test_a_saver_a_store_and_a_cache_share_a_file(tmp_path):
    def count(state, store):
        store.put(("runs",), len(store.search(("runs",))), {})
        return {"done": True}

    path = tmp_path / "db"
    builder = StateGraph(dict).add_node(count, cache_policy=CachePolicy()).add_edge(START, "count")
    with SqliteSaver(path) as saver, SqliteStore(path) as store:
        graph = builder.compile(checkpointer=saver, store=store, cache=SqliteCache(path=path))
        for thread in "ab":
            assert graph.invoke({}, {"configurable": {"thread_id": thread}}) == {"done": True}
        assert len(store.search(("runs",))) == 1


def test_a_filter_follows_a_path_unless_the_value_has_that_very_key(tmp_path):
    store = SqliteStore(tmp_path / "db")
    values = {"path": {"user": {"role": "admin"}}, "key": {"user.role": "admin"}, "other": {"user": "admin"}}
    for key, value in values.items():
        store.put(("a",), key, value)
    assert {item.key for item in store.search(("a",), filter={"user.role": "admin"})} == {"path", "key"}
