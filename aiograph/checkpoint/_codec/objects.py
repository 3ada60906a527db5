"""Instances of the program's own classes, taken apart and put together without running their constructors.

An instance is stored as a *shape* and a list of parts. The shape is the class's kind and name and the
names of the parts. It is checked against the class once, and then builds every instance.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from enum import Enum, Flag
from functools import cached_property, lru_cache, partial
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, get_args

import msgspec

from aiograph._excluded import Field, excluding, trimmed
from aiograph.checkpoint._codec import classes, libraries
from aiograph.checkpoint._codec.wire import Refused
from aiograph.errors import UnknownClassError

Shape = tuple[type, str, tuple[str, ...], frozenset[str]]
"""The class, its kind, the names of the parts, and those of a Pydantic model's fields that were set."""
Build = Callable[[list[Any]], Any]

_NONE: frozenset[str] = frozenset()
_BASES: tuple[Any, ...] = (str, int, float, bytes, tuple, frozenset, list, dict, set)
_RECORDS = {"model", "old model", "dataclass", "struct", "namedtuple"}
"""A class may change from one of these kinds to another."""
_DROPPED = ""
"""Among a model's private attributes: one of them could not be stored."""
_blank, _set = object.__new__, object.__setattr__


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
    bases = {classes.name_of(base).replace("pydantic.v1.", "pydantic.") for base in cls.__mro__}
    if "pydantic.main:BaseModel" in bases:
        return "model" if hasattr(cls, "__pydantic_fields_set__") else "old model"
    if bases & {"pydantic.networks:_BaseUrl", "pydantic.networks:_BaseMultiHostUrl"}:
        return "url"
    if bases & {"pydantic.types:SecretStr", "pydantic.types:SecretBytes"}:
        return "secret"
    if classes.name_of(cls) == "numpy:ndarray" or (cls.__module__ == "numpy" and "numpy:generic" in bases):
        return "numpy"
    if cls.__module__.partition(".")[0] == "pandas" and cls.__name__ in libraries.PANDAS:
        return "pandas"
    if cls.__module__.startswith("pydantic_core") and cls.__name__ == "ValidationError":
        return "invalid"
    native = _native_base(cls)
    if issubclass(cls, BaseException):
        return "exception" if native.__module__ == "builtins" else None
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
def _excluded(cls: Any) -> dict[str, Field]:
    """Each field that says `exclude` or `exclude_if`, or that may hold a dict with such a key."""
    if kind_of(cls) == "old model":
        marks, field = (
            (cls.__exclude_fields__ or {}).items(),
            Field(Any, SimpleNamespace(exclude=True), False),
        )
        return {name: field for name, mark in marks if mark is True or mark is ...}
    return excluding(cls)


def _without_excluded(cls: type, kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    fields = dict(fields)
    for name, field in _excluded(cls).items():
        if name not in fields:
            continue
        if not field.excludes(fields[name]):
            fields[name] = trimmed(field.hint, fields[name])
        elif _defaults(cls, kind)[name] is None:
            raise Refused(
                f"has the field {name!r}, which is marked `exclude` and so is not stored. Give it a "
                "default to load it with, or keep the value out of the state (pass it in `context`)"
            )
        else:
            del fields[name]
    return fields


def _defaults(cls: Any, kind: str) -> dict[str, Any]:
    """For each field: a function that gives its default, `None` if it has none, or `_UNSET`."""
    if kind == "struct":
        return {field.name: _default(field, msgspec.NODEFAULT) for field in msgspec.structs.fields(cls)}
    if kind == "namedtuple":
        return dict.fromkeys(cls._fields) | {n: _constant(v) for n, v in cls._field_defaults.items()}
    if kind == "old model":
        return {name: None if field.required else field.get_default for name, field in cls.__fields__.items()}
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


def split(value: Any, can_store: Callable[[Any], bool]) -> tuple[Shape, list[Any]]:
    """`can_store` decides on the parts that a value can do without."""
    cls: Any = type(value)
    kind = kind_of(cls)
    if kind == "model" and _is_plain_model(cls) and value.__pydantic_private__ is None:  # As a message is.
        fields = value.__dict__
        shape = cls, kind, (*fields,), frozenset(value.__pydantic_fields_set__)
        return shape, [*fields.values(), value.__pydantic_extra__, None]
    if kind == "model" or kind == "old model":
        fields = value.__dict__
        if derived := _derived(cls):
            fields = {name: item for name, item in fields.items() if name not in derived}
        if kind == "model":
            given, extra, private = (
                value.__pydantic_fields_set__,
                value.__pydantic_extra__,
                value.__pydantic_private__,
            )
        else:
            given, extra = value.__fields_set__, None
            private = {
                name: getattr(value, name) for name in cls.__private_attributes__ if hasattr(value, name)
            }
        if _excluded(cls):
            fields = _without_excluded(cls, kind, fields)
            given = given - (value.__dict__.keys() - fields.keys())
        if (
            _serializes_itself(cls)
            and not can_store(fields)
            and (dumped := _dumped(value, fields, can_store))
        ):
            return (cls, "dumped", ("value",), _NONE), [dumped]
        if private and len(kept := {k: v for k, v in private.items() if can_store(v)}) < len(private):
            private = kept | {_DROPPED: True}
        return (cls, kind, tuple(fields), frozenset(given)), [*fields.values(), extra, private]
    if kind is None:
        raise Refused(
            f"is of type {cls.__module__}.{cls.__qualname__}, which cannot be stored. Keep it out of the "
            "state (pass it in `context`), make it a dataclass, or call "
            "aiograph.checkpoint.codec.register_type"
        )
    fields = _split_exception(value, can_store) if kind == "exception" else _fields(value, kind)
    if kind in ("dataclass", "struct", "namedtuple") and _excluded(cls):
        fields = _without_excluded(cls, kind, fields)
    return (cls, kind, tuple(fields), _NONE), list(fields.values())


@lru_cache(maxsize=1024)
def is_message(cls: type) -> bool:
    """Whether it is one of LangChain's messages, whose first part is their content."""
    return "langchain_core.messages.base:BaseMessage" in map(classes.name_of, cls.__mro__)


def lacks_id(value: Any) -> bool:
    """Whether it is one of LangChain's messages, and has yet to get an id."""
    cls: type = type(value)
    return is_message(cls) and getattr(value, "id", "") is None


@lru_cache(maxsize=1024)
def _is_plain_model(cls: Any) -> bool:
    return not (_derived(cls) or _excluded(cls) or _serializes_itself(cls))


@lru_cache(maxsize=1024)
def _serializes_itself(cls: Any) -> bool:
    """Whether a model, or the type of one of its fields, has a serializer that the program wrote."""
    if kind_of(cls) != "model" or "ImportString" in repr(cls.model_fields):  # That one imports what it loads.
        return False
    marks = [mark for field in cls.model_fields.values() for mark in (field.annotation, *field.metadata)]
    for mark in marks:
        marks += get_args(mark)
    own = cls.__pydantic_decorators__
    return bool(own.field_serializers or own.model_serializers) or any(
        type(mark).__name__ in ("PlainSerializer", "WrapSerializer")
        or (hasattr(mark, "__get_pydantic_core_schema__") and isinstance(mark, type) and not kind_of(mark))
        for mark in marks
    )


def _dumped(model: Any, fields: dict[str, Any], can_store: Callable[[Any], bool]) -> Any:
    """What a model's own serializers make of it, if its validators make the same model of that."""
    for mode in ("python", "json"):
        with suppress(Exception):
            dump = partial(type(model).model_dump, mode=mode, round_trip=True, by_alias=True)
            again = model.model_validate(deepcopy(dumped := dump(model)))
            is_same = all(getattr(again, name) == item for name, item in fields.items() if can_store(item))
            if is_same and can_store(dumped) and dump(again) == dumped:
                return dumped
    return None


def _split_exception(error: Any, can_store: Callable[[Any], bool]) -> dict[str, Any]:
    """An argument or attribute that cannot be stored, such as an HTTP response, becomes its `repr`."""
    _, arguments, *state = _native_base(type(error)).__reduce__(error)
    attributes = dict(*state) | _attributes(error)
    return {
        "arguments": [item if can_store(item) else repr(item) for item in arguments],
        "attributes": {name: item if can_store(item) else repr(item) for name, item in attributes.items()},
    }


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
            return libraries.split_array(value)
        case "pandas":
            return libraries.split_pandas(value)
        case "invalid":
            found = value.errors(include_url=False, include_context=False)
            return {
                "title": value.title,
                "errors": [[e["type"], e["msg"], e["loc"], e["input"]] for e in found],
            }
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


def builder(
    kind: str, spelling: Any, names: tuple[str, ...], given: tuple[str, ...], hints: Sequence[Any]
) -> tuple[Build, bool]:
    """The function that makes an instance from its parts, and whether the parts are all that it has.

    Raises `UnknownClassError`.
    """
    cls = classes.unspell(spelling, hints)
    now = kind_of(cls) if isinstance(cls, type) else None
    if kind == "dumped" and now == "model" and _serializes_itself(cls):
        return lambda parts: cls.model_validate(parts[0]), False
    if now is None or (now != kind and not {now, kind} <= _RECORDS):
        raise UnknownClassError(
            f"The class {spelling} was stored as a {kind!r} and is not one in this program. Restore its "
            "definition, or its call of aiograph.checkpoint.codec.register_type."
        )
    return _builder(cls, now, kind.endswith("model"), names, given), _is_all_stored(cls, now, names)


@lru_cache(maxsize=1024)
def _is_all_stored(cls: Any, kind: str, names: tuple[str, ...]) -> bool:
    """Not if an instance has room for more, or if loading one calls a default's factory."""
    if kind == "registered" or _derived(cls) or getattr(cls, "__private_attributes__", None):
        return False
    if kind in _RECORDS and _excluded(cls):
        return False
    fields: dict[str, Any] = {}
    if kind == "model" or kind == "old model":
        fields = cls.model_fields if kind == "model" else cls.__fields__
    elif kind == "struct":
        fields = {field.name: field for field in msgspec.structs.fields(cls)}
    elif kind == "dataclass":  # A default may be Pydantic's description of the field.
        fields = {
            f.name: f.default if hasattr(f.default, "default_factory") else f for f in dataclasses.fields(cls)
        }
    factories = (field.default_factory for name, field in fields.items() if name not in names)
    return all(factory in (list, dict, set) for factory in filter(callable, factories))


@lru_cache(maxsize=1024)
def _builder(cls: Any, kind: str, was_model: bool, names: tuple[str, ...], given: tuple[str, ...]) -> Build:
    match kind:
        case "model" | "old model":
            return _model(cls, kind, names, given if was_model else names, was_model)
        case "dataclass":
            return _dataclass(cls, names)
        case "struct":
            return _struct(cls, _fitter(cls, names, _defaults(cls, kind)))
        case "exception":
            return lambda parts: _exception(cls, *parts)
        case "invalid":
            return lambda parts: _validation_error(cls, *parts)
        case "pandas":
            return lambda parts: libraries.build_pandas(cls, dict(zip(names, parts, strict=True)))
        case "namedtuple":
            fields = _fitter(cls, names, _defaults(cls, kind))
            return lambda parts: tuple.__new__(cls, fields(parts).values())
        case "enum":
            return lambda parts: _member(cls, parts[0])
        case "numpy":
            return lambda parts: libraries.build_array(cls, *parts)
        case "registered":
            return lambda parts: classes.registered[cls].decode(parts[0])
        case "subclass":
            return lambda parts: _subclass(cls, parts[0])
        case "flag" | "url" | "secret":
            return lambda parts: cls(parts[0])
    raise ValueError(f"unknown kind {kind!r}")


def placeholder(spelling: Any, names: Sequence[str]) -> Build:
    name = spelling if isinstance(spelling, str) else spelling[0]
    return lambda parts: Placeholder(name, dict(zip(names, parts, strict=False)))


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def _default(field: Any, missing: Any) -> Any:
    if field.default_factory is not missing:
        return field.default_factory
    return None if field.default is missing else _constant(field.default)


def _fitter(
    cls: type, names: Sequence[str], defaults: dict[str, Any]
) -> Callable[[list[Any]], dict[str, Any]]:
    """Fits stored fields to today's class: new ones get their default, removed ones are dropped."""
    if names == tuple(defaults):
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


def _dataclass(cls: Any, names: Sequence[str]) -> Build:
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


def _model(cls: Any, kind: str, names: Sequence[str], given: Sequence[str], was_model: bool) -> Build:
    defaults, declared = _defaults(cls, kind), cls.__private_attributes__
    allows_extra = (cls.model_config.get("extra") if kind == "model" else cls.__config__.extra) == "allow"
    fields_set = {name for name in given if name in defaults or allows_extra}
    if kind == "old model" and allows_extra:
        defaults |= {name: None for name in names if name not in defaults}
    fields = _fitter(cls, names, defaults)

    def build(parts: list[Any]) -> Any:
        made = object.__new__(cls)
        extra, private = parts[-2:] if was_model else (None, None)
        _set(made, "__dict__", fields(parts))
        if kind == "old model":
            _set(made, "__fields_set__", fields_set.copy())
            for name, item in _with_defaults(private or {}, declared).items():
                if name in declared:
                    _set(made, name, item)
            return made
        _set(made, "__pydantic_fields_set__", fields_set.copy())
        _set(made, "__pydantic_extra__", {} if extra is None and allows_extra else extra)
        _set(made, "__pydantic_private__", private)
        if private and private.pop(_DROPPED, False):  # The model makes it again, on a copy of itself.
            (scratch := deepcopy(made)).__pydantic_private__ = None
            scratch.model_post_init(None)
            private = (scratch.__pydantic_private__ or {}) | private
        if declared:
            _set(made, "__pydantic_private__", _with_defaults(private or {}, declared))
        return made

    def build_as_stored(parts: list[Any]) -> Any:
        if parts[-1] is not None or (parts[-2] is None and allows_extra):
            return build(parts)
        _set(made := _blank(cls), "__dict__", dict(zip(names, parts)))  # noqa: B905
        _set(made, "__pydantic_fields_set__", fields_set.copy())
        _set(made, "__pydantic_extra__", parts[-2])
        _set(made, "__pydantic_private__", None)
        return made

    return (
        build_as_stored if kind == "model" and was_model and not declared and names == (*defaults,) else build
    )


def _with_defaults(private: dict[str, Any], declared: dict[str, Any]) -> dict[str, Any]:
    for name, attribute in declared.items():
        if name not in private:
            if attribute.default_factory is not None:
                private[name] = attribute.default_factory()
            elif not type(attribute.default).__name__.endswith("UndefinedType"):
                private[name] = attribute.get_default()
    return private


def _struct(cls: Any, fields: Callable[[list[Any]], dict[str, Any]]) -> Build:
    """msgspec makes no struct without `__post_init__`, so one is made of a subclass that skips that."""
    maker = cls
    if hasattr(cls, "__post_init__") and not cls.__struct_config__.dict:  # With `dict`, it sets attributes.
        maker = type(cls)("_Loading", (cls,), {"__post_init__": lambda self: None})

    def build(parts: list[Any]) -> Any:
        made = maker(**(values := fields(parts)))
        vars(object)["__class__"].__set__(made, cls)
        for name, item in values.items() if cls.__struct_config__.dict else ():
            msgspec.structs.force_setattr(made, name, item)
        return made

    return build


def _exception(cls: Any, arguments: list[Any], attributes: dict[str, Any]) -> Any:
    base = _native_base(cls)
    made = base.__new__(cls, *arguments)
    with suppress(TypeError):  # A subclass need not have called it.
        base.__init__(made, *arguments)
    for name, item in attributes.items():
        if not hasattr(getattr(cls, name, None), "fset") and name != "__class__":
            _set(made, name, item)
    return made


def _validation_error(cls: Any, title: str, errors: list[Any]) -> Any:
    custom = sys.modules["pydantic_core"].PydanticCustomError
    details = [{"type": custom(kind, text), "loc": at, "input": input} for kind, text, at, input in errors]
    return cls.from_exception_data(title, details)


def _member(cls: Any, name: str) -> Any:
    if name not in cls.__members__:
        raise UnknownClassError(
            f"A stored value is {cls.__qualname__}.{name}, which the enum no longer has. Add it back, if "
            "only as an alias of another member."
        )
    return cls.__members__[name]


def _subclass(cls: type, value: Any) -> Any:
    base = _native_base(cls)
    made = base.__new__(cls, value)
    if base in (list, dict, set):
        base.__init__(made, value)
    return made
