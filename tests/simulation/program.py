"""The real graph for a scenario's nodes. Its code reports all that it does to the call that runs it.

Each piece of code is written once, as a coroutine that takes a style. In the `Sync` style it never suspends,
so a plain function can run it.
"""

import asyncio
import operator
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial, reduce
from typing import Annotated, TypedDict
from zlib import crc32

from langchain_core.tools import tool

from aiograph._marks import with_fold
from aiograph.func import task
from aiograph.graph import StateGraph
from aiograph.prebuilt import ToolNode
from aiograph.types import Command, Overwrite, RetryPolicy, Send, interrupt
from tests.simulation import model
from tests.simulation.world import Flaky, here, world


class Sync:
    @staticmethod
    def function(body):
        def run(argument):
            try:
                body(Sync, argument).send(None)
            except StopIteration as stop:
                return stop.value
            raise AssertionError("Sync code awaited something.")

        return run

    @staticmethod
    async def sleep(seconds):
        time.sleep(seconds)

    @staticmethod
    async def result(future):
        return future.result()

    @staticmethod
    async def invoke(runnable, input):
        return runnable.invoke(input)


class Async:
    @staticmethod
    def function(body):
        async def run(argument):
            return await body(Async, argument)

        return run

    sleep = staticmethod(asyncio.sleep)

    @staticmethod
    def result(future):
        return future

    @staticmethod
    def invoke(runnable, input):
        return runnable.ainvoke(input)


async def dawdle(style):
    if seconds := world.random.choice((0, 0, 0.002, 0.005, 0.02)):
        await style.sleep(seconds)


async def begin(style, label):
    """Start a node, task or tool: pay under its idempotency key, and take a while."""
    visit = here()
    visit.begin(label)
    await dawdle(style)
    visit.hazard()
    return visit


async def ask(style, label, **options):
    answer = interrupt(label, **options)
    here().got_answer(label, answer)
    answer.append("changed in place")


async def job(style, label):
    visit = await begin(style, label)
    if label.endswith("?"):
        await ask(style, label, **({"response_schema": list[str]} if label.endswith("!?") else {}))
    visit.end(label)
    return [label]


TASKS = {style: task(name="job")(style.function(job)) for style in (Sync, Async)}


async def collect(style, label, future):
    result = await style.result(future)
    world.expect(result == [label], "results", f"The task {label} returned {result}.")
    result.append("changed in place")
    here().returned(label)


@tool
def sync_job(label: str) -> str:
    """Do a job."""
    return Sync.function(job)(label)[0]


@tool
async def async_job(label: str) -> str:
    """Do a job."""
    return (await job(Async, label))[0]


@tool
async def refund(label: str) -> None:
    """Ask for approval."""
    await ask_later(Async, label)


TOOLS = ToolNode([sync_job, async_job])


# What a node can do. Each act takes the node's style and a label that no other act has.

ACTS = {}


def act(function):
    ACTS[function.__name__] = function
    return function


@act
async def question(style, label):
    await ask(style, f"{label}?")


@act
async def two_questions(style, label):
    await ask(style, f"{label}x?")
    here().hazard()
    await ask(style, f"{label}y?")


@act
async def question_with_schema(style, label):
    await ask(style, f"{label}!?", response_schema=list[str])


@act
async def one_task(style, label):
    await collect(style, label, TASKS[style](label))


@act
async def tasks_that_ask(style, label):
    for each, future in [(each, TASKS[style](each)) for each in (f"{label}x?", f"{label}y", f"{label}z?")]:
        await collect(style, each, future)


@act
async def chains_of_tasks(style, label):
    async def chain(name):
        await dawdle(style)
        for each in (f"{label}{name}1", f"{label}{name}2"):
            await collect(style, each, TASKS[style](each))

    await (chain("x") if style is Sync else asyncio.gather(chain("x"), chain("y")))


@act
async def tools(style, label):
    name, labels = "sync_job" if style is Sync else "async_job", [f"{label}w?", f"{label}x", f"{label}y!?"]
    calls = [{"type": "tool_call", "name": name, "id": each[-3:], "args": {"label": each}} for each in labels]
    said = [message.content for message in (await style.invoke(TOOLS, calls))["messages"]]
    world.expect(said == labels, "results", f"The tools {labels} returned {said}.")


async def ask_later(style, label):
    await dawdle(style)
    await ask(style, label)


def racing(start):
    """An act that asks two questions at once, each from what `start` makes of a label."""

    async def race(style, label):
        labels = f"{label}ann?", f"{label}bob?"
        if style is Async:
            await asyncio.gather(*map(start, labels))
            return
        with ThreadPoolExecutor() as pool:
            for future in [
                pool.submit(copy_context().run, Sync.function(ask_later), each) for each in labels
            ]:
                future.result()

    return race


ACTS["race"] = racing(partial(ask_later, Async))
ACTS["race_in_tasks"] = racing(lambda label: asyncio.create_task(ask_later(Async, label)))
ACTS["race_in_wait_for"] = racing(lambda label: asyncio.wait_for(ask_later(Async, label), 60))
ACTS["race_in_shields"] = racing(lambda label: asyncio.shield(ask_later(Async, label)))
ACTS["race_in_tools"] = racing(lambda label: refund.ainvoke({"label": label}))


# The state. `index["log"]` always equals `log`, through a reducer that may change a nested list.


def merge(left, right):
    return {key: left.get(key, []) + right.get(key, []) for key in {**left, **right}}


# It counts as one of aiograph's own, so that some inputs are taken on the state that a process remembers.
with_fold(merge, lambda value, writes: reduce(merge, writes, value))


def merge_in_place(left, right):
    for key, entries in right.items():
        left.setdefault(key, []).extend(entries)
    return left


def add_or_fail(left, right):
    world.in_reducer()
    return left + right


def schemas(add, merge):
    class Inner(TypedDict, total=False):
        log: Annotated[list, add]
        index: Annotated[dict, merge]
        tally: Annotated[int, add_or_fail]
        visits: Annotated[list, add]

    class Outer(TypedDict, total=False):
        log: Annotated[list, add]
        index: Annotated[dict, merge]
        tally: Annotated[int, add_or_fail]
        notes: Annotated[list, add]
        rows: list

    return Outer, Inner


SCHEMAS = {False: schemas(operator.add, merge), True: schemas(operator.iadd, merge_in_place)}


def writing(entry):
    update = {"log": [entry], "index": {"log": [entry]}}
    return (
        update | {"tally": 1} if crc32(entry.encode()) % 2 else update
    )  # Its reducer fails only some tasks.


def build(scenario):
    outer, inner = SCHEMAS[scenario.in_place and not scenario.promised]
    return _builder(scenario.nodes, outer, inner, saved=True)


def _builder(nodes, schema, inner, saved):
    builder = StateGraph(schema)
    links = [(node, *model.sources(nodes, node)) for node in nodes]
    for node in nodes:
        child = None
        if node.child:
            checkpointer = {"remembering": True, "unsaved": False}.get(node.child_is)
            child = _builder(node.child, inner, inner, saved and checkpointer is not False)
            child = child.compile(checkpointer=checkpointer)
        if node.is_graph:
            builder.add_node(node.name, child, echo=False)
            continue
        gotos = [target for target, before, by in links if by == "goto" and node in before]
        style, policies = Sync if node.sync else Async, {}
        if node.trouble == "flaky":
            policies["retry_policy"] = RetryPolicy(initial_interval=0.01, retry_on=Flaky)
        if node.is_handled:
            policies["error_handler"] = style.function(partial(_handle, node))
        builder.add_node(node.name, style.function(partial(_run, node, child, gotos, saved)), **policies)
    for node, before, by in links:
        if by == "join":
            builder.add_edge([source.name for source in before], node.name)
        for source in before:
            if by == "edge":
                builder.add_edge(source.name, node.name)
            elif by in ("router", "send"):
                style = Sync if node.sync else Async
                router = style.function(partial(_route, node, by))
                router.__name__ = f"to_{node.name}"
                builder.add_conditional_edges(source.name, router, [node.name])
    return builder


def _targets(node, by, last):
    return [Send(node.name, {"log": [s]}) if s else node.name for s in model.choose(node, by, last)]


async def _route(node, by, style, state):
    if visit := here():
        visit.hazard()
    return _targets(node, by, state["log"][-1])


async def _run(node, child, gotos, saved, style, state):
    label = model.label_of(node.name, state["log"])
    visit = here()
    visit.reads(state)
    if node.is_handled:
        visit.begin(label)
        visit.end(label)
        raise LookupError(label)
    await begin(style, label)
    if "rows" in state and type(state["rows"][0]) is dict:
        state["rows"][0][label] = True
        visit.marked(label)
    for index, name in enumerate(node.acts):
        await ACTS[name](style, f"{label}/{index}")
    if child is not None:
        await _call(style, node, child, label, visit)
    if node.trouble == "flaky":
        visit.fail_once(label)
    visit.end(label, saved=saved)
    goto = [target for each in gotos for target in _targets(each, "goto", label)]
    return Command(update=writing(label), goto=goto) if gotos else writing(label)


async def _call(style, node, child, label, visit):
    scope = f">{label}/in"
    log = Overwrite([scope]) if node.child_is == "remembering" else [scope]
    result = await style.invoke(child, {"log": log, "visits": [scope]})
    visit.reads(result)
    visit.returned(f"{scope[1:]}/")
    visit.hazard()
    expected = [*model.result_of(node.child, (scope,))]
    world.expect(
        result["log"] == expected, "results", f"A subgraph returned {result['log']}, not {expected}."
    )
    await dawdle(style)


async def _handle(node, style, state):
    label = model.label_of(node.name, state["log"])
    visit = here()
    await dawdle(style)
    visit.hazard()
    return writing(label)
