"""What mypy and pyright make of a program that uses aiograph."""

import ast
import inspect
import re
import subprocess
import sys

import pytest

from aiograph import CompiledStateGraph
from tests import surface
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


def test_a_batch_takes_the_name_of_every_option_with_any_value():
    source = ast.parse(inspect.getsource(inspect.getmodule(CompiledStateGraph.abatch)))
    loose = [each for each in ast.walk(source) if getattr(each, "name", "").startswith("_Any")]
    names = {each.target.id for cls in loose for each in cls.body if isinstance(each, ast.AnnAssign)}
    calls = CompiledStateGraph.ainvoke, CompiledStateGraph.abatch_as_completed
    taken = {
        each.name for call in calls for each in surface.parameters(call) if each.kind is each.KEYWORD_ONLY
    }
    assert names == taken | {"checkpoint_during"}
