"""Changes that a caller makes to a position: rewinding it and editing it.

Where a function makes new tasks due, it leaves `origin` empty, and `Position.on_branch` then names them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from aiograph._core.copies import apart
from aiograph._core.position import EMPTY, Finished, Outcome, Position, Target, with_due
from aiograph._core.step import reduce, routed_by, schedule, with_finished_work
from aiograph._core.wiring import Due, Node, Wiring
from aiograph._ids import task_id
from aiograph._suggest import suggest
from aiograph.constants import START
from aiograph.errors import InvalidUpdateError
from aiograph.types import StateUpdate


def rewind(position: Position) -> Position:
    """The step as it was before its tasks ran. They are new tasks, with new ids and no answers.

    What an edit finished is part of the state, so it stays finished.
    """
    edited = {key: outcome for key, outcome in position.outcomes.items() if "edited" in outcome.notes}
    return position._replace(origin="", outcomes=edited)


def reopen(position: Position, leads_there: Callable[[Due | None, str], bool], branch: str) -> Position:
    """Make the tasks and calls on the way to a subgraph's snapshot run again, under their old ids.

    `leads_there` gets a due task, or `None` for a call, and its id. A call that had finished will give a new
    result, so its task notes it under the new name `branch`.
    """
    outcomes = {
        key: outcome
        for key, outcome in position.outcomes.items()
        if "|" not in key or not leads_there(None, task_id(position.origin, key))
    }
    for due in position.due:
        if leads_there(due, task_id(position.origin, due.key)):
            old = position.outcome_of(due)
            redone = {**old.notes.get("redone", {})}
            for key in position.outcomes.keys() - outcomes.keys():
                if key.startswith(f"{due.key}|") and position.outcomes[key].status == "done":
                    redone[key] = branch
            notes = {"redone": redone} if redone else EMPTY
            outcomes[due.key] = Outcome("interrupted", notes=notes, answers=old.answers, errors=old.errors)
    return position._replace(outcomes=outcomes)


def without_questions(position: Position, ids: Collection[str]) -> Position:
    """An edit inside a subgraph has finished the tasks that asked these."""
    outcomes = {
        key: outcome._replace(
            questions=[question for question in outcome.questions if question.id not in ids]
        )
        for key, outcome in position.outcomes.items()
        if any(question.id in ids for question in outcome.questions)
    }
    return position.with_outcomes(outcomes)


def write(wiring: Wiring, position: Position, edits: Finished, goto: Sequence[Target] = ()) -> Position:
    """Apply a caller's writes on top of the step's finished work. What is due stays due, beside `goto`."""
    values = with_finished_work(wiring.schema, position)
    # Not the reduced state alone: an edit is no step, so it ends no key's lifetime.
    values = {**values, **reduce(wiring.schema, values, edits, apart)[0]}
    absorbed = {due.key: _absorbed(outcome) for due, outcome in position.finished()}
    due = with_due(wiring, position.due, goto)
    return position._replace(values=values, due=due).with_outcomes(absorbed)


def _absorbed(outcome: Outcome) -> Outcome:
    return outcome._replace(status="done", writes=()).noting("edited", True)


def replace_due(wiring: Wiring, position: Position, targets: Sequence[Target]) -> Position:
    """Keep the finished writes, drop the unfinished tasks, and make `targets` due instead."""
    values, due = with_finished_work(wiring.schema, position), with_due(wiring, (), targets)
    return position._replace(values=values, due=due, origin="", outcomes=EMPTY, writers=(), routed=None)


def chooser(wiring: Wiring, position: Position) -> Node | None:
    """The node whose routers chose what is due, if no task has got anywhere since. An edit asks again."""
    outcomes = map(position.outcome_of, position.due)
    if position.routed is None or any(o.status in ("done", "interrupted") or o.questions for o in outcomes):
        return None
    node = wiring.find(position.writers[0])
    return None if node.missing else node


def reroute(wiring: Wiring, position: Position, node: Node, routes: Sequence[Target]) -> Position:
    """Replace what the routers of `chooser` chose with `routes`."""
    assert position.routed is not None
    names, count = position.routed
    sends = [due.send for due in position.due if due.send is not None]
    kept: list[Target] = [due.key for due in position.due if due.send is None and due.key not in names]
    kept += sends[: len(sends) - count]
    position = position._replace(deferred=[each for each in position.deferred if each.name not in names])
    due, joins, deferred = schedule(wiring, position, (), [*kept, *routes])
    routed = routed_by(node, Outcome(goto=kept, routes=routes))
    position = position._replace(joins=joins, deferred=deferred, routed=routed)
    return (
        position if _same_tasks(due, position.due) else position._replace(due=due, origin="", outcomes=EMPTY)
    )


def _same_tasks(first: Sequence[Due], second: Sequence[Due]) -> bool:
    """If so they keep their idempotency keys: a crash may hide that they have already begun."""
    try:
        return [(due.key, due.send) for due in first] == [(due.key, due.send) for due in second]
    except ValueError:  # Arrays compare item by item.
        return False


def tasks_named(wiring: Wiring, position: Position, updates: Sequence[StateUpdate]) -> list[Sequence[Due]]:
    """For each update with an `as_node`, the due tasks that it finishes. There may be none."""
    named: list[Sequence[Due]] = []
    taken = {due.key for due, _ in position.finished()}
    for _, as_node, id in updates:
        name = as_node or wiring.entry.name
        if name not in wiring.nodes and name != wiring.entry.name:
            raise InvalidUpdateError(
                f"as_node names the unknown node {name!r}. {suggest(name, [*wiring.nodes, START])}"
            )
        tasks = [due for due in position.due if due.node.name == name and due.key not in taken]
        if id is not None:
            tasks = [due for due in tasks if task_id(position.origin, due.key) == id]
            if not tasks and position.due:
                raise InvalidUpdateError(
                    f"No task of {name!r} with the id {id!r} is due. See get_state().tasks."
                )
        elif sum(update.as_node == name for update in updates) > 1:
            tasks = tasks[:1]
        taken.update(due.key for due in tasks)
        named.append(tasks)
    return named


def finish_as(
    wiring: Wiring, position: Position, edits: Finished, named: Sequence[Sequence[Due]]
) -> Position:
    """Go on as if the nodes of `edits` had finished. `write` has applied their writes.

    As a node that is due, an edit finishes that task, and its siblings stay due. As any other node, it
    replaces what is due.
    """
    writers = [*dict.fromkeys(due.node.name for due, _ in edits)]
    strangers = []
    for (editor, outcome), tasks in zip(edits, named, strict=True):
        if tasks:
            done = {due.key: _absorbed(Outcome()) for due in tasks}
            position = position.with_outcomes({**done, editor.key: _absorbed(outcome)})
        else:
            strangers.append((editor, outcome))
    finished = [pair for pair in position.finished() if not pair[0].node.missing]
    if not strangers and len(finished) < sum(not due.node.missing for due in position.due):
        return position._replace(writers=writers, routed=None)
    finished += strangers
    position = position._replace(deferred=[node for node in position.deferred if not node.missing])
    due, joins, deferred = schedule(wiring, position, finished)
    first, outcome = finished[0]
    routed = routed_by(first.node, outcome) if len(finished) == 1 and first.node.routers else None
    return position._replace(
        due=due, origin="", joins=joins, deferred=deferred, writers=writers, routed=routed, outcomes=EMPTY
    )
