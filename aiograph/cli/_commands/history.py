"""`aiograph history`."""

from __future__ import annotations

from contextlib import aclosing
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from aiograph.cli._exits import CommandError
from aiograph.cli._options import DEFAULT_DB, Db, Json, Subgraph, Thread

if TYPE_CHECKING:
    from aiograph._inspection.history import History

_SOURCES = {"input": "(input)", "update": "(edit)", "fork": "(fork)"}


def history(
    thread: Thread,
    *,
    key: str | None = None,
    subgraph: Subgraph = "",
    limit: int | None = None,
    db: Db = DEFAULT_DB,
    json: Json = False,
) -> None:
    """List a thread's steps, newest first.

    Parameters
    ----------
    key
        List the writes to this key of the state instead: who wrote what, and when.
    limit
        At most this many.
    """
    from aiograph._inspection.history import History
    from aiograph._waits import run_blocking
    from aiograph.cli._databases import find_checkpoint, open_db
    from aiograph.cli._printing import brief, print_json, print_table, when
    from aiograph.cli._values import check_limit

    check_limit(limit)
    with open_db(db, read_only=True) as saver:
        stored = History(saver, thread, subgraph)
        keys = [*run_blocking(find_checkpoint(stored, None)).checkpoint.values]
        found = run_blocking(stored.page(limit) if key is None else _writes(stored, key, keys, limit))
    if json:
        print_json(found)
    elif key is not None:
        rows = (
            (w["step"], w["node"] or _SOURCES.get(w["source"], ""), when(w["created_at"]), brief(w["update"]))
            for w in found
        )
        print_table(("STEP", "BY", "TIME", "WROTE"), rows, cut=True)
    else:
        steps = (
            (
                each["step"],
                _SOURCES.get(each["source"]) or ", ".join(each["nodes"]),
                when(each["created_at"]),
                each["checkpoint_id"],
                each["parent_id"] or "" if below and each["parent_id"] != below["checkpoint_id"] else "",
            )
            for each, below in zip_longest(found, found[1:])
        )
        print_table(("STEP", "BY", "TIME", "CHECKPOINT", "BRANCHES FROM"), steps)


async def _writes(stored: History, key: str, keys: list[str], limit: int | None) -> list[dict[str, Any]]:
    from aiograph._facade import ThreadReader, key_history
    from aiograph._suggest import suggest

    where = {"thread_id": stored.thread_id, "checkpoint_ns": stored.ns}
    found: list[dict[str, Any]] = []
    async with aclosing(key_history(ThreadReader(stored.saver, where, lenient=True), key)) as writes:
        async for write in writes:
            found.append(
                {
                    "checkpoint_id": write.config["configurable"]["checkpoint_id"],
                    "step": write.step,
                    "source": write.source,
                    "node": write.node,
                    "created_at": write.created_at,
                    "update": write.value if write.node is None else write.update,
                }
            )
            if len(found) == limit:
                break
    if not found and key not in keys:
        raise CommandError(f"Thread {stored.thread_id!r} has no key {key!r}. {suggest(key, keys)}")
    return found
