"""What the page asks for. These routes are the page's own, and no part of the API."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any, TypeAlias
from weakref import WeakKeyDictionary

import msgspec
from anyio.to_thread import run_sync

from aiograph._facade import mentions, not_found, plan_at, plan_of, timestamp
from aiograph._inspection.causes import add_answers, add_subgraphs, joins_of
from aiograph._inspection.changes import changes
from aiograph._inspection.forms import context_fields, growing_keys, input_fields, whole_input
from aiograph._inspection.history import (
    History,
    describe_step,
    describe_thread,
    parent_of,
    unfinished_paths,
    values_of,
)
from aiograph.checkpoint._due import inbox_of
from aiograph.checkpoint._records import Saved, ThreadStatus
from aiograph.checkpoint.base import ThreadInfo, threads_of
from aiograph.constants import ROOT
from aiograph.server._api.parsing import Fields, Object
from aiograph.server._inspector.layout import lay_out, observed
from aiograph.server._inspector.view import View
from aiograph.server._problems import Problem
from aiograph.server._site import Graph

MOST_TASKS = 200
_OBSERVED_STEPS = 1000
_MOST_EVENTS = 100
_OF_ONE_RUN = "run_id", "request_key"
_STOPS = "CancelledError(", "KeyboardInterrupt(", "GeneratorExit("
_Text: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")]
_Size: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=10_000)]
_layouts: WeakKeyDictionary[Graph, Object] = WeakKeyDictionary()


async def graphs(view: View, query: Fields) -> list[Object]:
    """The fields of each graph's input and context. They are `None` where none are declared."""
    plans = {name: graph and plan_of(graph) for name, graph in view.graphs.items()}
    return [
        {
            "name": name,
            "input": plan and input_fields(plan),
            "whole": plan and whole_input(plan),
            "context": plan and context_fields(plan),
        }
        for name, plan in plans.items()
    ]


class Search(Fields):
    text: str = ""
    status: ThreadStatus | None = None
    limit: _Size = 100


def _thread(view: View, info: ThreadInfo) -> Object:
    found = describe_thread(info)
    found["metadata"] = {key: value for key, value in found["metadata"].items() if key not in _OF_ONE_RUN}
    if info.status == "failed" and (info.error or "").startswith(_STOPS):
        return {**found, "status": "stopped", "error": None}
    return {**found, "error": info.error and view.error(info.error)}


async def threads(view: View, query: Search) -> list[Object]:
    return [_thread(view, info) for info in await view.search(query.text, query.status, query.limit)]


class Place(Fields):
    thread: _Text
    ns: _Text = ""


async def thread(view: View, query: Place) -> Object:
    """Where it stands, and while it runs, the nodes that are at work."""
    info, history = await view.thread(query.thread), History(view.saver, query.thread)
    running = await unfinished_paths(history, await history.load()) if info.status == "running" else []
    name, inbox = (
        await view.graph_of(info),
        await threads_of(view.saver).read(partial(inbox_of, query.thread)),
    )
    graph = view.graphs.get(name or "")
    return {
        **_thread(view, info),
        "served_as": name,
        "is_drawn": graph is not None,
        "growing_keys": [] if graph is None else growing_keys(plan_of(graph)),
        "run": await view.run_on(query.thread),
        "running": running,
        "events": [{"name": name, "sent_at": timestamp(at)} for at, name in inbox[:_MOST_EVENTS]],
    }


class Page(Place):
    before: _Text | None = None
    after: _Text | None = None
    limit: _Size = 1000


async def steps(view: View, query: Page) -> list[Object]:
    await view.thread(query.thread)
    history = History(view.saver, query.thread, query.ns)
    return await history.page(query.limit, before=query.before, after=query.after)


class Step(Place, kw_only=True):
    checkpoint: _Text


async def step(view: View, query: Step) -> Object:
    info, history = await view.thread(query.thread), History(view.saver, query.thread, query.ns)
    if (saved := await history.load(query.checkpoint)) is None:
        raise not_found(query.thread, query.ns, query.checkpoint)
    parent = await parent_of(history, saved)
    found = await describe_step(history, saved, parent)
    before = {} if parent is None else values_of(parent)
    found["changes"] = await run_sync(changes, before, values_of(saved))
    found["waiting"] = await unfinished_paths(history, saved) if saved.is_head else []
    found["is_newest"], found["has_keys"] = saved.is_head, ROOT not in saved.checkpoint.values
    graph = view.graphs.get(await view.graph_of(info) or "")
    if graph is not None and (plan := plan_at(plan_of(graph), query.ns, mentions(saved.checkpoint))):
        found["joins"] = [*joins_of(plan, saved)]
    for name, start in (("tasks", parent), ("next", saved)):
        found[f"{name}_count"] = len(found[name])
        found[name] = tasks = [_task(view, task, saved) for task in _notable(found[name])]
        if start is not None and tasks:
            await add_answers(history, start, tasks)
            await add_subgraphs(history, start, tasks)
    return found


def _task(view: View, task: Object, saved: Saved) -> Object:
    """Its questions are stale if it last ran before the edit that made `saved`."""
    record, point = saved.tasks.get(task["key"]), saved.checkpoint
    return {
        **task,
        "errors": [*map(view.error, task["errors"])],
        "traceback": task["traceback"] if view.shows_errors else None,
        "is_stale": point.source == "update" and record is not None and record.finished_at < point.created_at,
    }


def _notable(tasks: list[Object]) -> list[Object]:
    """Of a wide step: the tasks that ask or failed, and then the slowest."""
    if len(tasks) <= MOST_TASKS:
        return tasks
    ranked = sorted(tasks, key=lambda t: (not t["interrupts"], not t["errors"], -(t["seconds"] or 0)))
    return ranked[:MOST_TASKS]


class Subject(Fields):
    graph: str | None = None
    thread: _Text = ""
    ns: _Text = ""


async def layout(view: View, query: Subject) -> Object:
    """A served graph, or else the way that a thread took."""
    try:
        if (graph := view.graphs.get(query.graph or "")) is not None:
            if graph not in _layouts:
                _layouts[graph] = await run_sync(lay_out, graph.get_graph(xray=True))
            return _layouts[graph]
        await view.thread(query.thread)
        history = History(view.saver, query.thread, query.ns)
        newest = await history.load()
        due = sorted(mentions(newest.checkpoint)) if newest else []
        return await run_sync(lay_out, observed(await history.page(_OBSERVED_STEPS), due))
    except ModuleNotFoundError as error:
        raise Problem(501, str(error)) from None


ROUTES: dict[str, Any] = {route.__name__: route for route in (graphs, threads, thread, steps, step, layout)}
