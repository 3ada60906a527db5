"""Where the page draws a graph's nodes, boxes and arrows. Graphviz decides, and sees no name."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from aiograph.constants import START
from aiograph.graph._drawing import Drawing, build
from aiograph.graph._graphviz import render, width
from aiograph.graph._shapes import Box, Edge, Outline, outermost_box, printable
from aiograph.server._problems import Problem

MOST_NODES, MOST_EDGES = 300, 1000
_HEADER = """
    graph [nodesep=0.35 ranksep=0.38 fontname=Courier fontsize=12 labeljust=l]
    node [shape=box fixedsize=true label="" height=0.42]
    edge [fontname=Courier fontsize=11 dir=none]
"""
_CHARACTER = 7.8
"""The width of one in the page's monospaced font."""


def observed(steps: Sequence[dict[str, Any]], due: Sequence[str]) -> Drawing:
    """Without its graph: the nodes that a thread ran, each with arrows to those of the next step."""
    ran: dict[str | None, list[str]] = {None: [START]}
    names: dict[str, None] = {}
    pairs: dict[tuple[str, str], None] = {}

    def add(sources: list[str], targets: Sequence[str]) -> None:
        names.update(dict.fromkeys(name for name in targets if name != START))
        if len(names) <= MOST_NODES:
            pairs.update(
                ((source, target), None) for source in sources for target in targets if target != START
            )

    for step in reversed(steps):
        before = [START] if step["source"] == "input" else ran.get(step["parent_id"], [START])
        if step["source"] == "loop":
            add(before, step["nodes"])
        ran[step["checkpoint_id"]] = step["nodes"] if step["source"] == "loop" else before
    add(ran[steps[0]["checkpoint_id"] if steps else None], due)
    return build(Outline(names, [Edge(*pair, conditional=True) for pair in pairs], {}))


def _label(text: object) -> str:
    return printable(text).strip("_") if text in (START, "__end__") else printable(text)


def _stand_in(text: object) -> str:
    return f'label="{"n" * (width(_label(text)) + 1)}"'


def _walk(box: Box, path: tuple[str, ...], name: str) -> Iterator[tuple[Box, tuple[str, ...], str]]:
    yield box, path, name
    for index, inner in enumerate(box.boxes):
        yield from _walk(inner, (*path, inner.name), f"{name}_{index}")


def lay_out(drawing: Drawing) -> dict[str, Any]:
    if len(drawing.nodes) > MOST_NODES or len(drawing.edges) > MOST_EDGES:
        raise Problem(422, f"The inspector draws at most {MOST_NODES} nodes and {MOST_EDGES:,} edges.")
    placed = json.loads(
        render(
            drawing,
            "json0",
            _HEADER,
            lambda node: f"width={(width(_label(node.name)) * _CHARACTER + 28) / 72}",
            lambda box: _stand_in(box.name),
            lambda edge: "dir=none" if edge.data is None else f"dir=none {_stand_in(edge.data)}",
        )
    )
    *_, across, down = map(float, placed["bb"].split(","))
    objects = {each["name"]: each for each in placed["objects"]}
    numbers = {id: number for number, id in enumerate(drawing.nodes)}

    def point(text: str) -> tuple[float, float]:
        x, y = map(float, text.split(",")[-2:])
        return x, down - y

    def shape(path: tuple[str, ...], x: float, y: float, wide: float, high: float) -> dict[str, Any]:
        return {"path": path, "label": _label(path[-1]), "x": x, "y": y, "width": wide, "height": high}

    nodes, boxes, edges = [], [], []
    for box, path, name in _walk(outermost_box(drawing), (), "cluster"):
        if path:
            left, bottom, right, top = map(float, objects[name]["bb"].split(","))
            boxes.append(shape(path, left, down - top, right - left, top - bottom))
        for id in box.nodes:
            found = objects[f"n{numbers[id]}"]
            (x, y), wide, high = point(found["pos"]), 72 * float(found["width"]), 72 * float(found["height"])
            nodes.append(shape((*path, drawing.nodes[id].name), x - wide / 2, y - high / 2, wide, high))
    for found in placed.get("edges", ()):
        edge = drawing.edges[int(found["id"][1:])]
        points = [*map(point, found["pos"].split())]
        is_upward = found["tail"] != objects[f"n{numbers[edge.source]}"]["_gvid"]
        edges.append(
            {
                "points": points[::-1] if is_upward else points,
                "conditional": edge.conditional,
                "label": None if edge.data is None else {"text": _label(edge.data), "at": point(found["lp"])},
            }
        )
    return {"width": across, "height": down, "nodes": nodes, "boxes": boxes, "edges": edges}
