"""The server continues waiting threads by itself."""

import asyncio
from datetime import timedelta

import pytest
from langgraph_sdk.errors import ConflictError

from aiograph import interrupt, pause_for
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
