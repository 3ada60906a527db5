"""The tree that LangChain's callbacks see: a run for the graph, and under it one for each node."""

from __future__ import annotations

import inspect
import logging
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from typing import Any
from uuid import UUID

from langchain_core.callbacks.manager import ahandle_event, handle_event
from langchain_core.runnables.config import (
    get_async_callback_manager_for_config,
    get_callback_manager_for_config,
)

from aiograph._engine.run import Observer, Run, Task
from aiograph._waits import blocks
from aiograph.callbacks import GraphCallbackHandler, GraphInterruptEvent, GraphResumeEvent
from aiograph.constants import START
from aiograph.errors import ParentCommand
from aiograph.types import Interrupt, TracePolicy

_log = logging.getLogger("aiograph")


def _manager(config: Any) -> Any:
    """Under a sync call, handlers run on the caller's thread and in the node's context."""
    return (get_callback_manager_for_config if blocks() else get_async_callback_manager_for_config)(config)


async def _done(result: Any) -> Any:
    return await result if inspect.iscoroutine(result) else result


class Trace(Observer):
    """The callbacks of one graph's run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._span: Any = None
        self._news: list[tuple[str, Any]] = []
        self._pause = "interrupt_before"

    async def start(self, input: Any) -> None:
        run = self._run
        name, run_id = run.given.get("run_name") or run.plan.name, _as_uuid(run.given.get("run_id"))
        manager = _manager(run.config)
        if (thread_id := run.config["configurable"].get("thread_id")) is not None:
            manager.add_metadata({"thread_id": thread_id, **manager.metadata})
        self._span = await _done(manager.on_chain_start(None, input, name=name, run_id=run_id))
        run.config["callbacks"] = self._span.get_child()
        run.observers += (self,)

    async def finish(self, error: BaseException | None) -> None:
        run = self._run
        if self._span is None:
            return
        await self._tell()
        if error is not None and not isinstance(error, ParentCommand):
            await _done(self._span.on_chain_error(error))
            return
        stream = run.stream
        if stream is not None and stream.run is run and any(map(_taps, self._span.handlers)):
            stream.let_go()  # `astream_events` reports the last chunks, and they come before the end.
            await stream.channel
        await _done(self._span.on_chain_end(run.output()))

    def run_resumed(self, run: Run) -> None:
        if run is self._run:
            self._news.append(("on_resume", GraphResumeEvent(*self._where("pending"))))

    def step_finished(self, run: Run, finished: Sequence[Task], written: Collection[str]) -> None:
        if run is self._run and any(task.node.name in run.plan.pause_after for task in finished):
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
            await _done((handle_event if blocks() else ahandle_event)(handlers, method, None, event))

    async def call(self, task: Task) -> Any:
        """Call the task's node inside a span of its own."""
        node = task.node
        if node.hidden or node.name == START:
            return await node.body.call(task.input, task)
        await self._tell()
        config = task.config
        outer = config["callbacks"]
        if task.owner is not None:
            config["callbacks"] = task.owner.config["callbacks"]
        manager = _manager(config)
        manager.add_tags([f"graph:step:{task.position.step}"], inherit=False)
        policy = node.trace_policy or TracePolicy()
        span = await _done(
            manager.on_chain_start(None, _shown(policy.process_inputs, task.input), name=node.name)
        )
        config["callbacks"] = span.get_child()
        try:
            result = await node.body.call(task.input, task)
        except ParentCommand as raised:
            await _done(span.on_chain_end(_shown(policy.process_outputs, raised.args[0])))
            raise
        except BaseException as error:
            await _done(span.on_chain_error(error))
            raise
        finally:
            config["callbacks"] = outer  # For its routers.
        shown = _shown(policy.process_outputs, result)
        for handler in filter(_taps, span.handlers):
            async for _ in handler.tap_output_aiter(span.run_id, _once(shown)):
                pass
        await _done(span.on_chain_end(shown))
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
