"""A drawing as Mermaid source. Names become ids that Mermaid can parse, and labels that stay text."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from aiograph.constants import END, START
from aiograph.graph._shapes import Box, Shapes, notes, printable

_STYLES = {"default": "fill:#f2f0ff,line-height:1.2", "first": "fill-opacity:0", "last": "fill:#bfb6fc"}
_KEYWORD = re.compile(
    r"(accDescr|accTitle|call|class|classDef|click|default|direction|end|flowchart|graph|href|interpolate"
    r"|linkStyle|style|subgraph|_blank|_parent|_self|_top|[ovx])\b|\d|$"
)
_PLAIN = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")


def _text(text: object) -> str:
    # An underscore between two letters or digits is the only one that Markdown leaves alone.
    special = r"[^\w ]|(?<![^\W_])_|_(?![^\W_])|(?<=direction) "
    return re.sub(special, lambda match: f"#{ord(match[0])};", printable(text)) or " "


def _label(name: str, metadata: Mapping[str, Any] | None) -> str:
    if metadata:
        return f'"{_text(name)}<hr/><small><em>{"<br/>".join(map(_text, notes(metadata)))}</em></small>"'
    if name in (START, END):
        return f"<p>{name}</p>"
    return name if _PLAIN.fullmatch(name) and not _KEYWORD.match(name) else f'"{_text(name)}"'


class _Ids(dict[tuple[str, str], str]):
    """Mermaid's id for each ("node" or "box", id)."""

    def __init__(self) -> None:
        self._used: set[str] = set()

    def __missing__(self, key: tuple[str, str]) -> str:
        id = re.sub(r"[^A-Za-z0-9_]", lambda match: f"\\{ord(match[0]):x}", key[1])
        if _KEYWORD.match(id):
            id = f"n_{id}"
        while id in self._used:
            id += "_"
        self._used.add(id)
        self[key] = id
        return id


def _declare(drawing: Shapes, box: Box, ids: _Ids, styled: bool) -> Iterator[str]:
    for node in map(drawing.nodes.__getitem__, box.nodes):
        id, label = ids["node", node.id], _label(node.name, node.metadata)
        if node.id in (START, END):
            yield f"{id}([{label}])" + (f":::{'first' if node.id == START else 'last'}" if styled else "")
        else:
            yield f"{id}({label})"
    for inner in box.boxes:
        id = ids["box", inner.id]
        title = _text(", ".join([inner.name, *notes(inner.metadata)]))
        yield f"subgraph {id}" if id == title else f'subgraph {id} ["{title}"]'
        yield from _declare(drawing, inner, ids, styled)
        yield "end"


def flowchart(
    drawing: Shapes, styled: bool, curve: Any, colors: Any, wrap: int, frontmatter: Mapping[str, Any] | None
) -> str:
    ids = _Ids()
    lines = list(_declare(drawing, drawing._root, ids, styled))
    for edge in drawing.edges:
        arrow = "-.->" if edge.conditional else "-->"
        if edge.data is not None:
            words = str(edge.data).split()
            label = "<br/>".join(_text(" ".join(words[at : at + wrap])) for at in range(0, len(words), wrap))
            label = f"&nbsp;{label}&nbsp;" if _PLAIN.fullmatch(label) else f'"{label or " "}"'
            arrow = f"-. {label} .->" if edge.conditional else f"-- {label} -->"
        lines.append(f"{ids['node', edge.source]} {arrow} {ids['node', edge.target]};")
    front = dict(frontmatter or {})
    if styled:
        given = colors if isinstance(colors, Mapping) else getattr(colors, "__dict__", {})
        lines += (f"classDef {name} {given.get(name, style)}" for name, style in _STYLES.items())
        config = front["config"] = dict(front.get("config", {}))
        config["flowchart"] = {**config.get("flowchart", {}), "curve": getattr(curve, "value", curve)}
    head = ["---", *_yaml(front, ""), "---"] if front else []
    return "\n".join([*head, "graph TD;", *(f"\t{line}" for line in lines), ""])


def _yaml(mapping: Mapping[str, Any], indent: str) -> Iterator[str]:
    for key, value in mapping.items():
        if isinstance(value, Mapping) and value:
            yield f"{indent}{key}:"
            yield from _yaml(value, indent + "  ")
        else:
            yield f"{indent}{key}: {value if key == 'curve' else json.dumps(value)}"
