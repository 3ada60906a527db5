"""Running the rows that have no result yet, a bounded number at a time."""

from __future__ import annotations

import asyncio
import shlex
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import aclosing
from typing import Any

from aiograph._facade import Board, GraphCall, as_completed, merge_configs
from aiograph.checkpoint.backend import UnavailableError
from aiograph.checkpoint.base import BaseCheckpointSaver
from aiograph.cli._batch.results import Results
from aiograph.cli._batch.rows import Row
from aiograph.cli._exits import CommandError, Exit
from aiograph.cli._loading import Graph
from aiograph.cli._printing import brief, print_traceback, tell
from aiograph.cli._running import new_runner, spent
from aiograph.errors import BudgetExceededError, ClaimLostError
from aiograph.graph._named_batch import Choice, NamedBatch, item_config
from aiograph.graph._shapes import printable
from aiograph.limits import Budget
from aiograph.types import Interrupt

_REPORTED = 20


class _Named(NamedBatch):
    _has_told = False

    def tell_of_changes(self, nodes: list[str]) -> None:
        if not self._has_told:
            self._has_told = True
            tell(
                f"The code of {', '.join(map(repr, nodes))} has changed since rows ran it. Their work is "
                f"kept. To do it again, pass --rerun-from {shlex.quote(nodes[0])}."
            )


def _paused(questions: Sequence[Interrupt[Any]], fix: str) -> dict[str, Any]:
    why = f"It asks {brief([question.value for question in questions])}" if questions else "It paused"
    return {"error": {"type": "Paused", "message": f"{why}. {fix}."}}


class BatchRunner:
    def __init__(
        self, graph: Graph, results: Results, config: Any, context: Any, budget: Budget | None
    ) -> None:
        self._graph, self._results, self._config = graph, results, config
        self._board = Board(results.to_run, is_batch=True)
        self._options = {"context": context, "budget": budget}
        self._named = None
        if graph.checkpointer is not None:
            choice = Choice(None, False, results.wanted.rerun_from)
            self._named = _Named(
                graph, results.name, config, {**self._options, "_observers": (self._board,)}, choice
            )
        self._has_shown_traceback = False

    def run(self, rows: Iterable[Row], concurrency: int) -> None:
        results = self._results
        if results.done or results.failed:
            retry = " --retry-failed runs those again." if results.failed else ""
            tell(f"From an earlier run: {results.done:,} done, {results.failed:,} failed.{retry}")
        try:
            if self._board.total:
                with self._board, new_runner() as runner:
                    runner.run(self._run(rows, concurrency))
        except KeyboardInterrupt:
            raise CommandError("Stopped. The same command continues the batch.", Exit.INTERRUPTED) from None
        except BudgetExceededError as error:
            tell(f"{spent(error)} The same command continues the batch, with a new budget.")

    async def _run(self, rows: Iterable[Row], concurrency: int) -> None:
        async def waiting() -> AsyncIterator[tuple[int, Row]]:
            for number, row in enumerate(rows, 1):
                if self._results.wants(number):
                    yield number, row
                elif number % 1000 == 0:
                    await asyncio.sleep(0)  # So that Ctrl-C is heard.

        ended = as_completed(waiting(), lambda _, pair: self._run_row(*pair), concurrency, False)
        async with aclosing(ended):
            async for _ in ended:
                pass

    async def _run_row(self, number: int, row: Row) -> None:
        line: dict[str, Any] = {"row": number, "line": row.line, "input_hash": row.digest}
        if row.key is not None:
            line["key"] = row.key
        if row.carried:
            line["input"] = row.carried
        if row.problem is not None:
            line["error"] = {"type": "BadRow", "message": row.problem}
        else:
            config = self._config
            if self._graph.checkpointer is not None:
                config = merge_configs(
                    config, item_config(self._results.name, number - 1, line["input_hash"], row.key)
                )
                line["thread_id"] = config["configurable"]["thread_id"]
            try:
                line.update(await self._call(row.input, config, line.get("thread_id")))
            except (UnavailableError, ClaimLostError, BudgetExceededError):
                raise  # No fault of the row's, and every other would fail too.
            except Exception as error:
                line["error"] = {"type": type(error).__name__, "message": str(error)}
                if not self._has_shown_traceback:
                    self._has_shown_traceback = True
                    print_traceback(error)
        self._results.add(line)
        self._count(line)

    async def _call(self, input: Any, config: Any, thread_id: str | None) -> dict[str, Any]:
        saver, results = self._graph.checkpointer, self._results
        if self._named is None or not isinstance(saver, BaseCheckpointSaver):
            return await self._invoke(input, config, "With --db it could be resumed")
        fix = "Resume its thread, then pass --retry-failed"
        may_be_done = results.is_continued and not results.wanted.rerun_from
        # A thread that `resume` or the inspector has taken to its end only has to give its result.
        if may_be_done and (info := await saver.aget_thread(thread_id)) and info.status == "done":
            return await self._invoke(None, config, fix)
        output = await self._named.bring_up_to_date(input, config)
        if (info := await saver.aget_thread(thread_id)) and info.status == "paused":
            return _paused((await self._graph.aget_state(config)).interrupts, fix)
        return {"output": output}

    async def _invoke(self, input: Any, config: Any, fix: str) -> dict[str, Any]:
        call = GraphCall(self._graph, config, self._options, board=self._board)
        output = await call.invoke(input)
        return _paused(call.interrupts, fix) if call.status == "paused" else {"output": output}

    def _count(self, line: dict[str, Any]) -> None:
        if (error := line.get("error")) is None:
            self._board.done += 1
            return
        self._board.failed += 1
        if self._board.failed <= _REPORTED:
            tell(
                printable(f"Row {line['row']}, line {line['line']}: {error['type']}: {error['message']:.300}")
            )
        elif self._board.failed == _REPORTED + 1:
            tell("Further errors are only in the output file.")
