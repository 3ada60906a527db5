"""Shorthand for driving the inspector."""

import re
from contextlib import contextmanager
from pathlib import Path

from aiograph import SqliteSaver
from tests.cli.commands import Shell


def target(name):
    return f"{Path(__file__).with_name('graphs.py')}:{name}"


@contextmanager
def inspector(folder, *arguments):
    with Shell(folder).start("inspect", *arguments, "--port", "0", stderr=None) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.terminate()
            process.communicate(timeout=60)
    assert process.returncode == 0


def store(folder, graph, thread, input, **config):
    with SqliteSaver(folder / "aiograph.db") as saver:
        graph.copy({"checkpointer": saver}).invoke(input, {"thread_id": thread, **config})


def part(page, name):
    return page.get_by_role("region", name=name, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def fill_in(page, opener, **fields):
    """Open a dialog with its button, unless it is open, then fill in these fields and submit it."""
    if opener:
        button(page, opener).click()
    for label, text in fields.items():
        control = page.get_by_role("dialog").get_by_label(label, exact=True)
        control.select_option(text) if label in ("Graph", "speed") else control.fill(text)
    control.press("Control+Enter")
