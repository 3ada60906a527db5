"""One step: reduce the writes of its tasks, then find what is due next.

The cost follows the tasks and their writes, not the size of the graph.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar

from aiograph._core.copies import Copy, apart
from aiograph._core.position import EMPTY, Finished, Outcome, Position, Routed, Target, Write
from aiograph._core.schema import Reducer, Schema, Values
from aiograph._core.updates import describe, to_writes
from aiograph._core.wiring import Due, Join, Node, Wiring
from aiograph._foreign import adopt
from aiograph._marks import add_note, fold_of
from aiograph.constants import START
from aiograph.errors import EmptyInputError, InvalidUpdateError
from aiograph.types import Command, Overwrite, Send

Reduced = tuple[Values, Collection[str]]
"""A new state, and the keys that changed."""
OWN_WRITES = "__writes__"
"""In `Position.hidden`: what a subgraph with `echo=False` will hand to its parent."""

_W = TypeVar("_W", bound=Wiring)
_Sequel = tuple[Sequence[Due], Mapping[Join, frozenset[str]], Sequence[Node], Sequence[str], Routed | None]
_ORDER, _DUE = operator.attrgetter("order"), operator.attrgetter("due")
_NEVER_OVERWRITE = frozenset((list, str, int, float, tuple, set, bool, type(None)))


class Rejected(Exception):
    """The writes of the tasks with these `keys` cannot be applied. The program gets `error`."""

    def __init__(self, error: Exception, keys: Sequence[str]) -> None:
        self.error, self.keys = error, keys


def take_input(wiring: Wiring, position: Position | None, input: Any, branch: str) -> Position:
    """New input starts again at the entry. Of a step that had stopped, the finished writes are kept."""
    schema, entry = wiring.schema, wiring.entry
    if input is None:
        raise EmptyInputError(
            "The input is None, which means 'continue', but there is no checkpoint to continue from. "
            "Pass an input, or check the thread_id."
        )
    keyed = entry.name == START and not schema.is_root and not isinstance(input, Command)
    if keyed:  # A dict of its own, since the caller may fill the same one for its next call.
        is_plain = type(input) is dict and input.keys() <= wiring.input_keys
        input = dict(input if is_plain else to_writes(wiring, input, START, wiring.input_keys))
    due = [Due(entry, f"{entry.name}:0", Send(entry.name, input))]
    if position is None:
        return Position(schema.start(input if keyed else ()), 0, due, branch, f"{branch}.0")
    step, deferred = position.step + 1, [node for node in position.deferred if not node.missing]
    values = with_finished_work(schema, position)
    return Position(values, step, due, branch, f"{branch}.{step}", position.joins, deferred, position.hidden)


def advance(wiring: Wiring, position: Position, finished: Finished, values: Values) -> Position:
    """Pass the barrier. Every due task is in `finished`, and `reduce` has made `values` of their writes."""
    first, outcome = finished[0]
    routes, hidden = outcome.routes, position.hidden
    # Most steps have one task, and what follows depends only on its node and on the name that it routed to.
    if (
        len(finished) > 1
        or (outcome.goto or outcome.notes or position.joins or position.deferred)
        or (routes and (len(routes) > 1 or type(routes[0]) is not str))
    ):
        due, joins, deferred, writers, routed = _sequel(wiring, position, finished)
    else:
        if (name := routes[0] if routes else None) not in (sequels := first.node.sequels):
            sequels[name] = _sequel(wiring, position, finished)
        due, joins, deferred, writers, routed = sequels[name]
    if wiring.reports_to is not None:
        hidden = {**hidden, OWN_WRITES: _own_writes(wiring, wiring.reports_to, hidden, finished)}
    step, branch = position.step + 1, position.branch
    return Position(values, step, due, branch, f"{branch}.{step}", joins, deferred, hidden, writers, routed)


def with_sequels(wiring: _W) -> _W:
    """Work out now what follows each node that routes nowhere, so that no run has to."""
    for node in (wiring.entry, *wiring.nodes.values()):
        node.sequels[None] = _sequel(wiring, Position({}, 0), [(node.due, Outcome())])
    return wiring


def _sequel(wiring: Wiring, position: Position, finished: Finished) -> _Sequel:
    """The next position's `due`, `joins`, `deferred`, `writers` and `routed`."""
    first, outcome = finished[0]
    routed = routed_by(first.node, outcome) if len(finished) == 1 and first.node.routers else None
    writers: dict[str, None] = {}
    for due, outcome in finished:
        writers[outcome.notes.get("handler", due.node.name) if outcome.notes else due.node.name] = None
    return *schedule(wiring, position, finished), (*writers,), routed


def with_finished_work(schema: Schema, position: Position) -> Values:
    """The state with the writes of a stopped step's finished tasks reduced in."""
    done = [pair for pair in position.finished() if pair[1].writes] if position.outcomes else ()
    return reduce(schema, position.values, done, apart)[0] if done else position.values


def reduce(schema: Schema, values: Values, finished: Finished, copy: Copy | None) -> Reduced:
    """A new state dict with the writes of `finished`, in their order. It raises `Rejected`.

    The program's reducers may change their arguments in place. Pass `copy` if `values` is used again.
    """
    reducers = schema.reducers
    if not reducers and not schema.fleeting and len(finished) == 1:
        update = dict(finished[0][1].writes or ())
        for key in update:
            if type(update[key]) not in _NEVER_OVERWRITE:
                break
        else:
            return values | update, update
    state = values.copy()
    writers: dict[str, Due | None] = {}
    queued: dict[str, list[Any]] = {}
    overwriters: dict[str, Due] = {}
    for due, outcome in finished:
        for key, value in outcome.writes or ():
            if type(value) not in _NEVER_OVERWRITE and (overwrite := _as_overwrite(value)) is not None:
                if overwriters.setdefault(key, due) is not due:
                    raise _conflict(key, overwriters[key], due, "Only one Overwrite may come in a step.")
                state[key] = value = overwrite.value
                if key in reducers:
                    queued.pop(key, None)
                    writers[key] = due
                    continue
            if key not in reducers:
                if (first := writers.setdefault(key, due)) is not due and key not in schema.unguarded:
                    fix = "Give the key a reducer, as in Annotated[list, operator.add], or use two keys."
                    raise _conflict(key, first or due, due, fix)
                state[key] = value
            elif key in queued:
                if not overwriters or overwriters.get(key, due) is due:
                    queued[key].append(value)
            elif overwriters.get(key, due) is due:
                queued[key] = [value]
                writers[key] = due
    for key, items in queued.items():
        try:
            state[key] = _fold(reducers[key], state, key, items, copy, key in overwriters)
        except Exception as error:
            culprits = writers_of(finished, [key])
            names = ", ".join(dict.fromkeys(describe(due.node.name) for due in culprits))
            add_note(error, f"In the reducer of the key {key!r}, on writes from {names}")
            raise Rejected(error, [due.key for due in culprits]) from None
    for key in schema.fleeting:
        if key in state and key not in writers:
            del state[key]
            writers[key] = None
    return state, writers


def replayed(schema: Schema, values: Values, key: str, writes: Sequence[Any]) -> Any:
    """The value of a key with a reducer, after writes that came one after another."""
    state, later = {key: values[key]} if key in values else {}, []
    for write in writes:
        if (overwrite := _as_overwrite(write)) is None:
            later.append(write)
        else:
            state, later = {key: overwrite.value}, []
    return _fold(schema.reducers[key], state, key, later, apart, False)


def writers_of(finished: Finished, keys: Collection[object]) -> list[Due]:
    return [due for due, outcome in finished if any(key in keys for key, _ in outcome.writes or ())]


def _as_overwrite(value: Any) -> Overwrite | None:
    if type(value) is dict:  # The spellings that survive JSON.
        if len(value) == 1 and "__overwrite__" in value:
            return Overwrite(value["__overwrite__"])
        if len(value) == 2 and "value" in value and type(tag := value.get("type")) is str:
            return Overwrite(value["value"]) if tag == "__overwrite__" else None
        return None
    value = adopt(value)
    return value if isinstance(value, Overwrite) else None


def _conflict(key: str, first: Due, second: Due, fix: str) -> Rejected:
    error = InvalidUpdateError(
        f"The key {key!r} was written by {describe(first.node.name)} and by "
        f"{describe(second.node.name)} in the same step. {fix}"
    )
    return Rejected(error, [second.key])


def _fold(reducer: Reducer, state: Values, key: str, items: list[Any], copy: Copy | None, new: bool) -> Any:
    """`new` says that the key's value is itself a write, which must stay as it was made."""
    if key in state:
        value = state[key]
    else:
        value, items, new = items[0], items[1:], True
    if reducer is operator.add or reducer is operator.or_:
        if len(items) > 1 and len(kinds := {type(value), *map(type, items)}) == 1:
            # One pass instead of a copy for each write, which would be quadratic in a wide fan-out.
            if reducer is operator.add and kinds <= {list, tuple}:
                return type(value)(chain(value, *items))
            if reducer is operator.add and kinds == {str}:
                return value + "".join(items)
            if reducer is operator.or_ and kinds <= {dict, set}:
                value, reducer = value.copy(), operator.ior
    elif (fold := fold_of(reducer)) is not None:
        return fold(value, items)
    elif copy is not None and items:
        value, items = copy(value), [*map(copy, items)]
    elif new and items:
        value = apart(value)
    for item in items:
        value = reducer(value, item)
    return value


def schedule(
    wiring: Wiring, position: Position, finished: Finished, also: Sequence[Target] = ()
) -> tuple[list[Due], Mapping[Join, frozenset[str]], Sequence[Node]]:
    """What is due once `finished` have run, with the targets `also`; then the joins and nodes that wait."""
    nodes: list[Node] = []
    sends: list[Send] = []
    joins, deferred = position.joins, position.deferred
    arrivals: dict[Join, list[str]] = {}
    if also:
        _follow(wiring, also, nodes, sends)
    for due, outcome in finished:
        node = due.node
        if "handler" not in outcome.notes:
            nodes += node.successors
            for join in node.joins:
                arrivals.setdefault(join, []).append(node.name)
        if outcome.goto:
            _follow(wiring, outcome.goto, nodes, sends)
        if outcome.routes:
            _follow(wiring, outcome.routes, nodes, sends)
    if arrivals or joins:
        joins = _fire_joins(wiring, joins, arrivals, nodes, sends, deferred)
    for node in nodes:
        if node.defer:
            deferred = [*dict.fromkeys((*deferred, *(node for node in nodes if node.defer)))]
            nodes = [node for node in nodes if not node.defer]
            break
    if deferred and not nodes and not sends:
        nodes, deferred = [*deferred], ()
    tasks = [nodes[0].due] if len(nodes) == 1 else [*map(_DUE, sorted(dict.fromkeys(nodes), key=_ORDER))]
    for number, send in enumerate(sends) if sends else ():
        tasks.append(Due(wiring.find(send.node), f"{send.node}:{number}", send, number))
    return tasks, joins, deferred


def _follow(wiring: Wiring, targets: Iterable[Target], nodes: list[Node], sends: list[Send]) -> None:
    for target in targets:
        if isinstance(target, str):
            nodes.append(wiring.find(target))
        else:
            sends.append(target)


def _fire_joins(
    wiring: Wiring,
    before: Mapping[Join, frozenset[str]],
    arrivals: Mapping[Join, Sequence[str]],
    nodes: list[Node],
    sends: Sequence[Send],
    deferred: Sequence[Node],
) -> Mapping[Join, frozenset[str]]:
    """Add the targets of the joins that are ready to `nodes`, and return the joins that still wait."""
    joins = {**before}
    for join, sources in arrivals.items():
        joins[join] = joins.get(join, frozenset()).union(sources)
        if len(joins[join]) == len(join.sources):
            del joins[join]
            nodes.append(join.target)
    # A `wait="taken"` join is also ready if nothing that is still to run can reach its other sources.
    if joins and (taken := [join for join in joins if join.upstream is not None]):
        live = {node.name for node in (*nodes, *deferred)} | {wiring.find(s.node).name for s in sends}
        coming = live | {join.target.name for join in taken}
        ready = [
            join
            for join in taken
            if all((join.upstream or {})[source].isdisjoint(coming) for source in join.sources - joins[join])
        ]
        for join in ready if ready or live else taken:  # With nothing live, they only wait for each other.
            del joins[join]
            nodes.append(join.target)
    return joins or EMPTY


def routed_by(node: Node, outcome: Outcome) -> Routed:
    """The nodes that only a task's routers lead to, and the number of their `Send`s."""
    names = []
    for target in outcome.routes:
        if isinstance(target, str):
            names.append(target)
    sends = len(outcome.routes) - len(names)
    if outcome.goto or node.successors:
        others = [*outcome.goto, *(successor.name for successor in node.successors)]
        names = [name for name in names if name not in others]
    return names, sends


def _own_writes(wiring: Wiring, parent: Schema, hidden: Mapping[str, Any], finished: Finished) -> list[Write]:
    """Each write to a key that the parent reduces. Any other shared key is only named, once."""
    if finished[0][0].node is wiring.entry:
        return []
    writes: list[Write] = [*hidden.get(OWN_WRITES, ())]
    named = {key for key, _ in writes}
    for _, outcome in finished:
        for key, value in outcome.writes or ():
            if key in parent.keys and key in wiring.output_keys:
                if key in parent.reducers or key not in named:
                    writes.append((key, value if key in parent.reducers else None))
                named.add(key)
    return writes
