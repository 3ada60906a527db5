"""Waits: the questions that a deadline or an event can answer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from aiograph._core.position import Outcome, Position
from aiograph._core.questions import unanswered
from aiograph._core.wiring import Due
from aiograph._ids import task_id
from aiograph.types import Interrupt, Wait


def among(questions: Iterable[Interrupt[Any]]) -> list[Wait[Any]]:
    return [question for question in questions if isinstance(question, Wait)]


def open_waits(position: Position) -> list[Wait[Any]]:
    """Those of a root graph that have no answer, in the order of its tasks."""
    outcomes = map(position.outcome_of, position.due) if position.outcomes else ()
    return among(q for outcome in outcomes if outcome.questions for q in unanswered(outcome, outcome.answers))


def awaited(waits: Iterable[Wait[Any]]) -> Counter[str]:
    """How many events of each name they can take."""
    return Counter(wait.value for wait in waits if wait.kind == "event")


def noting_awaited(outcome: Outcome, others: Collection[str]) -> Outcome:
    """A task has paused. The events that end its waits will be its own, except those for the ids `others`."""
    ids = [wait.id for wait in among(outcome.questions) if wait.kind == "event" and wait.id not in others]
    return outcome.noting("awaited", sorted({*outcome.notes.get("awaited", ()), *ids})) if ids else outcome


def takers(id: str, outcome: Outcome) -> set[str]:
    """The ids under which the task with this id has taken events."""
    return {id, *outcome.notes.get("awaited", ())}


def unfinished_takers(position: Position, tasks: Iterable[Due]) -> set[str]:
    """The `takers` of those of these due tasks that have not finished."""
    outcomes = ((task_id(position.origin, due.key), position.outcome_of(due)) for due in tasks)
    return {taker for id, outcome in outcomes if outcome.status != "done" for taker in takers(id, outcome)}


def first_deadline(waits: Iterable[Wait[Any]]) -> float | None:
    return min((wait.deadline.timestamp() for wait in waits if wait.deadline), default=None)


def ended(
    waits: Iterable[Wait[Any]], sent: Mapping[str, Sequence[float]], now: float
) -> dict[str, int | None]:
    """The id of each wait that is over, with the index of its event, or `None` if its time is up.

    `sent` has the times of the untaken events of each name, in order. An event counts if it was sent by
    the deadline, however late the thread gets to see it.
    """
    over: dict[str, int | None] = {}
    taken: Counter[str] = Counter()
    for wait in waits:
        times = sent.get(wait.value, ()) if wait.kind == "event" else ()
        if times and (index := taken[wait.value]) < len(times) and not wait.is_over(times[index]):
            over[wait.id] = index
            taken[wait.value] += 1
        elif wait.is_over(now):
            over[wait.id] = None
    return over
