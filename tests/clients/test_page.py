"""The chat page, in headless Chromium."""

# ruff: noqa: F811

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from jaxllm import LLM
from tests import adapters, vision
from tests.api.conftest import in_thread, prompts, script  # noqa: F401
from tests.api.test_faults import Gate
from tests.helpers import assert_empty, reschedule, wait_until

# No request may leave for any host but the test's own server.
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
FLAGS += ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture(scope="module")
def browser():
    path = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    assert path, "these tests need Chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def server(llm):
    with in_thread(llm, api_key=("sesame",)) as running:
        yield running


@pytest.fixture
def page(browser, server):
    """It has asked for the key, and been given it."""
    with browser.new_context() as context:
        page, errors, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_have_text(re.compile("^This server needs an API key"))
        page.locator("#key").fill("sesame")
        page.keyboard.press("Tab")
        expect(page.locator("#model")).to_have_text("tiny")
        yield page
    assert not errors
    assert all(url.startswith(server.url) for url in urls)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_an_adapter_can_be_chosen(browser, checkpoint, tmp_path):
    name = "<b>é</b>"
    modules = {name: adapters.write_adapter(tmp_path, "attention")}
    llm = LLM(checkpoint, lora_modules=modules, max_num_seqs=1, max_num_batched_tokens=4)
    with in_thread(llm) as server, browser.new_context() as context:
        page = context.new_page()
        page.goto(server.url)
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("Max tokens").fill("2")
        page.get_by_label("Adapter").select_option(label=name)
        with page.expect_request("**/v1/chat/completions") as sent:
            say(page, "Hi")
        assert sent.value.post_data_json["model"] == name
        expect(page.locator(".note")).to_contain_text("2 tokens")


def test_pictures_are_attached_removed_and_sent(browser, tmp_path):
    folder = vision.write_checkpoint(tmp_path, "idefics3")
    llm = LLM(folder, max_num_seqs=1, max_num_batched_tokens=16)
    png = vision.file_of(vision.picture(30, 50))
    contents = {"a.png": png, "b.png": png, "c.png": b"text"}
    files = [{"name": name, "mimeType": "image/png", "buffer": x} for name, x in contents.items()]
    with in_thread(llm) as server, browser.new_context() as context:
        page = context.new_page()
        page.goto(server.url)
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("Max tokens").fill("2")
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Image").click()
        chooser.value.set_files(files)
        expect(page.locator("#attached .error")).to_contain_text("c.png is not an image")
        page.get_by_title("Remove a.png").click()
        with page.expect_request("**/v1/chat/completions") as sent:
            say(page, "Hi")
        (message,) = sent.value.post_data_json["messages"]
        assert [part["type"] for part in message["content"]] == ["image_url", "text"]
        expect(page.locator(".note")).to_contain_text("2 tokens")
        expect(page.locator(".user img")).to_have_attribute("alt", "b.png")


def test_a_text_model_offers_no_pictures(page):
    expect(page.get_by_role("button", name="Image")).to_be_hidden()


def test_text_stays_text_and_the_conversation_goes_on(page, script, prompts):
    hostile = "<img src=x onerror=alert(1)><b>é</b>"
    script(f"<think>{hostile}</think>{hostile}\n```html\n{hostile}\n```")
    page.get_by_label("System prompt").fill("S")
    say(page, hostile)
    expect(page.locator(".note")).to_have_text(re.compile(r"\d+ tokens · [\d.]+ tokens/s"))
    expect(page.locator("#send")).to_be_visible()
    for selector in (".user", ".thought", "pre"):
        expect(page.locator(selector)).to_have_text(hostile)
    assert page.locator("main img, main b").count() == 0

    page.get_by_label("Max tokens").fill("3")
    say(page, "More")
    expect(page.locator(".note").last).to_have_text(re.compile("3 tokens.*cut off"))
    assert prompts[1].startswith(f"[system]S</s>[user]{hostile}</s>[assistant]{hostile}\n```")
    page.get_by_role("button", name="New chat").click()
    say(page, "Anew")
    expect(page.locator(".note")).to_contain_text("cut off")
    assert prompts[2] == "[system]S</s>[user]Anew</s>[assistant]"


def test_a_reply_streams_and_the_stop_button_aborts_it(page, server, llm, script, monkeypatch):
    script("a" * 400)
    scheduler, gate = reschedule(llm, run_ahead=False), Gate(monkeypatch, server.engine.runner)
    gate.allow(5)
    say(page, "Q")
    expect(page.locator(".text")).to_have_text("aaaaa")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".note")).to_contain_text("stopped")
    wait_until(lambda: not server.server._engine._mailboxes)
    gate.allow(1)
    wait_until(lambda: not server.engine.busy)
    assert_empty(scheduler)


def test_an_error_is_shown_and_the_question_is_kept(page):
    say(page, "a" * 600)
    expect(page.get_by_role("alert")).to_contain_text("too long for the model")
    expect(page.locator("#chats a, article")).to_have_count(0)
    expect(page.get_by_label("Message")).to_have_value("a" * 600)


def test_the_theme_follows_the_system_until_it_is_chosen(page):
    body, light = page.locator("body"), "rgb(255, 255, 255)"
    expect(body).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(body).not_to_have_css("background-color", light)
    page.get_by_label("Theme").select_option("light")
    page.reload()
    expect(body).to_have_css("background-color", light)
    assert "sesame" not in page.evaluate("JSON.stringify(localStorage)")


def reply_to(page, script, question, answer):
    script(answer)
    say(page, question)
    expect(page.locator(".text").last).to_have_text(answer)
    expect(page.locator("#send")).to_be_visible()


def test_conversations_outlast_a_reload_and_a_new_chat_until_they_are_deleted(
    page, script, prompts
):
    reply_to(page, script, "One", "First")
    page.get_by_role("button", name="New chat").click()
    reply_to(page, script, "Two", "Second")
    page.get_by_label("Message").fill("A draft")
    page.reload()
    expect(page.locator(".user, .text")).to_have_text(["Two", "Second"])
    expect(page.get_by_label("Message")).to_have_value("A draft")
    page.get_by_role("link", name="One").click()
    expect(page.locator(".user, .text")).to_have_text(["One", "First"])
    reply_to(page, script, "More", "Third")
    assert prompts[-1] == "[user]One</s>[assistant]First</s>[user]More</s>[assistant]"
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete One").click()
    expect(page.locator("#chats a")).to_have_text(["Two"])
    page.reload()
    expect(page.locator("#chats a, article")).to_have_text(["Two"])


def test_a_turn_is_edited_or_regenerated_and_the_old_one_is_kept(page, script, prompts):
    reply_to(page, script, "One", "First")
    reply_to(page, script, "Two", "Second")
    script("Again")
    page.get_by_role("button", name="Regenerate").last.click()
    expect(page.locator(".text")).to_have_text(["First", "Again"])
    assert prompts[2] == prompts[1]
    script("Changed")
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited text").fill("Uno")
    page.keyboard.press("Enter")
    expect(page.locator(".user, .text")).to_have_text(["Uno", "Changed"])
    expect(page.locator("#send")).to_be_visible()
    assert prompts[3] == "[user]Uno</s>[assistant]"
    page.reload()
    page.get_by_role("button", name="Previous version").click()
    expect(page.locator(".user, .text")).to_have_text(["One", "First", "Two", "Again"])
    page.get_by_role("button", name="Previous version").last.click()
    expect(page.locator(".text")).to_have_text(["First", "Second"])


def test_a_reload_during_a_reply_keeps_the_question(page, server, llm, script, monkeypatch):
    script("a" * 400)
    gate = Gate(monkeypatch, server.engine.runner)
    say(page, "Q")
    expect(page.locator("#chats a")).to_have_text(["Q"])
    page.reload()
    gate.allow(1000)
    expect(page.locator(".user")).to_have_text("Q")
    expect(page.locator(".note")).to_contain_text("stopped")


def test_a_wrong_setting_is_flagged_at_its_field_and_is_not_saved(page, script, prompts):
    field = page.locator("#top_p")
    field.fill("0.33")
    field.fill("5")
    expect(page.locator("#top_p-error")).to_have_text("Give a number above 0, up to 1.")
    say(page, "Q")
    expect(field).to_be_focused()
    expect(page.get_by_label("Message")).to_have_value("Q")
    assert not prompts
    page.reload()
    expect(field).to_have_value("0.33")
    page.evaluate("localStorage.setItem('jaxllm.top_p', '5')")
    page.reload()
    reply_to(page, script, "Q", "Fine")


def test_a_wrong_key_and_a_stopped_server_are_explained(page, server):
    page.locator("#key").fill("wrong")
    page.keyboard.press("Tab")
    expect(page.get_by_role("alert")).to_contain_text("does not accept that API key")
    server.server.should_exit = True
    server.thread.join()
    say(page, "Q")
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
    expect(page.get_by_label("Message")).to_have_value("Q")


LINK = '<a href="{0}" title="{0}" target="_blank" rel="noopener noreferrer">{1}</a>'.format
MARKDOWN = {
    "# A *b*\n\n**c** `<d>` ~~e~~": "<h2>A <em>b</em></h2><p><strong>c</strong> "
    "<code>&lt;d&gt;</code> <del>e</del></p>",
    "3. a\n   - b\n\n4. c": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li>'
    "<li><p>c</p></li></ol>",
    "> a\n\n---\n```py\n*b*\n\n": "<blockquote><p>a</p></blockquote><hr><pre>*b*\n\n</pre>",
    "a | b\n--|--\n1 | 2": "<table><tr><th>a</th><th>b</th></tr>"
    "<tr><td>1</td><td>2</td></tr></table>",
    "snake_case_name, 2 * 3 * 4": "<p>snake_case_name, 2 * 3 * 4</p>",
    "[a](javascript:alert(1)) <img src=x>": "<p>[a](javascript:alert(1)) &lt;img src=x&gt;</p>",
    "![a](https://a.test/b.png)": f"<p>{LINK('https://a.test/b.png', 'a')}</p>",
    "See https://a.test.": f"<p>See {LINK('https://a.test', 'https://a.test')}.</p>",
}


def test_markdown_is_rendered_and_can_neither_run_nor_load_anything(page):
    render = "text => element('div', {}, markdown(text)).innerHTML"
    assert {text: page.evaluate(render, text) for text in MARKDOWN} == MARKDOWN
    for mark in (">", "- ", "*a ", "["):  # deep or unmatched
        assert mark.strip() in page.evaluate(render, mark * 20_000 + "x").replace("&gt;", ">")
    assert page.evaluate(render, "a`" * 20_000).count("<code>") == 10_000


def test_it_works_under_a_root_path(browser, llm):
    with in_thread(llm, root_path="/llm") as server, browser.new_context() as context:
        page = context.new_page()
        with page.expect_request(f"{server.url}/llm/v1/models"):
            page.goto(f"{server.url}/llm")
        expect(page.locator("#model")).to_have_text("tiny")
