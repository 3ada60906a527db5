"""Random graphs: their shape, the program for either engine, and a sequential model of what they do."""

import asyncio
import random
from dataclasses import dataclass, field, replace
from typing import Annotated, TypedDict

LOOPS_UNTIL = 10
"""A router may lead backwards only while the log is shorter than this."""


def merge(old, new):
    """Depends on order, and keeps the log that a subgraph hands back from doubling."""
    return old + new[-3:]


class State(TypedDict):
    log: Annotated[list, merge]


@dataclass
class Node:
    name: str
    edges: list
    choices: list
    """Its router's possible answers, each a list of names."""
    sync: bool
    delay: int
    child: "Shape | None" = None
    goto: list = field(default_factory=list)
    sends: list = field(default_factory=list)
    asks: int = 0
    defer: bool = False

    def entry(self, log, answers=()):
        """What it writes, which shows what it saw."""
        return "".join([f"{self.name}@{len(log)}{log[-1][:2]}", *answers])

    def route(self, log):
        chosen = self.choices[(len(log) + len(log[-1])) % len(self.choices)]
        return [name for name in chosen if name > self.name or len(log) < LOOPS_UNTIL]


@dataclass
class Shape:
    nodes: dict
    """In the order in which they are added."""
    first: list
    joins: list
    pause_before: list
    pause_after: list


def random_shape(rng, *, control, in_name_order, depth=0):
    """With `control`, nodes also use `Send`, `Command`, `interrupt()` and `defer`."""
    names = [f"{'abc'[depth]}{n}" for n in range(rng.randint(2, 6 - depth))]

    def some(pool, most):
        return rng.sample(pool, rng.randint(0, min(most, len(pool))))

    nodes = []
    for n, name in enumerate(names):
        later = names[n + 1 :]
        choices = [some(names, 2) for _ in range(3)] if rng.random() < 0.35 else []
        node = Node(name, some(later, 2), choices, rng.random() < 0.2, rng.randrange(4))
        if depth < 2 and rng.random() < 0.15:
            node.child = random_shape(rng, control=control, in_name_order=in_name_order, depth=depth + 1)
        elif control:
            node.goto = some(later, 1) if rng.random() < 0.3 else []
            node.sends = rng.choices(later, k=rng.randint(1, 2)) if later and rng.random() < 0.3 else []
            node.asks = rng.choice([0, 0, 0, 1, 2])
            node.defer = rng.random() < 0.1
        nodes.append(node)
    joins = [(sorted(rng.sample(names[:n], 2)), names[n]) for n in range(2, len(names)) if rng.random() < 0.3]
    if not in_name_order:
        rng.shuffle(nodes)
    return Shape(
        {n.name: n for n in nodes}, [names[0], *some(names[1:], 1)], joins, some(names, 1), some(names, 1)
    )


def shape_of(seed, *, control=False, in_name_order=False):
    return random_shape(random.Random(seed), control=control, in_name_order=in_name_order)


def answer_to(question):
    return f"!{question}"


def build(shape, engine, saver=None, *, pauses=False, calls=None):
    """The graph of `shape` on `engine`. Each node that gets past its questions adds its entry to `calls`."""
    builder = engine.StateGraph(State)
    for node in shape.nodes.values():
        if node.child is not None:
            builder.add_node(node.name, build(node.child, engine, pauses=pauses, calls=calls))
        else:
            builder.add_node(node.name, _action(node, engine, calls), defer=node.defer)
        if node.choices:
            builder.add_conditional_edges(node.name, _router(node))
    for name in shape.first:
        builder.add_edge(engine.START, name)
    for node in shape.nodes.values():
        for target in node.edges:
            builder.add_edge(node.name, target)
    for sources, target in shape.joins:
        builder.add_edge(sources, target)
    stops = {"interrupt_before": shape.pause_before, "interrupt_after": shape.pause_after} if pauses else {}
    return builder.compile(checkpointer=saver, **stops)


def _action(node, engine, calls):
    def act(state):
        answers = [engine.interrupt(f"{node.name}.{n}") for n in range(node.asks)]
        entry = node.entry(state["log"], answers)
        if calls is not None:
            calls.append(entry)
        if not node.goto and not node.sends:
            return {"log": [entry]}
        sends = [engine.Send(name, {"log": [f"{n}>"]}) for n, name in enumerate(node.sends)]
        return engine.Command(update={"log": [entry]}, goto=[*node.goto, *sends])

    async def act_later(state):
        for _ in range(node.delay):
            await asyncio.sleep(0)
        return act(state)

    return act if node.sync else act_later


def _router(node):
    async def route(state):
        return node.route(state["log"])

    return (lambda state: node.route(state["log"])) if node.sync else route


@dataclass(frozen=True)
class Model:
    """One snapshot. Every method returns the next one."""

    shape: Shape
    log: list
    due: frozenset
    sent: tuple = ()
    arrived: frozenset = frozenset()
    deferred: frozenset = frozenset()
    chooser: tuple | None = None
    """The lone node that made it, if that has a router, and what is due whatever the router says."""

    @classmethod
    def start(cls, shape, log):
        return cls(shape, [], frozenset())._then(merge([], log), set(shape.first), [], frozenset())

    @property
    def next(self):
        return (*(name for name in self.shape.nodes if name in self.due), *(name for name, _ in self.sent))

    def step(self, calls=None):
        inputs = [(name, self.log) for name in self.shape.nodes if name in self.due] + [*self.sent]
        writes = []
        for name, seen in inputs:
            node = self.shape.nodes[name]
            if node.child is not None:
                writes.append((node, Model.start(node.child, seen).finish(calls).log))
                continue
            writes.append((node, [node.entry(seen, [answer_to(f"{name}.{n}") for n in range(node.asks)])]))
            if calls is not None:
                calls += writes[-1][1]
        return self.after(writes)

    def after(self, writes):
        log, fixed, routed, sent, arrived = self.log, set(), set(), [], set(self.arrived)
        for node, write in writes:
            log = merge(log, write)
            fixed.update(node.edges, node.goto)
            routed.update(node.route(merge(self.log, write)) if node.choices else ())
            sent += [(name, [f"{n}>"]) for n, name in enumerate(node.sends)]
            arrived.update(
                (target, node.name) for sources, target in self.shape.joins if node.name in sources
            )
        for sources, target in self.shape.joins:
            if arrived >= (whole := {(target, source) for source in sources}):
                arrived -= whole
                fixed.add(target)
        chooser = (writes[0][0], fixed) if len(writes) == 1 and writes[0][0].choices else None
        return replace(self._then(log, fixed | routed, sent, frozenset(arrived)), chooser=chooser)

    def _then(self, log, due, sent, arrived):
        deferred = self.deferred | {name for name in due if self.shape.nodes[name].defer}
        due = due - deferred
        if not due and not sent:
            due, deferred = deferred, frozenset()
        return Model(self.shape, log, frozenset(due), tuple(sent), arrived, deferred)

    def edit(self, write):
        log = merge(self.log, write)
        if self.chooser is None:
            return replace(self, log=log)
        node, fixed = self.chooser
        return replace(self, log=log, due=frozenset({*fixed, *node.route(log)}))

    def finish(self, calls=None):
        return self.step(calls).finish(calls) if self.next else self
