"""Questions and their answers.

A question's id comes from its task and its position there. An answer is stored under that id, so it
can never reach another question.
"""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from aiograph._engine.racing import is_racing, number_of
from aiograph._ids import question_id
from aiograph.checkpoint._records import TaskRecord
from aiograph.errors import GraphInterrupt, UnknownInterruptError
from aiograph.types import Interrupt

if TYPE_CHECKING:
    from aiograph._engine.task import Task

_ID = re.compile(r"[0-9a-f]{32}")


def ask(task: Task, value: Any, response_schema: Any) -> Any:
    id = question_id(task.id, number_of(task, value, task.asked) if is_racing(task) else task.asked)
    task.asked += 1
    adapter = None
    if response_schema is not None and not isinstance(response_schema, dict):
        from pydantic import TypeAdapter

        adapter = TypeAdapter(response_schema)
    answers = task.top.answers
    if answers is None or id not in answers:
        schema = response_schema if adapter is None else adapter.json_schema()
        raise GraphInterrupt((Interrupt(value, id, response_schema=schema),))
    if adapter is None:
        return answers[id]
    try:
        return adapter.validate_python(answers[id])
    except ValueError as error:
        del answers[id]  # The question is pending again.
        error._aiograph_invalid_resume = True  # type: ignore[attr-defined]
        raise


def pause_on(task: Task, questions: Sequence[Interrupt[Any]]) -> None:
    """Settle `task` as waiting for `questions`."""
    task.interrupts = [
        # NodeInterrupt cannot know its task.
        Interrupt(q.value, question_id(task.id, task.asked + n)) if q.id == "placeholder-id" else q
        for n, q in enumerate(questions)
    ]
    earlier, now = task.asked_at or {}, time.time()
    task.asked_at = {question.id: earlier.get(question.id, now) for question in task.interrupts}
    task.status = "interrupted"


def pending(task: Task | TaskRecord, answers: Mapping[str, Any] | None = None) -> list[Interrupt[Any]]:
    """The questions of a task that still wait for an answer."""
    answers = task.answers if answers is None else answers
    return [] if task.status == "done" else [q for q in task.interrupts if q.id not in (answers or ())]


def still_waits(task: Task) -> bool:
    """Whether this resume answers other questions only, so that running `task` would only repeat it."""
    if not task.was_paused or not task.interrupts or not task.run.root.answering:
        return False
    return len(pending(task, task.top.answers or {})) == len(task.interrupts)


def came_after(moment: float, arrived_at: float) -> bool:
    """Whether `moment` fell while a call waited its turn. A later one comes from a clock that is ahead."""
    return arrived_at < moment <= time.time()


def bind(
    tasks: Sequence[Task], resume: Any, arrived_at: float, thread_id: str, seen: frozenset[str] | None = None
) -> list[Task]:
    """Give each answer in `resume` to its question, and return the tasks that got one."""
    askers = {question.id: task for task in tasks for question in pending(task)}

    def refuse(reason: str, problem: str, ids: Sequence[str] = ()) -> UnknownInterruptError:
        waiting = f"Pending ids: {', '.join(askers)}." if askers else "No question is pending."
        message = f"{problem} {waiting} Thread {thread_id!r} is unchanged; get_state() shows where it stands."
        return UnknownInterruptError(message, reason=reason, interrupt_ids=ids, pending_ids=list(askers))

    if isinstance(resume, dict) and not resume:
        raise refuse("empty_map", "Command(resume={}) answers nothing. To answer with {}, use {id: {}}.")
    if is_by_id(resume):
        if unknown := [id for id in resume if id not in askers]:
            raise refuse("not_pending", f"No pending question has the id {unknown[0]!r}.", unknown)
        answers = resume
    else:
        known = [id for id, t in askers.items() if not came_after((t.asked_at or {}).get(id, 0), arrived_at)]
        if seen is not None:
            known = [id for id in askers if id in seen]
        if not known:
            raise refuse("not_pending", "The question that this answer was for is gone, or was never asked.")
        if len(known) > 1:
            raise refuse("ambiguous", "Several questions are pending: answer by id, as resume={id: answer}.")
        answers = {known[0]: resume}
    for id, answer in answers.items():
        task = askers[id]
        task.answers = {**(task.answers or {}), id: answer}
    return [*dict.fromkeys(askers[id] for id in answers)]


def is_by_id(resume: Any) -> bool:
    return isinstance(resume, dict) and any(isinstance(key, str) and _ID.fullmatch(key) for key in resume)
