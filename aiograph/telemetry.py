"""OpenTelemetry spans for runs, steps and nodes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from aiograph import __version__
from aiograph._engine.run import Observer, Run, Task, everywhere
from aiograph._lazy import import_extra
from aiograph.constants import START
from aiograph.errors import GraphBubbleUp

import_extra("opentelemetry.trace", "telemetry")

from opentelemetry import context, trace  # noqa: E402

__all__ = ["instrument", "uninstrument"]

_LONGEST_VALUE = 4096
_installed: list[Callable[[], Observer]] = []


def instrument(tracer_provider: trace.TracerProvider | None = None, *, record_state: bool = False) -> None:
    """Trace every run that starts from now on, through this provider or the global one.

    With `record_state`, spans also hold inputs, updates, and the messages and tracebacks of errors.
    """
    uninstrument()
    tracer = trace.get_tracer("aiograph", __version__, tracer_provider)
    _installed.append(partial(_Spans, tracer, record_state))
    everywhere.extend(_installed)


def uninstrument() -> None:
    """Stop tracing new runs."""
    while _installed:
        everywhere.remove(_installed.pop())


class _Spans(Observer):
    """The open spans of one root run and its subgraphs."""

    follows_input = False

    def __init__(self, tracer: trace.Tracer, record_state: bool) -> None:
        self._tracer = tracer
        self._record_state = record_state
        self._open: dict[Run | Task, trace.Span] = {}
        self._steps: dict[Run, trace.Span] = {}
        self._usage: dict[Task, dict[str, int | float]] = {}

    def _start(self, name: str, parent: trace.Span | None, **attributes: Any) -> trace.Span:
        known = {f"aiograph.{key}": value for key, value in attributes.items() if value is not None}
        under = None if parent is None else trace.set_span_in_context(parent)
        return self._tracer.start_span(name, under, attributes=known)

    def _record(self, span: trace.Span, name: str, value: Any) -> None:
        if self._record_state:
            span.set_attribute(f"aiograph.{name}", repr(value)[:_LONGEST_VALUE])

    def _end(self, span: trace.Span, status: str, error: BaseException | None) -> None:
        if isinstance(error, Exception) and not isinstance(error, GraphBubbleUp):
            status = "failed"
            span.set_status(trace.StatusCode.ERROR)
            span.set_attribute("error.type", type(error).__qualname__)
            if self._record_state:  # A message often quotes the state.
                span.record_exception(error)
        span.set_attribute("aiograph.status", status)
        span.end()

    def run_started(self, run: Run, input: Any) -> None:
        thread_id = run.config["configurable"].get("thread_id")
        span = self._open[run] = self._start(
            f"run {run.plan.name}",
            None,
            graph=run.plan.name,
            run_id=run.shared.run_id,
            thread_id=None if thread_id is None else str(thread_id),
        )
        self._record(span, "input", input)

    def step_started(self, run: Run) -> None:
        if run.tasks[0].node.name != START:
            self._steps[run] = self._start(
                "step", self._open.get(run), step=run.position.step, tasks=len(run.tasks)
            )

    def task_started(self, task: Task) -> None:
        run, name = task.run, task.node.name
        if name != START:
            kind, parent = ("node", self._steps.get(run)) if task.owner is None else ("task", None)
            span = self._open[task] = self._start(
                f"{kind} {name}", parent, node=name, step=run.position.step, task_id=task.id
            )
            context.attach(trace.set_span_in_context(span))  # The task's context ends with it.

    def task_retried(self, task: Task, error: Exception) -> None:
        if (span := self._open.get(task)) is not None:
            span.add_event(
                "retry", {"aiograph.attempt": task.attempt.number, "error.type": type(error).__qualname__}
            )

    def used(self, task: Task, usage: Mapping[str, int | float]) -> None:
        if (span := self._open.get(task)) is not None:
            totals = self._usage.setdefault(task, {})
            for name, count in usage.items():
                totals[name] = totals.get(name, 0) + count
                span.set_attribute(f"aiograph.usage.{name}", totals[name])

    def task_finished(self, task: Task) -> None:
        self._usage.pop(task, None)
        if (span := self._open.pop(task, None)) is not None:
            if task.outcome.writes:
                self._record(span, "update", dict(task.outcome.writes))
            status = {"pending": "cancelled", "interrupted": "paused"}.get(task.status, task.status)
            self._end(span, status, task.error if task.status == "failed" else None)

    def step_finished(self, run: Run, finished: Sequence[Task], written: Collection[str]) -> None:
        if (span := self._steps.pop(run, None)) is not None:
            self._end(span, "done", None)

    def run_finished(self, run: Run, error: BaseException | None) -> None:
        status: str = run.status
        if status == "running":
            status = "stopped" if isinstance(error, GraphBubbleUp) else "cancelled"
        for span in (self._steps.pop(run, None), self._open.pop(run, None)):
            if span is not None:
                self._end(span, status, error)
