"""A compiled graph as the engine sees it: its wiring, and what `compile()` was given to run it with."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from aiograph._core.wiring import Wiring

if TYPE_CHECKING:
    from aiograph.cache.base import BaseCache
    from aiograph.checkpoint._stored import StoredThreads
    from aiograph.checkpoint.base import BaseCheckpointSaver
    from aiograph.store.base import BaseStore

OnBusy = Literal["wait", "reject"]
OnUnfinished = Literal["restart", "reject"]


@dataclass(slots=True, frozen=True, kw_only=True, eq=False, repr=False)
class Plan(Wiring):
    name: str
    input_schema: Any = None
    output_schema: Any = None
    context_schema: Any = None
    checkpointer: BaseCheckpointSaver | bool | None = None
    store: BaseStore | None = None
    cache: BaseCache | None = None
    config: Mapping[str, Any] | None = None
    debug: bool = False
    step_timeout: float | None = None
    on_busy: OnBusy = "wait"
    busy_timeout: float | None = None
    on_unfinished: OnUnfinished = "restart"

    @property
    def saver(self) -> BaseCheckpointSaver:
        if self.checkpointer is None or isinstance(self.checkpointer, bool):
            raise ValueError(
                "No checkpointer set: this graph keeps no threads. Compile it with "
                "checkpointer=InMemorySaver() or a SQLite saver. A subgraph's state is read through its "
                "parent."
            )
        return self.checkpointer

    def saver_for(self, what: str) -> BaseCheckpointSaver:
        """The saver, if it can list its threads. One that was written for LangGraph cannot."""
        if not hasattr(self.saver, "alist_threads"):
            raise TypeError(
                f"{what} needs one of aiograph's savers, since a {type(self.saver).__name__} does not list "
                "threads. Move them with SqliteSaver(path).import_langgraph(saver), or to a PostgresSaver."
            )
        return self.saver

    @property
    def threads(self) -> StoredThreads:
        return _threads_of()(self.saver)


@cache
def _threads_of() -> Callable[[object], StoredThreads]:
    from aiograph.checkpoint.base import threads_of  # A graph without a saver loads no storage.

    return threads_of


class HasPlan:
    """The base of a compiled graph."""

    _plan: Plan


def plan_of(graph: HasPlan) -> Plan:
    return graph._plan
