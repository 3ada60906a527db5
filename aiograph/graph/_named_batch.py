"""A batch that can be run again: each input has a thread and a request key of its own."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from aiograph._engine import batching
from aiograph._engine.options import merge_configs
from aiograph._engine.plan import plan_of
from aiograph._marks import add_note
from aiograph.constants import INTERRUPT
from aiograph.types import GraphOutput

REQUEST_KEY = "batch"
_NAMED_FAILURES = 10


def digest_of(input: Any) -> str:
    from aiograph._engine.fingerprints import fingerprint

    return fingerprint(input, generated_ids=False)[:16]


def item_config(name: str, index: int, digest: str) -> dict[str, Any]:
    """The thread of a batch's item, here and at the command line. Stored threads are found by this rule.

    The input's digest is part of the identity, so an item that was corrected runs afresh.
    """
    thread_id = f"{name}-{index}-{digest}"
    return {"configurable": {"thread_id": thread_id}, "metadata": {"batch": name, "batch_index": index}}


def named_batch(
    graph: Any,
    name: str,
    inputs: Any,
    config: Any,
    limit: int,
    options: dict[str, Any],
    *,
    returns_halts: bool,
) -> AsyncGenerator[tuple[int, Any], None]:
    """Each item's result or error. A failed item stops nothing."""
    plan = plan_of(graph)
    _ = plan.saver
    if "request_key" in options:
        raise TypeError(
            "A batch with a name gives each item a request key of its own. Leave request_key out."
        )
    has_breakpoints = any(
        (plan.pause_before, plan.pause_after, options.get("interrupt_before"), options.get("interrupt_after"))
    )

    async def start(index: int, input: Any) -> Any:
        own = item_config(name, index, digest_of(input))
        try:
            given = merge_configs(config, own)
            result = await graph.ainvoke(input, given, request_key=REQUEST_KEY, **options)
            asked = _questions_in(result)
            if (asked or has_breakpoints) and await _has_moved_on(graph, given, asked):
                result = await graph.ainvoke(None, given, **options)
            return result
        except Exception as error:
            add_note(error, f"In item {index} of the batch {name!r}")
            raise

    return batching.as_completed(inputs, start, limit, True, returns_halts=returns_halts)


def _questions_in(result: Any) -> set[str]:
    if isinstance(result, GraphOutput):
        return {question.id for question in result.interrupts}
    return {question.id for question in result.get(INTERRUPT, ())} if isinstance(result, dict) else set()


async def _has_moved_on(graph: Any, config: Any, asked: set[str]) -> bool:
    """Whether an item has been resumed since the pause that its request key remembers."""
    state = await graph.aget_state(config)
    pending = {question.id for question in state.interrupts}
    return not state.next or any(task.error for task in state.tasks) or bool(pending and pending != asked)


async def raising_at_the_end(
    results: AsyncGenerator[tuple[int, Any], None],
) -> AsyncGenerator[tuple[int, Any], None]:
    """Pass on the results, and raise the first error once the rest are done."""
    failed: list[int] = []
    first, count = None, 0
    async with aclosing(results):
        async for index, result in results:
            if not isinstance(result, Exception):
                yield index, result
            else:
                first, count = first or result, count + 1
                if len(failed) < _NAMED_FAILURES:
                    failed.append(index)
    if first is not None:
        add_note(
            first, f"{count} items failed, among them {sorted(failed)}. The others are finished and stored."
        )
        raise first
