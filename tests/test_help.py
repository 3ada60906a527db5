"""The docstring of each everyday name explains its arguments and its result, with an example that runs."""

import ast
import asyncio
import inspect
import operator
import os
import re
import textwrap
import threading
from datetime import timedelta
from typing import Annotated, TypedDict

import pytest

import aiograph
from aiograph import START, CompiledStateGraph, InMemorySaver, SqliteSaver, StateGraph, types
from aiograph.cache.memory import InMemoryCache
from aiograph.cache.sqlite import SqliteCache
from aiograph.checkpoint.base import BaseCheckpointSaver
from aiograph.checkpoint.postgres import PostgresSaver
from aiograph.checkpoint.postgres.aio import AsyncPostgresSaver
from aiograph.func import entrypoint, task
from aiograph.prebuilt import ToolNode, tools_condition
from aiograph.runtime import RunControl
from tests import surface
from tests.postgres_server import shared_server
from tests.support import thread

TWINS = """
    invoke stream batch batch_as_completed get_state get_state_history get_key_history update_state
    bulk_update_state send_event resume_due keep_resuming resume_orphans check_threads
""".split()  # noqa: SIM905
CALLED = [
    *(StateGraph, aiograph.add_messages, aiograph.Runtime, aiograph.Limit, aiograph.Budget, entrypoint, task),
    *(types.interrupt, types.Command, types.Send, types.Overwrite, types.StateSnapshot, types.GraphOutput),
    *(types.RetryPolicy, types.TimeoutPolicy, types.CachePolicy, types.TracePolicy),
    *(BaseCheckpointSaver, InMemorySaver, SqliteSaver, aiograph.AsyncSqliteSaver),
    *(PostgresSaver, AsyncPostgresSaver, InMemoryCache, SqliteCache, ToolNode, tools_condition),
]
METHODS = [
    *((cls, name) for cls in (StateGraph, BaseCheckpointSaver) for name, _ in surface.members(cls)),
    *((CompiledStateGraph, prefix + name) for name in TWINS for prefix in ("", "a")),
    (CompiledStateGraph, "with_config"),
    (SqliteSaver, "from_conn_string"),
    (PostgresSaver, "from_conn_string"),
    (ToolNode, "invoke"),
    (ToolNode, "ainvoke"),
]
EVERYDAY = {value.__name__: value for value in CALLED} | {
    f"{cls.__name__}.{name}": dict(surface.members(cls))[name] for cls, name in METHODS
}


def section(name, *headings):
    """Read from the source, as an editor does."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(EVERYDAY[name]))).body
    found = re.search(
        rf"^(?:{'|'.join(headings)}):\n((?: .*\n|\n)*)", f"{ast.get_docstring(definition)}\n", re.M
    )
    return textwrap.dedent(found[1]) if found else ""


def explained(name):
    return {*re.findall(r"^\**(\w+): \S", section(name, "Args", "Attributes"), re.M)}


@pytest.mark.parametrize("name", EVERYDAY)
def test_each_argument_and_the_result_are_explained(name):
    value = EVERYDAY[name]
    taken = {parameter.name for parameter in surface.parameters(value)} - {"early", "unknown"}
    if "batch" in name:  # Three of the four pass their options on to this one.
        taken |= {parameter.name for parameter in surface.parameters(CompiledStateGraph.abatch_as_completed)}
    elif name == "StateGraph.add_node":
        taken.remove("options")  # Its overloads spell them out.
    assert explained(name) == taken
    if inspect.isfunction(value) and value.__annotations__["return"] != "None":
        assert section(name, "Returns", "Yields")


@pytest.mark.parametrize(
    "name", [name for name in EVERYDAY if name.replace(".", ".a") in EVERYDAY.keys() - {name}]
)
def test_twins_say_the_same(name):
    def words(name):
        return re.sub(r"`a(invoke|stream)`", r"`\1`", section(name, "Args") + section(name, "Raises")).split()

    assert words(name) == words(name.replace(".", ".a"))


class State(TypedDict):
    text: str
    messages: Annotated[list, operator.add]


def draft(state):
    return {"text": "Draft"}


def review(state):
    return None


async def summarize(state):
    return None


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@pytest.mark.parametrize("name", EVERYDAY)
async def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = section(name, "Example")
    assert name.rpartition(".")[2] in example or name in ("StateSnapshot", "GraphOutput")
    if "DATABASE_URL" in example:
        monkeypatch.setenv("DATABASE_URL", shared_server().new_database())
    if "langgraph.db" in example:
        from langgraph.checkpoint.sqlite import SqliteSaver as Theirs

        with Theirs.from_conn_string("langgraph.db") as theirs:
            theirs.setup()
    builder = StateGraph(State).add_sequence([draft, review]).add_edge(START, "draft")
    graph = builder.compile(saver := InMemorySaver())
    await graph.ainvoke({}, thread())
    names = {name: getattr(module, name) for module in (aiograph, types) for name in module.__all__}
    names |= {value.__name__: value for value in (*CALLED, asyncio, os, threading, timedelta, RunControl)}
    names |= {**globals(), "builder": builder, "graph": graph, "saver": saver, "config": thread()}
    if running := eval(compile(example, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
        await running
    if "waker" in names:
        await names["waker"]
