"""A drawing in characters: Graphviz's layout, traced onto a grid."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from aiograph.graph._graphviz import back_edges, render, width
from aiograph.graph._shapes import Box, Edge, Node, Shapes, printable

_COLUMN, _ROW = 8, 16  # The size of a character, in points.
_HEADER = f"""
    graph [splines=polyline nodesep=0.35 ranksep={2 * _ROW / 72} fontname=Courier fontsize=13.4]
    node [shape=box fixedsize=true label="" height={3 * _ROW / 72}]
    edge [fontname=Courier fontsize=13.4]
"""

_Cell = tuple[int, int]  # Column and row.


def _cell(point: str) -> _Cell:
    x, y = map(float, point.split(","))
    return int(x // _COLUMN), int(-y // _ROW)


class _Grid(dict[_Cell, str]):
    def write(self, column: int, row: int, text: str) -> None:
        for char in text:
            if width(char) == 0:
                self[column - 1, row] = self.get((column - 1, row), "") + char
            for part in (char, "")[: width(char)]:
                self[column, row] = part
                column += 1

    def frame(self, left: int, top: int, right: int, bottom: int, across: str) -> None:
        for row in range(top + 1, bottom):
            self[left, row] = self[right, row] = "|"
        for row in (top, bottom):
            self.write(left, row, f"+{across * (right - left - 1)}+")

    def __str__(self) -> str:
        columns, rows = (range(min(axis), max(axis) + 1) for axis in zip(*self, strict=True))
        return "\n".join("".join(self.get((x, y), " ") for x in columns).rstrip() for y in rows)


def _trace(points: list[_Cell]) -> Iterator[tuple[_Cell, str]]:
    """The cells along a line through `points`, each with the stroke that suits its slope."""
    for (x0, y0), (x1, y1) in pairwise(points):
        dx, dy = x1 - x0, y1 - y0
        steps = max(abs(dx), abs(dy))
        slant = "\\" if dx * dy > 0 else "/"
        stroke = "|" if abs(dx) * 2 <= abs(dy) else "-" if abs(dx) > 2 * abs(dy) else slant
        for step in range(1, steps + 1):
            yield (round(x0 + dx * step / steps), round(y0 + dy * step / steps)), stroke


def _boxes(box: Box, path: str) -> Iterator[tuple[str, Box]]:
    for index, inner in enumerate(box.boxes):
        yield f"{path}_{index}", inner
        yield from _boxes(inner, f"{path}_{index}")


def _room(text: object) -> str:
    return f'label="{"n" * (width(printable(text)) + 2)}"'


def draw(drawing: Shapes) -> str:
    def node_style(node: Node) -> str:
        return f"width={(width(printable(node.name)) + 4) * _COLUMN / 72}"

    def edge_style(edge: Edge) -> str:
        return f"dir=none {'' if edge.data is None else _room(edge.data)}"

    def box_style(box: Box) -> str:
        return f"{_room(box.name)} margin={_ROW * 3 // 2}"

    layout = json.loads(render(drawing, "json0", _HEADER, node_style, box_style, edge_style))
    placed: dict[str, Any] = {item["name"]: item for item in layout["objects"]}
    grid, labels, heads, nodes = _Grid(), _Grid(), _Grid(), _Grid()
    for path, box in _boxes(drawing._root, "cluster"):
        corners = placed[path]["bb"].split(",")
        (left, bottom), (right, top) = _cell(",".join(corners[:2])), _cell(",".join(corners[2:]))
        grid.frame(left, top, right, bottom, "=")
        labels.write(left + 1, top, f" {printable(box.name)} ")
    centres: dict[str, _Cell] = {}
    for number, node in enumerate(drawing.nodes.values()):
        name = printable(node.name)
        x, y = centres[node.id] = _cell(placed[f"n{number}"]["pos"])
        left = x - (width(name) + 4) // 2
        nodes.frame(left, y - 1, left + width(name) + 3, y + 1, "-")
        nodes.write(left + 1, y, f" {name} ")
    upward = back_edges(drawing)
    for item in layout.get("edges", ()):
        edge = drawing.edges[index := int(item["id"][1:])]
        bends = [*map(_cell, item["pos"].split()[:: -3 if index in upward else 3])]
        points = [centres[edge.source], *bends, centres[edge.target]]
        line = [(cell, stroke) for cell, stroke in _trace(points) if cell not in nodes]
        grid.update((cell, "." if edge.conditional else stroke) for cell, stroke in line)
        if line:
            (x, y), (to_x, to_y) = line[-1][0], centres[edge.target]
            heads[x, y] = "v" if y < to_y - 1 else "^" if y > to_y + 1 else ">" if x < to_x else "<"
        if edge.data is not None:
            x, y = _cell(item["lp"])
            labels.write(x - width(printable(edge.data)) // 2, y, printable(edge.data))
    for layer in (heads, labels, nodes):
        grid.update(layer)
    return str(grid)
