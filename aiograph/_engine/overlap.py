"""Running tasks before their step, for `compile(overlap=True)`. `_core/forecast.py` says which may.

An early task is an ordinary `Task` with a position of its own. When its step comes, the run adopts it as far
as it has got, with its writes, its question or its failure. Until then it is stored beside the current
checkpoint, and each new checkpoint takes that along.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import replace
from functools import cache

from aiograph._core.copies import afresh
from aiograph._core.forecast import Ahead, forecast, values_for
from aiograph._core.position import NOT_STARTED, Outcome, Position
from aiograph._core.schema import Values
from aiograph._core.wiring import Due, Node
from aiograph._engine.discovery import plans_in
from aiograph._engine.launcher import Launcher
from aiograph._engine.perform import perform
from aiograph._engine.run import Run, Task
from aiograph._ids import early_key, split_early_key
from aiograph._waits import Loop
from aiograph.errors import HALTS, StorageError

_SMALL = 200
_SECONDS_A_TASK = 2e-5
"""A forecast of more than `_SMALL` tasks is made only now and then, or a wide step would cost its square."""


class Overlap:
    """Launches the steps of one run in a `Launcher`'s place, and with them all that can start early."""

    def __init__(self, run: Run, loop: Loop) -> None:
        self._run, self._loop = run, loop
        self._launcher = Launcher(loop, self._perform, run.settings.max_concurrency, self._ended)
        self._context: Context | None = None
        self._live: set[Task] = set()
        self._open: set[Task] = set()
        """The live tasks of the current step."""
        self._settled: asyncio.Future[None] | None = None
        self._early: dict[int, dict[str, Task]] = {}
        self._records: dict[int, dict[str, Outcome]] = {}
        """By step and key, what is stored of tasks and their calls."""
        self._postponed: set[Task] = set()
        self._news: list[Task] = []
        """The tasks that have finished since the last forecast, which the next ones have waited for."""
        self._is_looking = False
        self._size = 0
        self._stores_subgraphs = cache(_stores_subgraphs)
        self.troubled: tuple[Task, ...] = ()

    # What the runner calls.

    def take_up(self) -> None:
        """Keep the early work of a resumed thread, unless what it rested on has since been undone."""
        run = self._run
        position, stored = run.position, dict[int, dict[str, Outcome]]()
        for name, outcome in position.outcomes.items():
            if (parts := split_early_key(name)) is not None and outcome != NOT_STARTED:
                branch, _, step = parts[1].rpartition(".")
                if branch == position.branch and int(step) > position.step:
                    stored.setdefault(int(step), {})[parts[0]] = outcome
        if not stored or run.recorder is None:
            return
        self._records = {**stored}
        plan = replace(run.plan, pause_before=frozenset(), pause_after=frozenset())
        steps = forecast(plan, position, self._outcomes(), max(stored))
        sound = {(ahead.position.step, due.key) for ahead in steps for due in ahead.ready}
        void = {}
        for number, outcomes in stored.items():
            for key in [key for key in outcomes if (number, key.partition("|")[0]) not in sound]:
                void[early_key(key, f"{position.branch}.{number}")] = NOT_STARTED
                del outcomes[key]
        run.recorder.save_outcomes(void)

    def launch(self, tasks: Sequence[Task]) -> asyncio.Future[None]:
        """Go on with a step, of which some tasks may have begun or ended. See `Launcher.launch`."""
        self._context = self._context or copy_context()
        self._settled = settled = self._loop.create_future()
        self._open = {task for task in tasks if task.status == "pending" and not task.ended}
        self.troubled = tuple(task for task in tasks if _is_troubled(task))
        if not self._has_failed():
            for task in [task for task in tasks if task in self._open and task not in self._live]:
                self._start(task)
            self._look_ahead()
        self._settle()
        return settled

    def adopt(self, position: Position) -> tuple[Position, list[Task], Mapping[str, Outcome]]:
        """The next position, its tasks, and what its checkpoint takes along. Nothing changes here."""
        own = {**self._records.get(position.step, {})}
        early, position = self._early.get(position.step, {}), position._replace(outcomes=_Lent(own))
        tasks = [early.get(task.due.key, task) for task in self._run.tasks_for(position)]
        return position, tasks, {**own, **self._records_after(position)}

    async def stop(self) -> None:
        await self._launcher.stop()

    # What a task calls, from any thread.

    def records_of(self, task: Task) -> Mapping[str, Outcome]:
        """What to store for a task, by key. An early question is not stored: nobody has been asked yet."""
        position, outcome = task.position, task.outcome
        if not self._postponed.isdisjoint(task.enclosing()):
            return {}
        if task.is_early and outcome.status == "interrupted":
            outcome = outcome._replace(status="pending", questions=(), asked_at={})
        outcome = _own_result(outcome)
        self._records.setdefault(position.step, {})[task.due.key] = outcome
        return {early_key(task.due.key, position.origin) if task.is_early else task.due.key: outcome}

    def postpone(self, task: Task) -> None:
        """Its code must not go on before its step has come. It starts again then."""
        for each in task.enclosing():
            each.stopping = True
            if each.owner is None:
                self._postponed.add(each)
                return

    # Its own work.

    async def _perform(self, task: Task, launcher: Launcher) -> None:
        if task.is_early and task.run.settings.durability == "sync" and (log := task.run.log) is not None:
            try:
                await log.flush()  # It acts on the results of others.
            except StorageError:
                self.postpone(task)  # The run is about to raise that.
                return launcher.settle(task)
        await perform(task, launcher)

    def _start(self, task: Task) -> None:
        assert self._context is not None
        if self._run.recorder is not None and self._news:
            task.outcome = task.outcome.noting("waited_for", _cause(task, self._news))
        self._live.add(task)
        self._launcher.admit(task, self._context)

    def _ended(self, task: Task) -> None:
        self._live.discard(task)
        if task in self._postponed:
            self._start_again(task)
        elif task.status == "done":
            if task.node is not self._run.plan.entry:
                self._news.append(task)
        elif (
            task in self._open
            and _is_troubled(task)
            and not (self.troubled and isinstance(task.error, HALTS))
        ):
            self.troubled += (task,)
        self._open.discard(task)
        if self._open and not self._is_looking:
            self._is_looking = True
            if self._size > _SMALL:
                self._loop.call_later(self._size * _SECONDS_A_TASK, self._look_again)
            else:
                self._loop.call_soon(self._look_again)
        self._settle()

    def _start_again(self, task: Task) -> None:
        """Put a new task in the place of a postponed one. It keeps the calls that had finished."""
        run, step, key = self._run, task.position.step, task.due.key
        position = task.position._replace(outcomes=_Lent(self._records.setdefault(step, {})))
        again = Task(run, position, task.due, task.node, task.input)
        again.resume(position.outcome_of(task.due))
        if task.is_early:
            self._early[step][key] = again
            return
        run.tasks = [again if each is task else each for each in run.tasks]
        if task in self._open and not self._launcher.halted:
            self._open.add(again)
            self._start(again)

    def _has_failed(self) -> bool:
        return bool(self.troubled) and any(task.status == "failed" for task in self.troubled)

    def _settle(self) -> None:
        """A failure ends the step at once. A step that pauses or halts lets the early tasks finish first."""
        if (settled := self._settled) is None or settled.done():
            return
        if self._has_failed() or not (self._open or (self._live and self._stops_gently())):
            settled.set_result(None)

    def _stops_gently(self) -> bool:
        return bool(self.troubled) or any(task.status != "done" for task in self._run.tasks)

    def _outcomes(self) -> _Outcomes:
        return _Outcomes(self._run, self._early, self._records)

    def _look_again(self) -> None:
        self._is_looking = False
        if self._open and not self._launcher.halted:
            self._look_ahead()

    def _look_ahead(self) -> None:
        """Start what can start, unless an earlier step is known to stop."""
        run = self._run
        self._size = len(run.tasks)
        self._tidy()
        if not any(map(_stops_the_run, run.tasks)) and self._open:
            for ahead in forecast(run.plan, run.position, self._outcomes(), run.last_step):
                self._size += len(ahead.position.due)
                if not self._start_ready(ahead):
                    break
        if self._open:  # Or else the next step begins at once, and has waited for the same.
            self._news = []

    def _tidy(self) -> None:
        """Forget the steps that have passed, and store a call that ended on another thread at a barrier."""
        run = self._run
        for by_step in (self._early, self._records):
            for step in [step for step in [*by_step] if step < run.position.step]:
                del by_step[step]
        if run.recorder is not None:
            calls = {k: o for k, o in [*self._records.get(run.position.step, {}).items()] if "|" in k}
            with suppress(StorageError):
                run.recorder.save_outcomes({**calls, **self._records_after(run.position)})

    def _records_after(self, position: Position) -> dict[str, Outcome]:
        return {
            early_key(key, f"{position.branch}.{step}"): outcome
            for step, outcomes in [*self._records.items()]
            if step > position.step
            for key, outcome in [*outcomes.items()]
        }

    def _start_ready(self, ahead: Ahead) -> bool:
        """False if the run will not get past this step."""
        run, step = self._run, ahead.position.step
        early, records = self._early.setdefault(step, {}), self._records.get(step, {})
        if any(map(_stops_the_run, early.values())):
            return False
        values: dict[frozenset[str], Values] = {}
        for due in ahead.ready:
            outcome, access = records.get(due.key, NOT_STARTED), due.node.access
            if due.key in early or outcome.status == "done" or access is None or self._must_wait(due):
                continue
            try:
                if access.reads not in values:
                    values[access.reads] = values_for(run.plan.schema, access, ahead)
                position = ahead.position._replace(values=values[access.reads], outcomes=_Lent(records))
                input = due.send.arg if due.send else due.node.read(position.values, run.last_step - step)
            except Exception:  # A reducer or the schema refuses these values. The barrier will report it.
                return False
            task = early[due.key] = Task(run, position, due, due.node, input)
            task.resume(outcome)
            if run.recorder is not None:
                task.outcome = task.outcome.noting("early", True)
            self._start(task)
        return True

    def _must_wait(self, due: Due) -> bool:
        """A stored subgraph names the checkpoint that it runs under, and that does not exist yet."""
        return self._run.log is not None and self._stores_subgraphs(due.node)


class _Outcomes:
    """How far each task has got, by its step and its key."""

    def __init__(
        self, run: Run, early: Mapping[int, Mapping[str, Task]], records: Mapping[int, Mapping[str, Outcome]]
    ) -> None:
        self._tasks = {**early, run.position.step: {task.due.key: task for task in run.tasks}}
        self._records = records

    def __call__(self, step: int, key: str) -> Outcome:
        task = self._tasks.get(step, {}).get(key)
        return self._records.get(step, {}).get(key, NOT_STARTED) if task is None else task.outcome


class _Lent(Mapping[str, Outcome]):
    """Records as tasks get them. They are stored again later, so none may change a result in place."""

    def __init__(self, records: Mapping[str, Outcome]) -> None:
        self._records = records

    def __getitem__(self, key: str) -> Outcome:
        return _own_result(self._records[key])

    def __iter__(self) -> Iterator[str]:
        return iter([*self._records])

    def __len__(self) -> int:
        return len(self._records)


def _own_result(outcome: Outcome) -> Outcome:
    return outcome if outcome.result is None else outcome._replace(result=afresh(outcome.result))


def _stores_subgraphs(node: Node) -> bool:
    return any(plan.checkpointer is not False for plan in plans_in(node.body.source))


def _is_troubled(task: Task) -> bool:
    return task.error is not None and not isinstance(task.error, asyncio.CancelledError)


def _stops_the_run(task: Task) -> bool:
    return task.status == "interrupted" or _is_troubled(task)


def _cause(task: Task, news: Sequence[Task]) -> dict[str, object]:
    """The last task that `task` had to wait for, with the keys for which it did."""
    access = task.node.access
    earlier = [each for each in news[-_SMALL:] if each.position.step < task.position.step] or news
    for each in reversed(earlier) if access is not None else ():
        writes = each.node.access.writes if each.node.access is not None else None
        if access is not None and (keys := access.reads if writes is None else access.reads & writes):
            return {"task": each.due.key, "step": each.position.step, "keys": sorted(keys)}
    return {"task": earlier[-1].due.key, "step": earlier[-1].position.step, "keys": []}
