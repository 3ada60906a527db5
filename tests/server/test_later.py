"""What a server does later: delayed runs, crons, webhooks, expiry and events."""

import asyncio
import json
import sqlite3
import threading
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Queue

import httpx
import pytest
from langgraph_sdk.client import LangGraphClient
from langgraph_sdk.errors import NotFoundError, UnprocessableEntityError

from aiograph import wait_for_event
from aiograph.checkpoint import InMemorySaver
from aiograph.cli._exits import CommandError
from aiograph.cli._serving import Settings
from aiograph.server import Server
from aiograph.server._crons import Cron
from aiograph.testing import Clock
from tests.postgres_server import shared_server
from tests.server import graphs
from tests.server.running import GRAPHS, Process, in_process, new_thread

SERVED = {"typed": graphs.typed, "broken": graphs.line(graphs.fail)}
HOUR = timedelta(hours=1)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("aiograph._due.POLL_SECONDS", 0.02)


async def eventually(check):
    while not (found := await check()):
        await asyncio.sleep(0.02)
    return found


async def test_a_delayed_run_holds_up_no_other_and_outlasts_a_restart(db):
    async with in_process(SERVED, db) as client:
        thread = await new_thread(client)
        later, dropped = [
            await client.runs.create(thread, "typed", input={"amount": n}, after_seconds=3000) for n in (5, 7)
        ]
        assert later["status"] == "pending"
        assert await client.runs.wait(thread, "typed", input={"amount": 1}) == {"amount": 2}
        await client.runs.cancel(thread, dropped["run_id"], wait=True)
    async with in_process(SERVED, db) as client, in_process(SERVED, db):
        with Clock() as clock:
            clock.advance(HOUR)
            assert await client.runs.join(thread, later["run_id"]) == {"amount": 10}
        assert [run["status"] for run in await client.runs.list(thread)] == [
            "success",
            "interrupted",
            "success",
        ]


async def test_two_replicas_fire_a_cron_once_each_time(db):
    async with in_process(SERVED, db) as client, in_process(SERVED, db):
        thread = await new_thread(client)

        async def has_fired(times):
            [cron] = await client.crons.search(thread_id=thread)
            moved = cron["next_run_date"] is None or cron["next_run_date"] > cron["now"]
            return moved and len(await client.runs.list(thread, status="success")) == times

        end = datetime.now(UTC) + timedelta(days=9)
        cron = await client.crons.create_for_thread(
            thread, "typed", schedule="30 9 * * *", timezone="Asia/Tokyo", input={"amount": 1}, end_time=end
        )
        assert cron["next_run_date"].endswith("T00:30:00+00:00")
        with Clock() as clock:
            clock.advance(timedelta(days=3))  # The times that were missed make one run.
            await eventually(lambda: has_fired(1))
            await client.crons.update(cron["cron_id"], input={"amount": 4})
            clock.advance(timedelta(days=7))
            await eventually(lambda: has_fired(2))
            assert (await client.threads.get(thread))["values"] == {"amount": 8}
            assert (await client.crons.search())[0]["next_run_date"] is None
            assert (await client.crons.update(cron["cron_id"], end_time=None))["next_run_date"]
        await client.threads.delete(thread)
        assert await client.crons.count() == 0


@pytest.mark.parametrize("in_memory", [False, True])
async def test_a_request_reads_only_the_crons_that_it_is_about(db, in_memory, monkeypatch):
    async def reading(request):
        read.clear()
        return await request, len(read)

    read, of, bob = [], Cron.of, {"headers": {"x-user": "bob"}}
    monkeypatch.setattr(Cron, "of", lambda item: read.append(item) or of(item))
    db, yearly = InMemorySaver() if in_memory else db, {"schedule": "0 0 1 1 *"}
    async with in_process(SERVED, db, auth=lambda request: request.headers.get("x-user", "ada")) as client:
        crons, thread = client.crons, await new_thread(client)
        made = (await client.assistants.create("typed"))["assistant_id"]
        bobs = [(await crons.create("typed", **yearly, **bob))["cron_id"] for _ in range(5)]
        first, second = [(await crons.create(name, **yearly))["cron_id"] for name in ("typed", made)]
        await crons.create_for_thread(thread, "typed", **yearly)
        assert await reading(crons.count()) == (3, 3)
        assert await reading(crons.count(thread_id=thread)) == (1, 1)
        assert await reading(crons.count(thread_id="\0")) == (0, 0)
        shown, count = await reading(client.http.get(f"/runs/crons/{second}"))
        assert (shown["assistant_id"], count) == (made, 1)
        assert (await reading(client.http.patch(f"/runs/crons/{first}", json={"assistant_id": made})))[1] == 1
        assert (await reading(client.assistants.delete(made)))[1] == 2
        with pytest.raises(NotFoundError):
            await crons.delete(bobs[0])
        assert (await reading(crons.delete(bobs[0], **bob)))[1] == 1
        assert (await crons.count(), await crons.count(**bob)) == (1, 4)


@pytest.mark.parametrize(
    ("fields", "named"),
    [({"schedule": "daily"}, "schedule"), ({"timezone": "../Mars"}, "timezone"), ({"input": 5}, "input")],
)
async def test_a_bad_cron_is_refused_at_once(fields, named):
    async with in_process(SERVED, ":memory:") as client:
        with pytest.raises(UnprocessableEntityError, match=named):
            await client.crons.create("typed", **{"schedule": "* * * * *", **fields})


@pytest.fixture
def receiver():
    """A server on loopback. It answers with each of `statuses`, and then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            self.send_header("location", "/elsewhere")
            self.end_headers()
            server.got.put((self.path, self.headers["idempotency-key"], body))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.got, server.statuses, server.host = Queue(), [], f"127.0.0.1:{server.server_port}"
        server.next = lambda: asyncio.to_thread(server.got.get, timeout=30)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


async def test_a_webhook_is_tried_again_also_after_a_restart(db, receiver, caplog):
    async def has_logged(text):
        return text in caplog.text

    url, options = f"http://{receiver.host}/done?key=s3cret", {"webhook_hosts": [receiver.host]}
    receiver.statuses.append(503)
    async with in_process(SERVED, db, **options) as client:
        run = await client.runs.create(None, "typed", input={"amount": 1}, webhook=url)
        await receiver.next()
        await eventually(lambda: has_logged("status 503"))
    async with in_process(SERVED, db, **options) as client:
        with Clock() as clock:
            clock.advance(60)
            path, key, body = await receiver.next()
        assert (path, key) == ("/done?key=s3cret", run["run_id"])
        assert (body["status"], body["values"], body["error"]) == ("success", {"amount": 2}, None)
        receiver.statuses.append(307)
        await client.runs.create(None, "broken", input={}, webhook=url)
        assert (await receiver.next())[2]["error"]["error"] == "ConnectionError"
        await eventually(lambda: has_logged("status 307. It is given up"))
    assert receiver.got.empty() and "s3cret" not in "".join(
        r.getMessage() for r in caplog.records if r.name != "httpx"
    )


async def test_a_delayed_run_that_is_cancelled_sends_its_webhook_at_once(receiver):
    async with in_process(SERVED, ":memory:", webhook_hosts=[receiver.host]) as client:
        thread, url = await new_thread(client), f"http://{receiver.host}/"
        run = await client.runs.create(thread, "typed", input={"amount": 1}, after_seconds=3000, webhook=url)
        await client.runs.cancel(thread, run["run_id"])
        assert (await receiver.next())[2]["status"] == "interrupted"


@pytest.mark.parametrize("allowed", [[], ["hooks.invalid", "127.0.0.1:9"]])
async def test_a_webhook_to_any_other_host_starts_no_run(allowed, monkeypatch):
    async def never(*_):
        raise AssertionError("A connection was attempted.")

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", never)
    urls = ["/done", "file:///x", "http://a.invalid/", "http://hooks.invalid:81/", "http://127.0.0.1/"]
    urls += ["http://hooks.invalid@a.invalid/", "http://hooks.invalid.a.invalid/", "http://[", "http://a\n"]
    async with in_process(SERVED, ":memory:", webhook_hosts=allowed) as client:
        thread = await new_thread(client)
        for url in urls + ["https://hooks.invalid/"] * (not allowed):
            with pytest.raises(UnprocessableEntityError, match="webhook"):
                await client.runs.create(thread, "typed", input={"amount": 1}, webhook=url)
            with pytest.raises(UnprocessableEntityError, match="webhook"):
                await client.crons.create("typed", schedule="* * * * *", webhook=url)
        assert await client.runs.list(thread) == []


@pytest.mark.parametrize("host", ["https://a.invalid", "*.a.invalid", "", "a.invalid:x"])
def test_an_allowed_host_is_only_a_host(host):
    with pytest.raises(ValueError, match="not a host"):
        Server(SERVED, db=":memory:", webhook_hosts=[host])


async def test_threads_expire_by_their_own_time_or_the_servers(db):
    async with in_process(SERVED, db, thread_ttl=300) as client:
        ttls = {
            "short": 30,
            "usual": None,
            "long": 9999,
            "thin": {"ttl": 30, "strategy": "keep_latest"},
            "due": 30,
        }
        for name, ttl in ttls.items():
            await client.threads.create(thread_id=name, ttl=ttl)
            await client.runs.wait(name, "typed", input={"amount": 1})
        await client.runs.create("due", "typed", input={"amount": 1}, after_seconds=10**6)

        async def only(*names):
            return {each["thread_id"] for each in await client.threads.search()} == {*names}

        async def is_thin():
            return len(await client.threads.get_history("thin")) == 1

        with Clock() as clock:
            clock.advance(HOUR)
            await eventually(lambda: only("usual", "long", "thin", "due"))
            await eventually(is_thin)
            clock.advance(5 * HOUR)
            await eventually(lambda: only("long", "thin", "due"))
        with pytest.raises(NotFoundError):
            await client.threads.get_state("short")


@pytest.mark.parametrize("strategy", ["delete", "keep_latest"])
async def test_the_ttl_of_a_langgraph_json_is_for_threads_made_since_it_was_set(tmp_path, strategy):
    @asynccontextmanager
    async def serving(**more):
        file = tmp_path / "langgraph.json"
        file.write_text(json.dumps({"graphs": {"typed": "tests.server.graphs:typed"}, **more}))
        settings = Settings(
            [str(file)], str(tmp_path / "db"), None, None, [], [], False, False, None, [], None
        )
        server, project = settings.build()
        assert project.unused == ["checkpointer.serde", "checkpointer.ttl.sweep_limit"] * bool(more)
        transport = httpx.ASGITransport(server)
        async with (
            server.lifespan(),
            httpx.AsyncClient(transport=transport, base_url="http://localhost") as http,
        ):
            yield LangGraphClient(http)

    async def has_expired():
        if strategy == "delete":
            return await client.threads.count() == 1
        return len(await client.threads.get_history("new")) == 1

    saver = {"ttl": {"default_ttl": 30, "strategy": strategy, "sweep_limit": 5}, "serde": {}}
    for name, more in (("a old", {}), ("new", {"checkpointer": saver})):
        async with serving(**more) as client:
            await client.runs.wait(name, "typed", input={"amount": 1}, if_not_exists="create")
    async with serving(checkpointer=saver) as client:
        assert (await client.threads.get("new", include=["ttl"]))["ttl"]["strategy"] == strategy
        assert not (await client.threads.get("a old", include=["ttl"])).get("ttl")
        with Clock() as clock:
            clock.advance(HOUR)
            await eventually(has_expired)
        assert len(await client.threads.get_history("a old")) > 1


@pytest.mark.parametrize(
    "ttl", [30, {"default_ttl": "30"}, {"default_ttl": 0}, {"default_ttl": 1, "strategy": "x"}]
)
def test_a_bad_ttl_in_a_langgraph_json_is_refused(tmp_path, ttl):
    file = tmp_path / "langgraph.json"
    file.write_text(json.dumps({"graphs": {"g": "tests.server.graphs:typed"}, "checkpointer": {"ttl": ttl}}))
    with pytest.raises(CommandError, match=r"checkpointer\.ttl.*number of minutes"):
        Settings([str(file)], ":memory:", None, None, [], [], False, False, None, [], None).build()


async def test_a_server_without_a_ttl_leaves_the_sweep_to_one_that_has_it(tmp_path):
    async with in_process(SERVED, tmp_path / "db") as client:
        async with in_process(SERVED, tmp_path / "db", thread_ttl=30):
            thread = await new_thread(client)
        with Clock() as clock:
            run = await client.runs.create(thread, "typed", input={"amount": 1}, after_seconds=60)
            clock.advance(HOUR)
            await client.runs.join(thread, run["run_id"])
    with closing(sqlite3.connect(tmp_path / "db")) as file:
        assert file.execute("SELECT count(*) FROM aiograph_due WHERE key = 'expiry'").fetchall() == [(1,)]


async def test_an_event_wakes_a_thread_and_counts_once(db):
    graph = graphs.line(("pay", lambda state: {"log": [wait_for_event("paid"), wait_for_event("input")]}))
    async with in_process({"g": graph}, db) as client:
        await client.runs.wait(thread := await new_thread(client), "g", input={})
        event = {"name": "paid", "value": 40, "key": "payment-1"}
        sent = [await client.http.post(f"/threads/{thread}/events", json=event) for _ in range(2)]
        assert sent == [{"is_new": True}, {"is_new": False}]
        inject = {"id": 1, "method": "input.inject", "params": {"message": {"content": "hi"}}}
        await client.http.post(f"/threads/{thread}/commands", json=inject)
        done = {"log": [40, {"content": "hi"}]}
        await eventually(lambda: client.threads.search(values=done, status="idle"))


@pytest.mark.parametrize("replicas", [1, 2], ids=["sqlite", "postgres"])
async def test_an_approval_expires_and_a_follow_up_fires_once_across_kills(tmp_path, replicas):
    """The whole server is killed while the approval is open, and again while the follow-up is ahead."""
    db = str(tmp_path / "threads.db") if replicas == 1 else shared_server().new_database()
    servers = [Process(tmp_path, "--db", db, targets=[f"{GRAPHS}:days_later"]) for _ in range(replicas)]

    async def start(days):
        for server in servers * bool(days):
            server.kill()
        (tmp_path / "days").write_text(str(days))
        await asyncio.gather(*(asyncio.to_thread(server.start) for server in servers))

    async def reaches(status, log):
        async with servers[-1].client() as client:
            await eventually(lambda: client.threads.search(status=status, values={"log": log}))

    await start(0)
    try:
        async with servers[0].client() as client:
            asked = await client.runs.wait("t", "days_later", input={}, if_not_exists="create")
        assert asked["__interrupt__"][0]["value"] == "send it?"
        await start(1)
        await reaches("interrupted", ["expired"])
        assert not (tmp_path / "calls.txt").exists()
        await start(2)
        await reaches("idle", ["follow_up"])
        async with servers[0].client() as client:
            assert (await client.threads.get("t"))["values"] == {"log": ["expired", "follow_up"]}
            assert [run["status"] for run in await client.runs.list("t")] == ["success"] * 3
    finally:
        for server in servers:
            server.__exit__()
    assert servers[0].calls == ["follow_up"]
