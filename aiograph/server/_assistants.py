"""The graphs that a server serves, under the names that clients use."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from uuid import NAMESPACE_URL, uuid5

from aiograph._facade import SERVER_KEY
from aiograph._suggest import suggest
from aiograph.runtime import ServerInfo
from aiograph.server._problems import Problem
from aiograph.server._storage import Graph


@dataclass(frozen=True, slots=True)
class Assistant:
    name: str
    id: str
    """A UUID made from the name. Clients may use either."""
    graph: Graph
    created_at: float

    def called_by(self, owner: str) -> dict[str, ServerInfo]:
        """The part of `configurable` that keeps a call to what `owner` may use of stores and caches."""
        return {SERVER_KEY: ServerInfo(self.id, self.name, owner or None)}


class Assistants:
    def __init__(self, graphs: Mapping[str, Graph]) -> None:
        self.by_name = {
            name: Assistant(name, str(uuid5(NAMESPACE_URL, f"aiograph:{name}")), graph, time.time())
            for name, graph in graphs.items()
        }
        self._by_id = {assistant.id: assistant for assistant in self}

    def __iter__(self) -> Iterator[Assistant]:
        return iter(self.by_name.values())

    def get(self, name_or_id: str) -> Assistant | None:
        return self.by_name.get(name_or_id) or self._by_id.get(name_or_id)

    def find(self, name_or_id: str) -> Assistant:
        if (assistant := self.get(name_or_id)) is None:
            raise Problem(404, f"There is no assistant {name_or_id!r}. {suggest(name_or_id, self.by_name)}")
        return assistant
