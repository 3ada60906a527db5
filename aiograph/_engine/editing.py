"""`update_state`: a checkpoint whose writes come from the caller, under the same rules as a node's."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aiograph._context import current
from aiograph._engine import claims, payloads, position
from aiograph._engine.barrier import routed_by
from aiograph._engine.options import TASK_KEY, Options, checkpoint_of, thread_of
from aiograph._engine.perform import run_routers
from aiograph._engine.plan import Plan
from aiograph._engine.recorder import Recorder
from aiograph._engine.run import Run
from aiograph._engine.snapshots import mentions, saver_of
from aiograph._engine.step import Waiting, schedule
from aiograph._engine.subgraphs import plan_at
from aiograph._engine.task import Task
from aiograph._engine.updates import Target, accept
from aiograph._suggest import suggest
from aiograph.checkpoint._records import Checkpoint
from aiograph.constants import END, START
from aiograph.errors import CheckpointNotFoundError, InvalidUpdateError
from aiograph.types import RunnableConfig, Send, StateUpdate

_COPY, _INPUT = "__copy__", "__input__"


async def update(
    plan: Plan, config: Any, supersteps: Sequence[Sequence[Any]], options: Options
) -> RunnableConfig:
    saver_of(plan)
    if not supersteps or not all(supersteps):
        raise ValueError("bulk_update_state needs at least one superstep, each with at least one update.")
    run = Run(plan, config, options, None)
    run.caller, run.observers = claims.calling_task(config), ()
    await claims.claim(run)
    error = None
    try:
        parents = await _stand(run)
        assert run.recorder is not None
        # All are worked out before any is stored, so that a bad one leaves the thread as it was.
        made = []
        for updates in supersteps:
            checkpoint = await _superstep(run, [StateUpdate(*update) for update in updates])
            made.append((checkpoint, position.progress(run, checkpoint)))
            run.recorder.checkpoint, run.step = checkpoint, checkpoint.step + 1
        position.read_inputs(run)
        for checkpoint, records in made:
            position.save(run, checkpoint, records)
        run.status = "paused" if run.tasks or run.ns else "done"
        run.interrupts = ()
    except BaseException as raised:
        error = raised
        raise
    finally:
        await claims.release(run, error)
    return payloads.position(thread_of(run.given), run.ns, checkpoint.id, parents)


async def _stand(run: Run) -> Any:
    """Put the run at the checkpoint that its config names, and return that checkpoint's parents."""
    where = run.given["configurable"]
    ns = "" if TASK_KEY in where else where.get("checkpoint_ns") or ""
    saved = await position.load(run, ns, checkpoint_of(run.given))
    if saved is None:
        if ns:
            raise CheckpointNotFoundError(
                f"No subgraph has run at {ns!r}. Take the config from a task's state."
            )
        run.recorder = Recorder(run, None, {})
        run.values, run.last_step = run.plan.schema.start(), run.recursion_limit
        return None
    metadata = saved.checkpoint.metadata
    if ns:
        inner = plan_at(run.plan, ns, mentions(saved.checkpoint))
        if inner is None:
            raise ValueError(
                f"The graph that runs at {ns!r} cannot be found from its node, so it cannot be edited. "
                "Add it as a node, or refer to it by a plain name in the node's function."
            )
        run.plan, run._ns = replace(inner, checkpointer=run.plan.checkpointer), ns
    position.stand_at(
        run, saved, {key: metadata[key] for key in ("parents", "caller") if ns and key in metadata}
    )
    return where.get("checkpoint_map") or metadata.get("parents") if ns else None


async def _superstep(run: Run, updates: list[StateUpdate]) -> Checkpoint:
    assert run.recorder is not None
    last = run.recorder.checkpoint
    values, as_node, _ = updates[0]
    if len(updates) > 1 and any(update.as_node in (None, END, _COPY, _INPUT) for update in updates):
        raise InvalidUpdateError("When a superstep has several updates, each needs a node as its as_node.")
    if as_node in (END, _COPY) and values is not None:
        raise InvalidUpdateError(f"An update as {as_node!r} takes no values. Make the edit in another call.")
    if as_node == END:
        run.values = position.with_finished_work(run)
        run.waiting = Waiting()
        return _with_due(run, [], "update")
    if as_node == _COPY:
        checkpoint = position.carry(run, "fork", run.step, same_tasks=run.recorder.from_head)
        if last is not None:
            checkpoint.nodes, checkpoint.routed = last.nodes, last.routed
        return checkpoint
    if as_node == _INPUT:
        run.values = position.with_finished_work(run)
        run.step -= last is None
        return _with_due(run, [Send(run.plan.entry.name, values)], "input")
    if as_node is None and last is not None:
        return await _edit_values(run, last, values)
    if last is None:
        _start_with_defaults(run, updates)
    return await _edit_as_nodes(run, updates)


def _start_with_defaults(run: Run, updates: list[StateUpdate]) -> None:
    schema = run.plan.schema
    given = {key for update in updates if isinstance(update.values, dict) for key in update.values}
    run.values.update(
        {k: make() for k, make in schema.defaults.items() if k in schema.reducers and k not in given}
    )


def _with_due(run: Run, targets: Sequence[Target], source: Any) -> Checkpoint:
    run.tasks, run._records = [], None
    position.add_tasks(run, targets)
    return position.carry(run, source, run.step, same_tasks=False)


async def _route(run: Run, task: Task) -> None:
    async def ask() -> None:
        current.set(task)
        await run_routers(task, run.values)

    if task.node.routers:
        await asyncio.create_task(ask())


async def _edit_values(run: Run, last: Checkpoint, values: Any) -> Checkpoint:
    """What is due stays due. Only routers whose choice has led to nothing yet are asked again."""
    editor = position.editor(run)
    accept(editor, values)
    before = [(task.key, task.send) for task in run.tasks]
    begun = any(task.status == "done" or task.was_paused or task.interrupts for task in run.tasks)
    position.change(run, [editor], editor.goto)
    routed = last.routed
    if routed is not None and not begun and not editor.goto and not run.plan.find(last.nodes[0]).missing:
        names, sent = routed
        chooser = Task(run, run.plan.find(last.nodes[0]), None)
        await _route(run, chooser)
        run.waiting.deferred = [node for node in run.waiting.deferred if node.name not in names]
        kept: list[Target] = [name for name in last.due if name not in names]
        kept += last.sends[: len(last.sends) - sent]
        chooser.goto = kept
        routed = routed_by(chooser)
        due, sends = schedule(run.plan, run.waiting, (), [*kept, *chooser.routes])
        keys = [(node.name, None) for node in due] + [(f"{s.node}:{n}", s) for n, s in enumerate(sends)]
        if sends or keys != before:
            checkpoint = _with_due(run, [*(node.name for node in due), *sends], "update")
            checkpoint.nodes, checkpoint.routed = last.nodes, routed
            return checkpoint
    checkpoint = position.carry(run, "update", run.step, same_tasks=True)
    checkpoint.nodes, checkpoint.routed = last.nodes, None if editor.goto else routed
    return checkpoint


async def _edit_as_nodes(run: Run, updates: list[StateUpdate]) -> Checkpoint:
    """As a node that is due, an edit finishes that task. As any other node, it replaces what is due."""
    plan = run.plan
    editors: list[Task] = []
    finishes: list[Task] = []
    all_due = True
    for values, as_node, task_id in updates:
        name = as_node or plan.entry.name
        if name not in plan.nodes and name != plan.entry.name:
            raise InvalidUpdateError(
                f"as_node names the unknown node {name!r}. {suggest(name, [*plan.nodes, START])}"
            )
        due = [t for t in run.tasks if t.node.name == name and t.status != "done" and t not in finishes]
        if task_id is not None:
            due = [task for task in due if task.id == task_id]
            if not due and run.tasks:
                raise InvalidUpdateError(
                    f"No task of {name!r} with the id {task_id!r} is due. See get_state().tasks."
                )
        elif sum(update.as_node == name for update in updates) > 1:
            due = due[:1]
        all_due = all_due and bool(due)
        editor = due[0] if due else Task(run, plan.find(name), None)
        editor.goto, editor.notes = (), None
        accept(editor, values)
        editors.append(editor)
        finishes += due
    position.change(run, editors)
    for editor in editors:
        await _route(run, editor)
    for task in finishes:
        task.status, task.writes = "done", ()
        task.note("edited", True)
    if all_due and any(task.status != "done" and not task.node.missing for task in run.tasks):
        checkpoint = position.carry(run, "update", run.step, same_tasks=True)
    else:
        finished = [task for task in run.tasks if task.status == "done" and not task.node.missing]
        finished += [editor for editor in editors if editor not in finished]
        run.waiting.deferred = [node for node in run.waiting.deferred if not node.missing]
        nodes, sends = schedule(plan, run.waiting, finished)
        checkpoint = _with_due(run, [*(node.name for node in nodes), *sends], "update")
        if len(finished) == 1 and finished[0].node.routers:
            checkpoint.routed = routed_by(finished[0])
    checkpoint.nodes = [*dict.fromkeys(editor.node.name for editor in editors)]
    return checkpoint
