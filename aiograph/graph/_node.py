"""One node of a compiled graph, to be called by itself."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from aiograph._bridge import run_sync
from aiograph._context import current
from aiograph._engine.options import parse_options
from aiograph._engine.plan import Node, Plan
from aiograph._engine.run import Run
from aiograph._engine.task import Task
from aiograph._engine.updates import pairs_of


class CompiledNode:
    """A node as `graph.nodes` gives it. `aiograph.testing` also applies its writes and answers it."""

    def __init__(self, plan: Plan, node: Node) -> None:
        self._plan, self._node = plan, node

    @property
    def action(self) -> Any:
        """What was given to `add_node`."""
        return self._node.source

    async def ainvoke(
        self, input: Any, config: Mapping[str, Any] | None = None, *, context: Any = None
    ) -> Any:
        """What the node returns for `input`. The graph's saver and cache are not used."""
        return await self._call(input, config, context, alone=False)

    def invoke(self, input: Any, config: Mapping[str, Any] | None = None, *, context: Any = None) -> Any:
        """`ainvoke` for sync code."""
        return run_sync(self._call(input, config, context, alone=self._node.timeout is None))

    async def _call(self, input: Any, config: Any, context: Any, *, alone: bool) -> Any:
        plan = replace(self._plan, checkpointer=None, cache=None)
        run = Run(plan, config, parse_options(plan, {"context": context}))
        run.values, run.last_step = dict(pairs_of(input) or ()), run.recursion_limit
        task = Task(run, self._node, input)
        task.loop, task.alone = asyncio.get_running_loop(), alone
        token = current.set(task)
        try:
            result = await self._node.call(input, task)
            if task.calls is not None:
                await task.calls.join()
            return result
        except BaseException as error:
            if task.calls is not None:
                await task.calls.wind_up(error)
            raise
        finally:
            task.ended = True
            current.reset(token)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._node.name!r}>"
