"""What a demanding user does to a support agent, on both refund examples. The refunds are counted."""

import asyncio
import re
import threading
from dataclasses import replace

import pytest

from aiograph import Command, SqliteSaver
from aiograph.errors import MissingNodeError, UnfinishedThreadError, UnknownInterruptError
from aiograph.graph import StateGraph
from examples import refund_agent, refund_create_agent
from examples.refunds import Payments
from tests.llm_server import Model
from tests.support import thread

T = thread()


class Ledger(Payments):
    """Counts every call, so that no idempotency key hides a repeat."""

    def __init__(self):
        self.paid, self.keys = [], []

    def refund(self, key, dollars):
        self.paid.append(dollars)
        self.keys.append(key)


def clerk(messages):
    """Refunds each amount in the user's last message, one at a time."""
    last = max(n for n, message in enumerate(messages) if message["role"] == "user")
    amounts = re.findall(r"\$(\d+)", messages[last]["content"])[len(messages[last + 1 :]) // 2 :]
    return [("refund", {"dollars": int(amounts[0])})] if amounts else "Done."


class Desk:
    def __init__(self, example, saver):
        self.example, self.saver, self.ledger = example, saver, Ledger()
        self.agent = example.build(saver)

    async def call(self, input, **options):
        result = await self.agent.ainvoke(input, T, context=self.ledger, **options)
        self.question = next(iter(result.get("__interrupt__", ())), None)
        return result

    def say(self, text, **options):
        return self.call({"messages": [("user", text)]}, **options)

    def yes(self, *, by_id=False):
        answer = self.example.answer(self.question.value, True)
        return Command(resume={self.question.id: answer} if by_id else answer)


@pytest.fixture(params=[refund_agent, refund_create_agent], ids=["hand-built", "create_agent"])
def desk(request, tmp_path, monkeypatch):
    with Model(rule=clerk).serving() as env, SqliteSaver(tmp_path / "t.db") as saver:
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        yield Desk(request.param, saver)


async def test_a_double_click_refunds_once(desk):
    await desk.say("Refund $5")
    yes = desk.yes()
    results = await asyncio.gather(desk.call(yes), desk.call(yes), return_exceptions=True)
    assert [type(result) for result in results] == [dict, UnknownInterruptError]
    assert desk.ledger.paid == [5]


async def test_a_repeated_request_key_gives_the_first_result(desk):
    await desk.say("Refund $5")
    yes = desk.yes()
    first, second = await asyncio.gather(*(desk.call(yes, request_key="click") for _ in range(2)))
    assert first == second == await desk.call(yes, request_key="click")
    assert desk.ledger.paid == [5]


@pytest.mark.parametrize("by_id", [False, True])
async def test_a_repeated_yes_does_not_approve_the_next_question(desk, by_id):
    await desk.say("Refund $5 and $5000")
    yes = desk.yes(by_id=by_id)
    results = await asyncio.gather(desk.call(yes), desk.call(yes), return_exceptions=True)
    assert isinstance(results[1], UnknownInterruptError)
    if by_id:
        with pytest.raises(UnknownInterruptError):
            await desk.call(yes)
    assert desk.ledger.paid == [5]
    assert "5000" in repr((await desk.agent.aget_state(T)).interrupts)


async def test_a_message_in_place_of_an_answer_keeps_the_conversation_alive(desk):
    await desk.say("Refund $5")
    stale = desk.yes(by_id=True)
    with pytest.raises(UnfinishedThreadError):
        await desk.say("Never mind", on_unfinished="reject")
    assert (await desk.say("Never mind"))["messages"][-1].content == "Done."
    await desk.say("Refund $7")
    with pytest.raises(UnknownInterruptError):
        await desk.call(stale)
    await desk.call(desk.yes())
    assert desk.ledger.paid == [7]


@pytest.mark.parametrize("then", ["resume", "new message"])
async def test_a_cancel_during_the_payment_keeps_its_result(desk, then):
    await desk.say("Refund $5")
    paying, go_on, pay = asyncio.Event(), threading.Event(), desk.ledger.refund
    loop = asyncio.get_running_loop()

    def slowly(*arguments):
        loop.call_soon_threadsafe(paying.set)
        go_on.wait(30)
        pay(*arguments)

    desk.ledger.refund = slowly
    call = asyncio.create_task(desk.call(desk.yes()))
    await paying.wait()
    call.cancel()
    await asyncio.sleep(0)
    go_on.set()
    with pytest.raises(asyncio.CancelledError):
        await call
    result = await (desk.call(None) if then == "resume" else desk.say("Did it work?"))
    assert "Refunded $5." in [message.content for message in result["messages"]]
    assert desk.ledger.paid == [5]


async def test_a_payment_that_is_tried_again_has_the_same_key(desk):
    await desk.say("Refund $5 and $6")
    pay = desk.ledger.refund

    def time_out(*arguments):
        pay(*arguments)
        raise TimeoutError

    desk.ledger.refund = time_out
    with pytest.raises(TimeoutError):
        await desk.call(desk.yes())
    desk.ledger.refund = pay
    await desk.call(None)
    await desk.call(desk.yes())
    first, again, other = desk.ledger.keys
    assert first == again != other


def renamed(agent, old, *, declared):
    """The agent as a later deploy has it, with one node under a new name."""

    def name(node):
        return "review" if node == old else node

    was = agent.builder
    builder = StateGraph(was.state_schema, was.context_schema)
    for node, spec in was.nodes.items():
        builder.nodes[name(node)] = replace(spec, former_names=[old] if declared and node == old else ())
    builder.edges = {(name(source), name(target)) for source, target in was.edges}
    for source, routers in was.branches.items():
        builder.branches[name(source)] = {
            label: replace(spec, ends=spec.ends and {key: name(end) for key, end in spec.ends.items()})
            for label, spec in routers.items()
        }
    return builder.compile(agent.checkpointer, name=agent.name)


async def test_a_redeploy_that_renames_the_paused_node(desk):
    await desk.say("Refund $5")
    yes, before = desk.yes(by_id=True), desk.agent
    (paused,) = (await before.aget_state(T)).next
    desk.agent = renamed(before, paused, declared=False)
    assert (await desk.agent.aget_state(T)).next == (paused,)
    assert [(p.thread_id, p.reason) for p in await desk.agent.acheck_threads()] == [("1", "missing_node")]
    with pytest.raises(MissingNodeError, match="former_names"):
        await desk.call(yes)
    assert desk.ledger.paid == []
    desk.agent = renamed(before, paused, declared=True)
    assert await desk.agent.acheck_threads() == []
    assert (await desk.call(yes))["messages"][-1].content == "Done."
    assert desk.ledger.paid == [5]
