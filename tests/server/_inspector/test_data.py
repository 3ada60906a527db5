"""What the inspector's routes give to whom."""

import httpx
from langgraph_sdk import Auth
from starlette.applications import Starlette
from starlette.routing import Mount

from aiograph.server import Server
from tests.cli.graphs import counter


async def test_mounted_it_shows_callers_only_their_own_threads(db):
    server = Server({"counter": counter}, db=db, auth=lambda request: request.headers.get("x-api-key"))
    transport = httpx.ASGITransport(Starlette(routes=[Mount("/agent", server)]))
    async with (
        server.lifespan(),
        httpx.AsyncClient(transport=transport, base_url="http://localhost/agent") as http,
    ):

        async def read(caller, name, **query):
            return await http.get(f"/inspector/data/{name}", params=query, headers={"x-api-key": caller})

        run = {"assistant_id": "counter", "input": {"n": 0, "until": 3}, "if_not_exists": "create"}
        await http.post("/threads/t/runs/wait", json=run, headers={"x-api-key": "ada"})
        page = await http.get("/inspector", follow_redirects=True)
        assert (page.url.path, "<title>" in page.text) == ("/agent/inspector/", True)

        newest, second = (await read("ada", "steps", thread="t", limit=2)).json()
        older = (await read("ada", "steps", thread="t", before=second["checkpoint_id"])).json()
        assert [step["step"] for step in (newest, second, *older)] == [3, 2, 1, 0, -1]
        assert [len((await read(caller, "threads")).json()) for caller in ("ada", "bob")] == [1, 0]
        asked = {"thread": {}, "steps": {}, "layout": {}, "step": {"checkpoint": newest["checkpoint_id"]}}
        for name, query in asked.items():
            answers = [await read(caller, name, thread="t", **query) for caller in ("ada", "bob", "")]
            assert [answer.status_code for answer in answers] == [200, 404, 401]


async def test_the_pages_commands_obey_an_auth(db):
    auth, built_for = Auth(), set()
    auth.authenticate(lambda headers: headers[b"x-api-key"].decode())

    @auth.on
    async def own(ctx, value):
        value.setdefault("metadata", {})["owner"] = ctx.user.identity
        return ctx.user.identity != "guest" and {"owner": ctx.user.identity}

    def factory(config):
        built_for.add(config["configurable"].get("langgraph_auth_user_id"))
        return counter

    server = Server({"counter": factory}, db=db, auth=auth)
    transport = httpx.ASGITransport(server)
    async with server.lifespan(), httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:

        async def post(caller, name, **body):
            return await http.post(f"/inspector/{name}", json=body, headers={"x-api-key": caller})

        run = {"graph": "counter", "input": {"n": 0, "until": 1}}
        started = (await post("ada", "run", thread="t", **run)).json()
        await http.get(f"/threads/t/runs/{started['run_id']}/join", headers={"x-api-key": "ada"})
        answers = [
            await post("bob", "run", thread="t", **run),
            await post("bob", "edit", thread="t", values={"n": 5}),
            await post("guest", "run", thread="new", **run),
            await post("ada", "edit", thread="t", values={"n": 5}),
        ]
    assert [answer.status_code for answer in answers] == [404, 404, 403, 204]
    assert built_for - {None} == {"ada"}
