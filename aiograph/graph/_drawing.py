"""What `get_graph()` returns: a graph's nodes and edges, and pictures of them."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from aiograph.constants import END, START
from aiograph.graph._shapes import Box, Node, Outline, Shapes


def build(outline: Outline, xray: bool | int = False) -> Drawing:
    """Draw `outline`, opening its subgraphs to the depth `xray`, or all of them for True."""
    drawing = Drawing()
    _add(drawing, drawing._root, outline, float("inf") if xray is True else xray)
    return drawing


def _add(drawing: Drawing, box: Box, outline: Outline, depth: float) -> tuple[str, str | None]:
    """Fill `box`, and return the ids of the nodes at which arrows enter and leave it."""
    nested = box is not drawing._root
    starts = [edge for edge in outline.edges if edge.source == START]
    ends = [edge for edge in outline.edges if edge.target == END]
    # A subgraph shows its START or END only where it branches.
    skip_start = nested and len(starts) == 1 and starts[0].target != END
    skip_end = nested and len(ends) == 1 and ends[0].source != START and not ends[0].conditional
    names = [*([] if skip_start else [START]), *outline.nodes, *([END] if ends and not skip_end else [])]
    entries: dict[str, str] = {}
    exits: dict[str, str] = {}
    for name in names:
        id = f"{box.id}:{name}" if nested else name
        while id in drawing.nodes or (nested and id in drawing._taken):  # A name may hold a colon itself.
            id += "'"
        metadata = dict(outline.nodes.get(name) or {}) or None
        if depth > 0 and name in outline.subgraphs:
            if not nested:
                drawing._taken.update(names)
            box.boxes.append(inner := Box(id, name, metadata))
            entries[name], last = _add(drawing, inner, outline.subgraphs[name](), depth - 1)
            exits[name] = last or _add_node(drawing, inner, f"{id}:{END}", END, None)
        else:
            entries[name] = exits[name] = _add_node(
                drawing, box, id, name, metadata, outline.actions.get(name)
            )
    drawing.edges += (
        edge._replace(source=exits[edge.source], target=entries[edge.target])
        for edge in outline.edges
        if edge.source in exits and edge.target in entries
    )
    return entries[starts[0].target if skip_start else START], exits.get(ends[0].source if skip_end else END)


def _add_node(
    drawing: Drawing, box: Box, id: str, name: str, metadata: dict[str, Any] | None, action: Any = None
) -> str:
    drawing.nodes[id] = Node(id, name, action, metadata)
    box.nodes.append(id)
    return id


class Drawing(Shapes):
    """A graph's structure. Every picture is made on this machine; all but Mermaid need the `draw` extra."""

    def __init__(self) -> None:
        super().__init__()
        self._taken: set[str] = set()

    def __repr__(self) -> str:
        return f"Drawing(nodes={list(self.nodes)!r}, edges={self.edges!r})"

    def first_node(self) -> Node | None:
        """The START node."""
        return self.nodes.get(START)

    def last_node(self) -> Node | None:
        """The END node, if an edge leads to it."""
        return self.nodes.get(END)

    def to_json(self) -> dict[str, list[dict[str, Any]]]:
        """The nodes and edges as plain dicts."""
        nodes: list[dict[str, Any]] = []
        for node in self.nodes.values():
            nodes.append({"id": node.id})
            if node.name != END:
                nodes[-1].update(type="runnable", data={"name": node.id})
            if node.metadata:
                nodes[-1]["metadata"] = node.metadata
        edges = [
            {key: value for key, value in edge._asdict().items() if value is not None and value is not False}
            for edge in self.edges
        ]
        return {"nodes": nodes, "edges": edges}

    def draw_mermaid(
        self,
        *,
        with_styles: bool = True,
        curve_style: Any = "linear",
        node_colors: Any = None,
        wrap_label_n_words: int = 9,
        frontmatter_config: Mapping[str, Any] | None = None,
    ) -> str:
        """The source of a Mermaid flowchart.

        `node_colors` has the styles `default`, `first` and `last`, as keys or as attributes.
        """
        from aiograph.graph._mermaid import flowchart

        return flowchart(self, with_styles, curve_style, node_colors, wrap_label_n_words, frontmatter_config)

    def draw_ascii(self) -> str:
        """A picture for a terminal. Conditional edges are dotted."""
        from aiograph.graph._ascii import draw

        return draw(self)

    def print_ascii(self) -> None:
        """Print `draw_ascii()`."""
        print(self.draw_ascii())

    def draw_svg(self, output_file_path: str | PathLike[str] | None = None) -> str:
        """An SVG document, which is also written to `output_file_path` if that is given."""
        from aiograph.graph._graphviz import svg

        text = svg(self)
        if output_file_path is not None:
            Path(output_file_path).write_text(text, encoding="utf-8")
        return text

    def draw_png(
        self,
        output_file_path: str | PathLike[str] | None = None,
        *,
        background_color: str = "white",
        padding: int = 10,
    ) -> bytes:
        """A PNG image, which is also written to `output_file_path` if that is given."""
        from aiograph.graph._graphviz import png

        image = png(self, background_color, padding)
        if output_file_path is not None:
            Path(output_file_path).write_bytes(image)
        return image

    def draw_mermaid_png(
        self,
        *,
        output_file_path: str | PathLike[str] | None = None,
        background_color: str = "white",
        padding: int = 10,
        **unsupported: Any,
    ) -> bytes:
        """The same as `draw_png`, under the name that notebooks written for LangGraph use."""
        if unsupported:
            raise TypeError(
                f"draw_mermaid_png() draws locally, without Mermaid or a web service, so it takes no "
                f"{', '.join(unsupported)}. Leave that out, or render draw_mermaid() yourself."
            )
        return self.draw_png(output_file_path, background_color=background_color, padding=padding)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        bundle = {"text/plain": repr(self)}
        try:
            bundle["image/svg+xml"] = self.draw_svg()
        except ModuleNotFoundError:  # JupyterLab and VS Code draw Mermaid themselves.
            bundle["text/markdown"] = f"```mermaid\n{self.draw_mermaid()}```"
        return bundle
