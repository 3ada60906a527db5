"""Turning what nodes and routers return into writes and targets."""

from __future__ import annotations

import dataclasses
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeGuard

from aiograph._core.position import Target, Write
from aiograph._core.wiring import Router, Wiring
from aiograph._foreign import adopt
from aiograph._hints import fields_of, is_pydantic
from aiograph._suggest import suggest
from aiograph.constants import END, INTERRUPT, ROOT, START
from aiograph.errors import InvalidUpdateError, UnknownKeyWarning
from aiograph.types import Command, Send

Update = tuple[list[Write], Sequence[Target], Sequence[Command[Any]]]
"""What a node's result means: its writes, where its commands lead, and its commands to the parent graph."""

_REMEMBERED_WARNINGS = 1000
_warned: dict[Any, Any] = {}
"""Python's own record of the warnings that it has shown would grow with every new key that a client sends."""


def to_update(wiring: Wiring, name: str, result: Any) -> Update:
    """Read what the node `name` returned."""
    if type(result) is dict and (schema := wiring.schema).writable.issuperset(result) and not schema.is_root:
        return [*result.items()], (), ()
    items = [*map(adopt, result)] if type(result) in (list, tuple) else [adopt(result)]
    if not any(isinstance(item, Command) for item in items):
        items = [result]
    writes: list[Write] = []
    goto: list[Target] = []
    upward: list[Command[Any]] = []
    for item in items:
        if not isinstance(item, Command):
            writes += to_writes(wiring, item, name)
        elif item.resume is not None:
            raise InvalidUpdateError(f"Node {name!r} returned Command(resume=...), which is only an input.")
        elif item.graph == Command.PARENT:
            upward.append(dataclasses.replace(item, graph=None))
        elif item.graph is not None:
            raise InvalidUpdateError(f"Command(graph=) takes None or Command.PARENT, not {item.graph!r}.")
        else:
            writes += command_writes(wiring, item, name)
            goto += to_targets(wiring, item.goto, f"The Command from {describe(name)}")
    return writes, goto, upward


def check_commands_from_below(wiring: Wiring, name: str, commands: Sequence[Command[Any]]) -> None:
    """Tasks that ran side by side under the node `name` have each sent a command to this graph."""
    schema = wiring.schema
    written = Counter(
        key
        for command in commands
        if command.graph is None
        for key in {key for key, _ in command_writes(wiring, command, name)}
        if key not in schema.reducers and key not in schema.unguarded
    )
    if twice := [key for key, count in written.items() if count > 1]:
        problem = f"Two commands from inside node {name!r} write the key {twice[0]!r}, which has no reducer."
        fix = "Give it one, as in Annotated[list, operator.add], or use two keys."
        if wiring.strict:
            raise InvalidUpdateError(f"{problem} {fix}")
        warnings.warn(f"{problem} Only the last is kept. {fix}", RuntimeWarning, stacklevel=1)


def is_pairs(update: Any) -> TypeGuard[Sequence[Write]]:
    return isinstance(update, list | tuple) and all(
        isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str) for pair in update
    )


def command_writes(wiring: Wiring, command: Command[Any], writer: str) -> list[Write]:
    """A command's `update`, which may also be a list of (key, value) pairs."""
    update = command.update
    if is_pairs(update):
        if not wiring.schema.is_root:
            return _known(wiring, update, writer, wiring.schema.writable)
        if all(key == ROOT for key, _ in update):
            return list(update)
    return to_writes(wiring, update, writer)


def to_writes(
    wiring: Wiring, update: Any, writer: str, allowed: Collection[str] | None = None
) -> list[Write]:
    """The writes that `update` means. Keys outside `allowed`, or the schema, are dropped with a warning."""
    if update is None:
        return []
    if wiring.schema.is_root:
        return [(ROOT, update)]
    pairs = pairs_of(update)
    if pairs is None:
        hint = " Return it from a router, or in Command(goto=...)." if _holds_send(update) else ""
        raise InvalidUpdateError(
            f"Expected a dict of state keys from {describe(writer)}, got {type(update).__name__}: "
            f"{update!r:.200}. Write it as {{{next(iter(wiring.schema.keys), 'key')!r}: value}}.{hint}"
        )
    return _known(wiring, pairs, writer, wiring.schema.writable if allowed is None else allowed)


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


def _known(wiring: Wiring, pairs: Iterable[Write], writer: str, allowed: Collection[str]) -> list[Write]:
    schema = wiring.schema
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
            if wiring.strict:
                raise InvalidUpdateError(f"{problem}. {nearest}")
            if len(_warned) > _REMEMBERED_WARNINGS:
                _warned.clear()
            text = f"{problem}, and was dropped. {nearest}"
            warnings.warn_explicit(text, UnknownKeyWarning, "aiograph", 0, __name__, _warned)
    return writes


def _holds_send(update: Any) -> bool:
    items = update if isinstance(update, list | tuple) else [update]
    return any(isinstance(adopt(item), Send) for item in items)


def describe(writer: str) -> str:
    return {START: "the input", "": "the edit"}.get(writer) or f"node {writer!r}"


def route(wiring: Wiring, router: Router, source: str, answer: Any) -> list[Target]:
    """The targets that a router's answer means."""
    ends = router.ends
    if type(answer) is str:
        name = answer if ends is None else ends.get(answer)
        if name is not None and name in wiring.nodes:
            return [name]
        if name == END:
            return []
    who = f"The router {router.name!r} of {source!r}"
    answers = answer if isinstance(answer, list | tuple) else [answer]
    if ends is not None:
        answers = [_look_up(ends, item, who) for item in answers]
    return to_targets(wiring, answers, who)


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


def to_targets(wiring: Wiring, goto: Any, who: str) -> list[Target]:
    """Check one target or a list of them. `END` is left out."""
    nodes = wiring.nodes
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
            if isinstance(target, Send) and target.timeout and not nodes[name].body.action.is_async:
                raise ValueError(
                    f"{target!r:.200} has a timeout, but a sync node cannot be stopped. Make it async."
                )
            targets.append(target)
        elif name != END:
            raise ValueError(f"{who} leads to the unknown node {name!r}. {suggest(name, [*nodes, END])}")
        elif isinstance(target, Send):
            raise InvalidUpdateError(f"{who} gave a Send to END. Return END itself.")
    return targets
