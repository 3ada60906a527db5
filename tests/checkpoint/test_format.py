"""Databases in a released format stay readable. The files in `formats/` are never made again."""

import json
import shutil
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pytest

from aiograph.checkpoint import open_saver
from aiograph.checkpoint.postgres import _schema as postgres_schema
from aiograph.checkpoint.sqlite import _schema as sqlite_schema
from aiograph.config import get_idempotency_key
from aiograph.errors import FormatVersionError, StorageError
from aiograph.types import Command, Send, interrupt
from tests.checkpoint import gathered, paused
from tests.checkpoint.programs import chat, echo, history, text
from tests.checkpoint.values import VALUES, picture
from tests.postgres_server import execute
from tests.support import add, line, side_by_side, thread

FORMATS = Path(__file__).parent / "formats"
PAUSED = json.loads((FORMATS / "1-paused.json").read_text())


def pausing(saver):
    """Pauses with a half-done join, a finished `Send` and a question inside a subgraph."""

    def ask(state):
        return {"log": [interrupt("colour?") if state["log"][0] else "unasked"]}

    builder = add(side_by_side("a"), ["z", ("inner", line("x", ("ask", ask)).compile())])
    builder.add_conditional_edges("a", lambda state: [Send("inner", {"log": [n]}) for n in range(2)])
    return builder.add_edge(["a", "inner"], "z").compile(checkpointer=saver)


def fill(saver):
    """What the stored databases hold."""
    echo(saver).invoke({"log": VALUES}, thread("values", metadata={"user": "ann"}))
    chat(saver, 6, "chat")
    pausing(saver).invoke({}, thread("paused"))


def sql(where, statement):
    if "://" in where:
        return execute(where, statement)
    with closing(sqlite3.connect(where)) as connection, connection:
        return connection.execute(statement).fetchall()


@pytest.fixture
def old(where):
    if "://" in where:
        execute(where, (FORMATS / "1.sql").read_text())
    else:
        shutil.copy(FORMATS / "1.sqlite", where)
    return where


@pytest.fixture
def migrations(where):
    steps = (postgres_schema if "://" in where else sqlite_schema).MIGRATIONS
    released = len(steps)
    yield steps
    del steps[released:]


def test_format_1_is_read_and_goes_on(old):
    with open_saver(old) as saver:
        *values, _ = echo(saver).get_state(thread("values")).values["log"]
        assert len(values) >= 60 and picture(values) == picture(VALUES[: len(values)])
        assert [info.thread_id for info in saver.list_threads(metadata={"user": "ann"})] == ["values"]
        assert len(history(echo(saver), "chat")) == 18
        assert chat(saver, 1, "chat", start=6)["log"][::2] == [{"text": text(n)} for n in range(7)]
        (question,) = pausing(saver).get_state(thread("paused")).interrupts
        result = pausing(saver).invoke(Command(resume={question.id: "red"}), thread("paused"))
        assert result["log"] == ["a", 0, "x", "unasked", 1, "x", "red", "z"]
        assert echo(saver).invoke({}, thread("new")) == {"log": ["n"]}


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("name", PAUSED)
async def test_a_thread_paused_by_the_first_release_resumes_as_it_did_there(name, moved, path, request):
    shutil.copy(FORMATS / "1-paused.sqlite", path)
    then, ran = PAUSED[name], []
    async with (
        open_saver(path) as file,
        open_saver(request.getfixturevalue("url") if moved else path) as saver,
    ):
        await file.acopy_threads(to=saver)
        graph = paused.graphs(saver, ran, first="bob")[name]
        snapshots = [each async for each in graph.aget_state_history(thread(name))]
        assert [[s.config["configurable"]["checkpoint_id"], s.values] for s in snapshots] == then["history"]
        assert {q.id: q.value for q in (await graph.aget_state(thread(name))).interrupts} == then["questions"]
        await graph.ainvoke({"log": []}, thread(name), request_key="start")
        assert ran == []
        assert await paused.finish(graph, thread(name)) == then["result"]
    assert {*map(tuple, ran)} == {*map(tuple, then["ran on resume"])}


async def test_calls_that_the_first_release_gathered_keep_their_results(path):
    shutil.copy(FORMATS / "1-gathered.sqlite", path)
    paid = []
    async with open_saver(path) as saver:
        result = await gathered.workflow(saver, paid).ainvoke(Command(resume="yes"), thread())
    assert (result, paid) == (
        [*(f"receipt {name}" for name in ("fee", "tax", "ann", "bob", "cy")), "yes"],
        [],
    )


def newer_values():
    """What `2.sqlite` holds, in a subgraph of a copied thread."""
    from tests.checkpoint.test_values import ByMark, Money, Old

    frame = pytest.importorskip("pandas").DataFrame({"a": [1.5, None], "b": ["x", "y"]})
    return [KeyError("k"), defaultdict(lambda: [0], a=1), Old(cents=5), frame, ByMark(price=Money(5))]


def nesting(saver):
    def ask(state):
        return {"log": [interrupt(get_idempotency_key()), get_idempotency_key()]}

    return line(("outer", line(("inner", line(("ask", ask)).compile())).compile())).compile(saver)


def test_format_2_is_read_and_goes_on(path):
    expected = newer_values()
    shutil.copy(FORMATS / "2.sqlite", path)
    with open_saver(path) as saver:
        assert max(len(each.metadata["parents"]) for each in saver.list(thread("copy"))) == 2
        result = nesting(saver).invoke(Command(resume="yes"), thread("copy"))
    assert result["log"] == ["yes", "4824f2c1-2e19-11b3-533b-81ec6a54b2e2"]
    error, default, old, frame, model = result["value"]
    assert (repr(error), default["b"], old, model.price.cents) == ("KeyError('k')", [0], expected[2], 5)
    assert frame.equals(expected[3])


def test_a_migration_runs_once_and_older_code_then_refuses(old, migrations):
    migrations.append(["ALTER TABLE aiograph_threads ADD COLUMN note text"])
    with pytest.raises(FormatVersionError, match="older format"), open_saver(old, read_only=True):
        pass
    for _ in range(2):
        with open_saver(old) as saver:
            assert len(history(echo(saver), "chat")) == 18
    assert sql(old, "SELECT DISTINCT version, note FROM aiograph_format, aiograph_threads") == [
        (len(migrations), None)
    ]
    migrations.pop()
    with pytest.raises(FormatVersionError, match=f"{Path(old).name} is in format .*Upgrade aiograph"):
        echo(open_saver(old)).invoke({}, thread())


def test_a_migration_that_fails_changes_nothing(old, migrations):
    migrations.append(["DELETE FROM aiograph_pieces", "SELECT no_such_column"])
    with pytest.raises(StorageError, match="no_such_column"):
        open_saver(old).setup()
    migrations.pop()
    with open_saver(old) as saver:
        assert len(history(echo(saver), "chat")) == 18
