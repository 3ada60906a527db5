"""`aiograph copy`."""

from __future__ import annotations

from aiograph.cli._options import DEFAULT_DB, Db, Json


def copy(*, to: str, db: Db = DEFAULT_DB, json: Json = False) -> None:
    """Copy all threads to another database. Those that it has already are skipped.

    Parameters
    ----------
    to
        The other database's path or postgresql:// URL.
    """
    from aiograph.cli._databases import check_readable, open_db
    from aiograph.cli._moving import copy_threads
    from aiograph.cli._printing import counted, print_json

    with open_db(db, read_only=True) as source, open_db(to, create=True) as target:
        check_readable(source)
        check_readable(target)
        copied = copy_threads(source, target)
    if json:
        print_json(copied)
    else:
        print(f"Copied {counted(len(copied), 'thread')}.")
