"""A compiled graph as a node, and finding the graphs that a node's code invokes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

from aiograph._engine.loop import execute
from aiograph._engine.options import DEFAULTS
from aiograph._engine.plan import Action, HasPlan, Plan
from aiograph._engine.run import Run
from aiograph._engine.schema import Schema, Values
from aiograph._engine.task import Task
from aiograph._engine.updates import Write, pairs_of
from aiograph.types import Command

_OWN_WRITES = "__writes__"


class OwnWrites:
    """What a subgraph with `echo=False` has written to the keys that it shares. Stored with its state."""

    def __init__(self, run: Run, parent: Schema) -> None:
        self._run = run
        self._parent = parent
        self._writes: list[Write] = []
        self._keys: set[str] = set()

    def restore(self, hidden: Values) -> None:
        self._writes = hidden.get(_OWN_WRITES, [])
        self._keys = {key for key, _ in self._writes}

    def add(self, finished: Sequence[Task]) -> None:
        plan, parent = self._run.plan, self._parent
        for task in finished:
            if task.node is plan.entry:
                self.restore({})
                continue
            for key, value in task.writes or ():
                if key in parent.keys and key in plan.output_keys:
                    if key in parent.reducers:
                        self._writes.append((key, value))
                    elif key not in self._keys:
                        self._keys.add(key)
                        self._writes.append((key, None))
        if self._run.recorder is not None:
            self._run.recorder.hidden[_OWN_WRITES] = self._writes

    def update(self) -> Command[Any]:
        """Each write to a key that the parent reduces, and the final value of the other keys written."""
        values, reduced = self._run.values, self._parent.reducers
        return Command(update=[(key, v if key in reduced else values[key]) for key, v in self._writes])


def subgraph_action(plan: Plan, parent: Schema, *, echo: bool) -> Action:
    keyed = not plan.schema.is_root and isinstance(plan.output_keys, tuple)

    async def invoke(input: Any, task: Task) -> Any:
        if keyed and (pairs := pairs_of(input)) is not None:
            input = {key: value for key, value in pairs if key in plan.input_keys}
        run = Run(plan, None, DEFAULTS, task)
        run.alone = task.alone
        if not echo:
            run.own_writes = OwnWrites(run, parent)
        await execute(run, input)
        if run.own_writes is not None:
            return run.own_writes.update()
        output = run.output()
        if parent.is_root or not isinstance(output, dict):
            return output
        return {key: value for key, value in output.items() if key in parent.keys}

    return Action(invoke, is_async=True)


def plans_in(action: Any) -> list[Plan]:
    """The graphs that an action is, or that its code refers to."""
    return [*dict.fromkeys(graph._plan for graph in graphs_in(action))]


def _with_tools(action: Any) -> list[Any]:
    tools = getattr(action, "__dict__", {}).get("tools_by_name")
    return [action, *tools.values()] if isinstance(tools, dict) else [action]


def graphs_in(action: Any, depth: int = 3, seen: set[int] | None = None) -> Iterator[HasPlan]:
    seen = set() if seen is None else seen
    if isinstance(action, HasPlan):
        yield action
    elif depth and id(action) not in seen:
        seen.add(id(action))
        for referent in _referents(action):
            yield from graphs_in(referent, depth - 1, seen)


def _referents(action: Any) -> list[Any]:
    if isinstance(action, functools.partial):
        return [action.func, *action.args, *action.keywords.values()]
    if inspect.ismethod(action):
        return [action.__func__, *getattr(action.__self__, "__dict__", {}).values()]
    if inspect.isfunction(action):
        cells = [cell.cell_contents for cell in action.__closure__ or () if "empty" not in repr(cell)]
        named = [action.__globals__.get(name) for name in _names_in(action.__code__)]
        return [*cells, *named, *(action.__defaults__ or ())]
    if isinstance(action, Mapping):
        return [value for value in action.values() if isinstance(value, HasPlan)]
    if isinstance(action, type) or not (callable(action) or hasattr(type(action), "invoke")):
        return []
    fields = [*getattr(action, "__dict__", {}).values()]
    return [*fields, *(item for field in fields if isinstance(field, list) for item in field[:100])]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def plan_at(plan: Plan, ns: str, mentions: Sequence[str] = ()) -> Plan | None:
    """The graph that runs in a namespace. Of several, it is one that has the nodes in `mentions`."""
    plans = [plan]
    for part in ns.split("|") if ns else ():
        name = part.partition(":")[0]
        nodes = [node for outer in plans if not (node := outer.find(name)).missing]
        if nodes:
            plans = [inner for node in nodes for code in _with_tools(node.source) for inner in plans_in(code)]
        elif plans == [plan]:
            return None
        # Otherwise the part numbers a call or names a task inside the node that came before it.
    return next(
        (inner for inner in plans if not ns or not any(inner.find(n).missing for n in mentions)), None
    )
