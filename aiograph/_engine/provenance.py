"""The history of one key: who wrote what, and when."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterator
from typing import Any

from aiograph._engine import payloads
from aiograph._engine.snapshots import ThreadReader, task_keys
from aiograph.checkpoint._records import Saved
from aiograph.types import KeyWrite

_UNSET: Any = object()


async def key_history(reader: ThreadReader, key: str) -> AsyncGenerator[KeyWrite, None]:
    """The writes that led to the reader's snapshot, newest first. Other branches are left out."""
    newest = await reader.load(reader.ns, reader.checkpoint_id)
    if newest is None:
        return
    names = reader.names_of(key, newest)

    def writes(child: Saved, parent: Saved | None, adjacent: bool) -> list[KeyWrite]:
        return [*_writes(reader, names, child, parent, adjacent)][::-1]

    child, adjacent = newest, True
    async for page in reader.pages(None, newest.checkpoint.id, None, False):
        for saved in page:
            if saved.checkpoint.id != child.checkpoint.parent_id:
                adjacent = False
                continue
            for write in writes(child, saved, adjacent):
                yield write
            child, adjacent = saved, True
    for write in writes(child, None, False):
        yield write


def _writes(
    reader: ThreadReader, names: list[str], child: Saved, parent: Saved | None, adjacent: bool
) -> Iterator[KeyWrite]:
    checkpoint = child.checkpoint

    def value_in(values: dict[str, Any]) -> Any:
        return next((values[name] for name in names if name in values), _UNSET)

    value = value_in(checkpoint.values)
    config = payloads.position(reader.thread_id, reader.ns, checkpoint.id, checkpoint.metadata.get("parents"))

    def write(node: str | None, update: Any, at: float) -> KeyWrite:
        shown = None if value is _UNSET else value
        when = payloads.timestamp(at or checkpoint.created_at)
        return KeyWrite(node, update, shown, checkpoint.step, checkpoint.source, when, config)

    before, found = _UNSET if parent is None else value_in(parent.checkpoint.values), False
    # An edit or a new input keeps what had finished, but only if it was made while its parent was newest.
    if parent is not None and (checkpoint.source == "loop" or (adjacent and checkpoint.source != "fork")):
        for task_key, node, _ in task_keys(parent.checkpoint):
            if (record := parent.tasks.get(task_key)) is not None and record.status == "done":
                for name, update in record.writes or ():
                    if name in names:
                        found = True
                        yield write(node, update, record.finished_at)
        if found and checkpoint.source != "loop" and parent.view is not None:
            before, found = value_in(parent.view), False
    is_empty_start = parent is None and checkpoint.source == "input"
    if not found and not is_empty_start and not _same(before, value):
        yield write(None, None, 0.0)


def _same(first: Any, second: Any) -> bool:
    try:
        return type(first) is type(second) and bool(first == second)
    except ValueError:  # Arrays compare element by element.
        return repr(first) == repr(second)
