"""What a compiled graph does for all of its threads at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from aiograph._engine.adopting import adopt, each_thread
from aiograph._engine.options import merge_configs
from aiograph._engine.plan import HasPlan
from aiograph._waits import run_blocking
from aiograph.types import ThreadProblem


class Upkeep(HasPlan):
    async def acheck_threads(self, *, every_graph: bool = False) -> list[ThreadProblem]:
        """Why this graph could not continue stored threads, for those that it could not. It changes nothing.

        Args:
            every_graph: Look at all threads, and not only at those last run under this graph's `name`.

        Returns:
            A `ThreadProblem` for each problem, such as a node that is gone.

        Example:
            for problem in await graph.acheck_threads():
                print(problem.thread_id, problem.message)
        """
        from aiograph._engine.redeploy import check_threads

        return await check_threads(self._plan, every_graph=every_graph)

    def check_threads(self, *, every_graph: bool = False) -> list[ThreadProblem]:
        """Why this graph could not continue stored threads, for those that it could not. It changes nothing.

        Args:
            every_graph: Look at all threads, and not only at those last run under this graph's `name`.

        Returns:
            A `ThreadProblem` for each problem, such as a node that is gone.

        Example:
            for problem in graph.check_threads():
                print(problem.thread_id, problem.message)
        """
        return run_blocking(self.acheck_threads(every_graph=every_graph))

    async def aresume_orphans(
        self,
        config: Mapping[str, Any] | None = None,
        *,
        context: Any = None,
        context_for: Callable[[str], Any] | None = None,
        max_concurrency: int = 100,
    ) -> dict[str, Any]:
        """Continue the threads of this graph's `name` whose process died.

        Any number of processes may call this at once: each thread is continued by one. No pause is passed.

        Args:
            config: The config for each run. It needs no `thread_id`.
            context: The context for each run, since that is never stored.
            context_for: A function from a thread's id to its context, in place of `context`.
            max_concurrency: How many threads run at once. The default is 100.

        Returns:
            For each thread that was continued here, its state, or the error that its run raised.

        Example:
            results = await graph.aresume_orphans()
        """
        plan = self._plan
        merge_configs({"max_concurrency": max_concurrency})
        saver = plan.saver_for("resume_orphans")
        orphans = [t.thread_id for t in await saver.alist_threads(status="orphaned", graph=plan.name)]

        async def resume(thread_id: str) -> Any:
            own = context if context_for is None else context_for(thread_id)
            return await adopt(plan, thread_id, config, {"context": own})

        return await each_thread(orphans, resume, max_concurrency)

    def resume_orphans(
        self,
        config: Mapping[str, Any] | None = None,
        *,
        context: Any = None,
        context_for: Callable[[str], Any] | None = None,
        max_concurrency: int = 100,
    ) -> dict[str, Any]:
        """Continue the threads of this graph's `name` whose process died.

        Any number of processes may call this at once: each thread is continued by one. No pause is passed.

        Args:
            config: The config for each run. It needs no `thread_id`.
            context: The context for each run, since that is never stored.
            context_for: A function from a thread's id to its context, in place of `context`.
            max_concurrency: How many threads run at once. The default is 100.

        Returns:
            For each thread that was continued here, its state, or the error that its run raised.

        Example:
            results = graph.resume_orphans()
        """
        return run_blocking(
            self.aresume_orphans(
                config, context=context, context_for=context_for, max_concurrency=max_concurrency
            )
        )
