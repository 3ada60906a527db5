"""The methods of a compiled graph that need LangChain."""

from __future__ import annotations

from aiograph._engine.plan import HasPlan


class RunnableMethods(HasPlan):
    """Piping, `astream_events` and the other `Runnable` conveniences."""
