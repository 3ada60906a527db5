"""The graphs whose paused threads are in `formats/1-paused.sqlite`.

`python paused.py FILE`, run on the first release, wrote that file and printed `formats/1-paused.json`.
"""

import asyncio
import json
import operator
import sys
from typing import Annotated, TypedDict

from aiograph.checkpoint import SqliteSaver
from aiograph.config import get_idempotency_key
from aiograph.func import entrypoint, task
from aiograph.graph import START, StateGraph
from aiograph.types import Command, Send, interrupt


class Log(TypedDict):
    log: Annotated[list, operator.add]


def graphs(saver, ran, first="ann"):
    """Each piece of work adds its name and its idempotency key to `ran`. Of two racers, `first` wins."""

    def work(name):
        ran.append([name, get_idempotency_key()])
        return name

    def does(name):
        return lambda state: {"log": [work(name)]}

    def asks(name):
        return lambda state: {"log": [f"{work(name)}={interrupt(name)}"]}

    def fan(**nodes):
        builder = StateGraph(Log)
        for name, node in nodes.items():
            builder.add_node(name, node).add_edge(START, name)
        return builder

    def inner(**options):
        return fan(x=does("x")).add_node("ask", asks("ask")).add_edge("x", "ask").compile(**options)

    @task
    async def fetch(name):
        return work(name)

    @task
    async def confirm(name):
        return f"{work(name)}={interrupt(name)}"

    async def race(act):
        arrived = asyncio.Event()

        async def racer(who):
            if who != first:
                await arrived.wait()
            arrived.set()
            return await act(who)

        return {"log": await asyncio.gather(racer("ann"), racer("bob"))}

    async def question(who):
        return f"{who}={interrupt(who)}"

    async def racing_questions(state):
        work("node")
        return await race(question)

    async def racing_tasks(state):
        done = await race(fetch)
        return {"log": [*done["log"], f"{work('node')}={interrupt('node')}"]}

    async def racing_subgraphs(state):
        async def call(who):
            return (await child.ainvoke({"log": [who]}))["log"][0]

        done = await race(call)
        return {"log": [*done["log"], f"{work('node')}={interrupt('node')}"]}

    @entrypoint(checkpointer=saver)
    async def tasks(input):
        return {"log": [await fetch("one"), await fetch("two"), await confirm("three")]}

    def twice(state):
        return {"log": [work("twice"), interrupt("first"), interrupt("second")]}

    child = fan(x=does("x")).compile()
    sends = StateGraph(Log).add_node("each", lambda n: (asks if n else does)(f"each{n}")(None))
    sends.add_conditional_edges(START, lambda state: [Send("each", n) for n in range(3)])
    builders = {
        "plain": fan(done=does("done"), ask=asks("ask")),
        "edited": fan(done=does("done"), ask=asks("ask")),
        "half answered": fan(twice=twice),
        "sends": sends,
        "subgraph": fan(inner=inner()),
        "subgraph with memory": fan(inner=inner(checkpointer=True)),
        "racing questions": fan(node=racing_questions),
        "racing tasks": fan(node=racing_tasks),
        "racing subgraphs": fan(node=racing_subgraphs),
    }
    return {name: builder.compile(checkpointer=saver) for name, builder in builders.items()} | {
        "tasks": tasks
    }


async def finish(graph, config):
    """Answer each question with its own text in capitals, by its id."""
    while questions := (await graph.aget_state(config)).interrupts:
        result = await graph.ainvoke(Command(resume={q.id: q.value.upper() for q in questions}), config)
    return result


async def write(path):
    ran, report = [], {}
    async with SqliteSaver(path) as saver:
        for name, graph in graphs(saver, ran).items():
            config = {"configurable": {"thread_id": name}}
            await graph.ainvoke({"log": []}, config, request_key="start")
            if name == "edited":
                await graph.aupdate_state(config, {"log": ["edit"]})
            if name == "half answered":
                await graph.ainvoke(Command(resume="FIRST"), config)
            history = [snapshot async for snapshot in graph.aget_state_history(config)]
            report[name] = {
                "ran": ran[:],
                "questions": {q.id: q.value for q in (await graph.aget_state(config)).interrupts},
                "history": [[each.config["configurable"]["checkpoint_id"], each.values] for each in history],
            }
            ran.clear()
        await saver.abackup(f"{path}.resumed")
    async with SqliteSaver(f"{path}.resumed") as saver:
        for name, graph in graphs(saver, ran, "bob").items():
            report[name]["result"] = await finish(graph, {"configurable": {"thread_id": name}})
            report[name]["ran on resume"] = sorted(ran)
            ran.clear()
    print(
        "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in report.items()) + "\n}"
    )


if __name__ == "__main__":
    asyncio.run(write(sys.argv[1]))
