"""The Python blocks of each page run as one program, in a folder of their own. Links lead somewhere."""

import os
import re
import subprocess
import sys

import pytest

from tests.postgres_server import shared_server
from tests.support import ROOT
from tests.temporal_server import shared_temporal

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(text_of(p))], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    text, program = text_of(page), ""
    for block in BLOCK.finditer(text):  # Each line keeps its number, for tracebacks.
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n")) + block[1]
    (tmp_path / "page.py").write_text(program, encoding="utf-8")
    env = dict(os.environ)
    if "<!-- needs: postgres -->" in text:
        env["DATABASE_URL"] = shared_server().new_database()
    if "<!-- needs: temporal -->" in text:
        env["TEMPORAL_ADDRESS"] = shared_temporal().address
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", text_of(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of(PAGES[0])] == []
