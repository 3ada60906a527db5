"""The builder: name the nodes and the edges, then `compile()`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    Protocol,
    Self,
    TypeAlias,
    Unpack,
    overload,
)

from typing_extensions import TypedDict, TypeVar

from aiograph._engine.actions import Policies, check_action
from aiograph._engine.options import check_choice, pause_targets
from aiograph._engine.plan import HasPlan, OnBusy, OnUnfinished
from aiograph._suggest import suggest
from aiograph.constants import END, INTERRUPT, START
from aiograph.graph import _compiler
from aiograph.graph._compiled import CompiledStateGraph
from aiograph.graph._declared import key_names
from aiograph.graph._specs import (
    Blueprint,
    BranchSpec,
    NodeSpec,
    annotations_of,
    command_targets,
    literal_names,
    name_of,
    plain_name,
)
from aiograph.types import All, CachePolicy, RetryPolicy, TimeoutPolicy, TracePolicy
from aiograph.typing import ContextT, InputT, OutputT, StateT

if TYPE_CHECKING:
    from aiograph.cache.base import BaseCache
    from aiograph.checkpoint.base import BaseCheckpointSaver
    from aiograph.limits import Limit
    from aiograph.store.base import BaseStore

__all__ = ["CompiledStateGraph", "StateGraph"]

_T = TypeVar("_T")
_C = TypeVar("_C")
_I = TypeVar("_I")
_T_contra = TypeVar("_T_contra", contravariant=True)


class _Invokable(Protocol):
    def ainvoke(self, input: Any, config: Any = ..., /) -> Any: ...


class _TakesMore(Protocol[_T_contra]):
    def __call__(self, state: _T_contra, /, *args: Any, **kwargs: Any) -> Any: ...


# A lambda's parameter is inferred from the plain callable.
_Action: TypeAlias = Callable[[_T], Any] | _TakesMore[_T] | _Invokable | Mapping[str, Any]


class _EarlyNames(TypedDict, total=False):
    config_schema: Any
    input: Any
    output: Any


class _PolicyArguments(TypedDict, total=False):
    retry_policy: RetryPolicy | Sequence[RetryPolicy] | None
    cache_policy: CachePolicy | None
    error_handler: Callable[..., Any] | None
    timeout: float | timedelta | TimeoutPolicy | None
    limit: Limit | Sequence[Limit] | None


class _NodeArguments(_PolicyArguments, total=False):
    defer: bool
    metadata: Mapping[str, Any] | None
    destinations: Mapping[str, str] | Sequence[str] | None
    trace_policy: TracePolicy | None
    echo: bool
    former_names: Sequence[str]
    task_queue: str | None
    reads: Collection[str] | None
    writes: Collection[str] | None


class StateGraph(Blueprint, Generic[StateT, ContextT, InputT, OutputT]):
    """A graph whose nodes read a shared state and return partial updates to it.

    Add nodes and edges, then call `compile()`. The methods that add something return the builder, so they can
    be chained.

    Args:
        state_schema: A `TypedDict`, a dataclass, a Pydantic model or plain `dict`. A write replaces a key's
            value, unless the key is `Annotated[T, reducer]`: then it becomes `reducer(old, new)`.
        context_schema: The class of the `context` that a call passes and nodes get as `runtime.context`.
        input_schema: A class with the keys that a call takes. The default is the state.
        output_schema: A class with the keys that a call returns. The default is the state.

    Raises:
        TypeError: `state_schema` is not a class.

    Example:
        class State(TypedDict):
            text: str

        builder = StateGraph(State).add_node("shout", lambda state: {"text": state["text"].upper()})
        graph = builder.add_edge(START, "shout").compile()
        assert graph.invoke({"text": "hi"}) == {"text": "HI"}
    """

    if TYPE_CHECKING:

        @overload  # A plain `dict` says nothing of the state.
        def __init__(
            self,
            state_schema: type[dict[Any, Any]],
            context_schema: type[ContextT] | None = None,
            *,
            input_schema: type[InputT] | None = None,
            output_schema: type[OutputT] | None = None,
            **early: Unpack[_EarlyNames],
        ) -> None: ...

        # Without an `output_schema`, a call returns the state. pyright gives a variable of `self` no default.
        # fmt: off
        @overload
        def __init__(
            self: StateGraph[_T, Any, Any, _T], state_schema: type[_T], context_schema: None = None,
            *, input_schema: None = None, output_schema: None = None,
        ) -> None: ...
        @overload
        def __init__(
            self: StateGraph[_T, _C, Any, _T], state_schema: type[_T], context_schema: type[_C],
            *, input_schema: None = None, output_schema: None = None,
        ) -> None: ...
        @overload
        def __init__(
            self: StateGraph[_T, Any, _I, _T], state_schema: type[_T], context_schema: None = None,
            *, input_schema: type[_I], output_schema: None = None,
        ) -> None: ...
        @overload
        def __init__(
            self: StateGraph[_T, _C, _I, _T], state_schema: type[_T], context_schema: type[_C],
            *, input_schema: type[_I], output_schema: None = None,
        ) -> None: ...
        # fmt: on

        @overload
        def __init__(
            self,
            state_schema: type[StateT],
            context_schema: type[ContextT] | None = None,
            *,
            input_schema: type[InputT] | None = None,
            output_schema: type[OutputT] | None = None,
            **early: Unpack[_EarlyNames],
        ) -> None: ...

    def __init__(
        self,
        state_schema: type[Any],
        context_schema: type[Any] | None = None,
        *,
        input_schema: type[Any] | None = None,
        output_schema: type[Any] | None = None,
        **early: Any,
    ) -> None:
        if not isinstance(state_schema, type) and not hasattr(state_schema, "__origin__"):
            raise TypeError(
                f"The state schema must be a class, such as a TypedDict, not {state_schema!r:.100}."
            )
        super().__init__(
            state_schema,
            context_schema or early.pop("config_schema", None),
            input_schema or early.pop("input", None),
            output_schema or early.pop("output", None),
        )
        _refuse_unknown("StateGraph", early, ("context_schema", "input_schema", "output_schema"))

    @overload
    def add_node(
        self,
        node: str | _Action[StateT],
        action: _Action[StateT] | None = None,
        *,
        input_schema: None = None,
        **options: Unpack[_NodeArguments],
    ) -> Self: ...

    @overload
    def add_node(
        self,
        node: str | _Action[_T],
        action: _Action[_T] | None = None,
        *,
        input_schema: type[_T],
        **options: Unpack[_NodeArguments],
    ) -> Self: ...

    def add_node(self, node: Any, action: Any = None, *, input_schema: Any = None, **options: Any) -> Self:
        """Add `action` under a name, or a lone action under its own name.

        Args:
            node: The node's name, or the action itself.
            action: A sync or async function, a compiled graph or a LangChain `Runnable`. A function takes the
                state and returns an update, a `Command` or `None`. It may also have parameters named
                `config`, `runtime`, `writer` and `store`.
            input_schema: The class of what it receives, where that is not the graph's state.
            retry_policy: When to run it again after an error. Of several, the first that matches counts.
            cache_policy: Reuse its result for an equal input. The graph needs a `cache`.
            timeout: Seconds for one attempt, or a `TimeoutPolicy`. Only async code can have one.
            error_handler: Runs in its place once its retries are used up. A parameter annotated with
                `NodeError` gets the error.
            limit: One or more `Limit`s on how many attempts run at once, or how often.
            defer: Hold it back until nothing else is due.
            destinations: The nodes that its `Command`s may lead to. A dict gives each a label for drawings.
            metadata: Added to the metadata of its config and its traces.
            trace_policy: Changes what LangChain's callbacks record of its input and output.
            echo: For a subgraph. With `False` it returns only its own writes, and not its whole state.
            former_names: Its earlier names, so that threads stored before a rename can go on.
            task_queue: On Temporal, the workers of this queue run it. Elsewhere it has no effect.
            reads: The keys that it reads; the default is all. It gets copies of only these, and can start
                early under `compile(overlap=True)`.
            writes: The keys that it writes; the default is all. A write to another key, or a command that
                leads outside its `destinations`, then raises `InvalidUpdateError`.

        Returns:
            The builder.

        Raises:
            ValueError: The name is taken or reserved.
            TypeError: The action cannot be run, or an option is unknown.

        Example:
            async def summarize(state):
                return {"text": state["text"][:100]}

            builder.add_node(summarize, retry_policy=RetryPolicy(max_attempts=5), timeout=30)
        """
        if not isinstance(node, str):
            if action is not None:
                raise TypeError(f"A node's name must be a string, not {node!r}.")
            node, action = name_of(node), node
            if node is None:
                raise TypeError("A mapping of actions needs a name: add_node(name, mapping).")
        name = plain_name(node)
        self._check_new_name(name)
        if action is None:
            raise TypeError(f"The node {name!r} has no action. Call add_node({name!r}, function).")
        check_action(action, f"The node {name!r}")
        input_schema = input_schema or options.pop("input", None)
        if "retry" in options:
            options["retry_policy"] = options.pop("retry")
        _refuse_unknown("add_node", options, _NodeArguments.__annotations__)
        if not options.get("echo", True) and not isinstance(action, HasPlan):
            raise ValueError(f"echo=False is for a compiled graph, which the node {name!r} is not.")
        if (queue := options.get("task_queue")) is not None and not (isinstance(queue, str) and queue):
            raise TypeError(f"The task_queue of {name!r} must be a name, such as 'gpu', not {queue!r}.")
        annotated, returns = annotations_of(action)
        ends = options.get("destinations")
        if not isinstance(ends, Mapping):
            ends = dict.fromkeys(ends or command_targets(returns))
        former = options.get("former_names", ())
        self.nodes[name] = NodeSpec(
            action,
            input_schema or annotated,
            _policies(options),
            metadata=options.get("metadata"),
            ends=ends,
            defer=options.get("defer", False),
            echo=options.get("echo", True),
            former_names=[former] if isinstance(former, str) else former,
            trace_policy=options.get("trace_policy"),
            task_queue=queue,
            reads=key_names("reads", name, options.get("reads")),
            writes=key_names("writes", name, options.get("writes")),
        )
        return self

    def _check_new_name(self, name: str) -> None:
        if name in self.nodes:
            raise ValueError(f"The node {name!r} is already present. Give the second one another name.")
        if name in (START, END, INTERRUPT, "", "__copy__", "__input__", "__metadata__"):
            raise ValueError(
                f"The node name {name!r} is reserved. Choose another, such as {name.strip('_') or 'a'!r}."
            )
        if ":" in name or "|" in name:
            allowed = name.replace(":", "_").replace("|", "_")
            raise ValueError(
                f"':' and '|' are reserved in node names. Call {name!r} {allowed!r}, for example."
            )

    def set_node_defaults(self, **policies: Unpack[_PolicyArguments]) -> Self:
        """Set the policies of every node of this graph that does not set its own.

        Args:
            retry_policy: When to run a node again after an error. Of several, the first that matches counts.
            cache_policy: Reuse its result for an equal input. The graph needs a `cache`.
            timeout: Seconds for one attempt, or a `TimeoutPolicy`. Only async code can have one.
            error_handler: Runs in its place once its retries are used up. A parameter annotated with
                `NodeError` gets the error.
            limit: One or more `Limit`s on how many attempts run at once, or how often.

        Returns:
            The builder.

        Example:
            builder.set_node_defaults(retry_policy=RetryPolicy(max_attempts=5))
        """
        _refuse_unknown("set_node_defaults", policies, _PolicyArguments.__annotations__)
        self._defaults = _policies(policies).over(self._defaults)
        return self

    def add_edge(
        self, start_key: str | Sequence[str], end_key: str, *, wait: Literal["all", "taken"] = "all"
    ) -> Self:
        """Run `end_key` after `start_key`. From a list of nodes, run it once after all of them.

        Args:
            start_key: A node's name, `START`, or a list of names.
            end_key: A node's name, or `END`.
            wait: With `"taken"`, wait only for those of a list that have run or can still be reached.

        Returns:
            The builder.

        Raises:
            ValueError: The edge starts at `END`, leads to `START`, or has several targets.

        Example:
            builder.add_edge(START, "draft").add_edge("draft", "review")
        """
        check_choice("wait", wait, Literal["all", "taken"])
        if not isinstance(end_key, str):
            raise ValueError(
                f"An edge leads to one node's name, not to {end_key!r:.100}. Add an edge for each target."
            )
        if not isinstance(start_key, str | list | tuple | set | frozenset):
            raise TypeError(f"An edge starts at a node's name or a list of names, not at {start_key!r:.100}.")
        sources = (start_key,) if isinstance(start_key, str) else tuple(start_key)
        sources, target = tuple(dict.fromkeys(map(plain_name, sources))), plain_name(end_key)
        if END in sources:
            raise ValueError("No edge can start at END. Did you swap the arguments?")
        if target == START:
            raise ValueError("No edge can lead to START. Lead it to the first node instead.")
        if not sources:
            raise ValueError(f"The join into {target!r} has no sources.")
        if len(sources) == 1:
            self.edges.add((sources[0], target))
        else:
            self._joins[tuple(sorted(sources, key=str)), target] = wait
        return self

    def add_conditional_edges(
        self,
        source: str,
        path: Callable[..., Any] | _Invokable,
        path_map: Mapping[Any, str] | Sequence[str] | None = None,
    ) -> Self:
        """After `source`, go where the router `path` says.

        Args:
            source: A node's name, or `START`. The router sees the state with this node's writes.
            path: The router: a sync or async function of the state. It returns a node's name, `END`, a
                `Send`, or a list of those.
            path_map: A dict from its answers to names, or a list of the names that it may give.

        Returns:
            The builder.

        Raises:
            ValueError: `source` has this router already.

        Example:
            builder.add_conditional_edges("review", lambda state: END if state["text"] else "draft")
        """
        check_action(path, f"The router of {source!r}")
        annotated, returns = annotations_of(path)
        given = path_map or literal_names(returns)
        pairs = given.items() if isinstance(given, Mapping) else ((name, name) for name in given)
        ends: dict[Hashable, str] = {answer: plain_name(name) for answer, name in pairs}
        routers = self.branches.setdefault(plain_name(source), {})
        name = name_of(path) or "condition"
        if any(spec.path is path for spec in routers.values()):
            raise ValueError(f"The router {name!r} is already present on {source!r}.")
        routers[f"{name}_{len(routers)}" if name in routers else name] = BranchSpec(
            path, ends or None, annotated
        )
        return self

    def add_sequence(self, nodes: Iterable[_Action[StateT] | tuple[str, _Action[StateT]]]) -> Self:
        """Add nodes, with an edge from each to the next. The first still needs an edge that leads to it.

        Args:
            nodes: Each is an action, or a `(name, action)` pair.

        Returns:
            The builder.

        Raises:
            ValueError: There are no nodes, or a name is taken.

        Example:
            StateGraph(State).add_sequence([draft, review]).add_edge(START, "draft")
        """
        previous = None
        for node in nodes:
            self.add_node(*node) if isinstance(node, tuple) else self.add_node(node)
            name = next(reversed(self.nodes))
            if previous is not None:
                self.add_edge(previous, name)
            previous = name
        if previous is None:
            raise ValueError("add_sequence needs at least one node.")
        return self

    def set_entry_point(self, key: str) -> Self:
        """The same as `add_edge(START, key)`.

        Args:
            key: The name of a node to run first.

        Returns:
            The builder.

        Example:
            builder.set_entry_point("draft")
        """
        return self.add_edge(START, key)

    def set_conditional_entry_point(
        self, path: Callable[..., Any] | _Invokable, path_map: Mapping[Any, str] | Sequence[str] | None = None
    ) -> Self:
        """The same as `add_conditional_edges(START, path, path_map)`.

        Args:
            path: The router: a sync or async function of the state. It returns a node's name, `END`, a
                `Send`, or a list of those.
            path_map: A dict from its answers to names, or a list of the names that it may give.

        Returns:
            The builder.

        Example:
            builder.set_conditional_entry_point(lambda state: "review" if state["text"] else "draft")
        """
        return self.add_conditional_edges(START, path, path_map)

    def set_finish_point(self, key: str) -> Self:
        """The same as `add_edge(key, END)`.

        Args:
            key: The name of a node that ends the run.

        Returns:
            The builder.

        Example:
            builder.set_finish_point("review")
        """
        return self.add_edge(key, END)

    def validate(self, interrupt: Sequence[str] | None = None) -> Self:
        """Check the nodes and edges. `compile()` does this too.

        Args:
            interrupt: More names that must be those of nodes.

        Returns:
            The builder.

        Raises:
            ValueError: A name is that of no node, or no edge leaves `START`.

        Example:
            builder.validate()
        """
        _compiler.check_wiring(self)
        pause_targets("interrupt", interrupt, self.nodes)
        return self

    def compile(
        self,
        checkpointer: BaseCheckpointSaver | bool | None = None,
        *,
        cache: BaseCache | None = None,
        store: BaseStore | None = None,
        interrupt_before: All | Sequence[str] | None = None,
        interrupt_after: All | Sequence[str] | None = None,
        debug: bool = False,
        name: str | None = None,
        strict: bool = False,
        on_busy: OnBusy = "wait",
        busy_timeout: float | None = None,
        on_unfinished: OnUnfinished = "restart",
        overlap: bool = False,
    ) -> CompiledStateGraph[StateT, ContextT, InputT, OutputT]:
        """Check the graph and make it runnable. Later changes to the builder do not reach the result.

        Args:
            checkpointer: A saver, which stores each step so that threads can pause and go on. A subgraph uses
                its parent's: there `True` keeps its state from call to call, and `False` stores none.
            cache: Where nodes with a `CachePolicy` keep their results.
            store: Long-term memory that all threads share. Nodes get it as `store`.
            interrupt_before: Nodes to pause before, or `"*"` for all. `invoke(None, config)` goes on.
            interrupt_after: Nodes to pause after, or `"*"` for all.
            debug: Print each step's tasks and writes.
            name: What traces and stored threads call it. Give each graph that shares a saver its own.
            strict: Make a write to an unknown key an error. Otherwise it is dropped with a warning.
            on_busy: Whether a call waits if another run holds its thread, or raises `ThreadBusyError`.
            busy_timeout: The most seconds to wait for a thread. The default is the saver's.
            on_unfinished: Whether new input on a paused or failed thread starts again at the entry, or raises
                `UnfinishedThreadError`.
            overlap: Start a node that declares `reads` as soon as it is certain to be due and no node before
                it can still write those keys. The state and the history stay the same.

        Returns:
            The graph, ready for `invoke`, `stream` and `batch`.

        Raises:
            ValueError: An edge or a pause names an unknown node, or no edge leaves `START`.
            TypeError: `checkpointer`, `store` or `cache` is not an instance of its kind.

        Example:
            graph = builder.compile(InMemorySaver(), interrupt_before=["review"])
        """
        check_choice("on_busy", on_busy, OnBusy)
        check_choice("on_unfinished", on_unfinished, OnUnfinished)
        _compiler.check_wiring(self)
        plan = replace(
            _compiler.make_plan(self, self._schema()),
            name=name or "LangGraph",
            pause_before=pause_targets("interrupt_before", interrupt_before, self.nodes),
            pause_after=pause_targets("interrupt_after", interrupt_after, self.nodes),
            debug=debug,
            strict=strict,
            overlap=overlap,
            on_busy=on_busy,
            busy_timeout=busy_timeout,
            on_unfinished=on_unfinished,
        )
        graph: CompiledStateGraph[StateT, ContextT, InputT, OutputT] = CompiledStateGraph(
            plan, self._frozen()
        )
        graph.checkpointer, graph.store, graph.cache = checkpointer, store, cache
        return graph

    def _frozen(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update({k: v.copy() if isinstance(v, dict | set) else v for k, v in vars(self).items()})
        twin.branches = {source: specs.copy() for source, specs in self.branches.items()}
        return twin


def _policies(options: Mapping[str, Any]) -> Policies:
    names = ("retry_policy", "cache_policy", "timeout", "error_handler", "limit")
    return Policies.of(*map(options.get, names))


def _refuse_unknown(caller: str, given: Iterable[str], known: Iterable[str]) -> None:
    for name in given:
        if name not in known:
            raise TypeError(f"{caller}() does not take the argument {name!r}. {suggest(name, known)}")
