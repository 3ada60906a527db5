"""The server continues waiting threads by itself."""

import asyncio
from datetime import timedelta

import pytest
from langgraph_sdk.errors import ConflictError, UnprocessableEntityError

from aiograph import interrupt, pause_for, wait_for_event
from aiograph.testing import Clock
from tests.server.running import in_process, new_thread
from tests.support import line, side_by_side

DAY = timedelta(days=1)


@pytest.mark.parametrize("built", [False, True])
async def test_two_replicas_continue_a_thread_once_and_like_its_last_run(db, built):
    ended = asyncio.Queue()

    def approve(state):
        return {"log": [interrupt("ok?", timeout=DAY, default="expired")]}

    async def end(state, runtime):
        ended.put_nowait([*state["log"], runtime.context])

    graph = line(("approve", approve), ("later", lambda state: pause_for(DAY)), ("end", end)).compile(
        name="x"
    )
    served = {"g": (lambda config: graph) if built else graph}
    async with in_process(served, db) as client, in_process(served, db):
        thread = await new_thread(client)
        result = await client.runs.wait(thread, "g", input={}, context={"user": "ann"})
        assert [(q["value"], q["kind"]) for q in result["__interrupt__"]] == [("ok?", "question")]
        with Clock() as clock:
            clock.advance(DAY)
            with pytest.raises(ConflictError):
                await client.runs.create(thread, "g", command={"resume": "late"})
            while (await client.threads.get_state(thread))["tasks"][0]["name"] != "later" or (
                await client.threads.get(thread)
            )["status"] != "interrupted":
                await asyncio.sleep(0.05)
            clock.advance(DAY)
            assert await ended.get() == ["expired", {"user": "ann"}]
        assert await client.runs.wait(thread, "g") == {"log": ["expired"]}
        assert ended.empty()


async def test_an_answer_without_an_id_goes_to_the_question_beside_a_pause(tmp_path):
    graph = side_by_side(("ask", lambda s: {"log": [interrupt("ok?")]}), ("later", lambda s: pause_for(DAY)))
    async with in_process({"g": graph.compile()}, tmp_path / "threads.db") as client:
        await client.runs.wait(thread := await new_thread(client), "g", input={})
        assert (await client.runs.wait(thread, "g", command={"resume": "yes"}))["log"] == ["yes"]
        with pytest.raises(ConflictError, match="waits for a time"):
            await client.runs.create(thread, "g", command={"resume": "again"})


def signed_in(request):
    return {"identity": "ada", "role": request.headers.get("x-role", "clerk")}


@pytest.mark.parametrize("since", ["copied", "run deleted", "run cancelled in the queue", "run refused"])
async def test_a_thread_wakes_with_the_graph_config_and_roles_that_left_it_waiting(tmp_path, since):
    gate, ended = asyncio.Event(), asyncio.Queue()

    async def collect(state, config, runtime):
        await gate.wait()
        wait_for_event("paid")
        user = runtime.server_info.user
        ended.put_nowait((getattr(user, "role", None), config["configurable"].get("model"), runtime.context))

    served = {"g": line(("collect", collect)).compile(), "other": line("a").compile()}
    admin = {"headers": {"x-role": "admin"}, "config": {"configurable": {"model": "large"}}}
    async with in_process(served, tmp_path / "threads.db", auth=signed_in) as client:
        thread, given = await new_thread(client), {"config": {"configurable": {"model": "small"}}}
        run = (await client.runs.create(thread, "g", input={}, context={"a": 1}, **given))["run_id"]
        if since == "run cancelled in the queue":
            queued = await client.runs.create(thread, "other", input={}, **admin)
            await client.runs.cancel(thread, queued["run_id"], wait=True)
        gate.set()
        await client.runs.join(thread, run)
        if since == "copied":
            thread = (await client.threads.copy(thread, headers={"x-role": "copier"}))["thread_id"]
        elif since == "run deleted":
            await client.runs.delete(thread, run)
        elif since == "run refused":
            with pytest.raises(UnprocessableEntityError):
                await client.runs.create(thread, "other", input={"log": 5}, **admin)
        await client.http.post(f"/threads/{thread}/events", json={"name": "paid"})
        role = "copier" if since == "copied" else "clerk"
        assert await asyncio.wait_for(ended.get(), 10) == (role, "small", {"a": 1})


async def test_a_thread_that_has_no_graph_yet_keeps_an_event(tmp_path):
    served = {
        "g": line(("a", lambda s: {"log": [wait_for_event("paid")]})).compile(),
        "h": line("a").compile(),
    }
    async with in_process(served, tmp_path / "threads.db") as client:
        thread = await new_thread(client)
        await client.http.post(f"/threads/{thread}/events", json={"name": "paid", "value": 5})
        assert await client.runs.wait(thread, "g", input={}) == {"log": [5]}
