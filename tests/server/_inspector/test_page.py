"""The inspector in a real browser."""

import json
import os

import httpx
from playwright.sync_api import expect

from tests.cli import graphs
from tests.cli.commands import ORDER, graph
from tests.server._inspector.pages import fill_in, inspector, part, store
from tests.server.running import Process


def by_keyboard(page, key, **fields):
    page.keyboard.press(key)
    fill_in(page, None, **fields)


def test_run_pause_edit_resume_and_fork_by_keyboard(page, tmp_path):
    gate, steps = tmp_path / "gate", page.locator("#history [role=option]")
    with inspector(tmp_path, graph("orders")) as url:
        page.goto(url)
        expect(page.locator("#graph .box")).to_have_text("fraud")
        by_keyboard(page, "n", items="{oops")
        expect(page.get_by_role("dialog")).to_contain_text("items is not JSON")
        page.keyboard.press("Escape")
        expect(page.locator("dialog")).to_have_count(0)
        order = {
            key: text if isinstance(text, str) else json.dumps(text)
            for key, text in json.loads(ORDER).items()
        }
        by_keyboard(page, "n", **order, gate=str(gate))
        expect(page.locator("#graph [data-state=running]")).to_have_text(["fraud", "score"])
        gate.touch()

        expect(part(page, "Question")).to_contain_text("Ship for $530?")
        expect(part(page, "Tasks")).to_contain_text("The warehouse did not answer")
        expect(part(page, "Next")).to_contain_text("ship waits for approve")
        expect(part(page, "Changes")).to_contain_text("in stock")
        expect(page.get_by_role("button", name="Edit state")).to_be_visible()
        by_keyboard(page, "e", Update='{"totl": 1}')
        expect(page.get_by_role("dialog")).to_contain_text("no key 'totl'")
        by_keyboard(page, "End", Update='{"total": 12345678901234567891}')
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
        by_keyboard(page, "End", Update='{"notes": ["only this"]}')
        expect(part(page, "State")).to_contain_text('notes["only this"]')


def test_a_state_without_keys_is_edited_whole(page, tmp_path):
    store(tmp_path, graphs.untyped, "t", {"old": 1})
    with inspector(tmp_path, graph("untyped")) as url:
        page.goto(url)
        expect(page.get_by_role("button", name="Edit state")).to_be_visible()
        by_keyboard(page, "e", Update='{"new": 2}')
        expect(part(page, "State")).to_have_text("Statenew2")


def test_a_database_alone_is_shown_as_text_and_left_as_it_is(page, tmp_path):
    store(tmp_path, graphs.counter, "long", {"n": 0, "until": 10_000})
    store(tmp_path, graphs.wide, "wide", {"n": 5000})
    store(tmp_path, graphs.odd, "a/<b>&c", {})
    before = (tmp_path / "aiograph.db").read_bytes()
    with inspector(tmp_path) as url:
        page.goto(url)
        expect(page.locator("#heading b")).to_have_text("a/<b>&c")
        for name in ("State", "History", "Graph"):
            expect(part(page, name)).to_contain_text('<img src=x onerror="document.title=1">')
        expect(page.locator("main img")).to_have_count(0)
        expect(page.get_by_role("button")).to_have_text(["Full size"])

        page.locator("#threads").get_by_text("wide", exact=True).click()
        expect(part(page, "Tasks")).to_contain_text("200 of 5,000")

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
        by_keyboard(page, "n", text="boom")
        expect(part(page, "Next")).to_contain_text("KeyError")
        expect(page.locator("#graph [data-state=failed]")).to_have_text("finish")
        expect(page.locator("#notice")).to_contain_text("KeyError")
        assert "the secret" not in page.content()

        (tmp_path / "mended").touch()
        page.get_by_role("button", name="Continue").click()
        expect(page.locator("#heading .badge")).to_have_text("done")
        expect(page.get_by_role("button", name="Send input")).to_be_visible()
        by_keyboard(page, "i", text="slow")
        expect(page.locator("#graph [data-state=running]")).to_have_text("finish")
        page.reload()
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#heading .badge")).to_have_text("stopped")
        expect(page.locator("#heading .failure")).to_have_count(0)
        expect(page.get_by_role("button", name="Continue")).to_be_visible()
