"""The graphs that the commands and the inspector are tried on."""

import asyncio
import operator
import os
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Annotated, TypedDict

from aiograph import END, START, RetryPolicy, Send, StateGraph, interrupt
from aiograph.config import record_usage

ODD = '<img src=x onerror="document.title=1"> "a" \\ {é} \x1b[31m --> 日本'


@dataclass
class Parcel:
    kilos: int


class Order(TypedDict, total=False):
    items: dict[str, int]
    total: int
    gate: str
    parcel: Parcel
    notes: Annotated[list[str], operator.add]


class Checks(TypedDict, total=False):
    total: int
    gate: str
    risk: str


async def wait_at(gate):
    while gate and not os.path.exists(gate):
        await asyncio.sleep(0.01)


async def score(checks):
    await wait_at(checks.get("gate"))
    return {"risk": "high" if checks["total"] > 500 else "low"}


def price(order):
    print("noise on standard output")
    record_usage(total_tokens=120)
    return {"total": sum(order["items"].values()), "parcel": Parcel(len(order["items"]))}


def stock(order, runtime):
    if runtime.execution_info.node_attempt == 1:
        raise ConnectionError("The warehouse did not answer")
    return {"notes": ["in stock"]}


def approve(order):
    return {"notes": [f"answer: {interrupt('Ship for $' + str(order['total']) + '?')}"]}


fraud = StateGraph(Checks).add_sequence([score, ("verdict", lambda _: {})]).add_edge(START, "score")
builder = StateGraph(Order).add_node(price).add_node("fraud", fraud.compile()).add_node(approve)
builder.add_node(stock, retry_policy=RetryPolicy(initial_interval=0.001, jitter=False))
builder.add_node("ship", lambda order: {"notes": [f"shipped for {order['total']}"]})
builder.add_edge(START, "price").add_edge("price", "stock").add_edge("price", "fraud")
builder.add_edge("fraud", "approve").add_edge(["stock", "approve"], "ship")
orders = builder.compile(name="orders")

renamed = StateGraph(Order).add_node("ask", approve).add_edge(START, "ask").compile(name="orders")


class Item(TypedDict, total=False):
    text: str
    count: int
    price: float
    urgent: bool
    tags: list[str]


def prepare(item):
    with Path("calls.txt").open("a") as calls:
        print(ascii(item.get("text")), file=calls)
    record_usage(total_tokens=5)


async def finish(item):
    if item.get("text") == "slow":
        print("held", flush=True)
        await wait_at("gate")
    if item.get("text") == "boom" and not os.path.exists("mended"):
        raise KeyError("the secret")
    if item.get("text") == "ask":
        return {"text": interrupt("Which?")}


items = StateGraph(Item).add_sequence([prepare, finish]).add_edge(START, "prepare").compile(name="items")
untyped = StateGraph(dict).add_node("keep", lambda state: state).add_edge(START, "keep").compile()


class Invoice(TypedDict, total=False):
    id: str
    due: date
    sent: datetime
    at: time
    amount: Decimal
    rate: float
    days: int
    paid: bool


def check(state):
    record_usage(total_tokens=100)
    print("checked", state["id"], {key: repr(value) for key, value in sorted(state.items())})
    return {"days": 10 // state.get("days", 1)}


invoices = StateGraph(Invoice).add_sequence([check, ("again", check)]).add_edge(START, "check").compile()


class Count(TypedDict, total=False):
    n: int
    until: int
    seen: Annotated[list, operator.add]


counter = StateGraph(Count).add_node("add", lambda s: {"n": s["n"] + 1}).add_edge(START, "add")
counter = counter.add_conditional_edges("add", lambda s: s["n"] < s["until"], {True: "add", False: END})
counter = counter.compile(name="counter")

wide = StateGraph(Count).add_node("one", lambda n: {"seen": [n]})
wide = wide.add_conditional_edges(START, lambda s: [Send("one", n) for n in range(s["n"])]).compile(
    name="wide"
)

survey = StateGraph(Count).add_edge(START, "a").add_edge(START, "b")
survey.add_node("a", lambda _: {"seen": [interrupt("A number?", response_schema=int)]})
survey = survey.add_node("b", lambda _: {"seen": [interrupt("Anything?")]}).compile(name="survey")


def checked():
    from pydantic import create_model

    model = create_model("Weighed", kilos=(int, ...))
    return StateGraph(model).add_node("weigh", lambda _: None).add_edge(START, "weigh")


odd = StateGraph(Item).add_node(ODD, lambda _: {"text": ODD}).add_edge(START, ODD).compile(name="odd")
