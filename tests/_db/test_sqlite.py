"""Connections that are given, shared or read-only, and the threads that serve them."""

import asyncio
import os
import sqlite3
import threading
from contextlib import AsyncExitStack, closing

import aiosqlite
import pytest

from aiograph._waits import run_blocking
from aiograph.cache.sqlite import SqliteCache
from aiograph.checkpoint import AsyncSqliteSaver, SqliteSaver
from aiograph.errors import StorageError
from aiograph.store.sqlite import AsyncSqliteStore, SqliteStore
from tests.checkpoint.programs import echo
from tests.support import run_python, thread


async def connect(stack, library, target):
    if library is aiosqlite:
        return await stack.enter_async_context(aiosqlite.connect(target, uri=True))
    return stack.enter_context(closing(sqlite3.connect(target, uri=True, check_same_thread=False)))


@pytest.mark.parametrize("library", [sqlite3, aiosqlite])
async def test_a_read_only_connection_is_not_written_through(tmp_path, library):
    with SqliteSaver(path := tmp_path / "db") as saver, SqliteStore(path) as store:
        echo(saver).invoke({}, thread())
        store.put(("a",), "k", {"n": 1})
    async with AsyncExitStack() as stack:
        connection = await connect(stack, library, f"file:{path}?mode=ro")
        graph, store = echo(AsyncSqliteSaver(connection)), AsyncSqliteStore(connection)
        with pytest.raises(StorageError, match="cannot be changed"):
            await graph.ainvoke({}, thread())
        with pytest.raises(StorageError, match="cannot be changed"):
            await store.adelete(("a",), "k")
        assert (await graph.aget_state(thread())).values == {"log": ["n"]}
        assert (await store.aget(("a",), "k")).value == {"n": 1}


@pytest.mark.parametrize("library", [sqlite3, aiosqlite])
async def test_a_connection_to_memory_is_the_database(library):
    async with AsyncExitStack() as stack:
        connection = await connect(stack, library, ":memory:")
        for count in (1, 2):
            async with AsyncSqliteSaver(connection) as saver, AsyncSqliteStore(connection) as store:
                assert await echo(saver).ainvoke({}, thread()) == {"log": ["n"] * count}
                await store.aput(("a",), str(count), {})
                assert len(await store.asearch(("a",))) == count
        query = "SELECT thread_id, count(*) FROM aiograph_threads, aiograph_store"
        rows = await connection.execute_fetchall(query) if library is aiosqlite else connection.execute(query)
        assert [*rows] == [("1", 2)]


async def test_stores_on_a_connection_that_is_tied_to_its_thread_work_from_any():
    with closing(sqlite3.connect(":memory:")) as connection:
        one, other = SqliteStore(connection), SqliteStore(connection)
        await asyncio.to_thread(one.put, ("a",), "k", {"n": 1})
        assert other.get(("a",), "k").value == {"n": 1}


@pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="needs two users")
def test_a_reader_without_the_right_to_write_sees_later_writes():
    program = """
        import os, pathlib, tempfile
        from aiograph.checkpoint import SqliteSaver
        from tests.checkpoint.programs import echo, thread

        def write(names):
            with SqliteSaver(path, synchronous="OFF") as saver:
                for name in names:
                    echo(saver).invoke({"log": []}, thread(name))
                    echo(saver).get_state(thread(name))

        def count():
            os.seteuid(65534)
            try:
                return sum(echo(reader).get_state(thread(t.thread_id)).values == {"log": ["n"]}
                           for t in reader.list_threads())
            finally:
                os.seteuid(0)

        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o755)
            path = f"{folder}/db"
            pathlib.Path(path).as_uri()  # It imports a module, which the other user may be unable to read.
            write(["first"])
            reader = SqliteSaver(path, read_only=True)
            before = count()
            write(range(200))
            print(before, count())
    """
    assert run_python(program) == "1 201\n"


def test_a_file_has_one_connection_that_writes_and_it_syncs_fully(tmp_path, monkeypatch):
    statements, real = {}, sqlite3.connect

    def traced(*args, **options):
        connection = real(*args, **options)
        connection.set_trace_callback(statements.setdefault(connection, []).append)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    with SqliteSaver(path := tmp_path / "db") as saver, SqliteStore(path) as store:
        echo(saver).invoke({}, thread())
        store.put(("a",), "k", {}, ttl=5)
        store.get(("a",), "k")
        SqliteCache(path).set({(("a",), "k"): (1, None)})
        [writer] = [each for each, seen in statements.items() if "BEGIN IMMEDIATE" in seen]
        assert writer.execute("PRAGMA fullfsync").fetchall() == [(1,)]


def test_a_new_file_at_the_same_path_is_a_new_database(tmp_path):
    old = SqliteStore(path := tmp_path / "db")
    old.put(("a",), "old", {})
    for each in tmp_path.iterdir():
        each.unlink()
    with SqliteStore(path) as new:
        new.put(("a",), "new", {})
        assert [item.key for item in new.search(("a",))] == ["new"] and path.exists()


async def test_many_calls_at_once_need_few_threads_and_one_bad_call_fails_alone(tmp_path):
    async with AsyncSqliteStore(tmp_path / "db") as store:
        before, most = threading.active_count(), 0

        async def use(key):
            nonlocal most
            await store.aput(("a",), key, {"key": key})
            most = max(most, threading.active_count())
            return (await store.aget(("a",), key)).value["key"]

        keys = [*map(str, range(400))]
        *results, bad = await asyncio.gather(*map(use, [*keys, "\ud800"]), return_exceptions=True)
        assert results == keys and isinstance(bad, ValueError)
        assert max(most, threading.active_count()) - before <= 12


def test_the_async_methods_need_no_loop_in_a_sync_call(tmp_path):
    store, cache, key = SqliteStore(tmp_path / "db"), SqliteCache(tmp_path / "db"), (("a",), "k")

    async def use():
        await store.aput(*key, {"n": 1})
        await cache.aset({key: (2, None)})
        return (await store.aget(*key)).value, await cache.aget([key]), threading.active_count()

    before = threading.active_count()
    *results, threads = run_blocking(use())
    assert results == [{"n": 1}, {key: 2}] and threads <= before


def test_reads_go_on_after_a_loop_ends_in_the_middle_of_one(tmp_path):
    program = """
        import asyncio, sys, threading
        from aiograph._db.base import Schema
        from aiograph._db.sqlite import SqliteDatabase

        def slow(sql):
            reading.set()
            return go_on.wait()

        async def abandon():
            read = asyncio.ensure_future(database.aread(slow))
            await asyncio.to_thread(reading.wait)
            threading.Timer(0.1, go_on.set).start()

        threading.excepthook = print
        reading, go_on = threading.Event(), threading.Event()
        database = SqliteDatabase(sys.argv[1], Schema("version", [[]]))
        database.read(lambda sql: None)
        asyncio.run(abandon())
        print(asyncio.run(database.aread(slow)))
    """
    assert run_python(program, str(tmp_path / "db")) == "True\n"


def test_the_newest_threads_are_listed_without_reading_the_others(tmp_path, monkeypatch):
    def counted(*args, **options):
        (connection := real(*args, **options)).set_progress_handler(lambda: work.append(None), 100)
        return connection

    with SqliteSaver(path := tmp_path / "db") as saver:
        echo(saver).invoke({}, thread())
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("DROP INDEX aiograph_threads_newest")  # As in a file from before there was one.
        old = "INSERT INTO aiograph_threads (thread_id, status, updated_at) VALUES (:n, 'done', :n)"
        connection.executemany(old, ({"n": n} for n in range(2, 20_000)))
    work, real = [], sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", counted)
    with SqliteSaver(path) as saver:
        work.clear()
        assert [info.thread_id for info in saver.list_threads(limit=2)] == ["1", "19999"]
        assert len(work) < 10
