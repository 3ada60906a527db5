"""Hooks that say more than a name, `langgraph_sdk.Auth`, and erasing a caller."""

import asyncio
import json
import socket
import sqlite3
from contextlib import closing

import pytest
from langgraph_sdk import Auth
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from aiograph import pause_for, wait_for_event
from aiograph.cache.memory import InMemoryCache
from aiograph.cache.sqlite import SqliteCache
from aiograph.server import Server
from aiograph.testing import Clock
from aiograph.types import CachePolicy
from tests.server import graphs
from tests.server.running import GRAPHS, Process, in_process
from tests.support import line

TEAMS = {"ada": "red", "amy": "red", "bob": "blue"}


def by_team():
    auth = Auth()

    @auth.authenticate
    async def authenticate(headers, method, body):
        if (name := headers.get(b"x-user", b"").decode()) not in TEAMS:
            raise Auth.exceptions.HTTPException(401, "Who?")
        return {"identity": name, "team": TEAMS[name], "permissions": ["delete"] * (name != "amy")}

    @auth.on
    async def own_team(ctx, value):
        value.setdefault("metadata", {})["team"] = ctx.user["team"]
        return {"team": ctx.user.team} if ctx.action != "delete" or "delete" in ctx.permissions else False

    @auth.on.store
    async def own_items(ctx, value):
        value["namespace"] = (ctx.user.identity, *(value["namespace"] or ()))

    return auth


auth = by_team()


def who(state, config, runtime):
    user = runtime.server_info.user
    runtime.store.put((user.identity, "notes"), "k", {"secret": f"of-{user.identity}"})
    return {"log": [user.identity, user.team, config["configurable"]["langgraph_auth_user"]["permissions"]]}


SERVED = {"who": graphs.line(who)}
RUN = {"assistant_id": "who", "input": {"log": []}}


def fill(http, user):
    """One of each thing that a caller can store."""
    http.headers["x-user"] = user
    ids = {
        "thread_id": http.post("/threads", json={"metadata": {"a": f"of-{user}"}, "ttl": {"ttl": 99}}).json()[
            "thread_id"
        ]
    }
    ids["run_id"] = http.post(f"/threads/{ids['thread_id']}/runs", json=RUN).json()["run_id"]
    http.get("/threads/{thread_id}/runs/{run_id}/join".format(**ids))
    http.post("/runs/wait", json={**RUN, "input": {"log": [f"of-{user}"]}})
    http.post(f"/threads/{ids['thread_id']}/events", json={"name": "e", "value": f"of-{user}"})
    ids["assistant_id"] = http.post("/assistants", json={"graph_id": "who", "name": f"of-{user}"}).json()[
        "assistant_id"
    ]
    cron = {**RUN, "schedule": "0 0 1 1 *", "metadata": {"a": f"of-{user}"}}
    return {**ids, "cron_id": http.post("/runs/crons", json=cron).json()["cron_id"]}


BODIES = {
    "RunCreate": {**RUN, "if_not_exists": "create"},
    "CronCreate": {**RUN, "schedule": "0 0 1 1 *"},
    "StateAt": {"checkpoint": {}},
    "ProtocolCommand": {"id": 1, "method": "state.get"},
    "Subscribe": {"channels": ["values"]},
    "Event": {"name": "e"},
    "VersionChoice": {"version": 1},
    "AssistantCreate": {"graph_id": "who"},
    "Prune": {"thread_ids": ["t"]},
    "CancelMany": {"run_ids": ["r"], "thread_id": "t"},
    "ItemPut": {"namespace": ["n"], "key": "k", "value": {}},
    "Address": {"namespace": ["n"], "key": "k"},
}


def every_route(http, ids):
    for path, methods in http.get("/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            body = next((body for name, body in BODIES.items() if f"/{name}'" in str(operation)), None)
            body = [RUN] if path == "/runs/batch" else body
            query = "?namespace=n&key=k" if (method, path) == ("get", "/store/items") else ""
            url = path.format(**ids, checkpoint_id="c", namespace="n") + query
            yield method, path, lambda: http.request(method, url, json=body)  # noqa: B023


def test_a_team_shares_its_things_and_another_finds_none_by_any_route():
    with TestClient(Server(SERVED, db=":memory:", auth=by_team())) as http:
        assert (response := http.post("/threads")).status_code == 401 and response.json() == {
            "detail": "Who?"
        }
        ids = fill(http, "ada")
        thread = f"/threads/{ids['thread_id']}"
        http.headers["x-user"] = "bob"
        named = {(m, path): send().status_code for m, path, send in every_route(http, ids) if "{" in path}
        assert len(named) > 35 and {*named.values()} == {404}, named
        for kind in ("threads", "assistants", "runs/crons"):
            assert http.post(f"/{kind}/search").json() == [] and http.post(f"/{kind}/count").json() == 0
        assert (
            http.post("/threads", json={"thread_id": ids["thread_id"], "if_exists": "do_nothing"}).status_code
            == 409
        )
        assert http.post("/threads/prune", json={"thread_ids": [ids["thread_id"]]}).json() == {
            "pruned_count": 0
        }
        assert http.post("/runs/wait", json={**RUN, "assistant_id": ids["assistant_id"]}).status_code == 404
        assert http.post("/store/items/search").json() == {"items": []}
        assert ids["thread_id"] not in http.get("/inspector/data/threads").text
        assert http.get("/inspector/data/thread", params={"thread": ids["thread_id"]}).status_code == 404
        with http.websocket_connect(f"{thread}/stream/events", headers={"x-user": "bob"}) as socket:
            socket.send_json(
                {"id": 1, "method": "subscription.subscribe", "params": {"channels": ["values"]}}
            )
            assert socket.receive_json()["type"] == "error"
        with http.websocket_connect(f"{thread}/stream/events", headers={"x-user": "eve"}) as socket:
            with pytest.raises(WebSocketDisconnect) as closed:
                socket.receive_json()
            assert closed.value.code == 4401

        http.headers["x-user"] = "amy"
        assert ids["thread_id"] in http.get("/inspector/data/threads").text
        shared = http.post(f"{thread}/runs/wait", json={**RUN, "assistant_id": ids["assistant_id"]}).json()
        assert shared == {"log": ["ada", "red", ["delete"], "amy", "red", []]}
        assert [item["value"] for item in http.post("/store/items/search").json()["items"]] == [
            {"secret": "of-amy"}
        ]
        assert http.delete(thread).status_code == 403
        forged = {**RUN, "if_not_exists": "create", "metadata": {"team": "blue"}}
        assert http.post("/threads/new/runs/wait", json=forged).status_code == 200
        assert http.get("/threads/new").json()["metadata"]["team"] == "red"
        assert http.delete("/caller").status_code == 403
        assert http.get("/threads/new").status_code == 200


def test_a_handler_that_refuses_everything_closes_every_route():
    closed = Auth()
    closed.authenticate(lambda: "ada")

    @closed.on
    async def refuse(ctx, value):
        return False

    ids = dict.fromkeys(("thread_id", "run_id", "assistant_id", "cron_id"), "x")
    with TestClient(Server(SERVED, db=":memory:", auth=closed)) as http:
        others = {path for _, path, send in every_route(http, ids) if send().status_code != 403}
    assert others == {
        "/ok",
        "/info",
        "/metrics",
        "/openapi.json",
        "/caller",
    }  # The caller has nothing to erase.


def with_team(request):
    name = request.headers["x-user"]
    return {"identity": name, "team": TEAMS[name], "permissions": ["delete"]}


@pytest.mark.parametrize("auth", [with_team, by_team()], ids=["hook", "Auth"])
def test_erasing_leaves_nothing_of_one_caller_and_all_of_another(tmp_path, auth):
    def stored():
        with closing(sqlite3.connect(tmp_path / "db")) as db:
            tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
            return str([db.execute(f"SELECT * FROM {table}").fetchall() for table in tables])

    server = Server(SERVED, db=tmp_path / "db", auth=auth)
    with TestClient(server) as http:
        bobs, adas = fill(http, "bob"), fill(http, "ada")
        assert http.get(f"/threads/{adas['thread_id']}").json()["values"] == {
            "log": ["ada", "red", ["delete"]]
        }
        assert http.get(f"/assistants/{bobs['assistant_id']}").status_code == 404
        each = {"threads": 1, "assistants": 1, "crons": 1, "store_items": 1, "cached_results": 0}
        assert http.delete("/caller").json() == each
        left = stored()
        assert "of-bob" in left and not any(text in left for text in ("of-ada", "'ada'", *adas.values()))
        assert http.portal.call(server.erase, "bob") == each
        assert "bob" not in stored()


async def test_the_auth_of_a_langgraph_json_is_obeyed(tmp_path):
    settings = {"graphs": {"typed": f"{GRAPHS}:typed"}, "auth": {"path": f"{__file__}:auth"}}
    (tmp_path / "langgraph.json").write_text(json.dumps(settings))
    with Process(tmp_path, targets=[]) as server:
        async with server.http() as nobody, server.client(**{"x-user": "ada"}) as ada:
            assert (await nobody.post("/threads")).status_code == 401
            assert (await ada.threads.create())["metadata"] == {"team": "red"}


@pytest.fixture
def closed_host():
    """A port of the test's own, on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_erasing_ends_what_a_caller_had_asked_for_later(tmp_path, closed_host):
    server = Server(SERVED, db=tmp_path / "db", auth=by_team(), webhook_hosts=[closed_host])
    later = {**RUN, "after_seconds": 3600}
    with TestClient(server, headers={"x-user": "ada"}) as http:
        amy = {"x-user": "amy"}
        own, amys = (http.post("/threads", headers=who).json()["thread_id"] for who in ({}, amy))
        for thread in (own, amys):
            http.post(f"/threads/{thread}/runs", json={**later, "webhook": f"http://{closed_host}/of-ada"})
        kept = http.post(f"/threads/{amys}/runs", json=later, headers=amy).json()["run_id"]
        assert len(http.get(f"/threads/{amys}/runs").json()) == 2
        http.delete("/caller").raise_for_status()
        runs = http.get(f"/threads/{amys}/runs", params={"status": "pending"}, headers=amy).json()
        assert [run["run_id"] for run in runs] == [kept]
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        assert "of-ada" not in str(db.execute("SELECT * FROM aiograph_due").fetchall())


@pytest.mark.parametrize("auth", [with_team, by_team()], ids=["hook", "Auth"])
@pytest.mark.parametrize("where", ["memory", "file", "subgraph", "factory"])
def test_erasing_removes_a_callers_cached_results_and_no_others(tmp_path, auth, where):
    def build(config=None):
        cache = InMemoryCache() if where == "memory" else SqliteCache(tmp_path / "cache")
        graph = line(("paid", paid), cache_policy=CachePolicy()).compile(cache=cache)
        return line(("outer", graph)).compile() if where == "subgraph" else graph

    def ask():
        PAID.clear()
        for name in ("ada", "bob"):
            run = {**RUN, "input": {"log": [name]}, "on_completion": "keep"}
            http.post("/runs/wait", json=run, headers={"x-user": name}).raise_for_status()
        return PAID

    served = {"who": build if where == "factory" else build()}
    with TestClient(Server(served, db=tmp_path / "db", auth=auth)) as http:
        assert ask() == ["ada", "bob"]
    with TestClient(Server(served, db=tmp_path / "db", auth=auth)) as http:
        assert ask() == []
        assert http.delete("/caller", headers={"x-user": "ada"}).json()["cached_results"] == 1
        assert ask() == ["ada"]


PAID = []


def paid(state):
    PAID.append(state["log"][0])
    return {"log": ["paid"]}


@pytest.mark.parametrize("run_deleted", [False, True])
@pytest.mark.parametrize(
    "wait", [lambda: pause_for(3600), lambda: wait_for_event("e")], ids=["time", "event"]
)
async def test_a_wait_that_an_erased_caller_left_in_a_shared_thread_does_not_go_on(
    tmp_path, monkeypatch, wait, run_deleted
):
    async def node(state, runtime):
        wait()
        ended.put_nowait((state["log"][-1], runtime.server_info.user.identity))

    def query(statement):
        with closing(sqlite3.connect(tmp_path / "db")) as db:
            return db.execute(statement).fetchall()

    monkeypatch.setattr("aiograph._due.POLL_SECONDS", 0.02)
    ended, ada, amy = asyncio.Queue(), {"headers": {"x-user": "ada"}}, {"headers": {"x-user": "amy"}}
    async with in_process({"g": line(("wait", node))}, tmp_path / "db", auth=by_team()) as client:
        for thread, who in (("left", ada), ("own", amy)):
            await client.threads.create(thread_id=thread, **amy)
            await client.runs.wait(
                thread, "g", input={"log": [thread]}, context={"of": f"of-{thread}"}, **who
            )
        if run_deleted:
            await client.runs.delete("left", (await client.runs.list("left", **ada))[0]["run_id"], **ada)
        await client.http.delete("/caller", **ada)
        assert "of-left" not in str([query(f"SELECT * FROM aiograph_{t}") for t in ("server_runs", "due")])
        with Clock() as clock:
            clock.advance(7200)
            for thread in ("left", "own"):
                await client.http.post(f"/threads/{thread}/events", json={"name": "e"}, **amy)
            assert await ended.get() == ("own", "amy")
            while query("SELECT 1 FROM aiograph_due WHERE kind LIKE 'wake:%' AND at IS NOT NULL"):
                await asyncio.sleep(0.02)
            assert ended.empty() and (await client.threads.get("left", **amy))["status"] == "interrupted"
            await client.runs.wait("left", "g", **amy)
            assert await ended.get() == ("left", "amy")
            await client.runs.wait("left", "g", input={"log": ["again"]}, **amy)
            clock.advance(7200)
            await client.http.post("/threads/left/events", json={"name": "e"}, **amy)
            assert await ended.get() == ("again", "amy")


def test_a_handler_can_replace_the_config_and_context_of_a_run():
    rules = by_team()

    @rules.on.threads.create_run
    async def pin(ctx, value):
        value["kwargs"].update(context={"team": ctx.user.team}, config={"configurable": {"model": "small"}})

    def tell(state, config, runtime):
        return {"log": [runtime.context, config["configurable"]["model"]]}

    server = Server({"who": graphs.line(tell)}, db=":memory:", auth=rules)
    with TestClient(server, headers={"x-user": "ada"}) as http:
        asked = {**RUN, "context": {"team": "blue"}, "config": {"configurable": {"model": "large"}}}
        assert http.post("/runs/wait", json=asked).json() == {"log": [{"team": "red"}, "small"]}
