"""Where a stored task's last error came from, for whoever looks into the thread later."""

from __future__ import annotations

import os
from traceback import StackSummary, TracebackException
from typing import TYPE_CHECKING

from aiograph._core.position import Outcome

if TYPE_CHECKING:
    from aiograph._engine.run import Task

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LONGEST, _LINE = 8000, 500


def noted(task: Task, outcome: Outcome, error: BaseException) -> Outcome:
    """`outcome`, whose last error is `error`, with a note of its traceback."""
    if task.run.recorder is None or task.owner is not None:  # A call's error shows in its caller's.
        return outcome
    parts = [whole := TracebackException.from_exception(error, lookup_lines=False)]
    for part in parts:
        part.stack = StackSummary.from_list([f for f in part.stack if not f.filename.startswith(_PACKAGE)])
        parts += filter(None, (part.__cause__, part.__context__, *(part.exceptions or ())))
    text = "\n".join(line[:_LINE] for line in "".join(whole.format()).splitlines())[-_LONGEST:]
    in_router = outcome.writes is not None and bool(task.node.routers)
    return outcome.noting("traceback", {"error": len(outcome.errors) - 1, "text": text, "router": in_router})
