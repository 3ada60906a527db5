"""Instances of the program's own classes, taken apart and put together without running their constructors.

An instance is stored as a *shape* and a list of parts. The shape is the class's kind and name and the
names of the parts. It is checked against the class once, and then builds every instance.
"""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, Flag
from functools import cached_property, lru_cache
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, get_type_hints

import msgspec

from aiograph.checkpoint._codec import classes
from aiograph.checkpoint._codec.wire import Refused
from aiograph.errors import UnknownClassError

Shape = tuple[type, str, tuple[str, ...], frozenset[str]]
"""The class, its kind, the names of the parts, and those of a Pydantic model's fields that were set."""
Build = Callable[[list[Any]], Any]

_NONE: frozenset[str] = frozenset()
_BASES: tuple[Any, ...] = (str, int, float, bytes, tuple, frozenset, list, dict, set)
_set = object.__setattr__


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Placeholder:
    """Stands for a stored object whose class this program lacks, in a reading that only looks."""

    class_name: str
    fields: dict[str, Any]


@lru_cache(maxsize=1024)
def kind_of(cls: type) -> str | None:
    """How instances of `cls` are stored, if they can be."""
    if cls in classes.registered:
        return "registered"
    if issubclass(cls, Enum):
        return "flag" if issubclass(cls, Flag) else "enum"
    if issubclass(cls, msgspec.Struct):
        return "struct"
    bases = {classes.name_of(base) for base in cls.__mro__}
    if "pydantic.main:BaseModel" in bases:
        return "model"
    if bases & {"pydantic.networks:_BaseUrl", "pydantic.networks:_BaseMultiHostUrl"}:
        return "url"
    if bases & {"pydantic.types:SecretStr", "pydantic.types:SecretBytes"}:
        return "secret"
    if classes.name_of(cls) == "numpy:ndarray" or (cls.__module__ == "numpy" and "numpy:generic" in bases):
        return "numpy"
    native = _native_base(cls)
    if dataclasses.is_dataclass(cls):
        return "dataclass" if native is object and cls is not Placeholder else None
    if native is tuple and hasattr(cls, "_fields"):
        return "namedtuple"
    return "subclass" if native in _BASES and native is not cls else None


def _native_base(cls: type) -> Any:
    """The nearest base that is not written in Python, and so may hold more than attributes."""
    heap, immutable = 1 << 9, 1 << 8
    return next(base for base in cls.__mro__ if base.__flags__ & (heap | immutable) != heap)


@lru_cache(maxsize=1024)
def _slots(cls: type) -> tuple[str, ...]:
    own = [vars(base) for base in reversed(cls.__mro__) if "__slots__" in vars(base)]
    return tuple(name for names in own for name, item in names.items() if type(item) is MemberDescriptorType)


@lru_cache(maxsize=1024)
def _derived(cls: type) -> frozenset[str]:
    """Attributes that are no part of the value."""
    found = (
        name for base in cls.__mro__ for name, item in vars(base).items() if type(item) is cached_property
    )
    return frozenset(found)


@lru_cache(maxsize=1024)
def _excluded(cls: Any) -> dict[str, Any]:
    """Pydantic's description of each field that says `exclude` or `exclude_if`, in a class of any kind."""
    info = getattr(sys.modules.get("pydantic.fields"), "FieldInfo", None)
    if info is None:
        return {}
    described = getattr(cls, "__pydantic_fields__", None)
    if described is None:
        described = {}
        for base in reversed(cls.__mro__):
            for name, hint in inspect.get_annotations(base).items():
                with suppress(Exception):  # An annotation in quotes may name what is not there.
                    holder = SimpleNamespace(__annotations__={name: hint})
                    scope = vars(sys.modules[base.__module__])
                    hint = get_type_hints(holder, scope, include_extras=True)[name]
                for mark in (*getattr(hint, "__metadata__", ()), vars(base).get(name)):
                    if isinstance(mark, info):
                        described[name] = mark
    return {name: f for name, f in described.items() if f.exclude or getattr(f, "exclude_if", None)}


def _without_excluded(cls: type, kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    fields = dict(fields)
    for name, field in _excluded(cls).items():
        if name in fields and (field.exclude or field.exclude_if(fields[name])):
            if _defaults(cls, kind)[name] is None:
                raise Refused(
                    f"has the field {name!r}, which is marked `exclude` and so is not stored. Give it a "
                    "default to load it with, or keep the value out of the state (pass it in `context`)"
                )
            del fields[name]
    return fields


def _defaults(cls: Any, kind: str) -> dict[str, Any]:
    """For each field: a function that gives its default, `None` if it has none, or `_UNSET`."""
    if kind == "struct":
        return {field.name: _default(field, msgspec.NODEFAULT) for field in msgspec.structs.fields(cls)}
    if kind == "namedtuple":
        return dict.fromkeys(cls._fields) | {n: _constant(v) for n, v in cls._field_defaults.items()}
    if kind == "model":
        return {name: _described_default(field) for name, field in cls.model_fields.items()}
    return {
        field.name: _described_default(field.default)
        if type(field.default).__name__ == "FieldInfo"
        else _default(field, dataclasses.MISSING) or (None if field.init else _UNSET)
        for field in dataclasses.fields(cls)
    }


def _described_default(field: Any) -> Any:
    return None if field.is_required() else lambda: field.get_default(call_default_factory=True)


def _attributes(value: Any) -> dict[str, Any]:
    cls: type = type(value)
    found = {name: getattr(value, name) for name in _slots(cls) if hasattr(value, name)}
    found.update(getattr(value, "__dict__", ()))
    for name in (*_derived(cls), "__orig_class__"):
        found.pop(name, None)
    return found


def split(value: Any) -> tuple[Shape, Sequence[Any]]:
    cls: Any = type(value)
    kind = kind_of(cls)
    if kind == "model":
        fields = value.__dict__
        if derived := _derived(cls):
            fields = {name: item for name, item in fields.items() if name not in derived}
        given = frozenset(value.__pydantic_fields_set__)
        if _excluded(cls):
            fields = _without_excluded(cls, kind, fields)
            given -= value.__dict__.keys() - fields.keys()
        shape = cls, kind, tuple(fields), given
        return shape, [*fields.values(), value.__pydantic_extra__, value.__pydantic_private__]
    if kind is None:
        raise Refused(
            f"is of type {cls.__module__}.{cls.__qualname__}, which cannot be stored. Keep it out of the "
            "state (pass it in `context`), make it a dataclass, or call "
            "aiograph.checkpoint.codec.register_type"
        )
    fields = _fields(value, kind)
    if kind in ("dataclass", "struct", "namedtuple") and _excluded(cls):
        fields = _without_excluded(cls, kind, fields)
    return (cls, kind, tuple(fields), _NONE), list(fields.values())


def _fields(value: Any, kind: str) -> dict[str, Any]:
    cls = type(value)
    match kind:
        case "dataclass":
            return _attributes(value)
        case "enum":
            return {"name": value._name_}
        case "flag":
            return {"value": value._value_}
        case "struct":
            return msgspec.structs.asdict(value)
        case "namedtuple":
            return dict(zip(cls._fields, value, strict=True))
        case "url":
            return {"value": str(value)}
        case "secret":
            return {"value": value.get_secret_value()}
        case "numpy":
            if value.dtype.hasobject or value.dtype.kind == "T":
                raise Refused("is a NumPy array of Python objects. Store value.tolist() instead")
            dtype = sys.modules["numpy"].lib.format.dtype_to_descr(value.dtype)
            return {"dtype": dtype, "shape": list(value.shape), "data": value.tobytes()}
        case "registered":
            try:
                return {"value": classes.registered[cls].encode(value)}
            except Exception as error:
                raise Refused(f"made the `encode` registered for {cls.__name__} raise {error!r}") from error
    if attributes := _attributes(value):
        raise Refused(
            f"is of type {cls.__qualname__}, a subclass of a built-in type with attributes of its own "
            f"({', '.join(attributes)}). Call aiograph.checkpoint.codec.register_type"
        )
    base = _native_base(cls)
    return {"value": base.__getnewargs__(value)[0] if base in (str, int, float, bytes) else base(value)}


def builder(kind: str, spelling: Any, names: list[str], given: list[str], hints: Sequence[Any]) -> Build:
    """The function that makes an instance from its parts. Raises `UnknownClassError`."""
    cls = classes.unspell(spelling, hints)
    now = kind_of(cls) if isinstance(cls, type) else None
    if now is None or (now != kind and not {now, kind} <= {"model", "dataclass", "struct", "namedtuple"}):
        raise UnknownClassError(
            f"The class {spelling} was stored as a {kind!r} and is not one in this program. Restore its "
            "definition, or its call of aiograph.checkpoint.codec.register_type."
        )
    match now:
        case "model":
            return _model(cls, names, given if kind == "model" else names, kind == "model")
        case "dataclass":
            return _dataclass(cls, names)
        case "struct":
            fields = _fitter(cls, names, _defaults(cls, now))
            return lambda parts: cls(**fields(parts))
        case "namedtuple":
            fields = _fitter(cls, names, _defaults(cls, now))
            return lambda parts: tuple.__new__(cls, fields(parts).values())
        case "enum":
            return lambda parts: _member(cls, parts[0])
        case "numpy":
            return lambda parts: _array(cls, *parts)
        case "registered":
            return lambda parts: classes.registered[cls].decode(parts[0])
        case "subclass":
            return lambda parts: _subclass(cls, parts[0])
        case "flag" | "url" | "secret":
            return lambda parts: cls(parts[0])
    raise ValueError(f"unknown kind {kind!r}")


def placeholder(spelling: Any, names: list[str]) -> Build:
    name = spelling if isinstance(spelling, str) else spelling[0]
    return lambda parts: Placeholder(name, dict(zip(names, parts, strict=False)))


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def _default(field: Any, missing: Any) -> Any:
    if field.default_factory is not missing:
        return field.default_factory
    return None if field.default is missing else _constant(field.default)


def _fitter(cls: type, names: list[str], defaults: dict[str, Any]) -> Callable[[list[Any]], dict[str, Any]]:
    """Fits stored fields to today's class: new ones get their default, removed ones are dropped."""
    if names == list(defaults):
        return lambda parts: dict(zip(names, parts))  # noqa: B905 (a keyword doubles its time)

    def fit(parts: list[Any]) -> dict[str, Any]:
        stored = dict(zip(names, parts, strict=False))
        return {
            name: stored[name] if name in stored else default()
            for name, default in defaults.items()
            if name in stored or default is not _UNSET
        }

    for name, default in defaults.items():
        if default is None and name not in names:
            raise UnknownClassError(
                f"A stored {classes.name_of(cls)} lacks the field {name!r}, which the class now requires. "
                "Give that field a default."
            )
    return fit


_UNSET: Any = object()


def _dataclass(cls: Any, names: list[str]) -> Build:
    defaults = _defaults(cls, "dataclass")
    # Other attributes, such as those that __post_init__ set, are kept where the class has room for them.
    others = [n for n in names if n not in defaults and (n in _slots(cls) or not hasattr(cls, n))]
    fields = _fitter(cls, names, defaults | dict.fromkeys(others))

    def build(parts: list[Any]) -> Any:
        made = object.__new__(cls)
        for name, item in fields(parts).items():
            with suppress(AttributeError):
                _set(made, name, item)
        return made

    return build


def _model(cls: Any, names: list[str], given: list[str], was_model: bool) -> Build:
    defaults = _defaults(cls, "model")
    fields = _fitter(cls, names, defaults)
    allows_extra = cls.model_config.get("extra") == "allow"
    fields_set = {name for name in given if name in defaults or allows_extra}
    declared = cls.__private_attributes__

    def build(parts: list[Any]) -> Any:
        made = object.__new__(cls)
        extra, private = parts[-2:] if was_model else (None, None)
        for name in declared:
            private = private or {}
            if name not in private:
                attribute = declared[name]
                if attribute.default_factory is not None:
                    private[name] = attribute.default_factory()
                elif type(attribute.default).__name__ != "PydanticUndefinedType":
                    private[name] = attribute.get_default()
        _set(made, "__dict__", fields(parts))
        _set(made, "__pydantic_fields_set__", fields_set.copy())
        _set(made, "__pydantic_extra__", {} if extra is None and allows_extra else extra)
        _set(made, "__pydantic_private__", private)
        return made

    return build


def _member(cls: Any, name: str) -> Any:
    if name not in cls.__members__:
        raise UnknownClassError(
            f"A stored value is {cls.__qualname__}.{name}, which the enum no longer has. Add it back, if "
            "only as an alias of another member."
        )
    return cls.__members__[name]


def _array(cls: type, description: Any, shape: list[int], data: bytes) -> Any:
    numpy = sys.modules["numpy"]
    dtype = numpy.lib.format.descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("an array of objects")
    array = numpy.frombuffer(data, dtype).reshape(shape).copy() if data else numpy.zeros(shape, dtype)
    return array if cls is numpy.ndarray else array[()]


def _subclass(cls: type, value: Any) -> Any:
    base = _native_base(cls)
    made = base.__new__(cls, value)
    if base in (list, dict, set):
        base.__init__(made, value)
    return made
