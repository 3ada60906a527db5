"""Servers that stop answering or step down, and workers that freeze."""

import asyncio
import socket
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import urlsplit

import pytest

from aiograph.checkpoint.base import threads_of
from aiograph.checkpoint.postgres import PostgresSaver
from aiograph.errors import StorageError, ThreadBusyError
from aiograph.store.postgres import PostgresStore
from tests.checkpoint.programs import echo
from tests.postgres_server import PostgresServer, execute, shared_server
from tests.support import Gate, line, run_python, thread


class Relay:
    """Passes bytes between clients and the tests' server while `passing` is set, and counts the answers."""

    def __init__(self, url):
        self._port = urlsplit(url).port
        self.passing, self.round_trips = threading.Event(), 0
        self.passing.set()
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.url = url.replace(f":{self._port}/", f":{self._sockets[0].getsockname()[1]}/")
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._sockets[0].accept()[0]
                server = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += client, server
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _pass(self, source, target):
        with suppress(OSError):
            while data := source.recv(2**16):
                self.passing.wait()
                self.round_trips += data.count(b"Z\0\0\0\5")  # The message "ready for query".
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def close(self):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
        self.passing.set()


@pytest.fixture
def url():
    return shared_server().new_database()


@pytest.fixture
def relay(url):
    yield (made := Relay(url))
    made.close()


async def test_a_cancelled_call_ends_though_the_server_never_answers(relay):
    gate = Gate()
    graph = line("a", ("gate", gate)).compile(checkpointer=PostgresSaver(relay.url, reconnect_timeout=1))
    run = asyncio.ensure_future(graph.ainvoke({"log": []}, thread(), durability="sync"))
    await gate.reached.wait()
    relay.passing.clear()
    run.cancel()
    ended, _ = await asyncio.wait([run], timeout=60)
    assert ended
    with pytest.raises(StorageError, match="Cannot connect"):
        await graph.aget_state(thread())
    relay.passing.set()
    gate.open.set()
    assert await graph.ainvoke(None, thread()) == {"log": ["a", "gate"]}


def test_a_slow_statement_is_waited_for_while_the_server_answers(url):
    with PostgresSaver(url, reconnect_timeout=0) as saver:
        saver.setup()
        execute(
            url,
            """CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS
                'BEGIN PERFORM pg_sleep(2.5); RETURN NEW; END';
            CREATE TRIGGER slow BEFORE INSERT ON aiograph_runs FOR EACH ROW EXECUTE FUNCTION slow()""",
        )
        assert echo(saver).invoke({}, thread(), durability="exit") == {"log": ["n"]}


@contextmanager
def a_standby():
    """A server that takes connections and refuses writes."""
    with PostgresServer() as standby:
        standby.stop()
        [data] = [found.parent for found in standby.folder.rglob("postgresql.conf")]
        (data / "standby.signal").touch()
        standby.start()
        yield standby


def test_writes_find_the_primary_among_several_hosts():
    with PostgresServer() as primary, a_standby() as standby, ExitStack() as stack:
        url = primary.url().replace(f":{primary.port}/", f":{standby.port},127.0.0.1:{primary.port}/")
        saver, store = stack.enter_context(PostgresSaver(url)), stack.enter_context(PostgresStore(url))
        for count in (1, 2):
            assert echo(saver).invoke({}, thread()) == {"log": ["n"] * count}
            store.put(("a",), str(count), {})
            primary.restart()


@pytest.mark.parametrize("wanted", ["stored", "new", "running"])
async def test_a_worker_that_freezes_in_a_commit_holds_up_only_its_own_threads(url, wanted):
    gate = Gate()
    async with PostgresSaver(url, lease=100) as frozen, PostgresSaver(url) as saver:
        await echo(saver).ainvoke({}, thread("stored"))
        other = asyncio.ensure_future(line(("gate", gate)).compile(saver).ainvoke({}, thread("running")))
        await gate.reached.wait()
        with threads_of(frozen).backend.write(True) as rows:
            rows.claimable([wanted], lambda row: row.claim is None)
            async with asyncio.timeout(30):
                with pytest.raises(ThreadBusyError):
                    await echo(saver).ainvoke({}, thread(wanted), on_busy="reject")
                gate.open.set()
                assert await other == {"log": ["gate"]}


@pytest.mark.parametrize("pooled", [False, True])
def test_a_step_is_committed_in_one_round_trip(url, pooled):
    def count(state):
        seen.append(relay.round_trips)

    with ExitStack() as stack:
        url = stack.enter_context(shared_server().pooler(url)) if pooled else url
        relay, seen = stack.enter_context(closing(Relay(url))), []
        saver = stack.enter_context(PostgresSaver(relay.url, lease=1000))
        line(*((str(n), count) for n in range(10))).compile(saver).invoke({}, thread(), durability="sync")
        assert seen == [*range(seen[0], seen[0] + 10)]


def test_only_the_tables_owner_adds_a_missing_index(url):
    PostgresSaver(url).setup()
    execute(url, "DROP INDEX aiograph_threads_newest; CREATE ROLE app LOGIN")
    execute(url, "GRANT ALL ON ALL TABLES IN SCHEMA public TO app")
    for user, indexes in (("app", 0), ("postgres", 1)):
        with PostgresSaver(url.replace("postgres@", f"{user}@")) as saver:
            assert echo(saver).invoke({}, thread(user)) == {"log": ["n"]}
        assert len(execute(url, "SELECT 1 FROM pg_indexes WHERE indexname LIKE '%newest'")) == indexes


def test_greenlets_share_savers_stores_and_a_cache(url, tmp_path):
    pytest.importorskip("gevent")
    program = """
        from gevent import monkey; monkey.patch_all()
        import sys, gevent
        from aiograph.cache.sqlite import SqliteCache
        from aiograph.checkpoint import open_saver
        from aiograph.store._beside import store_beside
        from aiograph.types import CachePolicy
        from tests.support import line, thread

        def remember(state, store):
            store.put(("seen",), state["log"][0], {})
            gevent.sleep(0.001)
            return {"log": [store.get(("seen",), state["log"][0]).key]}

        for where in sys.argv[1:]:
            saver, cache = open_saver(where), SqliteCache(sys.argv[1])
            cache.clear()
            builder = line(("remember", remember), cache_policy=CachePolicy())
            graph = builder.compile(saver, store=store_beside(saver), cache=cache)
            calls = [gevent.spawn(graph.invoke, {"log": [name]}, thread(name)) for name in "abcdefgh"]
            print("".join(call.get()["log"][1] for call in calls), len(saver.list_threads()))
    """
    assert run_python(program, str(tmp_path / "db"), url) == "abcdefgh 8\n" * 2


def test_an_older_format_that_only_lacks_a_table_is_read_as_it_is_and_raised_by_the_first_write(url):
    echo(PostgresSaver(url)).invoke({}, thread())
    execute(url, "UPDATE aiograph_format SET version = 1; DROP TABLE aiograph_due; CREATE ROLE reader LOGIN")
    execute(url, "GRANT SELECT ON ALL TABLES IN SCHEMA public TO reader")
    for saver in (PostgresSaver(url.replace("postgres@", "reader@")), PostgresSaver(url, read_only=True)):
        assert echo(saver).get_state(thread()).values == {"log": ["n"]}
    with PostgresSaver(url) as saver:
        echo(saver).invoke({}, thread())
    assert execute(url, "SELECT version FROM aiograph_format") == [(2,)]
