"""`aiograph diff`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aiograph.cli._options import DEFAULT_DB, Db, Json, Subgraph, Thread

if TYPE_CHECKING:
    from aiograph._inspection.history import History


def diff(
    thread: Thread,
    old: str | None = None,
    new: str | None = None,
    *,
    subgraph: Subgraph = "",
    db: Db = DEFAULT_DB,
    json: Json = False,
) -> None:
    """Show how the state differs between two steps.

    Parameters
    ----------
    old
        A step's number or a checkpoint's id. The default is the step before NEW.
    new
        Likewise. The default is the newest.
    """
    from aiograph._inspection.history import History
    from aiograph._waits import run_blocking
    from aiograph.cli._databases import open_db
    from aiograph.cli._printing import print_json, print_table, whole

    with open_db(db, read_only=True) as saver:
        found = run_blocking(_read(History(saver, thread, subgraph), old, new))
    if json:
        print_json(found)
        return
    rows = (
        (sign, _path(change["path"]), whole(change[side]))
        for change in found
        for sign, side in (("-", "before"), ("+", "after"))
        if side in change
    )
    print_table((), rows)


async def _read(history: History, old: str | None, new: str | None) -> list[dict[str, Any]]:
    from aiograph._inspection.changes import changes
    from aiograph._inspection.steps import parent_of, values_of
    from aiograph.cli._databases import find_checkpoint

    after = await find_checkpoint(history, new)
    before = await (parent_of(history, after) if old is None else find_checkpoint(history, old))
    return changes({} if before is None else values_of(before), values_of(after, so_far=after.is_head))


def _path(parts: tuple[str | int, ...]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).removeprefix(".")
