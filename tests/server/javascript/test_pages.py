"""`useStream` in a real browser, against a real server."""

import subprocess

import httpx
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.timeout(400)  # The first test installs the packages.


class Chat:
    def __init__(self, page, server, path=""):
        self.page, self.server = page, server
        server.model.go_on.clear()
        server.model.requests.clear()
        page.add_init_script(f"globalThis.API = {server.url!r}")
        page.goto(server.pages + path)

    def say(self, text):
        self.page.get_by_label("Message").fill(text)
        self.press("Send")

    def press(self, name, which=-1):
        self.page.get_by_role("button", name=name).nth(which).click()

    def shows(self, *texts):
        expect(self.page.locator(".text")).to_have_text(texts)

    def rests_at(self, *texts):
        self.shows(*texts)
        expect(self.page.get_by_role("button", name="Send")).to_be_visible()
        expect(self.page.get_by_role("alert")).to_have_count(0)

    def stored(self, path):
        return httpx.get(f"{self.server.url}/threads/{self.page.url.partition('#')[2]}{path}").json()

    def submit(self, text, options="{}"):
        self.page.evaluate(
            f"void stream.submit({{messages: [{{type: 'human', content: {text!r}}}]}}, {options})"
        )


@pytest.fixture
def chat(page, world):
    return Chat(page, world)


def test_tokens_come_one_by_one_and_a_reload_in_the_middle_loses_none(chat):
    chat.say("slowly")
    chat.shows("slowly", "Re")
    chat.page.reload()
    chat.shows("slowly", "Re")
    expect(chat.page.get_by_role("button", name="Stop")).to_be_visible()
    chat.server.model.go_on.set()
    chat.rests_at("slowly", "Re: slowly (1)")
    chat.say("more")
    chat.rests_at("slowly", "Re: slowly (1)", "more", "Re: more (1)")


def test_a_tool_call(chat):
    chat.say("which weekday?")
    chat.rests_at("which weekday?", "The tool said: Wednesday")
    expect(chat.page.locator(".call")).to_have_text('weekday({"day":"2030-05-01"}) → Wednesday')


def test_an_approval_outlasts_a_reload_and_a_new_message_approves_nothing(chat):
    notes, question = chat.server.folder / "notes.txt", chat.page.locator(".question p")
    chat.say("a note")
    expect(question).to_have_text("Add this line to notes.txt? milk")
    chat.say("wait")
    chat.rests_at("a note", "wait", "Re: wait (1)")
    chat.say("the note")
    expect(question).to_have_count(1)
    chat.page.reload()
    assert not notes.exists()
    chat.press("Approve")
    chat.rests_at("a note", "wait", "Re: wait (1)", "the note", "The tool said: Saved.")
    expect(question).to_have_count(0)
    chat.say("another note")
    chat.press("Decline")
    expect(chat.page.locator(".text").last).to_have_text("The tool said: The user declined.")
    assert notes.read_text() == "milk\n"


def test_edit_and_regenerate(chat):
    chat.say("one")
    chat.rests_at("one", "Re: one (1)")
    chat.say("two")
    chat.rests_at("one", "Re: one (1)", "two", "Re: two (1)")
    chat.press("Regenerate")
    chat.rests_at("one", "Re: one (1)", "two", "Re: two (2)")
    chat.page.reload()
    chat.press("Edit", 0)
    chat.page.get_by_label("New text").fill("three")
    chat.press("Save")
    chat.rests_at("three", "Re: three (1)")
    assert [each["content"] for each in chat.stored("/state")["values"]["messages"]] == [
        "three",
        "Re: three (1)",
    ]


@pytest.mark.parametrize("reload", [False, True])
def test_stop(chat, reload):
    chat.say("slowly")
    chat.shows("slowly", "Re")
    if reload:
        chat.page.reload()
        chat.shows("slowly", "Re")
    chat.press("Stop")
    chat.rests_at("slowly")
    chat.page.reload()
    chat.rests_at("slowly")
    chat.say("next")
    chat.rests_at("slowly", "next", "Re: next (1)")
    assert [run["status"] for run in chat.stored("/runs")] == ["success", "interrupted"]


@pytest.mark.parametrize("transport", ["sse", "websocket"])
def test_the_hooks_own_stop_and_fork(page, world, transport):
    chat, status = Chat(page, world, f"hooks.html?transport={transport}"), page.locator("output")
    chat.submit("slowly")
    chat.shows("slowly", "Re")
    page.evaluate("stream.stop()")
    expect(status).to_have_text("idle")
    assert (
        chat.stored(f"/runs/{chat.stored('/runs')[0]['run_id']}/join")["messages"][-1]["content"] == "slowly"
    )
    page.goto(f"{world.pages}hooks.html?transport={transport}")
    chat.submit("one")
    chat.shows("one", "Re: one (1)")
    expect(status).to_have_text("idle")
    chat.submit("two")
    chat.shows("one", "Re: one (1)", "two", "Re: two (1)")
    expect(status).to_have_text("idle")
    page.evaluate("void stream.submit(null, {forkFrom: parentId})")
    chat.shows("one", "Re: one (1)", "two", "Re: two (2)")
    expect(status).to_have_text("idle")


def test_every_call_of_the_javascript_sdk(site, world):
    subprocess.run(["node", "calls.mjs", world.url], cwd=site, check=True, timeout=120)


def test_the_older_hook_hears_of_tools_and_reconnects(page, world):
    chat, status = Chat(page, world, "hooks.html?older"), page.locator("output")
    chat.submit("which weekday?")
    before = ("which weekday?", "Wednesday", "The tool said: Wednesday")
    chat.shows(*before)
    expect(status).to_have_text("idle")
    assert page.evaluate("toolEvents") == [["on_tool_start", "weekday"], ["on_tool_end", "weekday"]]
    chat.submit("slowly")
    chat.shows(*before, "slowly", "Re")
    page.reload()
    chat.shows(*before, "slowly", "Re")
    world.model.go_on.set()
    chat.shows(*before, "slowly", "Re: slowly (1)")
    expect(status).to_have_text("idle")
