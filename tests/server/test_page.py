"""The page, in Chromium."""

import re

import pytest
from playwright.sync_api import expect, sync_playwright

from ragcache.errors import BackendError
from ragcache_app.server import Server
from tests.connectors.support import script
from tests.knowledge.support import article, paragraph
from tests.server.support import PATIENCE, Hold, program

HOSTILE = "<img src=x onerror=document.title='broken'><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def page(browser, url):
    """The page must throw nothing, and ask nothing of any other host."""
    with browser.new_context() as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on(
            "request", lambda asked: re.match(r"data:|http://(\S+@)?127.0.0.1:", asked.url) or problems.append(asked)
        )
        page.goto(url)
        yield page
        assert problems == []


def ask(page, question, button="Ask"):
    page.get_by_label("Question").fill(question)
    page.get_by_role("button", name=button, exact=True).click()
    return page.locator(".turn").last


def test_an_answer_streams_with_its_sources_and_map(page, rag, monkeypatch):
    expected = rag.ask("What?", policy="prophetkv", ratio=0.3, prefix_cache=False, max_tokens=1)
    script(monkeypatch, rag.engine, "First and then the rest.")
    hold = Hold(monkeypatch, rag)
    page.get_by_label("Policy").select_option("prophetkv")
    page.get_by_label("Recompute").fill("30")
    turn = ask(page, "What?")
    expect(turn.locator(".answer")).to_have_text("First")
    expect(turn.locator(".sources p")).to_have_text([hit.text for hit in expected.sources])
    hold.release.set()
    expect(turn.locator(".answer")).to_have_text("First and then the rest.")
    for origin in ("reused", "recomputed", "fresh"):
        expect(turn.locator(f".legend .{origin} b")).to_have_text(str(getattr(expected.usage, f"{origin}_tokens")))
    assert turn.locator(".prompt span").all_text_contents() == [part.text for part in expected.prompt]
    share = round(100 * expected.usage.reused_tokens / expected.usage.prompt_tokens)
    expect(page.locator(".figures dd").first).to_have_text(f"{share}%")


def test_a_race_runs_one_after_the_other(page, rag, monkeypatch):
    hold, sent = Hold(monkeypatch, rag), []
    page.on("request", lambda request: "/ask" in request.url and sent.append(request.post_data_json))
    page.get_by_label("Policy").select_option("block")
    turn = ask(page, "What?", "Race")
    expect(turn.locator(".lane .answer .busy")).to_have_count(0)
    expect(turn.locator(".lane").last).to_contain_text("Waits its turn")
    assert len(sent) == 1
    hold.release.set()
    expect(turn.locator(".verdict")).to_contain_text(re.compile("sooner|later"))
    assert [(body["policy"], body["prefix_cache"]) for body in sent] == [("block", False), ("exact", False)]


def test_by_keyboard_an_edit_recomputes_one_chunk_and_changes_the_next_prompt(page):
    def press_on(name):
        target = page.get_by_role("button", name=name, exact=True)
        expect(target).to_be_visible()
        for _ in range(30):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab does not reach {name}")

    press_on("Edit a.md")
    expect(page.get_by_label("Text")).to_be_focused()
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.insert_text(article(1, 9, 3))
    press_on("Save")
    expect(page.locator("#change")).to_contain_text("1 chunk computed")
    classes = page.locator("#change .strip span").evaluate_all("cells => cells.map(cell => cell.className)")
    assert classes == ["reused", "recomputed", "reused"]
    expect(page.get_by_role("button", name="Edit a.md")).to_be_focused()

    page.get_by_label("Question").focus()
    page.keyboard.type("What?\n")
    expect(page.locator(".prompt")).to_contain_text(paragraph(9))
    expect(page.locator(".prompt")).not_to_contain_text(paragraph(2))


def test_on_a_phone_text_stays_text_and_nothing_overflows(page, rag, monkeypatch):
    page.set_viewport_size({"width": 340, "height": 640})
    rag.upsert(HOSTILE + "x" * 200, f"# {HOSTILE}\n\n{HOSTILE} {'y' * 150}")
    script(monkeypatch, rag.engine, HOSTILE, HOSTILE)
    page.reload()
    turn = ask(page, HOSTILE, "Race")
    expect(turn.locator(".answer")).to_have_text([HOSTILE, HOSTILE])
    expect(turn.locator(".verdict")).to_contain_text("Nothing was fused")
    for summary in turn.locator("summary").all():
        summary.click()
    for place in (".turn h2", ".sources", ".prompt", ".documents"):
        expect(page.locator(place)).to_contain_text(HOSTILE)
    assert (page.locator(".layout img").count(), page.title()) == (0, "ragcache")
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_delete_empty_upload_and_samples(page, rag):
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete a.md").click()
    expect(page.get_by_text("No documents yet")).to_be_visible()
    expect(ask(page, "What?").get_by_role("alert")).to_contain_text("is empty")
    expect(page.get_by_label("Question")).to_have_value("What?")

    page.get_by_role("button", name="Load sample documents").click()
    expect(page.locator(".documents li")).to_have_count(4)
    files = [{"name": name, "mimeType": "text/plain", "buffer": article(5).encode()} for name in ("x.exe", "b.md")]
    page.locator("#files").set_input_files(files)
    expect(page.locator("#change")).to_contain_text(re.compile("x.exe: No reader.*Added b.md"))

    page.get_by_role("button", name="New").click()
    page.get_by_label("Name").fill("b.md")
    page.get_by_label("Text").fill("Would replace it.")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("has this name already")
    assert rag.document("b.md").text == article(5)


def test_stopping_and_failures(page, rag, monkeypatch):
    hold = Hold(monkeypatch, rag, after=0)
    turn = ask(page, "What?")
    expect(turn.locator(".busy")).to_be_visible()
    assert hold.reached.wait(PATIENCE)
    page.get_by_role("button", name="Stop").click()
    expect(turn).to_contain_text("Stopped.")
    assert hold.stopped.wait(PATIENCE)

    def fail(request, cancelled):
        raise BackendError("SGLang is down.")

    monkeypatch.setattr(rag.engine.backend, "generate", fail)
    expect(ask(page, "What?").get_by_role("alert")).to_have_text("SGLang is down.")
    page.context.set_offline(True)
    expect(ask(page, "What?").get_by_role("alert")).to_contain_text("does not answer")
    expect(page.locator("#figures").get_by_role("alert")).to_be_visible()


def test_the_page_and_the_api_docs_work_offline_behind_a_key(page, rag):
    with Server(rag) as server:
        url = server.listen(api_key="secret")
        page.goto(url.replace("//", "//me:secret@"))
        expect(page.locator(".documents")).to_contain_text("a.md")
        page.goto(f"{url}/docs")
        expect(page.get_by_text("/v1/chat/completions")).to_be_visible()
