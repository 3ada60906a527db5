"""`update_state`: checkpoints whose writes come from the caller, under the same rules as a node's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from aiograph._core import edits
from aiograph._core.position import Outcome, Position, Target
from aiograph._core.step import Rejected
from aiograph._core.updates import to_update
from aiograph._core.wiring import Due
from aiograph._engine import claims, opening, payloads, waiting
from aiograph._engine.discovery import mentions, plan_at
from aiograph._engine.options import TASK_KEY, Options, checkpoint_of, thread_of
from aiograph._engine.perform import perform_outside_step
from aiograph._engine.plan import Plan
from aiograph._engine.recorder import Recorder, position_of
from aiograph._engine.run import Place, Run, Task
from aiograph._waits import blocks
from aiograph.checkpoint._records import Saved, Source, WakeEntry, new_id
from aiograph.constants import END, START
from aiograph.errors import CheckpointNotFoundError, GraphInterrupt, InvalidUpdateError
from aiograph.types import RunnableConfig, Send, StateUpdate

if TYPE_CHECKING:
    from aiograph.checkpoint._log import ThreadLog

_COPY, _INPUT = "__copy__", "__input__"


async def update(
    plan: Plan, config: Any, supersteps: Sequence[Sequence[Any]], options: Options
) -> RunnableConfig:
    """All edits are worked out before any is stored, so that a bad one leaves the thread as it was."""
    _ = plan.saver
    if not supersteps or not all(supersteps):
        raise ValueError("bulk_update_state needs at least one superstep, each with at least one update.")
    run = Run(plan, config, options, Place(claims.calling_task(config)))
    run.observers, run.stream, run.alone = (), None, blocks()
    log = await claims.claim(run)
    error: BaseException | None = None
    try:
        return await _edit(run, log, [*_spelled_out(plan, supersteps)])
    except Rejected as rejected:
        error = rejected.error
    except BaseException as raised:
        error = raised
        raise
    finally:
        await claims.release(run, error, has_worked=False)
    raise error


def _spelled_out(plan: Plan, supersteps: Sequence[Sequence[Any]]) -> Iterator[list[StateUpdate]]:
    for given in supersteps:
        first, *_ = updates = [StateUpdate(*each) for each in given]
        if len(updates) == 1 and first.as_node == _COPY and isinstance(first.values, list) and first.values:
            yield [StateUpdate(None, _COPY)]  # A copy, and then these updates on it.
            yield [StateUpdate(*each) for each in first.values]
        elif (
            plan.entry.name != START and first.as_node in (None, plan.entry.name) and first.values is not None
        ):
            is_state = (
                isinstance(first.values, dict)
                and first.values
                and first.values.keys() <= plan.schema.writable
            )
            # An edit of an entrypoint stands for what it returned.
            yield (
                updates
                if is_state
                else [first._replace(values=dict.fromkeys(plan.schema.keys, first.values))]
            )
        else:
            yield updates


async def _edit(run: Run, log: ThreadLog, supersteps: list[list[StateUpdate]]) -> RunnableConfig:
    where, root = run.given["configurable"], run.plan
    ns = "" if TASK_KEY in where else where.get("checkpoint_ns") or ""
    saved = await opening.load(run, log, ns, checkpoint_of(run.given))
    metadata: dict[str, Any] = {}
    if ns:
        run.plan, metadata = _subgraph_at(root, ns, saved)
        run.move_to(ns)
    first = position = None if saved is None else position_of(run.plan, saved)
    asked = _asked(position.outcomes.values() if position else ())
    if saved is not None and position is not None:
        position = position if saved.is_head else edits.rewind(position)
        run.last_step += position.step + 1
    made: list[tuple[Position, Source]] = []
    for updates in supersteps:
        position, source = await _superstep(run, position, updates)
        position = position._replace(step=position.step + 1).on_branch(new_id())
        made.append((position, source))
    run.tasks_for(made[-1][0])  # The nodes that are due must be able to read the state.
    recorder = Recorder(log, ns, run.plan.schema, saved, metadata)
    for position, _ in made:
        if large := recorder.large_in(position):
            await log.encode_ahead(large)
    heads = {name: await log.load(name, None) for name in metadata.get("parents", ())}
    returned: list[WakeEntry] = []
    if saved is not None and saved.is_head and first is not None and first.origin != made[-1][0].origin:
        stood_for = {update.as_node for updates in supersteps for update in updates}
        dropped = (due for due in first.due if due.node.name not in stood_for)
        returned = await waiting.returning(log, first, dropped)
    recorder.save_edits(made, *returned)
    run.recorder, run.position = recorder, made[-1][0]
    gone = asked - _asked(run.position.outcomes.values())
    for name, head in reversed(heads.items()):  # They list the subgraph's questions too. The root is last.
        if head is not None:
            before = position_of(root, head)
            run.position, outer = (
                edits.without_questions(before, gone),
                Recorder(log, name, root.schema, head, {}),
            )
            outer.knows(before.outcomes)
            outer.save_outcomes(run.position.outcomes)
    parents = ns and (where.get("checkpoint_map") or metadata.get("parents"))
    return payloads.position(thread_of(run.given), ns, made[-1][0].branch, parents)


def _asked(outcomes: Iterable[Outcome]) -> set[str]:
    return {question.id for outcome in outcomes for question in outcome.questions}


def _subgraph_at(root: Plan, ns: str, saved: Saved | None) -> tuple[Plan, dict[str, Any]]:
    if saved is None:
        raise CheckpointNotFoundError(f"No subgraph has run at {ns!r}. Take the config from a task's state.")
    if (inner := plan_at(root, ns, mentions(saved.checkpoint))) is None:
        raise ValueError(
            f"The graph that runs at {ns!r} cannot be found from its node, so it cannot be edited. "
            "Add it as a node, or refer to it by a plain name in the node's function."
        )
    stored = saved.checkpoint.metadata
    metadata = {key: stored[key] for key in ("parents", "caller") if key in stored}
    return replace(inner, checkpointer=root.checkpointer), metadata


async def _superstep(run: Run, last: Position | None, updates: list[StateUpdate]) -> tuple[Position, Source]:
    plan = run.plan
    values, as_node, _ = updates[0]
    if len(updates) > 1 and any(update.as_node in (None, END, _COPY, _INPUT) for update in updates):
        raise InvalidUpdateError("When a superstep has several updates, each needs a node as its as_node.")
    if as_node in (END, _COPY) and values is not None:
        raise InvalidUpdateError(f"An update as {as_node!r} takes no values. Make the edit in another call.")
    given = [key for update in updates if isinstance(update.values, dict) for key in update.values]
    position = last or Position(plan.schema.start(given), -1 if as_node == _INPUT else 0)
    if as_node == END:
        return edits.replace_due(plan, position, ())._replace(joins={}, deferred=()), "update"
    if as_node == _COPY:
        return position, "fork"
    if as_node == _INPUT:
        return edits.replace_due(plan, position, [Send(plan.entry.name, values)]), "input"
    if as_node is None and last is not None:
        return await _edit_values(run, position, values), "update"
    named = edits.tasks_named(plan, position, updates)
    editors = [
        (tasks[0] if tasks else plan.find(update.as_node or plan.entry.name).due, update.values)
        for tasks, update in zip(named, updates, strict=True)
    ]
    finished = [(due._replace(), _outcome(run, due, values)) for due, values in editors]
    position = edits.write(plan, position, finished)
    routed = [(due, outcome._replace(routes=await _routes(run, position, due))) for due, outcome in finished]
    return edits.finish_as(plan, position, routed, named), "update"


async def _edit_values(run: Run, position: Position, values: Any) -> Position:
    """What is due stays due. Only routers whose choice has led to nothing yet are asked again."""
    editor = opening.editor(run)
    outcome, chooser = _outcome(run, editor, values), edits.chooser(run.plan, position)
    position = edits.write(run.plan, position, [(editor, outcome)], outcome.goto)
    if outcome.goto:
        return position._replace(routed=None)
    if chooser is None:
        return position
    return edits.reroute(run.plan, position, chooser, await _routes(run, position, chooser.due))


def _outcome(run: Run, due: Due, values: Any) -> Outcome:
    writes, goto, upward = to_update(run.plan, due.node.name, values)
    outcome = Outcome("done", writes, goto)
    return outcome.noting("parent", upward) if upward else outcome


async def _routes(run: Run, position: Position, due: Due) -> Sequence[Target]:
    """Where the routers of a node lead from the edited state."""
    if not due.node.routers:
        return ()
    run.position = position = position._replace(due=[due]).on_branch(new_id())
    task = Task(run, position, due, due.node, None)
    task.outcome, task.alone = Outcome(writes=[*_fleeting(run, position)]), run.alone
    await perform_outside_step([task])
    if task.status != "done":
        raise task.error or GraphInterrupt(task.outcome.questions)
    return task.outcome.routes


def _fleeting(run: Run, position: Position) -> list[tuple[str, Any]]:
    """A router sees a key that lasts one step only if its node has written it.

    The same goes for a key that its node declares only in `writes`.
    """
    schema, access = run.plan.schema, position.due[0].node.access
    own = () if access is None else schema.writable if access.writes is None else access.writes
    return [
        (key, v)
        for key, v in position.values.items()
        if (key in schema.fleeting or key in own) and key not in schema.reducers
    ]
