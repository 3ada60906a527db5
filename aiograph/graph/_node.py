"""One node of a compiled graph, to be called by itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from aiograph._core.position import Position
from aiograph._core.updates import pairs_of
from aiograph._core.wiring import Node
from aiograph._engine.options import parse_options
from aiograph._engine.perform import perform_outside_step
from aiograph._engine.plan import Plan
from aiograph._engine.run import Run, Task
from aiograph._waits import blocks, run_blocking
from aiograph.errors import GraphInterrupt


class CompiledNode:
    """A node as `graph.nodes` gives it. `aiograph.testing` also applies its writes and answers it."""

    def __init__(self, plan: Plan, node: Node) -> None:
        self._plan, self._node = plan, node

    @property
    def action(self) -> Any:
        """What was given to `add_node`."""
        return self._node.body.source

    async def ainvoke(
        self, input: Any, config: Mapping[str, Any] | None = None, *, context: Any = None
    ) -> Any:
        """What the node returns for `input`. The graph's saver and cache are not used."""
        plan = replace(self._plan, checkpointer=None, cache=None)
        run = Run(plan, config, parse_options(plan, {"context": context}))
        run.position = Position(dict(pairs_of(input) or ()), 0).on_branch(run.shared.run_id)
        node = replace(self._node, gives_result=True, routers=())
        task = Task(run, run.position, node.due, node, input)
        task.alone = blocks()
        await perform_outside_step([task])
        if task.status != "done":
            raise task.error or GraphInterrupt(task.outcome.questions)
        return task.outcome.result

    def invoke(self, input: Any, config: Mapping[str, Any] | None = None, *, context: Any = None) -> Any:
        """`ainvoke` for sync code."""
        return run_blocking(self.ainvoke(input, config, context=context))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._node.name!r}>"
