"""Objects of the real LangGraph that reach aiograph: each is converted, or refused with the fix."""

from __future__ import annotations

import sys
from typing import Any

from aiograph._marks import add_note
from aiograph.types import Command, Overwrite, Send

FIX = (
    "Import it from aiograph instead of langgraph, or call aiograph.compat.install() "
    "before anything imports langgraph."
)


def _stands_in() -> bool:
    """Under `compat.install()`, whatever comes from a `langgraph` module works with this engine."""
    return "__aiograph__" in getattr(sys.modules.get("langgraph"), "__dict__", ())


def is_foreign(value: object) -> bool:
    """Whether `value` is one of LangGraph's classes, or an instance of one."""
    cls = value if isinstance(value, type) else type(value)
    return not _stands_in() and any(base.__module__.startswith("langgraph.") for base in cls.__mro__)


def adopt(value: Any) -> Any:
    """Our equivalent of LangGraph's `Command`, `Send` or `Overwrite`; any other value as it is."""
    cls = type(value)
    if cls.__module__ != "langgraph.types":
        return value
    if cls.__name__ == "Send":
        return Send(value.node, value.arg, timeout=adopt(value.timeout))
    if cls.__name__ == "Overwrite":
        return Overwrite(value.value)
    if cls.__name__ == "Command":
        goto = [*map(adopt, value.goto)] if isinstance(value.goto, list | tuple) else adopt(value.goto)
        return Command(graph=value.graph, update=value.update, resume=value.resume, goto=goto or ())
    if cls.__name__ == "TimeoutPolicy":
        from aiograph.types import TimeoutPolicy

        return TimeoutPolicy(
            run_timeout=value.run_timeout, idle_timeout=value.idle_timeout, refresh_on=value.refresh_on
        )
    return value


def refuse(value: object, role: str) -> None:
    """Raise if `value`, which was given as `role`, belongs to LangGraph."""
    if is_foreign(value):
        name = value.__name__ if isinstance(value, type) else type(value).__name__
        raise TypeError(f"{role} is LangGraph's {name}, which aiograph cannot use. {FIX}")


def explain(error: BaseException) -> None:
    """Add the fix to an error that came out of LangGraph's own code, such as its `interrupt()`."""
    trace = None if _stands_in() else error.__traceback__
    while trace is not None:
        if str(trace.tb_frame.f_globals.get("__name__")).startswith("langgraph."):
            name = trace.tb_frame.f_code.co_name
            add_note(error, f"LangGraph's own {name}() was called inside an aiograph run. {FIX}")
            return
        trace = trace.tb_next
