"""Running a compiled graph: invoke and stream, each with its sync twin."""

# mypy takes one mode, which is a string, for a possible sequence of modes.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

from collections.abc import (
    AsyncGenerator,
    Callable,
    Generator,
    Mapping,
    Sequence,
)
from contextlib import aclosing
from functools import partial, update_wrapper
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar, Unpack, cast, overload

from typing_extensions import TypedDict

from aiograph._context import current
from aiograph._engine import consuming
from aiograph._engine.claims import place_of
from aiograph._engine.options import parse_options
from aiograph._engine.plan import HasPlan, OnBusy, OnUnfinished
from aiograph._engine.run import Run
from aiograph._engine.runner import execute, new_run
from aiograph._engine.stream import Stream, call_result, check_version
from aiograph._waits import run_blocking
from aiograph.limits import Budget
from aiograph.runtime import RunControl
from aiograph.types import All, Command, Durability, GraphOutput, StreamMode
from aiograph.typing import ContextT, InputT, OutputT, StateT

if TYPE_CHECKING:
    from aiograph.types import (
        CheckpointStreamPart,
        CustomStreamPart,
        DebugStreamPart,
        MessagesStreamPart,
        TasksStreamPart,
        ToolsStreamPart,
        UpdatesStreamPart,
        ValuesStreamPart,
    )

    _DetailMode: TypeAlias = Literal["tasks", "checkpoints", "debug", "tools"]
    _Details: TypeAlias = TasksStreamPart | CheckpointStreamPart | DebugStreamPart | ToolsStreamPart
    _Parts: TypeAlias = (
        ValuesStreamPart[StateT] | UpdatesStreamPart | MessagesStreamPart | CustomStreamPart | _Details
    )
    Input: TypeAlias = InputT | Command[Any] | None

Config: TypeAlias = Mapping[str, Any] | None
Modes: TypeAlias = StreamMode | Sequence[StreamMode]
Version: TypeAlias = Literal["v1", "v2"]


class RunArguments(TypedDict, Generic[ContextT], total=False):
    context: ContextT | Mapping[str, Any] | None
    print_mode: Modes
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


class CallArguments(RunArguments[ContextT], total=False):
    output_keys: str | Sequence[str] | None


class _StreamArguments(CallArguments[ContextT], total=False):
    subgraphs: bool


class InvokeArguments(_StreamArguments[ContextT], total=False):
    stream_mode: Modes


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


class Invocable(HasPlan, Generic[StateT, ContextT, InputT, OutputT]):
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

    if TYPE_CHECKING:
        # fmt: off
        @overload
        async def ainvoke(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v1"] = "v1",
            **options: Unpack[InvokeArguments[ContextT]],
        ) -> Any: ...
        @overload
        async def ainvoke(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Literal["values"] = "values", subgraphs: bool = False,
            **options: Unpack[RunArguments[ContextT]],
        ) -> GraphOutput[OutputT]: ...
        @overload
        async def ainvoke(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Literal["values"] = "values", **options: Unpack[_StreamArguments[ContextT]],
        ) -> GraphOutput[Any]: ...
        @overload
        async def ainvoke(
            self, input: Input[InputT], config: Config = None, *, version: Version,
            **options: Unpack[InvokeArguments[ContextT]],
        ) -> Any: ...
        # fmt: on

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

    if TYPE_CHECKING:
        # fmt: off
        @overload
        def invoke(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v1"] = "v1",
            **options: Unpack[InvokeArguments[ContextT]],
        ) -> Any: ...
        @overload
        def invoke(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Literal["values"] = "values", subgraphs: bool = False,
            **options: Unpack[RunArguments[ContextT]],
        ) -> GraphOutput[OutputT]: ...
        @overload
        def invoke(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Literal["values"] = "values", **options: Unpack[_StreamArguments[ContextT]],
        ) -> GraphOutput[Any]: ...
        @overload
        def invoke(
            self, input: Input[InputT], config: Config = None, *, version: Version,
            **options: Unpack[InvokeArguments[ContextT]],
        ) -> Any: ...
        # fmt: on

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

    if TYPE_CHECKING:  # The modes choose the parts. `subgraphs` and `output_keys` bring other states.
        # fmt: off
        @overload
        def astream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v1"] = "v1",
            stream_mode: Modes | None = None, **options: Unpack[_StreamArguments[ContextT]],
        ) -> AsyncGenerator[Any, None]: ...
        @overload
        def astream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Literal["updates"] | None = None, **options: Unpack[_StreamArguments[ContextT]],
        ) -> AsyncGenerator[UpdatesStreamPart, None]: ...
        @overload
        def astream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Literal["values"], subgraphs: Literal[False] = False,
            **options: Unpack[RunArguments[ContextT]],
        ) -> AsyncGenerator[ValuesStreamPart[StateT], None]: ...
        @overload
        def astream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Literal["values"], **options: Unpack[_StreamArguments[ContextT]],
        ) -> AsyncGenerator[ValuesStreamPart, None]: ...
        @overload
        def astream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Literal["messages"], **options: Unpack[_StreamArguments[ContextT]],
        ) -> AsyncGenerator[MessagesStreamPart, None]: ...
        @overload
        def astream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Literal["custom"], **options: Unpack[_StreamArguments[ContextT]],
        ) -> AsyncGenerator[CustomStreamPart, None]: ...
        @overload
        def astream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: _DetailMode, **options: Unpack[_StreamArguments[ContextT]],
        ) -> AsyncGenerator[_Details, None]: ...
        @overload
        def astream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Sequence[Literal["updates", "custom"]],
            **options: Unpack[_StreamArguments[ContextT]],
        ) -> AsyncGenerator[UpdatesStreamPart | CustomStreamPart, None]: ...
        @overload
        def astream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Sequence[Literal["messages", "custom"]],
            **options: Unpack[_StreamArguments[ContextT]],
        ) -> AsyncGenerator[MessagesStreamPart | CustomStreamPart, None]: ...
        @overload
        def astream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Sequence[Literal["updates", "messages", "custom"]],
            **options: Unpack[_StreamArguments[ContextT]],
        ) -> AsyncGenerator[UpdatesStreamPart | MessagesStreamPart | CustomStreamPart, None]: ...
        @overload
        def astream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Modes | None, subgraphs: Literal[False] = False,
            **options: Unpack[RunArguments[ContextT]],
        ) -> AsyncGenerator[_Parts[StateT], None]: ...
        @overload
        def astream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Modes | None, **options: Unpack[_StreamArguments[ContextT]],
        ) -> AsyncGenerator[_Parts[Any], None]: ...
        @overload
        def astream(
            self, input: Input[InputT], config: Config = None, *, version: Version,
            stream_mode: Modes | None = None, **options: Unpack[_StreamArguments[ContextT]],
        ) -> AsyncGenerator[Any, None]: ...
        # fmt: on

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

    if TYPE_CHECKING:
        # fmt: off
        @overload
        def stream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v1"] = "v1",
            stream_mode: Modes | None = None, **options: Unpack[_StreamArguments[ContextT]],
        ) -> Generator[Any, None, None]: ...
        @overload
        def stream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Literal["updates"] | None = None, **options: Unpack[_StreamArguments[ContextT]],
        ) -> Generator[UpdatesStreamPart, None, None]: ...
        @overload
        def stream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Literal["values"], subgraphs: Literal[False] = False,
            **options: Unpack[RunArguments[ContextT]],
        ) -> Generator[ValuesStreamPart[StateT], None, None]: ...
        @overload
        def stream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Literal["values"], **options: Unpack[_StreamArguments[ContextT]],
        ) -> Generator[ValuesStreamPart, None, None]: ...
        @overload
        def stream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Literal["messages"], **options: Unpack[_StreamArguments[ContextT]],
        ) -> Generator[MessagesStreamPart, None, None]: ...
        @overload
        def stream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Literal["custom"], **options: Unpack[_StreamArguments[ContextT]],
        ) -> Generator[CustomStreamPart, None, None]: ...
        @overload
        def stream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: _DetailMode, **options: Unpack[_StreamArguments[ContextT]],
        ) -> Generator[_Details, None, None]: ...
        @overload
        def stream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Sequence[Literal["updates", "custom"]],
            **options: Unpack[_StreamArguments[ContextT]],
        ) -> Generator[UpdatesStreamPart | CustomStreamPart, None, None]: ...
        @overload
        def stream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Sequence[Literal["messages", "custom"]],
            **options: Unpack[_StreamArguments[ContextT]],
        ) -> Generator[MessagesStreamPart | CustomStreamPart, None, None]: ...
        @overload
        def stream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Sequence[Literal["updates", "messages", "custom"]],
            **options: Unpack[_StreamArguments[ContextT]],
        ) -> Generator[UpdatesStreamPart | MessagesStreamPart | CustomStreamPart, None, None]: ...
        @overload
        def stream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Modes | None, subgraphs: Literal[False] = False,
            **options: Unpack[RunArguments[ContextT]],
        ) -> Generator[_Parts[StateT], None, None]: ...
        @overload
        def stream(
            self, input: Input[InputT], config: Config = None, *, version: Literal["v2"],
            stream_mode: Modes | None, **options: Unpack[_StreamArguments[ContextT]],
        ) -> Generator[_Parts[Any], None, None]: ...
        @overload
        def stream(
            self, input: Input[InputT], config: Config = None, *, version: Version,
            stream_mode: Modes | None = None, **options: Unpack[_StreamArguments[ContextT]],
        ) -> Generator[Any, None, None]: ...
        # fmt: on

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
