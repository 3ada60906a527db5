"""`aiograph threads`."""

from __future__ import annotations

from typing import Literal

from aiograph.cli._options import DEFAULT_DB, Db, Json


def threads(
    *,
    db: Db = DEFAULT_DB,
    status: Literal["running", "paused", "failed", "done", "orphaned"] | None = None,
    limit: int | None = None,
    json: Json = False,
) -> None:
    """List threads, the last updated first.

    Parameters
    ----------
    status
        Only the threads that stand so.
    limit
        At most this many.
    """
    from aiograph._inspection.threads import describe_thread
    from aiograph.cli._databases import open_db
    from aiograph.cli._printing import print_json, print_table, when
    from aiograph.cli._values import check_limit

    check_limit(limit)
    with open_db(db, read_only=True) as saver:
        found = [*map(describe_thread, saver.list_threads(status=status, limit=limit))]
    if json:
        print_json(found)
        return
    rows = (
        (
            each["thread_id"],
            each["status"],
            each["graph"] or "",
            when(each["updated_at"]),
            f"{each['usage'].get('total_tokens', 0):,.0f}",
            each["error"] or "",
        )
        for each in found
    )
    print_table(("THREAD", "STATUS", "GRAPH", "UPDATED", "TOKENS", "ERROR"), rows, cut=True)
