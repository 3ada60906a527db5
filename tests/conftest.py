import os
import signal

import pytest

from aiograph.checkpoint.memory import InMemorySaver
from aiograph.checkpoint.sqlite import SqliteSaver

# A shell starts a background job with Ctrl-C ignored, which programs that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

SLOW = """
    _db/test_postgres.py checkpoint/test_adapter.py checkpoint/test_postgres.py checkpoint/test_processes.py
    checkpoint/test_whole_format.py cli comparison compat examples properties server simulation temporal
    test_docs.py
""".split()  # noqa: SIM905
"""The folders and files that sweep many seeds, compare with LangGraph, or start servers or many processes."""
SLOW_TESTS = (
    "test_a_damaged_thread_is_read_or_refused",
    "test_a_hundred_thousand_sends_resume_after_a_kill",
    "test_a_type_checker_catches_a_node_of_another_state",
    "test_playwrights_sync_api_is_shared_by_nodes",
)


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="Unless paths are given, leave out the slow suites."
    )


def is_quick(config):
    return config.getoption("quick") and config.args_source is not pytest.Config.ArgsSource.ARGS


def pytest_configure(config):
    if is_quick(config):
        os.environ["AIOGRAPH_WITHOUT_SERVERS"] = "1"


def pytest_ignore_collect(collection_path, config):
    is_slow = collection_path in (config.rootpath / "tests" / path for path in SLOW)
    return (is_slow and is_quick(config)) or None


def pytest_collection_modifyitems(config, items):
    if is_quick(config):
        items[:] = [item for item in items if item.name not in SLOW_TESTS]


def pytest_terminal_summary(terminalreporter, config):
    if is_quick(config):
        terminalreporter.write_line("This was the quick set. `scripts/test --all` also runs the slow suites.")


@pytest.fixture(params=["memory", "sqlite"])
def saver(request, tmp_path):
    if request.param == "memory":
        yield InMemorySaver()
    else:
        with SqliteSaver.from_conn_string(str(tmp_path / "threads.db")) as opened:
            yield opened
