"""What all the parts of one server share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from aiograph.checkpoint.base import BaseCheckpointSaver
from aiograph.server._assistants import Assistants
from aiograph.server._ledger.ledger import Ledger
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
    ledger: Ledger
    limits: Limits
    metrics: Metrics
    expose_errors: bool
    pacer: Pacer = field(default_factory=Pacer)

    @staticmethod
    def of(graphs: Mapping[str, Graph], storage: Storage, limits: Limits, expose_errors: bool) -> Site:
        assistants = Assistants({name: storage.equip(graph) for name, graph in graphs.items()})
        ledger = Ledger(storage.database, storage.saver._store.seal)
        return Site(assistants, storage.saver, storage.store, ledger, limits, Metrics(), expose_errors)
