"""Which stored threads a graph could not continue. Nothing is changed, and no node runs."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterator
from typing import Any

from aiograph._core.position import needed_nodes
from aiograph._engine.discovery import mentions, plan_at
from aiograph._engine.plan import Plan
from aiograph._engine.recorder import position_of
from aiograph._engine.snapshots import ThreadReader
from aiograph._suggest import suggest
from aiograph.checkpoint._records import Saved
from aiograph.errors import StorageError, UnknownClassError
from aiograph.types import ThreadProblem


async def check_threads(plan: Plan, *, every_graph: bool) -> list[ThreadProblem]:
    saver = plan.saver_for("check_threads")
    problems = []
    for info in await saver.alist_threads(graph=None if every_graph else plan.name):
        reader = ThreadReader(saver, {"configurable": {"thread_id": info.thread_id}}, plan)
        try:
            found = [problem async for problem in _in_namespace(reader, plan, "")]
        except StorageError as error:
            found = [("unknown_class" if isinstance(error, UnknownClassError) else "unreadable", str(error))]
        problems += [ThreadProblem(info.thread_id, info.status, *problem) for problem in dict.fromkeys(found)]
    return problems


async def _in_namespace(reader: ThreadReader, root: Plan, ns: str) -> AsyncGenerator[tuple[Any, str], None]:
    if (saved := await reader.load(ns, None)) is None:
        return
    where = f" in the subgraph {ns!r}" if ns else ""
    plan = plan_at(root, ns, mentions(saved.checkpoint)) or plan_at(root, ns)
    if plan is None:
        if mentions(saved.checkpoint):
            hint = (
                "If its node still invokes it, refer to it there by a plain name, so that it can be checked."
            )
            yield "missing_node", f"No graph can be found for the work that is due{where}. {hint}"
        return
    for problem in _in_checkpoint(plan, saved, where):
        yield problem
    for task in reader.snapshot(ns, saved, latest=True).tasks:
        if isinstance(task.state, dict) and task.result is None and not plan.find(task.name).missing:
            async for problem in _in_namespace(reader, root, task.state["configurable"]["checkpoint_ns"]):
                yield problem


def _in_checkpoint(plan: Plan, saved: Saved, where: str) -> Iterator[tuple[Any, str]]:
    position = position_of(plan, saved)
    for node in needed_nodes(plan, position):
        if node.missing:
            name = node.name
            fix = f"If it was renamed, give add_node former_names=[{name!r}]."
            yield "missing_node", f"The node {name!r} is due{where}. {suggest(name, plan.nodes)} {fix}"
    for key in position.hidden:
        if not key.startswith("__"):
            fix = f"If it was renamed, annotate it with Formerly({key!r})."
            yield "missing_key", f"The key {key!r}{where} is stored, but no node would see it. {fix}"
    for due in position.due:
        node, name = due.node, due.key
        if due.send is None:
            try:
                node.read(position.values, 1)
            except (TypeError, ValueError) as error:
                yield "invalid_state", f"The stored state does not fit the schema of {name!r}{where}: {error}"
