"""`aiograph import`."""

from __future__ import annotations

import os

from aiograph.cli._exits import CommandError, need_extra
from aiograph.cli._options import DEFAULT_DB, Db, Json


def import_(file: str, *threads: str, db: Db = DEFAULT_DB, json: Json = False) -> None:
    """Copy threads from a LangGraph SQLite file, which is not changed. It needs LangGraph installed.

    Parameters
    ----------
    file
        LangGraph's database. Reading it can run code, so import only a file that you trust.
    threads
        The threads to import. The default is all that the database lacks.
    """
    from aiograph.cli._databases import check_readable, open_db
    from aiograph.cli._loading import search_in
    from aiograph.cli._printing import counted, print_json

    if not os.path.isfile(file):
        raise CommandError(f"There is no file {file}.")
    search_in(os.curdir)  # For the classes in its states.
    with open_db(db, create=True) as saver, need_extra():
        check_readable(saver)
        try:
            imported = saver.import_langgraph(file, thread_ids=threads or None)
        except ValueError as error:
            raise CommandError(str(error)) from None
    if json:
        print_json(imported)
    else:
        print(f"Imported {counted(len(imported), 'thread')}.")
