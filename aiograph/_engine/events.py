"""The one source of events. Streams, the debug trace, progress and tracing all listen here."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aiograph._engine.run import Run
    from aiograph._engine.task import Task
    from aiograph.checkpoint._records import Checkpoint
    from aiograph.types import Interrupt


class Observer:
    """Hears a run and its subgraphs. Events come from whichever thread runs that part, and must not block."""

    __slots__ = ()

    def run_started(self, run: Run, input: Any) -> None:
        """A graph or subgraph begins, in its caller's context."""

    def run_resumed(self, run: Run) -> None:
        """It continues from a stored checkpoint, whose state is `run.values`."""

    def step_started(self, run: Run) -> None:
        """`run.tasks` are about to be launched. One that an earlier run settled is not started again."""

    def task_started(self, task: Task) -> None:
        """Called in the task's own context, so a context variable set here reaches the node."""

    def task_retried(self, task: Task, error: Exception) -> None:
        """Attempt number `task.attempt` failed, and another will follow."""

    def task_finished(self, task: Task) -> None:
        """Called in the task's own context. `task.status` is "pending" if it was cancelled."""

    def used(self, task: Task, usage: Mapping[str, int | float]) -> None:
        """The task reported token usage."""

    def step_finished(self, run: Run, finished: Sequence[Task], written: Collection[str]) -> None:
        """The barrier has passed: `run.values` is the new state, and `run.tasks` are due next."""

    def checkpointed(self, run: Run, checkpoint: Checkpoint) -> None:
        """`run` now stands at `checkpoint`. Only a run with a saver has any."""

    def paused(self, run: Run, interrupts: Sequence[Interrupt[Any]]) -> None:
        """It stops for questions or, with none, at a breakpoint."""

    def run_finished(self, run: Run, error: BaseException | None) -> None:
        """It has ended, paused or failed, and a root run's last commit is done."""


everywhere: list[Callable[[], Observer]] = []
"""Factories of observers that every root run gets, such as tracing once it is switched on."""
