"""Input files as people save them."""

import json
import tracemalloc

import pytest

from aiograph.cli._batch.cells import Habits
from aiograph.cli._batch.rows import ROW_LIMIT
from aiograph.cli._batch.source import Source
from aiograph.cli._exits import CommandError
from tests.cli.graphs import items, untyped

ROWS = [
    {"text": 'é, "x"\n]', "count": 1200, "price": 2.5, "urgent": True, "tags": ["a"]},
    {"text": "007", "count": 3},
]
CSV = 'text,count,price,urgent,tags\n"é, ""x""\n]",1200,2.5,true,"[""a""]"\n007,3,,,\n'
EUROPEAN = "sep=;\nOrders;;\n\n Text ;COUNT;Price;Urgent;Tags;\n"
EUROPEAN += '"é, ""x""\n]";1 200;2,5;YES;["a"];\n;;;;\n007;3.0;;;;'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in ROWS)
FILES = [
    ("in.csv", CSV),
    ("in.txt", EUROPEAN),
    ("in.jsonl", LINES),
    ("in.json", LINES.replace("1200", '"1200"').replace("true", '"true"')),
    ("in.json", json.dumps(ROWS)),
    ("in.jsonl", json.dumps(ROWS, indent=2)),
    ("in.jsonl", "".join(json.dumps(row, indent=2) for row in ROWS)),
]


@pytest.fixture
def read(tmp_path):
    def rows(name, text, graph=items, **saving):
        (tmp_path / name).write_text(text, **{"encoding": "utf-8", **saving})
        return [*Source(tmp_path / name, graph, None, Habits()).rows()]

    return rows


@pytest.mark.parametrize(("name", "text"), FILES, ids=range(len(FILES)))
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_they_all_read_the_same(read, name, text, encoding, newline):
    assert [row.input for row in read(name, text, encoding=encoding, newline=newline)] == ROWS


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("in.csv", "text,count\na,1\nb,1.5\nc,3", "whole number"),
        ("in.csv", "text,count\na,1\nb,b,2\nc,3", "Quote a cell"),
        ("in.csv", 'text,count\na,1\n"b,2\nc,3', "quotes do not match"),
        ("in.csv", 'text,price\na,1\nb,"1,234"\nc,3', "--decimal"),
        ("in.json", '[\n{"text": "a"},\n{"text": b},\n{"text": "c"},\n]', "not JSON"),
        ("in.jsonl", '\n{"text": "a"}\n{"txt": "b"}\n{"text": "c"}', "Did you mean 'text'"),
        ("in.jsonl", '\n{"text": "a"}\n{"tags": ' + "[" * 200 + "]" * 200 + '}\n{"text": "c"}', "nested"),
    ],
    ids=range(7),
)
def test_a_bad_row_has_its_line_and_spoils_no_other(read, name, text, named):
    first, bad, last = read(name, text)
    assert (first.input["text"], bad.line, last.input["text"], last.line) == ("a", 3, "c", 4)
    assert named in bad.problem


def test_one_column_and_a_graph_without_keys(read):
    assert [row.input for row in read("in.csv", "text\nyes, please\n")] == [{"text": "yes, please"}]
    assert [row.input for row in read("in.csv", "q\nyes, please\nno", untyped)] == [
        {"q": "yes, please"},
        {"q": "no"},
    ]
    for table in ("Title\na;b\n1,5;2\n", "Title;\na;b\n1,5;2\n", "a;b\n1,5;2\n"):
        assert [row.input for row in read("in.csv", table, untyped)] == [{"a": "1,5", "b": "2"}]


def test_a_file_that_cannot_be_read_is_refused(read):
    for name, text, named in [
        ("in.csv", "a,b\n1,2", "names a key"),
        ("in.csv", "text,Text\n1,2", "2 columns"),
        ("in.csv", "PK\3\4", "workbook"),
        ("in.json", '[{"text": "a"},\n{"text": ', "from line 2"),
        ("in.json", '[{"text": "' + "x" * ROW_LIMIT, "over the limit"),
        ("in.jsonl", "x" * (ROW_LIMIT + 1), "over the limit"),
    ]:
        with pytest.raises(CommandError, match=named):
            read(name, text)


def test_an_array_is_read_in_constant_memory(tmp_path):
    text = 'a "long" text \\ with ] and }, ' * 37
    (tmp_path / "in.json").write_text(json.dumps([{"text": text}] * 4000))
    tracemalloc.start()
    try:
        count = sum(
            row.input == {"text": text} for row in Source(tmp_path / "in.json", items, None, Habits()).rows()
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 4000
    assert peak < 1_000_000
