"""The commands that run a graph."""

from __future__ import annotations

import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from aiograph._facade import plan_of
from aiograph._inspection.history import History
from aiograph._suggest import suggest
from aiograph._waits import run_blocking
from aiograph.checkpoint._records import new_id
from aiograph.checkpoint.base import threads_of
from aiograph.cli._batch.cells import Habits
from aiograph.cli._batch.dates import DateOrder
from aiograph.cli._batch.results import Results, Wanted, is_in_default_db
from aiograph.cli._batch.runner import BatchRunner
from aiograph.cli._batch.source import Source
from aiograph.cli._databases import check_thread_id, equip, own_saver, position, saver_for
from aiograph.cli._exits import CommandError, Exit
from aiograph.cli._loading import load_one
from aiograph.cli._options import (
    At,
    Compat,
    Config,
    Context,
    GraphDb,
    GraphName,
    Input,
    Json,
    Progress,
    Spending,
    Subgraph,
    Thread,
)
from aiograph.cli._printing import counted, lines, print_json, tell
from aiograph.cli._running import resume_command, run_to_end
from aiograph.cli._values import check_keys, input_keys, read_answer, read_budget, read_call, read_json
from aiograph.store._beside import is_foreign
from aiograph.types import Command

if TYPE_CHECKING:
    from aiograph.cli._loading import Graph


def run(
    graph: GraphName,
    *,
    input: Input = "{}",
    db: GraphDb = None,
    thread: str | None = None,
    context: Context = None,
    config: Config = None,
    budget: Spending = None,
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

    value = read_json("--input", input)
    allowed = read_budget(budget)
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
        return run_to_end(
            loaded, value, settings, given, budget=allowed, resume=resume, progress=progress, json=json
        )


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
    budget: Spending = None,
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

    if answer is None and question is not None:
        raise CommandError("--question says what --answer is for. Give both.")
    if answer is not None and (at is not None or subgraph):
        raise CommandError("--answer is for the thread as it is now. Fork it first, and it will ask again.")
    allowed = read_budget(budget)
    loaded = load_one(graph, compat=compat)
    settings, given = read_call(loaded, config, context)
    with saver_for(loaded, db) as saver:
        loaded = equip(loaded, saver)
        settings["configurable"].update(run_blocking(position(History(saver, thread, subgraph), at)))
        input: Command[Any] | None = None
        if answer is not None:
            input = Command(resume={_question(loaded, thread, question): read_answer(answer)})
        again = resume_command(graph, thread, db, context, config, compat)
        return run_to_end(
            loaded, input, settings, given, budget=allowed, resume=again, progress=progress, json=json
        )


def _question(graph: Graph, thread: str, named: str | None) -> str:
    ids = [question.id for question in graph.get_state({"thread_id": thread}).interrupts]
    if not ids:
        raise CommandError(f"No question waits in thread {thread!r}. Leave --answer out to continue it.")
    if named not in ids and (named is not None or len(ids) > 1):
        raise CommandError(f"Say with --question which of the waiting questions it is: {', '.join(ids)}.")
    return named or ids[0]


def batch(
    graph: GraphName,
    file: Path,
    *,
    output: Path,
    db: str | None = None,
    concurrency: int = 16,
    key: str | None = None,
    retry_failed: bool = False,
    only_failed: bool = False,
    rerun_from: str | None = None,
    encoding: str | None = None,
    decimal: Literal[".", ","] | None = None,
    date_order: DateOrder | None = None,
    carry: Annotated[list[str] | None, Parameter(negative=())] = None,
    context: Context = None,
    config: Config = None,
    budget: Spending = None,
    json: Json = False,
    compat: Compat = False,
) -> Exit:
    """Run each row of a file through a graph. Run again, it continues where it stopped.

    Parameters
    ----------
    file
        JSON Lines, a JSON array or CSV.
    output
        The JSON Lines file that gets one line for each row.
    db
        A path or URL at which each row gets a thread, so that a stopped row keeps its finished steps.
        With --budget or --rerun-from, the default is aiograph.db.
    concurrency
        How many rows run at once.
    key
        A column or key of the file that identifies each row, so that rows can be inserted, moved and changed.
    retry_failed
        Run the rows that failed last time again.
    only_failed
        Run those again, and no other row.
    rerun_from
        A node. Each row runs again from the first step that ran it, as after a changed prompt.
    encoding
        The file's encoding, if it is not Unicode, such as cp1252.
    decimal
        The decimal mark of numbers in CSV, where they leave it open.
    date_order
        The order of day, month and year, where a date such as 02/11/2026 leaves it open.
    carry
        A column or key of the file to repeat in each row's line, under "input". It can be repeated.
    """

    if concurrency < 1:
        raise CommandError(f"--concurrency is at least 1, not {concurrency}.")
    allowed = read_budget(budget)
    loaded = load_one(graph, compat=compat)
    settings, given = read_call(loaded, config, context)
    source = Source(file, loaded, encoding, Habits(decimal, date_order), carry or (), key)
    if rerun_from is not None and rerun_from not in (nodes := plan_of(loaded).nodes):
        raise CommandError(
            f"--rerun-from names the unknown node {rerun_from!r}. {suggest(rerun_from, nodes)}"
        )
    if output.exists() and output.samefile(file):
        raise CommandError("--output is the input file. Choose another.")
    with ExitStack() as stack, redirect_stdout(sys.stderr):
        has_none = db is None and own_saver(loaded) is None and not is_foreign(loaded.checkpointer)
        if has_none and allowed is None and rerun_from is None and not is_in_default_db(output):
            saver, loaded = (
                None,
                loaded.copy({"checkpointer": None}),
            )  # One in memory would grow with every row.
        else:
            saver = stack.enter_context(
                saver_for(loaded, db, create=rerun_from is None or not output.exists())
            )
            loaded = equip(loaded, saver)
            if has_none:
                tell(f"The rows' threads are kept in {threads_of(saver).backend.name}")
        wanted = Wanted(key is not None, retry_failed, only_failed, rerun_from)
        results = stack.enter_context(
            Results(output, wanted, saver, in_default_db=has_none and saver is not None)
        )
        results.reconcile(source.rows())
        source.remark()
        BatchRunner(loaded, results, settings, given, allowed).run(source.rows(), concurrency)
    left = results.total - results.done - results.failed
    if json:
        print_json({"rows": results.total, "done": results.done, "failed": results.failed})
    else:
        counts = f"{results.done:,} done, {results.failed:,} failed" + (f", {left:,} left" if left else "")
        print(lines(f"{counted(results.total, 'row')}: {counts}."))
    return Exit.PAUSED if left else Exit.FAILED if results.failed else Exit.OK
