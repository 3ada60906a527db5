"""Reading type annotations, also those that name things which cannot be found."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, get_args, get_origin

import typing_extensions


class Unresolved:
    """Stands for a name in a string annotation that is local to a function, or only imported for typing."""

    def __class_getitem__(cls, _: Any) -> type:
        return cls


def hints_of(owner: Any) -> dict[str, Any]:
    """The annotations of a class or a function, with their `Annotated` extras."""
    unknown: dict[str, Any] = {}
    while True:
        try:
            return typing.get_type_hints(owner, localns=unknown or None, include_extras=True)
        except NameError as error:
            if not error.name or error.name in unknown:
                raise
            unknown[error.name] = type(error.name, (Unresolved,), {})


def is_pydantic(cls: Any) -> bool:
    return isinstance(cls, type) and hasattr(cls, "__pydantic_validator__") and hasattr(cls, "model_fields")


def fields_of(schema: Any) -> dict[str, Any] | None:
    """Each key of a schema with its annotation, or `None` for a type without keys, such as `dict`."""
    cls = schema if isinstance(schema, type) else get_origin(schema)
    if not isinstance(cls, type) or cls is Annotated:  # type: ignore[comparison-overlap]
        return None
    if is_pydantic(cls):
        return {
            name: Annotated[(info.annotation, *info.metadata)] if info.metadata else info.annotation
            for name, info in cls.model_fields.items()  # type: ignore[attr-defined]
        }
    if dataclasses.is_dataclass(cls):
        hints = hints_of(cls)
        return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}
    if typing_extensions.is_typeddict(cls) or any(vars(b).get("__annotations__") for b in cls.__mro__):
        return hints_of(cls)
    return hints_of(cls) or None


def defaults_of(schema: Any) -> Iterator[tuple[str, Callable[[], Any]]]:
    """The keys for which a schema declares a default, each with a function that makes a fresh one."""
    if is_pydantic(schema):
        for name, info in schema.model_fields.items():
            if not info.is_required() and not getattr(info, "default_factory_takes_validated_data", False):
                yield name, partial(info.get_default, call_default_factory=True)
    elif dataclasses.is_dataclass(schema):
        for field in dataclasses.fields(schema):
            if field.default_factory is not dataclasses.MISSING:
                yield field.name, field.default_factory
            elif field.default is not dataclasses.MISSING:
                yield field.name, partial(lambda value: value, field.default)


_QUALIFIERS = (typing.Required, typing.NotRequired, typing_extensions.ReadOnly)


def unwrap(hint: Any) -> tuple[Any, list[Any]]:
    """A hint's bare type, and the extras of every `Annotated` around it."""
    extras: list[Any] = []
    while True:
        origin = get_origin(hint)
        if origin is Annotated:
            extras[:0] = hint.__metadata__
            hint = hint.__origin__
        elif origin in _QUALIFIERS:
            hint = get_args(hint)[0]
        elif type(hint).__name__ == "TypeAliasType":
            hint = hint.__value__
        else:
            return hint, extras
