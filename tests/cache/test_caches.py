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
