"""What mypy and pyright make of a program that uses aiograph."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT

PROGRAM = ROOT / "tests" / "typed_program.py"
CHECKERS = {"mypy": ["--follow-imports=silent"], "pyright": ["--pythonpath", sys.executable]}


@pytest.mark.parametrize("checker", CHECKERS)
def test_a_checker_knows_the_types_and_reports_only_the_mistakes(checker):
    lines = PROGRAM.read_text(encoding="utf-8").splitlines()
    command = [sys.executable, "-m", checker, *CHECKERS[checker], PROGRAM]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    reported = {*map(int, re.findall(r"typed_program\.py:(\d+)(?::|:\d+ -) error", done.stdout))}
    wrong = {number for number, line in enumerate(lines, 1) if line.endswith("# wrong")}
    assert {number: lines[number - 1] for number in reported ^ wrong} == {}, done.stdout + done.stderr
