"""From JSON that a person has typed to the values that a graph expects.

JSON has no dates, sets or classes. The key's annotation says what is meant and, where that is vague, the
value that is being replaced. Any part that was left as it was stays the very same value.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections import abc, deque
from copy import copy
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import msgspec
from typing_extensions import is_typeddict

from aiograph._facade import Plan, Unresolved, fields_of, unwrap
from aiograph._json import encode
from aiograph._suggest import suggest
from aiograph.graph.message import add_messages

NOTHING: Any = object()
"""There is no earlier value."""
_JSON = (str, int, float, bool, NoneType)


class MisfitError(ValueError):
    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path}: {problem}")


def class_of(hint: Any) -> type | None:
    """`None` for a hint that says nothing, or that is no class."""
    cls = get_origin(hint) or hint
    is_vague = not isinstance(cls, type) or cls in (Any, object, UnionType) or issubclass(cls, Unresolved)
    return None if is_vague else cls


def arms_of(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else ()


def record_fields(cls: type | None) -> dict[str, Any] | None:
    """The fields of a TypedDict, a dataclass, a named tuple, a Struct or a Pydantic model."""
    marks = "__dataclass_fields__", "__pydantic_validator__", "__struct_fields__", "_fields"
    return fields_of(cls) if is_typeddict(cls) or any(hasattr(cls, mark) for mark in marks) else None


def holds_messages(plan: Plan, key: str) -> bool:
    return key in plan.schema.stamps


def fit_key(plan: Plan, key: str, value: Any, old: Any = NOTHING, *, replaces: bool = False) -> Any:
    """A write to one key of the state. Unless it `replaces` the `old` value, a reducer may get it."""
    hint, reducer = plan.schema.keys[key], None if replaces else plan.schema.reducers.get(key)
    if holds_messages(plan, key):
        return _messages(value, old, key, replaces)
    try:
        return fit(value, hint, old, key)
    except MisfitError:
        if reducer is None or inspect.isbuiltin(reducer):
            raise
    hints = [unwrap(each.annotation)[0] for each in inspect.signature(reducer).parameters.values()]
    return fit(value, hints[1] if len(hints) > 1 else Any, NOTHING, key)  # It may take another type.


def _messages(value: Any, old: Any, path: str, replaces: bool) -> Any:
    known = {_as_a_page_sends(each): each for each in old} if isinstance(old, list) else {}
    items = value if isinstance(value, list) else [value]
    classes = {each.type: type(each) for each in known.values() if hasattr(each, "model_validate")}

    def message(item: Any) -> Any:
        if (same := known.get(_as_a_page_sends(item))) is not None:
            return same
        cls = classes.get(item.get("type")) if isinstance(item, dict) else None
        return item if cls is None else cls.model_validate(item)

    try:
        items = [*map(message, items)]
        merged = add_messages([] if replaces else [*known.values()], items)
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        raise MisfitError(path, str(error).partition("\n")[0]) from None
    return merged if replaces else items


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _as_a_page_sends(value: Any) -> bytes:
    """JavaScript writes 1.0 as 1, and puts the keys that are numbers first."""
    return msgspec.json.encode(msgspec.json.Decoder(float_hook=_number).decode(encode(value)), order="sorted")


def fit(value: Any, hint: Any, old: Any, path: str) -> Any:
    """`value` as a `hint`, or as what `old` is. It raises `MisfitError`."""
    if old is not NOTHING and _as_a_page_sends(old) == _as_a_page_sends(value):
        return old
    if arms := arms_of(hint := unwrap(hint)[0]):
        return _fit_one_of(value, arms, old, path)
    if hint is inspect.Parameter.empty or (class_of(hint) is None and get_origin(hint) is None):
        if old is NOTHING or value is None or _is_another_kind(value, old):
            return float(value) if type(old) is float and type(value) is int else value
        hint = type(old)
    cls = class_of(hint)
    if cls is not None and type(old) is not object and not is_typeddict(cls) and _is_kind_of(old, cls):
        cls = type(old)
    if cls is not None and (fields := record_fields(cls)) is not None:
        return _record(value, cls, fields, old, path)
    if cls is not None and issubclass(cls, abc.Mapping):
        return _mapping(value, get_args(hint), old, path)
    if cls is not None and issubclass(cls, abc.Collection) and not issubclass(cls, str | bytes | bytearray):
        return _collection(value, cls, get_args(hint), old, path)
    return _leaf(value, hint, path)


def _is_another_kind(value: Any, old: Any) -> bool:
    """Without an annotation, plain JSON can be replaced by any other."""
    return type(old) in _JSON or (type(old) in (list, dict) and type(value) is not type(old))


def _is_kind_of(value: Any, cls: type) -> bool:
    return cls in type(value).__mro__ or (cls.__module__ == abc.__name__ and isinstance(value, cls))


def _fit_one_of(value: Any, arms: tuple[Any, ...], old: Any, path: str) -> Any:
    def is_unlike_old(arm: Any) -> bool:
        return (cls := class_of(unwrap(arm)[0])) is None or not _is_kind_of(old, cls)

    errors = []
    for arm in sorted(arms, key=lambda arm: (arm is NoneType, is_unlike_old(arm))):
        try:
            return fit(value, arm, old, path)
        except MisfitError as error:
            errors.append(error)
    raise errors[0]


def _expect(value: Any, kind: type, path: str) -> None:
    if type(value) is not kind:
        raise MisfitError(path, f"expected {'a list' if kind is list else 'an object'}, not {value!r:.60}.")


def _record(value: Any, cls: type, fields: dict[str, Any], old: Any, path: str) -> Any:
    if issubclass(cls, tuple) and type(value) is list and len(value) <= len(fields):
        value = dict(zip(fields, value, strict=False))
    _expect(value, dict, path)
    is_plain = is_typeddict(cls)
    before = {name: getattr(old, name, NOTHING) for name in fields} if type(old) is cls else {}
    before = old if isinstance(old, dict) else before
    shown = msgspec.json.decode(encode(old)) if before and not issubclass(cls, tuple) else {}
    made = {}
    for name, item in value.items():
        if name in fields or (is_plain and name in before):
            made[name] = fit(item, fields.get(name, Any), before.get(name, NOTHING), f"{path}.{name}")
        elif getattr(cls, "model_config", {}).get("extra") == "allow":
            made[name] = item
        elif shown.get(name, NOTHING) != item:  # Else it is one that the class computes.
            raise MisfitError(path, f"{cls.__name__} has no field {name!r}. {suggest(name, fields)}")
    if is_plain:
        return made
    made |= {name: was for name, was in before.items() if shown and name not in shown and was is not NOTHING}
    try:
        validate = getattr(cls, "model_validate", None)
        return (
            cls(**made) if validate is None or dataclasses.is_dataclass(cls) else validate(made, by_name=True)
        )
    except (TypeError, ValueError) as error:
        raise MisfitError(path, " ".join(str(error).split()[:60])) from None


def _mapping(value: Any, hints: tuple[Any, ...], old: Any, path: str) -> Any:
    _expect(value, dict, path)
    key_hint, item_hint = (*hints, Any, Any)[:2]
    before = old if isinstance(old, abc.Mapping) else {}
    keys = dict(zip(msgspec.json.decode(encode(dict.fromkeys(before))), before, strict=False))
    if class_of(key_hint) is None and len(kinds := {*map(type, before)}) == 1:
        key_hint = kinds.pop()
    made = copy(old) if isinstance(old, dict) else {}
    made.clear()
    for text, item in value.items():
        key = keys[text] if text in keys else _leaf(text, key_hint, path, strict=False)
        made[key] = fit(item, item_hint, before.get(key, NOTHING), f"{path}.{text}")
    return made


def _collection(value: Any, cls: type, hints: tuple[Any, ...], old: Any, path: str) -> Any:
    _expect(value, list, path)
    is_fixed = issubclass(cls, tuple) and bool(hints) and hints[-1] is not ...
    if is_fixed and len(hints) != len(value):
        raise MisfitError(path, f"expected {len(hints)} items, not {len(value)}.")
    before = [*old] if isinstance(old, list | tuple | set | frozenset | deque) else []
    known = {_as_a_page_sends(item): item for item in before}
    kept = (
        [known.get(_as_a_page_sends(item), NOTHING) for item in value] if before else [NOTHING] * len(value)
    )
    stays = {*map(id, kept)}
    changed = (item for item in before if id(item) not in stays)
    alike = before[-1] if len({*map(type, before)}) == 1 else NOTHING
    items = []
    for at, (item, same) in enumerate(zip(value, kept, strict=True)):
        hint = hints[at if is_fixed else 0] if hints else Any
        items.append(fit(item, hint, next(changed, alike), f"{path}[{at}]") if same is NOTHING else same)
    if isinstance(old, deque):
        return deque(items, old.maxlen)
    try:
        return (set if issubclass(cls, abc.Set) else list)(items) if inspect.isabstract(cls) else cls(items)
    except TypeError as error:
        raise MisfitError(path, f"{error}.") from None


def _leaf(value: Any, hint: Any, path: str, *, strict: bool = True) -> Any:
    def build(cls: type, given: Any) -> Any:
        if cls.__module__.partition(".")[0] not in ("pathlib", "ipaddress"):
            raise ValueError(f"JSON cannot make a {cls.__name__}")
        return cls(given)

    try:
        return msgspec.convert(value, hint, strict=strict, dec_hook=build)
    except (msgspec.ValidationError, TypeError) as error:
        raise MisfitError(path, f"{error}.".replace("`", "")) from None
