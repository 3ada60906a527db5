"""Attributes of LangGraph's builders and graphs that packages read or set. `install` adds them to ours."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from aiograph._core.schema import Schema
from aiograph._engine.options import pause_targets
from aiograph._engine.plan import HasPlan, Plan, plan_of
from aiograph._hints import fields_of
from aiograph.channels import EphemeralValue, UntrackedValue
from aiograph.compat._channels import BinaryOperatorAggregate, DeltaChannel, LastValue
from aiograph.graph._node import CompiledNode
from aiograph.graph._specs import Blueprint
from aiograph.graph.state import CompiledStateGraph, StateGraph


def _channels(schema: Schema) -> dict[str, Any]:
    def channel(key: str, typ: Any) -> Any:
        if (reducer := schema.reducers.get(key)) is not None:
            return reducer if isinstance(reducer, DeltaChannel) else BinaryOperatorAggregate(typ, reducer)
        return (
            EphemeralValue
            if key in schema.fleeting
            else UntrackedValue
            if key in schema.unstored
            else LastValue
        )(typ)

    return {key: channel(key, typ) for key, typ in schema.keys.items()}


class _Builder(Blueprint):
    @property
    def channels(self) -> dict[str, Any]:
        return _channels(self._schema())

    @property
    def schemas(self) -> dict[Any, dict[str, Any]]:
        schema = self._schema()
        channels = _channels(schema)
        return {
            cls: {key: channels[key] for key in fields_of(cls) or channels if key in channels}
            for cls in schema.classes
        }

    @property
    def waiting_edges(self) -> set[tuple[tuple[str, ...], str]]:
        return {*self._joins}


def _setting(field: str, read: Any = lambda value: value, write: Any = lambda _plan, value: value) -> Any:
    def assign(self: HasPlan, value: Any) -> None:
        plan = plan_of(self)
        vars(self)["_plan"] = replace(plan, **{field: write(plan, value)})

    return property(lambda self: read(getattr(plan_of(self), field)), assign)


def _listed(keys: Any) -> Any:
    return keys if isinstance(keys, str) else [*keys]


def _nodes(plan: Plan, names: Any) -> frozenset[str]:
    return pause_targets("A breakpoint", names, plan.nodes)


def _default(policy: str) -> Any:
    """A policy for every node. Policies wrap nodes when a graph is compiled, so this compiles it again."""

    def assign(self: Any, value: Any) -> None:
        again = plan_of(self.builder.set_node_defaults(**{policy: value}).compile())
        tables = {name: getattr(again, name) for name in ("nodes", "entry", "joins", "former")}
        vars(self).update({"_plan": replace(plan_of(self), **tables), policy: value})

    return property(lambda self: vars(self).get(policy), assign)


class _Graph(HasPlan):
    debug = _setting("debug")
    step_timeout = _setting("step_timeout")
    interrupt_before_nodes = _setting("pause_before", sorted, _nodes)
    interrupt_after_nodes = _setting("pause_after", sorted, _nodes)
    stream_channels = stream_channels_asis = _setting(
        "stream_keys", _listed, lambda _, keys: keys if isinstance(keys, str) else tuple(keys)
    )
    output_channels = property(lambda self: _listed(plan_of(self).output_keys))
    retry_policy, cache_policy = _default("retry_policy"), _default("cache_policy")
    stream_eager = False  # Chunks always arrive as they are made.

    @property
    def channels(self) -> dict[str, Any]:
        return _channels(self._plan.schema)

    @property
    def stream_channels_list(self) -> list[str]:
        keys = self._plan.stream_keys
        return [keys] if isinstance(keys, str) else [*keys]

    def validate(self) -> _Graph:
        return self


class _Node:
    bound = property(lambda self: getattr(self.action, "runnable", self.action))


def add_attributes() -> None:
    for target, source in ((StateGraph, _Builder), (CompiledStateGraph, _Graph), (CompiledNode, _Node)):
        for name, value in vars(source).items():
            if not name.startswith("_"):
                setattr(target, name, value)
