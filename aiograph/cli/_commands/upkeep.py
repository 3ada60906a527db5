"""The commands that look after a database."""

from __future__ import annotations

import os
import re
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, astuple

from aiograph._facade import plan_at, plan_of
from aiograph._inspection.history import History
from aiograph._waits import run_blocking
from aiograph.cli._databases import (
    check_readable,
    copy_all,
    equip,
    find_thread,
    open_db,
    position,
    saver_for,
)
from aiograph.cli._exits import CommandError, Exit, need_extra
from aiograph.cli._loading import load_one, search_in
from aiograph.cli._options import (
    DEFAULT_DB,
    At,
    Compat,
    Db,
    GraphDb,
    GraphName,
    Json,
    Subgraph,
    Thread,
    Values,
)
from aiograph.cli._printing import counted, explain, lines, print_json, print_table, tell, users_frames
from aiograph.cli._values import check_keys, read_json
from aiograph.errors import InvalidUpdateError


def edit(
    graph: GraphName,
    thread: Thread,
    *,
    values: Values = None,
    as_node: str | None = None,
    at: At = None,
    subgraph: Subgraph = "",
    db: GraphDb = None,
    json: Json = False,
    compat: Compat = False,
) -> None:
    """Write to a thread's state, through the reducers, as a new step. With --at, that starts a branch.

    Parameters
    ----------
    as_node
        Go on as if this node had just finished.
    """

    if values is None and as_node is None:
        raise CommandError("Say what to change, with --values, --as-node or both.")
    update = None if values is None else read_json("--values", values)
    loaded = load_one(graph, compat=compat)
    if values is not None and (plan := plan_at(plan_of(loaded), subgraph)) and not plan.schema.is_root:
        check_keys("--values", update, [*plan.schema.keys, *plan.schema.aliases])
    with saver_for(loaded, db) as saver, redirect_stdout(sys.stderr):
        loaded, history = equip(loaded, saver), History(saver, thread, subgraph)
        where = run_blocking(position(history, at))
        try:
            made = loaded.update_state({"configurable": where}, update, as_node, on_busy="reject")
        except Exception as error:
            if isinstance(error, InvalidUpdateError | ValueError | TypeError) and not users_frames(error):
                raise CommandError(f"The edit does not apply, and nothing has changed: {error}") from None
            raise explain(error) from None
        id, due = made["configurable"]["checkpoint_id"], loaded.get_state(made).next
    if json:
        print_json({"checkpoint_id": id, "next": due})
    else:
        print(lines(f"Wrote checkpoint {id}. Next: {', '.join(dict.fromkeys(due)) or 'nothing'}."))


def check(
    graph: GraphName,
    *,
    db: GraphDb = None,
    every_graph: bool = False,
    json: Json = False,
    compat: Compat = False,
) -> Exit:
    """Before a deploy, list the stored threads that this graph could not continue. It changes nothing.

    Parameters
    ----------
    every_graph
        Also check the threads that last ran under another graph's name.
    """

    loaded = load_one(graph, compat=compat)
    with saver_for(loaded, db, read_only=True) as saver:
        problems = loaded.copy({"checkpointer": saver}).check_threads(every_graph=every_graph)
        checked = [every_graph or info.graph == loaded.name for info in saver.list_threads()]
    if json:
        print_json([asdict(problem) for problem in problems])
    elif problems:
        print_table(("THREAD", "STATUS", "REASON", "MESSAGE"), [astuple(problem) for problem in problems])
    tell(f"Checked {counted(sum(checked), 'thread')}: {counted(len(problems), 'problem')}.")
    if others := checked.count(False):
        tell(f"Left out {counted(others, 'thread')} of graphs not named {loaded.name!r}. See --every-graph.")
    return Exit.FAILED if problems else Exit.OK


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


def import_(file: str, *threads: str, db: Db = DEFAULT_DB, json: Json = False) -> None:
    """Copy threads from a LangGraph database, which is not changed. It needs LangGraph installed.

    Parameters
    ----------
    file
        A SQLite file or a postgresql:// URL. Reading it can run code, so import only one that you trust.
    threads
        The threads to import. The default is all that the database lacks.
    """

    if "://" not in file and not os.path.isfile(file):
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


def copy(*, to: str, db: Db = DEFAULT_DB, json: Json = False) -> None:
    """Copy all threads, the store and a server's data to another database. What that has is skipped.

    Parameters
    ----------
    to
        The other database's path or postgresql:// URL.
    """

    with open_db(db, read_only=True) as source, open_db(to, create=True) as target:
        check_readable(source)
        check_readable(target)
        copied, others = copy_all(source, target)
    if json:
        print_json(copied)
    else:
        *first, last = counted(len(copied), "thread"), *(counted(n, kind) for kind, n in others.items() if n)
        print(f"Copied {', '.join(first)} and {last}." if first else f"Copied {last}.")
