"""What all the parts of one server share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from aiograph._db.base import Database
from aiograph._facade import mentions, plan_of
from aiograph._inspection.history import History
from aiograph.checkpoint._envelope import Envelope
from aiograph.checkpoint.base import BaseCheckpointSaver, ThreadInfo, threads_of
from aiograph.server._assistants import Assistant, Assistants
from aiograph.server._limits import Limits
from aiograph.server._metrics import Metrics
from aiograph.server._pacer import Pacer
from aiograph.server._storage import Graph, Storage
from aiograph.store.base import BaseStore


@dataclass(frozen=True, slots=True)
class Site:
    assistants: Assistants
    saver: BaseCheckpointSaver
    store: BaseStore
    ledger: Database
    envelope: Envelope
    """The saver's envelope for bytes, so that its cipher covers the ledger too."""
    limits: Limits
    metrics: Metrics
    expose_errors: bool
    pacer: Pacer = field(default_factory=Pacer)

    @staticmethod
    def of(graphs: Mapping[str, Graph], storage: Storage, limits: Limits, expose_errors: bool) -> Site:
        assistants = Assistants({name: storage.equip(graph) for name, graph in graphs.items()})
        saver = storage.saver
        return Site(
            assistants,
            saver,
            storage.store,
            storage.ledger,
            threads_of(saver).envelope,
            limits,
            Metrics(),
            expose_errors,
        )

    async def assistant_for(self, info: ThreadInfo) -> Assistant | None:
        """For a thread that a program stored: the graph of its name or, of several, the best fit."""
        named = [each for each in self.assistants if info.graph in (None, each.graph.name)]
        if len(named) < 2 or (saved := await History(self.saver, info.thread_id).load()) is None:
            return next(iter(named), None)
        nodes, keys = {*saved.checkpoint.nodes, *mentions(saved.checkpoint)}, {*saved.checkpoint.values}

        def lacks(assistant: Assistant) -> int:
            plan = plan_of(assistant.graph)
            return len(nodes.difference(plan.nodes)) + len(keys.difference(plan.schema.keys))

        return min(named, key=lacks)
