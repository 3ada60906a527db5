import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from aiograph._db.postgres import PostgresSql
from aiograph.checkpoint import InMemorySaver, SqliteSaver, open_saver
from aiograph.checkpoint.base import threads_of
from aiograph.checkpoint.postgres import PostgresSaver
from aiograph.checkpoint.postgres.aio import AsyncPostgresSaver
from aiograph.config import record_usage
from aiograph.errors import DamagedDataError, FormatVersionError, StorageError
from aiograph.limits import Limit
from aiograph.store.postgres import PostgresStore
from aiograph.store.postgres.aio import AsyncPostgresStore
from tests.checkpoint.programs import child, echo, history, start_together, tangle, text
from tests.postgres_server import PostgresServer, execute, free_port, shared_server
from tests.support import Gate, line, run_python, thread


async def test_it_opens_in_the_ways_that_langgraphs_does(url):
    import psycopg
    from psycopg.rows import dict_row

    pools = pytest.importorskip("psycopg_pool")
    settings = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    with (
        psycopg.connect(url, **settings) as conn,
        pools.ConnectionPool(url, kwargs=settings, open=False) as pool,
    ):
        async with await psycopg.AsyncConnection.connect(url) as aconn:
            for given in (conn, pool, aconn, pools.AsyncConnectionPool(url, open=False)):
                async with AsyncPostgresSaver(given) as saver, AsyncPostgresStore(given) as store:
                    await saver.setup()
                    await store.setup()
                    await echo(saver).ainvoke({"log": []}, thread())
                    assert saver.conn is given and not conn.closed
    with PostgresSaver.from_conn_string(url, pipeline=True) as saver:
        saver.setup()
        assert echo(saver).get_state(thread()).values == {"log": ["n"] * 4}


def test_bad_addresses_are_explained_without_the_password(url):
    nobody = f"postgresql://ann:secret@127.0.0.1:{free_port()}/app"
    for action, kind, message in [
        (lambda: echo(open_saver(nobody)).invoke({}, thread()), StorageError, "Cannot connect to .*/app"),
        (lambda: PostgresSaver("postgresql+psycopg://ann:secret@db/app"), ValueError, "Write it as"),
        (lambda: SqliteSaver(nobody), ValueError, "open_saver"),
        (lambda: open_saver("mysql://ann:secret@db"), ValueError, "no saver for this mysql"),
        (lambda: PostgresSaver(url, pipe=object()), TypeError, "`pipe`"),
        (lambda: PostgresSaver(object()), TypeError, "psycopg 3 connection"),
        (lambda: PostgresSaver(url, pool_size=0), ValueError, "pool_size"),
        (lambda: PostgresStore(url, pool_config={"kwargs": {}}), ValueError, "'kwargs'"),
    ]:
        with pytest.raises(kind, match=message) as caught:
            action()
        assert "secret" not in str(caught.value)


def test_the_driver_is_imported_on_use(monkeypatch):
    program = "import sys, aiograph.checkpoint.postgres.aio, aiograph.store.postgres, aiograph.limits"
    assert run_python(f"{program}; print('psycopg' in sys.modules)") == "False\n"
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ImportError, match=r"pip install .*\[postgres\]"):
        open_saver("postgresql://127.0.0.1/app")


def test_many_set_up_the_tables_at_once(url):
    users = [kind(url) for kind in (PostgresSaver, PostgresStore) for _ in range(6)]
    with ThreadPoolExecutor(len(users)) as pool:
        list(pool.map(lambda user: (user.setup(), user.close()), users))
    assert execute(url, "SELECT version FROM aiograph_format") == [(2,)]


def test_langgraphs_tables_are_pointed_out_and_a_schema_avoids_them(url):
    execute(
        url, "CREATE TABLE checkpoint_migrations (v int); CREATE TABLE checkpoints AS SELECT 1 AS thread_id"
    )
    with pytest.raises(FormatVersionError, match=r"LangGraph.*search_path"):
        PostgresSaver(url).setup()
    execute(url, "CREATE SCHEMA own")
    with PostgresSaver(f"{url}?options=-csearch_path%3Down") as saver:
        echo(saver).invoke({"log": []}, thread())
    assert execute(url, "SELECT thread_id FROM own.aiograph_threads") == [("1",)]


def test_the_error_of_a_full_disk_and_then_space_again(url):
    with PostgresSaver(url) as saver:
        echo(saver).invoke({}, thread())
        execute(
            url,
            """CREATE FUNCTION no_space() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
            CREATE TRIGGER no_space BEFORE INSERT ON aiograph_checkpoints EXECUTE FUNCTION no_space()""",
        )
        with pytest.raises(StorageError, match=r"127\.0\.0\.1.*free some space"):
            echo(saver).invoke({"log": ["lost"]}, thread())
        execute(url, "DROP FUNCTION no_space CASCADE")
        assert echo(saver).invoke({}, thread(), on_busy="reject") == {"log": ["n", "n"]}


def test_damaged_bytes_are_noticed(url):
    with PostgresSaver(url) as saver:
        echo(saver).invoke({"log": [text(1)]}, thread())
        execute(url, "UPDATE aiograph_pieces SET body = set_bit(body, 80, 1 - get_bit(body, 80))")
        with pytest.raises(DamagedDataError, match=r"thread '1' in postgresql://.*checksum"):
            echo(saver).get_state(thread())


def test_a_user_who_may_only_read(url):
    with PostgresSaver(url) as saver:
        echo(saver).invoke({"log": []}, thread())
    execute(url, "CREATE ROLE viewer LOGIN; GRANT SELECT ON ALL TABLES IN SCHEMA public TO viewer")
    with PostgresSaver(url.replace("postgres@", "viewer@")) as saver:
        assert echo(saver).get_state(thread()).values == {"log": ["n"]}
        with pytest.raises(StorageError, match=r"permission denied.*as a user who may write"):
            echo(saver).invoke({"log": []}, thread())


async def test_a_thousand_runs_share_a_few_connections_and_one_bad_run_fails_alone(url):
    async with AsyncPostgresSaver(url, pool_size=2) as saver:
        graph = echo(saver)

        async def run(name):
            await graph.ainvoke({"log": [name]}, thread(name))
            return (await graph.aget_state(thread(name))).values["log"][0]

        names = [text(0, 20_000), *map(str, range(1000))]
        refused, *results = await asyncio.gather(*map(run, names), return_exceptions=True)
        assert results == names[1:] and "under 2,000 bytes" in str(refused)
        ours = "application_name = 'aiograph' AND datname = current_database()"
        assert 0 < execute(url, f"SELECT count(*) FROM pg_stat_activity WHERE {ours}")[0][0] <= 3


@pytest.mark.parametrize("applied", [True, False])
def test_every_commit_loses_its_connection_once(url, applied, monkeypatch):
    commits = []

    def breaking(method):
        def commit(sql, *statement):
            if sql.is_idle and not statement:
                return None
            commits.append(None)
            if len(commits) % 2:
                if applied:
                    method(sql, *statement)
                sql.all("SELECT pg_terminate_backend(pg_backend_pid())")
            return method(sql, *statement)

        return commit

    reference = tangle(InMemorySaver(), rounds=1)
    expected = reference.invoke({"round": 0}, thread())
    with PostgresSaver(url) as saver:
        for name in ("commit", "only"):
            monkeypatch.setattr(PostgresSql, name, breaking(getattr(PostgresSql, name)))
        graph = tangle(saver, rounds=1)
        assert graph.invoke({"round": 0}, thread()) == expected
        assert history(graph) == history(reference)
        assert [record.status for record in saver.list_runs("1")] == ["done"]
        saver.copy_thread("1", "2")
        assert saver.prune(["2"], keep_last=1) > 0 and history(graph, "2") == [expected]
        saver.delete_thread("1")
        assert [info.thread_id for info in saver.list_threads()] == ["2"]


async def test_runs_go_on_through_crashes_of_the_server():
    expected = await tangle(InMemorySaver()).ainvoke({"round": 0}, thread())
    with PostgresServer() as server:
        calls, reached = [], asyncio.Event()

        def on_call(name):
            calls.append(name)
            if len(calls) % 200 == 0:
                reached.set()

        async with AsyncPostgresSaver(server.url()) as saver, AsyncPostgresStore(server.url()) as store:
            await store.aput(("notes",), "a", {"n": 1})
            graph = tangle(saver, on_call)
            runs = asyncio.gather(
                *(graph.ainvoke({"round": 0}, thread(n), durability="sync") for n in range(20))
            )
            for crash in (True, False):
                await reached.wait()
                await asyncio.to_thread(server.stop, crash)
                reached.clear()
                await asyncio.to_thread(server.start)
            assert await runs == [expected] * 20 and len(calls) == 20 * 39
            assert [(await graph.aget_state(thread(n))).values for n in range(20)] == [expected] * 20
            assert (await store.aget(("notes",), "a")).value == {"n": 1}


async def test_a_long_outage_fails_the_run_and_the_same_saver_goes_on_afterwards():
    with PostgresServer() as server:
        async with AsyncPostgresSaver(server.url(), reconnect_timeout=0.1) as saver:
            gate = Gate()
            graph = line("a", ("gate", gate)).compile(checkpointer=saver)
            run = asyncio.ensure_future(graph.ainvoke({"log": []}, thread(), durability="sync"))
            await gate.reached.wait()
            server.stop()
            gate.open.set()
            with pytest.raises(StorageError, match=f"127.0.0.1:{server.port}"):
                await run
            server.start()
            assert await graph.ainvoke(None, thread()) == {"log": ["a", "gate"]}


def test_a_writer_that_stalls_inside_a_commit_loses_its_locks(url):
    with PostgresSaver(url, lease=1) as stalled, PostgresSaver(url) as saver:
        echo(saver).invoke({"log": []}, thread())
        with (
            pytest.raises(StorageError, match="Lost the connection"),
            threads_of(stalled).backend.write(True) as rows,
        ):
            rows.threads(["1"])
            assert echo(saver).invoke({"log": []}, thread()) == {"log": ["n", "n"]}


def test_processes_and_a_store_behind_a_pooler(url):
    with shared_server().pooler(url) as pooled, ExitStack() as stack:
        processes = [stack.enter_context(child("append", pooled, name, 10)) for name in "abc"]
        start_together(processes)
        with PostgresStore(pooled) as store:
            for n in range(300):
                store.put(("n",), str(n), {"n": n})
            assert [item.key for item in store.search(("n",), offset=298)] == ["1", "0"]
        assert [process.wait() for process in processes] == [0] * 3
        assert (
            len(echo(stack.enter_context(open_saver(pooled))).get_state(thread("shared")).values["log"]) == 60
        )


def test_processes_keep_to_one_quota(url):
    line("n", limit=Limit(rate=1, name="makes the table", db=url)).compile().invoke({})
    execute(  # The server's own record of each allowance, which the ledger drops when it expires.
        url,
        """CREATE TABLE totals (spent float8);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO totals SELECT sum(weight) FROM aiograph_limits WHERE name = ''api'';
            RETURN NULL; END';
        CREATE TRIGGER note AFTER INSERT ON aiograph_limits EXECUTE FUNCTION note()""",
    )
    with ExitStack() as stack:
        processes = [stack.enter_context(child("limited", url, 7)) for _ in range(3)]
        start_together(processes)
        starts = sorted(float(when) for process in processes for when in process.stdout)
    assert len(starts) == 21 and starts[-1] - starts[0] > 3 * 0.2  # Apart, each would need one period.
    assert execute(url, "SELECT max(spent) FROM totals")[0][0] <= 5 + 1e-6


async def test_a_shared_limit_is_corrected_by_usage_and_keeps_names_apart(url):
    def limited(action, weight, name="api"):
        limit = Limit(rate=100, per=3600, weight=weight, usage="tokens", name=name, db=url)
        return line(("call", action), limit=limit).compile().ainvoke({"log": []})

    first, second = Gate(), Gate()

    async def cheap(state):
        await first(state)
        record_usage({"tokens": 10})

    runs = [asyncio.ensure_future(limited(cheap, 80))]
    await first.reached.wait()
    runs.append(asyncio.ensure_future(limited(second, 90)))
    await limited(lambda state: None, 100, name="another")
    assert second.calls == 0
    first.open.set()
    second.open.set()
    await asyncio.gather(*runs)
    [(spent,)] = execute(url, "SELECT sum(weight) FROM aiograph_limits WHERE name = 'api'")
    assert spent >= 100 - 1e-6


async def test_a_shared_limit_that_cannot_be_read_lets_nothing_through(url):
    gate, limit = Gate(), Limit(rate=1, name="api", db=url + os.urandom(2).hex())
    with pytest.raises(StorageError, match="Cannot connect"):
        await line(("call", gate), limit=limit).compile().ainvoke({"log": []})
    assert gate.calls == 0
    with pytest.raises(ValueError, match="name="):
        Limit(rate=1, db=url)
