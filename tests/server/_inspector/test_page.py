"""The inspector in a real browser."""

import json
import os
import re
from contextlib import contextmanager

import httpx
from playwright.sync_api import expect

from aiograph import SqliteSaver
from tests.cli import graphs
from tests.cli.commands import ORDER, Shell, graph
from tests.server.running import Process


@contextmanager
def inspector(folder, *arguments):
    with Shell(folder).start("inspect", *arguments, "--port", "0", stderr=None) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.terminate()
            process.communicate(timeout=60)
    assert process.returncode == 0


def store(folder, graph, thread, input):
    with SqliteSaver(folder / "aiograph.db") as saver:
        graph.copy({"checkpointer": saver}).invoke(input, {"thread_id": thread})


def part(page, name):
    return page.get_by_role("region", name=name, exact=True)


def fill_in(page, key, label, text):
    page.keyboard.press(key)
    page.get_by_role("textbox", name=label).fill(text)
    page.keyboard.press("Control+Enter")


def test_run_pause_edit_resume_and_fork_by_keyboard(page, tmp_path):
    gate, steps = tmp_path / "gate", page.locator("#history [role=option]")
    with inspector(tmp_path, graph("orders")) as url:
        page.goto(url)
        expect(page.locator("#graph .box")).to_have_text("fraud")
        fill_in(page, "n", "Input", "{oops")
        expect(page.get_by_role("dialog")).to_contain_text("Input is not JSON")
        page.keyboard.press("Escape")
        expect(page.locator("dialog")).to_have_count(0)
        fill_in(page, "n", "Input", json.dumps({**json.loads(ORDER), "gate": str(gate)}))
        expect(page.locator("#graph [data-state=running]")).to_have_text(["fraud", "score"])
        gate.touch()

        expect(part(page, "Question")).to_contain_text("Ship for $530?")
        expect(part(page, "Tasks")).to_contain_text("The warehouse did not answer")
        expect(part(page, "Next")).to_contain_text("ship waits for approve")
        expect(part(page, "Changes")).to_contain_text("in stock")
        expect(page.get_by_role("button", name="Edit state")).to_be_visible()
        fill_in(page, "e", "Update", '{"totl": 1}')
        expect(page.get_by_role("dialog")).to_contain_text('no key "totl"')
        fill_in(page, "End", "Update", '{"total": 12345678901234567891}')
        expect(part(page, "Changes")).to_contain_text("12345678901234567891")
        page.keyboard.press("a")
        page.keyboard.type("yes\n")
        expect(part(page, "State")).to_contain_text("shipped for 12345678901234567891")
        expect(page.get_by_role("button", name="Edit state")).to_be_visible()

        for key in ("h", "End", "ArrowUp", "ArrowUp"):
            page.keyboard.press(key)
        expect(page.locator("#step h2")).to_have_text("Step 1price")
        page.keyboard.press("f")
        expect(part(page, "Question")).to_contain_text("Ship for $530?")
        expect(steps).to_have_count(9)
        expect(page.locator("#history circle.lane-1")).to_have_count(4)

        part(page, "Tasks").get_by_role("button", name="Open subgraph").click()
        expect(steps).to_contain_text(["verdict", "score"])
        expect(page.locator("#graph [data-state=ran]")).to_have_text("verdict")
        page.go_back()
        page.get_by_role("button", name="Edit state").click()
        page.get_by_role("button", name="notes").click()
        fill_in(page, "End", "Update", '{"notes": ["only this"]}')
        expect(part(page, "State")).to_contain_text('notes["only this"]')


def test_a_state_without_keys_is_edited_whole(page, tmp_path):
    store(tmp_path, graphs.untyped, "t", {"old": 1})
    with inspector(tmp_path, graph("untyped")) as url:
        page.goto(url)
        expect(page.get_by_role("button", name="Edit state")).to_be_visible()
        fill_in(page, "e", "Update", '{"new": 2}')
        expect(part(page, "State")).to_have_text("Statenew2")


def test_a_database_alone_is_shown_as_text_and_left_as_it_is(page, tmp_path):
    store(tmp_path, graphs.counter, "long", {"n": 0, "until": 10_000})
    store(tmp_path, graphs.wide, "wide", {"n": 500})
    store(tmp_path, graphs.odd, "a/<b>&c", {})
    before = (tmp_path / "aiograph.db").read_bytes()
    with inspector(tmp_path) as url:
        page.goto(url)
        expect(page.locator("#heading b")).to_have_text("a/<b>&c")
        for name in ("State", "History", "Graph"):
            expect(part(page, name)).to_contain_text('<img src=x onerror="document.title=1">')
        expect(page.locator("main img")).to_have_count(0)
        expect(page.get_by_role("button")).to_have_count(0)

        page.locator("#threads").get_by_text("wide", exact=True).click()
        expect(part(page, "Tasks")).to_contain_text("200 of 500")

        page.keyboard.press("/")
        page.keyboard.type("COUNT")
        expect(page.locator("#threads b")).to_have_text(["long"])
        page.keyboard.press("Enter")
        expect(page.locator("#step-count")).to_have_text("10,002 steps")
        for key in ("h", "End", *["ArrowUp"] * 3):
            page.keyboard.press(key)
        expect(page.locator("#step h2")).to_have_text("Step 2add")
        assert page.locator("#history [role=option]").count() < 50
        page.reload()
        expect(page.locator("#history [aria-selected=true] .number")).to_have_text("2")

        assert httpx.get(f"{url}data/threads", headers={"host": "other.test"}).status_code == 403
    assert os.listdir(tmp_path) == ["aiograph.db"]
    assert (tmp_path / "aiograph.db").read_bytes() == before


def test_a_server_asks_for_its_token_and_hides_the_text_of_errors(page, tmp_path):
    with Process(tmp_path, "--token", "sesame", "--compat", targets=[graph("items")]) as server:
        page.goto(f"{server.url}/inspector")
        page.get_by_label("Token").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name="New run")).to_be_visible()
        fill_in(page, "n", "Input", '{"text": "boom"}')
        expect(part(page, "Next")).to_contain_text("KeyError")
        expect(page.locator("#graph [data-state=failed]")).to_have_text("finish")
        expect(page.locator("#notice")).to_contain_text("KeyError")
        assert "the secret" not in page.content()

        (tmp_path / "mended").touch()
        page.get_by_role("button", name="Continue").click()
        expect(page.locator("#heading .badge")).to_have_text("done")
        expect(page.get_by_role("button", name="Send input")).to_be_visible()
        fill_in(page, "i", "Input", '{"text": "slow"}')
        expect(page.locator("#graph [data-state=running]")).to_have_text("finish")
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("button", name="Continue")).to_be_visible()
