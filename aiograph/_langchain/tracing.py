"""The tree that LangChain's callbacks see: a run for the graph, and under it one for each node."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.callbacks.manager import ahandle_event
from langchain_core.runnables.config import get_async_callback_manager_for_config

from aiograph._engine.events import Observer
from aiograph._engine.plan import Node
from aiograph._engine.run import Run
from aiograph._engine.task import Task
from aiograph.callbacks import GraphCallbackHandler, GraphInterruptEvent, GraphResumeEvent
from aiograph.constants import START
from aiograph.errors import ParentCommand
from aiograph.types import Interrupt, TracePolicy

_log = logging.getLogger("aiograph")


class Trace(Observer):
    """The callbacks of one graph's run.

    Callbacks may be async and an observer cannot wait, so each task gets a stand-in for its node that
    awaits them around the real call. The real node is back before the barrier looks at it.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._span: Any = None
        self._real: dict[Task, Node] = {}
        self._news: list[tuple[str, Any]] = []
        self._pause = "interrupt_before"

    async def start(self, input: Any) -> None:
        run = self._run
        config: Any = run.config
        run_id = run.given.get("run_id")
        self._span = await get_async_callback_manager_for_config(config).on_chain_start(
            None,
            input,
            name=run.given.get("run_name") or run.plan.name,
            run_id=_as_uuid(run_id),
        )
        config["callbacks"] = self._span.get_child()
        run.observers += (self,)

    async def finish(self, error: BaseException | None) -> None:
        run = self._run
        if self._span is None:
            return
        await self._tell()
        if error is not None and not isinstance(error, ParentCommand):
            await self._span.on_chain_error(error)
            return
        stream = run.stream
        if stream is not None and stream.run is run and any(map(_taps, self._span.handlers)):
            stream.let_go()  # `astream_events` reports the last chunks, and they come before the end.
            await stream.channel
        await self._span.on_chain_end(run.output())

    def run_resumed(self, run: Run) -> None:
        if run is self._run:
            self._news.append(("on_resume", GraphResumeEvent(*self._where("pending"))))

    def step_finished(self, run: Run, finished: Sequence[Task], written: Collection[str]) -> None:
        if run is self._run and any(task.node.name in run.pause_after for task in finished):
            self._pause = "interrupt_after"

    def paused(self, run: Run, interrupts: Sequence[Interrupt[Any]]) -> None:
        if run is self._run and run.parent is None:
            where = self._where("pending" if interrupts else self._pause)
            self._news.append(("on_interrupt", GraphInterruptEvent(*where, tuple(interrupts))))

    def _where(self, status: str) -> tuple[UUID, str, str, tuple[str, ...]]:
        ns = self._run.ns
        return self._span.run_id, status, self._run.checkpoint_id, tuple(ns.split("|") if ns else ())

    async def _tell(self) -> None:
        while self._news:
            handlers: Any = [each for each in self._span.handlers if isinstance(each, GraphCallbackHandler)]
            method, event = self._news.pop(0)
            await ahandle_event(handlers, method, None, event)

    def step_started(self, run: Run) -> None:
        if run is self._run:
            for task in run.tasks:
                if task.status == "pending" and task.node.name != START:
                    self._stand_in(task)

    def task_started(self, task: Task) -> None:
        if task.run is self._run and task.owner is not None and not task.hidden:
            self._stand_in(task)

    def task_finished(self, task: Task) -> None:
        task.node = self._real.pop(task, task.node)

    def _stand_in(self, task: Task) -> None:
        node = self._real[task] = task.node
        task.node = replace(node, call=partial(self._call, node), plain=None, on_loop=False)

    async def _call(self, node: Node, input: Any, task: Task) -> Any:
        task.node = self._real.pop(task)
        await self._tell()
        config: Any = task.config
        outer = config["callbacks"]
        if task.owner is not None:
            config["callbacks"] = task.owner.config["callbacks"]
        manager = get_async_callback_manager_for_config(config)
        manager.add_tags([f"graph:step:{task.run.step}"], inherit=False)
        policy = node.trace_policy or TracePolicy()
        span: Any = await manager.on_chain_start(None, _shown(policy.process_inputs, input), name=node.name)
        config["callbacks"] = span.get_child()
        try:
            result = await node.call(input, task)
        except ParentCommand as raised:
            await span.on_chain_end(_shown(policy.process_outputs, raised.args[0]))
            raise
        except BaseException as error:
            await span.on_chain_error(error)
            raise
        finally:
            config["callbacks"] = outer  # For its routers.
        shown = _shown(policy.process_outputs, result)
        for handler in filter(_taps, span.handlers):
            async for _ in handler.tap_output_aiter(span.run_id, _once(shown)):
                pass
        await span.on_chain_end(shown)
        return result


def _taps(handler: Any) -> bool:
    """Whether it is the handler of `astream_events` or `astream_log`, which also report chunks."""
    return hasattr(handler, "send_stream") and hasattr(handler, "tap_output_aiter")


async def _once(value: Any) -> AsyncIterator[Any]:
    yield value


def _as_uuid(run_id: Any) -> UUID | None:
    try:
        return UUID(str(run_id))
    except ValueError:
        return None


def _shown(process: Callable[[Any], Any] | None, value: Any) -> Any:
    if process is None:
        return value
    try:
        return process(value)
    except Exception:  # The function may be there to hide secrets, so the value itself is no fallback.
        _log.exception("A TracePolicy function failed, so nothing was recorded in its place.")
        return {}
