"""Imports that wait until they are needed."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any


def exports(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A module-level `__getattr__` that finds each name of `homes` in its module on first use."""

    def __getattr__(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(import_module(homes[name]), name)
        setattr(sys.modules[package], name, value)
        return value

    return __getattr__


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a dependency of an extra, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        from aiograph._origin import how_to_install

        raise ModuleNotFoundError(
            f"This needs aiograph's {extra!r} extra ({error.name} is missing). {how_to_install(extra)}",
            name=error.name,
        ) from error
