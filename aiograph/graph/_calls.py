"""Running a compiled graph: invoke, stream and batch, each with its sync twin."""

from __future__ import annotations

from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Generator,
    Iterable,
    Mapping,
    Sequence,
    Sized,
)
from contextlib import aclosing
from typing import Any, Generic, Literal, TypeAlias, Unpack

from typing_extensions import TypedDict

from aiograph._bridge import run_sync
from aiograph._engine import batching, reading
from aiograph._engine.claims import calling_task
from aiograph._engine.loop import execute
from aiograph._engine.options import merge_configs, parse_options
from aiograph._engine.plan import HasPlan, OnBusy, OnUnfinished
from aiograph._engine.run import Run
from aiograph._engine.stream import Stream, typed, with_interrupts
from aiograph.graph._named_batch import named_batch, raising_at_the_end
from aiograph.runtime import RunControl
from aiograph.types import All, Command, Durability, GraphOutput, StreamMode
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
    debug: bool | None
    progress: bool
    on_busy: OnBusy | None
    busy_timeout: float | None
    on_unfinished: OnUnfinished | None
    request_key: str | None


class Calls(HasPlan, Generic[InputT, ContextT]):
    stream_mode: Modes = "updates"
    """What `stream` yields when a call does not say."""

    def _run(self, config: Config, options: Any) -> Run:
        return Run(self._plan, config, parse_options(self._plan, options), calling_task(config))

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
        run = self._run(config, options)
        _check(version, subgraphs)
        await execute(run, input)
        return _result(run, version)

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
        run = self._run(config, options)
        _check(version, subgraphs)
        run.alone = True
        run_sync(execute(run, input))
        return _result(run, version)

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
        modes = stream_mode or self.stream_mode
        return reading.read(
            lambda: Stream(self._run(config, options), modes, subgraphs=subgraphs, version=version), input
        )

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
        modes = stream_mode or self.stream_mode
        return reading.read_sync(
            lambda: Stream(self._run(config, options), modes, subgraphs=subgraphs, version=version), input
        )

    def abatch_as_completed(
        self,
        inputs: Iterable[InputT | Command[Any] | None] | AsyncIterable[InputT | Command[Any] | None],
        config: Config | Sequence[Config] = None,
        *,
        return_exceptions: bool = False,
        max_concurrency: int | None = None,
        name: str | None = None,
        progress: bool = False,
        **options: Any,
    ) -> AsyncGenerator[tuple[int, Any], None]:
        """Run each input, and yield `(index, result)` as each ends. Lazy inputs take constant memory.

        `config` is one config or one for each input. A batch with a `name` gives each input a thread, so
        running it again returns the finished results and continues the rest. `progress` shows a live view.
        """
        configs = config if isinstance(config, Sequence) else None
        if configs is not None and isinstance(inputs, Sized) and len(configs) != len(inputs):
            raise ValueError(
                f"There are {len(inputs)} inputs but {len(configs)} configs. Give one, or one each."
            )
        shared: Any = config if configs is None else next(iter(configs), None)
        limits = None if max_concurrency is None else {"max_concurrency": max_concurrency}
        limit = merge_configs(self._plan.config, shared, limits).get("max_concurrency")
        limit = limit or (max(len(inputs), 1) if isinstance(inputs, Sized) else batching.LAZY_CONCURRENCY)

        def start(index: int, input: Any) -> Any:
            if configs is not None and index >= len(configs):
                raise ValueError(f"There are more inputs than the {len(configs)} configs.")
            return self.ainvoke(input, shared if configs is None else configs[index], **options)

        if name is not None and configs is not None:
            raise ValueError("A batch with a name chooses its own threads. Give it one config, not a list.")
        if progress:
            from aiograph._engine.progress import Board

            board = Board(len(inputs) if isinstance(inputs, Sized) else None, is_batch=True)
            options["_observers"] = (board,)
        if name is None:
            results = batching.as_completed(inputs, start, limit, return_exceptions)
        else:
            results = named_batch(self, name, inputs, shared, limit, options)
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
        return batching.iterate(self.abatch_as_completed(inputs, config, **options))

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
        return run_sync(self.abatch(inputs, config, **options))


def _check(version: str, subgraphs: bool) -> None:
    if version not in ("v1", "v2"):
        raise ValueError(f"version is 'v1' or 'v2', not {version!r}.")
    if subgraphs:
        raise TypeError(
            "subgraphs=True shapes a stream's chunks. Use it with stream(), or give a stream_mode."
        )


def _result(run: Run, version: Version) -> Any:
    if version == "v1":
        return with_interrupts(run.output(), [*run.interrupts])
    return GraphOutput(typed(run, run.plan.output_schema, run.output()), tuple(run.interrupts))
