"""Finding a class by its stored name, among those that the program or a well-known library defines."""

from __future__ import annotations

import sys
import sysconfig
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from types import NoneType, UnionType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from aiograph.checkpoint._codec.wire import Refused
from aiograph.errors import UnknownClassError


class Registered(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


registered: dict[type, Registered] = {}
aliases: dict[str, type] = {}
"""Classes by their former names, and registered classes by their own."""
last_stored: WeakValueDictionary[str, type] = WeakValueDictionary()

_hints: dict[int, tuple[Sequence[Any], dict[str, type]]] = {}
_SCRIPTS = ("__main__", "__mp_main__")
_LIBRARIES = {
    "numpy": ("",),
    "pandas": ("", ".api.typing"),
    "pydantic": (".networks", ".types"),
    "pydantic_core": ("",),
    "langchain_core.agents": ("",),
    "langchain_core.documents": (".base",),
    "langchain_core.messages": (".ai", ".chat", ".function", ".human", ".modifier", ".system", ".tool"),
    "langchain_core.outputs": (".chat_generation", ".chat_result", ".generation", ".llm_result"),
    "langchain_core.prompt_values": ("",),
}
"""The only modules that loading a value may import, by the package that its class is in."""


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def find(name: str, hints: Sequence[Any]) -> type:
    """The class called `name`. Where several are, the one that the schemas in `hints` mention."""
    found = (
        _hinted(hints).get(name)
        or aliases.get(name)
        or _in_module(name)
        or last_stored.get(name)
        or _in_library(name)
        or _anywhere(name)
    )
    if found is None:
        raise UnknownClassError(
            f"A stored value is of the class {name}, which this program has not defined. Import its module "
            f"before loading the thread. If it was renamed or moved, put @former_names({name!r}) from "
            "aiograph.checkpoint.codec on the new class."
        )
    return found


def _hinted(hints: Sequence[Any]) -> dict[str, type]:
    if not hints:
        return {}
    entry = _hints.get(id(hints))
    if entry is None:
        found: dict[str, type] = {}
        todo = list(hints)
        while todo:
            hint = todo.pop()
            todo += typing.get_args(hint)
            hint = typing.get_origin(hint) or hint
            if isinstance(hint, type) and name_of(hint) not in found:
                found[name_of(hint)] = hint
                todo += (field.annotation for field in vars(hint).get("__pydantic_fields__", {}).values())
                for base in hint.__mro__:
                    with suppress(Exception):  # Annotations may be evaluated on access.
                        todo += base.__annotations__.values()
        if len(_hints) >= 256:
            _hints.clear()
        entry = _hints[id(hints)] = hints, found
    return entry[1]


def _in_module(name: str) -> type | None:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):  # Not getattr, which would run a module's lazy imports.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _in_library(name: str) -> type | None:
    """A node may be the first to import a library, and then a new process has yet to."""
    module, _, path = name.partition(":")
    for package, parts in _LIBRARIES.items():
        if f"{module}.".startswith(f"{package}."):
            with suppress(ImportError):
                homes = [module, *(import_module(package + part).__name__ for part in parts)]
                return next(filter(None, (_in_module(f"{home}:{path}") for home in homes)), None)
    return None


def _anywhere(name: str) -> type | None:
    """A class defined in a function, or in a file that is a script to one program and a module to another."""
    module, _, path = name.partition(":")
    namesakes = [cls for cls in _all_classes() if cls.__qualname__ == path]
    if exact := [cls for cls in namesakes if cls.__module__ == module]:
        return exact[-1]
    near = [c for c in namesakes if c.__module__ in _SCRIPTS or (module in _SCRIPTS and _is_own_code(c))]
    return near[-1] if len({cls.__module__ for cls in near}) == 1 else None


def _all_classes() -> Iterator[type]:
    todo: list[type] = [object]
    seen: set[int] = set()
    for base in todo:
        subclasses: list[type] = type.__subclasses__(base)
        for cls in subclasses:
            if id(cls) not in seen:
                seen.add(id(cls))
                todo.append(cls)
                yield cls


def _is_own_code(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__dict__", {}).get("__file__")
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return isinstance(file, str) and not file.startswith(libraries)


def spell(hint: Any) -> Any:
    """A class, or the argument of a generic model, as plain data: a name, or `[name, *arguments]`."""
    generic = getattr(hint, "__pydantic_generic_metadata__", None) if isinstance(hint, type) else None
    if generic and generic["origin"] is not None:
        return [spell(generic["origin"]), *map(spell, generic["args"])]
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is None or hint is NoneType:
        return None
    if hint is Ellipsis:
        return "..."
    if origin in (typing.Union, UnionType):
        return ["Union", *map(spell, arguments)]
    if origin is typing.Literal and all(type(item) in (str, int, bool, NoneType) for item in arguments):
        return ["Literal", *arguments]
    if origin is not typing.Annotated and isinstance(origin, type):
        return [spell(origin), *map(spell, arguments)] if arguments else spell(origin)
    if isinstance(hint, type):
        last_stored[name_of(hint)] = hint
        return name_of(hint)
    raise Refused(
        f"is a generic model over {hint!r}, which has no name. Define a subclass of it and use that"
    )


def unspell(spelling: Any, hints: Sequence[Any]) -> Any:
    if spelling is None:
        return NoneType
    if isinstance(spelling, str):
        return ... if spelling == "..." else find(spelling, hints)
    name, *arguments = spelling
    origin: Any = getattr(typing, name) if name in ("Union", "Literal") else find(name, hints)
    if name not in ("Union", "Literal") and not _is_plainly_generic(origin):
        raise UnknownClassError(f"A stored type has arguments for {name}, which is not a generic class here.")
    if name != "Literal":
        arguments = [unspell(argument, hints) for argument in arguments]
    return origin[tuple(arguments)]


def _is_plainly_generic(cls: type) -> bool:
    """Whether `cls[...]` is Python's or Pydantic's own, and so not code that stored bytes could choose."""
    owner = next((base for base in cls.__mro__ if "__class_getitem__" in vars(base)), None)
    if owner is None or hasattr(type(cls), "__getitem__"):
        return cls is type
    return owner.__module__.partition(".")[0] in ("builtins", "collections", "pydantic", "re", "typing")
