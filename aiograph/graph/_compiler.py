"""From a builder to a plan: all the thinking that a step would otherwise repeat."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from aiograph._core.schema import Reader, Schema
from aiograph._core.step import with_sequels
from aiograph._core.wiring import Access, Action, Join, Node, Router
from aiograph._engine.actions import NODE_PARAMETERS, Policies, make_body, to_action
from aiograph._engine.plan import HasPlan, Plan, plan_of
from aiograph._suggest import suggest
from aiograph.constants import END, ROOT, START
from aiograph.graph._declared import access_of, on_a_copy, reading
from aiograph.graph._specs import Blueprint, NodeSpec


def fixed_edges(builder: Blueprint) -> Iterator[tuple[str, str]]:
    yield from builder.edges
    for sources, target in builder._joins:
        yield from ((source, target) for source in sources)


def possible_edges(builder: Blueprint) -> Iterator[tuple[str, str | None, Any]]:
    """Where routers and commands may lead, with a label. A target of `None` could be any node."""
    for source, specs in builder.branches.items():
        for spec in specs.values():
            if spec.ends is None:
                yield source, None, None
            for answer, target in (spec.ends or {}).items():
                yield source, target, None if answer == target else answer
    for source, node in builder.nodes.items():
        yield from ((source, target, label) for target, label in (node.ends or {}).items())


def check_wiring(builder: Blueprint) -> None:
    nodes = builder.nodes
    edges = [*fixed_edges(builder), *((source, target) for source, target, _ in possible_edges(builder))]
    for source, target in edges:
        if source not in nodes and source != START:
            raise ValueError(
                f"An edge starts at the unknown node {source!r}. {suggest(source, [*nodes, START])}"
            )
        if target not in nodes and target not in (END, None):
            raise ValueError(
                f"An edge from {source!r} leads to the unknown node {target!r}. "
                + suggest(target, [*nodes, END])
            )
    if not any(source == START for source, _ in edges):
        first = next(iter(nodes), "first_node")
        raise ValueError(
            f"The graph has no entrypoint. Add an edge from START, as in add_edge(START, {first!r})."
        )


def make_plan(builder: Blueprint, schema: Schema) -> Plan:
    readers: dict[tuple[int, bool], Reader] = {}

    def reader(cls: Any, every_key: bool = False) -> Reader:
        if (id(cls), every_key) not in readers:
            readers[id(cls), every_key] = schema.reader(cls, every_key=every_key)
        return readers[id(cls), every_key]

    passing_on = Action(lambda input, _task: input, is_async=False, inline=True)
    start = Node(START, make_body(START, None, passing_on), reader(builder.state_schema))
    nodes = {}
    for order, (name, spec) in enumerate(builder.nodes.items()):
        read, access = reader(spec.input_schema or builder.state_schema), access_of(builder, name, schema)
        node = nodes[name] = _node(name, spec, builder._defaults, schema, reading(read, access), access)
        node.order = order
    everything = {START: start, **nodes}
    successors: dict[str, list[Node]] = {}
    for source, target in builder.edges:
        if target != END:
            successors.setdefault(source, []).append(nodes[target])
    for name, node in everything.items():
        node.successors = tuple(sorted(successors.get(name, ()), key=lambda node: node.order))
        own = (builder.nodes[name].input_schema if name != START else None) or builder.state_schema
        node.routers = tuple(
            Router(
                label,
                to_action(branch.path, Schema([dict])),
                reader(branch.input_schema) if branch.input_schema else reader(own, every_key=True),
                branch.ends,
                branch.path,
            )
            for label, branch in builder.branches.get(name, {}).items()
        )
    joins = [
        Join(
            nodes[target],
            frozenset(sources),
            _upstream(builder, sources, target) if wait == "taken" else None,
        )
        for (sources, target), wait in builder._joins.items()
        if target != END
    ]
    for join in joins:
        for source in join.sources:
            everything[source].joins += (join,)
    _check_subgraphs(builder, schema)
    plan = Plan(
        name="",
        schema=schema,
        nodes=nodes,
        entry=start,
        joins=tuple(joins),
        former=_former_names(builder, nodes),
        input_keys=frozenset(schema.keys_of(builder.input_schema)),
        output_keys=ROOT if schema.is_root else schema.keys_of(builder.output_schema),
        stream_keys=ROOT if schema.is_root else tuple(schema.keys),
        input_schema=builder.input_schema,
        output_schema=builder.output_schema,
        context_schema=builder.context_schema,
    )
    return with_sequels(plan)


def _node(
    name: str, spec: NodeSpec, defaults: Policies, schema: Schema, read: Reader, access: Access | None
) -> Node:
    rules = spec.policies.over(defaults)
    handler = None
    if rules.handler is not None:
        action = to_action(rules.handler, schema, parameters=(*NODE_PARAMETERS, "error"))
        label = "__default_error_handler__" if spec.policies.handler is None else f"__error_handler__{name}"
        policies = Policies(retry=defaults.retry, timeout=defaults.timeout)
        handler = label, make_body(label, rules.handler, on_a_copy(action, access), policies)
    action = on_a_copy(to_action(spec.runnable, schema, echo=spec.echo), access)
    body = make_body(name, spec.runnable, action, rules, handler=handler, task_queue=spec.task_queue)
    return Node(
        name,
        body,
        read,
        defer=spec.defer,
        access=access,
        metadata=spec.metadata,
        trace_policy=spec.trace_policy,
    )


def _former_names(builder: Blueprint, nodes: dict[str, Node]) -> dict[str, Node]:
    former: dict[str, Node] = {}
    for name, spec in builder.nodes.items():
        for old in spec.former_names:
            if old in nodes or former.setdefault(old, nodes[name]) is not nodes[name]:
                raise ValueError(f"{old!r} cannot be a former name of {name!r}: another node has that name.")
    return former


def _upstream(builder: Blueprint, sources: tuple[str, ...], target: str) -> dict[str, frozenset[str]]:
    """For each source of a join, the nodes that can reach it without passing through the join's target."""
    before: dict[str | None, set[str]] = {}
    for start, end in (*fixed_edges(builder), *(edge[:2] for edge in possible_edges(builder))):
        if start != target:
            before.setdefault(end, set()).add(start)
    found = {}
    for source in sources:
        reached = {source, *before.get(None, ())}
        frontier = [*reached]
        while frontier:
            new = before.get(frontier.pop(), set()) - reached
            reached |= new
            frontier += new
        found[source] = frozenset(reached)
    return found


def _check_subgraphs(builder: Blueprint, schema: Schema) -> None:
    fed = {target for _, target in fixed_edges(builder)}
    for name, spec in builder.nodes.items():
        if not isinstance(spec.runnable, HasPlan):
            continue
        child = plan_of(spec.runnable)
        if schema.is_root or not isinstance(child.output_keys, tuple):
            if not spec.echo:
                raise ValueError(f"echo=False on {name!r} needs schemas with keys, in both graphs.")
        elif name in fed and schema.writable.isdisjoint((*child.input_keys, *child.output_keys)):
            ours, theirs = [*schema.keys], [*child.schema.keys]
            mine, its = (keys[0] if keys else "key" for keys in (ours, theirs))
            builder._unshared(
                f"No key is shared between this graph, which has {ours}, and its subgraph {name!r}, which "
                f"has {theirs}. Nothing would pass between them. Add a function that translates instead:\n\n"
                f"    async def call_subgraph(state):\n"
                f"        result = await subgraph.ainvoke({{{its!r}: state[{mine!r}]}})\n"
                f"        return {{{mine!r}: result[{its!r}]}}\n"
            )
