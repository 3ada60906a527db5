"""Disconnecting, rejoining, cancelling and sending twice."""

import asyncio

import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError, RateLimitError, UnprocessableEntityError

from tests.server.running import Process, everything, held_run, new_thread, until

RUN = ["first", "wait", "last"]


async def test_a_client_that_rejoins_misses_nothing_and_sees_nothing_twice(server, client):
    thread, gate = await new_thread(client), server.gate()
    stream = client.runs.stream(
        thread, "steps", input={"gate": str(gate), "count": 50}, stream_mode=["custom", "updates"]
    )
    seen = await until(stream, "waiting")
    await stream.aclose()
    run = seen[0].data["run_id"]
    live = client.runs.join_stream(thread, run, last_event_id=seen[-2].id)
    assert await anext(live) == seen[-1]
    gate.touch()
    rest = await everything(live)
    assert [part.data for part in rest if part.event == "custom"] == [*range(50)]
    assert await everything(client.runs.join_stream(thread, run, last_event_id=seen[-1].id)) == rest
    assert await everything(client.runs.join_stream(thread, run)) == seen + rest
    updates = await everything(client.runs.join_stream(thread, run, stream_mode="updates"))
    assert [part.event for part in updates] == ["metadata", "updates", "updates", "updates"]
    for unknown in ("9999", "nonsense"):
        parts = await everything(client.runs.join_stream(thread, run, last_event_id=unknown))
        assert (parts[0].event, parts[0].data) == ("gap", {"reason": "unknown_id"})


async def test_a_disconnect_can_cancel_and_the_thread_resumes(server, client):
    thread, gate = await new_thread(client), server.gate()
    stream = client.runs.stream(
        thread, "steps", input={"gate": str(gate)}, stream_mode="custom", on_disconnect="cancel"
    )
    run = (await until(stream, "waiting"))[0].data["run_id"]
    await stream.aclose()
    assert (await client.runs.join(thread, run))["log"] == ["first"]
    assert (await client.runs.get(thread, run))["status"] == "interrupted"
    gate.touch()
    assert (await client.runs.wait(thread, "steps"))["log"] == RUN


@pytest.mark.parametrize(
    ("strategy", "log", "statuses"),
    [
        ("enqueue", ["a", *RUN, "b", *RUN], ["success", "success"]),
        ("interrupt", ["a", "first", "b", *RUN], ["success", "interrupted"]),
        ("rollback", ["b", *RUN], ["success"]),
    ],
)
async def test_a_second_message_on_a_busy_thread(server, client, strategy, log, statuses):
    thread = await new_thread(client)
    _, gate = await held_run(server, client, thread, ["a"])
    assert (await client.threads.get(thread))["status"] == "busy"
    second = await client.runs.create(
        thread, "steps", input={"log": ["b"], "gate": "."}, multitask_strategy=strategy
    )
    if strategy == "enqueue":
        assert second["status"] == "pending"
        gate.touch()
    assert (await client.runs.join(thread, second["run_id"]))["log"] == log
    assert [run["status"] for run in await client.runs.list(thread)] == statuses


async def test_a_busy_thread_refuses_edits_rejected_messages_and_too_long_a_queue(server, client):
    thread = await new_thread(client)
    run, _ = await held_run(server, client, thread)
    with pytest.raises(ConflictError, match=run):
        await client.runs.create(thread, "steps", input={}, multitask_strategy="reject")
    with pytest.raises(ConflictError):
        await client.threads.update_state(thread, {"log": ["edit"]})
    for _ in range(16):
        await client.runs.create(thread, "steps", input={})
    with pytest.raises(RateLimitError):
        await client.runs.create(thread, "steps", input={})
    await client.runs.cancel_many(thread_id=thread, status="pending")
    assert (await client.runs.get(thread, run))["status"] == "running"
    await client.threads.delete(thread)
    with pytest.raises(NotFoundError):
        await client.runs.get(thread, run)


async def test_cancel_with_rollback_restores_the_question(server, client):
    thread = await new_thread(client)
    await client.runs.wait(thread, "steps", input={}, interrupt_before=["last"])
    before = await client.threads.get_state(thread)
    run, _ = await held_run(server, client, thread)
    await client.runs.cancel(thread, run, wait=True, action="rollback")
    assert await client.threads.get_state(thread) == before
    assert (await client.threads.get(thread))["status"] == "interrupted"


async def test_an_answer_sent_twice_does_not_answer_the_next_question(server, client):
    thread = await new_thread(client)
    [question] = (await client.runs.wait(thread, "approval", input={}))["__interrupt__"]
    command = {"resume": {question["id"]: "yes"}}
    results = await asyncio.gather(
        *(client.runs.create(thread, "approval", command=command) for _ in range(8)), return_exceptions=True
    )
    [run] = [result for result in results if not isinstance(result, ConflictError)]
    result = await client.runs.join(thread, run["run_id"])
    assert (result["log"], result["__interrupt__"][0]["value"]) == (["yes"], "really?")


async def test_an_idempotency_key_makes_one_run(client):
    thread, key = await new_thread(client), {"Idempotency-Key": "k"}
    runs = await asyncio.gather(
        *(client.runs.create(thread, "approval", input={"log": ["a"]}, headers=key) for _ in range(5))
    )
    assert len({run["run_id"] for run in runs}) == 1
    assert (await client.runs.wait(thread, "approval", input={"log": ["a"]}, headers=key))["log"] == ["a"]
    with pytest.raises(UnprocessableEntityError, match="different request"):
        await client.runs.create(thread, "approval", input={"log": ["b"]}, headers=key)
    for _ in range(2):
        result = await client.runs.wait(
            thread, "approval", command={"resume": "yes"}, headers={"Idempotency-Key": "r"}
        )
        assert result["log"] == ["a", "yes"]
    alone = [
        await client.runs.create(None, "typed", input={"amount": 1}, headers={"Idempotency-Key": thread})
        for _ in range(2)
    ]
    assert alone[0]["run_id"] == alone[1]["run_id"]


async def test_a_cancelled_request_sent_again_with_its_key_continues(server, client):
    thread, key = await new_thread(client), {"Idempotency-Key": "k"}
    run, gate = await held_run(server, client, thread, ["a"], headers=key)
    await client.runs.cancel(thread, run, wait=True)
    gate.touch()
    result = await client.runs.wait(thread, "steps", input={"gate": str(gate), "log": ["a"]}, headers=key)
    assert result["log"] == ["a", *RUN]


async def test_small_limits(tmp_path):
    limits = ["buffered_events=20", "keepalive_seconds=0.01", "active_runs=1"]
    with Process(tmp_path, *(f"--limits={limit}" for limit in limits)) as server:
        async with server.client() as client, server.http() as http:
            thread = await new_thread(client)
            parts = await everything(
                client.runs.stream(thread, "steps", input={"count": 5000}, stream_mode="custom")
            )
            assert [part.data for part in parts[2:]] == [*range(5000)]  # A connected client loses nothing.
            late = await everything(
                client.runs.join_stream(thread, parts[0].data["run_id"], last_event_id="3")
            )
            assert (late[0].event, late[0].data) == ("gap", {"reason": "expired"})
            assert len(late) > 20 and late[1:] == parts[1 - len(late) :] and len(late) < 5000

            run, gate = await held_run(server, client, thread, input={"count": 0})
            with pytest.raises(RateLimitError):
                await client.runs.create(None, "steps", input={})
            async with http.stream("GET", f"/threads/{thread}/runs/{run}/stream") as response:
                async for line in response.aiter_lines():
                    if line == ": keep-alive":
                        gate.touch()
