"""The public surface, as facts that stay true for as long as nothing breaks, and as a reference page.

`python -m tests.surface` adds new facts to surface.txt, never removing one, and rewrites docs/reference.md.
"""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import pkgutil
import re
import sys
import tempfile
import textwrap
import typing
from functools import cache
from pathlib import Path

import typing_extensions
from cyclopts import App, Parameter
from starlette.testclient import TestClient

import aiograph
from aiograph.cli._commands import COMMANDS
from aiograph.graph._drawing import Drawing
from aiograph.graph._node import CompiledNode
from aiograph.graph._runnable import _BORROWED
from aiograph.graph._shapes import Edge, Node
from aiograph.server import Server
from tests.support import ROOT, line

RECORD, REFERENCE = ROOT / "tests" / "surface.txt", ROOT / "docs" / "reference.md"
RETURNED = (CompiledNode, Drawing, Edge, Node)
"""Classes whose instances programs use, though no public module has their names."""
_REFUSED = ("early", "unknown", "unsupported")
"""Names of `**` parameters that only take old spellings, or explain a refusal."""
_HEAD = """# Reference

Every public name, with the first paragraph of its docstring; `help()` has the rest. Other names are
private. A method that starts with `a` is listed with its sync twin. `name=` is an argument that has a
default or is passed by keyword, and `Name{...}` is a `TypedDict` with its keys. The errors are under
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


def nested(value):
    found = vars(value).items() if inspect.isclass(value) else ()
    return [inner for name, inner in found if name[0] != "_" and inspect.isclass(inner) and is_ours(inner)]


@cache
def described():
    """Every public class and function."""
    exported = [value for _, _, value in exports() if is_defined(value)]
    return {*exported, *(inner for value in exported for inner in nested(value)), *RETURNED}


def name_of(value):
    return value.__qualname__.rpartition("<locals>.")[2]


def is_called(cls):
    """Whether programs make its instances."""
    made_for_them = cls in (aiograph.CompiledStateGraph, CompiledNode, Drawing)
    return not (made_for_them or getattr(cls, "_is_protocol", False) or issubclass(cls, enum.Enum))


def members(cls):
    """The public methods and properties that aiograph gives a class."""
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), None)
        if not name.startswith("_") and is_ours(owner):
            value = inspect.getattr_static(cls, name)
            value = value.func if isinstance(value, functools.partial) else getattr(value, "__func__", value)
            if inspect.isfunction(value) or isinstance(value, property):
                yield name, value


def fields(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")]
    return [*cls.__annotations__] if issubclass(cls, dict) else cls._fields if issubclass(cls, tuple) else ()


def attributes(cls):
    """The constants of a class and of its private bases, and what their constructors assign to `self`."""
    inherited = {each for base in cls.__mro__[1:] if base in described() for each in base.__mro__}
    for base in filter(is_ours, set(cls.__mro__) - inherited):
        names, init = [*vars(base)], vars(base).get("__init__")
        if is_ours(init) and not dataclasses.is_dataclass(base):
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init)))):
                is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if is_assigned and ast.unparse(node.value) == "self":
                    names.append(node.attr)
        yield from (name for name in names if not name.startswith(("_", "model_")))


def own_members(cls):
    """Without those that it inherits, unchanged, from a public class."""
    public = [base for base in cls.__mro__[1:] if base in described()]
    inherited = [pair for base in public for pair in members(base)]
    return [pair for pair in members(cls) if pair not in inherited]


def parameters(function):
    """Those of a signature, with `**options: Unpack[...]` spelled out."""
    if inspect.isclass(function) and not is_called(function):
        return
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
    yield "aiograph.__version__"
    yield from (f"{module}.{name}" for module, name, _ in exports())
    yield from (f"CompiledStateGraph.{name}" for name in _BORROWED)
    for value in described():
        path = name_of(value)
        yield from _call_facts(path, value)
        if inspect.isclass(value):
            yield path
            yield from (f"{path}.{name}" for name in (*fields(value), *attributes(value)))
            for base in value.__mro__[1:-1]:
                if base.__module__ == "builtins" or base in described():
                    yield f"{path} is a {base.__name__}"
            for member, defined in own_members(value):
                yield f"{path}.{member}"
                if inspect.isfunction(defined):
                    yield from _call_facts(f"{path}.{member}", defined)


def _input_facts(path, name, required, choices=()):
    yield f"{path} takes {name}"
    if not required:
        yield f"{path} does without {name}"
    yield from (f"{path} {name} may be {choice}" for choice in choices)


def _command_facts():
    for name, function in COMMANDS.items():
        yield (path := f"$ aiograph {name}")
        app = App(default_command=function, default_parameter=Parameter(negative=()))
        for argument in app.assemble_argument_collection():
            first, *others = argument.names
            yield from _input_facts(path, first, argument.required, argument.get_choices() or ())
            if argument.index is not None:
                yield f"{path} {first} is at {argument.index}"
            variables = (f"${variable}" for variable in argument.parameter.env_var or ())
            yield from (f"{path} {first} is also {other}" for other in (*others, *variables))


def _route_facts():
    with tempfile.TemporaryDirectory() as folder:
        server = Server({"graph": line("a").compile()}, db=Path(folder, "surface.db"))
        with TestClient(server, base_url="http://localhost") as http:
            document = http.get("/openapi.json").json()
            if http.get("/inspector/").is_success:
                yield "GET /inspector/"

    def forms(schema):
        """The plain schemas behind references, unions and lists."""
        if "$ref" in schema:
            schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        yield schema
        for inner in filter(None, (*schema.get("anyOf", ()), schema.get("items"))):
            yield from forms(inner)

    def choices(schema):
        return [choice for form in forms(schema) for choice in form.get("enum", ())]

    def body_facts(path, schema):
        for form in forms(schema):
            for name, field in form.get("properties", {}).items():
                yield path
                yield from _input_facts(path, f".{name}", name in form.get("required", ()), choices(field))
                yield from body_facts(f"{path} .{name}", field)

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (route := f"{method.upper()} {path}")
            for each in operation["parameters"]:
                if each["in"] == "query":
                    yield from _input_facts(
                        route, f"?{each['name']}", each["required"], choices(each["schema"])
                    )
            for body in operation.get("requestBody", {}).get("content", {}).values():
                yield from body_facts(route, body["schema"])


@cache
def facts():
    return frozenset((*_python_facts(), *_command_facts(), *_route_facts()))


def recorded():
    return frozenset(RECORD.read_text(encoding="utf-8").splitlines())


def newly_required(before, now):
    """Arguments, flags and fields without a default that what exists in `before` has gained."""
    known = {fact.rpartition(".")[2] if fact.startswith("aiograph.") else fact for fact in before}
    for fact in now - before:
        path, _, taken = fact.partition(" takes ")
        if taken and path in known and f"{path} does without {taken.split()[0]}" not in now:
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


def _signature(name, value):
    """How it is called, or for a `TypedDict` its keys."""
    if typing_extensions.is_typeddict(value):
        return f"`{name}{{{', '.join(fields(value))}}}`"
    if isinstance(value, property) or (inspect.isclass(value) and not is_called(value)):
        return f"`{name}`"
    shown = []
    for parameter in parameters(value):
        if parameter.kind is parameter.KEYWORD_ONLY or parameter.default is not parameter.empty:
            shown.append(f"{parameter.name}=")
        elif parameter.kind is not parameter.VAR_KEYWORD:
            shown.append(f"{'*' * (parameter.kind is parameter.VAR_POSITIONAL)}{parameter.name}")
        elif parameter.name not in _REFUSED and not typing.get_overloads(value):
            shown.append(f"**{parameter.name}")
    return f"`{name}({', '.join(shown)})`"


def _rows(value):
    name = name_of(value)
    is_error = inspect.isclass(value) and issubclass(value, BaseException)
    yield f"| {f'`{name}`' if is_error else _signature(name, value)} | {summary(value)} |"
    own = dict(members(value)) if inspect.isclass(value) else {}
    inherited = [base for base in getattr(value, "__mro__", ())[1:] if base in described()]
    for member, defined in own.items():
        if f"a{member}" in own or any(hasattr(base, member) for base in inherited):
            continue
        shown, text = _signature(f".{member}", defined), member_summary(value, member)
        if member[0] == "a" and (twin := member[1:]) in own:
            shown += f", `.{twin}`"
            if f"`{twin}`" in text:  # It only points to its twin.
                text = member_summary(value, twin)
        yield f"| {shown} | {text} |"


def _section(heading, values, others=()):
    rows = [row for value in values for row in _rows(value)]
    table = "\n".join(["| Name | |", "|---|---|", *rows, "\n"]) if rows else ""
    rest = "Also: " * bool(rows and others) + ", ".join(f"`{name}`" for name in others)
    return f"## {heading}\n\n{table}{rest}".strip() + "\n"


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
        values, others = [], []
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            if is_defined(value) and homes[value][1] == module.__name__ and value.__name__ == name:
                values += [value, *nested(value)]
            else:
                others.append(name)
        if values or others:
            parts.append(_section(f"`{module.__name__}`", values, others))
    return "\n".join([*parts, _section("Returned by a graph, and not imported", RETURNED)])


if __name__ == "__main__":
    before = recorded() if RECORD.exists() else frozenset()
    if broken := [*newly_required(before, facts())]:
        sys.exit(f"A new argument needs a default: {broken}")
    RECORD.write_text("\n".join(sorted(before | facts())) + "\n", encoding="utf-8")
    REFERENCE.write_text(reference(), encoding="utf-8")
