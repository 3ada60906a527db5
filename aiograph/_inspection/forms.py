"""What a graph takes as input and as context: described for a form, and checked when that is sent."""

from __future__ import annotations

import dataclasses
import re
from collections import abc
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from types import NoneType
from typing import Annotated, Any, Literal, NotRequired, Required, get_args, get_origin
from uuid import UUID

from typing_extensions import ReadOnly, is_typeddict

from aiograph._facade import Plan, fields_of, unwrap
from aiograph._inspection.typed import (
    NOTHING,
    MisfitError,
    arms_of,
    class_of,
    fit,
    fit_key,
    holds_messages,
    is_message,
    record_fields,
)
from aiograph._suggest import suggest
from aiograph.constants import ROOT, START

Field = dict[str, Any]
_EXAMPLES: dict[type, Any] = {
    str: "",
    bool: False,
    int: 0,
    float: 0,
    Decimal: "0.00",
    datetime: datetime(2030, 1, 31, 9, 30, tzinfo=UTC),
    date: date(2030, 1, 31),
    time: time(9, 30),
    timedelta: timedelta(minutes=1),
    UUID: UUID(int=0),
}
_DEEPEST = 4


def has_keys(plan: Plan) -> bool:
    return plan.entry.name == START and not plan.schema.is_root


def input_fields(plan: Plan) -> list[Field] | None:
    """`None` for a graph whose input is one value."""
    if not has_keys(plan):
        return None
    required = _required_inputs(plan)
    return [
        _field(key, hint, key in required) | ({"kind": "message"} if _is_chat(plan, key) else {})
        for key, hint in plan.schema.keys.items()
        if key in plan.input_keys
    ]


def whole_input(plan: Plan) -> Field | None:
    """For a graph whose input is one value."""
    if has_keys(plan):
        return None
    return _field("", plan.schema.keys[ROOT] if plan.entry.name == START else plan.input_schema, True)


def _is_chat(plan: Plan, key: str) -> bool:
    hint = unwrap(plan.schema.keys[key])[0]
    is_list = class_of(hint) in (list, abc.Sequence) and any(map(is_message, get_args(hint)))
    return is_list or holds_messages(plan, key)


def growing_keys(plan: Plan) -> list[str]:
    """The keys of the input that have a reducer. A message sent to any other would replace the rest."""
    return [key for key in plan.schema.reducers if key in plan.input_keys] if has_keys(plan) else []


def context_fields(plan: Plan) -> list[Field] | None:
    fields, required = fields_of(plan.context_schema), _required(plan.context_schema)
    return [_field(name, hint, name in required) for name, hint in fields.items()] if fields else None


def _required(schema: Any) -> set[str]:
    if is_typeddict(schema):
        # `__required_keys__` misses a mark in an annotation that is a string.
        marks = {key: _mark_of(hint) for key, hint in (fields_of(schema) or {}).items()}
        declared = {key for key in schema.__required_keys__ if marks[key] is not NotRequired}
        return declared | {key for key, mark in marks.items() if mark is Required}
    if hasattr(schema, "model_fields"):
        return {name for name, info in schema.model_fields.items() if info.is_required()}
    fields = dataclasses.fields(schema) if dataclasses.is_dataclass(schema) else ()
    return {f.name for f in fields if f.init and f.default is f.default_factory is dataclasses.MISSING}


def _mark_of(hint: Any) -> Any:
    return _mark_of(get_args(hint)[0]) if get_origin(hint) in (Annotated, ReadOnly) else get_origin(hint)


def _required_inputs(plan: Plan) -> set[str]:
    """A state that is a TypedDict begins with any of its keys, however it is declared."""
    is_state = plan.input_schema in (None, plan.schema.classes[0])
    schema = plan.schema.classes[0] if is_state else plan.input_schema
    return set() if is_state and is_typeddict(schema) else _required(schema) - plan.schema.empties.keys()


def _field(name: str, hint: Any, required: bool) -> Field:
    hint = unwrap(hint)[0]
    arms = [unwrap(arm)[0] for arm in arms_of(hint) if arm is not NoneType] or [hint]
    choices = _choices(arms[0]) if len(arms) == 1 else None
    example = _example(hint, 0)
    is_text = len(arms) == 1 and example is not None and not isinstance(example, int | list | dict)
    return {
        "name": name,
        "type": _name_of(hint),
        "kind": "choice" if choices else "text" if is_text else "json",
        "choices": choices,
        "template": example,
        "required": required,
    }


def _name_of(hint: Any) -> str:
    if get_origin(hint) is None:
        return getattr(hint, "__name__", "Any")
    return re.sub(r"(\w+\.|<locals>\.)+(?=\w)", "", str(hint))[:80]


def _choices(hint: Any) -> list[Any] | None:
    if get_origin(hint) is Literal:
        return [*get_args(hint)]
    if isinstance(hint, type) and issubclass(hint, Enum):
        return [*hint]
    return [True, False] if hint is bool else None


def _example(hint: Any, depth: int) -> Any:
    if arms := arms_of(hint := unwrap(hint)[0]):
        return _example(next(arm for arm in arms if arm is not NoneType), depth)
    if hint is not bool and (choices := _choices(hint)):
        return choices[0]
    if (cls := class_of(hint)) is None or cls in _EXAMPLES or depth > _DEEPEST:
        return cls and _EXAMPLES.get(cls)
    if is_message(cls):
        return {"role": "user", "content": ""}
    if (fields := record_fields(cls)) is not None:
        if getattr(cls, "__pydantic_root_model__", False):
            return _example(fields["root"], depth + 1)
        return {name: _example(each, depth + 1) for name, each in fields.items()}
    if issubclass(cls, abc.Mapping):
        return {}
    if issubclass(cls, abc.Collection) and not issubclass(cls, bytes):
        return [_example(each, depth + 1) for each in get_args(hint) if class_of(each) or get_origin(each)]
    return None


def fit_update(plan: Plan, values: Any, old: Any, *, replaces: bool = False) -> Any:
    """An edit of the state `old`. It raises `MisfitError`."""
    if plan.schema.is_root:
        return fit_key(plan, ROOT, values, old, replaces=replaces)
    return _fit_keys(plan, values, plan.schema.keys, old, replaces, "The update")


def fit_input(plan: Plan, values: Any, old: abc.Mapping[str, Any]) -> Any:
    """New input for a thread whose state is `old`. It raises `MisfitError`."""
    if plan.entry.name != START:
        return fit(values, plan.input_schema, NOTHING, "The input")
    if plan.schema.is_root:
        return fit_key(plan, ROOT, values)
    chats = {  # What is added to a list of LangChain's messages becomes one, whatever its annotation.
        key: items[-1:]
        for key in growing_keys(plan)
        if isinstance(items := old.get(key), list) and items and is_message(type(items[-1]))
    }
    made = _fit_keys(plan, values, plan.input_keys, chats, False, "The input")
    for key in sorted(_required_inputs(plan) - made.keys() - old.keys()):
        raise MisfitError("The input", f"it needs {key!r}.")
    return made


def _fit_keys(
    plan: Plan, values: Any, keys: abc.Collection[str], old: Any, replaces: bool, what: str
) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise MisfitError(what, f"it must be an object with keys of the state: {', '.join(sorted(keys))}.")
    values = {plan.schema.aliases.get(key, key): value for key, value in values.items()}
    for key in values.keys() - {*keys}:
        raise MisfitError(what, f"the graph has no key {key!r}. {suggest(key, keys)}")
    return {
        key: fit_key(plan, key, value, old.get(key, NOTHING), replaces=replaces)
        for key, value in values.items()
    }


def fit_context(plan: Plan, values: Any) -> Any:
    """`values` is `None` where none was given. It raises `MisfitError`."""
    for name in sorted(_required(plan.context_schema).difference(values or ())):
        raise MisfitError("The context", f"it needs {name!r}.")
    return values if values is None else fit(values, plan.context_schema or Any, NOTHING, "context")
