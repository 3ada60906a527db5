"""Graphs for worker processes. A gate is a file: a node notes its process beside it, and waits for it."""

import asyncio
import operator
import os
from pathlib import Path
from typing import Annotated, TypedDict

from aiograph import START, Send, StateGraph, interrupt
from aiograph.checkpoint.postgres import PostgresSaver


class State(TypedDict, total=False):
    n: int
    folder: str
    log: Annotated[list, operator.add]


def gate(name):
    async def wait(state, writer):
        path = Path(state["folder"], name)
        with open(f"{path}.arrivals", "a") as arrivals:
            arrivals.write(f"{state['n']} {os.getpid()}\n")
        writer(f"waiting at {name}")
        while not path.exists():
            await asyncio.sleep(0.2)
        return {"log": [f"{name} after {len(state['log'])}"]}

    return wait


def arrivals(folder, name):
    """For each run that has reached a gate, the process that did so last."""
    path = Path(folder, f"{name}.arrivals")
    return dict(map(int, line.split()) for line in path.read_text().splitlines()) if path.exists() else {}


def ask(state):
    return {"log": [interrupt("Go on?")]} if state["n"] % 4 == 0 else None


def spread(state):
    return [Send("square", state["n"] + k) for k in range(3)] if state["n"] % 10 == 0 else "last"


def square(number):
    return {"log": [number * number]}


def ordeal_builder(queue):
    builder = StateGraph(State).add_sequence([(name, gate(name)) for name in ("one", "two", "three")])
    builder.add_node(square, task_queue=queue).add_node("last", ask).add_edge(START, "one")
    return builder.add_conditional_edges("three", spread).add_edge("square", "last")


def _stored(builder, lease=3):
    return builder.compile(PostgresSaver(os.environ["DATABASE_URL"], lease=lease))


def ordeal():
    return _stored(ordeal_builder("squares"), 8)  # More heartbeats would swamp the development server.


def _two_gates(**options):
    builder = StateGraph(State).add_node("one", gate("one"), **options).add_node("two", gate("two"))
    return builder.add_edge(START, "one").add_edge("one", "two")


def draining():
    return _stored(_two_gates())


def staged():
    return _stored(_two_gates(task_queue="stage"))


def served():
    return _stored(_two_gates(task_queue="served-stage"))


def recalling():
    def recall(state, runtime):
        return {"log": [item.key for item in runtime.store.search(("notes",))]}

    return StateGraph(State).add_node(recall, task_queue="recall").add_edge(START, "recall")


unsaved = _two_gates()
