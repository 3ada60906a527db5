"""The one runner: it opens a run, launches each step, and passes the barrier or stops before it.

However a run ends, its tasks have ended, finished work is stored, and the claim is released.
"""

from __future__ import annotations

import asyncio
import reprlib
import sys
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NoReturn

from aiograph._core.handoffs import left_behind
from aiograph._core.position import EMPTY, Finished, is_breakpoint
from aiograph._core.schema import Values
from aiograph._core.step import Reduced, Rejected, advance, reduce, with_finished_work, writers_of
from aiograph._engine import claims, opening, tracebacks, waiting
from aiograph._engine.calls import Calls
from aiograph._engine.discovery import uses_langchain
from aiograph._engine.fingerprints import rough_fingerprint
from aiograph._engine.halting import halt_of
from aiograph._engine.launcher import Launcher
from aiograph._engine.options import Options
from aiograph._engine.overlap import Overlap
from aiograph._engine.perform import copy_for, perform, perform_here, save
from aiograph._engine.plan import HasPlan, Plan
from aiograph._engine.recorder import are_stored_alike
from aiograph._engine.run import Place, Run, Stop, Task
from aiograph._marks import add_note
from aiograph._waits import Signal, running_loop
from aiograph.constants import START
from aiograph.errors import (
    HALTS,
    GraphInterrupt,
    GraphRecursionError,
    ParentCommand,
    StorageError,
)

_DIRECT_STEPS = 64
"""Inline nodes skip the event loop, but every so many steps one does not, so that other work gets a turn."""
_NOTED_FAILURES = 10
_FINISHED = attrgetter("due", "outcome")


def new_run(plan: Plan, config: Any, options: Options, place: Place) -> Run:
    """A run with the displays that its call asks for."""
    run = Run(plan, config, options, place)
    if options.print_mode or options.debug or plan.debug:
        from aiograph._engine.printing import attach_printing

        attach_printing(run)
    if options.progress:
        from aiograph._engine.progress import RunBoard

        run.observers += (RunBoard(run),)
    return run


async def execute(run: Run, input: Any) -> None:
    """Run to the end or to a pause. A subgraph pauses by raising `GraphInterrupt`."""
    langchain = racing = None
    if (
        "langchain_core.runnables.config" in sys.modules
        or ("langchain_core.callbacks.base" in sys.modules and run.given.get("callbacks"))
        or (run.stream is not None and "messages" in run.stream.modes and uses_langchain(run.plan))
    ):
        from aiograph._langchain.context import Attachment

        langchain = Attachment(run)
    if (parent := run.parent) is not None and run.stream is parent.run.stream and parent.races:
        (racing := Calls.of(parent)).subgraph_began(run)
    launcher: Launcher | Overlap
    if run.plan.overlap:
        launcher = run.early = Overlap(run, running_loop())
    else:
        launcher = Launcher(running_loop(), perform, run.settings.max_concurrency)
    error = None
    has_worked = False
    try:
        if run.tracer is not None:
            await run.tracer.start(input)
        for observer in run.observers:
            observer.run_started(run, input)
        if run.log is None and (parent is not None or not run.plan.checkpointer):
            opening.open_unstored(run, input)
        elif (
            parent is None
            and opening.may_presume(run, input)
            and await _begin_presuming(run, input, launcher)
        ):
            has_worked = True
        else:
            await opening.open_stored(run, input)
            if isinstance(launcher, Overlap):
                launcher.take_up()
        may_stop = run.settings.control or run.settings.budgets or run.place.caller
        stream, log, timeout = run.stream, run.shared.log, run.plan.step_timeout
        while run.stop is None:
            if may_stop or run.position.step > run.last_step:
                _check_may_go_on(run)
            if stream is not None and stream.must_wait(run):
                await stream.channel
                _check_may_go_on(run)
            for observer in run.observers:
                observer.step_started(run)
            tasks = run.tasks
            if run.position.outcomes and run.early is None:
                tasks = [task for task in tasks if task.status == "pending"]
            has_worked = True
            try:
                if not tasks:
                    pass
                elif timeout is not None:
                    await _in_time(launcher.launch(tasks), run)
                elif (run.alone or not tasks[0].node.body.is_bare) and _runs_here(run, tasks):
                    assert isinstance(launcher, Launcher)
                    await perform_here(tasks[0], launcher)
                else:
                    await launcher.launch(tasks)
            except GeneratorExit:  # Its loop is gone, so nothing can be awaited.
                raise
            except BaseException:
                await _after_cancel(run, launcher)
                raise
            if (finished := _finished(run.tasks)) is None:
                await _stop_short(run, launcher)
                continue
            if log is not None and (len(finished) > 1 or run.plan.schema.with_own_reducer):
                await _encode_ahead(run, launcher, finished)
            commit = _pass_barrier(run, finished)
            if log is not None and run.stop is None and (commit or log.behind):
                await (log.flush() if commit else log.catch_up())
        if run.stop.status == "paused":
            for observer in run.observers:
                observer.paused(run, run.stop.interrupts)
            if parent is not None:
                parent.attempt.pauses = True
                raise GraphInterrupt(tuple(run.stop.interrupts))
        elif run.position.step > run.last_step:
            raise _out_of_steps(run)
        elif parent is not None and run.loaded_origin is not None:
            opening.hand_back(run, parent)
    except BaseException as raised:
        error = raised
        if run.caller is not None and isinstance(raised, HALTS):
            run.caller.attempt.starved = True
        if run.stop is None and not isinstance(raised, GeneratorExit):
            await _end_between_steps(run, launcher, has_worked=has_worked)
        raise
    finally:
        try:
            if run.shared.log is not None:
                await claims.release(run, error, has_worked=has_worked)
        except BaseException as raised:
            error = raised
            raise
        finally:
            if racing is not None:
                racing.subgraph_ended(run)
            for observer in run.observers:
                observer.run_finished(run, error)
            run.tasks, run.early = (), None  # They refer to the run, and would keep its state alive.
            if langchain is not None:
                langchain.detach()
                tracer, run.tracer = run.tracer, None
                if tracer is not None and not isinstance(error, GeneratorExit):
                    await tracer.finish(error)


async def _begin_presuming(run: Run, input: Any, launcher: Launcher | Overlap) -> bool:
    """Take the input on the state that this process remembers. One commit stores that and claims the thread.

    False if the thread has changed, or the input fails on that state. Then nothing has happened.
    """
    if not isinstance(launcher, Launcher) or (log := claims.presume(run)) is None:
        return False
    observers, run.observers = run.observers, ()
    try:
        await opening.open_presumed(run, log, input)
        (first,) = tasks = run.tasks
        await perform_here(first, launcher)
        if (finished := _finished(tasks)) is not None:
            first.reduced = reduce(run.plan.schema, run.values, finished, copy_for(first))
            _pass_barrier(run, finished)
            await log.flush()
    except Exception:
        if not log.is_presumed:
            raise
    finally:
        run.observers = observers
    if log.is_presumed:
        run.start_over()
        return False
    assert first.reduced is not None
    _tell_of_barrier(run, tasks, first.reduced[1])
    return True


def _check_may_go_on(run: Run) -> None:
    if run.position.step > run.last_step:
        raise _out_of_steps(run)
    # Under overlap some tasks may be running already, so each of the others stops by itself.
    if run.early is None and (halt := halt_of(run)) is not None and run.tasks[0].node.name != START:
        raise halt
    parent = run.parent
    if (parent is not None and parent.abandoned) or (run.stream is not None and run.stream.stops(run)):
        raise asyncio.CancelledError


async def _in_time(step: asyncio.Future[None], run: Run) -> None:
    ended, seconds = Signal(), run.plan.step_timeout
    step.add_done_callback(lambda _: ended.set())
    if not await ended.wait(seconds):
        raise TimeoutError(f"Step {run.position.step} took longer than the step_timeout of {seconds} s.")


def _runs_here(run: Run, tasks: Sequence[Task]) -> bool:
    """Whether a step needs no task of the loop, because its one node is sync and will not hop to a thread."""
    if len(tasks) > 1 or run.early is not None:
        return False
    task = tasks[0]
    node, body = task.node, task.node.body
    task.alone = run.alone
    if body.action.is_async or body.has_policies or (run.tracer is not None and node.name != START):
        return False
    for router in node.routers:
        if router.action.is_async or not (run.alone or router.action.inline):
            return False
    return run.alone or (body.action.inline and (run.position.step + 1) % _DIRECT_STEPS != 0)


def _finished(tasks: Sequence[Task]) -> Finished | None:
    """Each with its outcome, if all can pass the barrier."""
    finished = []
    for task in tasks:
        if (outcome := task.outcome).status != "done" or "parent" in outcome.notes:
            return None
        finished.append((task.due, outcome))
    return finished


async def _encode_ahead(run: Run, launcher: Launcher | Overlap, finished: Finished) -> None:
    """Reducers can make a large value that no task wrote. Encode it while the loop goes on."""
    if (recorder := run.recorder) is None or run.early is not None:
        return
    values, written = _reduce_once(run, finished)
    if large := recorder.large_of(
        [(key, values[key]) for key in written if key in run.plan.schema.reducers and key in values]
    ):
        try:
            await recorder.log.encode_ahead(large)
        except asyncio.CancelledError:
            await _after_cancel(run, launcher)
            raise


def _reduce_once(run: Run, finished: Finished) -> Reduced:
    """The step's writes, reduced into the state. The program's reducers may not be safe to call twice."""
    first, schema = run.tasks[0], run.plan.schema
    try:
        first.reduced = first.reduced or reduce(
            schema, run.position.values, finished, copy_for(first) if schema.reducers else None
        )
    except Exception as raised:
        error = _reject(run, raised)
    else:
        return first.reduced
    _fail_barrier(run, error)


def _pass_barrier(run: Run, finished: Finished) -> bool:
    """Reduce the step's writes, move to the next position and store it. True if that must be committed."""
    plan, before, tasks, recorder = run.plan, run.position, run.tasks, run.recorder
    first, waits = tasks[0], False
    values, written = first.reduced or _reduce_once(run, finished)
    try:
        position = advance(plan, before, finished, values)
        if run.early is None:
            following, begun = run.tasks_for(position), EMPTY
        else:
            position, following, begun = run.early.adopt(position)
        stop = None
        if (plan.pause_after or plan.pause_before) and is_breakpoint(
            plan, [t.node.name for t in tasks], position
        ):
            stop = Stop("paused", values)
        elif not following:
            stop = Stop("done", values)
        if recorder is not None:
            waits = stop is None and claims.commits_step(run, first)
            wake = run.place.number is not None or not (waits or stop)  # Else a commit follows at once.
            recorder.save_step(position, None if stop else written, finished, begun, wake=wake)
    except Exception as raised:
        error = _reject(run, raised)
    else:
        run.position, run.tasks, run.stop = position, following, stop
        if run.call_outcomes:
            for key in [key for key in [*run.call_outcomes] if key[0] < position.step]:
                del run.call_outcomes[key]
        if run.observers:
            _tell_of_barrier(run, tasks, written)
        return waits
    _fail_barrier(run, error)


def _fail_barrier(run: Run, error: Exception) -> NoReturn:
    """Keep the work of the tasks that were not rejected, and raise `error`."""
    with suppress(Exception):
        _keep_finished(run)
    raise error


def _tell_of_barrier(run: Run, finished: Sequence[Task], written: Collection[str]) -> None:
    for observer in run.observers:
        observer.step_finished(run, finished, written)
        if run.recorder is not None and run.recorder.checkpoint is not None:
            observer.checkpointed(run, run.recorder.checkpoint)


def _reject(run: Run, raised: Exception) -> Exception:
    """The step's writes cannot be applied or stored. Whoever caused that runs again on resume."""
    if isinstance(raised, Rejected):
        error, keys = raised.error, {*raised.keys}
    else:
        details = getattr(error := raised, "errors", None)  # Pydantic's ValidationError names its fields.
        fields = {detail["loc"][0] for detail in details() if detail["loc"]} if callable(details) else set()
        finished = [*map(_FINISHED, run.tasks)]
        keys = {due.key for due in (run.position.due if len(finished) == 1 else writers_of(finished, fields))}
    culprits = [task for task in run.tasks if task.due.key in keys]
    for task in culprits:
        task.outcome, task.error = tracebacks.noted(task, task.outcome.rejected(error), error), error
    if culprits:
        _note_whereabouts(error, culprits[-1], "On the writes of")
    return error


async def _end_between_steps(run: Run, launcher: Launcher | Overlap, *, has_worked: bool) -> None:
    """A run can end before a step that has finished tasks, which began early or were left by a crash."""
    overlaps, log = isinstance(launcher, Overlap), run.shared.log
    try:
        if overlaps:
            await launcher.stop()
    finally:
        early = overlaps and any(task.ended for task in run.tasks)
        only_opened = not has_worked and run.recorder is not None and log is not None and log.has_stored
        if early or (only_opened and run.position.finished()):
            with suppress(Exception):  # The caller gets what ended the run.
                _keep_finished(run)


async def _after_cancel(run: Run, launcher: Launcher | Overlap) -> None:
    """Stop the step's tasks and keep what finished. If all did, the step counts."""
    try:
        await launcher.stop()
    finally:
        with suppress(Exception):  # The cancellation is what the caller gets.
            if (finished := _finished(run.tasks)) is not None:
                _pass_barrier(run, finished)
            else:
                _keep_finished(run)


async def _stop_short(run: Run, launcher: Launcher | Overlap) -> None:
    """A step cannot pass the barrier. Pause the run, or raise its failure, its drain or its commands."""
    if launcher.troubled:
        try:
            await launcher.stop()
        finally:
            with suppress(Exception):  # The node's own exception is what the caller gets.
                _keep_finished(run)
        raise _with_notes(launcher.troubled)
    pauses = any(task.status == "interrupted" for task in run.tasks)
    shown = _keep_finished(run, pausing=pauses)
    if failed := [task for task in run.tasks if task.status == "failed"]:  # Their outcomes were unstorable.
        raise _with_notes(failed)
    if pauses:
        asked = [question for task in run.tasks for question in task.unanswered]
        if run.parent is not None or not await waiting.go_on(run, asked):
            run.stop = Stop("paused", shown, asked)
        return
    commands = [command for task in run.tasks for command in task.outcome.notes.get("parent", ())]
    upward = ParentCommand(commands[0])
    if (caller := run.caller) is None:
        upward.add_note("A node returned Command(graph=Command.PARENT), but this graph has no parent.")
    else:
        commands += left_behind(run.plan, run.position, caller.run.plan, caller.position.values, commands)
    upward.args = tuple(commands)
    raise upward


def _keep_finished(run: Run, *, pausing: bool = False) -> Values:
    """Store how far the step's tasks got. Return the state that a resume will see, with their writes."""
    recorder, schema = run.recorder, run.plan.schema
    if recorder is not None and recorder.holds_input and run.tasks[0].outcome.writes is None and not pausing:
        return run.values  # The input was refused, and nothing of this call is stored.
    first_error = None
    while True:
        if recorder is not None:
            for task in run.tasks:
                if task.status != "pending":
                    save(task)
        run.position = position = run.position.with_outcomes({t.due.key: t.outcome for t in run.tasks})
        has_writes = any(outcome.writes for _, outcome in position.finished())
        if recorder is not None and (pausing or has_writes):
            position = position._replace(values=recorder.as_recorded(position))
            if pausing and first_error is None and (recorder.has_finished_work or _called_a_graph(run)):
                _warn_of_lost_changes(run, position.values)
        try:
            shown = with_finished_work(schema, position)
            break
        except Rejected as rejected:
            error = _reject(run, rejected)
            first_error = first_error or error
    if recorder is not None:
        try:
            recorder.save_view(position, shown if has_writes else None)
        except StorageError:
            if pausing:
                raise
    if first_error is not None:
        raise first_error
    return shown


def _called_a_graph(run: Run) -> bool:
    """A subgraph that is itself a node does not count, since it returns its state with any changes."""
    return any(
        "subgraph" in task.outcome.notes and not isinstance(task.node.body.source, HasPlan)
        for task in run.tasks
    )


def _warn_of_lost_changes(run: Run, recorded: Values) -> None:
    """Nothing shows which of a step's tasks changed a value in place, so no such change is kept."""
    written = {key for _, outcome in run.position.finished() for key, _ in outcome.writes or ()}
    replaced = written - run.plan.schema.reducers.keys()
    for key, value in run.position.values.items():
        with suppress(Exception):  # Arrays compare item by item.
            if key not in recorded or key in replaced or value == recorded[key]:
                continue
        if are_stored_alike(value, recorded[key]):
            continue
        if rough_fingerprint(value) != rough_fingerprint(recorded[key]):
            warnings.warn(
                f"The state's {key!r} was changed in place in a step that paused, and the change is dropped. "
                "A node, a task or a tool that had finished does not make it again. Return the new value.",
                RuntimeWarning,
                stacklevel=1,
            )


def _with_notes(tasks: Sequence[Task]) -> BaseException:
    """The first failure, with the others noted on it. A halt counts only if nothing else went wrong."""
    failed = [task for task in tasks if not isinstance(task.error, HALTS)]
    first, *others = sorted(failed, key=lambda task: task.status != "failed") or tasks[:1]
    error = first.error
    assert error is not None
    if failed:
        _note_whereabouts(error, first, "In")
    if others := [task for task in others if task.error is not error]:
        vars(error)["other_errors"] = tuple(task.error for task in others)
        for task in others[:_NOTED_FAILURES]:
            which = f" (Send {task.due.number})" if task.is_sent else ""
            add_note(error, f"Node {task.node.name!r}{which} also failed in this step: {task.error!r}")
        if len(others) > _NOTED_FAILURES:
            add_note(error, f"{len(others) - _NOTED_FAILURES} more failures are in its other_errors.")
    return error


def _note_whereabouts(error: BaseException, task: Task, opening: str) -> None:
    thread_id = task.run.config["configurable"].get("thread_id")
    thread = "" if thread_id is None else f", thread {str(thread_id)!r}"
    add_note(error, f"{opening} node {task.node.name!r}, step {task.position.step}{thread}")
    if task.is_sent:
        brief = reprlib.Repr()
        brief.maxlevel, brief.maxstring, brief.maxother = 2, 80, 80
        add_note(error, f"In Send {task.due.number} of that step, whose arg is {brief.repr(task.input)}")


def _out_of_steps(run: Run) -> GraphRecursionError:
    due = ", ".join(dict.fromkeys(repr(task.node.name) for task in run.tasks))
    return GraphRecursionError(
        f"Recursion limit of {run.settings.recursion_limit} reached"
        + (f" with {due} still due. Check that a router leads to END, or" if due else ". To allow this run,")
        + " raise the limit with config={'recursion_limit': ...}."
    )
