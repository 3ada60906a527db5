"""`aiograph check`."""

from __future__ import annotations

from dataclasses import asdict, astuple

from aiograph.cli._exits import Exit
from aiograph.cli._options import Compat, GraphDb, GraphName, Json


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
    from aiograph.cli._databases import saver_for
    from aiograph.cli._loading import load_one
    from aiograph.cli._printing import counted, print_json, print_table, tell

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
