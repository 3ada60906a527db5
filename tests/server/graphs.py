"""The graphs and the auth hook that the tests serve. They work in the server's current folder."""

import asyncio
import operator
import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.language_models import GenericFakeChatModel
from pydantic import BaseModel

from aiograph import pause_for
from aiograph.config import get_stream_writer
from aiograph.graph import START, MessagesState, StateGraph
from aiograph.testing import Clock
from aiograph.types import interrupt


class Log(TypedDict, total=False):
    log: Annotated[list, operator.add]
    gate: str
    count: int


def line(*nodes, schema=Log, **options):
    builder = StateGraph(schema, **options).add_sequence(nodes)
    return builder.add_edge(START, next(iter(builder.nodes))).compile()


async def reply(state):
    model = GenericFakeChatModel(messages=iter([f"you said {state['messages'][-1].content}"]))
    return {"messages": [await model.ainvoke(state["messages"])]}


def note(name):
    with open("calls.txt", "a") as calls:
        print(name, file=calls)
    return {"log": [name]}


async def first(state):
    return note("first")


async def wait(state, runtime):
    """Waits until the test makes the file that `gate` names."""
    write, told = get_stream_writer(), False
    await write({"waiting": os.getpid()})
    while "gate" in state and not Path(state["gate"]).exists():
        if runtime.drain_requested and not told:
            told = True
            await write("draining")
        await asyncio.sleep(0.005)
    for number in range(state.get("count", 0)):
        await write(number)
    return note("wait")


async def last(state):
    return note("last")


async def ask(state):
    return {"log": [interrupt("send it?")]}


async def ask_again(state):
    return {"log": [interrupt("really?")]}


async def fail(state):
    raise ConnectionError("password=hunter2")


async def die(state):
    os._exit(9)


@dataclass
class Style:
    tone: str = "plain"


async def remember(state, runtime):
    await runtime.store.aput(("notes",), "last", {"log": state["log"]})
    return {"log": [runtime.server_info.user, runtime.context.tone]}


class Order(BaseModel):
    amount: int


chat = line(reply, schema=MessagesState)
steps = line(first, wait, last)
approval = line(ask, ask_again)
broken = line(first, fail)
deadly = line(die)
memory = line(remember, context_schema=Style)
typed = line(("double", lambda order: {"amount": order.amount * 2}), schema=Order)
nested = line(("inner", approval))


DAY = timedelta(days=1)


async def approve(state):
    return {"log": [interrupt("send it?", timeout=DAY, default="expired")]}


async def later(state):
    pause_for(DAY)


async def follow_up(state):
    return note("follow_up")


reminder = line(approve, later, follow_up)


def days_later():
    """`reminder`, in a process whose clock is as many days ahead as the file `days` says."""
    Clock().__enter__().advance(DAY * int(Path("days").read_text()))
    return reminder


def caller(request):
    return request.headers.get("x-user")
