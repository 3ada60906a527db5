"""Graphs that the storage tests run, and child processes that run them: `python -m ... NAME ARGUMENTS`."""

import asyncio
import itertools
import operator
import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from typing import Annotated, TypedDict

from aiograph.checkpoint import open_saver
from aiograph.errors import StorageError
from aiograph.graph import END, START, StateGraph
from aiograph.limits import Limit
from aiograph.types import Send
from tests.support import ROOT, Log, line, thread


def text(seed, length=1000):
    """Text that does not compress or repeat."""
    return random.Random(seed).randbytes(length // 2).hex()


def echo(saver):
    """Each run adds its input and "n" to the log."""
    return line("n").compile(checkpointer=saver)


def chat(saver, turns, name="1", start=0):
    graph = line(("reply", lambda state: {"log": [{"text": text(-len(state["log"]))}]}))
    graph = graph.compile(checkpointer=saver)
    return [graph.invoke({"log": [{"text": text(n)}]}, thread(name)) for n in range(start, start + turns)][-1]


def history(graph, name="1"):
    return [snapshot.values for snapshot in graph.get_state_history(thread(name))]


class Rounds(TypedDict):
    log: Annotated[list, operator.add]
    round: int


class Item(TypedDict):
    item: str
    log: Annotated[list, operator.add]


def tangle(saver, on_call=lambda name: None, rounds=3):
    """Rounds of an uneven join beside a fan-out of subgraphs, each of which has a subgraph of its own."""

    def node(name, key, turns=0):
        async def act(state):
            on_call(f"{name} {state[key]}")
            for _ in range(turns):
                await asyncio.sleep(0.001)
            return {"log": [f"{name} {state[key]}"]}

        return name, act

    deep = line(node("x", "item", 1), node("y", "item"), schema=Item).compile()

    async def middle(state):
        return {"log": (await deep.ainvoke({"item": state["item"], "log": []}))["log"]}

    inner = StateGraph(Item, output_schema=Log).add_sequence([node("w", "item"), middle])
    builder = StateGraph(Rounds).add_node("inner", inner.add_edge(START, "w").compile())
    for name, turns in {"fork": 0, "short": 0, "long1": 2, "long2": 1}.items():
        builder.add_node(*node(name, "round", turns))
    builder.add_node("join", lambda state: {"round": state["round"] + 1, "log": ["join"]})
    builder.add_edge(START, "fork").add_edge("fork", "short").add_edge("fork", "long1").add_edge(
        "long1", "long2"
    )
    builder.add_conditional_edges(
        "fork", lambda s: [Send("inner", {"item": f"{s['round']}.{n}"}) for n in range(3)]
    )
    builder.add_edge(["short", "long2", "inner"], "join")
    builder.add_conditional_edges("join", lambda state: "fork" if state["round"] < rounds else END)
    return builder.compile(checkpointer=saver)


def say(word):
    os.write(1, f"{word}\n".encode())


def run_tangle(where, durability, calls, delay):
    """Start the thread or go on with it, naming each node. Die `delay` seconds after that many `calls`."""
    left = itertools.count(int(calls), -1)

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def on_call(name):
        say(name)
        if (n := next(left)) == 0:
            threading.Timer(float(delay), die).start()
        elif n == -8:
            die()

    graph = tangle(open_saver(where), on_call)
    started = graph.get_state(thread()).created_at is not None
    graph.invoke(None if started else {"round": 0}, thread(), durability=durability)


def append(where, name, count):
    """Once told to go, add entries to a thread that others write too, and to one of its own."""
    graph = echo(open_saver(where))
    say("ready")
    sys.stdin.readline()

    async def main():
        calls = [(f"{name}.{n}", id) for n in range(int(count)) for id in ("shared", name)]
        await asyncio.gather(*(graph.ainvoke({"log": [entry]}, thread(id)) for entry, id in calls))

    asyncio.run(main())


def stall(where, lease):
    """Hold a thread until told to go on."""

    def wait(state):
        say("holding")
        sys.stdin.readline()
        return {"log": ["stale"]}

    try:
        line(("n", wait)).compile(checkpointer=open_saver(where, lease=float(lease))).invoke(
            {"log": []}, thread()
        )
    except StorageError as error:
        say(type(error).__name__)


def limited(url, count):
    """Once told to go, say when each call gets past a limit of 5 in 0.2 s."""

    async def call(state):
        say(time.time())

    graph = line(("call", call), limit=Limit(rate=5, per=0.2, name="api", db=url)).compile()
    say("ready")
    sys.stdin.readline()
    graph.batch([{"log": []}] * int(count))


@contextmanager
def child(*arguments):
    command = [sys.executable, "-m", __name__, *map(str, arguments)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True, bufsize=1) as process:
        try:
            yield process
        finally:
            process.kill()


def start_together(processes):
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        process.stdin.write("go\n")


class Counting(TypedDict):
    value: object
    n: int


def looping(change, every, saver):
    """Applies `change(value, n)` at each step, and ends a run after `every` steps."""

    async def step(state):
        return {"value": change(state["value"], state["n"]), "n": state["n"] + 1}

    builder = StateGraph(Counting).add_node(step).add_edge(START, "step")
    builder.add_conditional_edges("step", lambda state: "step" if state["n"] % every else END)
    return builder.compile(checkpointer=saver)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
