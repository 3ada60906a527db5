"""The fields that Pydantic's `exclude` and `exclude_if` keep out of storage.

An instance names its own class. A dict does not, so its annotation says which of its keys to leave out.
"""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections import abc
from contextlib import suppress
from functools import lru_cache
from types import SimpleNamespace, UnionType
from typing import Any, Literal, NamedTuple, NotRequired, Union, get_args, get_origin, get_type_hints

from typing_extensions import is_typeddict

from aiograph._hints import unwrap
from aiograph.errors import UnstorableValueError
from aiograph.types import Overwrite

LEFT_OUT: Any = object()


class Field(NamedTuple):
    hint: Any
    info: Any
    """Pydantic's description of it, if it has one."""
    is_required: bool

    @property
    def is_marked(self) -> bool:
        return bool(self.info and (self.info.exclude or getattr(self.info, "exclude_if", None)))

    def excludes(self, value: Any) -> bool:
        return self.is_marked and bool(self.info.exclude or self.info.exclude_if(value))

    def stored(self, value: Any) -> Any:
        """What a dict stores under this key. For an excluded value, that is its default or `LEFT_OUT`."""
        if isinstance(value, Overwrite):
            return kept if (kept := self.stored(value.value)) is LEFT_OUT else Overwrite(kept)
        if not self.excludes(value):
            return trimmed(self.hint, value)
        return LEFT_OUT if self.info.is_required() else self.info.get_default(call_default_factory=True)


def _info_class() -> Any:
    return getattr(sys.modules.get("pydantic.fields"), "FieldInfo", None)


@lru_cache(maxsize=1024)
def _fields(cls: Any) -> dict[str, Field]:
    if (described := getattr(cls, "__pydantic_fields__", None)) is not None:
        return {name: Field(info.annotation, info, info.is_required()) for name, info in described.items()}
    fields = {}
    for base in reversed(cls.__mro__):
        for name, hint in inspect.get_annotations(base).items():
            with suppress(Exception):  # An annotation in quotes may name what is not there.
                holder, scope = SimpleNamespace(__annotations__={name: hint}), sys.modules[base.__module__]
                hint = get_type_hints(holder, {cls.__name__: cls, **vars(scope)}, include_extras=True)[name]
            marks = [m for m in (*unwrap(hint)[1], vars(base).get(name)) if isinstance(m, _info_class())]
            info = next((mark for mark in marks if Field(hint, mark, False).is_marked), None)
            fields[name] = Field(hint, info, _is_required(cls, name, hint))
    return fields


def _is_required(cls: Any, name: str, hint: Any) -> bool:
    if is_typeddict(cls):  # Its own list of keys misses a `NotRequired` in quotes.
        return name in cls.__required_keys__ and get_origin(hint) is not NotRequired
    field = getattr(cls, "__dataclass_fields__", {}).get(name)
    return field is not None and field.default is field.default_factory is dataclasses.MISSING


def _record_of(bare: Any) -> Any:
    """The class, if a dict can stand for one of its instances."""
    cls = get_origin(bare) or bare
    is_record = isinstance(cls, type) and (
        is_typeddict(cls) or dataclasses.is_dataclass(cls) or hasattr(cls, "__pydantic_fields__")
    )
    return cls if is_record else None


def _reaches_a_mark(hint: Any, seen: dict[int, Any]) -> bool:
    if id(bare := unwrap(hint)[0]) in seen:
        return False
    seen[id(bare)] = bare
    if (cls := _record_of(bare)) is None:
        return any(_reaches_a_mark(argument, seen) for argument in get_args(bare))
    return any(field.is_marked or _reaches_a_mark(field.hint, seen) for field in _fields(cls).values())


def excluding(hint: Any) -> dict[str, Field]:
    """The fields of a class that are marked, or whose annotation has a marked field at any depth."""
    cls = get_origin(hint) or hint
    return _excluding(cls) if isinstance(cls, type) and _info_class() else {}


@lru_cache(maxsize=1024)
def _excluding(cls: type) -> dict[str, Field]:
    return {name: f for name, f in _fields(cls).items() if f.is_marked or _reaches_a_mark(f.hint, {})}


def has_exclusions(hint: Any) -> bool:
    return _info_class() is not None and _reaches_a_mark(hint, {})


def trimmed(hint: Any, value: Any) -> Any:
    """`value` without the excluded keys of the dicts in it. If it has none, it is the same object."""
    if type(value) not in (dict, list, tuple):
        return value
    bare = unwrap(hint)[0]
    origin, arguments = get_origin(bare), get_args(bare)
    if origin in (Union, UnionType):
        members = [member for member in arguments if _fits(member, value)]
        for member in members or arguments:
            value = trimmed(member, value)
        return value
    if (cls := _record_of(bare)) is not None:
        return _trimmed_record(cls, value) if type(value) is dict else value
    if not (isinstance(origin, type) and issubclass(origin, abc.Iterable) and arguments):
        return value
    if issubclass(origin, abc.Mapping):
        if type(value) is not dict:
            return value
        return _changed(value, {key: trimmed(arguments[-1], item) for key, item in value.items()})
    if type(value) is dict:  # A reducer may take one item for a list.
        return trimmed(arguments[0], value)
    is_fixed = origin is tuple and ... not in arguments and len(arguments) == len(value)
    items = [trimmed(arguments[index if is_fixed else 0], item) for index, item in enumerate(value)]
    return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)


def _fits(hint: Any, value: Any) -> bool:
    """Whether `value` can be meant as this member of a union."""
    if (cls := _record_of(bare := unwrap(hint)[0])) is None:
        origin = get_origin(bare)
        return isinstance(origin, type) and isinstance(value, origin)
    if type(value) is not dict:
        return False
    for name, field in _fields(cls).items():
        tag = unwrap(field.hint)[0]
        if not (given := [value[key] for key in _names(name, field) if key in value]):
            if field.is_required:
                return False
        elif get_origin(tag) is Literal and given[0] not in get_args(tag):
            return False
    return True


def _names(name: str, field: Field) -> set[str]:
    alias = field.info and (field.info.validation_alias or field.info.alias)
    return {name, alias} if isinstance(alias, str) else {name}


def _trimmed_record(cls: Any, value: dict[Any, Any]) -> dict[Any, Any]:
    kept = dict(value)
    for name, field in _excluding(cls).items():
        for key in _names(name, field) & value.keys():
            is_made_again = not is_typeddict(cls) and field.excludes(value[key])  # By its class, on reading.
            kept[key] = LEFT_OUT if is_made_again else field.stored(value[key])
            if kept[key] is LEFT_OUT:
                del kept[key]
                if field.is_required:
                    fix = "Make it NotRequired" if is_typeddict(cls) else "Give it a default"
                    raise UnstorableValueError(
                        f"The field {name!r} of {cls.__name__} is marked `exclude` and so is not stored, but "
                        f"it is required. {fix}, or keep the value out of the state (pass it in `context`)."
                    )
    return _changed(value, kept)


def _changed(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    return old if len(old) == len(new) and all(new[key] is item for key, item in old.items()) else new
