"""`aiograph batch`."""

import json
import signal

import pytest

from aiograph import SqliteSaver
from tests.cli.commands import graph
from tests.cli.graphs import items

BATCH = ("batch", graph("items"), "in.jsonl", "--output", "out.jsonl")


def write(shell, *texts):
    lines = [text if text.startswith("{") else json.dumps({"text": text}) for text in texts]
    (shell.folder / "in.jsonl").write_text("\n".join(lines))


def results(shell):
    lines = (shell.folder / "out.jsonl").read_text().splitlines()
    return sorted(map(json.loads, lines), key=lambda line: line["row"])


def calls(shell):
    return (shell.folder / "calls.txt").read_text().replace("'", "").split()


def test_bad_rows_stop_nothing_and_can_be_mended(shell):
    write(shell, "a", "{oops", "boom", "ask", "b")
    assert shell.json(*BATCH, code=1) == {"rows": 5, "done": 2, "failed": 3}
    kinds = [line.get("error", {}).get("type") for line in results(shell)]
    assert kinds == [None, "BadRow", "KeyError", "Paused", None]
    assert "Row 2, line 2" in shell.err
    assert "2 done, 3 failed, 20 tokens" in shell.err

    write(shell, "a", "c", "boom", "d", "b", "e")
    assert shell.json(*BATCH, code=1) == {"rows": 6, "done": 5, "failed": 1}
    (shell.folder / "mended").touch()
    shell(*BATCH, "--retry-failed")
    assert [line["output"]["text"] for line in results(shell)] == ["a", "c", "boom", "d", "b", "e"]
    assert sorted(calls(shell)) == ["a", "ask", "b", "boom", "boom", "c", "d", "e"]
    assert not [*shell.folder.glob("out.jsonl.*")]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("flags", [(), ("--db", "rows.db")])
def test_it_continues_after_a_stop(shell, stop, flags):
    texts = [*map(str, range(20)), "slow", "last"]
    write(shell, *texts)
    with shell.start(*BATCH, *flags, "--concurrency", "1") as process:
        try:
            assert "held\n" in process.stderr
            assert "Another batch" in shell.refused(*BATCH, code=1)
        finally:
            process.send_signal(stop)
        process.communicate()
    assert process.returncode == (130 if stop == signal.SIGINT else -9)
    with (shell.folder / "out.jsonl").open("a") as output:
        output.write('{"row":21,"li')
    (shell.folder / "gate").touch()
    shell(*BATCH, *flags)
    assert [line["output"]["text"] for line in results(shell)] == texts
    assert sorted(calls(shell)) == sorted(texts + ([] if flags else ["slow"]))


def test_a_paused_row_is_answered_and_collected(shell):
    write(shell, "ask")
    shell(*BATCH, "--db", "aiograph.db", code=1)
    shell("resume", graph("items"), results(shell)[0]["thread_id"], "--answer", "this")
    shell(*BATCH, "--db", "aiograph.db", "--retry-failed")
    assert [line["output"] for line in results(shell)] == [{"text": "this"}]
    (shell.folder / "out.jsonl").unlink()
    shell(*BATCH, "--db", "aiograph.db", code=1)
    assert calls(shell) == ["ask", "ask"]


def test_rows_get_the_threads_of_a_named_batch(shell, monkeypatch):
    write(shell, "a", "b")
    shell(*BATCH, "--db", "rows.db")
    monkeypatch.chdir(shell.folder)
    with SqliteSaver("rows.db") as saver:
        threads = sorted(saver.list_threads(), key=lambda info: info.metadata["batch_index"])
        name = threads[0].metadata["batch"]
        ids = [f"{name}-0-21b895573a6075c8", f"{name}-1-5f61f955d50c6f05"]
        assert [info.thread_id for info in threads] == [line["thread_id"] for line in results(shell)] == ids
        inputs = [{"text": "a"}, {"text": "b"}]
        assert items.copy({"checkpointer": saver}).batch(inputs, name=name) == inputs
    assert sorted(calls(shell)) == ["a", "b"]


def test_results_and_other_files_are_never_overwritten(shell):
    write(shell, "a", "b")
    shell(*BATCH)
    output = shell.folder / "out.jsonl"
    before = output.read_bytes()
    write(shell, "b", "a")
    assert "row 1, at line 1, has changed" in shell.refused(*BATCH)
    assert output.read_bytes() == before
    output.write_text("my notes")
    assert "not a result" in shell.refused(*BATCH)
    assert output.read_text() == "my notes"
    assert "is the input" in shell.refused(*BATCH[:-1], "in.jsonl")


def test_a_spreadsheets_file(shell):
    (shell.folder / "in.csv").write_bytes("Export\r\n\r\nId;Text;Price\r\n1;café;1.234\r\n".encode("cp1252"))
    batch = ("batch", graph("items"), "in.csv", "--output", "out.jsonl")
    assert "--encoding cp1252" in shell.refused(*batch, code=1)
    assert "--decimal" in shell.refused(*batch, "--encoding", "cp1252", code=1)
    shell(*batch, "--encoding", "cp1252", "--decimal", ",")
    assert [(line["line"], line["output"]) for line in results(shell)] == [
        (4, {"text": "café", "price": 1234})
    ]
    assert "'Id'" in shell.err


def test_quoted_numbers_are_read_only_where_text_cannot_be_meant(shell):
    write(shell, '{"text": "2", "count": "2"}')
    shell(*BATCH)
    assert results(shell)[0]["output"] == {"text": "2", "count": 2}
