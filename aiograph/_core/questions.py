"""Questions and their answers. An answer is stored under its question's id, so it can reach no other."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from aiograph._core.copies import afresh
from aiograph._core.position import Outcome, Position
from aiograph.errors import UnknownInterruptError
from aiograph.types import Interrupt, Wait

_ID = re.compile(r"[0-9a-f]{32}")


def asking(outcome: Outcome, questions: Sequence[Interrupt[Any]], now: float) -> Outcome:
    """A task pauses on `questions`, or with none at a breakpoint in its subgraph."""
    asked_at = {question.id: outcome.asked_at.get(question.id, now) for question in questions}
    if deadlines := {q.id: q.deadline for q in outcome.questions if isinstance(q, Wait) and q.deadline}:
        questions = [  # A wait that is begun again ends when it was first meant to.
            replace(q, deadline=deadlines[q.id]) if isinstance(q, Wait) and q.id in deadlines else q
            for q in questions
        ]
    return outcome._replace(status="interrupted", routes=(), questions=questions, asked_at=asked_at)


def unanswered(outcome: Outcome, answers: Mapping[str, Any]) -> list[Interrupt[Any]]:
    return [] if outcome.status == "done" else [q for q in outcome.questions if q.id not in answers]


def still_waits(outcome: Outcome, answers: Mapping[str, Any]) -> bool:
    """Whether a task is paused on questions of which none has been answered."""
    paused = outcome.status == "interrupted" and bool(outcome.questions)
    return paused and not any(question.id in answers for question in outcome.questions)


def open_questions(position: Position) -> dict[str, str]:
    """The id of each question of a root graph that has no answer, with the key of the task that asked."""
    outcomes = ((due.key, position.outcome_of(due)) for due in position.due)
    return {q.id: key for key, outcome in outcomes for q in unanswered(outcome, outcome.answers)}


def is_for_a_person(question: Interrupt[Any]) -> bool:
    """Only such a question gets an answer that names no id."""
    return not isinstance(question, Wait) or question.kind == "question"


def is_by_id(resume: Any) -> bool:
    """A dict with any other key is itself an answer, unless it also names an open question."""
    keys = resume if isinstance(resume, dict) else ()
    return bool(keys) and all(isinstance(key, str) and _ID.fullmatch(key) for key in keys)


def answer(
    position: Position,
    resume: Any,
    could_see: Callable[[str, float], bool],
    request_key: str | None,
    thread_id: str,
    now: float,
) -> Position:
    """Give each answer in `resume` to its question, or raise `UnknownInterruptError`.

    `could_see(id, asked_at)` says if the caller can have seen a question. Only such a question gets an
    answer that names no id. `now` is when the answer came.
    """
    askers = open_questions(position)
    asked = {q.id: q for key in {*askers.values()} for q in position.outcomes[key].questions}

    def refuse(reason: str, problem: str, ids: Sequence[str] = ()) -> UnknownInterruptError:
        waiting = f"Pending ids: {', '.join(askers)}." if askers else "No question is pending."
        message = f"{problem} {waiting} Thread {thread_id!r} is unchanged; get_state() shows where it stands."
        return UnknownInterruptError(message, reason=reason, interrupt_ids=ids, pending_ids=list(askers))

    if isinstance(resume, dict) and not resume:
        raise refuse("empty_map", "Command(resume={}) answers nothing. To answer with {}, use {id: {}}.")
    if is_by_id(resume) or (isinstance(resume, dict) and not askers.keys().isdisjoint(resume)):
        if unknown := [id for id in resume if id not in askers]:
            raise refuse("not_pending", f"No pending question has the id {unknown[0]!r}.", unknown)
        answers = resume
    else:
        seen = [id for id, key in askers.items() if could_see(id, position.outcomes[key].asked_at.get(id, 0))]
        if askers and not any(is_for_a_person(asked[id]) for id in askers):
            raise refuse("not_pending", "The thread waits for a time or an event. To end that, answer by id.")
        if not (seen := [id for id in seen if is_for_a_person(asked[id])]):
            raise refuse("not_pending", "The question that this answer was for is gone, or was never asked.")
        if len(seen) > 1:
            raise refuse("ambiguous", "Several questions are pending: answer by id, as resume={id: answer}.")
        answers = {seen[0]: resume}
    for id in answers:
        if isinstance(wait := asked[id], Wait) and wait.is_over(now):
            raise refuse("expired", f"The answer to {id!r} came after its deadline, {wait.deadline}.", [id])
    return with_answers(position, {id: afresh(value) for id, value in answers.items()}, request_key)


def with_answers(position: Position, answers: Mapping[str, Any], request_key: str | None = None) -> Position:
    """Each of `answers` is under the id of an open question."""
    askers = open_questions(position)
    by_task: dict[str, dict[str, Any]] = {}
    for id, value in answers.items():
        by_task.setdefault(askers[id], {})[id] = value
    return position.with_outcomes(
        {key: _answered(position.outcomes[key], new, request_key) for key, new in by_task.items()}
    )


def _answered(outcome: Outcome, new: Mapping[str, Any], request_key: str | None) -> Outcome:
    if request_key is not None:
        requests = {**outcome.notes.get("requests", {}), **dict.fromkeys(new, request_key)}
        outcome = outcome.noting("requests", requests)
    return outcome._replace(answers={**outcome.answers, **new})


def withdrawn(outcome: Outcome, id: str) -> Outcome:
    """An answer has failed its `response_schema`, so its question is open again."""
    return outcome._replace(answers={key: value for key, value in outcome.answers.items() if key != id})


def has_answers_from(position: Position, request_key: str) -> bool:
    """Whether the call with this key has answered here, and all of its answers stand."""
    stands = [
        id in outcome.answers
        for outcome in position.outcomes.values()
        for id, key in outcome.notes.get("requests", {}).items()
        if key == request_key
    ]
    return bool(stands) and all(stands)
