"""`aiograph resume`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aiograph.cli._exits import CommandError, Exit
from aiograph.cli._options import (
    At,
    Compat,
    Config,
    Context,
    GraphDb,
    GraphName,
    Json,
    Progress,
    Subgraph,
    Thread,
)

if TYPE_CHECKING:
    from aiograph.cli._loading import Graph


def resume(
    graph: GraphName,
    thread: Thread,
    *,
    answer: str | None = None,
    question: str | None = None,
    at: At = None,
    subgraph: Subgraph = "",
    db: GraphDb = None,
    context: Context = None,
    config: Config = None,
    progress: Progress = False,
    json: Json = False,
    compat: Compat = False,
) -> Exit:
    """Continue a thread that paused, failed or was stopped. With --at, fork it from a past step.

    Parameters
    ----------
    answer
        The answer to its question: JSON, or else text.
    question
        The id of the question that is answered, where several wait.
    """
    from aiograph._inspection.history import History
    from aiograph._waits import run_blocking
    from aiograph.cli._databases import equip, position, saver_for
    from aiograph.cli._loading import load_one
    from aiograph.cli._running import resume_command, run_to_end
    from aiograph.cli._values import read_answer, read_call
    from aiograph.types import Command

    if answer is None and question is not None:
        raise CommandError("--question says what --answer is for. Give both.")
    if answer is not None and (at is not None or subgraph):
        raise CommandError("--answer is for the thread as it is now. Fork it first, and it will ask again.")
    loaded = load_one(graph, compat=compat)
    settings, given = read_call(loaded, config, context)
    with saver_for(loaded, db) as saver:
        loaded = equip(loaded, saver)
        settings["configurable"].update(run_blocking(position(History(saver, thread, subgraph), at)))
        input: Command[Any] | None = None
        if answer is not None:
            input = Command(resume={_question(loaded, thread, question): read_answer(answer)})
        again = resume_command(graph, thread, db, context, config, compat)
        return run_to_end(loaded, input, settings, given, resume=again, progress=progress, json=json)


def _question(graph: Graph, thread: str, named: str | None) -> str:
    ids = [question.id for question in graph.get_state({"thread_id": thread}).interrupts]
    if not ids:
        raise CommandError(f"No question waits in thread {thread!r}. Leave --answer out to continue it.")
    if named not in ids and (named is not None or len(ids) > 1):
        raise CommandError(f"Say with --question which of the waiting questions it is: {', '.join(ids)}.")
    return named or ids[0]
