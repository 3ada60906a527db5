"""`aiograph batch`."""

from __future__ import annotations

import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Literal

from aiograph.cli._exits import CommandError, Exit
from aiograph.cli._options import Compat, Config, Context, GraphName, Json


def batch(
    graph: GraphName,
    file: Path,
    *,
    output: Path,
    db: str | None = None,
    concurrency: int = 16,
    retry_failed: bool = False,
    encoding: str | None = None,
    decimal: Literal[".", ","] | None = None,
    context: Context = None,
    config: Config = None,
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
    concurrency
        How many rows run at once.
    retry_failed
        Run the rows that failed last time again.
    encoding
        The file's encoding, if it is not Unicode, such as cp1252.
    decimal
        The decimal mark of numbers in CSV, where they leave it open.
    """
    from aiograph.cli._batch.results import Results
    from aiograph.cli._batch.runner import Batch
    from aiograph.cli._batch.source import Source
    from aiograph.cli._databases import equip, own_saver, saver_for
    from aiograph.cli._loading import load_one
    from aiograph.cli._printing import counted, lines, print_json
    from aiograph.cli._values import read_call

    if concurrency < 1:
        raise CommandError(f"--concurrency is at least 1, not {concurrency}.")
    loaded = load_one(graph, compat=compat)
    settings, given = read_call(loaded, config, context)
    source = Source(file, loaded, encoding, decimal)
    if output.exists() and output.samefile(file):
        raise CommandError("--output is the input file. Choose another.")
    with ExitStack() as stack, redirect_stdout(sys.stderr):
        if db is None and own_saver(loaded) is None:
            loaded = loaded.copy({"checkpointer": None})  # One in memory would grow with every row.
        else:
            loaded = equip(loaded, stack.enter_context(saver_for(loaded, db, create=True)))
        results = stack.enter_context(Results(output, keeps_threads=loaded.checkpointer is not None))
        results.reconcile(source.rows(), retry_failed=retry_failed)
        source.remark()
        Batch(loaded, results, settings, given).run(source.rows(), concurrency)
    if json:
        print_json({"rows": results.total, "done": results.done, "failed": results.failed})
    else:
        print(lines(f"{counted(results.total, 'row')}: {results.done:,} done, {results.failed:,} failed."))
    return Exit.FAILED if results.failed else Exit.OK
