"""A live view of a run or a batch on standard error. Events only count; a thread of rich's draws."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from aiograph._engine.run import Observer, Run, Task
from aiograph._lazy import import_extra
from aiograph.constants import START

_ROWS = 12
_NOTES = {"failed": "failed", "interrupted": "paused", "pending": "cancelled"}


@dataclass
class _Line:
    due: int
    running: int
    outcomes: Counter[str]


class Board(Observer):
    """Counts the tasks of each node, over any number of runs. It is on show inside `with`."""

    def __init__(self, total: int | None = None, *, is_batch: bool = False) -> None:
        import_extra("rich", "cli")
        from rich.console import Console
        from rich.live import Live

        self.total = total
        self.done = self.failed = 0
        self._is_batch = is_batch
        self._tokens: float = 0
        self._lines: dict[str, _Line] = {}
        self._lock = threading.Lock()
        self._started = time.monotonic()
        console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._live = Live(console=console, get_renderable=self._render, redirect_stdout=False)

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        if not self._live.console.is_terminal:
            self._live.console.line()  # There rich leaves its last line open.

    def _line(self, task: Task) -> _Line:
        name, outer = task.node.name, task.run.caller
        while outer is not None:
            name, outer = f"{outer.node.name} > {name}", outer.run.caller
        line = self._lines[name] = self._lines.get(name) or _Line(0, 0, Counter())
        return line

    def step_started(self, run: Run) -> None:
        with self._lock:
            for task in run.tasks:
                if task.node.name != START:
                    line = self._line(task)
                    line.due += 1
                    if task.status != "pending" and not task.ended:
                        line.outcomes[task.status] += 1

    def task_started(self, task: Task) -> None:
        if task.node.name != START:
            with self._lock:
                line = self._line(task)
                line.running += 1
                line.due += task.owner is not None

    def task_retried(self, task: Task, error: Exception) -> None:
        with self._lock:
            self._line(task).outcomes["retried"] += 1

    def task_finished(self, task: Task) -> None:
        if task.node.name != START:
            with self._lock:
                line = self._line(task)
                line.running -= 1
                line.outcomes[task.status] += 1

    def used(self, task: Task, usage: Mapping[str, int | float]) -> None:
        with self._lock:
            self._tokens += usage.get("total_tokens", 0)

    def _summary(self) -> str:
        seconds, ended = time.monotonic() - self._started, self.done + self.failed
        parts = [f"{self.done:,} done", f"{self.failed:,} failed"] if self._is_batch else []
        parts += [f"{self._tokens:,.0f} tokens", f"{timedelta(seconds=round(seconds))} elapsed"]
        if ended and seconds:
            parts.append(f"{ended / seconds:,.1f} a second")
            if self.total is not None:
                parts.append(f"{timedelta(seconds=round(max(self.total - ended, 0) * seconds / ended))} left")
        return ", ".join(parts)

    def _render(self) -> Any:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        table = Table.grid(padding=(0, 1))

        def add(name: str, done: int, total: int | None, note: str) -> None:
            count = f"{done:,}" if total is None else f"{done:,}/{total:,}"
            label = Text("".join(c if c.isprintable() else "?" for c in name))
            table.add_row(label, ProgressBar(total, done, width=24), Text(count, justify="right"), Text(note))

        if self._is_batch:
            add("inputs", self.done + self.failed, self.total, "")
        with self._lock:
            lines = [*self._lines.items()]
            busy = [pair for pair in lines if pair[1].running][:_ROWS]
            shown = {name for name, _ in (*busy, *lines[len(lines) - (_ROWS - len(busy)) :])}
            for name, line in lines:
                if name in shown or len(lines) <= _ROWS:
                    counts = {"running": line.running}
                    counts.update((_NOTES.get(k, k), n) for k, n in line.outcomes.items() if k != "done")
                    notes = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
                    add(name, line.outcomes["done"], line.due, notes)
        return Group(table, Text(self._summary()))

    async def follow(
        self, results: AsyncGenerator[tuple[int, Any], None]
    ) -> AsyncGenerator[tuple[int, Any], None]:
        """Pass on a batch's results, and stay on show until they end."""
        with self:
            async with aclosing(results):
                async for index, result in results:
                    self.failed += isinstance(result, Exception)
                    self.done += not isinstance(result, Exception)
                    yield index, result


class RunBoard(Board):
    """On show for as long as one run lasts."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run

    def run_started(self, run: Run, input: Any) -> None:
        if run is self._run:
            self.__enter__()

    def run_finished(self, run: Run, error: BaseException | None) -> None:
        if run is self._run:
            self.__exit__()
