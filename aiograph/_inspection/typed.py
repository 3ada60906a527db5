"""From JSON that a person has typed to the values that a graph expects.

JSON has no dates, sets or classes. The key's annotation says what is meant and, where that is vague, the
value that is being replaced. Any part that was left as it was stays the very same value.
"""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections import abc, defaultdict, deque
from copy import copy
from datetime import datetime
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
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_MOST_PAIRS = 10_000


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


def is_message(hint: Any) -> bool:
    """Whether it is one of LangChain's classes of messages, or a union of them."""
    hint = unwrap(hint)[0]
    return all(map(is_message, arms)) if (arms := arms_of(hint)) else hasattr(hint, "content_blocks")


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
    if is_message(hint := unwrap(hint)[0]):
        return _message(value, old, path)
    if arms := arms_of(hint):
        return _fit_one_of(value, arms, old, path)
    if hint is inspect.Parameter.empty or (class_of(hint) is None and get_origin(hint) is None):
        if old is NOTHING or value is None or _is_another_kind(value, old):
            return float(value) if type(old) is float and type(value) is int else value
        return fit(value, type(old), old, path) if type(old) is not object else value
    if (cls := class_of(hint)) is None:
        return _leaf(value, hint, path)
    if not is_typeddict(cls) and _is_kind_of(old, cls):
        cls = type(old)
    if cls.__module__ == "numpy":
        return _numbers(value, cls, old, path)
    if getattr(cls, "__pydantic_root_model__", False):
        return _validated(value, cls, path)
    if (fields := record_fields(cls)) is not None:
        given = dict(zip(getattr(cls, "__parameters__", ()), get_args(hint), strict=False))
        fields = {name: _bound(each, given) for name, each in fields.items()} if given else fields
        return _record(value, cls, fields, old, path)
    if issubclass(cls, abc.Mapping):
        return _mapping(value, cls, get_args(hint), old, path)
    if issubclass(cls, _COLLECTIONS) or (cls.__module__ == abc.__name__ and issubclass(cls, abc.Iterable)):
        return _collection(value, cls, get_args(hint), old, path)
    if hasattr(cls, "__get_pydantic_core_schema__"):
        return _validated(value, hint, path)
    made = _leaf(value, hint, path)
    if isinstance(old, datetime) and old.tzinfo and isinstance(made, datetime) and made.tzinfo:
        local = made.astimezone(old.tzinfo)  # JSON has only the offset of a time zone.
        return local if made.utcoffset() in (local.utcoffset(), old.utcoffset()) else made
    return made


def _bound(hint: Any, given: dict[Any, Any]) -> Any:
    """`hint` with the `given` types in place of its type variables."""
    if get_origin(hint) is not None and (free := getattr(hint, "__parameters__", ())):
        return hint[tuple(given.get(each, Any) for each in free)]
    return given.get(hint, hint)


def _message(value: Any, old: Any, path: str) -> Any:
    """Its own role chooses its class."""
    from langchain_core.messages import convert_to_messages

    if not isinstance(value, dict | list):  # In a union, text is meant for another type.
        raise MisfitError(path, f"expected an object with a role and a content, not {value!r:.60}.")
    if is_message(type(old)) and isinstance(value, dict) and value.get("type") == old.type:
        return _record(value, type(old), record_fields(type(old)) or {}, old, path)
    try:
        return convert_to_messages([value])[0]
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        raise MisfitError(path, str(error).partition("\n")[0]) from None


def _numbers(value: Any, cls: type, old: Any, path: str) -> Any:
    """An array or a scalar of NumPy's. Only a float may be rounded to fit."""
    numpy = sys.modules["numpy"]
    is_array = issubclass(cls, numpy.ndarray)
    dtype = getattr(old, "dtype", None) if is_array else numpy.dtype(cls)
    try:
        made = numpy.array(value, None if dtype is None or dtype.kind == "U" else dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise MisfitError(path, f"{error}.") from None
    is_rounded = made.dtype.kind == "f" and numpy.array(value).dtype.kind in "fiu"
    if is_array != bool(made.ndim) or not (is_rounded or msgspec.json.decode(encode(made)) == value):
        raise MisfitError(path, f"{value!r:.60} is no {cls.__name__} of {made.dtype}.")
    return made[()]


def _validated(value: Any, hint: Any, path: str) -> Any:
    """For a type of Pydantic's."""
    from pydantic import TypeAdapter

    try:
        return TypeAdapter(hint).validate_python(value)
    except (TypeError, ValueError) as error:
        raise MisfitError(path, " ".join(str(error).split()[:60])) from None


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
    names = _names_by_alias(cls)
    made, left = {}, {}
    for key, item in value.items():
        name = key if key in fields else names.get(key, key)
        was = before.get(name, NOTHING)
        if was is not NOTHING and key in shown and _as_a_page_sends(shown[key]) == _as_a_page_sends(item):
            left[name] = was  # Its class may show it as something else, such as stars for a secret.
        elif name in fields or (is_plain and name in before):
            made[name] = fit(item, fields.get(name, Any), was, f"{path}.{key}")
        elif getattr(cls, "model_config", {}).get("extra") == "allow":
            made[name] = item
        elif shown.get(key, NOTHING) != item:  # Else it is one that the class computes.
            raise MisfitError(path, f"{cls.__name__} has no field {key!r}. {suggest(key, fields)}")
    if is_plain:
        return {name: (made | left)[name] for name in value if name in made or name in left}
    visible = {names.get(key, key) for key in shown} | {*shown, *made}
    left |= {
        name: was for name, was in before.items() if shown and name not in visible and was is not NOTHING
    }
    is_model = hasattr(cls, "model_validate") and not dataclasses.is_dataclass(cls)
    try:
        new = cls.model_validate(made | left, by_name=True) if is_model else cls(**made, **left)  # type: ignore[attr-defined]
    except (TypeError, ValueError) as error:
        raise MisfitError(path, " ".join(str(error).split()[:60])) from None
    if is_model:  # A validator that converts has already had its turn at these.
        vars(new).update(left)
    return new


def _names_by_alias(cls: type) -> dict[str, str]:
    return {
        alias: name
        for name, info in getattr(cls, "model_fields", {}).items()
        for alias in (info.alias, info.validation_alias, info.serialization_alias)
        if isinstance(alias, str)
    }


def _mapping(value: Any, cls: type, hints: tuple[Any, ...], old: Any, path: str) -> Any:
    _expect(value, dict, path)
    key_hint, item_hint = (*hints, Any, Any)[:2]
    before = old if isinstance(old, abc.Mapping) else {}
    keys = dict(zip(msgspec.json.decode(encode(dict.fromkeys(before))), before, strict=False))
    if class_of(key_hint) is None and len(kinds := {*map(type, before)}) == 1:
        key_hint = kinds.pop()
    made = copy(old) if isinstance(old, dict) else cls() if cls.__module__ == "collections" else {}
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
    olds = _counterparts(value, [*old] if isinstance(old, _COLLECTIONS) else [])
    items = [
        fit(item, hints[at if is_fixed else 0] if hints else Any, was, f"{path}[{at}]")
        for at, (item, was) in enumerate(zip(value, olds, strict=True))
    ]
    if isinstance(old, deque):
        return deque(items, old.maxlen)
    try:
        return (set if issubclass(cls, abc.Set) else list)(items) if inspect.isabstract(cls) else cls(items)
    except TypeError as error:
        raise MisfitError(path, f"{error}.") from None


def _counterparts(items: list[Any], before: list[Any]) -> list[Any]:
    """For each of `items`, the old item that it is, or that it was made from, or one like it."""
    if not before:
        return [NOTHING] * len(items)
    places = defaultdict[bytes, deque[int]](deque)  # JSON shows some values alike, such as NaN and infinity.
    for at, item in enumerate(before):
        places[_as_a_page_sends(item)].append(at)
    first = {text: each[0] for text, each in places.items()}
    found = [
        places[text].popleft() if places[text] else first.get(text) for text in map(_as_a_page_sends, items)
    ]
    free = dict.fromkeys(sorted({*range(len(before))}.difference(found)))
    changed = [at for at, place in enumerate(found) if place is None]
    if len(changed) * len(free) <= _MOST_PAIRS:
        new, old = {at: _traits(items[at]) for at in changed}, {at: _traits(before[at]) for at in free}
        for _, at, place in sorted((len(new[at] ^ old[place]), at, place) for at in new for place in old):
            if found[at] is None and place in free:
                found[at] = place
                del free[place]
    else:
        for at, place in zip(changed, free, strict=False):
            found[at] = place
    alike = before[-1] if len({*map(type, before)}) == 1 else NOTHING
    return [alike if place is None else before[place] for place in found]


def _traits(item: Any) -> set[Any]:
    """Its kind in JSON, its keys, and each key with its value."""
    shown = msgspec.json.decode(_as_a_page_sends(item))
    pairs = [(key, encode(each)) for key, each in shown.items()] if isinstance(shown, dict) else []
    return {type(shown), *pairs, *(key for key, _ in pairs)}


def _leaf(value: Any, hint: Any, path: str, *, strict: bool = True) -> Any:
    def build(cls: type, given: Any) -> Any:
        if cls.__module__.partition(".")[0] not in ("pathlib", "ipaddress"):
            raise ValueError(f"JSON cannot make a {cls.__name__}")
        return cls(given)

    try:
        return msgspec.convert(value, hint, strict=strict, dec_hook=build)
    except (msgspec.ValidationError, TypeError) as error:
        raise MisfitError(path, f"{error}.".replace("`", "")) from None
