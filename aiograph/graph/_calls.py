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

        If the call is cancelled, so are its nodes. A saver keeps the work that had finished, and the thread
        can be continued.

        Args:
            input: The values to start from. `None` continues a paused or failed thread, and
                `Command(resume=answer)` answers its question.
            config: With a saver it names the thread, as `{"configurable": {"thread_id": "1"}}`. It may also
                have `recursion_limit` (the most steps), `max_concurrency`, `metadata`, `tags` and
                `callbacks`.
            stream_mode: With any mode but `"values"`, the result is the list of chunks that `astream` yields.
            version: `"v2"` returns a `GraphOutput`, whose `value` has the type of the graph's output.
            subgraphs: With another `stream_mode`, include the chunks of subgraphs.
            context: What nodes get as `runtime.context`, such as a user's id or a client. It is never stored.
            output_keys: The keys of the state to give. With one key as a string, its value alone.
            interrupt_before: Nodes to pause before, or `"*"` for all.
            interrupt_after: Nodes to pause after, or `"*"` for all.
            durability: When steps are stored: `"async"` (the default) while later steps run, `"sync"` before
                the next step, or `"exit"` only when the run ends.
            request_key: A call that repeats this key on its thread gets the first call's result, or continues
                that call if it did not finish.
            on_busy: `"wait"` or `"reject"`, if another run holds the thread. The default is that of
                `compile`.
            busy_timeout: The most seconds to wait for the thread.
            on_unfinished: `"restart"` or `"reject"`, if new input reaches a paused or failed thread.
            control: A `RunControl`. After its `request_drain()`, the run stops at the end of the step.
            budget: A `Budget` for the usage that nodes report.
            debug: Print each step's tasks and writes.
            print_mode: Stream modes whose chunks are printed.
            progress: Show a live view in the terminal.

        Returns:
            The state as a dict. If the run paused on questions, they are under `"__interrupt__"`.

        Raises:
            Exception: A node's own error, with a note that names the node.
            InvalidUpdateError: An update has the wrong type, or two in one step write a key without a
                reducer.
            GraphRecursionError: The run took more than `recursion_limit` steps.
            EmptyInputError: The input is `None`, and there is nothing to continue.
            UnknownInterruptError: The answer matches no pending question.
            ThreadBusyError: Another run holds the thread, and the wait is over or was not allowed.
            UnfinishedThreadError: The thread is unfinished, and `on_unfinished` is `"reject"`.
            GraphDrained: The `control` stopped the run.
            BudgetExceededError: The `budget` is spent, and work is left.
            StorageError: The saver could not read or write.

        Example:
            state = await graph.ainvoke({"text": "Hello"}, {"configurable": {"thread_id": "1"}})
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
        """Run to the end or to a pause, and return the state.

        If the call is cancelled, so are its nodes. A saver keeps the work that had finished, and the thread
        can be continued.

        A sync node that is alone in its step runs on the caller's thread.

        Args:
            input: The values to start from. `None` continues a paused or failed thread, and
                `Command(resume=answer)` answers its question.
            config: With a saver it names the thread, as `{"configurable": {"thread_id": "1"}}`. It may also
                have `recursion_limit` (the most steps), `max_concurrency`, `metadata`, `tags` and
                `callbacks`.
            stream_mode: With any mode but `"values"`, the result is the list of chunks that `stream` yields.
            version: `"v2"` returns a `GraphOutput`, whose `value` has the type of the graph's output.
            subgraphs: With another `stream_mode`, include the chunks of subgraphs.
            context: What nodes get as `runtime.context`, such as a user's id or a client. It is never stored.
            output_keys: The keys of the state to give. With one key as a string, its value alone.
            interrupt_before: Nodes to pause before, or `"*"` for all.
            interrupt_after: Nodes to pause after, or `"*"` for all.
            durability: When steps are stored: `"async"` (the default) while later steps run, `"sync"` before
                the next step, or `"exit"` only when the run ends.
            request_key: A call that repeats this key on its thread gets the first call's result, or continues
                that call if it did not finish.
            on_busy: `"wait"` or `"reject"`, if another run holds the thread. The default is that of
                `compile`.
            busy_timeout: The most seconds to wait for the thread.
            on_unfinished: `"restart"` or `"reject"`, if new input reaches a paused or failed thread.
            control: A `RunControl`. After its `request_drain()`, the run stops at the end of the step.
            budget: A `Budget` for the usage that nodes report.
            debug: Print each step's tasks and writes.
            print_mode: Stream modes whose chunks are printed.
            progress: Show a live view in the terminal.

        Returns:
            The state as a dict. If the run paused on questions, they are under `"__interrupt__"`.

        Raises:
            Exception: A node's own error, with a note that names the node.
            InvalidUpdateError: An update has the wrong type, or two in one step write a key without a
                reducer.
            GraphRecursionError: The run took more than `recursion_limit` steps.
            EmptyInputError: The input is `None`, and there is nothing to continue.
            UnknownInterruptError: The answer matches no pending question.
            ThreadBusyError: Another run holds the thread, and the wait is over or was not allowed.
            UnfinishedThreadError: The thread is unfinished, and `on_unfinished` is `"reject"`.
            GraphDrained: The `control` stopped the run.
            BudgetExceededError: The `budget` is spent, and work is left.
            StorageError: The saver could not read or write.

        Example:
            state = graph.invoke({"text": "Hello"}, {"configurable": {"thread_id": "1"}})
        """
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

        Closing the stream cancels the run.

        Args:
            input: The values to start from. `None` continues a paused or failed thread, and
                `Command(resume=answer)` answers its question.
            config: With a saver it names the thread, as `{"configurable": {"thread_id": "1"}}`. It may also
                have `recursion_limit` (the most steps), `max_concurrency`, `metadata`, `tags` and
                `callbacks`.
            stream_mode: One mode or a list. `"updates"` (the default) gives `{node: update}` for each task,
                `"values"` the state after each step, `"messages"` a model's `(token, metadata)`, and
                `"custom"` what nodes give their `writer`. `"tools"`, `"tasks"`, `"checkpoints"` and `"debug"`
                report each tool call, each task, each snapshot, or both of the last two.
            subgraphs: Include the chunks of subgraphs.
            version: With `"v2"`, every chunk is a dict of `type` (its mode), `ns` and `data`.
            context: What nodes get as `runtime.context`, such as a user's id or a client. It is never stored.
            output_keys: The keys of the state to give. With one key as a string, its value alone.
            interrupt_before: Nodes to pause before, or `"*"` for all.
            interrupt_after: Nodes to pause after, or `"*"` for all.
            durability: When steps are stored: `"async"` (the default) while later steps run, `"sync"` before
                the next step, or `"exit"` only when the run ends.
            request_key: A call that repeats this key on its thread gets the first call's result, or continues
                that call if it did not finish.
            on_busy: `"wait"` or `"reject"`, if another run holds the thread. The default is that of
                `compile`.
            busy_timeout: The most seconds to wait for the thread.
            on_unfinished: `"restart"` or `"reject"`, if new input reaches a paused or failed thread.
            control: A `RunControl`. After its `request_drain()`, the run stops at the end of the step.
            budget: A `Budget` for the usage that nodes report.
            debug: Print each step's tasks and writes.
            print_mode: Stream modes whose chunks are printed.
            progress: Show a live view in the terminal.

        Yields:
            Each chunk. With a list of modes it is `(mode, data)`. `subgraphs=True` puts a namespace first,
            which is `()` for this graph itself.

        Raises:
            Exception: A node's own error, with a note that names the node.
            InvalidUpdateError: An update has the wrong type, or two in one step write a key without a
                reducer.
            GraphRecursionError: The run took more than `recursion_limit` steps.
            EmptyInputError: The input is `None`, and there is nothing to continue.
            UnknownInterruptError: The answer matches no pending question.
            ThreadBusyError: Another run holds the thread, and the wait is over or was not allowed.
            UnfinishedThreadError: The thread is unfinished, and `on_unfinished` is `"reject"`.
            GraphDrained: The `control` stopped the run.
            BudgetExceededError: The `budget` is spent, and work is left.
            StorageError: The saver could not read or write.

        Example:
            async for chunk in graph.astream({"text": "Hello"}, config, version="v2"):
                print(chunk["type"], chunk["data"])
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
        """Run, and yield chunks as they are made. A step starts only once the chunks before it are taken.

        Closing the stream cancels the run.

        Args:
            input: The values to start from. `None` continues a paused or failed thread, and
                `Command(resume=answer)` answers its question.
            config: With a saver it names the thread, as `{"configurable": {"thread_id": "1"}}`. It may also
                have `recursion_limit` (the most steps), `max_concurrency`, `metadata`, `tags` and
                `callbacks`.
            stream_mode: One mode or a list. `"updates"` (the default) gives `{node: update}` for each task,
                `"values"` the state after each step, `"messages"` a model's `(token, metadata)`, and
                `"custom"` what nodes give their `writer`. `"tools"`, `"tasks"`, `"checkpoints"` and `"debug"`
                report each tool call, each task, each snapshot, or both of the last two.
            subgraphs: Include the chunks of subgraphs.
            version: With `"v2"`, every chunk is a dict of `type` (its mode), `ns` and `data`.
            context: What nodes get as `runtime.context`, such as a user's id or a client. It is never stored.
            output_keys: The keys of the state to give. With one key as a string, its value alone.
            interrupt_before: Nodes to pause before, or `"*"` for all.
            interrupt_after: Nodes to pause after, or `"*"` for all.
            durability: When steps are stored: `"async"` (the default) while later steps run, `"sync"` before
                the next step, or `"exit"` only when the run ends.
            request_key: A call that repeats this key on its thread gets the first call's result, or continues
                that call if it did not finish.
            on_busy: `"wait"` or `"reject"`, if another run holds the thread. The default is that of
                `compile`.
            busy_timeout: The most seconds to wait for the thread.
            on_unfinished: `"restart"` or `"reject"`, if new input reaches a paused or failed thread.
            control: A `RunControl`. After its `request_drain()`, the run stops at the end of the step.
            budget: A `Budget` for the usage that nodes report.
            debug: Print each step's tasks and writes.
            print_mode: Stream modes whose chunks are printed.
            progress: Show a live view in the terminal.

        Yields:
            Each chunk. With a list of modes it is `(mode, data)`. `subgraphs=True` puts a namespace first,
            which is `()` for this graph itself.

        Raises:
            Exception: A node's own error, with a note that names the node.
            InvalidUpdateError: An update has the wrong type, or two in one step write a key without a
                reducer.
            GraphRecursionError: The run took more than `recursion_limit` steps.
            EmptyInputError: The input is `None`, and there is nothing to continue.
            UnknownInterruptError: The answer matches no pending question.
            ThreadBusyError: Another run holds the thread, and the wait is over or was not allowed.
            UnfinishedThreadError: The thread is unfinished, and `on_unfinished` is `"reject"`.
            GraphDrained: The `control` stopped the run.
            BudgetExceededError: The `budget` is spent, and work is left.
            StorageError: The saver could not read or write.

        Example:
            for chunk in graph.stream({"text": "Hello"}, config, version="v2"):
                print(chunk["type"], chunk["data"])
        """
        return consuming.read_sync(
            self._stream(input, config, stream_mode, subgraphs, version, options), input
        )
