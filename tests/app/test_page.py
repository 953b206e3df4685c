"""The chat page in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from nybble import LLM, SamplingParams
from tests.app.serving import KEY, running_server, wait_for
from tests.tiny import EXACT, copy_of, edit_json, edit_tensors

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=60000)


@pytest.fixture(scope="module")
def talker(tiny, tmp_path_factory):
    """Writes only letters, which Markdown leaves alone, and never ends."""
    folder = copy_of(tiny, tmp_path_factory.mktemp("talker"))
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][:258].zero_())
    edit_json(folder / "config.json", max_position_embeddings=60000)
    edit_json(folder / "generation_config.json", do_sample=False)
    return folder


@pytest.fixture(scope="module")
def server(talker, tmp_path_factory):
    with running_server(talker, tmp_path_factory.mktemp("log"), "--api-key", KEY) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=QUIET, chromium_sandbox=False if os.geteuid() == 0 else None
        )


@pytest.fixture
def open_page(browser, server):
    contexts, foreign = [], []

    def open_page(longest_answer):
        contexts.append(browser.new_context(http_credentials={"username": "", "password": KEY}))
        contexts[-1].route(
            lambda url: not url.startswith(server.url), lambda route: (foreign.append(route.request.url), route.abort())
        )
        page = contexts[-1].new_page()
        page.goto(server.url)
        page.get_by_label("number input for Longest answer").fill(str(longest_answer))
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not foreign


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.get_by_label("Message", exact=True).press("Enter")


def test_a_conversation_with_a_system_prompt_and_a_retry(open_page, server, talker):
    page, llm = open_page(12), LLM(talker, **EXACT)
    page.get_by_label("System prompt").fill("Be brief")
    messages, answers = [{"role": "system", "content": "Be brief"}], page.get_by_test_id("bot")
    for turn, text in enumerate(["What is a List<String>?", "And <your name>?"]):
        messages.append({"role": "user", "content": text})
        answer = llm.chat(messages, SamplingParams(temperature=0, max_tokens=12))[0].outputs[0].text
        messages.append({"role": "assistant", "content": answer})
        send(page, text)
        expect(answers.nth(turn)).to_have_text(answer)
        expect(page.get_by_test_id("user").nth(turn)).to_have_text(text)
        expect(page.locator(".submit-button")).to_be_visible()
    page.get_by_label("number input for Longest answer").fill("3")
    page.get_by_label("Retry").click()
    expect(answers.last).to_have_text(answer[:6])


def test_two_people_stream_at_once_and_stop_or_leaving_ends_a_request(open_page, server):
    first, second, before = open_page(50000), open_page(50000), server.stats()["num_generated_tokens"]
    for page in (first, second):
        send(page, "Go on")
        expect(page.get_by_test_id("bot")).to_be_visible()
    assert server.stats()["num_running"] == 2
    first.locator(".stop-button").click()
    wait_for(lambda: server.stats()["num_running"] == 1, 20)
    second.close()
    wait_for(lambda: server.stats()["num_running"] == 0, 20)
    server.wait_until_idle()
    assert server.stats()["num_generated_tokens"] - before < 50000
    first.get_by_label("number input for Longest answer").fill("2")
    send(first, "Again")
    expect(first.get_by_test_id("bot")).to_have_count(2)
