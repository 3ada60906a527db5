"""Putting a run at a stored checkpoint, and moving it to a new one without running a step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from aiograph._engine.options import thread_of
from aiograph._engine.recorder import Recorder, current_values, current_waiting
from aiograph._engine.schema import Values
from aiograph._engine.step import reduce
from aiograph._engine.task import Task
from aiograph._engine.updates import Target
from aiograph._suggest import suggest
from aiograph.checkpoint._records import Checkpoint, Saved, Source, TaskRecord
from aiograph.errors import CheckpointNotFoundError, MissingNodeError

if TYPE_CHECKING:
    from aiograph._engine.run import Run


def not_found(thread_id: str, ns: str, checkpoint_id: str) -> CheckpointNotFoundError:
    where = f"Thread {thread_id!r}" + (f", in the subgraph {ns!r}," if ns else "")
    return CheckpointNotFoundError(
        f"{where} has no checkpoint {checkpoint_id!r}. Take a config from get_state_history(), "
        "or leave checkpoint_id out for the newest one."
    )


async def load(run: Run, ns: str, checkpoint_id: str | None) -> Saved | None:
    saved: Saved | None = await run.session.load(ns, checkpoint_id)
    if saved is None and checkpoint_id is not None:
        raise not_found(thread_of(run.root.given), ns, checkpoint_id)
    return saved


def without_ids(ns: str) -> str:
    """The names of the nodes that a namespace runs through."""
    return "|".join(part.partition(":")[0] for part in ns.split("|") if ":" in part or not part.isdigit())


def stand_at(
    run: Run,
    saved: Saved,
    metadata: dict[str, Any],
    *,
    with_progress: bool | None = None,
    values: Values | None = None,
) -> None:
    """Take over a checkpoint's state and tasks, and for the head also how far those tasks got."""
    plan, checkpoint = run.plan, saved.checkpoint
    run.recorder = recorder = Recorder(run, saved, metadata)
    stored = checkpoint.values if values is None else values
    run.values, recorder.hidden = current_values(plan.schema, stored, checkpoint.metadata)
    run.waiting = current_waiting(plan, checkpoint)
    run.step = checkpoint.step + 1
    run.last_step = run.step + 1 + run.recursion_limit
    run.tasks = []
    if checkpoint.due or checkpoint.sends:
        add_tasks(run, [*checkpoint.due, *checkpoint.sends])
    if run.own_writes is not None:
        run.own_writes.restore(recorder.hidden)
    if not saved.tasks:
        return
    with_progress = saved.is_head if with_progress is None else with_progress
    for task in run.tasks:
        # What an edit finished is part of the checkpoint's own state, so it stays finished in any rewind.
        if (record := saved.tasks.get(task.key)) and (with_progress or "edited" in (record.result or ())):
            task.restore(record)
    if with_progress:
        run.records.update((key, record) for key, record in saved.tasks.items() if "|" in key)


def add_tasks(run: Run, targets: Sequence[Target]) -> None:
    """Make `targets` due beside the tasks that already are. Their inputs are not read yet."""
    due = {task.node.name: task for task in run.tasks if task.send is None}
    sent = [task for task in run.tasks if task.send is not None]
    for target in targets:
        if isinstance(target, str):
            name, task = target, Task(run, run.plan.find(target), None)
            due.setdefault(task.node.name, task)
        else:
            name, (task,) = target.node, run.make_tasks((), [target], {}, run.step)
            task.index = len(sent)
            sent.append(task)
        if name != task.node.name:
            task.label = name
    run.tasks = [*sorted(due.values(), key=lambda task: task.node.order), *sent]


def read_inputs(run: Run) -> None:
    for task in run.tasks:
        if task.send is None and task.status != "done":
            task.input = task.node.read(run.values, run.remaining)


def named_nodes(checkpoint: Checkpoint, gotos: Iterable[Target]) -> list[str]:
    """The nodes without which a run cannot go on from `checkpoint`, whose finished tasks lead to `gotos`."""
    targets: list[Target] = [*checkpoint.due, *checkpoint.sends]
    if targets:
        targets += [*checkpoint.deferred, *(target for target, _, _ in checkpoint.joins), *gotos]
    return [*dict.fromkeys(target if isinstance(target, str) else target.node for target in targets)]


def require_nodes(run: Run) -> None:
    assert run.recorder is not None and run.recorder.checkpoint is not None
    gotos = (target for task in run.tasks for target in task.goto)
    for node in map(run.plan.find, named_nodes(run.recorder.checkpoint, gotos)):
        if node.missing:
            raise MissingNodeError(
                f"Thread {thread_of(run.root.given)!r} is due to run {node.name!r}, which this graph "
                f"does not have. {suggest(node.name, run.plan.nodes)} If the node was renamed, give it "
                f"add_node(..., former_names=[{node.name!r}]). To move on without it, call "
                "update_state(config, None, as_node=<the node whose edges lead on>)."
            )


def with_finished_work(run: Run) -> Values:
    """The state with the writes of the step's finished tasks reduced in."""
    done = [task for task in run.tasks if task.status == "done" and task.writes]
    return reduce(run.plan.schema, run.values, done, protect=True)[0] if done else run.values


def editor(run: Run) -> Task:
    """A task for writes that come from the caller rather than from a node."""
    return Task(run, replace(run.plan.entry, name="", successors=(), routers=(), joins=()), None)


def change(run: Run, editors: Sequence[Task], targets: Sequence[Target] = ()) -> None:
    """Apply a caller's writes on top of the step's finished work, which stays finished."""
    values = with_finished_work(run)
    edited = reduce(run.plan.schema, values, editors, protect=True)[0]
    run.values = {**values, **edited}  # An edit is no step, so it ends no key's lifetime.
    for task in run.tasks:
        if task.status == "done":
            task.writes = ()
            task.note("edited", True)
    add_tasks(run, targets)


def carry(run: Run, source: Source, step: int, *, same_tasks: bool) -> Checkpoint:
    """Describe the run's position. With `same_tasks`, what is due keeps its ids and its progress."""
    assert run.recorder is not None
    checkpoint = run.recorder.describe(source, step, run.values, run.tasks)
    last = run.recorder.checkpoint
    # A task at a past checkpoint has run since. Only `_reopen_towards` may take its id again.
    if same_tasks and last is not None and (run.recorder.from_head or source == "fork"):
        checkpoint.origin = last.origin or last.id
    for task in run.tasks:
        task._id = None
    return checkpoint


def progress(run: Run, checkpoint: Checkpoint) -> list[TaskRecord]:
    """The records that go with a checkpoint from `carry`."""
    if checkpoint.origin is None:
        return [task.to_record() for task in run.tasks if task.status == "done"]
    records = []
    for task in run.tasks:
        if task.status == "done" or task.was_paused or task.interrupts or task.errors or task.writes:
            records.append(task.to_record())
            if task.status == "pending" and task.was_paused:
                records[-1].status = "interrupted"
    return [*records, *run.records.values()]


def save(run: Run, checkpoint: Checkpoint, records: Sequence[TaskRecord] | None = None) -> None:
    assert run.recorder is not None
    run.recorder.save(checkpoint)
    for record in progress(run, checkpoint) if records is None else records:
        run.recorder.save_record(record)
