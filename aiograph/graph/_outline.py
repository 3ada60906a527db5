"""A compiled graph's nodes and edges as a drawing takes them."""

from __future__ import annotations

from functools import partial
from typing import Any

from aiograph._engine.discovery import graphs_in
from aiograph.constants import END, START
from aiograph.graph._compiler import fixed_edges, possible_edges
from aiograph.graph._shapes import Edge, Outline


def _pauses(plan: Any, name: str) -> dict[str, str]:
    sides = [side for side in ("before", "after") if name in getattr(plan, f"pause_{side}")]
    return {"__interrupt": ",".join(sides)} if sides else {}


def outline(graph: Any, above: tuple[Any, ...] = ()) -> Outline:
    nodes, builder = graph._plan.nodes, graph.builder
    fixed = [(START, name) for name in nodes] if builder is None else fixed_edges(builder)
    possible = [] if builder is None else [*possible_edges(builder)]
    edges = {(source, target): Edge(source, target) for source, target in fixed}
    # A router that does not say where it leads is drawn to END and to the nodes that nothing else reaches.
    reached = {target for _, target in edges} | {target for _, target, _ in possible}
    guesses = [*(name for name in nodes if name not in reached), END]
    for source, target, label in possible:
        for end in guesses if target is None else [target]:
            edges.setdefault((source, end), Edge(source, end, None if label is None else str(label), True))
    leaving = {source for source, _ in edges}
    edges.update({(name, END): Edge(name, END) for name in nodes if name not in leaving})
    above = (*above, graph)
    inner = {name: next(graphs_in(node.body.source), None) for name, node in nodes.items()}
    return Outline(
        {name: {**(node.metadata or {}), **_pauses(graph._plan, name)} for name, node in nodes.items()},
        [edges[pair] for pair in sorted(edges)],
        {name: partial(outline, g, above) for name, g in inner.items() if g is not None and g not in above},
        {name: node.body.source for name, node in nodes.items()},
    )
