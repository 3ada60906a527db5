"""How a run begins: with new input, from where its thread stopped, or from a snapshot in the past."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aiograph._engine import claims, position, questions
from aiograph._engine.options import TASK_KEY, checkpoint_of, thread_of
from aiograph._engine.recorder import Recorder
from aiograph._engine.task import Task
from aiograph._engine.updates import command_writes, to_targets, to_writes
from aiograph._foreign import adopt
from aiograph._ids import task_id
from aiograph.checkpoint._records import Saved
from aiograph.constants import START
from aiograph.errors import (
    CheckpointNotFoundError,
    EmptyInputError,
    ThreadBusyError,
    UnfinishedThreadError,
    UnknownInterruptError,
)
from aiograph.types import Command, Send

if TYPE_CHECKING:
    from aiograph._engine.run import Run

_NO_SAVER = "Compile the graph with checkpointer=InMemorySaver() or a SQLite saver."


def start_unsaved(run: Run, input: Any) -> None:
    if type(input) is not dict:
        input = adopt(input)
        if isinstance(input, Command) and input.resume is not None:
            raise RuntimeError(f"Command(resume=...) needs a stored thread to resume. {_NO_SAVER}")
    if run.options.request_key is not None:
        raise ValueError(f"A request_key is remembered by a thread. {_NO_SAVER}")
    if run.plan.checkpointer is True and run.parent is None:
        raise RuntimeError(f"checkpointer=True is for subgraphs. {_NO_SAVER}")
    run.last_step = run.recursion_limit
    _take_input(run, input, first=True)


def _take_input(run: Run, input: Any, *, first: bool) -> None:
    plan = run.plan
    schema = plan.schema
    if input is None:
        raise EmptyInputError(
            "The input is None, which means 'continue', but there is no checkpoint to continue from. "
            "Pass an input, or check the thread_id."
        )
    keyed = plan.entry.name == START and not schema.is_root and not isinstance(input, Command)
    if keyed and not (type(input) is dict and input.keys() <= plan.input_keys):
        input = dict(to_writes(plan, input, START, plan.input_keys))
    if first:
        run.values = schema.start()
        for key, make in schema.defaults.items():
            if key in schema.reducers and not (keyed and key in input):
                run.values[key] = make()
    run.tasks, run.fresh = [Task(run, plan.entry, input, Send(plan.entry.name, input))], True


async def start(run: Run, input: Any) -> None:
    input = adopt(input)
    if run.parent is not None:
        await _start_subgraph(run, run.parent, input)
        return
    arrived_at = time.time()
    await claims.claim(run)
    if run.options.adopts and not run.session.found_orphaned:
        raise ThreadBusyError(f"Another process has already resumed thread {thread_of(run.given)!r}.")
    saved = await _load_root(run)
    if (previous := run.session.previous) is not None:
        if previous.status in ("done", "paused") and previous.error is None and previous.checkpoint_id:
            await _repeat_result(run, previous)
            return
        if saved is not None and _was_applied(run, saved, previous, input):
            input, arrived_at, run.options.seen = None, time.time(), None
    if input is None or isinstance(input, Command):
        if saved is not None:
            await _continue(run, saved, input, arrived_at, {})
            return
        if input is not None and input.resume is not None:
            raise UnknownInterruptError(
                f"There is no thread {thread_of(run.given)!r} to resume. Check the thread_id and the saver.",
                reason="not_pending",
            )
    await _new_input(run, saved, input, {})


async def _load_root(run: Run) -> Saved | None:
    where = run.given["configurable"]
    if TASK_KEY in where:  # A node's config with another thread_id: its position is not in that thread.
        where = {}
    checkpoint_id = checkpoint_of(where)
    if ns := where.get("checkpoint_ns"):
        if checkpoint_id is not None:
            inner = await position.load(run, ns, checkpoint_id)
            assert inner is not None
            outer = where.get("checkpoint_map") or inner.checkpoint.metadata.get("parents", {})
            run.replay = {**{name: id for name, id in outer.items() if name != ns}, ns: checkpoint_id}
        checkpoint_id = (run.replay or {}).get("")
    return await position.load(run, "", checkpoint_id)


async def _repeat_result(run: Run, previous: Any) -> None:
    try:
        saved = await position.load(run, "", previous.checkpoint_id)
    except CheckpointNotFoundError:
        raise CheckpointNotFoundError(
            f"The request {run.options.request_key!r} has already run on thread {thread_of(run.given)!r}, "
            "but its result has been pruned. It was not run again; get_state() shows where the thread stands."
        ) from None
    assert saved is not None
    position.stand_at(run, saved, {}, values=saved.view)
    run.tasks, run.interrupts, run.status = [], previous.interrupts, previous.status
    for observer in run.observers:
        observer.run_resumed(run)


def _was_applied(run: Run, head: Saved, previous: Any, input: Any) -> bool:
    """Whether the unfinished run with this request key took its input, so that this one continues it."""
    checkpoint = head.checkpoint
    if checkpoint.metadata.get("request_key") == run.options.request_key:
        return True
    if previous.checkpoint_id is None:
        return False
    if previous.checkpoint_id == checkpoint.id:
        if not isinstance(input, Command) or input.resume is None:
            return input is None
        ids = input.resume if questions.is_by_id(input.resume) else None
        waiting = [
            q.id for record in head.tasks.values() if "|" not in record.key for q in questions.pending(record)
        ]
        return not any(ids is None or id in ids for id in waiting)
    raise UnfinishedThreadError(
        f"The request {run.options.request_key!r} did not finish ({previous.error or 'its process ended'}), "
        "and the thread has moved on since. Send it again under a new request_key."
    )


async def _start_subgraph(run: Run, parent: Task, input: Any) -> None:
    root, ns = run.root, run.ns
    caller = f"{parent.id}.{run.ordinal}"
    metadata: dict[str, Any] = {"parents": parent.run.checkpoint_map()}
    keeps_memory = run.plan.checkpointer is True
    if keeps_memory:
        claims.enter_namespace(run)
        metadata["caller"] = caller
    parent.note("subgraph", ns)
    if parent.owner is not None:
        _outermost(parent).note("subgraph", ns)
    target = None if root.replay is None else root.replay.get(ns)
    saved = None
    if target is not None or keeps_memory or _ran_before(parent):
        saved = await position.load(run, ns, target if parent.attempt == 1 else None)
    ours = saved
    if keeps_memory and target is None:
        # An earlier call by the same task has finished if a later one is at the head.
        while ours is not None and (by := ours.checkpoint.metadata.get("caller", "")) != caller:
            earlier = ours.checkpoint.parent_id if by.startswith(parent.id) else None
            ours = (earlier and await position.load(run, ns, earlier)) or None
        if ours is not None:
            ours.is_head = True
    if ours is not None:
        await _continue(run, ours, None, time.time(), metadata)
    elif saved is not None and (input is None or isinstance(input, Command)):
        await _continue(run, saved, input, time.time(), metadata)
    else:
        await _new_input(run, saved, input, metadata)


def _outermost(task: Task) -> Task:
    return task if task.owner is None else _outermost(task.owner)


def _ran_before(task: Task) -> bool:
    return not task.run.fresh or task.attempt > 1 or (task.owner is not None and _ran_before(task.owner))


def namespace_under(parent: Task, run: Run) -> str:
    ns, number = parent.ns, run.ordinal
    if run.plan.checkpointer is True:  # The same on every turn, and for every call of the same graph.
        ns = position.without_ids(ns)
        number = [*dict.fromkeys(map(id, parent.subgraphs or ()))].index(id(run.plan.nodes))
    return f"{ns}|{number}" if number else ns


async def _new_input(run: Run, saved: Saved | None, input: Any, metadata: dict[str, Any]) -> None:
    if saved is None:
        run.recorder = Recorder(run, None, metadata)
        run.last_step = run.recursion_limit
        run.step = -1
    else:
        position.stand_at(run, saved, metadata)
        if run.tasks and saved.is_head and (run.options.on_unfinished or run.plan.on_unfinished) == "reject":
            raise UnfinishedThreadError(
                f"This thread stopped before {', '.join(repr(task.node.name) for task in run.tasks[:5])}, "
                "and takes no new input. Resume it, or pass on_unfinished='restart'."
            )
        run.values = position.with_finished_work(run)
        run.waiting.deferred = [node for node in run.waiting.deferred if not node.missing]
        run._records = None
    _take_input(run, input, first=saved is None)
    assert run.recorder is not None
    checkpoint = run.recorder.describe("input", run.step, run.values, run.tasks)
    is_start = run.plan.entry.name == START
    run.recorder.save(checkpoint, hold=is_start)
    run.step += 1
    for observer in run.observers:
        observer.checkpointed(run, checkpoint)
    if not is_start and run.parent is None and run.durability != "exit":
        await run.session.flush()


async def _continue(
    run: Run, saved: Saved, command: Command[Any] | None, arrived_at: float, metadata: dict[str, Any]
) -> None:
    replay = run.root.replay
    goal = None if replay is None or run.ns not in replay else next(reversed(replay))
    on_the_way = goal is not None and goal != run.ns
    position.stand_at(run, saved, metadata, with_progress=saved.is_head or on_the_way)
    assert run.recorder is not None
    position.require_nodes(run)
    if on_the_way:
        _reopen_towards(run, goal or "")
    answered = _answer(run, saved, command, arrived_at)
    if command is not None and (command.update is not None or command.goto):
        _apply(run, command)
    else:
        position.read_inputs(run)
        if not saved.is_head and (run.tasks or run.parent is None):
            fork = position.carry(run, "fork", run.step, same_tasks=on_the_way)
            fork.nodes, fork.routed = saved.checkpoint.nodes, saved.checkpoint.routed
            position.save(run, fork)
            run.step += 1
            run.last_step += 1
        else:
            for task in answered:
                run.recorder.save_record(task.to_record())
            run.answering = bool(answered) or run.options.adopts
    if answered and run.durability != "exit":
        await run.session.flush()  # An answer is input: it is committed before it takes effect.
    for task in run.tasks:
        if questions.still_waits(task):
            task.status, task.recorded = "interrupted", True
        run.eventful = run.eventful or task.status != "pending"
    if run.parent is not None and _never_paused_here(run, run.parent, saved):
        run.status = "paused"
    elif run.options.adopts:
        run.touched = True  # Whatever comes of this, the thread is no orphan any more.
        if run.tasks and not saved.tasks and _at_breakpoint(run, saved):
            run.status = "paused"  # The dead call may have been an edit, and not leave to go on.
    assert run.recorder.checkpoint is not None
    for observer in run.observers:
        observer.run_resumed(run)
        observer.checkpointed(run, run.recorder.checkpoint)


def _never_paused_here(run: Run, parent: Task, saved: Saved) -> bool:
    """A subgraph stands at a breakpoint, but its process ended before anybody was told."""
    untold = not parent.was_paused and not saved.tasks and saved.is_head and parent.attempt == 1
    return untold and bool(run.tasks) and saved.checkpoint.source == "loop" and _at_breakpoint(run, saved)


def _at_breakpoint(run: Run, saved: Saved) -> bool:
    return not run.pause_after.isdisjoint(saved.checkpoint.nodes) or run.is_breakpoint((), run.tasks)


def _reopen_towards(run: Run, goal: str) -> None:
    """Make the tasks that lead to the namespace `goal` run again."""
    for task in run.tasks:
        if task.id in goal or f"{goal}|".startswith(f"{position.without_ids(task.ns)}|"):
            task.status, task.was_paused, task.recorded = "pending", True, False
            task.writes, task.goto, task.notes = None, (), None
    for key in [key for key in run.records if task_id(run.origin, key) in goal]:
        del run.records[key]


def _answer(run: Run, saved: Saved, command: Command[Any] | None, arrived_at: float) -> Sequence[Task]:
    """Bind the command's answers. Without a question, a resume can only be meant for a breakpoint."""
    if run.parent is not None:
        return ()
    resume = None if command is None else command.resume
    checkpoint = saved.checkpoint
    is_new = saved.is_head and questions.came_after(checkpoint.created_at, arrived_at)
    if (seen := run.options.seen) is not None:
        is_new = saved.is_head and checkpoint.id not in seen
    thread_id = thread_of(run.given)
    if resume is None:
        if is_new and run.tasks and not saved.tasks and _at_breakpoint(run, saved):
            raise UnknownInterruptError(
                f"Thread {thread_id!r} reached a breakpoint while this call waited, so the call cannot have "
                "been meant for it. The thread is unchanged; call again to continue.",
                reason="not_pending",
            )
        return ()
    if not saved.is_head and any(record.interrupts for record in saved.tasks.values()):
        raise UnknownInterruptError(
            f"Thread {thread_id!r} has moved past this checkpoint, so its question is gone. To answer it "
            "anew, first rewind with invoke(None, that_config), then resume the thread.",
            reason="not_pending",
        )
    has_questions = any(task.interrupts for task in run.tasks)
    if run.tasks and not has_questions and not is_new and not questions.is_by_id(resume):
        return ()
    return questions.bind(run.tasks, resume, arrived_at, thread_id, seen)


def _apply(run: Run, command: Command[Any]) -> None:
    """The `update` and `goto` of an input command make a checkpoint, under the same step number."""
    editor = position.editor(run)
    editor.writes = command_writes(run.plan, command, START)
    position.change(run, [editor], to_targets(run.plan, command.goto, "The input Command"))
    position.read_inputs(run)
    position.save(run, position.carry(run, "update", run.step - 1, same_tasks=True))
