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
_C = TypeVar("_C", default=Any)
_I = TypeVar("_I", default=Any)
_T_contra = TypeVar("_T_contra", contravariant=True)


class _Invokable(Protocol):
    def ainvoke(self, input: Any, config: Any = ..., /) -> Any: ...


class _TakesMore(Protocol[_T_contra]):
    def __call__(self, state: _T_contra, /, *args: Any, **kwargs: Any) -> Any: ...


# A lambda's parameter is inferred from the plain callable.
_Action: TypeAlias = Callable[[_T], Any] | _TakesMore[_T] | _Invokable | Mapping[str, Any]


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

    `state_schema` is a `TypedDict`, a dataclass, a Pydantic model or plain `dict`. `input_schema` and
    `output_schema` narrow the keys that a call takes and returns. Every builder method returns the builder.
    """

    if TYPE_CHECKING:

        @overload
        def __init__(
            self: StateGraph[_T, _C, _I, _T],
            state_schema: type[_T],
            context_schema: type[_C] | None = None,
            *,
            input_schema: type[_I] | None = None,
            output_schema: None = None,
        ) -> None: ...

        @overload
        def __init__(
            self,
            state_schema: type[StateT],
            context_schema: type[ContextT] | None = None,
            *,
            input_schema: type[InputT] | None = None,
            output_schema: type[OutputT] | None = None,
            config_schema: Any = None,
            input: Any = None,
            output: Any = None,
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

        `defer` holds the node back until nothing else is due. `echo=False` makes a subgraph return only its
        own writes. `former_names` lets threads stored before a rename resume. `destinations` says where the
        node's commands may lead. `retry_policy`, `cache_policy`, `timeout`, `error_handler` and `limit` are
        its policies. On Temporal, the workers of its `task_queue` execute it; elsewhere it runs in place.

        `reads` and `writes` list the keys that it uses, as in `reads=["text"], writes=["summary"]`; one that
        is left out means all keys. The node gets copies of only its `reads`. With `writes`, a write to
        another key, or a command that leads outside its `destinations`, raises `InvalidUpdateError`. Such
        a node can start early under `compile(overlap=True)`.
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
        """Set the policies of every node of this graph that does not set its own."""
        _refuse_unknown("set_node_defaults", policies, _PolicyArguments.__annotations__)
        self._defaults = _policies(policies).over(self._defaults)
        return self

    def add_edge(
        self, start_key: str | Sequence[str], end_key: str, *, wait: Literal["all", "taken"] = "all"
    ) -> Self:
        """Run `end_key` after `start_key`. From a list of nodes, run it once after all of them.

        With `wait="taken"`, such a join waits only for the sources that have run or can still be reached.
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
        """After `source`, go where the router `path` says: a name, `END`, a `Send`, or a list of those.

        `path_map` translates its answers into names, or lists the names that it may give.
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
        """Add nodes, each an action or a (name, action) pair, with an edge from each to the next."""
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
        """The same as `add_edge(START, key)`."""
        return self.add_edge(START, key)

    def set_conditional_entry_point(
        self, path: Callable[..., Any] | _Invokable, path_map: Mapping[Any, str] | Sequence[str] | None = None
    ) -> Self:
        """The same as `add_conditional_edges(START, path, path_map)`."""
        return self.add_conditional_edges(START, path, path_map)

    def set_finish_point(self, key: str) -> Self:
        """The same as `add_edge(key, END)`."""
        return self.add_edge(key, END)

    def validate(self, interrupt: Sequence[str] | None = None) -> Self:
        """Raise `ValueError` for an unknown node or a missing entry. `compile()` does this too."""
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

        On a subgraph, `checkpointer=True` keeps its state from call to call and `False` stores none.
        `strict` makes a write to an unknown key an error. `on_busy` and `busy_timeout` say what a call does
        when another holds its thread, and `on_unfinished` whether a paused or failed thread takes new input.

        With `overlap`, a node that declares `reads` starts as soon as it is certain to be due and no node
        before it can still write those keys. The state and the history stay the same.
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
