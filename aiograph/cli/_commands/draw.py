"""`aiograph draw`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Literal

from aiograph.cli._exits import CommandError, Exit, need_extra
from aiograph.cli._options import Compat, GraphName

_SUFFIXES = {".txt": "ascii", ".mmd": "mermaid", ".mermaid": "mermaid", ".svg": "svg", ".png": "png"}


def draw(
    graph: GraphName,
    *,
    format: Literal["ascii", "mermaid", "svg", "png"] | None = None,
    output: Path | None = None,
    depth: int | None = None,
    compat: Compat = False,
) -> None:
    """Draw a graph, with its subgraphs as boxes.

    Parameters
    ----------
    format
        The default follows the suffix of --output, and is ascii without one.
    output
        The file to write. The default is standard output.
    depth
        How many levels of subgraphs to open. The default is all.
    """
    from aiograph.cli._loading import load_one

    if depth is not None and depth < 0:
        raise CommandError(f"--depth is at least 0, not {depth}.")
    kind = format or ("ascii" if output is None else _SUFFIXES.get(output.suffix.lower()))
    if kind is None:
        raise CommandError(f"Give --format, or an --output that ends in one of {', '.join(_SUFFIXES)}.")
    if kind == "png" and output is None and sys.stdout.isatty():
        raise CommandError("A terminal cannot show a PNG. Give --output.")
    drawing = load_one(graph, compat=compat).get_graph(xray=True if depth is None else depth)
    with need_extra():
        picture: str | bytes = getattr(drawing, f"draw_{kind}")()
    data = picture if isinstance(picture, bytes) else picture.rstrip("\n").encode() + b"\n"
    if output is None:
        sys.stdout.buffer.write(data)
        return
    try:
        output.write_bytes(data)
    except OSError as error:
        raise CommandError(f"Cannot write {output}: {error.strerror}.", Exit.FAILED) from None
