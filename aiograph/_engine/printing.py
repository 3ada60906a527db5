"""What `debug=True` and `print_mode=` print."""

from __future__ import annotations

import os
import sys
from collections.abc import Awaitable, Collection, Sequence
from pprint import pformat
from typing import Any

from aiograph._engine.channel import READY, Channel
from aiograph._engine.run import Observer, Run, Task
from aiograph._engine.stream import Stream

_BLUE, _GREEN, _YELLOW, _BOLD = "36;1", "32;1", "33;1", "1"


def attach_printing(run: Run) -> None:
    options = run.options
    if run.plan.debug if options.debug is None else options.debug:
        run.observers += (_Steps(run),)
    if modes := options.print_mode:
        Stream(run, [modes] if isinstance(modes, str) else modes, channel=_Printer())


def _paint(text: str, colour: str) -> str:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return f"\033[{colour}m{text}\033[0m" if coloured else text


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


class _Steps(Observer):
    def __init__(self, run: Run) -> None:
        self._run = run

    def step_started(self, run: Run) -> None:
        if run is self._run:
            rows = [(task.node.name, pformat(task.input)) for task in run.tasks if task.status == "pending"]
            title = f"Starting step {run.position.step} with {_count(len(rows), 'task')}:"
            self._print(f"[{run.position.step}:tasks]", title, rows, _GREEN)

    def step_finished(self, run: Run, finished: Sequence[Task], written: Collection[str]) -> None:
        if run is self._run:
            writes: dict[str, list[str]] = {}
            for task in finished:
                for key, value in task.outcome.writes or ():
                    writes.setdefault(key, []).append(pformat(value))
            step = run.position.step - 1
            title = f"Finished step {step} with writes to {_count(len(writes), 'channel')}:"
            self._print(f"[{step}:writes]", title, [(k, ", ".join(v)) for k, v in writes.items()], _YELLOW)

    @staticmethod
    def _print(tag: str, title: str, rows: Sequence[tuple[str, str]], colour: str) -> None:
        lines = [f"- {_paint(name, colour)} -> {text}" for name, text in rows]
        print("\n".join([f"{_paint(tag, _BLUE)} {_paint(title, _BOLD)}", *lines]))


class _Printer(Channel):
    """A channel whose consumer is the terminal, and is never behind."""

    __slots__ = ()

    def put(self, chunk: Any) -> Awaitable[None]:
        print(_paint(f"[{chunk[0]}]", _BOLD), chunk[1])
        return READY

    def write(self, chunk: Any) -> Awaitable[None]:
        return self.put(chunk)

    @property
    def wants_more(self) -> bool:
        return True
