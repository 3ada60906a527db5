"""The guard, callers, and bad input."""

from queue import Queue

import httpx
import pytest
from langgraph_sdk.errors import AuthenticationError, ConflictError
from starlette.testclient import TestClient

from aiograph.cache.memory import InMemoryCache
from aiograph.checkpoint.sqlite import SqliteSaver
from aiograph.graph import END, START, StateGraph
from aiograph.server import Server
from aiograph.store.memory import InMemoryStore
from aiograph.types import CachePolicy
from tests.server import graphs
from tests.server.running import GRAPHS, Process, held_run, new_thread
from tests.support import Log, line


async def test_foreign_hosts_and_origins_are_refused(http):
    for headers in ({"Host": "shop.example"}, {"Origin": "https://shop.example"}, {"Origin": "null"}):
        response = await http.post("/threads", headers=headers)
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers
    local = await http.post("/threads", headers={"Origin": "http://localhost:3000"})
    assert (local.status_code, local.headers["access-control-allow-origin"]) == (200, "http://localhost:3000")


@pytest.mark.parametrize(
    ("options", "headers", "status"),
    [
        ({}, {}, 403),
        ({"token": "s3cret"}, {}, 401),
        ({"token": "s3cret"}, {"X-Api-Key": "wrong"}, 401),
        ({"token": "s3cret"}, {"X-Api-Key": "s3cret"}, 200),
        ({"token": "s3cret"}, {"Authorization": "Bearer s3cret"}, 200),
        ({"token": "s3cret"}, {"X-Api-Key": "s3cret", "Origin": "https://a.example"}, 403),
        (
            {"auth": graphs.caller, "allow_origins": ["https://a.example"]},
            {"X-User": "u", "Origin": "https://a.example"},
            200,
        ),
    ],
)
async def test_another_machine_needs_credentials(options, headers, status):
    server = Server({"steps": graphs.steps}, db=":memory:", **options)
    transport = httpx.ASGITransport(server, client=("192.0.2.1", 1))  # No socket is involved.
    async with server.lifespan(), httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
        assert (await http.post("/threads", headers=headers)).status_code == status
        assert (await http.get("/ok")).status_code == 200


async def test_two_callers_are_kept_apart(tmp_path, db):
    with Process(tmp_path, "--auth", f"{GRAPHS}:caller", "--db", db) as server:
        ada, bob, nobody = (
            server.client(**{"x-user": "a.da"}),
            server.client(**{"x-user": "bob"}),
            server.client(),
        )
        async with ada, bob, nobody, server.http(**{"x-user": "bob"}) as http:
            with pytest.raises(AuthenticationError):
                await nobody.threads.search()
            thread, own = await new_thread(ada), await new_thread(bob)
            run, gate = await held_run(server, ada, thread)
            bodies = {
                "RunCreate": {
                    "assistant_id": "steps",
                    "input": {},
                    "if_not_exists": "create",
                    "multitask_strategy": "rollback",
                },
                "StateAt": {"checkpoint": {}},
                "ProtocolCommand": {"id": 1, "method": "run.start", "params": {"assistant_id": "steps"}},
                "CronCreate": {"assistant_id": "steps", "schedule": "0 0 1 1 *"},
                "/Event": {"name": "e"},
                "Subscribe": {"channels": ["values"]},
            }
            tried = 0
            for path, methods in (await http.get("/openapi.json")).json()["paths"].items():
                for method, operation in methods.items():
                    body = next((body for name, body in bodies.items() if name in str(operation)), None)
                    for thread_id in [thread] * ("{thread_id}" in path) + [own] * ("{run_id}" in path):
                        url = path.format(thread_id=thread_id, run_id=run, checkpoint_id="c")
                        assert (await http.request(method, url, json=body)).status_code == 404, (method, path)
                        tried += 1
            assert tried > 20
            await bob.runs.cancel_many(status="all")
            with pytest.raises(ConflictError):
                await bob.threads.create(thread_id=thread, if_exists="do_nothing")
            assert [each["thread_id"] for each in await bob.threads.search(ids=[thread, own])] == [own]
            gate.touch()
            assert (await ada.runs.join(thread, run))["log"] == ["first", "wait", "last"]

            assert (await ada.runs.wait(None, "memory", input={"log": ["x"]}))["log"][1] == "a.da"
            assert await bob.store.get_item(["notes"], "last") is None
            assert await bob.store.search_items([]) == {"items": []}
            assert await bob.store.list_namespaces(prefix=["*"]) == {"namespaces": []}
            await bob.store.delete_item(["notes"], "last")
            [item] = (await ada.store.search_items([]))["items"]
            assert (item["namespace"], item["value"]) == (["notes"], {"log": ["x"]})
            assert await ada.store.list_namespaces(suffix=["notes"], max_depth=1) == {
                "namespaces": [["notes"]]
            }


def test_keys_that_the_server_sets_are_accepted_and_not_trusted():
    def look(state, config, runtime):
        seen = {**config["configurable"], **config["metadata"]}
        return {
            "log": [runtime.server_info.user, *map(seen.get, forged), seen["langgraph_node"], seen["mine"]]
        }

    forged = ("langgraph_auth_user_id", "__pregel_task_id", "assistant_version")
    given = dict.fromkeys((*forged, "__aiograph_server", "langgraph_node", "request_key", "run_id"), "ada")
    config = {"configurable": {**given, "request_key": None, "mine": 1}, "metadata": given}
    config["configurable"].pop("assistant_version")
    with TestClient(Server({"graph": graphs.line(look)}, db=":memory:", auth=graphs.caller)) as http:
        body = {"assistant_id": "graph", "input": {}, "config": config, "metadata": given}
        result = http.post("/runs/wait", json=body, headers={"x-user": "bob"}).json()
    assert result == {"log": ["bob", "bob", None, None, "look", 1]}


async def test_a_caller_cannot_claim_a_thread_that_a_program_stored(tmp_path):
    with SqliteSaver(tmp_path / "db") as saver:
        await graphs.typed.copy({"checkpointer": saver}).ainvoke({"amount": 1}, {"thread_id": "old"})
        server = Server({"typed": graphs.typed}, db=saver, auth=lambda request: "bob")
        async with (
            server.lifespan(),
            httpx.AsyncClient(transport=httpx.ASGITransport(server), base_url="http://localhost") as http,
        ):
            body = {"assistant_id": "typed", "if_not_exists": "create"}
            assert (await http.post("/threads/old/runs/wait", json=body)).status_code == 404
            assert (await http.post("/threads", json={"thread_id": "old"})).status_code == 409


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"assistant_id": None}, "assistant_id"),
        ({"inputs": {}}, "Did you mean 'input'"),
        ({"input": "text"}, "input must be an object"),
        ({"input": None}, "input"),
        ({"assistant_id": "typed", "input": {"amount": "many"}}, "amount"),
        ({"assistant_id": "chat", "input": {"messages": [{"role": "pirate", "content": ""}]}}, "pirate"),
        (
            {
                "assistant_id": "chat",
                "input": {
                    "messages": [{"lc": 1, "type": "constructor", "id": ["pathlib", "Path"], "kwargs": {}}]
                },
            },
            "input",
        ),
        ({"assistant_id": "memory", "context": {"tune": 1}}, "tune"),
        ({"command": {"goto": "last"}}, "not both"),
        ({"input": None, "command": {"goto": "lost"}}, "lost"),
        ({"stream_mode": "event"}, "stream_mode"),
        ({"multitask_strategy": "queue"}, "multitask_strategy"),
        ({"interrupt_before": ["wiat"]}, "Did you mean 'wait'"),
        ({"webhook": "/done"}, "webhook"),
        ({"config": {"callbacks": []}}, "callbacks"),
        ({"config": {"recursion_limit": 10**9}}, "recursion_limit"),
        ({"config": {"configurable": {"thread_id": "other"}}}, "configurable.thread_id"),
    ],
)
async def test_a_bad_run_is_a_422_that_names_the_cause(http, fields, named):
    response = await http.post("/runs/stream", json={"assistant_id": "steps", "input": {}, **fields})
    assert response.status_code == 422
    assert named in response.json()["detail"]


@pytest.mark.parametrize(
    ("request_line", "content", "status", "named"),
    [
        ("POST /threads", b"{", 422, "not JSON"),
        ("POST /threads", b'{"metadata": {"a": "\xff"}}', 422, "UTF-8"),
        ("POST /threads", b"[]", 422, "object"),
        ("POST /threads", b" " * (4 * 2**20 + 1), 413, "limit"),
        ("POST /threads", b'{"metadata": {"a":' + b"[" * 70 + b"]" * 70 + b"}}", 422, "nested"),
        ("POST /threads", b"[" * 200_000, 422, "nested"),
        ("POST /threads", b'{"thread_id": "a\\r\\nb"}', 422, "thread_id"),
        ("GET /threads/a%00b", b"", 422, "thread_id"),
        ("GET /threads/a/runs?limit=x", b"", 422, "limit"),
        ("GET /threads/a?include=age", b"", 422, "include"),
        ("PUT /store/items", b'{"namespace": ["a.b"], "key": "k", "value": {}}', 422, "namespace"),
        ("POST /crons", b"{}", 404, "does not serve"),
        ("POST /assistants", b"{}", 422, "graph_id"),
        ("DELETE /assistants/chat", b"", 409, "a graph's own"),
        ("PUT /assistants/chat", b"", 405, "does not serve"),
    ],
    ids=lambda value: str(value)[:24],
)
async def test_a_bad_request(http, request_line, content, status, named):
    response = await http.request(*request_line.split(), content=content)
    assert response.status_code == status
    assert named in response.json()["detail"]


@pytest.mark.parametrize("place", ["top", "node", "made in a node"])
def test_neither_a_subgraphs_store_nor_a_cache_is_shared_by_callers(place):
    store, cache = InMemoryStore(), InMemoryCache()
    calls = Queue()  # A captured list would count as a setting of the node, and so be part of its key.

    def recall(state, runtime):
        calls.put(runtime.server_info.user)
        return {"log": [item.key for item in runtime.store.search(("notes",))]}

    builder = StateGraph(Log).add_node(recall, cache_policy=CachePolicy()).add_edge(START, "recall")
    graph = builder.compile(store=store, cache=cache)
    if place == "node":
        graph = line(("inner", graph)).compile(store=store)
    elif place == "made in a node":
        graph = line(("inner", lambda state, store: builder.compile(store=store, cache=cache).invoke(state)))
    with TestClient(Server({"graph": graph}, db=":memory:", auth=graphs.caller)) as http:
        for user in ("ada", "bob", "ada"):
            http.headers["x-user"] = user
            http.put("/store/items", json={"namespace": ["notes"], "key": user, "value": {}})
            result = http.post("/runs/wait", json={"assistant_id": "graph", "input": {"log": []}})
            assert result.json() == {"log": [user]}
    assert [*calls.queue] == ["ada", "bob"]


def test_a_router_that_an_edit_runs_has_the_callers_store():
    def route(state, store):
        store.put(("notes",), "routed", {})
        return END

    graph = line("a").add_conditional_edges("a", route)
    with TestClient(Server({"graph": graph}, db=":memory:", auth=graphs.caller)) as http:
        http.headers["x-user"] = "ada"
        http.post("/threads", json={"thread_id": "t"})
        http.post("/threads/t/state", json={"values": {"log": []}, "as_node": "a"})
        assert http.post("/store/namespaces").json() == {"namespaces": [["notes"]]}


def test_a_content_length_that_is_no_ordinary_number_is_no_failure():
    with TestClient(Server({"a": graphs.steps}, db=":memory:"), base_url="http://localhost") as http:
        for length, code in ((b"9" * 5000, 413), (b"\xb2", 200)):
            assert http.post("/threads", headers={b"content-length": length}).status_code == code
