"""Runs one program on both engines, and compares what it returns once ids and times are made alike."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Mapping

from tests.engines import OURS, THEIRS
from tests.support import Log, add

_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{32}")
_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.+]+")


def plain(value, ids):
    """Each id becomes its number in order of appearance, so what is the same id must be so on both sides."""
    if isinstance(value, str):
        return _ID.sub(lambda found: f"#{ids.setdefault(found[0], len(ids))}", _TIME.sub("time", value))
    if isinstance(value, BaseException):
        return type(value).__name__
    if hasattr(value, "_asdict"):
        return type(value).__name__, plain(value._asdict(), ids)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return type(value).__name__, plain(fields, ids)
    if isinstance(value, Mapping):
        is_metadata = "source" in value and "step" in value  # Ours also has "nodes".
        keys = sorted((key for key in value if not (is_metadata and key == "nodes")), key=str)
        return {plain(key, ids): plain(value[key], ids) for key in keys}
    return type(value)(plain(item, ids) for item in value) if isinstance(value, list | tuple) else value


def on_both(program):
    """Makes a test of a generator, sync or async, that takes an engine and yields what it observes."""

    async def observe(engine, arguments):
        seen, ids = program(engine, **arguments), {}
        if inspect.isasyncgen(seen):
            return [plain(item, ids) async for item in seen]
        return [plain(item, ids) for item in seen]

    @functools.wraps(program)
    async def test(**arguments):
        ours = await observe(OURS, arguments)
        assert ours
        assert ours == await observe(THEIRS, arguments)

    test.__signature__ = inspect.Signature([*inspect.signature(program).parameters.values()][1:])
    del test.__wrapped__
    return test


def outcome(call, *arguments, **options):
    try:
        return call(*arguments, **options)
    except Exception as error:
        return error


def chain(engine, *nodes, schema=None, **options):
    """A line of nodes, each a name or a (name, action) pair."""

    builder = add(engine.StateGraph(schema or Log), nodes, **options)
    names = [*builder.nodes]
    for source, target in zip([engine.START, *names], names, strict=False):
        builder.add_edge(source, target)
    return builder
