"""The barrier between two steps.

A run's `values`, `tasks` and `step` move together here, and only after the checkpoint is encoded.
"""

from __future__ import annotations

from aiograph._engine import stopping
from aiograph._engine.plan import Node
from aiograph._engine.run import Run
from aiograph._engine.schema import Values
from aiograph._engine.step import reduce, schedule
from aiograph._engine.task import Task
from aiograph.checkpoint._records import Checkpoint, RunStatus


def pass_barrier(run: Run) -> None:
    """Reduce the step's writes, find the next tasks, and hand the checkpoint to the saver."""
    plan, finished = run.plan, run.tasks
    first = finished[0]
    try:
        values, written = first.reduced or reduce(
            plan.schema, run.values, finished, protect=run.protect or first.node is plan.entry
        )
        first.reduced = None  # It refers back to the task, and would keep this state until a collection.
        due, sends = schedule(plan, run.waiting, finished)
        tasks = run.make_tasks(due, sends, values, run.step + 1)
        status: RunStatus = "running" if tasks else "done"
        if (run.pause_after or run.pause_before) and run.is_breakpoint(finished, tasks):
            status = "paused"
        if run.own_writes is not None:
            run.own_writes.add(finished)
        if run.recorder is not None:
            checkpoint = _save(run, values, written if status == "running" else None, finished, tasks)
    except Exception as error:
        stopping.after_rejection(run, error)
        raise
    run.values, run.tasks, run.status = values, tasks, status
    run.step += 1
    run.fresh, run.eventful, run._records = True, False, None
    for observer in run.observers:
        observer.step_finished(run, finished, written)
        if run.recorder is not None:
            observer.checkpointed(run, checkpoint)


def waits_for_commit(run: Run, node: Node) -> bool:
    """Whether a step that began with `node` must be on disk before the next begins."""
    return run.durability == "sync" or (
        node is run.plan.entry and run.parent is None and run.durability != "exit"
    )


def _save(
    run: Run, values: Values, written: Values | None, finished: list[Task], tasks: list[Task]
) -> Checkpoint:
    assert run.recorder is not None
    checkpoint = run.recorder.describe("loop", run.step, values, tasks)
    first = finished[0]
    if len(finished) > 1:
        checkpoint.nodes = [*dict.fromkeys(task.name for task in finished)]
    else:
        checkpoint.nodes = [first.name]
        if first.node.routers:
            checkpoint.routed = routed_by(first)
    flushes = run.parent is None and (written is None or waits_for_commit(run, first.node))
    run.recorder.save(checkpoint, written, finished, wake=not flushes)
    return checkpoint


def routed_by(task: Task) -> tuple[list[str], int]:
    """The nodes that only a task's routers lead to, and the number of their `Send`s."""
    names = [target for target in task.routes if isinstance(target, str)]
    sends = len(task.routes) - len(names)
    if task.goto or task.node.successors or task.node.joins:
        others = [*task.goto, *(node.name for node in task.node.successors)]
        names = [name for name in names if name not in others]
    return names, sends
