"""Graphs for the inspector's pages. A gate is a file that a node waits for."""

import asyncio
import operator
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool

from aiograph import START, MessagesState, StateGraph, interrupt, pause_for, wait_for_event
from aiograph.prebuilt import ToolNode, tools_condition


async def gate(name):
    while not Path(name).exists():
        await asyncio.sleep(0.02)


class Model(BaseChatModel):
    """It looks the weather up, and then says it. At "wait", it stops in mid-reply until its gate opens."""

    _llm_type: str = "scripted"

    def _generate(self, *args, **kwargs):
        raise NotImplementedError

    async def _astream(self, messages, *args, **kwargs):
        last, usage = messages[-1], {"input_tokens": 12, "output_tokens": 3, "total_tokens": 15}
        if last.type == "human":
            call = {"name": "weather", "args": f'{{"city": "{last.content}"}}', "id": "call", "index": 0}
            yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=[call]))
            return
        yield ChatGenerationChunk(message=AIMessageChunk("It is "))
        if "wait" in last.content:
            await gate("reply")
        yield ChatGenerationChunk(message=AIMessageChunk(f"{last.content}.", usage_metadata=usage))


@tool
def weather(city: str) -> str:
    """The weather in a city."""
    return f"sunny in {city}"


async def model(state):
    return {"messages": [await Model().ainvoke(state["messages"], stream=True)]}


chat = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode([weather]))
chat = chat.add_edge(START, "model").add_conditional_edges("model", tools_condition)
chat = chat.add_edge("tools", "model").compile()


@dataclass
class Line:
    item: str
    price: Decimal


class Invoice(TypedDict, total=False):
    customer: str
    due: date
    lines: list[Line]
    tags: set[str]
    speed: Literal["slow", "fast"]
    loose: dict
    said: Annotated[list, operator.add]


@dataclass
class Clerk:
    name: str


def prepare(state):
    return {"loose": {"first": state["lines"][0], "on": state["due"], 1: 1.0}}


def ask(name):
    def node(state, runtime):
        answers = [interrupt(f"{name}: {state['customer']} by {state['due']}?"), interrupt(f"{name}: sure?")]
        return {"said": [f"{runtime.context.name} heard {answers}"]}

    return node


def total(state):
    loose = state["loose"]
    amount = sum(line.price for line in state["lines"]) + loose["first"].price
    kinds = [type(each).__name__ for each in (amount, state["tags"], loose["on"], loose[1])]
    return {"said": [f"{amount} on {state['due'] + timedelta(1):%d %b}: {' '.join(kinds)}"]}


invoice = StateGraph(Invoice, context_schema=Clerk).add_node(prepare).add_node("a", ask("a"))
invoice = invoice.add_node("b", ask("b")).add_node(total).add_edge(START, "prepare").add_edge("prepare", "a")
invoice = invoice.add_edge("prepare", "b").add_edge(["a", "b"], "total").compile()


class Count(TypedDict, total=False):
    n: int


double = StateGraph(Count).add_node("double", lambda state: {"n": 2 * state["n"]}).add_edge(START, "double")
double = double.compile()


def twice(state):
    return double.invoke(double.invoke(state))


def by_price(state):
    return state["price"]


routed = StateGraph(Count).add_node(twice).add_edge(START, "twice").add_conditional_edges("twice", by_price)
routed = routed.compile()


def later(state):
    pause_for(timedelta(days=3))
    interrupt("Still there?", timeout=0.01, default=None)
    return {"n": wait_for_event("paid")}


waiting = StateGraph(Count).add_node(later).add_edge(START, "later").compile()


class Log(TypedDict):
    log: Annotated[list, operator.add]


def reply(state):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    usage = {"prompt_tokens": 3, "completion_tokens": 4}
    text = {"role": "assistant", "content": [{"type": "output_text", "text": "Done"}], "usage": usage}
    return {"log": [("system", "Be brief"), {"role": "assistant", "tool_calls": [call]}, text]}


plain = StateGraph(Log).add_node(reply).add_edge(START, "reply").compile()


class Dated(TypedDict):
    due: date
    note: str


def confirm(state):
    return {"note": f"{state['due']:%d %b} {interrupt('Postcode?', response_schema=str)!r}"}


def factory(config):
    return StateGraph(Dated).add_node(confirm).add_edge(START, "confirm").compile()


def remembering(n):
    return StateGraph(Count).add_node("set", lambda _: {"n": n}).add_edge(START, "set").compile(True)


first, second = remembering(1), remembering(2)


def recover(state):
    if state["n"]:
        raise ValueError("😀漢字" * 100_000)
    return second.invoke(first.invoke(state))


handled = StateGraph(Count).add_node(by_price, error_handler=recover).add_edge(START, "by_price").compile()


class Ratio(TypedDict):
    n: Annotated[int, lambda old, new: new // old]


rejected = (
    StateGraph(Ratio).add_node("call", lambda _: double.invoke({"n": 1})).add_edge(START, "call").compile()
)


def by_key(request):
    return {"key-a": "ada", "key-b": "bob"}.get(request.headers.get("x-api-key"))
