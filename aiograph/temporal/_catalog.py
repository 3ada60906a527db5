"""The nodes of a graph and its subgraphs that have a task queue, under names that every process agrees on."""

from __future__ import annotations

from typing import NamedTuple

from aiograph import _foreign
from aiograph._facade import Node, Plan, plans_in
from aiograph.graph._compiled import CompiledStateGraph


class Entry(NamedTuple):
    path: str
    queue: str
    plan: Plan
    node: Node


class Catalog:
    def __init__(self, plan: Plan) -> None:
        self.by_node: dict[Node, Entry] = {}
        self._walk(plan, "", set())
        self.by_path = {entry.path: entry for entry in self.by_node.values()}
        self.queues = [*dict.fromkeys(entry.queue for entry in self.by_node.values())]

    def _walk(self, plan: Plan, prefix: str, seen: set[Node]) -> None:
        for node in (plan.entry, *plan.nodes.values()):
            if node in seen:
                continue
            seen.add(node)
            if node.body.queue is not None:
                self.by_node[node] = Entry(prefix + node.name, node.body.queue[0], plan, node)
            for number, inner in enumerate(plans_in(node.body.source)):
                self._walk(inner, f"{prefix}{node.name}{f':{number}' if number else ''}|", seen)


def check_graph(name: object, graph: object) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"A graph is served under a name, such as 'agent', not {name!r:.80}.")
    _foreign.refuse(graph, f"The graph {name!r}")
    if not isinstance(graph, CompiledStateGraph):
        raise TypeError(f"{name!r} is {graph!r:.80}, not a graph. Pass what compile() returns.")
