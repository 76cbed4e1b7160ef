"""The chat page, in headless Chromium."""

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
        expect(page.locator("#model")).to_contain_text("API key")
        page.get_by_label("API key").fill("sesame")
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


def test_text_stays_text_and_the_conversation_goes_on(page, script, prompts):  # noqa: F811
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


def test_a_reply_streams_and_the_stop_button_aborts_it(page, server, llm, script, monkeypatch):  # noqa: F811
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
    expect(page.locator(".error")).to_contain_text("maximum context length is 512")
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
