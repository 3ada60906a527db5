"""How a step ends when it does not simply pass the barrier: a failure, a drain, a command or a pause."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from aiograph._engine.launcher import Launcher
from aiograph._engine.position import with_finished_work
from aiograph._engine.questions import pending
from aiograph._engine.task import Task
from aiograph.constants import START
from aiograph.errors import GraphDrained, GraphInterrupt, ParentCommand, StorageError

if TYPE_CHECKING:
    from aiograph._engine.run import Run

_NOTED_FAILURES = 10


async def after_trouble(run: Run, launcher: Launcher | None) -> bool:
    """Raise the step's failure or command, or return whether the run has paused."""
    if run.failures:
        try:
            if launcher is not None:
                await launcher.stop()
        finally:
            with suppress(Exception):  # The node's own exception is what the caller gets.
                keep_finished(run)
        raise _with_notes(run)
    drained = next((task.error for task in run.tasks if isinstance(task.error, GraphDrained)), None)
    if drained is not None:
        keep_finished(run)
        raise drained
    if any(task.status == "interrupted" for task in run.tasks):
        run.interrupts = [q for task in run.tasks for q in pending(task, task.top.answers)]
        shown = keep_finished(run, pausing=True)
        if run.failures:
            raise _with_notes(run)
        run.values, run.status = shown, "paused"
        return True
    if commands := [command for task in run.tasks for command in (task.notes or {}).get("parent", ())]:
        keep_finished(run)
        upward = ParentCommand(commands[0])
        upward.args = tuple(commands)
        if run.caller is None:
            upward.add_note("A node returned Command(graph=Command.PARENT), but this graph has no parent.")
        raise upward
    return False


def after_rejection(run: Run, error: Exception) -> None:
    """The barrier refused the step. Whoever caused that runs again on resume; the others do not."""
    culprits = [task for task in run.tasks if task.status == "failed"]
    if not culprits:
        keys = _keys_named_by(error)
        culprits = [task for task in run.tasks if any(key in keys for key, _ in task.writes or ())]
        if len(run.tasks) == 1:
            culprits = run.tasks
        for task in culprits:
            task.reject(error)
    if culprits:
        error.add_note(_whereabouts(culprits[-1], "On the writes of"))
    with suppress(Exception):
        keep_finished(run)


def _keys_named_by(error: Exception) -> set[object]:
    details = getattr(error, "errors", None)  # Pydantic's ValidationError.
    return {detail["loc"][0] for detail in details() if detail["loc"]} if callable(details) else set()


def keep_finished(run: Run, *, pausing: bool = False) -> dict[str, object]:
    """Store the outcomes that are not stored yet, and the state with the finished ones reduced in."""
    recorder, first = run.recorder, run.tasks[0]
    if first.node.name == START and first.writes is None and not pausing:
        run.refused_input = True  # Nothing of this call is stored.
        return run.values
    if recorder is not None:
        recorder.release()
        for task in run.tasks:
            if not task.recorded and task.status in ("done", "failed"):
                recorder.save_task(task)
    try:
        shown = with_finished_work(run)
    except Exception:
        if recorder is not None:
            for task in run.tasks:
                if not task.recorded and task.status == "failed":
                    recorder.save_task(task)
        raise
    if recorder is not None and (pausing or shown is not run.values):
        try:
            recorder.save_view(shown)
        except StorageError:
            if pausing:
                raise
    return shown


def announce_pause(run: Run) -> None:
    for observer in run.observers:
        observer.paused(run, run.interrupts)
    if run.parent is not None:
        raise GraphInterrupt(tuple(run.interrupts))


def _with_notes(run: Run) -> BaseException:
    first, *others = run.failures
    error = first.error
    assert error is not None
    error.add_note(_whereabouts(first, "In"))
    others = [task for task in others if task.error is not error]
    if others:
        with suppress(AttributeError):
            error.other_errors = tuple(task.error for task in others)  # type: ignore[attr-defined]
        for task in others[:_NOTED_FAILURES]:
            error.add_note(f"Node {task.node.name!r} also failed in this step: {task.error!r}")
        if len(others) > _NOTED_FAILURES:
            error.add_note(f"{len(others) - _NOTED_FAILURES} more failures are in its other_errors.")
    return error


def _whereabouts(task: Task, opening: str) -> str:
    thread_id = task.run.config["configurable"].get("thread_id")
    thread = "" if thread_id is None else f", thread {str(thread_id)!r}"
    return f"{opening} node {task.node.name!r}, step {task.run.step}{thread}"
