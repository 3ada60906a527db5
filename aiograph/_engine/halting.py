"""Stopping gently, for a drain or a spent budget: nothing new starts, and what is running finishes."""

from __future__ import annotations

from aiograph._engine.run import Run, Task
from aiograph.constants import START
from aiograph.errors import BudgetExceededError, GraphDrained


def halt_of(run: Run, *, drains: bool = True) -> GraphDrained | BudgetExceededError | None:
    """Why `run` may start no more work, if so."""
    control, budgets = run.settings.control, run.settings.budgets
    # In a stored thread, a subgraph that stores nothing could not be resumed, so it finishes first.
    if (control is None and not budgets) or run.log is not run.shared.log:
        return None
    if drains and control is not None and control.drain_requested:
        return GraphDrained(control.drain_reason or "shutdown")
    for budget in budgets:
        if (key := budget.exceeded) is not None:
            return BudgetExceededError(key, budget.spent.get(key, 0), budget.amounts[key])
    return None


def halt_of_task(task: Task) -> GraphDrained | BudgetExceededError | None:
    """Why a task that has had to wait may not start now.

    Stopping a call makes its node run again. So a tool call is left to finish with its node, and a drain
    stops only the `@task`s that a limit holds back.
    """
    node = task.node
    if node.hidden or node.name == START:
        return None
    return halt_of(task.run, drains=task.owner is None or node.body.window is not None)


def halt_within(task: Task) -> GraphDrained | BudgetExceededError | None:
    """The halt of its run, if that has stopped one of its calls or subgraphs.

    Whatever its code returns or raises after that rests on work that was not done, so it counts for nothing.
    """
    return halt_of(task.run) if task.attempt.starved else None


async def stop_together(caller: Task, halted: Run | None = None) -> None:
    """A halt has stopped a call of `caller`, or its subgraph `halted`. Wait for its other subgraphs."""
    if caller.calls is not None and halt_of(caller.run) is not None:
        await caller.calls.let_subgraphs_stop(halted)
