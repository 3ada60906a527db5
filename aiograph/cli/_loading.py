"""Finding what the user names: `module:variable`, `file.py:variable`, or a `langgraph.json`."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from aiograph import _foreign
from aiograph._suggest import suggest
from aiograph._waits import run_sync
from aiograph.cli._exits import CommandError, Exit
from aiograph.compat import install
from aiograph.graph._compiled import CompiledStateGraph
from aiograph.graph.state import StateGraph

Graph = CompiledStateGraph[Any, Any, Any, Any]

PROJECT_FILE = "langgraph.json"
_FORMS = "Write module:variable or file.py:variable"
TTL_EXAMPLE = '{"default_ttl": 43200, "strategy": "delete"}'
_READ_KEYS = (
    "graphs",
    "env",
    "dependencies",
    "auth",
    "checkpointer",
    "checkpointer.ttl",
    "checkpointer.ttl.default_ttl",
    "checkpointer.ttl.strategy",
)
_BUILD_KEYS = (
    "$schema",
    "python_version",
    "pip_config_file",
    "pip_installer",
    "dockerfile_lines",
    "image_distro",
)


class Project(NamedTuple):
    graphs: dict[str, Graph]
    unused: list[str]
    """The settings of a `langgraph.json` that have no effect here."""
    factories: dict[str, Callable[..., Any]]
    """The functions that take a config. One that can do without has its result in `graphs` too."""
    auths: list[tuple[str, Path]]
    """The `auth` of each `langgraph.json`, with the folder that it is named from."""
    names: list[str]
    ttls: dict[Path, Any]
    """For each `langgraph.json`, its `checkpointer.ttl` as it is written, or `None`."""


def load_project(targets: Sequence[str], *, compat: bool = False, serving: bool = False) -> Project:
    """The graphs of all `targets` by name, or of ./langgraph.json if there are none.

    Unless it is `serving`, each must be one that can be built once.
    """
    if not targets and not Path(PROJECT_FILE).is_file():
        raise CommandError(f"Name a graph, as there is no {PROJECT_FILE} here. {_FORMS}.")
    if compat:
        install()
    project = Project({}, [], {}, [], [], {})
    for target in targets or [PROJECT_FILE]:
        if target.lower().endswith(".json") or Path(target, PROJECT_FILE).is_file():
            _read_project(project, Path(target, PROJECT_FILE) if os.path.isdir(target) else Path(target))
        elif _is_name(target):
            _read_project(project, Path(PROJECT_FILE), only=target)
        else:
            _add(project, target.rpartition(":")[2].rpartition(".")[2], target, None)
    for name in [] if serving else project.factories.keys() - project.graphs.keys():
        raise CommandError(
            f"{name} is a function that needs arguments, or that builds its graph for each run. Only "
            "`aiograph serve` calls those. Name a compiled graph or a function without arguments."
        )
    return project


def _add(project: Project, name: str, target: str, home: Path | None) -> None:
    if name in project.names:
        raise CommandError(f"Two graphs are called {name!r}. Rename one, or name both in a {PROJECT_FILE}.")
    project.names.append(name)
    value = load_object(target, home)
    if inspect.isfunction(value):
        signature, inner = inspect.signature(value), inspect.unwrap(value)
        is_manager = inspect.isasyncgenfunction(inner) or inspect.isgeneratorfunction(inner)
        try:
            signature.bind()
        except TypeError:
            project.factories[name] = value
            return
        if is_manager or signature.parameters.keys() & {"config", "runtime"}:
            project.factories[name] = value
        if is_manager:
            return
        value = run_sync(value()) if inspect.iscoroutinefunction(value) else value()
    project.graphs[name] = _compiled(value, target)


def _is_name(target: str) -> bool:
    """Whether it names one of the graphs in ./langgraph.json."""
    return ":" not in target and not target.endswith(".py") and Path(PROJECT_FILE).is_file()


def load_one(target: str, *, compat: bool = False) -> Graph:
    """The graph that a command names: a variable, a name in ./langgraph.json, or a project's only graph."""
    with redirect_stdout(sys.stderr):  # What a module prints is no part of the command's result.
        graphs = load_project([target], compat=compat).graphs
    if len(graphs) > 1:
        raise CommandError(f"{target} has several graphs. In its folder, name one: {', '.join(graphs)}.")
    return graphs.popitem()[1]


def _read_project(project: Project, path: Path, only: str | None = None) -> None:
    try:
        settings = json.loads(path.read_bytes())
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise CommandError(f"{path} is not JSON: {error}.") from None
    entries = settings.get("graphs") if isinstance(settings, dict) else None
    if not isinstance(entries, dict) or not entries:
        raise CommandError(f'{path} needs "graphs", such as {{"agent": "./agent.py:graph"}}.')
    if only is not None:
        if only not in entries:
            raise CommandError(f"{path} has no graph {only!r}. {suggest(only, entries)}")
        entries = {only: entries[only]}
    home = path.resolve().parent
    _set_environment(settings.get("env"), home)
    if not isinstance(dependencies := settings.get("dependencies") or [], list):
        raise CommandError(f'"dependencies" in {path} must be a list, such as ["."].')
    for dependency in dependencies:
        for folder in (home / str(dependency) / "src", home / str(dependency)):
            if str(dependency).startswith(".") and folder.is_dir():
                search_in(folder)
    for name, entry in entries.items():
        target = entry.get("path") if isinstance(entry, dict) else entry
        if not isinstance(target, str):
            raise CommandError(f"The graph {name!r} in {path} has no path. {_FORMS}.")
        _add(project, name, target, home)
    if (auth := settings.get("auth")) is not None:
        if not isinstance(auth, dict) or not isinstance(auth.get("path"), str):
            raise CommandError(f'"auth" in {path} needs a path, such as {{"path": "./auth.py:auth"}}.')
        if (auth["path"], home) not in project.auths:
            project.auths.append((auth["path"], home))
    if not isinstance(saver := settings.get("checkpointer") or {}, dict):
        raise CommandError(f'"checkpointer" in {path} must be an object, such as {{"ttl": {TTL_EXAMPLE}}}.')
    ttl = project.ttls[path] = saver.get("ttl")
    given = [*settings, *(f"checkpointer.{key}" for key in saver)]
    given += (f"checkpointer.ttl.{key}" for key in (ttl if isinstance(ttl, dict) else ()))
    project.unused.extend(key for key in given if key not in (*_READ_KEYS, *_BUILD_KEYS, *project.unused))


def _set_environment(env: object, home: Path) -> None:
    """Variables that are set already win."""
    if isinstance(env, str):
        from dotenv import load_dotenv

        load_dotenv(home / env, encoding="utf-8-sig")
    elif isinstance(env, dict):
        for name, value in env.items():
            os.environ.setdefault(name, os.fsdecode(str(value).encode()))


def _compiled(value: object, target: str) -> Graph:
    try:
        _foreign.refuse(value, target)
    except TypeError as error:
        raise CommandError(str(error)) from None
    if isinstance(value, StateGraph):
        try:
            return value.compile()
        except (TypeError, ValueError) as error:
            raise CommandError(f"{target} does not compile: {error}", Exit.FAILED) from None
    if not isinstance(value, CompiledStateGraph):
        raise CommandError(f"{target} is of type {type(value).__name__}. Name a graph instead.")
    return value


def load_object(target: str, home: Path | None = None) -> Any:
    """An error in the user's own module is raised as it is, for its traceback."""
    place, _, variable = target.rpartition(":")
    if not place or not all(part.isidentifier() for part in variable.split(".")):
        raise CommandError(f"{target!r} does not name a variable. {_FORMS}.")
    home = home or Path.cwd()
    search_in(home)
    value: Any = _import_file(home / place) if place.endswith(".py") else _import_module(place)
    for name in variable.split("."):
        if not hasattr(value, name):
            names = [each for each in dir(value) if not each.startswith("_")]
            graphs = [each for each in names if isinstance(getattr(value, each, None), CompiledStateGraph)]
            raise CommandError(f"{place} has no {name!r}. {suggest(name, graphs or names)}")
        value = getattr(value, name)
    return value


def search_in(folder: Path | str) -> None:
    if (text := str(Path(folder).resolve())) not in sys.path:
        sys.path.insert(0, text)


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise CommandError(f"{name!r} is neither a module nor a .py file. {_FORMS}.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise CommandError(
            f"There is no module {name!r} here or installed. Check the name and the folder."
        ) from None


def _import_file(path: Path) -> ModuleType:
    """Under the name that an import would give it, which stored classes and relative imports rely on."""
    if not path.is_file():
        raise CommandError(f"There is no file {path}.")
    path = path.resolve()
    root = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
    parts = path.relative_to(root).with_suffix("").parts
    name = ".".join(parts).removesuffix(".__init__")
    search_in(root)
    if _leads_to(name, path):
        return importlib.import_module(name)
    name = "_".join((*path.parts[-3:-1], path.stem)).replace(".", "_")  # Its own name is taken.
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _leads_to(name: str, path: Path) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return False
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path
