import os
import subprocess
import sys

import pytest

from tests.support import ROOT, run_python


@pytest.mark.timeout(300)
def test_langchains_agents_in_a_process_of_their_own():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/compat/installed"]
    env = {**os.environ, "AIOGRAPH_TEST_COMPAT": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_too_late_is_an_error():
    code = """
        import langchain.tools, aiograph.compat
        try:
            aiograph.compat.install()
        except RuntimeError as error:
            print(error)
    """
    assert "came too late" in run_python(code)


def test_the_modules_are_ours():
    code = """
        import aiograph, aiograph.compat
        aiograph.compat.install()
        import langgraph.checkpoint.sqlite.aio
        from langgraph import types
        from langgraph.graph import *
        aiograph.compat.install()
        assert types.Command is aiograph.Command and issubclass(StateGraph, aiograph.StateGraph)
        assert langgraph.checkpoint.sqlite.aio.AsyncSqliteSaver is aiograph.AsyncSqliteSaver
        assert aiograph.types.__name__ == "aiograph.types"
        try:
            import langgraph.pregel._loop
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "has no module 'pregel._loop'" in run_python(code)
