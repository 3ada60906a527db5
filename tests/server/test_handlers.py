"""`stream`, `join` and `cancel` in an app's own handlers."""

from contextlib import suppress

import httpx
import pytest
from langgraph_sdk import get_client

from tests.server.running import Uvicorn, events, everything, until

APP, ADA = "tests.server.own_app:app", {"x-user": "ada"}
RUN = ["first", "wait", "last"]


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    with Uvicorn(tmp_path_factory.mktemp("app"), APP) as process:
        yield process


async def test_messages_are_json_and_the_stream_says_how_it_ended(app):
    async with app.http(**ADA) as http:
        parts = await everything(events(http, "POST", "/one/chat", json={"messages": ["hi"]}))
        assert "".join(part.data[0]["content"] for part in parts if part.event == "messages") == "you said hi"
        assert (parts[-1].event, parts[-1].data) == ("end", {"status": "success"})
        assert await everything(events(http, "GET", "/one")) == parts
        assert (await http.get("/one", headers={"x-user": "bob"})).status_code == 404
        assert (await http.post("/one/chat", json={}, headers={"x-user": "bob"})).status_code == 404
        assert (await http.get("/one", headers={"x-user": ""})).status_code == 401


@pytest.mark.parametrize("how", ["disconnect", "cancel"])
async def test_a_stopped_run_can_be_resumed(app, how):
    async with app.http(**ADA) as http:
        gate = app.gate()
        stream = events(http, "POST", f"/{how}/steps?lock=1", json={"gate": str(gate)})
        await until(stream, "waiting")
        if how == "cancel":
            await http.delete(f"/{how}")
        await stream.aclose()
        assert (await everything(events(http, "GET", f"/{how}")))[-1].data == {"status": "interrupted"}
        gate.touch()
        parts = await everything(events(http, "POST", f"/{how}/steps", content="null"))
        assert parts[-2].data["log"] == RUN


async def test_a_run_that_could_not_be_recovered_does_not_outlive_its_connection(app):
    async with app.http(**ADA) as http:
        assert (await http.post("/lock/steps?lock=1&on_disconnect=continue", json={})).status_code == 500


async def test_a_run_drains_and_is_rejoined_after_a_restart(tmp_path):
    with Uvicorn(tmp_path, APP) as app:
        async with app.http(**ADA) as http:
            gate = app.gate()
            stream = events(http, "POST", "/one/steps?on_disconnect=continue", json={"gate": str(gate)})
            parts = await until(stream, "waiting")
            app.process.terminate()
            parts += await until(stream, "draining")
            gate.touch()
            with suppress(httpx.RemoteProtocolError):
                async for part in stream:
                    parts.append(part)
            app.wait()
            assert app.calls == ["first", "wait"]
            app.start()
            parts += await everything(events(http, "GET", "/one", headers={"Last-Event-ID": parts[-1].id}))
    assert [part.data["log"] for part in parts if part.event == "values"] == [RUN[:n] for n in range(4)]
    assert app.calls == RUN


async def test_the_example(tmp_path):
    with Uvicorn(tmp_path, "examples.web_app:app") as app:
        async with (
            app.http(host="localhost") as http,
            get_client(url=f"{app.url}/api", api_key=None) as client,
        ):
            started = await http.post("/chats/a b/messages", json={"text": "this"})
            assert (await http.get(started.headers["location"])).text == started.text
            assert "Send this?" in started.text
            await http.post("/chats/a b/answer", json={"approve": True})
            assert (await http.post("/chats/a b/answer", json={"approve": True})).status_code == 409
            [sent] = (await client.threads.get("a b"))["values"]["sent"]
            assert sent.endswith("at this.")
            assert (await everything(client.runs.stream("a b", "mail", input={"topic": "x"})))[-1].data[
                "__interrupt__"
            ]
