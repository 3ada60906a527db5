"""What the inspector's routes give to whom."""

import httpx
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
