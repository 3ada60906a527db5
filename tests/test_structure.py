"""The shape that docs/architecture.md describes, checked on the source."""

import ast
import graphlib
from functools import cache

import grimp
import pytest

from tests.support import ROOT, run_python

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in sorted((ROOT / "aiograph").rglob("*.py"))
}
MOST_FIELDS = 21
SEAMS = {"cache", "checkpointer", "journal", "log", "recorder", "saver", "store", "stream", "task", "threads"}
SEAM_PARTS = ("_core", "_engine", "_facade")
# Documented for named tuples, for enums, and for subclasses of a LangChain tool.
DOCUMENTED = {"_asdict", "_fields", "_make", "_replace", "_name_", "_value_", "_arun", "_run"}

# An aiosqlite connection that was never awaited has no other way to tell which database it is for.
UNAVOIDABLE = {"_connector"}
# Nor has langgraph_sdk's Auth a public way to read the handlers that it was given.
UNAVOIDABLE |= {"_authenticate_handler", "_global_handlers", "_handlers"}


@cache
def imports():
    """Every import, also under TYPE_CHECKING and inside functions."""
    graph = grimp.build_graph("aiograph", include_external_packages=True, cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in SOURCES}


def part_of(module):
    return (*module.split("."), "")[1]


def reached_from(modules):
    reached, frontier = set(), [*modules]
    while frontier:
        new = imports().get(frontier.pop(), set()) - reached
        reached |= new
        frontier += new
    return reached


def fields_of(cls):
    for node in cls.body:
        if isinstance(node, ast.AnnAssign) and "ClassVar" not in ast.unparse(node.annotation):
            yield ast.unparse(node.target)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            for inner in ast.walk(node):
                is_set = isinstance(inner, ast.Attribute) and isinstance(inner.ctx, ast.Store)
                if is_set and ast.unparse(inner.value) == "self":
                    yield inner.attr
        elif isinstance(node, ast.Assign):
            yield from (name for name in map(ast.unparse, node.targets) if not name.startswith("__"))


def test_no_import_cycle():
    graphlib.TopologicalSorter({module: used - {module} for module, used in imports().items()}).prepare()


def test_the_core_reaches_neither_asyncio_nor_storage():
    reached = reached_from(module for module in SOURCES if part_of(module) == "_core")
    assert "aiograph.types" in reached
    assert not reached & {"anyio", "asyncio", "sqlite3", "threading"}
    assert not {*map(part_of, reached)} & {"_db", "_engine", "_waits", "cache", "checkpoint", "store"}
    code = "import sys, aiograph._core.edits, aiograph._core.questions; print('asyncio' in sys.modules)"
    assert run_python(code) == "False\n"


@pytest.mark.parametrize("part", ["_inspection", "cli", "server", "temporal"])
def test_applications_use_the_engine_through_its_facade(part):
    used = {each for module, used in imports().items() if part_of(module) == part for each in used}
    assert "aiograph._facade" in used
    assert not {*map(part_of, used)} & {"_core", "_engine"}


def test_no_class_has_many_fields():
    classes = [node for tree in SOURCES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    sizes = {cls.name: len({*fields_of(cls)}) for cls in classes}
    assert sizes["Task"] > 10
    assert {name: size for name, size in sizes.items() if size > MOST_FIELDS} == {}


def test_nothing_at_a_seam_is_typed_any():
    loose = []
    for module in (module for module in SOURCES if part_of(module) in SEAM_PARTS):
        for node in ast.walk(SOURCES[module]):
            if isinstance(node, ast.arg | ast.AnnAssign) and node.annotation is not None:
                name = node.arg if isinstance(node, ast.arg) else ast.unparse(node.target).rpartition(".")[2]
                if name.lstrip("_") in SEAMS and ast.unparse(node.annotation) in ("Any", "Any | None"):
                    loose.append(f"{module}:{node.lineno}")
    assert loose == []


def test_no_part_uses_a_private_attribute_that_it_does_not_define():
    """That covers another part's attributes, and Python's own."""
    defined, used = {}, []
    for module, tree in SOURCES.items():
        names = defined.setdefault(part_of(module), {*DOCUMENTED, *UNAVOIDABLE})
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                names.update(fields_of(node))
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                names.add(node.name)
            elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
                is_own = ast.unparse(node.value) in ("self", "cls", "super()")
                if not is_own and not node.attr.endswith("__"):
                    used.append((module, node))
    strays = [f"{m}: {ast.unparse(node)}" for m, node in used if node.attr not in defined[part_of(m)]]
    assert strays == []
