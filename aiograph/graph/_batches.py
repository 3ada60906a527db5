"""Running a compiled graph on many inputs."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Sequence, Sized
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, Unpack, overload

from aiograph._context import current
from aiograph._engine import batching
from aiograph._engine.claims import place_of
from aiograph._engine.options import merge_configs
from aiograph._engine.run import Task
from aiograph._waits import iterate, run_blocking
from aiograph.graph._calls import Config, Invocable, InvokeArguments, RunArguments
from aiograph.types import Command, GraphOutput
from aiograph.typing import ContextT, InputT, OutputT, StateT

if TYPE_CHECKING:
    from aiograph.graph._calls import Input

    _Inputs: TypeAlias = Iterable[Input[InputT]]
    _LazyInputs: TypeAlias = _Inputs[InputT] | AsyncIterable[Input[InputT]]
    _Configs: TypeAlias = Config | Sequence[Config]

    class _OutputArguments(RunArguments[ContextT], total=False):
        """With only these, every item of a batch gives the graph's output."""

        max_concurrency: int | None
        name: str | None
        key: Callable[[Any], str | int] | None
        rerun_from: str | None

    class BatchArguments(_OutputArguments[ContextT], InvokeArguments[ContextT], total=False):
        return_exceptions: bool
        only_failed: bool
        checkpoint_during: bool | None

    class _AnyCallArguments(TypedDict, total=False):
        budget: Any
        busy_timeout: Any
        checkpoint_during: Any
        context: Any
        control: Any
        debug: Any
        durability: Any
        interrupt_after: Any
        interrupt_before: Any
        on_busy: Any
        on_unfinished: Any
        output_keys: Any
        print_mode: Any
        progress: Any
        request_key: Any
        stream_mode: Any
        subgraphs: Any
        version: Any

    class _AnyArguments(_AnyCallArguments, total=False):
        """The names of `BatchArguments`, for a caller whose values have wider types, such as `str`."""

        key: Any
        max_concurrency: Any
        name: Any
        only_failed: Any
        rerun_from: Any
        return_exceptions: Any


class Batching(Invocable[StateT, ContextT, InputT, OutputT]):
    if TYPE_CHECKING:
        # fmt: off
        @overload
        def abatch_as_completed(
            self, inputs: _LazyInputs[InputT], config: _Configs = None, *, version: Literal["v1"] = "v1",
            **options: Unpack[BatchArguments[ContextT]],
        ) -> AsyncGenerator[tuple[int, Any], None]: ...
        @overload
        def abatch_as_completed(
            self, inputs: _LazyInputs[InputT], config: _Configs = None, *, version: Literal["v2"],
            **options: Unpack[_OutputArguments[ContextT]],
        ) -> AsyncGenerator[tuple[int, GraphOutput[OutputT]], None]: ...
        @overload
        def abatch_as_completed(
            self, inputs: _LazyInputs[InputT], config: _Configs = None, **options: Unpack[_AnyArguments],
        ) -> AsyncGenerator[tuple[int, Any], None]: ...
        # fmt: on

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
            name: Gives each input a thread, so that running the batch again returns the finished results and
                continues the rest. It warns with `StaleResultsWarning` if other code has made them.
            key: Gives an input of a named batch its identity, wherever it stands. Without it, that is its
                index. Either way, an input whose content has changed runs afresh.
            only_failed: Run only the failed items of a named batch. Finished ones still give their results.
                The others give nothing.
            rerun_from: A node. Each item of a named batch runs again from the first step that ran it, once
                for the same code, `context` and `configurable`. So a rerun that was stopped can be repeated.
            progress: Show a live view.
            **options: Those of `ainvoke`, such as `context` and `version`. All items share a `budget`.

        Yields:
            The index of an input, and what `ainvoke` returns for it.

        Raises:
            Exception: The error of an item. A named batch first runs all the others.
            BudgetExceededError: The budget is spent. The results of finished items come first. With
                `return_exceptions` and inputs that have a length, it is the result of each unfinished item
                instead.

        Example:
            documents = [{"text": "Hello"}, {"text": "Goodbye"}]
            async for index, state in graph.abatch_as_completed(documents, name="march"):
                print(index, state)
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

    if TYPE_CHECKING:
        # fmt: off
        @overload
        def batch_as_completed(
            self, inputs: _Inputs[InputT], config: _Configs = None, *, version: Literal["v1"] = "v1",
            **options: Unpack[BatchArguments[ContextT]],
        ) -> Generator[tuple[int, Any], None, None]: ...
        @overload
        def batch_as_completed(
            self, inputs: _Inputs[InputT], config: _Configs = None, *, version: Literal["v2"],
            **options: Unpack[_OutputArguments[ContextT]],
        ) -> Generator[tuple[int, GraphOutput[OutputT]], None, None]: ...
        @overload
        def batch_as_completed(
            self, inputs: _Inputs[InputT], config: _Configs = None, **options: Unpack[_AnyArguments],
        ) -> Generator[tuple[int, Any], None, None]: ...
        # fmt: on

    def batch_as_completed(
        self,
        inputs: Iterable[InputT | Command[Any] | None],
        config: Config | Sequence[Config] = None,
        **options: Any,
    ) -> Generator[tuple[int, Any], None, None]:
        """Run each input, and yield `(index, result)` as each ends. Lazy inputs take constant memory.

        Async nodes make progress only while it is being read.

        Args:
            inputs: One input for each run.
            config: One config, or one for each input.
            return_exceptions: Give an item's error as its result, instead of raising it.
            max_concurrency: The most runs at once.
            name: Gives each input a thread, so that running the batch again returns the finished results and
                continues the rest. It warns with `StaleResultsWarning` if other code has made them.
            key: Gives an input of a named batch its identity, wherever it stands. Without it, that is its
                index. Either way, an input whose content has changed runs afresh.
            only_failed: Run only the failed items of a named batch. Finished ones still give their results.
                The others give nothing.
            rerun_from: A node. Each item of a named batch runs again from the first step that ran it, once
                for the same code, `context` and `configurable`. So a rerun that was stopped can be repeated.
            progress: Show a live view.
            **options: Those of `invoke`, such as `context` and `version`. All items share a `budget`.

        Yields:
            The index of an input, and what `invoke` returns for it.

        Raises:
            Exception: The error of an item. A named batch first runs all the others.
            BudgetExceededError: The budget is spent. The results of finished items come first. With
                `return_exceptions` and inputs that have a length, it is the result of each unfinished item
                instead.

        Example:
            documents = [{"text": "Hello"}, {"text": "Goodbye"}]
            for index, state in graph.batch_as_completed(documents, name="march"):
                print(index, state)
        """
        return iterate(self.abatch_as_completed(inputs, config, **options))

    if TYPE_CHECKING:
        # fmt: off
        @overload
        async def abatch(
            self, inputs: _Inputs[InputT], config: _Configs = None, *, version: Literal["v1"] = "v1",
            **options: Unpack[BatchArguments[ContextT]],
        ) -> list[Any]: ...
        @overload
        async def abatch(
            self, inputs: _Inputs[InputT], config: _Configs = None, *, version: Literal["v2"],
            **options: Unpack[_OutputArguments[ContextT]],
        ) -> list[GraphOutput[OutputT]]: ...
        @overload
        async def abatch(
            self, inputs: _Inputs[InputT], config: _Configs = None, **options: Unpack[_AnyArguments],
        ) -> list[Any]: ...
        # fmt: on

    async def abatch(
        self,
        inputs: Iterable[InputT | Command[Any] | None],
        config: Config | Sequence[Config] = None,
        **options: Any,
    ) -> list[Any]:
        """Run the inputs concurrently, and return their results in the same order.

        Args:
            inputs: One input for each run.
            config: One config, or one for each input.
            return_exceptions: Give an item's error as its result, instead of raising it.
            max_concurrency: The most runs at once.
            name: Gives each input a thread, so that running the batch again returns the finished results and
                continues the rest. It warns with `StaleResultsWarning` if other code has made them.
            key: Gives an input of a named batch its identity, wherever it stands. Without it, that is its
                index. Either way, an input whose content has changed runs afresh.
            only_failed: Run only the failed items of a named batch. Finished ones still give their results.
                The others give `None`.
            rerun_from: A node. Each item of a named batch runs again from the first step that ran it, once
                for the same code, `context` and `configurable`. So a rerun that was stopped can be repeated.
            progress: Show a live view.
            **options: Those of `ainvoke`, such as `context` and `version`. All items share a `budget`.

        Returns:
            For each input, what `ainvoke` returns for it.

        Raises:
            Exception: The error of an item. A named batch first runs all the others.
            BudgetExceededError: The budget is spent. With `return_exceptions` and inputs that have a length,
                it is the result of each unfinished item instead.

        Example:
            documents = [{"text": "Hello"}, {"text": "Goodbye"}]
            states = await graph.abatch(documents, name="march", max_concurrency=8)
        """
        inputs = [*inputs]
        results: list[Any] = [None] * len(inputs)
        async with aclosing(self.abatch_as_completed(inputs, config, **options)) as completed:
            async for index, result in completed:
                results[index] = result
        return results

    if TYPE_CHECKING:
        # fmt: off
        @overload
        def batch(
            self, inputs: _Inputs[InputT], config: _Configs = None, *, version: Literal["v1"] = "v1",
            **options: Unpack[BatchArguments[ContextT]],
        ) -> list[Any]: ...
        @overload
        def batch(
            self, inputs: _Inputs[InputT], config: _Configs = None, *, version: Literal["v2"],
            **options: Unpack[_OutputArguments[ContextT]],
        ) -> list[GraphOutput[OutputT]]: ...
        @overload
        def batch(
            self, inputs: _Inputs[InputT], config: _Configs = None, **options: Unpack[_AnyArguments],
        ) -> list[Any]: ...
        # fmt: on

    def batch(
        self,
        inputs: Iterable[InputT | Command[Any] | None],
        config: Config | Sequence[Config] = None,
        **options: Any,
    ) -> list[Any]:
        """Run the inputs concurrently, and return their results in the same order.

        Args:
            inputs: One input for each run.
            config: One config, or one for each input.
            return_exceptions: Give an item's error as its result, instead of raising it.
            max_concurrency: The most runs at once.
            name: Gives each input a thread, so that running the batch again returns the finished results and
                continues the rest. It warns with `StaleResultsWarning` if other code has made them.
            key: Gives an input of a named batch its identity, wherever it stands. Without it, that is its
                index. Either way, an input whose content has changed runs afresh.
            only_failed: Run only the failed items of a named batch. Finished ones still give their results.
                The others give `None`.
            rerun_from: A node. Each item of a named batch runs again from the first step that ran it, once
                for the same code, `context` and `configurable`. So a rerun that was stopped can be repeated.
            progress: Show a live view.
            **options: Those of `invoke`, such as `context` and `version`. All items share a `budget`.

        Returns:
            For each input, what `invoke` returns for it.

        Raises:
            Exception: The error of an item. A named batch first runs all the others.
            BudgetExceededError: The budget is spent. With `return_exceptions` and inputs that have a length,
                it is the result of each unfinished item instead.

        Example:
            documents = [{"text": "Hello"}, {"text": "Goodbye"}]
            states = graph.batch(documents, name="march", max_concurrency=8)
        """
        results: list[Any] = run_blocking(self.abatch(inputs, config, **options))
        return results
