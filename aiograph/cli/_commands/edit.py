"""`aiograph edit`."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout

from aiograph.cli._exits import CommandError
from aiograph.cli._options import At, Compat, GraphDb, GraphName, Json, Subgraph, Thread, Values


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
    from aiograph._facade import plan_at, plan_of
    from aiograph._inspection.history import History
    from aiograph._waits import run_blocking
    from aiograph.cli._databases import equip, position, saver_for
    from aiograph.cli._faults import explain, users_frames
    from aiograph.cli._loading import load_one
    from aiograph.cli._printing import lines, print_json
    from aiograph.cli._values import check_keys, read_json
    from aiograph.errors import InvalidUpdateError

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
