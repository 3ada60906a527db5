"""The routes, through the real client."""

import random
from uuid import uuid4

import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError

from tests.server.running import NAMES, everything, new_thread

HELLO = {"messages": [{"role": "user", "content": "hello"}]}


async def test_a_chat_streams_tokens_and_keeps_its_messages(client):
    thread, created = await new_thread(client), []
    modes = ["messages-tuple", "values"]
    parts = await everything(
        client.runs.stream(thread, "chat", input=HELLO, stream_mode=modes, on_run_created=created.append)
    )
    assert parts[0].event == "metadata"
    assert created == [{"run_id": parts[0].data["run_id"], "thread_id": thread}]
    tokens = [part.data for part in parts if part.event == "messages"]
    assert len(tokens) > 2
    assert "".join(message["content"] for message, _ in tokens) == "you said hello"
    assert {metadata["langgraph_node"] for _, metadata in tokens} == {"reply"}
    assert [message["type"] for message in parts[-1].data["messages"]] == ["human", "ai"]
    assert [part.id for part in parts] == [str(number + 1) for number in range(len(parts))]
    assert len((await client.runs.wait(thread, "chat", input=HELLO))["messages"]) == 4
    assert [run["status"] for run in await client.runs.list(thread)] == ["success", "success"]


async def test_the_messages_mode_sends_each_message_as_far_as_it_has_come(client):
    parts = await everything(client.runs.stream(None, "chat", input=HELLO, stream_mode="messages"))
    assert parts[1].event == "messages/metadata"
    texts = [part.data[0]["content"] for part in parts if part.event == "messages/partial"]
    assert (texts[0], texts[-1]) == ("you", "you said hello")


async def test_the_events_mode_sends_langchains_events(client):
    parts = await everything(client.runs.stream(None, "chat", input=HELLO, stream_mode=["events", "values"]))
    events = [part.data for part in parts if part.event == "events"]
    assert [(each["event"], each["parent_ids"]) for each in (events[0], events[-1])] == [
        ("on_chain_start", []),
        ("on_chain_end", []),
    ]
    tokens = [each["data"]["chunk"]["content"] for each in events if each["event"] == "on_chat_model_stream"]
    assert "".join(tokens) == "you said hello" and sum(part.event == "values" for part in parts) == 2


async def test_approval_and_resume(client):
    thread = await new_thread(client)
    [question] = (await client.runs.wait(thread, "approval", input={"log": []}))["__interrupt__"]
    found = await client.threads.get(thread)
    assert (found["status"], [*found["interrupts"].values()]) == ("interrupted", [[question]])
    assert question["value"] == "send it?"
    await client.runs.wait(thread, "approval", command={"resume": {question["id"]: "yes"}})
    with pytest.raises(ConflictError, match=question["id"]):
        await everything(client.runs.stream(thread, "approval", command={"resume": {question["id"]: "no"}}))
    assert await client.runs.wait(thread, "approval", command={"resume": "sure"}) == {"log": ["yes", "sure"]}
    with pytest.raises(ConflictError, match="No question is pending"):
        await client.runs.create(thread, "approval", command={"resume": "again"})
    assert (await client.threads.get(thread))["status"] == "idle"


async def test_breakpoints_edits_history_and_forks(client):
    thread = await new_thread(client)
    assert await client.runs.wait(thread, "steps", input={}, interrupt_before=["wait"]) == {"log": ["first"]}
    paused = await client.threads.get_state(thread)
    assert paused["next"] == ["wait"]
    edited = await client.threads.update_state(thread, {"log": ["edit"]})
    assert await client.runs.wait(thread, "steps", interrupt_after=["wait"]) == {
        "log": ["first", "edit", "wait"]
    }
    fork = await client.runs.wait(thread, "steps", checkpoint=paused["checkpoint"])
    assert fork == {"log": ["first", "wait", "last"]}
    at_edit = await client.threads.get_state(thread, checkpoint=edited["checkpoint"])
    assert at_edit["values"] == {"log": ["first", "edit"]}
    by_id = edited["checkpoint"]["checkpoint_id"]
    assert await client.threads.get_state(thread, checkpoint_id=by_id, select=["values.log"]) == {
        "values": at_edit["values"]
    }
    [before] = await client.threads.get_history(thread, before=edited["checkpoint"], limit=1)
    assert before["checkpoint"] == paused["checkpoint"]
    assert await client.threads.get_history(thread, metadata={"source": "update"}) == [at_edit]
    jumped = await client.runs.wait(thread, "steps", command={"goto": "last", "update": {"log": ["jump"]}})
    assert jumped["log"][-2:] == ["jump", "last"]
    with pytest.raises(NotFoundError, match="checkpoint"):
        await client.runs.create(thread, "steps", checkpoint_id=str(uuid4()))


async def test_an_old_run_joins_to_its_own_result(client):
    thread = await new_thread(client)
    run = await client.runs.create(thread, "approval", input={"log": ["one"]}, metadata={"by": "me"})
    result = await client.runs.join(thread, run["run_id"])
    await client.runs.wait(thread, "approval", command={"resume": "yes"})
    assert await client.runs.join(thread, run["run_id"]) == result
    assert result["log"] == ["one"] and result["__interrupt__"][0]["value"] == "send it?"
    assert (await client.runs.get(thread, run["run_id"]))["metadata"] == {"by": "me"}
    await client.runs.delete(thread, run["run_id"])
    assert len(await client.runs.list(thread)) == 1


async def test_subgraphs(client):
    thread = await new_thread(client)
    stream = client.runs.stream(thread, "nested", input={}, stream_mode="updates", stream_subgraphs=True)
    assert any(part.event.startswith("updates|inner:") for part in await everything(stream))
    [task] = (await client.threads.get_state(thread, subgraphs=True))["tasks"]
    assert task["state"]["next"] == ["ask"]
    assert (await client.threads.get_state(thread, checkpoint=task["checkpoint"]))["next"] == ["ask"]
    assert [*await client.assistants.get_subgraphs("nested")] == ["inner"]


async def test_a_run_without_a_thread_leaves_none(client):
    before = await client.threads.count()
    assert await client.runs.wait(None, "typed", input={"amount": 2}) == {"amount": 4}
    run = await client.runs.create(None, "typed", input={"amount": 3})
    assert await client.runs.join(run["thread_id"], run["run_id"]) == {"amount": 6}
    assert await client.threads.count() == before
    kept = await client.runs.create(None, "typed", input={"amount": 4}, on_completion="keep")
    await client.runs.join(kept["thread_id"], kept["run_id"])
    assert (await client.threads.get(kept["thread_id"]))["values"] == {"amount": 8}


async def test_threads(client):
    tag, name = str(uuid4()), f"chat ü?{uuid4()}"
    await client.threads.create(thread_id=name, metadata={"tag": tag})
    with pytest.raises(ConflictError):
        await client.threads.create(thread_id=name)
    assert (await client.threads.create(thread_id=name, if_exists="do_nothing"))["metadata"] == {"tag": tag}
    assert await client.threads.get_history(name) == []
    await everything(client.runs.stream(name, "typed", input={"amount": 1}))
    assert (await client.threads.update(name, metadata={"title": "T"}))["metadata"]["tag"] == tag
    copy = (await client.threads.copy(name))["thread_id"]
    await client.threads.update_state(copy, {"amount": 9})

    async def search(**options):
        return [each["thread_id"] for each in await client.threads.search(metadata={"tag": tag}, **options)]

    assert await search() == [copy, name]
    assert await search(sort_order="asc", limit=1, offset=1) == await search(values={"amount": 9}) == [copy]
    assert await search(status="busy") == []
    assert await client.threads.count(metadata={"tag": tag, "graph_id": "typed"}) == 2
    await client.threads.delete(name)
    with pytest.raises(NotFoundError):
        await client.runs.create(name, "typed", input={"amount": 1})
    await client.runs.wait(name, "steps", input={}, if_not_exists="create")
    assert (await client.threads.get(name))["values"] == {"log": ["first", "wait", "last"]}


async def test_a_batch_and_searching_and_pruning_its_threads(client):
    ids = [await new_thread(client) for _ in range(2)]
    batch = [{"thread_id": id, "assistant_id": "typed", "input": {"amount": n}} for n, id in enumerate(ids)]
    for run in await client.runs.create_batch(batch):
        await client.runs.join(run["thread_id"], run["run_id"])
    await client.threads.update_state(ids[0], {"amount": 7})
    await client.threads.update(ids[1], metadata={"title": "not the state"})
    extract = {"n": "values.amount", "none": "values.amount[0].x"}
    found = await client.threads.search(
        ids=ids, sort_by="state_updated_at", select=["config"], extract=extract
    )
    assert found == [{"config": {}, "extracted": {"n": n, "none": None}} for n in (7, 2)]
    with pytest.raises(NotFoundError, match="Run 1 of the batch"):
        await client.runs.create_batch([batch[0], {"assistant_id": "missing"}])
    assert await client.threads.prune([*ids, "missing"]) == {"pruned_count": 2}
    assert await client.threads.search(ids=ids) == []


async def test_a_thread_can_be_created_with_a_history(client):
    steps = [{"updates": [{"values": {"log": ["given"]}, "as_node": "wait"}]}]
    thread = await new_thread(client, graph_id="steps", supersteps=steps)
    assert await client.runs.wait(thread, "steps") == {"log": ["given", "last"]}
    steps = [{"updates": [{"values": None, "command": {"update": {"log": ["told"]}}, "as_node": "wait"}]}]
    assert (await client.threads.create(graph_id="steps", supersteps=steps))["values"] == {"log": ["told"]}


async def test_assistants(client):
    assert [each["graph_id"] for each in await client.assistants.search()] == NAMES
    [found] = await client.assistants.search(graph_id="typed")
    assert await client.assistants.get(found["assistant_id"]) == await client.assistants.get("typed") == found
    assert await client.runs.wait(None, found["assistant_id"], input={"amount": 1}) == {"amount": 2}
    assert (await client.assistants.get_schemas("typed"))["input_schema"]["required"] == ["amount"]
    assert "inner:ask" in [
        node["id"] for node in (await client.assistants.get_graph("nested", xray=True))["nodes"]
    ]
    with pytest.raises(NotFoundError, match="Did you mean 'chat'"):
        await client.assistants.get("chats")


async def test_the_store_is_the_one_that_nodes_use(client):
    assert (await client.runs.wait(None, "memory", input={"log": ["x"]}))["log"] == ["x", None, "plain"]
    assert (await client.runs.wait(None, "memory", input={"log": ["y"]}, context={"tone": "dry"}))["log"][
        -1
    ] == "dry"
    assert (await client.store.get_item(["notes"], "last"))["value"] == {"log": ["y"]}
    await client.store.put_item(["people", "ada"], "k", {"age": 36})
    assert [
        item["key"] for item in (await client.store.search_items(["people"], filter={"age": 36}))["items"]
    ] == ["k"]
    assert await client.store.list_namespaces(prefix=["people"]) == {"namespaces": [["people", "ada"]]}
    await client.store.delete_item(["people", "ada"], "k")
    assert await client.store.get_item(["people", "ada"], "k") is None


async def test_a_failure_goes_to_the_log_and_only_its_class_to_the_client(server, client):
    thread = await new_thread(client)
    parts = await everything(client.runs.stream(thread, "broken", input={}, stream_mode=["tasks", "debug"]))
    assert (parts[-1].event, parts[-1].data["error"]) == ("error", "ConnectionError")
    state = await client.threads.get_state(thread)
    assert state["tasks"][0]["error"] == "ConnectionError"
    assert "hunter2" not in str([parts, state, await client.threads.get_history(thread)])
    assert "hunter2" in server.log and "Traceback" in server.log
    assert (await client.threads.get(thread))["status"] == "error"
    with pytest.raises(Exception, match="ConnectionError"):
        await client.runs.wait(thread, "broken")


async def test_health_metrics_and_openapi(client, http):
    await client.runs.wait(None, "typed", input={"amount": 1})
    assert (await http.get("/ok")).json() == {"ok": True}
    assert 'aiograph_run_seconds_count{graph="typed"' in (await http.get("/metrics")).text
    document = (await http.get("/openapi.json")).json()
    body = document["paths"]["/threads/{thread_id}/runs/stream"]["post"]["requestBody"]
    name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    assert document["components"]["schemas"][name]["required"] == ["assistant_id"]


async def test_a_bad_filter_and_a_key_that_is_too_long_are_the_clients_fault(http):
    item = {"namespace": ["filtered"], "key": "k", "value": {"n": 1}}
    await http.put("/store/items", json=item)
    for prefix in ("filtered", "empty"):
        search = {"namespace_prefix": [prefix], "filter": {"n": {"$in": 5}}}
        assert (await http.post("/store/items/search", json=search)).status_code == 422
    key = "".join(map(chr, random.Random(1).sample(range(0x4E00, 0x9FFF), 1000)))
    assert (await http.put("/store/items", json={**item, "key": key})).status_code in (204, 422)
