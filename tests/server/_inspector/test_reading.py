"""Conversations, causes and forms, in a real browser."""

import json

import pytest
from playwright.sync_api import expect

from aiograph import SqliteSaver
from tests.postgres_server import shared_server
from tests.server._inspector import graphs
from tests.server._inspector.pages import button, fill_in, inspector, part, store, target
from tests.server.running import Process
from tests.support import line

LINES = '[{"item": "tea", "price": "1.10"}]'
INVOICE = {"customer": "Ann", "due": "2030-01-31", "lines": LINES, "tags": '["new"]', "speed": "fast"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspector")
    names = "chat", "invoice", "routed", "waiting", "plain", "factory", "handled", "rejected"
    with inspector(folder, *map(target, names)) as url:
        yield url, folder


def test_a_conversation_is_a_transcript_that_streams(page, served):
    url, folder = served
    page.goto(url)
    fill_in(page, "New run", Graph="chat", messages="Oslo")
    chat = part(page, "Conversation")
    expect(chat.locator("h4")).to_have_text(["user", "assistant", "assistant12 in, 3 tokens out"])
    expect(chat.locator(".call")).to_have_text("weathercityOslosunny in Oslo")
    expect(page.locator("#threads small").first).to_contain_text("· chat")

    page.get_by_label("Message").fill("wait")
    button(page, "Send").dblclick()
    expect(chat.locator(".message").last).to_have_text("assistantIt is ")
    page.reload()
    expect(chat.locator(".message").last).to_have_text("assistantIt is ")
    expect(button(page, "Stop")).to_be_visible()
    page.get_by_label("Message").fill("half typed")
    (folder / "reply").touch()
    expect(chat.locator(".message:visible")).to_have_count(6)
    expect(chat.locator(".message:visible").last).to_contain_text("It is sunny in wait.")
    expect(page.get_by_label("Message")).to_have_value("half typed")
    expect(page.get_by_label("Message")).to_be_focused()
    expect(page.locator("#notice")).to_be_empty()

    first = part(page, "State").locator("details details").first
    expect(first.locator("summary")).to_contain_text('human: "Oslo"')
    first.locator("summary").click()
    page.get_by_label("Find in this step").fill("CITY")
    expect(page.locator(".finder .key")).to_have_text(
        [f"state.messages[{n}].tool_calls[0].args.city" for n in (1, 5)]
    )
    for key in ("Escape", *["ArrowDown"] * 5):
        page.keyboard.press(key)
    expect(page.locator(".finder .key")).to_have_count(1)
    expect(first).to_have_attribute("open", "")


def test_forms_keep_types_drafts_and_each_threads_context(page, served):
    page.goto(served[0])
    dialog, questions = page.get_by_role("dialog"), page.locator(".question")
    expect(button(page, "New run")).to_be_visible()
    fill_in(page, "New run", Graph="invoice", **INVOICE | {"due": "31.01.2030"})
    expect(dialog.get_by_role("alert")).to_contain_text("due: Invalid RFC3339")
    expect(dialog).to_contain_text("lines list[Line]")
    assert json.loads(dialog.get_by_label("lines").get_attribute("placeholder")) == [
        {"item": "", "price": "0.00"}
    ]
    fill_in(page, None, due="2030-01-31", lines='[{"item": "tea", "prise": 1}]')
    expect(dialog.get_by_role("alert")).to_contain_text("lines[0]: Line has no field 'prise'")
    fill_in(page, None, lines=LINES)
    expect(dialog.get_by_role("alert")).to_contain_text("The context: it needs 'name'")
    expect(page.locator("#threads .failed")).to_have_count(0)
    fill_in(page, None, name="Ada")
    expect(questions).to_have_count(2)
    anns = page.url

    button(page, "New run").click()
    expect(dialog.get_by_label("customer")).to_have_value("Ann")
    dialog.get_by_label("Graph").select_option("routed")
    expect(dialog.get_by_label("n", exact=True)).to_have_value("")
    fill_in(page, None, Graph="invoice", customer="Bob", name="Ben")
    expect(questions.first).to_contain_text("Bob")

    page.goto(anns)
    expect(questions.first).to_contain_text("Ann")
    expect(part(page, "Next")).to_contain_text("total waits for a, b")
    button(page, "Edit state").click()
    button(page, "loose").click()
    update = json.loads(dialog.get_by_label("Update").input_value())
    update["loose"]["first"]["price"] = "5.00"
    update |= {"due": "2030-02-27", "tags": ["old"], "lines": json.loads(LINES) * 2}
    fill_in(page, None, Update=json.dumps(update))
    expect(questions.first).to_contain_text("The state was edited after this was asked.")
    button(page, "Ask again").first.click()
    expect(questions.first).to_have_text("a: Ann by 2030-02-27?Answer")

    questions.last.get_by_label("Answer").fill("kept")
    for text, then in (("yes", "a: sure?"), ("quite", "b: Ann")):
        questions.first.get_by_label("Answer").fill(text)
        questions.first.get_by_role("button", name="Answer").dblclick()
        expect(questions.first).to_contain_text(then)
    expect(questions.get_by_label("Answer")).to_have_value("kept")
    expect(part(page, "Next")).to_contain_text("total waits for b · has a")
    button(page, "Answer").click()
    expect(questions).to_contain_text("b: sure?")
    questions.get_by_label("Answer").fill("no")
    page.keyboard.press("Enter")
    expect(part(page, "State")).to_contain_text("7.20 on 28 Feb: Decimal set date float")
    expect(part(page, "State")).to_contain_text("Ada heard ['kept', 'no']")
    expect(page.locator("#notice")).to_be_empty()
    for key in ("Escape", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator(".answered")).to_have_text(
        ["a: Ann by 2030-02-27?yes", "a: sure?quite", "b: Ann by 2030-02-27?kept", "b: sure?no"]
    )


def test_a_failure_shows_its_cause_and_every_subgraph(page, served):
    page.goto(served[0])
    fill_in(page, "New run", Graph="routed", n="3")
    expect(part(page, "Next")).to_contain_text("The router failed: KeyError('price')")
    expect(part(page, "Next").locator("pre")).to_contain_text('in by_price return state["price"]')
    failed = page.url
    for number, result in ((1, "6"), (2, "12")):
        page.goto(failed)
        button(page, f"Open subgraph {number}").click()
        expect(part(page, "State")).to_have_text(f"Staten{result}")
    fill_in(page, "Edit state", Update='{"m": 1}')
    expect(page.get_by_role("dialog")).to_contain_text("the graph has no key 'm'")


def test_plain_messages_are_a_chat_too(page, served):
    page.goto(served[0])
    fill_in(page, "New run", Graph="plain")
    messages = part(page, "Conversation").locator(".message")
    expect(messages).to_have_text(["systemBe brief", "assistantadda1", "assistant3 in, 4 tokens outDone"])
    page.get_by_label("Message").fill("More")
    button(page, "Send").click()
    expect(messages).to_have_count(7)
    expect(messages.nth(3)).to_have_text("userMore")


def test_a_factorys_thread_gets_typed_input_and_no_stale_edit_or_refused_context(page, served):
    page.goto(served[0])
    dialog = page.get_by_role("dialog")
    fill_in(page, "New run", Graph="factory", Input='{"due": "soon"}')
    expect(dialog).to_contain_text("due: Invalid RFC3339")
    fill_in(page, None, Input='{"due": "2030-01-31"}')
    expect(part(page, "Question")).to_contain_text("Postcode?")
    button(page, "Edit state").click()

    other = page.context.new_page()
    other.goto(page.url)
    other.get_by_label("Answer").fill("12345")
    other.keyboard.press("Enter")
    expect(part(other, "State")).to_contain_text("31 Jan '12345'")
    fill_in(page, None, Update='{"note": "old news"}')
    expect(dialog).to_contain_text("The thread has moved on")

    fill_in(other, "Send input", Input='{"dew": 1}', Context='{"a": 1}')
    expect(other.get_by_role("dialog")).to_contain_text("no key 'dew'")
    button(other, "Cancel").click()
    button(other, "Context").click()
    expect(other.get_by_role("dialog", name="Context").get_by_role("textbox")).to_have_value("")


def test_handlers_and_reducers_are_told_from_retries_and_keep_their_subgraphs(page, served):
    page.goto(served[0])
    fill_in(page, "New run", Graph="handled", n="0")
    expect(part(page, "Tasks")).to_contain_text("Its error handler took over")
    expect(part(page, "Tasks")).not_to_contain_text("Retried")
    button(page, "Open subgraph 1").click()
    expect(part(page, "State")).to_have_text("Staten1")

    fill_in(page, "New run", Graph="handled", n="1")
    expect(part(page, "Next")).to_contain_text("The error handler failed: ValueError")
    expect(page.locator("#notice")).to_contain_text("ValueError")
    assert len(page.locator("#notice").inner_text()) < 600

    fill_in(page, "New run", Graph="rejected")
    expect(part(page, "Next")).to_contain_text("In the reducer of the key 'n'")
    expect(button(page, "Open subgraph")).to_be_visible()


def test_pauses_deadlines_and_events(page, served):
    page.goto(served[0])
    fill_in(page, "New run", Graph="waiting")
    expect(part(page, "Question")).to_contain_text("A pauseUntil")
    button(page, "End it now").click()
    expect(part(page, "Question")).to_contain_text("The event paid")
    page.get_by_label("Answer").fill("40")
    page.keyboard.press("Enter")
    expect(part(page, "State")).to_have_text("Staten40")
    expect(part(page, "Tasks")).to_contain_text("Still there?Its time was up")


def test_a_database_alone_has_tracebacks_events_metadata_and_long_text(page, tmp_path):
    with pytest.raises(KeyError):
        store(tmp_path, graphs.routed, "failed", {"n": 1}, metadata={"user": "ann"})
    store(tmp_path, line("a").compile(), "long", {"value": "😀漢字" * 100_000 + "end"})
    with SqliteSaver(tmp_path / "aiograph.db") as saver:
        graphs.routed.copy({"checkpointer": saver}).send_event({"thread_id": "failed"}, "paid")
    page.set_viewport_size({"width": 1024, "height": 700})
    with inspector(tmp_path) as url:
        page.goto(url)
        part(page, "State").get_by_role("button", name="more characters").click()
        expect(part(page, "State").locator(".block").last).to_contain_text("end")

        held = []
        page.route("**/data/threads?text=*", lambda route: held.append(route))
        page.get_by_label("Search threads").fill("ann")
        with page.expect_request("**/data/threads?text=*"):
            page.keyboard.press("Enter")  # The list still begins with the other thread.
        page.unroute_all()
        expect(page.locator("#heading b")).to_have_text("failed")
        expect(part(page, "Next").locator("pre")).to_contain_text("in by_price")
        expect(part(page, "Metadata")).to_contain_text("userann")
        expect(part(page, "Events")).to_contain_text("Event paid")
        assert "LangGraph" not in page.locator("#threads").inner_text()
        expect(page.locator("#graph .node").last).to_be_in_viewport(ratio=1)


def test_two_callers_on_postgresql_see_their_own_threads_and_no_traceback(browser, page, tmp_path):
    flags = "--db", shared_server().new_database(), "--auth", target("by_key")
    with Process(tmp_path, *flags, targets=[target("routed")]) as server, browser.new_context() as other:
        for tab, key, n in ((page, "key-a", "1"), (other.new_page(), "key-b", "2")):
            tab.goto(f"{server.url}/inspector")
            for token in ("wrong", key):
                expect(tab.get_by_role("dialog")).to_contain_text(
                    "needs its token" if token != key else "refused"
                )
                tab.get_by_label("Token").fill(token)
                tab.keyboard.press("Enter")
            expect(tab.locator("#step")).to_contain_text("There is no thread yet")
            fill_in(tab, "New run", n=n)
            expect(part(tab, "Next")).to_contain_text("The router failed: KeyError")
            expect(tab.locator("#threads [role=option]")).to_have_count(1)
            assert "price" not in tab.locator("#step").inner_text()
        tab.goto(page.url)
        expect(tab.locator("#notice")).to_contain_text("There is no thread")
