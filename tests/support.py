"""Small graphs and helpers that many tests share."""

import asyncio
import operator
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Annotated, TypedDict

from aiograph.graph import START, StateGraph

ROOT = Path(__file__).parent.parent


class Log(TypedDict, total=False):
    log: Annotated[list, operator.add]
    value: object


def thread(name="1", **more):
    return {"configurable": {"thread_id": name}, **more}


def says(name):
    """A node that appends its name to `log`."""
    return lambda state: {"log": [name]}


def add(builder, nodes, **options):
    for node in nodes:
        builder.add_node(*((node, says(node)) if isinstance(node, str) else node), **options)
    return builder


def line(*nodes, schema=Log, **options):
    """A builder whose nodes, each a name or a (name, action) pair, run one after another."""
    builder = add(StateGraph(schema), nodes, **options)
    names = [*builder.nodes]
    for source, target in zip([START, *names], names, strict=False):
        builder.add_edge(source, target)
    return builder


def side_by_side(*nodes, schema=Log, **options):
    """A builder whose nodes all run in the first step."""
    builder = add(StateGraph(schema), nodes, **options)
    for name in builder.nodes:
        builder.add_edge(START, name)
    return builder


class Counted:
    """A node that logs its name and counts its calls. Its first `failures` calls raise."""

    def __init__(self, name, failures=0, error=ConnectionError):
        self.name, self.failures, self.error, self.calls = name, failures, error, 0

    async def __call__(self, state):
        self.calls += 1
        if self.calls <= self.failures:
            raise self.error(f"{self.name} failed")
        return {"log": [self.name]}


class Gate:
    """A node that waits until it is opened."""

    def __init__(self, name="gate"):
        self.name, self.calls, self.cancelled = name, 0, False
        self.reached, self.open = asyncio.Event(), asyncio.Event()

    async def __call__(self, state):
        self.calls += 1
        self.reached.set()
        try:
            await self.open.wait()
        except asyncio.CancelledError:
            self.cancelled = True
            await asyncio.sleep(0)  # Cleaning up may take more than one turn of the loop.
            raise
        return {"log": [self.name]}


async def quiet(turns=50):
    """Let every task that can run without I/O do so."""
    for _ in range(turns):
        await asyncio.sleep(0)


def other_tasks():
    return asyncio.all_tasks() - {asyncio.current_task()}


def run_python(code, *arguments, cwd=None):
    """The output of a program that must exit by itself, without a word on stderr."""
    command = [
        sys.executable,
        "-W",
        "error::RuntimeWarning",
        "-c",
        textwrap.dedent(code),
        *map(str, arguments),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, cwd=cwd or ROOT)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout
