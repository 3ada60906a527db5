"""The public surface, as facts that stay true for as long as nothing breaks, and as a reference page.

`python -m tests.surface` adds new facts to surface.txt, never removing one, and rewrites docs/reference.md.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
import tempfile
import typing
from functools import cache
from pathlib import Path

from starlette.testclient import TestClient

import aiograph
from aiograph.cli import _COMMANDS
from aiograph.server import Server
from tests.support import ROOT, line

RECORD, REFERENCE = ROOT / "tests" / "surface.txt", ROOT / "docs" / "reference.md"
_HEAD = """# Reference

Every public name, with the first paragraph of its docstring; `help()` has the rest. Other names are
private. A method that starts with `a` is listed with its sync twin. The errors are under
[`aiograph.errors`](#aiographerrors).
"""


@cache
def modules():
    names = (found.name for found in pkgutil.walk_packages(aiograph.__path__, "aiograph."))
    return [aiograph, *(importlib.import_module(name) for name in sorted(names) if "._" not in name)]


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("aiograph")


def is_defined(value):
    return (inspect.isclass(value) or inspect.isfunction(value)) and is_ours(value)


@cache
def exports():
    return [(m.__name__, name, getattr(m, name)) for m in modules() for name in getattr(m, "__all__", ())]


def members(cls):
    """The public methods and properties that aiograph gives a class."""
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), None)
        if not name.startswith("_") and is_ours(owner):
            value = inspect.getattr_static(cls, name)
            value = getattr(value, "__func__", value)
            if inspect.isfunction(value) or isinstance(value, property):
                yield name, value


def fields(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")]
    return [*cls.__annotations__] if issubclass(cls, dict) else getattr(cls, "_fields", ())


def own_members(cls):
    """Without those that it inherits, unchanged, from a public class."""
    public = [base for base in cls.__mro__[1:] if any(base is value for _, _, value in exports())]
    inherited = [pair for base in public for pair in members(base)]
    return [pair for pair in members(cls) if pair not in inherited]


def parameters(function):
    """Those of a signature, with `**options: Unpack[...]` spelled out."""
    if function is aiograph.CompiledStateGraph or getattr(function, "_is_protocol", False):
        return  # Programs do not call these.
    try:
        declared = [*inspect.signature(function).parameters.values()]
    except ValueError:
        return
    if declared and declared[0].name in ("self", "cls") and "." in function.__qualname__:
        del declared[0]
    for overload in typing.get_overloads(function)[:1]:
        declared += [p for p in inspect.signature(overload).parameters.values() if p.kind is p.VAR_KEYWORD]
    code = inspect.unwrap(function.__init__ if inspect.isclass(function) else function)
    for parameter in declared:
        if unpacked := re.match(r"Unpack\[(\w+)", str(parameter.annotation)):
            for name in code.__globals__[unpacked[1]].__annotations__:
                yield inspect.Parameter(name, parameter.KEYWORD_ONLY, default=None)
        elif not parameter.name.startswith("_"):
            yield parameter


def _call_facts(path, function):
    for position, parameter in enumerate(parameters(function)):
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"{path} takes {parameter.name} at {position}"
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield f"{path} takes {parameter.name}"
        if parameter.default is not parameter.empty:
            yield f"{path} does without {parameter.name}"


def _python_facts():
    described = set()
    for module, name, value in exports():
        yield f"{module}.{name}"
        if not is_defined(value) or value in described:
            continue
        described.add(value)
        path = value.__qualname__
        yield from _call_facts(path, value)
        if inspect.isclass(value):
            yield from (f"{path}.{field}" for field in fields(value))
            for base in value.__mro__[1:-1]:
                if base.__module__ == "builtins" or any(base is other for _, _, other in exports()):
                    yield f"{path} is a {base.__name__}"
            for member, defined in own_members(value):
                yield f"{path}.{member}"
                if inspect.isfunction(defined):
                    yield from _call_facts(f"{path}.{member}", defined)


def _command_facts():
    for name in (command.rstrip("_") for command in _COMMANDS):
        yield f"$ aiograph {name}"
        code = f"from aiograph.cli import main; main([{name!r}, '--help'])"
        done = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True, env={"COLUMNS": "300"}
        )
        for row in done.stdout.splitlines():
            if listed := re.match(r"\W*(?:[A-Z_-]+ +)?(--[\w-]+)", row.lstrip("│ *")):
                yield f"$ aiograph {name} {listed[1]}"


def _route_facts():
    with tempfile.TemporaryDirectory() as folder:
        server = Server({"graph": line("a").compile()}, db=Path(folder, "surface.db"))
        with TestClient(server, base_url="http://localhost") as http:
            document = http.get("/openapi.json").json()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield route
            yield from (
                f"{route} ?{each['name']}"
                for each in operation.get("parameters", ())
                if each["in"] == "query"
            )
            for body in operation.get("requestBody", {}).get("content", {}).values():
                schema = document["components"]["schemas"].get(
                    body["schema"].get("$ref", "").split("/")[-1], {}
                )
                yield from (f"{route} .{field}" for field in schema.get("properties", ()))


@cache
def facts():
    return frozenset((*_python_facts(), *_command_facts(), *_route_facts()))


def recorded():
    return frozenset(RECORD.read_text(encoding="utf-8").splitlines())


def newly_required(before, now):
    """Arguments without a default that calls which exist in `before` have gained."""
    known = {fact.split()[0].rpartition(".")[2] if fact.startswith("aiograph.") else fact for fact in before}
    for fact in now - before:
        path, verb, name, *_ = (*fact.split(), "", "")
        if verb == "takes" and path in known and f"{path} does without {name}" not in now:
            yield fact


def summary(value):
    """The first paragraph of a docstring that somebody wrote."""
    text = (vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__) or ""
    if inspect.isclass(value) and text.startswith(f"{value.__name__}("):
        return ""
    return " ".join(text.strip().split("\n\n")[0].split()).replace("|", "\\|")


def member_summary(cls, name):
    found = (vars(base)[name] for base in cls.__mro__ if name in vars(base))
    return next(filter(None, (summary(getattr(each, "__func__", each)) for each in found)), "")


def _signature(name, function):
    shown = []
    for parameter in parameters(function):
        if parameter.kind is parameter.KEYWORD_ONLY or parameter.default is not parameter.empty:
            shown.append(f"{parameter.name}=")
        elif parameter.kind is not parameter.VAR_KEYWORD:
            shown.append(f"{'*' * (parameter.kind is parameter.VAR_POSITIONAL)}{parameter.name}")
    return f"`{name}({', '.join(shown)})`"


def reference():
    homes = {}
    for module, _, value in exports():  # A name is described where it is defined, or nearest to that.
        if is_defined(value):
            rank = (
                len([*filter(None, map(str.__eq__, module.split("."), value.__module__.split(".")))]),
                -len(module),
            )
            homes[value] = max(homes.get(value, (rank, module)), (rank, module))
    parts = [_HEAD]
    for module in modules():
        rows, others = [], []
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            if not is_defined(value) or homes[value][1] != module.__name__ or value.__name__ != name:
                others.append(f"`{name}`")
                continue
            is_error = inspect.isclass(value) and issubclass(value, BaseException)
            rows.append(f"| {f'`{name}`' if is_error else _signature(name, value)} | {summary(value)} |")
            own = dict(members(value)) if inspect.isclass(value) else {}
            inherited = [base for base in getattr(value, "__mro__", ())[1:] if base in homes]
            for member, defined in own.items():
                if f"a{member}" not in own and not any(hasattr(base, member) for base in inherited):
                    shown = (
                        f"`.{member}`" if isinstance(defined, property) else _signature(f".{member}", defined)
                    )
                    twin = f", `.{member[1:]}`" if member[0] == "a" and member[1:] in own else ""
                    texts = [member_summary(value, each) for each in (member, member[1:])[: 1 + bool(twin)]]
                    rows.append(f"| {shown}{twin} | {max(texts, key=len)} |")
        if rows or others:
            table = "\n".join(["| Name | |", "|---|---|", *rows, "\n"]) if rows else ""
            rest = "Also: " * bool(rows and others) + ", ".join(others)
            parts.append(f"## `{module.__name__}`\n\n{table}{rest}".strip() + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    before = recorded() if RECORD.exists() else frozenset()
    if broken := [*newly_required(before, facts())]:
        sys.exit(f"A new argument needs a default: {broken}")
    RECORD.write_text("\n".join(sorted(before | facts())) + "\n", encoding="utf-8")
    REFERENCE.write_text(reference(), encoding="utf-8")
