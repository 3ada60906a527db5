"""Budgets, carried columns, dates, and types that do not depend on the kind of file."""

import json
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import pytest

from aiograph.cli._batch.cells import Habits
from aiograph.cli._batch.source import Source
from aiograph.cli._exits import CommandError
from aiograph.cli._values import read_budget
from aiograph.graph._named_batch import digest_of
from tests.cli.commands import graph
from tests.cli.graphs import invoices

DAY = date(2026, 11, 2)
WEST = timezone(timedelta(hours=-11))


@pytest.fixture
def read(tmp_path):
    def rows(name, text, order=None, carry=()):
        (tmp_path / name).write_text(text)
        return [*Source(tmp_path / name, invoices, None, Habits(None, order), carry).rows()]

    return rows


@pytest.mark.parametrize(
    ("key", "text", "order", "expected"),
    [
        *(
            ("due", text, None, DAY)
            for text in ("2 Nov 2026", "2026/11/02", "02.11.2026", "2.11.26", "20261102")
        ),
        *(("due", text, None, DAY) for text in ("November 2nd, 2026", "Mon 2-Nov-26", "2026-11-02 00:00:00")),
        ("due", "02/11/2026", "dmy", DAY),
        ("due", "11/02/2026", "mdy", DAY),
        ("due", "2026/11/02", "dmy", DAY),
        ("due", "26-11-02", "ymd", DAY),
        ("due", "25/11/2026", None, date(2026, 11, 25)),
        ("due", "11/25/2026", None, date(2026, 11, 25)),
        ("due", "11/11/2026", None, date(2026, 11, 11)),
        ("due", "02/11/2026", None, "could be 2 Nov 2026 or 11 Feb 2026. Pass --date-order"),
        ("due", "11/25/2026", "dmy", "is not a date in the order dmy"),
        ("due", "31.02.2026", None, "is not a date"),
        ("due", "Nov 2026", None, "is not a whole date"),
        ("due", "2 Nov", None, "is not a whole date"),
        ("due", "261102", None, "is not a whole date"),
        ("due", "2 Nov 2026 14:30", None, "has a time of day"),
        ("sent", "02.11.2026 2:30 PM", None, datetime(2026, 11, 2, 14, 30)),
        ("sent", "2 Nov 2026 14:30 UTC", None, datetime(2026, 11, 2, 14, 30, tzinfo=UTC)),
        (
            "sent",
            "2 Nov 2026 14:30 GMT+1",
            None,
            datetime(2026, 11, 2, 14, 30, tzinfo=timezone(timedelta(hours=1))),
        ),
        ("sent", "1793629800", None, datetime(2026, 11, 2, 14, 30, tzinfo=UTC)),
        ("sent", "2 Nov 2026 14:30 CST", None, "names the time zone CST"),
        ("sent", "1793629800000", None, datetime(2026, 11, 2, 14, 30, tzinfo=UTC)),
        ("due", "1793577600000", None, DAY),
        ("sent", "202611021430", None, "could be a date's digits"),
        ("sent", "20261102143000", None, datetime(2026, 11, 2, 14, 30)),
        ("sent", "02.11.2026 14.30", None, datetime(2026, 11, 2, 14, 30)),
        ("sent", "2-3 Nov 2026", None, "is not a whole date"),
        ("due", "Monday Nov 2026", None, "is not a whole date"),
        ("at", "2.30 PM", None, time(14, 30)),
        ("sent", "46328", None, "count of days"),
        ("at", "2:30 pm", None, time(14, 30)),
        *(
            (key, day + text, None, "could be a range of times, or one time in the zone UTC-11:00")
            for key, day in (("at", ""), ("sent", "2 Nov 2026 "), ("sent", "2026-11-02 "))
            for text in ("10:00-11:00", "10:00-11", "9:30 am -11:00")
        ),
        ("sent", "02.11.2026 10.00-11.00", None, "write the zone as in 10:00 UTC-11:00"),
        ("sent", "2 Nov 2026 1000-1100", None, "could be a range of times"),
        ("at", "22:00-00:00", None, "could be a range of times"),
        *(
            (key, day + text, None, "has more than one time")
            for key, day in (("at", ""), ("sent", "2 Nov 2026 "))
            for text in ("9am-5pm", "10:00 - 11:00", "10:00 to 11:00", "10:00, 11:00", "10:00-11:00+01:00")
        ),
        *(
            ("at", text, None, time(10, tzinfo=WEST))
            for text in ("10:00 UTC-11:00", "10:00:00-11:00", "10:00:00 AM -11:00", "10:00 -1100")
        ),
        *(
            ("sent", text, None, datetime(2026, 11, 2, 10, tzinfo=WEST))
            for text in ("2026-11-02T10:00-11:00", "2026-11-02 10:00:00-11", "20261102T100000-1100")
        ),
    ],
)
def test_dates_are_read_as_people_write_them(read, key, text, order, expected):
    for (row,) in (
        read("in.csv", f'{key}\n"{text}"', order),
        read("in.jsonl", json.dumps({key: text}), order),
    ):
        assert expected in row.problem if isinstance(expected, str) else row.input == {key: expected}


def test_a_key_has_the_same_type_from_a_table_and_from_json(read):
    given = {"id": 7, "due": "2026-11-02", "amount": 1.1, "rate": 2, "days": 3.0, "paid": 1, "sent": None}
    (row,) = read("in.jsonl", json.dumps(given))
    (cells,) = read("in.csv", ",".join(given) + "\n7,2026-11-02,1.1,2,3.0,1,")
    expected = {"id": "7", "due": DAY, "amount": Decimal("1.1"), "rate": 2.0, "days": 3, "paid": True}
    assert repr(row.input) == repr(cells.input) == repr(expected)
    assert read("in.jsonl", '{"id": NaN, "amount": NaN}')[0].input == {"id": ""}
    assert row.digest == digest_of(given)  # As in the output files that exist.


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
def test_columns_are_carried_into_output_and_error_lines(shell, read, name):
    rows = [
        {"id": "a", "Ref": "=1", "days": 5},
        {"id": "b", "Ref": "é", "days": 0},
        {"id": "c", "Ref": "", "days": "x"},
    ]
    table = "id,Ref,days\n" + "".join(f"{row['id']},{row['Ref']},{row['days']}\n" for row in rows)
    text = table if name == "in.csv" else "\n".join(map(json.dumps, rows))
    (shell.folder / name).write_text(text, encoding="utf-8")
    shell("batch", graph("invoices"), name, "--output", "out", "--carry", "Ref", "--carry", "days", code=1)
    lines = sorted(
        map(json.loads, (shell.folder / "out").read_bytes().splitlines()), key=lambda line: line["row"]
    )
    assert [line["input"] for line in lines] == [{"Ref": row["Ref"], "days": row["days"]} for row in rows]
    assert [line.get("error", {}).get("type") for line in lines] == [None, "ZeroDivisionError", "BadRow"]
    assert "Left out" not in shell.err
    with pytest.raises(CommandError, match="--carry names 'Rev'"):
        read(name, text, carry=["Rev"])


def test_a_batch_stops_at_its_budget_and_goes_on_without_paying_twice(shell):
    (shell.folder / "in.csv").write_text("id\na\nb\nc\nd\n")
    command = "batch", graph("invoices"), "in.csv", "--output", "out", "--concurrency", 1, "--budget", 500
    assert shell(*command, "--db", "t.db", code=3) == "4 rows: 2 done, 0 failed, 2 left.\n"
    assert shell.err.count("checked") == 5 and "budget of 500 total_tokens is spent" in shell.err
    assert shell(*command, "--db", "t.db") == "4 rows: 4 done, 0 failed.\n"
    assert shell.err.count("checked") == 3


def test_a_budget_without_a_database_keeps_its_work_in_the_default_one(shell):
    (shell.folder / "in.csv").write_text("id\na\nb\n")
    command = "batch", graph("invoices"), "in.csv", "--output", "out", "--concurrency", 1
    assert shell(*command, "--budget", 300, code=3) == "2 rows: 1 done, 0 failed, 1 left.\n"
    assert shell.err.count("checked") == 3 and "aiograph.db" in shell.err
    assert shell(*command) == "2 rows: 2 done, 0 failed.\n"
    assert shell.err.count("checked") == 1


STAGES = """
from typing import TypedDict
from aiograph import START, StateGraph
from aiograph.config import record_usage

class Document(TypedDict, total=False):
    text: str
    summary: str

def read(state):
    print("ran read", state["text"])

def summarise(state):
    print("ran summarise", state["text"])
    record_usage(total_tokens=1)
    return {"summary": "PROMPT " + state["text"][1]}

graph = StateGraph(Document).add_sequence([read, summarise]).add_edge(START, "read")
"""


@pytest.fixture
def stages(shell, monkeypatch):
    """Runs a batch on these lines of a table, and gives the nodes that ran."""

    def run(rows, *flags, prompt="old", code=0):
        (shell.folder / "stages.py").write_text(STAGES.replace("PROMPT", prompt))
        (shell.folder / "in.csv").write_text("\n".join(["id,text", *rows.split()]))
        shell("batch", "stages.py:graph", "in.csv", "--output", "out", "--concurrency", 1, *flags, code=code)
        return [line[4:] for line in shell.err.splitlines() if line.startswith("ran ")]

    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return run


def output(shell):
    lines = sorted(map(json.loads, (shell.folder / "out").read_bytes().splitlines()), key=lambda x: x["row"])
    return [(x["row"], x["line"], x.get("key"), x.get("output", {}).get("summary")) for x in lines]


def test_with_a_key_only_new_and_changed_rows_run(shell, stages):
    stages("1,aa 2,bb 3,cc", "--key", "id")
    ran = stages("0,zz 3,cc ,nn 1,aa 2,BB", "--key", "id", code=1)
    assert ran == ["read zz", "summarise zz", "read BB", "summarise BB"]
    assert "Its 'id' is '', but --key needs" in shell.err and "Left out" not in shell.err
    expected = [(1, 2, "0", "old z"), (2, 3, "3", "old c"), (3, 4, None, None)]
    expected += [(4, 5, "1", "old a"), (5, 6, "2", "old B")]
    assert output(shell) == expected
    for rows, flags, named in (
        ("1,aa 2,BB 3,cc", ["--key", "id"], "a result for the key '0', which no row has"),
        ("0,zz 0,yy", ["--key", "id"], "lines 2 and 3 both have the key '0'"),
        ("0,zz", ["--key", "ib"], "--key names 'ib'"),
        ("0,zz", [], "was written with --key"),
    ):
        assert stages(rows, *flags, code=2) == [] and named in shell.err
    assert output(shell) == expected and not [*shell.folder.glob("out.*")]


def test_a_key_is_the_same_from_a_table_and_from_json(tmp_path):
    for name, text in (("in.csv", "Ref,days\n7,1"), ("in.jsonl", '{"Ref": 7, "days": 1}')):
        (tmp_path / name).write_text(text)
        (row,) = Source(tmp_path / name, invoices, None, Habits(), key="Ref").rows()
        assert (row.key, row.carried, row.input) == ("7", {}, {"days": 1})


@pytest.mark.parametrize("key", [(), ("--key", "id")])
def test_a_finished_batch_runs_again_from_a_node_and_pays_once(shell, stages, key):
    rows, flags = "1,aa 2,bb 3,cc", ("--db", "rows.db", *key)
    stages(rows, *flags)
    rerun = *flags, "--rerun-from", "summarise"
    assert stages(rows, *rerun, "--budget", 1, prompt="new", code=3) == ["summarise aa"]
    assert stages(rows, *rerun, prompt="new") == ["summarise bb", "summarise cc"]
    assert stages(rows, *rerun, prompt="new") == []
    assert [line[3] for line in output(shell)] == ["new a", "new b", "new c"]


def test_a_rerun_that_cannot_be_made_changes_nothing(shell, stages):
    stages("1,aa")
    before = output(shell)
    for flags, named in (
        (["sumarise"], "Did you mean 'summarise'"),
        (["summarise"], "There is no database"),
    ):
        assert stages("1,aa", "--rerun-from", *flags, code=2) == [] and named in shell.err
    shell("run", "stages.py:graph", "--input", '{"text": "other"}')
    assert stages("1,aa", "--rerun-from", "summarise", code=2) == []
    assert "has none for the row at line 2" in shell.err and output(shell) == before


def test_only_the_failed_rows_run(shell, stages):
    stages("1,aa 2,b", "--db", "rows.db", code=1)
    rows, flags = "1,aa 2,b 3,cc", ("--db", "rows.db", "--only-failed")
    assert stages(rows, *flags, code=3) == ["summarise b"]
    assert stages(rows, *flags, "--rerun-from", "read", code=3) == ["read b", "summarise b"]
    assert shell.out == "3 rows: 1 done, 1 failed, 1 left.\n"


def test_a_run_stops_at_its_budget(shell):
    shell(
        "run",
        graph("invoices"),
        "--input",
        '{"id": "a"}',
        "--thread",
        "t",
        "--budget",
        "total_tokens=1",
        code=3,
    )
    assert "Go on with: aiograph resume" in shell.err
    assert shell.json("resume", graph("invoices"), "t", "--budget", "1") == {"id": "a", "days": 1}


def test_how_a_budget_is_written():
    assert read_budget(["30,000", "cost = .5"]).amounts == {"total_tokens": 30_000, "cost": 0.5}
    for wrong in (["cost=2,5"], ["lots"], ["-1"], ["cost="], ["1", "2"]):
        with pytest.raises(CommandError, match="--budget"):
            read_budget(wrong)
