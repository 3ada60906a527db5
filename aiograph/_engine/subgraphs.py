"""A compiled graph as a node."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from aiograph._core.handoffs import left_behind
from aiograph._core.schema import Schema
from aiograph._core.step import OWN_WRITES
from aiograph._core.updates import pairs_of
from aiograph._core.wiring import Action
from aiograph._engine.claims import subgraph_place
from aiograph._engine.options import DEFAULTS
from aiograph._engine.plan import Plan
from aiograph._engine.run import Run, Task
from aiograph._engine.runner import execute, new_run
from aiograph._waits import blocks
from aiograph.errors import ParentCommand
from aiograph.types import Command


def subgraph_action(plan: Plan, parent: Schema, *, echo: bool) -> Action:
    keyed = not plan.schema.is_root and isinstance(plan.output_keys, tuple)
    if not echo:
        plan = replace(plan, reports_to=parent)

    async def invoke(input: Any, task: Task) -> Any:
        if keyed and (pairs := pairs_of(input)) is not None:
            input = {key: value for key, value in pairs if key in plan.input_keys}
        run = new_run(plan, None, DEFAULTS, subgraph_place(plan, task, input, races=False))
        run.alone = task.alone and blocks()
        try:
            await execute(run, input)
        except ParentCommand as upward:
            complete_handoff(run, upward)
            raise
        if not echo:  # Each write to a key that the parent reduces, and the final value of the other keys.
            writes = run.position.hidden.get(OWN_WRITES, ())
            return Command(update=[(k, v if k in parent.reducers else run.values[k]) for k, v in writes])
        output = run.output()
        if parent.is_root or not isinstance(output, dict):
            return output
        return {key: value for key, value in output.items() if key in parent.keys}

    return Action(invoke, is_async=True)


def complete_handoff(run: Run, upward: ParentCommand) -> None:
    """`run` has ended with commands to its caller's graph. Add the tools' results that those lack."""
    if (caller := run.caller) is not None:
        parent, values = caller.run.plan, caller.position.values
        upward.args += (*left_behind(run.plan, run.position, parent, values, upward.args),)
