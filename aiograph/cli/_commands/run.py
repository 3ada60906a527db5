"""`aiograph run`."""

from __future__ import annotations

from aiograph.checkpoint.base import threads_of
from aiograph.cli._exits import Exit
from aiograph.cli._options import Compat, Config, Context, GraphDb, GraphName, Input, Json, Progress


def run(
    graph: GraphName,
    *,
    input: Input = "{}",
    db: GraphDb = None,
    thread: str | None = None,
    context: Context = None,
    config: Config = None,
    progress: Progress = False,
    json: Json = False,
    compat: Compat = False,
) -> Exit:
    """Run a graph, show its steps and tokens, and print its final state.

    Parameters
    ----------
    thread
        The thread to start or to add to. The default is a new one.
    """
    from aiograph.checkpoint._records import new_id
    from aiograph.cli._databases import check_thread_id, equip, saver_for
    from aiograph.cli._loading import load_one
    from aiograph.cli._printing import tell
    from aiograph.cli._running import resume_command, run_to_end
    from aiograph.cli._values import check_keys, input_keys, read_call, read_json

    value = read_json("--input", input)
    loaded = load_one(graph, compat=compat)
    check_keys("--input", value, input_keys(loaded))
    settings, given = read_call(loaded, config, context)
    where = settings["configurable"]
    thread = str(where.get("thread_id") or new_id()) if thread is None else thread
    where["thread_id"] = check_thread_id(thread)
    with saver_for(loaded, db, create=True) as saver:
        tell(f"Thread {thread} in {threads_of(saver).backend.name}")
        resume = resume_command(graph, thread, db, context, config, compat)
        loaded = equip(loaded, saver)
        return run_to_end(loaded, value, settings, given, resume=resume, progress=progress, json=json)
