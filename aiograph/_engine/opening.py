"""How a run finds its first position: from new input, from where its thread stopped, or from the past."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from aiograph import _clock
from aiograph._core import edits, questions
from aiograph._core.position import Outcome, Position, is_breakpoint, needed_nodes, status
from aiograph._core.step import Rejected, take_input
from aiograph._core.updates import command_writes, to_targets
from aiograph._core.wiring import Due, Node
from aiograph._engine import claims, logs, waiting
from aiograph._engine.attempt import shift_for
from aiograph._engine.options import POSITION_KEYS, TASK_KEY, checkpoint_of, thread_of
from aiograph._engine.recorder import Recorder, current_values, not_found, position_of
from aiograph._engine.run import Run, Stop, Task
from aiograph._foreign import adopt
from aiograph._ids import task_id, without_ids
from aiograph._suggest import suggest
from aiograph.checkpoint._records import RunRecord, Saved, Source, Taken, WakeEntry, new_id
from aiograph.constants import ROOT, START
from aiograph.errors import (
    CheckpointNotFoundError,
    FormatVersionError,
    MissingNodeError,
    ThreadBusyError,
    UnfinishedThreadError,
    UnknownInterruptError,
)
from aiograph.types import Command

if TYPE_CHECKING:
    from aiograph.checkpoint._log import ThreadLog

_NO_SAVER = "Compile the graph with checkpointer=InMemorySaver() or a SQLite saver."


class _Request(NamedTuple):
    """What a call wants of a stored checkpoint."""

    command: Command[Any] | None = None
    could_see: Callable[[str, float], bool] = lambda _id, _made_at: True
    """Whether the caller can have seen the checkpoint or the question with this id, made at this time."""
    names_checkpoint: bool = False
    arrived_at: float = 0.0
    """By the clock of deadlines."""
    repeats_answers: bool = False
    """Whether it continues an unfinished call whose answers are stored."""


def open_unstored(run: Run, input: Any) -> None:
    if type(input) is not dict:
        input = adopt(input)
        if isinstance(input, Command) and input.resume is not None:
            raise RuntimeError(f"Command(resume=...) needs a stored thread to resume. {_NO_SAVER}")
    if run.options.request_key is not None:
        raise ValueError(f"A request_key is remembered by a thread. {_NO_SAVER}")
    parent = run.parent
    if run.plan.checkpointer is True and parent is None:
        raise RuntimeError(f"checkpointer=True is for subgraphs. {_NO_SAVER}")
    branch = run.shared.run_id if parent is None else _first_branch(run, parent)
    run.position = take_input(run.plan, None, input, branch)
    run.tasks = run.tasks_for(run.position)


async def open_stored(run: Run, input: Any) -> None:
    parent, log = run.parent, run.log
    try:
        if parent is None or log is None:
            await _open_root(run, adopt(input))
            if run.shared.log is not None and run.shared.log.found_orphaned:
                logs.took_over(run)
        else:
            await _open_subgraph(run, log, parent, adopt(input))
        return
    except Rejected as rejected:
        error = rejected.error
    raise error


def may_presume(run: Run, input: Any) -> bool:
    """Whether the call only brings new input, whose step runs no code of the program's."""
    plan, options, where = run.plan, run.options, run.given["configurable"]
    return (
        type(input) is dict
        and plan.entry.name == START
        and (plan.schema.is_dict and plan.schema.with_own_reducer.isdisjoint([ROOT, *input]))
        and not (plan.entry.routers or plan.overlap or run.tracer or run.settings.durability == "exit")
        and (options.request_key is None and options.wakes is None and not options.adopts)
        and where.keys().isdisjoint(POSITION_KEYS)
        and not any(observer.follows_input for observer in run.observers)
    )


async def open_presumed(run: Run, log: ThreadLog, input: Any) -> None:
    await _take_input(run, log, await log.load("", None), input, new_id(), {})


async def load(run: Run, log: ThreadLog, ns: str, checkpoint_id: str | None) -> Saved | None:
    saved = await log.load(ns, checkpoint_id)
    if saved is None and checkpoint_id is not None:
        raise not_found(thread_of(run.root.given), ns, checkpoint_id)
    return saved


async def _open_root(run: Run, input: Any) -> None:
    arrived_at, seen, thread_id = time.time(), run.options.seen, thread_of(run.given)
    sent_at, wakes = _clock.now(), run.options.wakes
    log = await claims.claim(run)
    if run.options.adopts and not (log.found_orphaned if wakes is None else log.epoch == wakes):
        raise ThreadBusyError(f"Another process has already resumed thread {thread_id!r}.")
    checkpoint_id = await _checkpoint_named(run, log)
    saved = await load(run, log, "", checkpoint_id)

    def could_see(id: str, made_at: float) -> bool:
        """Not if it was made while this call waited its turn. A later time is from a clock that is ahead."""
        return not arrived_at < made_at <= time.time() if seen is None else id in seen

    if (previous := log.previous) is not None:
        if previous.status in ("done", "paused") and previous.error is None and previous.checkpoint_id:
            return await _repeat_result(run, log, previous)
        if saved is not None and _was_applied(run, saved, previous, input):
            key = run.options.request_key or ""
            repeats_answers = questions.has_answers_from(position_of(run.plan, saved), key)
            return await _resume(run, log, saved, _Request(repeats_answers=repeats_answers), {})
    if wakes not in (None, log.epoch):
        return _stay(run, saved)
    if input is None or isinstance(input, Command):
        if saved is not None:
            request = _Request(input, could_see, checkpoint_id is not None, sent_at)
            return await _resume(run, log, saved, request, {})
        if input is not None and input.resume is not None:
            raise UnknownInterruptError(
                f"There is no thread {thread_id!r} to resume. Check the thread_id and the saver.",
                reason="not_pending",
            )
    branch = new_id()
    if run.settings.durability == "exit" and run.options.request_key is not None:
        # A crash loses even the input, and yet a repeat of the request must get the same idempotency keys.
        branch = task_id(saved.checkpoint.id if saved else thread_id, run.options.request_key)
    await _take_input(run, log, saved, input, branch, {})


def _stay(run: Run, saved: Saved | None) -> None:
    """Another run has been at the thread since this one was queued to wake it. It changes nothing."""
    if saved is None:
        run.stop = Stop("done", {})
        return
    position = position_of(run.plan, saved)
    stored = saved.checkpoint.values if saved.view is None else saved.view
    asked = [q for o in map(position.outcome_of, position.due) for q in questions.unanswered(o, o.answers)]
    values = current_values(run.plan.schema, stored, saved.checkpoint.metadata)[0]
    run.stop = Stop(status(position), values, asked)


async def _checkpoint_named(run: Run, log: ThreadLog) -> str | None:
    """The root's checkpoint that the config names. For a subgraph's, this notes the way down to it."""
    where = run.given["configurable"]
    if TASK_KEY in where:  # A node's config with another thread_id: its position is not in that thread.
        return None
    checkpoint_id = checkpoint_of(where)
    if not (ns := where.get("checkpoint_ns")):
        return checkpoint_id
    if checkpoint_id is not None and (inner := await load(run, log, ns, checkpoint_id)) is not None:
        outer = where.get("checkpoint_map") or inner.checkpoint.metadata.get("parents", {})
        run.shared.rewind = {**{name: id for name, id in outer.items() if name != ns}, ns: checkpoint_id}
    return run.shared.rewind.get("")


async def _repeat_result(run: Run, log: ThreadLog, previous: RunRecord) -> None:
    if (saved := await log.load("", previous.checkpoint_id)) is None:
        raise CheckpointNotFoundError(
            f"The request {run.options.request_key!r} has already run on thread {thread_of(run.given)!r}, "
            "but its result has been pruned. It was not run again; get_state() shows where the thread stands."
        )
    run.recorder = Recorder(log, "", run.plan.schema, saved, {})
    stored = saved.checkpoint.values if saved.view is None else saved.view
    values = current_values(run.plan.schema, stored, saved.checkpoint.metadata)[0]
    run.stop = Stop(previous.status, values, previous.interrupts)
    for observer in run.observers:
        observer.run_resumed(run)


def _was_applied(run: Run, head: Saved, previous: RunRecord, input: Any) -> bool:
    """Whether the unfinished run with this request key took its input, so that this one continues it."""
    checkpoint, key = head.checkpoint, run.options.request_key or ""
    if checkpoint.metadata.get("request_key") == key:
        return True
    if previous.checkpoint_id is None:
        return False
    if previous.checkpoint_id != checkpoint.id:
        raise UnfinishedThreadError(
            f"The request {key!r} did not finish ({previous.error or 'its process ended'}), "
            "and the thread has moved on since. Send it again under a new request_key."
        )
    if not isinstance(input, Command) or input.resume is None:
        return input is None
    position = position_of(run.plan, head)
    ids = input.resume if questions.is_by_id(input.resume) else None
    has_a_taker = any(ids is None or id in ids for id in questions.open_questions(position))
    return questions.has_answers_from(position, key) or not has_a_taker


async def _open_subgraph(run: Run, log: ThreadLog, parent: Task, input: Any) -> None:
    if parent.run.early is not None and parent.is_early:  # The checkpoint that it runs under is yet to come.
        parent.run.early.postpone(parent)
        raise asyncio.CancelledError
    remembers, former = run.plan.checkpointer is True, run.place.former_number
    if former is not None and not remembers and await log.load(run.ns, None) is None:
        run.move_to(None, run.place._replace(number=former))
    if parent.is_format_1 and parent.node.hidden and await log.load(run.ns, None) is None:
        await _find_imported(run, log, parent)
    ns, caller = run.ns, _first_branch(run, parent)
    metadata: dict[str, Any] = {"parents": parent.run.checkpoint_map()}
    if remembers:
        claims.enter_namespace(run)
        metadata["caller"] = caller
    owners = [task for task in parent.enclosing() if task.run is parent.run]
    owners[-1].outcome = owners[-1].outcome.noting("subgraph", ns)
    is_retry = any(task.attempt.number > 1 for task in owners)
    target = run.shared.rewind.get(ns)
    saved = None
    if target is not None or remembers or is_retry or parent.position.origin == parent.run.loaded_origin:
        saved = await load(run, log, ns, None if is_retry else target)
    ours = saved
    if remembers and target is None:
        # An earlier call by the same task has finished if a later one is at the head.
        while ours is not None and (by := ours.checkpoint.metadata.get("caller", "")) != caller:
            earlier = ours.checkpoint.parent_id if by.startswith(parent.id) else None
            ours = await load(run, log, ns, earlier) if earlier else None
        if ours is not None:
            ours.is_head = True
    if ours is not None:
        await _resume(
            run, log, ours, _Request(names_checkpoint=target is not None and not is_retry), metadata
        )
    elif saved is not None and (input is None or isinstance(input, Command)):
        await _resume(run, log, saved, _Request(input), metadata)
    else:
        await _take_input(run, log, saved, input, caller, metadata)


async def _find_imported(run: Run, log: ThreadLog, call: Task) -> None:
    """LangGraph stores a graph that a tool invokes as if the tool's node had invoked it."""
    owner, number = call.owner, run.place.number
    assert owner is not None
    if owner.attempt.graphs or run.plan.checkpointer is True:
        return
    ns = f"{owner.ns}|{number}" if number and not call.races else owner.ns
    if await log.load(ns, None) is None:
        return
    if owner.attempt.counted > 1 and await log.load(f"{owner.ns}|1", None) is not None:
        raise FormatVersionError(
            f"LangGraph stopped this thread while several tools of {owner.node.name!r} ran graphs, and "
            "did not store which is whose. Finish this step in LangGraph, or give the thread new input."
        )
    run.move_to(ns)


def hand_back(run: Run, parent: Task) -> None:
    """A stored subgraph has finished. If that was on a branch of a rewind or an edit, its result is new."""
    branch = run.position.branch
    if branch != _first_branch(run, parent) and not parent.is_format_1:
        parent.attempt.shift += shift_for(branch)


def _first_branch(run: Run, parent: Task) -> str:
    return f"{parent.id}.{run.place.number}"


async def _take_input(
    run: Run, log: ThreadLog, saved: Saved | None, input: Any, branch: str, metadata: dict[str, Any]
) -> None:
    plan, before = run.plan, None
    returned: list[WakeEntry] = []
    if saved is not None:
        before = position_of(plan, saved)
        if not saved.is_head:
            before = edits.rewind(before)
        elif before.due and (run.options.on_unfinished or plan.on_unfinished) == "reject":
            raise UnfinishedThreadError(
                f"This thread stopped before {', '.join(repr(due.node.name) for due in before.due[:5])}, "
                "and takes no new input. Resume it, or pass on_unfinished='restart'."
            )
        elif before.due:
            returned = await waiting.returning(log, before, before.due)
        run.last_step += before.step + 1
    position = take_input(plan, before, input, branch)
    recorder = Recorder(log, run.ns, plan.schema, saved, metadata)
    recorder.hold_input(position, returned)
    run.position, run.tasks, run.recorder = position, run.tasks_for(position), recorder
    if log.are_large([recorder.input]):
        await log.encode_ahead(recorder.input)
    if plan.entry.name != START:  # An entrypoint's code is the first to see its input.
        recorder.save_input()
    _announce(run, resumed=False)
    if plan.entry.name != START and run.parent is None and run.settings.durability != "exit":
        await log.flush()


async def _resume(
    run: Run, log: ThreadLog, saved: Saved, request: _Request, metadata: dict[str, Any]
) -> None:
    plan, shared, command = run.plan, run.shared, request.command
    position = position_of(plan, saved)
    goal = next(reversed([*shared.rewind])) if run.ns in shared.rewind else run.ns
    forks = not saved.is_head or (goal == run.ns and _asks_anew(run, position, request))
    if goal != run.ns:
        position = edits.reopen(position, lambda due, id: id in goal or _remembers(run, due, goal), new_id())
    elif forks:
        position = edits.rewind(position)
    _require_nodes(run, position)
    stored = position.outcomes
    taken: list[Taken] = []
    is_plain = command is None and run.options.wakes is None
    if run.parent is None:
        unanswered, position = position, _answer(run, saved, position, request)
        has_answered = position is not unanswered or request.repeats_answers
        shared.passes_breakpoints = not (has_answered or run.options.adopts or run.options.wakes is not None)
        if position.outcomes:
            over, taken = await waiting.answers_now(log, position)
            position = questions.with_answers(position, over) if over else position
        shared.woken = None if run.options.wakes is None else "by_call"
    answered = {key: outcome for key, outcome in position.outcomes.items() if stored.get(key) is not outcome}
    run.last_step += position.step + 1
    source: Source | None = None
    if command is not None and (command.update is not None or command.goto):
        source, position = "update", _apply(run, position, command)
    elif forks and (position.due or run.parent is None):
        source, position = "fork", position._replace(step=position.step + 1)
        run.last_step += 1
    elif run.parent is None:
        shared.answering = (bool(answered) and not is_plain) or run.options.adopts or bool(shared.woken)
    if source is not None:
        position = position.on_branch(new_id())
    tasks, recorder = run.tasks_for(position), Recorder(log, run.ns, plan.schema, saved, metadata)
    if command is not None and (large := recorder.large_in(position)):
        await log.encode_ahead(large)
    keeps_waking = waiting.keeps_waking(run)
    woke = [WakeEntry(taken, keeps_waking)] if taken or keeps_waking else []
    if source is not None:
        recorder.save_edits([(position, source)], *woke)
    else:
        recorder.knows(stored)
        recorder.save_outcomes({key: o._replace(status="pending") for key, o in answered.items()}, *woke)
    if taken:
        log.inbox.moved(taken)
    run.position, run.tasks, run.recorder, run.loaded_origin = position, tasks, recorder, position.origin
    if not tasks:
        run.stop = Stop("done", position.values)
    elif _stays_at_breakpoint(run, saved, position):
        run.stop = Stop("paused", position.values)
    if (answered or source is not None) and run.settings.durability != "exit":
        await log.flush()  # An answer, an edit or a rewind is input: it is committed before it takes effect.
    _announce(run, resumed=True)


def _announce(run: Run, *, resumed: bool) -> None:
    assert run.recorder is not None and run.recorder.checkpoint is not None
    for observer in run.observers:
        if resumed:
            observer.run_resumed(run)
        observer.checkpointed(run, run.recorder.checkpoint)


def _asks_anew(run: Run, position: Position, request: _Request) -> bool:
    """Naming the newest checkpoint only continues it, unless it is paused with some questions answered."""
    if not request.names_checkpoint or request.command is not None:
        return False
    outcomes = [position.outcome_of(due) for due in position.due]
    answers = run.parent.top.outcome.answers if run.parent else {id: 0 for o in outcomes for id in o.answers}
    is_answered = {question.id in answers for outcome in outcomes for question in outcome.questions}
    return is_answered == {True, False}


def _remembers(run: Run, due: Due | None, goal: str) -> bool:
    """Whether `goal` is under a `checkpointer=True` subgraph of this task. Such a namespace has no ids."""
    return due is not None and f"{goal}|".startswith(
        without_ids(f"{run.ns}|{due.node.name}:").lstrip("|") + "|"
    )


def _require_nodes(run: Run, position: Position) -> None:
    for node in needed_nodes(run.plan, position):
        if node.missing:
            raise MissingNodeError(
                f"Thread {thread_of(run.root.given)!r} is due to run {node.name!r}, which this graph "
                f"does not have. {suggest(node.name, run.plan.nodes)} If the node was renamed, give it "
                f"add_node(..., former_names=[{node.name!r}]). To move on without it, call "
                "update_state(config, None, as_node=<the node whose edges lead on>)."
            )


def _at_breakpoint(run: Run, saved: Saved, position: Position) -> bool:
    return bool(position.due) and not saved.tasks and is_breakpoint(run.plan, position.writers, position)


def _stays_at_breakpoint(run: Run, saved: Saved, position: Position) -> bool:
    """Whether it stands at a breakpoint that this call is not meant for, or that no caller was told of."""
    if not run.shared.passes_breakpoints:
        return _at_breakpoint(run, saved, position)
    if (parent := run.parent) is None:
        return False
    checkpoint, key = saved.checkpoint, run.root.options.request_key
    is_retry = any(task.attempt.number > 1 for task in parent.enclosing())
    made_by_this_call = (is_retry and checkpoint.run_id == run.shared.run_id) or (
        key is not None and checkpoint.metadata.get("request_key") == key
    )
    told = parent.position.outcome_of(parent.due).status == "interrupted" and not made_by_this_call
    return not told and saved.is_head and checkpoint.source == "loop" and _at_breakpoint(run, saved, position)


def _answer(run: Run, saved: Saved, position: Position, request: _Request) -> Position:
    """Bind the command's answers. Without a question, a resume can only be meant for a breakpoint."""
    resume = None if request.command is None else request.command.resume
    thread_id, checkpoint = thread_of(run.given), saved.checkpoint
    is_new = saved.is_head and not request.could_see(checkpoint.id, checkpoint.created_at)
    if resume is None:
        if is_new and _at_breakpoint(run, saved, position):
            raise UnknownInterruptError(
                f"Thread {thread_id!r} reached a breakpoint while this call waited, so the call cannot have "
                "been meant for it. The thread is unchanged; call again to continue.",
                reason="not_pending",
            )
        return position
    if not saved.is_head and any(record.interrupts for record in saved.tasks.values()):
        raise UnknownInterruptError(
            f"Thread {thread_id!r} has moved past this checkpoint, so its question is gone. To answer it "
            "anew, first rewind with invoke(None, that_config), then resume the thread.",
            reason="not_pending",
        )
    has_questions = any(position.outcome_of(due).questions for due in position.due)
    if position.due and not has_questions and not is_new and not questions.is_by_id(resume):
        return position
    key = run.options.request_key
    return questions.answer(position, resume, request.could_see, key, thread_id, request.arrived_at)


def editor(run: Run) -> Due:
    """Stands for the caller among the tasks whose writes are reduced."""
    return Node("", run.plan.entry.body).due


def _apply(run: Run, position: Position, command: Command[Any]) -> Position:
    """The `update` and `goto` of an input command make a checkpoint, under the same step number."""
    writes = Outcome(writes=command_writes(run.plan, command, START))
    goto = to_targets(run.plan, command.goto, "The input Command")
    return edits.write(run.plan, position, [(editor(run), writes)], goto)._replace(writers=(), routed=None)
