import asyncio

import pytest

from aiograph.cache.memory import InMemoryCache
from aiograph.cache.sqlite import SqliteCache
from aiograph.types import Command, Overwrite, Send

A, B = (("a", "b"), "k"), (("a,b",), "k")


@pytest.fixture(params=["memory", "sqlite"])
def cache(request, tmp_path):
    return InMemoryCache() if request.param == "memory" else SqliteCache(path=tmp_path / "db")


async def test_values_come_back_equal_and_independent(cache):
    def value():
        return [Command(update={"x": Overwrite([(1, 2)])}, goto=[Send("n", {1})]), []]

    given = value()
    await cache.aset({A: (given, None)})
    given[1].append(1)
    cache.get([A])[A][1].append(2)
    assert await cache.aget([A, B]) == {A: value()}


def test_expiry(cache):
    cache._now = lambda: 100
    cache.set({A: (1, 5), B: (None, None)})
    assert cache.get([A, B]) == {A: 1, B: None}
    cache._now = lambda: 105
    assert cache.get([A, B]) == {B: None}


async def test_clear(cache):
    cache.set({A: (1, None), B: (2, None)})
    await cache.aclear([A[0]])
    cache.clear([])
    assert cache.get([A, B]) == {B: 2}
    cache.clear()
    assert cache.get([A, B]) == {}


def test_a_file_is_shared(tmp_path):
    SqliteCache(path=tmp_path / "db").set({A: (1, None)})
    assert SqliteCache(path=tmp_path / "db").get([A]) == {A: 1}


async def test_calls_at_once_each_get_their_own_copy_and_one_may_leave(tmp_path):
    cache, keys = SqliteCache(tmp_path / "db"), [((str(n % 2),), str(n)) for n in range(100)]
    await asyncio.gather(*(cache.aset({key: ([key[1]], None)}) for key in keys[1:]))
    leaving, *calls = [asyncio.ensure_future(cache.aget([key])) for key in [keys[1], *keys, keys[1]]]
    await asyncio.sleep(0)
    leaving.cancel()
    missing, *found, again = await asyncio.gather(*calls)
    assert (missing, found) == ({}, [{key: [key[1]]} for key in keys[1:]])
    assert again == found[0] and again[keys[1]] is not found[0][keys[1]]


async def test_the_async_calls_use_a_subclasss_own_methods(tmp_path):
    class Prefixed(SqliteCache):
        def get(self, keys):
            return {key: f"got {value}" for key, value in super().get(keys).items()}

        def set(self, pairs):
            super().set({key: (f"set {value}", ttl) for key, (value, ttl) in pairs.items()})

    cache, key = Prefixed(tmp_path / "db"), (("a",), "k")
    await cache.aset({key: (1, None)})
    assert await cache.aget([key]) == {key: "got set 1"}
