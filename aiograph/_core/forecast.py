"""Overlap: which tasks of later steps are certain to be due, and already have all that they read.

The forecast walks on from the current step as the barriers will. A finished task counts with its real writes
and targets. An unfinished one leads along its edges, *may* lead wherever its routers and commands can, and
*may* write what it declares. So may every node that only may be due.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from aiograph._core.access import name_of, visible
from aiograph._core.copies import apart
from aiograph._core.position import NOT_STARTED, Finished, Outcome, Position
from aiograph._core.schema import Schema, Values
from aiograph._core.step import reduce, schedule
from aiograph._core.wiring import Access, Due, Join, Node, Wiring

HORIZON = 64
"""The most steps that work runs ahead. A loop of fixed edges is certain for ever."""


class Ahead(NamedTuple):
    """A later step."""

    position: Position
    """Its `due` holds only the tasks that are certain, and its `values` are still the current step's."""
    ready: Sequence[Due]
    """Those that nothing before them can affect any more. They may have begun or finished already."""
    before: Sequence[Finished]
    """What has finished of each step before it, from the current one on."""


def forecast(
    wiring: Wiring, position: Position, outcome_of: Callable[[int, str], Outcome], last_step: int
) -> Iterator[Ahead]:
    """The steps after `position`, up to a breakpoint. `outcome_of` gets a task's step and key."""
    doubts, before, ready = _Doubts(wiring), list[Finished](), position.due
    for step in range(position.step + 1, min(last_step, position.step + HORIZON) + 1):
        outcomes = {due.key: outcome_of(position.step, due.key) for due in ready}
        finished = [(due, o) for due in ready if (o := outcomes[due.key]).status == "done"]
        running = {*doubts.nodes, *(due.node for due in position.due)}
        if (certain := doubts.pass_step(position, {due.key: o for due, o in finished})) is None:
            return
        joins = {join: arrived for join, arrived in position.joins.items() if join not in doubts.joins}
        due, waiting, deferred = schedule(wiring, position._replace(joins=joins), certain)
        if not due or (doubts.nodes and due[0].send is None and due[0].node.defer):
            return  # Deferred nodes are due only if nothing else is, and something may be.
        coming = {*doubts.nodes, *(each.node for each in due)}
        if any(node.name in wiring.pause_after for node in running) or any(
            node.name in wiring.pause_before or node.missing for node in coming
        ):
            return
        origin = f"{position.branch}.{step}"
        position = Position(position.values, step, due, position.branch, origin, waiting, deferred)
        ready = [each for each in due if (own := each.node.access) and own.reads.isdisjoint(doubts.keys)]
        before = [*before, finished]
        yield Ahead(position, ready, before)


class _Doubts:
    """What is not known yet about the step that the forecast has reached."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self.keys: set[str] = set()
        """An earlier step may still write these."""
        self.nodes: set[Node] = set()
        """They may be due, or due once more."""
        self.joins: dict[Join, set[str]] = {}
        """They may fire at any step. Each has the sources that may have run."""

    def pass_step(self, position: Position, finished: dict[str, Outcome]) -> Finished | None:
        """Move on to the next step, and return the part of this one that is sure to lead there.

        With `None`, anything may happen in this step.
        """
        unsure, following = {*self.nodes}, {node for node in self.nodes if node.defer}
        unfinished = {due.node for due in position.due if due.key not in finished}
        choices: dict[Node, frozenset[str]] = {}
        for node in unsure | unfinished:
            if node.access is None or node.access.writes is None:
                return None
            self.keys |= node.access.writes
            choices[node] = node.access.leads_to
        following.update(map(self._wiring.find, frozenset().union(*choices.values())))
        # A `Send`'s id comes from its number, which is known only once the earlier ones are.
        numbers_known = not any(choices[node] for node in unsure)
        certain: list[tuple[Due, Outcome]] = []
        for due in position.due:
            if (outcome := finished.get(due.key)) is None:
                numbers_known = numbers_known and not choices[due.node]
                if due.node.access is not None and due.node.access.has_handler:
                    unsure.add(due.node)  # If its handler takes over, its edges are not followed.
                else:
                    certain.append((due, NOT_STARTED))
                continue
            if "parent" in outcome.notes:
                return None
            if not numbers_known and (targets := [*outcome.goto, *outcome.routes]):
                following.update(self._wiring.find(name_of(t)) for t in targets if not isinstance(t, str))
                outcome = outcome._replace(goto=[t for t in targets if isinstance(t, str)], routes=())
            certain.append((due, outcome))
        following.update(successor for node in unsure for successor in node.successors)
        self.nodes = following
        return self._pass_joins(position, unsure, certain)

    def _pass_joins(self, position: Position, unsure: set[Node], certain: Finished) -> Finished:
        """Take the joins that are in doubt out of `certain`."""
        sources = {due.node for due, _ in certain}
        for join in (join for node in unsure for join in node.joins):
            self.joins.setdefault(join, {*position.joins.get(join, ())})
        if self.nodes or self.joins:  # A `wait="taken"` join depends on all that is due.
            for join in (*position.joins, *(join for node in sources for join in node.joins)):
                if join.upstream is not None:
                    self.joins.setdefault(join, set())
        if not self.joins:
            return certain
        for join, arrived in self.joins.items():
            arrived.update(node.name for node in sources | unsure if join in node.joins)
            if join.upstream is not None or arrived >= join.sources:
                self.nodes.add(join.target)
        without = {
            node: replace(node, joins=tuple(join for join in node.joins if join not in self.joins))
            for node in sources
        }
        return [(due._replace(node=without[due.node]), outcome) for due, outcome in certain]


def values_for(schema: Schema, access: Access, ahead: Ahead) -> Values:
    """The keys that a ready task reads, as the barriers will make them. It raises `Rejected` as they will."""
    values = visible(access, ahead.position.values)
    for finished in ahead.before if access.reads else ():
        own = [
            (due, Outcome(writes=[write for write in outcome.writes or () if write[0] in access.reads]))
            for due, outcome in finished
        ]
        values = reduce(schema, values, own, apart)[0]
    return values
