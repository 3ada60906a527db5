"""`aiograph prune`."""

from __future__ import annotations

import re

from aiograph.cli._exits import CommandError
from aiograph.cli._options import DEFAULT_DB, Db, Json

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def prune(
    *threads: str,
    keep_last: int | None = None,
    older_than: str | None = None,
    db: Db = DEFAULT_DB,
    json: Json = False,
) -> None:
    """Remove old checkpoints. Each thread keeps its newest, and can go on.

    Parameters
    ----------
    threads
        The threads to prune. The default is all that are not running.
    keep_last
        Keep this many checkpoints of each thread.
    older_than
        Keep those younger than this, such as 90m, 12h or 30d.
    """
    from aiograph._waits import run_blocking
    from aiograph.cli._databases import find_thread, open_db
    from aiograph.cli._printing import counted, print_json

    if keep_last is None and older_than is None:
        raise CommandError("Say what to keep, with --keep-last, --older-than or both.")
    if keep_last is not None and keep_last < 1:
        raise CommandError(f"--keep-last is at least 1, not {keep_last}.")
    age = None if older_than is None else _age(older_than)
    with open_db(db) as saver:
        for thread in threads:
            run_blocking(find_thread(saver, thread))
        removed = saver.prune(threads or None, keep_last=keep_last, older_than=age)
    if json:
        print_json({"removed": removed})
    else:
        print(f"Removed {counted(removed, 'checkpoint')}.")


def _age(text: str) -> float:
    if (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip())) is None:
        raise CommandError(
            f"--older-than takes a number and one of s, m, h, d and w, as in 30d; not {text!r}."
        )
    return float(found[1]) * _SECONDS[found[2]]
