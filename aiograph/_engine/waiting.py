"""A run's waits: answering them from the clock and the inbox, and noting when the thread can go on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from aiograph import _clock
from aiograph._core import waits
from aiograph._core.copies import afresh
from aiograph._core.position import Position
from aiograph._core.questions import with_answers
from aiograph._core.wiring import Due
from aiograph._engine.recorder import Recorder, position_of, with_unstored
from aiograph._engine.run import Run
from aiograph.checkpoint._records import Alarm, Taken, WakeEntry
from aiograph.errors import GraphDrained
from aiograph.types import Interrupt

if TYPE_CHECKING:
    from aiograph.checkpoint._log import ThreadLog


async def answers_now(log: ThreadLog, position: Position) -> tuple[dict[str, Any], list[Taken]]:
    """The answer of each wait that is over, and the events among them. One that expired answers itself."""
    if not (pending := waits.open_waits(position)):
        return {}, []
    now = _clock.now()  # Read first, so that no event from before it is missed.
    rows = {name: await log.inbox.read(name, count) for name, count in waits.awaited(pending).items()}
    over = waits.ended(pending, {name: [row.at or 0.0 for row in rows[name]] for name in rows}, now)
    answers: dict[str, Any] = {}
    taken = []
    for wait in pending:
        if (index := over.get(wait.id)) is not None:
            taken.append(log.inbox.open(rows[wait.value][index], [wait.id]))
            answers[wait.id] = taken[-1].value
        elif wait.id in over:
            answers[wait.id] = afresh(wait)
    return answers, taken


async def returning(log: ThreadLog, position: Position, dropped: Iterable[Due]) -> list[WakeEntry]:
    """What puts back the events of these due tasks, if they are unfinished. Store it with what drops them."""
    if not (takers := waits.unfinished_takers(position, dropped)):
        return []
    log.inbox.moved(events := await log.inbox.returning(takers))
    return [WakeEntry(events)] if events else []


async def go_on(run: Run, asked: Sequence[Interrupt[Any]]) -> bool:
    """A root run is about to pause. If one of its waits is over already, it resumes in the same call."""
    log, plan, shared = run.log, run.plan, run.shared
    if not (pending := waits.among(asked)) or log is None:
        if plan.checkpointer is None and any(wait.kind != "question" for wait in pending):
            raise RuntimeError(
                "A thread that waits for a time or an event has to be stored. Compile the graph with "
                "checkpointer=InMemorySaver() or a SQLite saver."
            )
        return False
    answers, taken = await answers_now(log, run.position)
    if not answers:
        return False
    saved = await log.load("", None)  # Without what the paused tasks have changed in place.
    assert saved is not None
    loaded = position_of(plan, saved)
    values = with_unstored(plan.schema, loaded.values, run.position.values)
    finished = {due.key: outcome for due, outcome in run.position.finished()}
    loaded = loaded._replace(values=values).with_outcomes(finished)
    position = with_answers(loaded, answers)
    shared.answering, shared.woken, shared.rewind = True, "in_call", {}
    shared.passes_breakpoints = False
    recorder = Recorder(log, "", plan.schema, saved, {})
    recorder.knows(loaded.outcomes)
    answered = {key: new for key, new in position.outcomes.items() if new is not loaded.outcomes[key]}
    recorder.save_outcomes(
        {key: outcome._replace(status="pending") for key, outcome in answered.items()}, WakeEntry(taken)
    )
    log.inbox.moved(taken)
    run.position, run.tasks, run.recorder = position, run.tasks_for(position), recorder
    run.loaded_origin, run.call_outcomes = position.origin, {}
    if run.settings.durability != "exit":
        await log.flush()
    return True


def keeps_waking(run: Run) -> bool:
    """Whether `resume_due` made this run, and so has to continue it if it is cut short."""
    return run.options.adopts and run.options.wakes is not None


def alarm_for(run: Run, error: BaseException | None) -> Alarm | None:
    """When to look at the thread again, now that a root run ends. With `None` its alarm stays as it is."""
    was_cut_short = error is not None and (
        isinstance(error, GraphDrained) or not isinstance(error, Exception)
    )
    if was_cut_short and keeps_waking(run):
        return Alarm(0.0, unfinished=True)
    if not (pending := waits.open_waits(run.position)):
        return None if run.options.wakes is None else Alarm(None)
    has_read_inbox = run.stop is not None or not waits.awaited(pending)
    return Alarm(waits.first_deadline(pending) if has_read_inbox else 0.0)
