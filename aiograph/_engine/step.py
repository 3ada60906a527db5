"""The superstep as pure functions: reduce the writes, then find what is due.

Invariants:
- Nothing here awaits or does I/O. Running, resuming, rewinding and editing all come through here.
- Tasks are in `add_node` order, then in the order sent. Writes are reduced in that order.
- The state dict that a step started with is never changed; `reduce` returns a new one.
- The cost follows the tasks and their writes, not the size of the graph.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import chain
from typing import TYPE_CHECKING, Any

from aiograph._engine.plan import Join, Node, Plan
from aiograph._engine.schema import Reducer, Schema, Values
from aiograph._engine.updates import Target, describe
from aiograph._foreign import adopt
from aiograph.errors import InvalidUpdateError
from aiograph.types import Overwrite, Send

if TYPE_CHECKING:
    from aiograph._engine.task import Task

_ORDER = operator.attrgetter("order")
PURE = (operator.add, operator.or_)
"""Reducers that change neither side."""
_NEVER_OVERWRITE = frozenset((list, str, int, float, tuple, set, bool, type(None)))


def reduce(schema: Schema, values: Values, tasks: Sequence[Task], *, protect: bool) -> tuple[Values, Values]:
    """The state after the writes of `tasks`, and a dict whose keys are the keys that changed.

    With `protect`, a reducer that changes its left side in place gets a shallow copy.
    A task whose write cannot be applied is marked as failed, so that a resume runs it again.
    """
    state = values.copy()
    reducers = schema.reducers
    writers: Values = {}
    queued: dict[str, list[Any]] = {}
    overwriters: dict[str, Task] = {}
    for task in tasks:
        for key, value in task.writes or ():
            if type(value) not in _NEVER_OVERWRITE and (overwrite := _as_overwrite(value)) is not None:
                if overwriters.setdefault(key, task) is not task:
                    raise _conflict(key, overwriters[key], task, "Only one Overwrite may come in a step.")
                state[key] = value = overwrite.value
                if key in reducers:
                    queued.pop(key, None)
                    writers[key] = task
                    continue
            if key not in reducers:
                if writers.setdefault(key, task) is not task and key not in schema.fleeting:
                    fix = "Give the key a reducer, as in Annotated[list, operator.add], or use two keys."
                    raise _conflict(key, writers[key], task, fix)
                state[key] = value
            elif key in queued:
                if not overwriters or overwriters.get(key, task) is task:
                    queued[key].append(value)
            elif overwriters.get(key, task) is task:
                queued[key] = [value]
                writers[key] = task
    for key, items in queued.items():
        try:
            state[key] = _fold(reducers[key], state, key, items, protect or key in overwriters)
        except Exception as error:
            culprits = [task for task in tasks if any(name == key for name, _ in task.writes or ())]
            names = ", ".join(dict.fromkeys(describe(task.node.name) for task in culprits))
            error.add_note(f"In the reducer of the key {key!r}, on writes from {names}")
            for task in culprits:
                task.reject(error)
            raise
    for key in schema.fleeting:
        if key in state and key not in writers:
            del state[key]
            writers[key] = None
    return state, writers


def _as_overwrite(value: Any) -> Overwrite | None:
    if type(value) is dict:  # The spellings that survive JSON.
        if len(value) == 1 and "__overwrite__" in value:
            return Overwrite(value["__overwrite__"])
        if len(value) == 2 and "value" in value and type(tag := value.get("type")) is str:
            return Overwrite(value["value"]) if tag == "__overwrite__" else None
        return None
    value = adopt(value)
    return value if isinstance(value, Overwrite) else None


def _conflict(key: str, first: Task, second: Task, fix: str) -> InvalidUpdateError:
    error = InvalidUpdateError(
        f"The key {key!r} was written by {describe(first.node.name)} and by "
        f"{describe(second.node.name)} in the same step. {fix}"
    )
    second.reject(error)
    return error


def _fold(reducer: Reducer, state: Values, key: str, items: list[Any], protect: bool) -> Any:
    if key in state:
        value = state[key]
    else:
        value, items, protect = items[0], items[1:], True
    if reducer not in PURE:
        if protect:
            value = copy(value)
    elif len(items) > 1 and len(kinds := {type(value), *map(type, items)}) == 1:
        # One pass instead of a copy for each write, which would be quadratic in a wide fan-out.
        if reducer is operator.add and kinds <= {list, tuple}:
            return type(value)(chain(value, *items))
        if reducer is operator.add and kinds == {str}:
            return value + "".join(items)
        if reducer is operator.or_ and kinds <= {dict, set}:
            value, reducer = value.copy(), operator.ior
    for item in items:
        value = reducer(value, item)
    return value


class Waiting:
    """What is not due yet: half-done joins, and deferred nodes."""

    __slots__ = ("deferred", "joins")

    def __init__(self) -> None:
        self.joins: dict[Join, set[str]] = {}
        self.deferred: list[Node] = []


def schedule(
    plan: Plan, waiting: Waiting, finished: Iterable[Task], also: Iterable[Target] = ()
) -> tuple[list[Node], list[Send]]:
    """What is due once `finished` have run, with the targets `also`. Updates `waiting`."""
    due: list[Node] = []
    sends: list[Send] = []
    complete: list[Join] = []
    if also:
        _follow(plan, also, due, sends)
    for task in finished:
        node = task.node
        if task.notes is None or "handler" not in task.notes:
            due += node.successors
            for join in node.joins:
                arrived = waiting.joins.setdefault(join, set())
                arrived.add(node.name)
                if len(arrived) == len(join.sources):
                    complete.append(join)
        if task.goto:
            _follow(plan, task.goto, due, sends)
        if task.routes:
            _follow(plan, task.routes, due, sends)
    for join in complete:  # Only now, so that a source which ran twice in this step does not re-arm it.
        if waiting.joins.pop(join, None):
            due.append(join.target)
    if waiting.joins:
        _fire_taken(plan, waiting, due, sends)
    for node in due:
        if node.defer:
            waiting.deferred += (node for node in due if node.defer)
            waiting.deferred = [*dict.fromkeys(waiting.deferred)]
            due = [node for node in due if not node.defer]
            break
    if not due and not sends and waiting.deferred:
        due, waiting.deferred = waiting.deferred, []
    return (sorted(dict.fromkeys(due), key=_ORDER) if len(due) > 1 else due), sends


def _follow(plan: Plan, targets: Iterable[Target], due: list[Node], sends: list[Send]) -> None:
    for target in targets:
        if isinstance(target, str):
            due.append(plan.find(target))
        else:
            sends.append(target)


def _fire_taken(plan: Plan, waiting: Waiting, due: list[Node], sends: list[Send]) -> None:
    """Fire each `wait="taken"` join whose other sources nothing that is still to run can reach."""
    open_joins = [join for join in waiting.joins if join.upstream is not None]
    if not open_joins:
        return
    live = {node.name for node in (*due, *waiting.deferred)} | {plan.find(s.node).name for s in sends}

    def can_come(join: Join, names: set[str]) -> bool:
        upstream = join.upstream or {}
        return any(not upstream[source].isdisjoint(names) for source in join.sources - waiting.joins[join])

    targets = {join.target.name for join in open_joins}
    ready = [join for join in open_joins if not can_come(join, live | targets)]
    if not ready and not live:
        ready = open_joins  # They only wait for each other.
    for join in ready:
        del waiting.joins[join]
        due.append(join.target)
