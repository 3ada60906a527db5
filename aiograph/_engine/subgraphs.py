"""A compiled graph as a node."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from aiograph._core.schema import Schema
from aiograph._core.step import OWN_WRITES
from aiograph._core.updates import pairs_of
from aiograph._core.wiring import Action
from aiograph._engine.claims import subgraph_place
from aiograph._engine.options import DEFAULTS
from aiograph._engine.plan import Plan
from aiograph._engine.run import Task
from aiograph._engine.runner import execute, new_run
from aiograph._waits import blocks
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
        await execute(run, input)
        if not echo:  # Each write to a key that the parent reduces, and the final value of the other keys.
            writes = run.position.hidden.get(OWN_WRITES, ())
            return Command(update=[(k, v if k in parent.reducers else run.values[k]) for k, v in writes])
        output = run.output()
        if parent.is_root or not isinstance(output, dict):
            return output
        return {key: value for key, value in output.items() if key in parent.keys}

    return Action(invoke, is_async=True)
