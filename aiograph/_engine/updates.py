"""Turning what nodes and routers return into writes and targets."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from aiograph._engine.hints import fields_of, is_pydantic
from aiograph._engine.plan import Plan, Router
from aiograph._foreign import adopt
from aiograph._suggest import suggest
from aiograph.constants import END, INTERRUPT, ROOT, START
from aiograph.errors import InvalidUpdateError, UnknownKeyWarning
from aiograph.types import Command, Send

if TYPE_CHECKING:
    from aiograph._engine.task import Task

Write = tuple[str, Any]
Target = str | Send


def accept(task: Task, result: Any) -> None:
    """Take what a node returned as its task's writes and targets."""
    plan = task.run.plan
    if type(result) is dict and result.keys() <= plan.schema.writable and not plan.schema.is_root:
        task.writes = [*task.pushed, *result.items()]
        return
    items = [*map(adopt, result)] if type(result) in (list, tuple) else [adopt(result)]
    if not any(isinstance(item, Command) for item in items):
        items = [result]
    name = task.node.name
    writes: list[Write] = [*task.pushed]
    goto: list[Target] = []
    upward: list[Command[Any]] = []
    for item in items:
        if not isinstance(item, Command):
            writes += to_writes(plan, item, name)
        elif item.resume is not None:
            raise InvalidUpdateError(f"Node {name!r} returned Command(resume=...), which is only an input.")
        elif item.graph == Command.PARENT:
            upward.append(dataclasses.replace(item, graph=None))
        elif item.graph is not None:
            raise InvalidUpdateError(f"Command(graph=) takes None or Command.PARENT, not {item.graph!r}.")
        else:
            writes += command_writes(plan, item, name)
            goto += to_targets(plan, item.goto, f"The Command from {describe(name)}")
    task.goto = goto
    if upward:
        task.note("parent", upward)
    task.writes = writes  # Last, because a task with writes counts as having run its node.


def command_writes(plan: Plan, command: Command[Any], writer: str) -> list[Write]:
    """A command's `update`, which may also be a list of (key, value) pairs."""
    update = command.update
    if isinstance(update, list | tuple) and all(
        isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str) for pair in update
    ):
        if not plan.schema.is_root:
            return _known(plan, update, writer, plan.schema.writable)
        if all(key == ROOT for key, _ in update):
            return list(update)
    return to_writes(plan, update, writer)


def to_writes(plan: Plan, update: Any, writer: str, allowed: Collection[str] | None = None) -> list[Write]:
    """The writes that `update` means. Keys outside `allowed`, or the schema, are dropped with a warning."""
    if update is None:
        return []
    if plan.schema.is_root:
        return [(ROOT, update)]
    pairs = pairs_of(update)
    if pairs is None:
        hint = " Return it from a router, or in Command(goto=...)." if _holds_send(update) else ""
        raise InvalidUpdateError(
            f"Expected a dict of state keys from {describe(writer)}, got {type(update).__name__}: "
            f"{update!r:.200}. Write it as {{{next(iter(plan.schema.keys), 'key')!r}: value}}.{hint}"
        )
    return _known(plan, pairs, writer, plan.schema.writable if allowed is None else allowed)


def pairs_of(update: Any) -> Iterable[Write] | None:
    """The keys and values that a dict or an instance of a schema gives, or `None` for anything else."""
    if isinstance(update, Mapping):
        return update.items()
    cls = type(update)
    if is_pydantic(cls):
        given = update.model_fields_set
        return [
            (name, value)
            for name, info in cls.model_fields.items()
            if (value := getattr(update, name, None)) is not None or name in given or info.default is not None
        ]
    fields = None if isinstance(update, Send | Command) else fields_of(cls)
    return [(name, getattr(update, name)) for name in fields if hasattr(update, name)] if fields else None


def _known(plan: Plan, pairs: Iterable[Write], writer: str, allowed: Collection[str]) -> list[Write]:
    schema = plan.schema
    writes = []
    for key, value in pairs:
        if key in allowed:
            writes.append((key, value))
        elif schema.aliases.get(key) in allowed:
            writes.append((schema.aliases[key], value))
        elif key not in schema.computed and key != INTERRUPT:
            lacks = "input schema" if key in schema.keys else "schema"
            problem = f"The key {key!r} from {describe(writer)} is not in the {lacks}"
            nearest = suggest(key, (name for name in schema.keys if name in allowed))
            if plan.strict:
                raise InvalidUpdateError(f"{problem}. {nearest}")
            warnings.warn(f"{problem}, and was dropped. {nearest}", UnknownKeyWarning, stacklevel=2)
    return writes


def _holds_send(update: Any) -> bool:
    items = update if isinstance(update, list | tuple) else [update]
    return any(isinstance(adopt(item), Send) for item in items)


def describe(writer: str) -> str:
    return {START: "the input", "": "the edit"}.get(writer) or f"node {writer!r}"


def route(plan: Plan, router: Router, source: str, answer: Any) -> list[Target]:
    """The targets that a router's answer means."""
    ends = router.ends
    if type(answer) is str:
        name = answer if ends is None else ends.get(answer)
        if name is not None and name in plan.nodes:
            return [name]
    who = f"The router {router.name!r} of {source!r}"
    answers = answer if isinstance(answer, list | tuple) else [answer]
    if ends is not None:
        answers = [_look_up(ends, item, who) for item in answers]
    return to_targets(plan, answers, who)


def _look_up(ends: Mapping[Any, str], answer: Any, who: str) -> Any:
    answer = answer if type(answer) is Send else adopt(answer)
    if isinstance(answer, Send):
        return answer
    try:
        return ends[answer]
    except (KeyError, TypeError):
        if answer == END:
            return END
        raise UnknownPathError(
            f"{who} returned {answer!r}, which is not in its path map. {suggest(answer, map(str, ends))}"
        ) from None


class UnknownPathError(KeyError, ValueError):
    """A `KeyError`, as the failed look-up is in LangGraph, that prints like any other error."""

    __str__ = ValueError.__str__


def to_targets(plan: Plan, goto: Any, who: str) -> list[Target]:
    """Check one target or a list of them. `END` is left out."""
    nodes = plan.nodes
    targets: list[Target] = []
    for target in goto if isinstance(goto, list | tuple) else [goto]:
        if type(target) is not Send:
            target = adopt(target)
        name = target.node if isinstance(target, Send) else target
        if not isinstance(name, str):
            raise ValueError(f"{who} gave {target!r}. A target is a node's name, END, a Send or a list.")
        if name in nodes:
            if type(name) is not str:  # A string enum.
                name = nodes[name].name
                target = Send(name, target.arg, timeout=target.timeout) if isinstance(target, Send) else name
            targets.append(target)
        elif name != END:
            raise ValueError(f"{who} leads to the unknown node {name!r}. {suggest(name, [*nodes, END])}")
        elif isinstance(target, Send):
            raise InvalidUpdateError(f"{who} gave a Send to END. Return END itself.")
    return targets
