"""What a picture of a graph is made of, whichever way it is drawn."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Edge(NamedTuple):
    """An arrow between two node ids. `data` is its label."""

    source: str
    target: str
    data: Any = None
    conditional: bool = False


class Node(NamedTuple):
    """A node. Inside a subgraph, its `id` is the path of names joined by colons. `data` is its action."""

    id: str
    name: str
    data: Any
    metadata: dict[str, Any] | None


class Outline(NamedTuple):
    """What a compiled graph tells of itself. `nodes` leaves out START and END, and `edges` does not."""

    nodes: Mapping[str, Mapping[str, Any] | None]
    edges: Sequence[Edge]
    subgraphs: Mapping[str, Callable[[], Outline]]
    actions: Mapping[str, Any] = {}


@dataclass
class Box:
    """A graph or a subgraph, with the ids of its own nodes and the subgraphs inside it."""

    id: str = ""
    name: str = ""
    metadata: dict[str, Any] | None = None
    nodes: list[str] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)


class Shapes:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.edges: list[Edge] = []
        self._root = Box()


def outermost_box(shapes: Shapes) -> Box:
    return shapes._root


def printable(text: object) -> str:
    """`text` on one line, with its control characters spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def notes(metadata: Mapping[str, Any] | None) -> list[str]:
    """The lines that are shown under a name."""
    return [printable(f"{key} = {value}") for key, value in (metadata or {}).items()]
