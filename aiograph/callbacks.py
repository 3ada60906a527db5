"""A LangChain callback handler that also hears when a graph pauses and resumes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias
from uuid import UUID

from aiograph._lazy import import_extra
from aiograph.types import Interrupt

import_extra("langchain_core", "langchain")

from langchain_core.callbacks import BaseCallbackHandler  # noqa: E402

__all__ = ["GraphCallbackHandler", "GraphInterruptEvent", "GraphLifecycleEvent", "GraphResumeEvent"]


@dataclass(frozen=True)
class _Event:
    run_id: UUID | None
    status: str
    checkpoint_id: str
    checkpoint_ns: tuple[str, ...]


@dataclass(frozen=True)
class GraphResumeEvent(_Event):
    """A graph or subgraph continues from a checkpoint."""


@dataclass(frozen=True)
class GraphInterruptEvent(_Event):
    """The run has paused. `status` is "interrupt_before", "interrupt_after", or "pending" for questions."""

    interrupts: tuple[Interrupt, ...]


GraphLifecycleEvent: TypeAlias = GraphInterruptEvent | GraphResumeEvent


class GraphCallbackHandler(BaseCallbackHandler):
    """Pass a subclass in `config["callbacks"]`. Its methods may be sync or async."""

    def on_interrupt(self, event: GraphInterruptEvent) -> Any:
        """Called once the pause is stored."""

    def on_resume(self, event: GraphResumeEvent) -> Any:
        """Called before the first node runs."""
