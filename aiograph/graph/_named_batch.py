"""A batch that can be run again: each input has a thread and a request key of its own."""

from __future__ import annotations

import warnings
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, NamedTuple

from aiograph._engine import batching, caching
from aiograph._engine.fingerprints import fingerprint, rough_fingerprint
from aiograph._engine.options import merge_configs, thread_of
from aiograph._engine.plan import plan_of
from aiograph._engine.revisions import revisions
from aiograph._hints import fields_of
from aiograph._marks import add_note
from aiograph._suggest import suggest
from aiograph.checkpoint._records import Checkpoint
from aiograph.constants import INTERRUPT
from aiograph.errors import StaleResultsWarning
from aiograph.graph._batch_history import REQUEST_KEY, Making, Past
from aiograph.types import GraphOutput

_SKIPPED = object()
_NAMED_FAILURES = 10


def digest_of(input: Any) -> str:
    return fingerprint(input, generated_ids=False)[:16]


def item_config(name: str, index: int, digest: str, key: str | int | None = None) -> dict[str, Any]:
    """The thread of a batch's item, here and at the command line. Stored threads are found by this rule.

    The input's digest is part of the identity, so an item that was corrected runs afresh.
    """
    thread_id = f"{name}-{index if key is None else key}-{digest}"
    metadata = {"batch": name, "batch_index": index, **({} if key is None else {"batch_key": key})}
    return {"configurable": {"thread_id": thread_id}, "metadata": metadata}


class Choice(NamedTuple):
    """The arguments that only a named batch takes."""

    key: Callable[[Any], str | int] | None
    only_failed: bool
    rerun_from: str | None


class NamedBatch:
    def __init__(self, graph: Any, name: str, config: Any, options: dict[str, Any], choice: Choice) -> None:
        self._graph, self._name, self._config, self._options = graph, name, config, options
        self._choice, self._plan = choice, plan_of(graph)
        plan, (key, only_failed, node) = self._plan, choice
        _ = plan.saver_for("only_failed") if only_failed else plan.saver
        if "request_key" in options:
            raise TypeError(
                "A batch with a name gives each item a request key of its own. Leave request_key out."
            )
        if key is not None and not callable(key):
            raise TypeError(f"key= takes a function of an input, such as lambda x: x['id'], not {key!r}.")
        if node is not None and node not in plan.nodes:
            raise ValueError(f"rerun_from names the unknown node {node!r}. {suggest(node, plan.nodes)}")
        code, rerun = revisions(plan), None
        if node is not None:  # The same rerun is made once, however often it is stopped and asked for.
            settings = _by_field(options.get("context")), merge_configs(plan.config, config)["configurable"]
            rerun = rough_fingerprint((node, code, settings))
        self._today = Making(code, REQUEST_KEY, rerun)

    async def results(
        self, inputs: Any, limit: int, *, returns_halts: bool
    ) -> AsyncGenerator[tuple[int, Any], None]:
        """Each item's result or error. A failed item stops nothing."""
        completed = batching.as_completed(inputs, self._item, limit, True, returns_halts=returns_halts)
        async with aclosing(completed):
            async for index, result in completed:
                if result is not _SKIPPED:
                    yield index, result

    async def _item(self, index: int, input: Any) -> Any:
        which = f"item {index}"
        try:
            key = None if self._choice.key is None else self._choice.key(input)
            if self._choice.key is not None:
                if type(key) not in (str, int):
                    raise TypeError(f"key= must return a string or a whole number, not {key!r:.100}.")
                which += f", {key!r},"
            own = item_config(self._name, index, digest_of(input), key)
            return await self.bring_up_to_date(input, merge_configs(self._config, own))
        except Exception as error:
            add_note(error, f"In {which} of the batch {self._name!r}")
            raise

    async def bring_up_to_date(self, input: Any, config: Any) -> Any:
        """The result of the item whose thread `config` names."""
        thread_id, node, today = thread_of(config), self._choice.rerun_from, self._today
        if self._choice.only_failed:
            info = await self._plan.saver.aget_thread(thread_id)
            if info is None or info.status not in ("failed", "done"):
                return _SKIPPED
            node = node if info.status == "failed" else None
        if (past := await Past.of(self._plan, thread_id)) is None:
            return await self._run(input, config, today)
        made = await past.making()
        if node is not None and made.rerun != today.rerun:
            changed = [name for name, code in today.code.items() if made.code.get(name, code) != code]
            made = made._replace(rerun=today.rerun, renewed=[node, *changed])
            if (start := await past.start_of(node)) is not None:
                return await self._rerun(past, start, config, await self._carried_over(made, past, start))
        return await self._run(input, config, await self._carried_over(made, past, None))

    async def _carried_over(self, made: Making, past: Past, start: Checkpoint | None) -> Making:
        """Which code will have made the item: today's, except for the nodes that ran before `start`."""
        code = self._today.code
        if made.python != self._today.python or made.code == code:
            return made._replace(code=code, python=self._today.python)
        ran = await past.nodes_run(start)
        stale = {name: made.code[name] for name in ran if made.code.get(name) not in (None, code.get(name))}
        if names := [name for name in stale if name in self._plan.nodes]:
            self.tell_of_changes(names)
        return made._replace(code={**code, **stale})

    def tell_of_changes(self, nodes: list[str]) -> None:
        warnings.warn(
            f"The code of {', '.join(map(repr, nodes))} has changed since results of the batch "
            f"{self._name!r} were made. They are kept. To make them again, pass rerun_from={nodes[0]!r}.",
            StaleResultsWarning,
            stacklevel=1,
        )

    async def _rerun(self, past: Past, start: Checkpoint, config: Any, made: Making) -> Any:
        if start.id == past.newest_id:  # Naming the newest checkpoint would only continue it.
            await self._graph.aupdate_state(config, None, as_node="__copy__")
        made = made._replace(request=f"{REQUEST_KEY}:{past.newest_id}")
        self._renew(made)
        config = merge_configs(config, {"checkpoint_id": start.id, "metadata": made.metadata})
        return await self._graph.ainvoke(None, config, request_key=made.request, **self._options)

    def _renew(self, made: Making) -> None:
        """A cache key misses changes that a revision sees, and would give the old results for new ones."""
        nodes = map(self._plan.find, made.renewed)
        caching.renewed.set({node.body.cache_namespace: made.rerun for node in nodes})

    async def _run(self, input: Any, config: Any, made: Making) -> Any:
        self._renew(made)
        graph, plan, options = self._graph, self._plan, self._options
        config = merge_configs(config, {"metadata": made.metadata})
        result = await graph.ainvoke(input, config, request_key=made.request, **options)
        asked = _questions_in(result)
        pauses = (
            plan.pause_before,
            plan.pause_after,
            *map(options.get, ("interrupt_before", "interrupt_after")),
        )
        if (asked or any(pauses)) and await _has_moved_on(graph, config, asked):
            result = await graph.ainvoke(None, config, **options)
        return result


def _by_field(context: Any) -> Any:
    """So that a client or a lock in one field hides no change in another."""
    fields = fields_of(type(context))
    return {name: getattr(context, name, None) for name in fields} if fields else context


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
