"""Streams of a whole thread. tests/server/javascript has the same through the JavaScript clients."""

import asyncio
from contextlib import aclosing

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from aiograph.graph import MessagesState
from aiograph.prebuilt import ToolNode
from aiograph.server._thread_streams import SPAN
from tests.server import graphs
from tests.server.running import Process, events, everything, in_process, new_thread, until

pytestmark = pytest.mark.filterwarnings("ignore:`client.threads.stream:DeprecationWarning")
CHANNELS = ["values", "updates", "messages", "tools", "lifecycle", "input", "checkpoints", "tasks", "custom"]


async def command(http, thread, method, **params):
    response = await http.post(
        f"/threads/{thread}/commands", json={"id": 1, "method": method, "params": params}
    )
    return response.json()


def subscribe(http, thread, channels=CHANNELS, **more):
    return events(http, "POST", f"/threads/{thread}/stream/events", json={"channels": channels, **more})


async def one_run(stream):
    found = []
    while not found or found[-1]["seq"] % SPAN != SPAN - 1:
        found.append((await anext(stream)).data)
    return found


async def heard(http, thread, channels=CHANNELS, **more):
    async with aclosing(subscribe(http, thread, channels, **more)) as stream:
        return await one_run(stream)


def data(found, method):
    return [each["params"]["data"] for each in found if each["method"] == method]


@pytest.mark.parametrize("transport", ["sse", "websocket"])
async def test_the_python_client_takes_two_turns(client, transport):
    thread_id = None
    for turn, text in enumerate(["one", "two"], 1):
        async with client.threads.stream(thread_id, assistant_id="chat", transport=transport) as thread:
            await thread.run.start(input={"messages": [text]})
            messages = [message async for message in thread.messages]
            assert [await message.text for message in messages] == [f"you said {text}"]
            assert len((await thread.output)["messages"]) == 2 * turn
            thread_id = thread.thread_id


async def test_questions_of_a_subgraph_and_their_answers(client, http):
    thread = await new_thread(client)
    await command(http, thread, "run.start", assistant_id="nested", input={})
    found = await heard(http, thread)
    assert [each["event"] for each in data(found, "lifecycle")] == [
        "running",
        "started",
        *["interrupted"] * 2,
    ]
    [asked] = data(found, "input.requested")
    assert asked["payload"] == "send it?"
    inner = await heard(http, thread, ["values", "lifecycle"], namespaces=[["inner"], []], depth=0)
    assert {len(each["params"]["namespace"]) for each in inner} == {0, 1}
    assert not any(
        each["params"]["namespace"] for each in await heard(http, thread, namespaces=[[]], depth=0)
    )
    reply = await command(http, thread, "input.respond", interrupt_id=asked["interrupt_id"], response=None)
    found = await heard(http, thread, since=reply["meta"]["applied_through_seq"])
    assert data(found, "input.answered") == [{"interrupt_ids": [asked["interrupt_id"]]}]
    late = await command(http, thread, "input.respond", interrupt_id=asked["interrupt_id"], response="no")
    assert late["error"] == "no_such_interrupt"
    await command(http, thread, "run.start", assistant_id="nested", input="sure")
    assert data(await heard(http, thread), "values")[-1] == {"log": [None, "sure"]}


async def test_a_run_of_another_kind_shows_its_result_and_a_failure_keeps_its_secret(client, http):
    await client.runs.wait(thread := await new_thread(client), "typed", input={"amount": 1})
    assert data(await heard(http, thread), "values") == [{"amount": 2}]
    await command(http, thread := await new_thread(client), "run.start", assistant_id="broken", input={})
    found = await heard(http, thread)
    assert data(found, "lifecycle")[-1]["error"].startswith("ConnectionError") and "hunter2" not in str(found)


async def test_another_replica_gives_the_same_events_and_a_kill_loses_no_end(tmp_path, db):
    with Process(tmp_path, "--db", db) as first, Process(tmp_path, "--db", db) as second:
        async with first.http() as one, second.http() as two:
            async with aclosing(subscribe(two, "t")) as early:
                waiting = asyncio.ensure_future(until(early, "waiting"))  # Before the thread exists.
                gate = first.gate()
                await command(one, "t", "run.start", assistant_id="steps", input={"gate": str(gate)})
                before = [part.data for part in await waiting]
                async with aclosing(subscribe(one, "t")) as late:
                    assert [part.data for part in await until(late, "waiting")] == before
                first.kill()
                gate.touch()
                rest = await one_run(early)
            assert data(rest, "values")[-1]["log"] == ["first", "wait", "last"]
            assert data(rest, "lifecycle") == [{"event": "completed"}]
            assert await heard(two, "t", since=before[-1]["seq"]) == rest
            numbers = [each["seq"] for each in before + rest]
            assert numbers == sorted({*numbers})


async def test_join_stream_follows_run_after_run(client):
    await client.runs.wait(thread := await new_thread(client), "typed", input={"amount": 1})
    modes = ["run_modes", "state_update"]
    async with aclosing(
        await client.threads.join_stream(thread, stream_mode=modes, last_event_id="-")
    ) as stream:
        first = await until(stream, "run_done")
        await client.runs.create(thread, "typed", input={"amount": 5})
        second = await until(stream, "run_done")
    assert [part.event for part in first] == ["metadata", "values", "values", "state_update", "metadata"]
    assert second[-2].data["values"] == {"amount": 10}
    async with aclosing(await client.threads.join_stream(thread, last_event_id=first[-1].id)) as stream:
        assert await until(stream, "run_done") == [part for part in second if part.event != "state_update"]


async def test_a_stream_ends_with_its_thread(client, http):
    await client.runs.wait(thread := await new_thread(client), "typed", input={"amount": 1})
    await one_run(stream := subscribe(http, thread))
    await client.threads.delete(thread)
    assert await everything(stream) == []


@pytest.mark.parametrize(
    ("method", "params", "code"),
    [
        ("run.begin", {}, "unknown_command"),
        ("run.start", {}, "invalid_argument"),
        ("run.start", {"assistant_id": "typed", "input": {"amount": "many"}}, "invalid_argument"),
        ("input.respond", {"response": 1}, "invalid_argument"),
    ],
)
async def test_a_bad_command(http, method, params, code):
    assert (await command(http, "bad", method, **params))["error"] == code


async def logged(graph, input, modes):
    """The events of a run in this process."""
    async with in_process({"graph": graph}, ":memory:") as client:
        stream = client.runs.stream(None, "graph", input=input, stream_mode=modes, stream_subgraphs=True)
        return await everything(stream)


async def test_a_subgraph_that_a_tool_calls_names_that_call():
    @tool
    async def delegate() -> str:
        """Ask another graph."""
        return str(await graphs.typed.ainvoke({"amount": 1}))

    graph = graphs.line(("tools", ToolNode([delegate])), schema=MessagesState)
    call = AIMessage("", tool_calls=[{"id": "c1", "name": "delegate", "args": {}}]).model_dump()
    parts = await logged(graph, {"messages": [call]}, ["lifecycle"])
    assert [(part.data["event"], part.data.get("tool_call_id")) for part in parts[1:]] == [
        ("started", "c1"),
        ("completed", None),
    ]


def test_replies_that_stream_at_once_from_one_node_stay_apart():
    from aiograph.server._message_events import Messages

    sent = []
    messages = Messages(lambda _, node, event: sent.append((node, event)))
    for id, text in [("a", "1"), ("b", "x"), ("a", "2"), ("b", "y")]:
        metadata = {"langgraph_node": "n", "langgraph_checkpoint_ns": f"n:task-{id}"}
        messages.add((), {"role": "assistant", "id": id, "content": text}, metadata)
    messages.end_task("task-a", failed=False)
    messages.end_task("task-b", failed=False)
    whole = {
        node: event["content"]["text"] for node, event in sent if event["event"] == "content-block-finish"
    }
    assert whole == {"n": "12", "n:b": "xy"}
