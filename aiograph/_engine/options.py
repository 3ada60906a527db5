"""One call's arguments and config, checked and merged with the graph's and the enclosing task's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from aiograph._core.schema import builder_of
from aiograph._engine.plan import OnBusy, OnUnfinished, Plan
from aiograph._suggest import suggest
from aiograph.types import Durability, RunnableConfig

if TYPE_CHECKING:
    from aiograph.cache.base import BaseCache
    from aiograph.limits import Budget
    from aiograph.runtime import RunControl
    from aiograph.store.base import BaseStore

RECURSION_LIMIT = 10_007
TASK_KEY = "__aiograph_task"
"""In a node's `configurable`: its task, for a graph that it invokes from a thread without its context."""
SERVER_KEY = "__aiograph_server"
"""In `configurable`: the `ServerInfo` of a run that a server started."""
POSITION_KEYS = ("checkpoint_id", "thread_ts", "checkpoint_ns", "checkpoint_map", TASK_KEY)
NO_CONFIG: RunnableConfig = {"configurable": {}}

_TOP_LEVEL = frozenset(
    (
        "configurable",
        "metadata",
        "tags",
        "callbacks",
        "recursion_limit",
        "max_concurrency",
        "run_name",
        "run_id",
    )
)


@dataclass(slots=True)
class Options:
    """The keyword arguments of a call. `None` leaves the choice to the graph or the enclosing run."""

    context: Any = None
    interrupt_before: Any = None
    interrupt_after: Any = None
    durability: Durability | None = None
    control: RunControl | None = None
    budget: Budget | None = None
    debug: bool | None = None
    print_mode: Any = ()
    progress: bool = False
    output_keys: Any = None
    on_busy: OnBusy | None = None
    busy_timeout: float | None = None
    on_unfinished: OnUnfinished | None = None
    request_key: str | None = None
    adopts: bool = False
    """Whether the call only continues what a dead process left, and so passes no pause."""
    seen: frozenset[str] | None = None
    """For a call that was queued elsewhere: the ids of the checkpoint and the questions that it met."""
    wakes: int | None = None
    """For a call that only answers waits: the epoch in which its thread was found able to go on."""


DEFAULTS = Options()
_PUBLIC = [name for name in Options.__slots__ if name not in ("adopts", "seen", "wakes")]


def parse_options(plan: Plan, given: dict[str, Any]) -> Options:
    if not given:
        return DEFAULTS
    if (early := given.pop("checkpoint_during", None)) is not None:
        given.setdefault("durability", "async" if early else "exit")
    for name in given:
        if name not in _PUBLIC:
            raise TypeError(f"A call does not take the argument {name!r}. {suggest(name, _PUBLIC)}")
    options = Options(**given)
    check_choice("durability", options.durability, Durability)
    check_choice("on_busy", options.on_busy, OnBusy)
    check_choice("on_unfinished", options.on_unfinished, OnUnfinished)
    if not isinstance(options.request_key, str | None):
        raise TypeError(f"request_key must be a string, not {options.request_key!r}. Pass str(key).")
    if options.budget is not None:
        from aiograph.limits import Budget

        if not isinstance(options.budget, Budget):
            raise TypeError(f"budget must be a Budget, such as Budget(cost=5), not {options.budget!r}.")
    if options.interrupt_before is not None:
        options.interrupt_before = pause_targets("interrupt_before", options.interrupt_before, plan.nodes)
    if options.interrupt_after is not None:
        options.interrupt_after = pause_targets("interrupt_after", options.interrupt_after, plan.nodes)
    if isinstance(options.context, dict) and (build := builder_of(plan.context_schema)) is not None:
        options.context = build(options.context)
    if (keys := options.output_keys) is not None:
        options.output_keys = keys if isinstance(keys, str) else tuple(keys)
        for key in [keys] if isinstance(keys, str) else keys:
            if key not in plan.schema.keys:
                raise ValueError(f"output_keys has the unknown key {key!r}. {suggest(key, plan.schema.keys)}")
    return options


class Settings(NamedTuple):
    """What a run's tasks work under. A graph that is called inside a node inherits it."""

    store: BaseStore | None
    cache: BaseCache | None
    context: Any = None
    control: RunControl | None = None
    durability: Durability = "async"
    max_concurrency: int | None = None
    recursion_limit: int = RECURSION_LIMIT
    user: str = ""
    """The caller that a server has named. The run has only that caller's part of any store or cache."""
    budgets: tuple[Budget, ...] = ()


def settings_of(
    plan: Plan, config: RunnableConfig, options: Options, outer: Settings | None, is_subgraph: bool
) -> Settings:
    if (
        outer is None
        and config is NO_CONFIG
        and options is DEFAULTS
        and plan.store is None
        and plan.cache is None
    ):
        return _UNSET
    outer = outer or _UNSET
    store, user = plan.store, outer.user
    if (server := config["configurable"].get(SERVER_KEY)) is not None:
        user = user or server.owner
    if user and store is not None:
        from aiograph.store._private import store_for

        store = store_for(user, store)
    return Settings(
        outer.store if store is None else store,
        outer.cache if plan.cache is None else plan.cache,
        outer.context if options.context is None else options.context,
        options.control or outer.control,
        outer.durability if is_subgraph else options.durability or "async",
        config.get("max_concurrency", outer.max_concurrency),
        config.get("recursion_limit", outer.recursion_limit),
        user,
        outer.budgets if options.budget is None else (*{*outer.budgets, options.budget},),
    )


_UNSET = Settings(None, None)


def check_choice(name: str, value: Any, choices: Any) -> None:
    if value is not None and value not in get_args(choices):
        raise ValueError(f"{name} cannot be {value!r}. {suggest(value, get_args(choices))}")


def pause_targets(argument: str, given: str | Iterable[str] | None, nodes: Iterable[str]) -> frozenset[str]:
    if given == "*":
        return frozenset(nodes)
    names = frozenset([given] if isinstance(given, str) else given or ())
    for name in names.difference(nodes):
        raise ValueError(f"{argument} names the unknown node {name!r}. {suggest(name, nodes)}")
    return names


def merge_configs(*configs: Mapping[str, Any] | None) -> RunnableConfig:
    """A new config in which later values win. Unknown keys belong to `configurable`."""
    merged: RunnableConfig = {"configurable": {}}
    for config in configs:
        if config is None:
            continue
        if not isinstance(config, Mapping):
            raise TypeError(
                f"A config is a dict such as {{'configurable': {{'thread_id': '1'}}}}, not {config!r}."
            )
        for key, value in config.items():
            if value is None:
                continue
            if key == "configurable":
                merged[key].update(value)
            elif key not in _TOP_LEVEL:
                merged["configurable"].setdefault(key, value)
            elif key == "metadata":
                merged[key] = {**merged.get(key, {}), **value}
            elif key == "tags":
                merged[key] = [*dict.fromkeys((*merged.get(key, ()), *value))]
            elif key == "callbacks" and key in merged:
                merged[key] = _merge_callbacks(merged[key], value)
            elif key in ("recursion_limit", "max_concurrency") and (not isinstance(value, int) or value < 1):
                raise ValueError(f"{key} must be a whole number of at least 1, not {value!r}.")
            else:
                merged[key] = value
    return merged


def _merge_callbacks(first: Any, second: Any) -> Any:
    """Each side is a list of LangChain handlers or a manager. A manager knows its parent run, so it stays."""
    if isinstance(first, list) and isinstance(second, list):
        return [*first, *(handler for handler in second if handler not in first)]
    manager, other = (first, second) if isinstance(second, list) else (second, first)
    manager = manager.copy()
    for handler in other if isinstance(other, list) else other.inheritable_handlers:
        manager.add_handler(handler, inherit=True)
    return manager


def thread_of(config: RunnableConfig) -> str:
    thread_id = config["configurable"].get("thread_id")
    if thread_id is None or thread_id == "":
        near = [key for key in config["configurable"] if "thread" in str(key).lower() and key != "thread_id"]
        raise ValueError(
            "This graph has a checkpointer, so the call needs a thread_id: "
            "pass config={'configurable': {'thread_id': '1'}}."
            + (f" Did you mean 'thread_id' instead of {near[0]!r}?" if near else "")
        )
    return str(thread_id)


def checkpoint_of(config: Mapping[str, Any]) -> str | None:
    configurable = config.get("configurable", config)
    checkpoint_id = configurable.get("checkpoint_id") or configurable.get("thread_ts")
    return None if checkpoint_id is None else str(checkpoint_id)
