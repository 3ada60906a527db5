"""Running a compiled graph: invoke, stream and batch, each with its sync twin."""

from __future__ import annotations

from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Callable,
    Generator,
    Iterable,
    Mapping,
    Sequence,
    Sized,
)
from contextlib import aclosing
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, Generic, Literal, TypeAlias, TypeVar, Unpack, cast

from typing_extensions import TypedDict

from aiograph._context import current
from aiograph._engine import batching, consuming
from aiograph._engine.claims import place_of
from aiograph._engine.options import merge_configs, parse_options
from aiograph._engine.plan import HasPlan, OnBusy, OnUnfinished
from aiograph._engine.run import Run, Task
from aiograph._engine.runner import execute, new_run
from aiograph._engine.stream import Stream, call_result, check_version
from aiograph._waits import iterate, run_blocking
from aiograph.limits import Budget
from aiograph.runtime import RunControl
from aiograph.types import All, Command, Durability, StreamMode
from aiograph.typing import ContextT, InputT

Config: TypeAlias = Mapping[str, Any] | None
Modes: TypeAlias = StreamMode | Sequence[StreamMode]
Version: TypeAlias = Literal["v1", "v2"]


class CallArguments(TypedDict, Generic[ContextT], total=False):
    context: ContextT | Mapping[str, Any] | None
    print_mode: Modes
    output_keys: str | Sequence[str] | None
    interrupt_before: All | Sequence[str] | None
    interrupt_after: All | Sequence[str] | None
    durability: Durability | None
    control: RunControl | None
    budget: Budget | None
    debug: bool | None
    progress: bool
    on_busy: OnBusy | None
    busy_timeout: float | None
    on_unfinished: OnUnfinished | None
    request_key: str | None


_F = TypeVar("_F")


class _PlacedWhenCalled(partial[Any]):
    """An async method that, inside a node, takes its number among the node's subgraphs when it is called.

    Its first line may run much later: in `gather(*map(graph.ainvoke, inputs))`, only the calls are in the
    node's own code, and so in a fixed order. As a `partial`, it still counts as a coroutine function.
    """

    def __get__(self, graph: object, owner: type | None = None) -> Any:
        return self if graph is None else MethodType(self, graph)

    def __call__(self, graph: Any, /, input: Any, config: Any = None, **options: Any) -> Any:
        if current.get() is not None and "_place" not in options:
            options["_place"] = place_of(graph._plan, config, input)
        return self.func(graph, input, config, **options)


def _placed_when_called(method: _F) -> _F:
    return cast(_F, update_wrapper(_PlacedWhenCalled(method), method))  # type: ignore[arg-type]


class Invocable(HasPlan, Generic[InputT, ContextT]):
    stream_mode: Modes = "updates"
    """What `stream` yields when a call does not say."""

    def _run(self, input: Any, config: Config, options: Any) -> Run:
        plan, place, observers = self._plan, options.pop("_place", None), options.pop("_observers", ())
        run = new_run(plan, config, parse_options(plan, options), place or place_of(plan, config, input))
        run.observers += observers
        return run

    def _stream(
        self, input: Any, config: Config, modes: Modes | None, subgraphs: bool, version: Version, options: Any
    ) -> Callable[[], Stream]:
        if current.get() is not None and "_place" not in options:
            options["_place"] = place_of(self._plan, config, input)
        modes = modes or self.stream_mode
        return lambda: Stream(self._run(input, config, options), modes, subgraphs=subgraphs, version=version)

    @_placed_when_called
    async def ainvoke(
        self,
        input: InputT | Command[Any] | None,
        config: Config = None,
        *,
        stream_mode: Modes = "values",
        version: Version = "v1",
        subgraphs: bool = False,
        **options: Unpack[CallArguments[ContextT]],
    ) -> Any:
        """Run to the end or to a pause, and return the state.

        An input of `None` continues the thread, and `Command(resume=...)` answers its question. With another
        `stream_mode`, the result is the list of chunks. Cancelling the call cancels and awaits its tasks,
        stores those that had finished, and leaves the thread ready to resume.
        """
        if stream_mode != "values":
            stream = self.astream(
                input, config, stream_mode=stream_mode, version=version, subgraphs=subgraphs, **options
            )
            async with aclosing(stream):
                return [chunk async for chunk in stream]
        check_version(version)
        run = self._run(input, config, options)
        await execute(run, input)
        return call_result(run, version)

    def invoke(
        self,
        input: InputT | Command[Any] | None,
        config: Config = None,
        *,
        stream_mode: Modes = "values",
        version: Version = "v1",
        subgraphs: bool = False,
        **options: Unpack[CallArguments[ContextT]],
    ) -> Any:
        """`ainvoke` for sync code. A sync node that is alone in its step runs on the caller's thread."""
        if stream_mode != "values":
            return [
                *self.stream(
                    input, config, stream_mode=stream_mode, version=version, subgraphs=subgraphs, **options
                )
            ]
        check_version(version)
        run = self._run(input, config, options)
        run.alone = True
        run_blocking(execute(run, input))
        return call_result(run, version)

    def astream(
        self,
        input: InputT | Command[Any] | None,
        config: Config = None,
        *,
        stream_mode: Modes | None = None,
        subgraphs: bool = False,
        version: Version = "v1",
        **options: Unpack[CallArguments[ContextT]],
    ) -> AsyncGenerator[Any, None]:
        """Run, and yield chunks as they are made. A step starts only once the chunks before it are taken.

        With a list of modes a chunk is `(mode, data)`; `subgraphs=True` puts its namespace first. With
        `version="v2"` it is a dict of `type`, `ns` and `data`. Closing the stream cancels the run.
        """
        return consuming.read(self._stream(input, config, stream_mode, subgraphs, version, options), input)

    def stream(
        self,
        input: InputT | Command[Any] | None,
        config: Config = None,
        *,
        stream_mode: Modes | None = None,
        subgraphs: bool = False,
        version: Version = "v1",
        **options: Unpack[CallArguments[ContextT]],
    ) -> Generator[Any, None, None]:
        """`astream` for sync code."""
        return consuming.read_sync(
            self._stream(input, config, stream_mode, subgraphs, version, options), input
        )

    def abatch_as_completed(
        self,
        inputs: Iterable[InputT | Command[Any] | None] | AsyncIterable[InputT | Command[Any] | None],
        config: Config | Sequence[Config] = None,
        *,
        return_exceptions: bool = False,
        max_concurrency: int | None = None,
        name: str | None = None,
        key: Callable[[InputT], str | int] | None = None,
        only_failed: bool = False,
        rerun_from: str | None = None,
        progress: bool = False,
        **options: Any,
    ) -> AsyncGenerator[tuple[int, Any], None]:
        """Run each input, and yield `(index, result)` as each ends. Lazy inputs take constant memory.

        Args:
            inputs: One input for each run.
            config: One config, or one for each input.
            return_exceptions: Give an item's error as its result, instead of raising it.
            max_concurrency: The most runs at once.
            name: Gives each input a thread, so that running the batch again returns the finished results
                and continues the rest. It warns with `StaleResultsWarning` if other code has made them.
            key: Gives an input of a named batch its identity, wherever it stands. Without it, that is its
                index. Either way, an input whose content has changed runs afresh.
            only_failed: Run only the failed items of a named batch. Finished ones still give their results.
                The others give none, and are `None` in the list of `abatch`.
            rerun_from: A node. Each item of a named batch runs again from the first step that ran it, once
                for the same code, `context` and `configurable`. So a rerun that was stopped can be repeated.
            progress: Show a live view.
            **options: As for `ainvoke`. A `budget` is shared by all items.

        Raises:
            BudgetExceededError: After the results of the items that have finished. With
                `return_exceptions` and inputs that have a length, it is the result of each other item.

        Example:
            graph.abatch_as_completed(documents, name="march", key=lambda document: document["path"])
        """
        from aiograph.graph._named_batch import Choice, NamedBatch, raising_at_the_end

        choice = Choice(key, only_failed, rerun_from)
        if name is None and any(choice):
            raise ValueError("key=, only_failed= and rerun_from= are for a batch with a name. Pass name=.")
        configs = config if isinstance(config, Sequence) else None
        if configs is not None and isinstance(inputs, Sized) and len(configs) != len(inputs):
            raise ValueError(
                f"There are {len(inputs)} inputs but {len(configs)} configs. Give one, or one each."
            )
        shared: Any = config if configs is None else next(iter(configs), None)
        limits = None if max_concurrency is None else {"max_concurrency": max_concurrency}
        limit = merge_configs(self._plan.config, shared, limits).get("max_concurrency")
        limit = limit or (max(len(inputs), 1) if isinstance(inputs, Sized) else batching.LAZY_CONCURRENCY)

        in_order = isinstance(task := current.get(), Task) and not task.races  # Its runs start in turn.

        def start(index: int, input: Any) -> Any:
            if configs is not None and index >= len(configs):
                raise ValueError(f"There are more inputs than the {len(configs)} configs.")
            own = shared if configs is None else configs[index]
            place: Any = {"_place": place_of(self._plan, own, input, races=False)} if in_order else {}
            return self.ainvoke(input, own, **options, **place)

        if name is not None and configs is not None:
            raise ValueError("A batch with a name chooses its own threads. Give it one config, not a list.")
        if progress:
            from aiograph._engine.progress import Board

            board = Board(len(inputs) if isinstance(inputs, Sized) else None, is_batch=True)
            options["_observers"] = (board,)
        returns_halts = return_exceptions and isinstance(inputs, Sized)  # Lazy inputs may have no end.
        if name is None:
            results = batching.as_completed(
                inputs, start, limit, return_exceptions, returns_halts=returns_halts
            )
        else:
            results = NamedBatch(self, name, shared, options, choice).results(
                inputs, limit, returns_halts=returns_halts
            )
        if progress:
            results = board.follow(results)
        if name is not None and not return_exceptions:
            results = raising_at_the_end(results)
        return results

    def batch_as_completed(
        self,
        inputs: Iterable[InputT | Command[Any] | None],
        config: Config | Sequence[Config] = None,
        **options: Any,
    ) -> Generator[tuple[int, Any], None, None]:
        """`abatch_as_completed` for sync code. Async nodes make progress only while it is being read."""
        return iterate(self.abatch_as_completed(inputs, config, **options))

    async def abatch(
        self,
        inputs: Iterable[InputT | Command[Any] | None],
        config: Config | Sequence[Config] = None,
        **options: Any,
    ) -> list[Any]:
        """The results of `abatch_as_completed`, which has the same arguments, in the order of `inputs`."""
        inputs = [*inputs]
        results: list[Any] = [None] * len(inputs)
        async with aclosing(self.abatch_as_completed(inputs, config, **options)) as completed:
            async for index, result in completed:
                results[index] = result
        return results

    def batch(
        self,
        inputs: Iterable[InputT | Command[Any] | None],
        config: Config | Sequence[Config] = None,
        **options: Any,
    ) -> list[Any]:
        """`abatch` for sync code."""
        return run_blocking(self.abatch(inputs, config, **options))
